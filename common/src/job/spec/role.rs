//! What one role of a job asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
    str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, de::IntoDeserializer};
use utoipa::ToSchema;

use super::checks::*;
use crate::{
    base::{
        error::{UserError, quoted},
        ids::{NodeName, RoleName},
        limits,
        units::{Bytes, Cpus, Gpus},
    },
    job::{directories, environment},
    node::{
        cuda::CudaVersion,
        inventory::{Labels, check_labels},
    },
};

/// One kind of task in a job, and what each such task needs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RoleSpec {
    pub name: RoleName,
    pub replicas: u32,
    /// If set, the role starts with as many tasks as there is room for, from `replicas` up to this.
    pub max_replicas: Option<u32>,
    /// If true, the role starts with `replicas` tasks, and grows and shrinks with its user's share.
    pub elastic: bool,
    pub one_per_node: bool,
    /// If true, the role serves the other roles, and is stopped when they have finished.
    pub auxiliary: bool,
    /// The roles that must finish before this one starts.
    pub after: BTreeSet<RoleName>,
    /// A Docker image. If null, the task runs the node's own software.
    pub image: Option<String>,
    /// A program that replaces the image's entry point and default command. Empty means no entry point.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<String>,
    /// The command. If empty, the image's own command runs.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// A whole number, or a fraction of one GPU, which is rounded down to a thousandth.
    #[serde(deserialize_with = "requested_gpus")]
    pub gpus: Gpus,
    /// The GPU model, such as `h100`, or alternatives such as `a100|h100`.
    pub gpu_model: Option<String>,
    /// With whole GPUs, the minimum memory of each. Otherwise, the size of the task's part of one GPU.
    #[serde(rename = "gpu_memory_bytes")]
    pub gpu_memory: Option<Bytes>,
    /// A node's driver must support this version of CUDA, such as `12.8`. An image can raise it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub cuda: Option<CudaVersion>,
    /// Labels that a node must have.
    pub labels: BTreeMap<String, String>,
    /// Features that a node must have, each a label's key or value or a GPU model. `a|b` is either.
    pub features: BTreeSet<String>,
    /// The only nodes that the role may use. If empty, it may use any.
    pub hosts: BTreeSet<NodeName>,
    pub exclude: BTreeSet<NodeName>,
    /// The CPUs of each task. If null, the task gets its part of the node.
    pub cpus: Option<Cpus>,
    /// The memory of each task. If null, the task gets its part of the node.
    #[serde(rename = "memory_bytes")]
    pub memory: Option<Bytes>,
    /// The space that each task is given on its node's disk, and may not exceed. If null, the task may
    /// use what is free.
    #[serde(rename = "scratch_bytes", skip_serializing_if = "Option::is_none")]
    pub scratch: Option<Bytes>,
    /// If true, memory is predicted from earlier runs, and raised if the task runs out.
    pub auto_memory: bool,
    /// If true, GPU memory is predicted from earlier runs, and raised if the task runs out.
    pub auto_gpu_memory: bool,
    /// If true, a task that asks for part of a GPU takes an empty one if it can. Packing by measured use
    /// sets this.
    pub prefers_empty_gpu: bool,
    pub mounts: Vec<Mount>,
    #[schema(value_type = Option<String>)]
    pub workdir: Option<PathBuf>,
}

fn requested_gpus<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Gpus, D::Error> {
    let count = f64::deserialize(deserializer)?;
    if (0.001..1.0).contains(&count) {
        return Ok(Gpus::of_request(count));
    }
    Gpus::deserialize(count.into_deserializer())
}

impl Default for RoleSpec {
    fn default() -> Self {
        Self {
            name: RoleName::main(),
            replicas: 1,
            image: None,
            entrypoint: None,
            cuda: None,
            command: Vec::new(),
            env: BTreeMap::new(),
            max_replicas: None,
            elastic: false,
            one_per_node: false,
            auxiliary: false,
            after: BTreeSet::new(),
            features: BTreeSet::new(),
            gpus: Gpus(0),
            gpu_model: None,
            gpu_memory: None,
            labels: Labels::new(),
            hosts: BTreeSet::new(),
            exclude: BTreeSet::new(),
            cpus: None,
            memory: None,
            scratch: None,
            auto_memory: false,
            auto_gpu_memory: false,
            prefers_empty_gpu: false,
            mounts: Vec::new(),
            workdir: None,
        }
    }
}

/// Everything about a role that placement looks at.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub gpus: Gpus,
    pub gpu_model: Option<String>,
    pub gpu_memory: Option<Bytes>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Bytes>,
    /// Zero if the role states none.
    pub scratch: Bytes,
    pub replicas: u32,
    pub max_replicas: u32,
    pub one_per_node: bool,
    pub prefers_empty_gpu: bool,
    pub labels: Labels,
    pub features: BTreeSet<String>,
    pub hosts: BTreeSet<NodeName>,
    pub exclude: BTreeSet<NodeName>,
    pub cuda: Option<CudaVersion>,
    /// Whether the role has an image. GPUs reach an image only through the NVIDIA container toolkit.
    pub has_image: bool,
    /// Sound nodes that cannot start this job, each with the cause.
    pub unfit_nodes: BTreeMap<NodeName, String>,
}

