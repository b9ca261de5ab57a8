//! What an agent fetches in order to create an attempt's container.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{ApiEndpoint, Fence};
use crate::{
    base::{
        ids::{GpuUuid, SecretName},
        secrets::Secret,
        signal::Signal,
        units::{Bytes, Cpus, Seconds},
    },
    job::{
        bundle::Bundle,
        directories::AllowList,
        environment::Environment,
        files::{Checkpoint, Files, InnerPath, WORKSPACE},
        network::Ports,
        process::ProcessSettings,
        slurm::{Output, TimeLimitSignal},
        spec::{Identity, RoleSpec},
    },
};

/// What an agent needs to create an attempt's container. The agent requests it by attempt id, which
/// keeps desired sets small.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub user: Identity,
    pub role: RoleSpec,
    /// The task's index within its role.
    pub index: u32,
    /// The number of tasks in the role.
    pub replicas: u32,
    /// The variables of the shell that the job was submitted from.
    pub inherited_env: Environment,
    #[serde(default)]
    pub process: ProcessSettings,
    pub time_limit: Option<Seconds>,
    pub cpus: Cpus,
    pub memory: Bytes,
    pub enforce_memory: bool,
    pub grace: Seconds,
    pub signal: Signal,
    pub output: Option<Output>,
    /// The directories of the node that the job may use.
    pub allowed: AllowList,
    /// The variables that describe the gang to the task and its frameworks. The job's own variables
    /// override these.
    pub gang_env: Environment,
    pub secrets: BTreeMap<SecretName, Secret>,
    /// `USER:PASSWORD` for the registry of the task's image.
    pub registry_login: Option<Secret>,
    /// Set if the task uses the host's network. With `None`, the task has a network of its own.
    pub network: Option<Network>,
    pub main: InitMode,
    pub staging: Option<Staging>,
    #[serde(default)]
    pub fence: Option<Fence>,
    /// How the agent reaches the REST API on behalf of this attempt.
    #[serde(rename = "link")]
    pub endpoint: ApiEndpoint,
    /// Whether the agent adds the steps of staging to the job's trace.
    pub is_traced: bool,
    /// `remuda run` will read the task's log, so the task waits for room and drops none of it.
    #[serde(default)]
    pub is_followed: bool,
}

impl Launch {
    pub fn has_workspace(&self) -> bool {
        self.staging.as_ref().is_some_and(|staging| staging.files.has_workspace(&self.role))
    }

    /// The checkpoint directory, as a path inside the task's container.
    pub fn checkpoint(&self) -> Option<PathBuf> {
        let files = &self.staging.as_ref()?.files;
        Some(match files.checkpoint.as_ref()? {
            Checkpoint::Shared(directory) => directory.clone(),
            Checkpoint::Relative(directory) => {
                let base = files.shared_base(&self.role).unwrap_or(WORKSPACE.as_ref());
                base.join(directory.path())
            }
        })
    }
}

/// The reply to a request for a [`Launch`]. The reply is null instead if the attempt is not
/// assigned to the node that asked.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaunchReply {
    #[serde(rename = "go")]
    Accepted(Box<Launch>),
    /// The attempt cannot start on any node, for this reason.
    Refused(String),
}

/// The settings of a task that uses the host's network.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub ports: Ports,
    /// Lines for /etc/hosts.
    pub hosts: String,
    /// Set if other tasks of the same gang are on this node.
    pub colocated: Option<Colocated>,
}

/// The combined resources of the tasks that one gang has on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Colocated {
    /// How many times the gang has been placed. Each placement gets a new /dev/shm.
    pub round: u32,
    /// The whole GPUs that these tasks hold. Fractions are left out.
    pub gpus: Vec<GpuUuid>,
    pub memory: Bytes,
}

/// What the container's init process runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InitMode {
    /// The role's command.
    Command,
    /// The role's command on a terminal, or a shell if the role has no command.
    Terminal,
    /// A Slurm batch job.
    Slurm {
        /// The script's text and its arguments. Only the first node has them. The other nodes just
        /// wait for job steps.
        script: Option<(String, Vec<String>)>,
        /// Proves to the job's other nodes that a step belongs to this job.
        step_key: Secret,
        warning: Option<TimeLimitSignal>,
    },
}

/// The files to fetch before an attempt starts, and to save after it ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staging {
    /// The job's file settings, with the placeholders in their patterns filled in.
    pub files: Files,
    pub git_login: Option<Secret>,
    /// The maximum size of a checkpoint.
    pub largest_checkpoint: Bytes,
    /// Always true. An agent of the previous release drops the checkpoint of a success without it.
    #[serde(rename = "job_goes_on")]
    pub saves_checkpoint_on_success: bool,
    /// The task's checkpoint counts only together with those of other tasks.
    #[serde(default)]
    pub is_in_gang: bool,
    /// This task is the one that must produce the job's outputs. If false, an output may be missing
    /// because another task produces it.
    #[serde(rename = "owes_outputs")]
    pub must_produce_outputs: bool,
}

/// The outputs and checkpoints of other attempts that go into one attempt's workspace. The list can
/// be very long, so an agent requests it over HTTP.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct UpstreamArtifacts {
    /// Each bundle of outputs, with the directory to unpack it in.
    pub outputs: Vec<(InnerPath, Bundle)>,
    /// Each checkpoint, with whether it comes from an earlier attempt of the same task.
    pub checkpoints: Vec<(Bundle, bool)>,
    /// For a repeated attempt, how long ago its job was first placed. What has been written to its
    /// output paths since then is the work of the earlier attempts.
    #[serde(default)]
    pub job_age: Option<Duration>,
}
