//! What a job asks for.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    environment::{self, Environment},
    folders,
    ids::{JobId, RoleName, UserName},
    limits,
    mistake::{Mistake, excerpt, quoted},
    units::{Bytes, Cpus, Span},
};

pub const DEFAULT_GRACE: Span = Span(30);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobSpec {
    pub name: String,
    /// How long the job may run. Without it, for ever.
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Span>,
    /// How long a task has between SIGTERM and SIGKILL.
    #[serde(rename = "grace_s", default = "default_grace")]
    pub grace: Span,
    /// A file on the node that gets the log too. `%j` is the job's id and `%x` its name.
    #[schema(value_type = Option<String>)]
    pub output: Option<PathBuf>,
    pub roles: Vec<RoleSpec>,
}

fn default_grace() -> Span {
    DEFAULT_GRACE
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RoleSpec {
    pub name: RoleName,
    pub replicas: u32,
    /// Without it, the task runs the node's own software.
    pub image: Option<String>,
    /// Empty for the image's own command.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub gpus: u32,
    pub gpu_model: Option<String>,
    /// Without it, the task's part of the node.
    pub cpus: Option<Cpus>,
    /// Without it, the task's part of the node.
    #[serde(rename = "memory_bytes")]
    pub memory: Option<Bytes>,
    pub mounts: Vec<Mount>,
    #[schema(value_type = Option<String>)]
    pub workdir: Option<PathBuf>,
}

impl Default for RoleSpec {
    fn default() -> Self {
        Self {
            name: RoleName::main(),
            replicas: 1,
            image: None,
            command: Vec::new(),
            env: BTreeMap::new(),
            gpus: 0,
            gpu_model: None,
            cpus: None,
            memory: None,
            mounts: Vec::new(),
            workdir: None,
        }
    }
}

/// Everything about a task that placement looks at.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub gpus: u32,
    pub gpu_model: Option<String>,
    pub cpus: Option<Cpus>,
    pub memory: Option<Bytes>,
}

/// Who a job runs as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Identity {
    pub name: UserName,
    pub uid: u32,
    pub gid: u32,
    #[schema(value_type = Option<String>)]
    pub home: Option<PathBuf>,
}