impl Demand {
    /// How many GPUs each task is on, wholly or in part.
    pub fn devices(&self) -> u32 {
        let whole = u32::try_from(self.gpus.0.div_ceil(1000)).unwrap_or(u32::MAX);
        whole.max(self.gpu_memory.is_some().into())
    }
}

/// A file or directory of the node, and where it appears in the container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    #[schema(value_type = String)]
    pub source: PathBuf,
    #[schema(value_type = String)]
    pub target: PathBuf,
    #[serde(default)]
    pub read_only: bool,
}

impl FromStr for Mount {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let mut parts: Vec<&str> = text.trim().split(':').collect();
        let is_mode = |part: &mut &str| ["ro", "rw"].contains(&part.to_lowercase().as_str());
        let read_only = parts.pop_if(is_mode).is_some_and(|mode| mode.eq_ignore_ascii_case("ro"));
        match parts[..] {
            [source @ target] | [source, target] if !source.is_empty() && !target.is_empty() => {
                Ok(Self { source: source.into(), target: target.into(), read_only })
            }
            _ => Err(UserError::new(format!("{} is not a mount", quoted(text)))
                .hint("write `SRC:DST` or `SRC:DST:ro`")),
        }
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.read_only { ":ro" } else { "" };
        write!(f, "{}:{}{mode}", self.source.display(), self.target.display())
    }
}

impl RoleSpec {
    pub fn replica_limit(&self) -> u32 {
        self.max_replicas.unwrap_or(self.replicas)
    }

    /// What the role needs in order to start. An elastic role starts with its minimum.
    pub fn demand(&self) -> Demand {
        Demand {
            gpus: self.gpus,
            gpu_model: self.gpu_model.clone(),
            gpu_memory: self.gpu_memory,
            cpus: self.cpus,
            memory: self.memory,
            scratch: self.scratch.unwrap_or_default(),
            replicas: self.replicas,
            max_replicas: if self.elastic { self.replicas } else { self.replica_limit() },
            one_per_node: self.one_per_node,
            prefers_empty_gpu: self.prefers_empty_gpu,
            labels: self.labels.clone(),
            features: self.features.clone(),
            hosts: self.hosts.clone(),
            exclude: self.exclude.clone(),
            cuda: self.cuda,
            has_image: self.image.is_some(),
            unfit_nodes: BTreeMap::new(),
        }
    }

    /// Whether the role runs the image's own command, which expects the image's own working directory.
    pub fn uses_image_command(&self) -> bool {
        self.command.is_empty() && self.entrypoint.is_none()
    }

    fn check_entrypoint(&self) -> Result<(), UserError> {
        let Some(entrypoint) = &self.entrypoint else { return Ok(()) };
        if self.image.is_none() {
            return Err(UserError::new("the job has an entry point and no image")
                .hint("name the image, or put the program at the start of the command"));
        }
        check_argument(entrypoint)
    }

    pub(super) fn check(&self, needs_command: bool) -> Result<(), UserError> {
        if needs_command && self.command.is_empty() && self.image.is_none() {
            return Err(UserError::new("the job has no command")
                .hint("put it after `--`, or under `command` in the job file"));
        }
        if needs_command && self.command.is_empty() && self.entrypoint.as_deref() == Some("") {
            return Err(UserError::new("the job has neither an entry point nor a command")
                .hint("put the command after `--`"));
        }
        self.check_entrypoint()?;
        let has_gpus = self.demand().devices() > 0 || self.auto_gpu_memory;
        if self.gpu_model.is_some() && !has_gpus {
            return Err(UserError::new("the job names a GPU model and asks for no GPU")
                .hint("write `MODEL:COUNT`, as in `h100:2`"));
        }
        for argument in &self.command {
            check_argument(argument)?;
        }
        self.image.as_deref().map(check_image).transpose()?;
        self.gpu_model.as_deref().map(check_gpu_model).transpose()?;
        check_gpus(self.gpus)?;
        self.gpu_memory.map(check_gpu_memory).transpose()?;
        check_task_count(self.replicas.into())?;
        if self.replica_limit() < self.replicas {
            return Err(UserError::new("the range of replicas runs backwards")
                .hint("put the smaller number first"));
        }
        if self.elastic && (self.one_per_node || self.replica_limit() == self.replicas) {
            return Err(UserError::new(
                "an elastic role has a range of replicas, which may share nodes",
            ));
        }
        check_labels(&self.labels)?;
        within(self.features.len(), 0, limits::LABELS, "the number of features")?;
        for feature in &self.features {
            check_feature(feature)?;
        }
        within(self.hosts.len().max(self.exclude.len()), 0, limits::HOSTS, "the number of hosts")?;
        self.cpus.map(check_cpus).transpose()?;
        self.memory.map(check_memory).transpose()?;
        self.scratch.map(check_scratch).transpose()?;
        for (name, value) in &self.env {
            environment::check_stated(name, value)?;
        }
        self.workdir.as_deref().map(directories::check_path).transpose()?;
        check_mount_count(self.mounts.len())?;
        for (position, mount) in self.mounts.iter().enumerate() {
            directories::check_path(&mount.source)?;
            directories::check_target(&mount.target, self.image.is_some())?;
            if self.mounts[..position].iter().any(|other| other.target == mount.target) {
                return Err(UserError::new(format!("two mounts go to {}", mount.target.display())));
            }
        }
        Ok(())
    }
}