/// A job as the coordinator has accepted it. It never changes afterwards.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accepted {
    pub user: Identity,
    pub spec: JobSpec,
    /// From the submitter's shell. It often holds secrets, so no listing shows it.
    pub inherited_env: Environment,
}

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
    type Err = Mistake;

    fn from_str(text: &str) -> Result<Self, Mistake> {
        let mut parts: Vec<&str> = text.trim().split(':').collect();
        let is_mode = |part: &mut &str| ["ro", "rw"].contains(&part.to_lowercase().as_str());
        let read_only = parts.pop_if(is_mode).is_some_and(|mode| mode.eq_ignore_ascii_case("ro"));
        match parts[..] {
            [source @ target] | [source, target] if !source.is_empty() && !target.is_empty() => {
                Ok(Self { source: source.into(), target: target.into(), read_only })
            }
            _ => Err(Mistake::new(format!("{} is not a mount", quoted(text)))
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

fn within<T>(value: T, least: T, most: T, what: &str) -> Result<T, Mistake>
where
    T: PartialOrd + fmt::Display,
{
    if value >= least && value <= most {
        return Ok(value);
    }
    let fault = if value < least { "too small" } else { "too large" };
    Err(Mistake::new(format!("{value} is {fault} for {what}"))
        .hint(format!("give an amount from {least} to {most}")))
}

pub(crate) fn check_gpus(count: u32) -> Result<u32, Mistake> {
    within(count, 0, limits::GPUS, "a task's GPUs")
}

pub(crate) fn check_cpus(cpus: Cpus) -> Result<Cpus, Mistake> {
    within(cpus, limits::LEAST_CPUS, limits::CPUS, "a task's CPUs")
}

pub(crate) fn check_memory(memory: Bytes) -> Result<Bytes, Mistake> {
    within(memory, limits::LEAST_MEMORY, limits::MEMORY, "a task's memory")
}

pub(crate) fn check_time(limit: Span) -> Result<Span, Mistake> {
    within(limit, Span(1), limits::TIME, "a time limit")
}

pub(crate) fn check_grace(grace: Span) -> Result<Span, Mistake> {
    within(grace, Span(0), limits::GRACE, "a grace period")
}

pub(crate) fn check_mount_count(count: usize) -> Result<(), Mistake> {
    within(count, 0, limits::MOUNTS, "the number of mounts").map(drop)
}

pub(crate) fn check_task_count(count: u64) -> Result<(), Mistake> {
    if count == 1 {
        return Ok(());
    }
    Err(Mistake::new(format!("a job has one task, and this one has {count}"))
        .hint("give it one role with one replica"))
}

pub(crate) fn check_name(name: &str) -> Result<(), Mistake> {
    if !name.is_empty() && excerpt(name, limits::JOB_NAME_CHARACTERS) == name {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not a valid job name", quoted(name)))
        .hint(format!("use 1 to {} characters on one line", limits::JOB_NAME_CHARACTERS)))
}

pub(crate) fn check_gpu_model(model: &str) -> Result<(), Mistake> {
    if model.contains(|c: char| c.is_ascii_alphanumeric()) && excerpt(model, 64) == model {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not a GPU model", quoted(model)))
        .hint("`remuda gpus` lists the models"))
}

/// An image's name becomes part of a URL path on Docker's API, so it must stay a name.
pub(crate) fn check_image(image: &str) -> Result<(), Mistake> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let starts_well = |part: &str| part.starts_with(|c: char| c.is_ascii_alphanumeric());
    if image.len() <= 512 && image.chars().all(allowed) && image.split('/').all(starts_well) {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not an image name", quoted(image)))
        .hint("write `[REGISTRY/]NAME[:TAG]`, as for `docker run`"))
}

pub(crate) fn check_argument(text: &str) -> Result<(), Mistake> {
    if text.contains('\0') {
        return Err(Mistake::new(format!("{} holds a NUL character", quoted(text))));
    }
    if Bytes::of(text.len()) > limits::ARGUMENT {
        return Err(Mistake::new(format!("{} is 128 KiB or longer", quoted(text)))
            .hint("Linux cannot pass so long a text to a program; put it in a file"));
    }
    Ok(())
}

impl RoleSpec {
    pub fn demand(&self) -> Demand {
        Demand {
            gpus: self.gpus,
            gpu_model: self.gpu_model.clone(),
            cpus: self.cpus,
            memory: self.memory,
        }
    }

    fn check(&self) -> Result<(), Mistake> {
        if self.command.is_empty() && self.image.is_none() {
            return Err(Mistake::new("the job has no command")
                .hint("put it after `--`, or under `command` in the job file"));
        }
        if self.gpu_model.is_some() && self.gpus == 0 {
            return Err(Mistake::new("the job names a GPU model and asks for no GPU")
                .hint("write `MODEL:COUNT`, as in `h100:2`"));
        }
        self.command.iter().try_for_each(|argument| check_argument(argument))?;
        self.image.as_deref().map(check_image).transpose()?;
        self.gpu_model.as_deref().map(check_gpu_model).transpose()?;
        check_gpus(self.gpus)?;
        self.cpus.map(check_cpus).transpose()?;
        self.memory.map(check_memory).transpose()?;
        self.env.iter().try_for_each(|(name, value)| environment::check_stated(name, value))?;
        self.workdir.as_deref().map(folders::check_path).transpose()?;
        check_mount_count(self.mounts.len())?;
        for (position, mount) in self.mounts.iter().enumerate() {
            folders::check_path(&mount.source)?;
            folders::check_target(&mount.target, self.image.is_some())?;
            if self.mounts[..position].iter().any(|other| other.target == mount.target) {
                return Err(Mistake::new(format!("two mounts go to {}", mount.target.display())));
            }
        }
        Ok(())
    }
}

impl JobSpec {
    /// Checks all that can be checked without knowing the cluster.
    pub fn check(&self) -> Result<(), Mistake> {
        check_task_count(self.roles.iter().map(|role| u64::from(role.replicas)).sum())?;
        check_task_count(self.roles.len() as u64)?;
        self.roles.iter().try_for_each(RoleSpec::check)?;
        check_name(&self.name)?;
        self.time_limit.map(check_time).transpose()?;
        check_grace(self.grace)?;
        self.output.as_deref().map(folders::check_path).transpose()?;
        Ok(())
    }

    /// The output file, with `%j` and `%x` filled in.
    pub fn output_of(&self, job: JobId) -> Option<PathBuf> {
        // A name must not lead to another folder.
        let name = self.name.replace('/', "_").replace("..", "__");
        let pattern = self.output.as_ref()?.to_string_lossy();
        Some(pattern.replace("%j", &job.to_string()).replace("%x", &name).into())
    }

    /// What the job's one task needs.
    pub fn demand(&self) -> Demand {
        self.roles.first().map(RoleSpec::demand).unwrap_or_default()
    }

    /// Each task's role and its index in that role, in the order that attempt ids count them.
    pub fn tasks(&self) -> impl Iterator<Item = (&RoleSpec, u32)> {
        self.roles.iter().flat_map(|role| (0..role.replicas).map(move |index| (role, index)))
    }
}

/// The name of a job that gives none: its script, else its program, else its image.
pub(crate) fn default_name(role: &RoleSpec) -> String {
    let file_name = |word: &String| Some(Path::new(word).file_name()?.to_str()?.to_owned());
    let is_script = |word: &&String| {
        !word.contains(char::is_whitespace) && [".py", ".sh"].iter().any(|end| word.ends_with(end))
    };
    let word = role.command.iter().find(is_script).or(role.command.first()).or(role.image.as_ref());
    let name = excerpt(&word.and_then(file_name).unwrap_or_default(), 40);
    if check_name(&name).is_ok() { name } else { "job".to_owned() }
}
