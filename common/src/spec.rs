//! What a job asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{Locality, Signal},
    array::Array,
    environment::{self, Environment},
    folders,
    ids::{BookingId, ClassName, JobId, NodeName, PoolName, RoleName, UserName},
    inventory::{Labels, check_labels},
    limits,
    mistake::{Mistake, excerpt, quoted},
    time::Timestamp,
    units::{Bytes, Cpus, Gpus, Span},
};

pub const DEFAULT_GRACE: Span = Span(30);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobSpec {
    pub name: String,
    /// Without it, the user's usual class. A job that has been accepted always has one.
    pub class: Option<ClassName>,
    /// Without it, the class's own.
    pub pool: Option<PoolName>,
    pub booking: Option<BookingId>,
    /// One task for each index, such as `0-999%8`. They start, end and are preempted one by one.
    #[schema(value_type = Option<String>)]
    pub array: Option<Array>,
    /// It uses only idle capacity, counts against no share or quota, and is preempted first.
    #[serde(default)]
    pub opportunistic: bool,
    /// Opts out of preemption, and so counts against its user's allotment.
    #[serde(default)]
    pub no_preempt: bool,
    /// What its tasks get at a preemption or a time limit.
    #[serde(default = "default_signal")]
    pub signal: Signal,
    /// How long the job may run. Without it, for ever.
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Span>,
    /// How long a task has between being asked to stop and SIGKILL.
    #[serde(rename = "grace_s", default = "default_grace")]
    pub grace: Span,
    /// A file on the node that gets the log too. `%j` is the job's id, `%x` its name and `%t` the task.
    #[schema(value_type = Option<String>)]
    pub output: Option<PathBuf>,
    /// Higher goes first, among its user's jobs. One point is worth a day of waiting.
    #[serde(default)]
    pub priority: i32,
    /// When it should have finished. It is never stopped for missing this.
    pub deadline: Option<Timestamp>,
    #[serde(default = "default_locality")]
    pub locality: Locality,
    pub roles: Vec<RoleSpec>,
}

fn default_locality() -> Locality {
    Locality::Pack
}

fn default_signal() -> Signal {
    Signal::Term
}

fn default_grace() -> Span {
    DEFAULT_GRACE
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RoleSpec {
    pub name: RoleName,
    pub replicas: u32,
    /// With this, the role takes as many up to it as are free at the start.
    pub max_replicas: Option<u32>,
    /// In place of that, it starts with `replicas`, and then grows and shrinks with its share.
    pub elastic: bool,
    pub one_per_node: bool,
    /// Without it, the task runs the node's own software.
    pub image: Option<String>,
    /// Empty for the image's own command.
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// A whole number, or a fraction of one GPU.
    pub gpus: Gpus,
    /// `h100`, or `a100|h100`.
    pub gpu_model: Option<String>,
    /// With whole GPUs, the least that each must have. Otherwise, the task's part of one.
    #[serde(rename = "gpu_memory_bytes")]
    pub gpu_memory: Option<Bytes>,
    /// A node must have all of these.
    pub labels: BTreeMap<String, String>,
    /// If there are any, only these nodes.
    pub hosts: BTreeSet<NodeName>,
    pub exclude: BTreeSet<NodeName>,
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
            max_replicas: None,
            elastic: false,
            one_per_node: false,
            gpus: Gpus(0),
            gpu_model: None,
            gpu_memory: None,
            labels: Labels::new(),
            hosts: BTreeSet::new(),
            exclude: BTreeSet::new(),
            cpus: None,
            memory: None,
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
    pub replicas: u32,
    pub max_replicas: u32,
    pub one_per_node: bool,
    pub labels: Labels,
    pub hosts: BTreeSet<NodeName>,
    pub exclude: BTreeSet<NodeName>,
}

impl Demand {
    /// How many GPUs each task is on, wholly or in part.
    pub fn devices(&self) -> u32 {
        let whole = u32::try_from(self.gpus.0.div_ceil(1000)).unwrap_or(u32::MAX);
        whole.max(self.gpu_memory.is_some().into())
    }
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

pub(crate) fn check_gpus(gpus: Gpus) -> Result<Gpus, Mistake> {
    if gpus > Gpus::whole(1) && !gpus.is_whole() {
        return Err(Mistake::new(format!(
            "{gpus} is neither a whole number of GPUs nor a part of one"
        ))
        .hint("write a count such as `2`, or a fraction such as `0.25`"));
    }
    within(gpus, Gpus(0), limits::GPUS, "a task's GPUs")
}

pub(crate) fn check_gpu_memory(memory: Bytes) -> Result<Bytes, Mistake> {
    within(memory, Bytes::mib(1), limits::MEMORY, "a task's GPU memory")
}

pub(crate) fn check_priority(priority: i64) -> Result<i32, Mistake> {
    let most = i64::from(limits::PRIORITY);
    within(priority, -most, most, "a priority").map(|priority| priority as i32)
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
    within(count, 1, limits::TASKS, "the number of tasks").map(drop)
}

pub(crate) fn check_role_count(count: usize) -> Result<(), Mistake> {
    within(count, 1, limits::ROLES, "the number of roles").map(drop)
}

pub(crate) fn check_name(name: &str) -> Result<(), Mistake> {
    if !name.is_empty() && excerpt(name, limits::JOB_NAME_CHARACTERS) == name {
        return Ok(());
    }
    Err(Mistake::new(format!("{} is not a valid job name", quoted(name)))
        .hint(format!("use 1 to {} characters on one line", limits::JOB_NAME_CHARACTERS)))
}

pub(crate) fn check_gpu_model(model: &str) -> Result<(), Mistake> {
    let is_name = |name: &str| name.contains(|c: char| c.is_ascii_alphanumeric());
    if model.split('|').all(is_name) && excerpt(model, 256) == model {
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
    pub fn most_replicas(&self) -> u32 {
        self.max_replicas.unwrap_or(self.replicas)
    }

    /// To start with.
    pub fn demand(&self) -> Demand {
        Demand {
            gpus: self.gpus,
            gpu_model: self.gpu_model.clone(),
            gpu_memory: self.gpu_memory,
            cpus: self.cpus,
            memory: self.memory,
            replicas: self.replicas,
            max_replicas: if self.elastic { self.replicas } else { self.most_replicas() },
            one_per_node: self.one_per_node,
            labels: self.labels.clone(),
            hosts: self.hosts.clone(),
            exclude: self.exclude.clone(),
        }
    }

    fn check(&self) -> Result<(), Mistake> {
        if self.command.is_empty() && self.image.is_none() {
            return Err(Mistake::new("the job has no command")
                .hint("put it after `--`, or under `command` in the job file"));
        }
        if self.gpu_model.is_some() && self.gpus == Gpus(0) && self.gpu_memory.is_none() {
            return Err(Mistake::new("the job names a GPU model and asks for no GPU")
                .hint("write `MODEL:COUNT`, as in `h100:2`"));
        }
        self.command.iter().try_for_each(|argument| check_argument(argument))?;
        self.image.as_deref().map(check_image).transpose()?;
        self.gpu_model.as_deref().map(check_gpu_model).transpose()?;
        check_gpus(self.gpus)?;
        self.gpu_memory.map(check_gpu_memory).transpose()?;
        check_task_count(self.replicas.into())?;
        if self.most_replicas() < self.replicas {
            return Err(Mistake::new("the range of replicas runs backwards")
                .hint("put the smaller number first"));
        }
        if self.elastic && (self.one_per_node || self.most_replicas() == self.replicas) {
            return Err(Mistake::new(
                "an elastic role has a range of replicas, which may share nodes",
            ));
        }
        check_labels(&self.labels)?;
        within(self.hosts.len().max(self.exclude.len()), 0, limits::HOSTS, "the number of hosts")?;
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

impl Default for JobSpec {
    fn default() -> Self {
        Self {
            name: String::new(),
            class: None,
            pool: None,
            booking: None,
            array: None,
            opportunistic: false,
            no_preempt: false,
            signal: default_signal(),
            time_limit: None,
            grace: DEFAULT_GRACE,
            output: None,
            priority: 0,
            deadline: None,
            locality: default_locality(),
            roles: Vec::new(),
        }
    }
}

impl JobSpec {
    /// Checks all that can be checked without knowing the cluster.
    pub fn check(&self) -> Result<(), Mistake> {
        check_role_count(self.roles.len())?;
        for (position, role) in self.roles.iter().enumerate() {
            let place = |mistake: Mistake| match self.roles.len() {
                1 => mistake,
                _ => mistake.at(format_args!("role {}", role.name)),
            };
            role.check().map_err(place)?;
            if self.roles[..position].iter().any(|other| other.name == role.name) {
                return Err(Mistake::new(format!("two roles are named {}", role.name)));
            }
        }
        check_task_count(self.most_tasks())?;
        self.check_kind()?;
        check_priority(self.priority.into())?;
        check_name(&self.name)?;
        self.time_limit.map(check_time).transpose()?;
        check_grace(self.grace)?;
        self.output.as_deref().map(folders::check_path).transpose()?;
        Ok(())
    }

    fn check_kind(&self) -> Result<(), Mistake> {
        let fault = match () {
            () if self.array.is_some() && self.most_tasks() > 1 => {
                "each index of an array is one task, with no replicas, nodes or other roles"
            }
            () if self.roles.iter().filter(|role| role.elastic).count() > 1 => {
                "only one role of a job may be elastic"
            }
            () if self.opportunistic && self.no_preempt => {
                "an opportunistic job cannot opt out of preemption"
            }
            () if self.booking.is_some() && (self.opportunistic || self.pool.is_some()) => {
                "a job in a booking has no pool, and is not opportunistic"
            }
            () => return Ok(()),
        };
        Err(Mistake::new(fault))
    }

    /// Of an array, those of one index.
    pub fn most_tasks(&self) -> u64 {
        self.roles.iter().map(|role| u64::from(role.most_replicas())).sum()
    }

    /// A role's tasks have the ids from this one on.
    pub fn first_task_of(&self, role: usize) -> u32 {
        self.roles.iter().take(role).map(RoleSpec::most_replicas).sum()
    }

    /// Every task that it may have, in order: its id, its role and its index there.
    pub fn tasks(&self) -> Box<dyn Iterator<Item = (u32, &RoleSpec, u32)> + '_> {
        if let Some((array, role)) = self.array.as_ref().zip(self.roles.first()) {
            return Box::new(array.indexes_from(0).map(move |index| (index, role, index)));
        }
        let tasks = self
            .roles
            .iter()
            .flat_map(|role| (0..role.most_replicas()).map(move |index| (role, index)));
        Box::new(tasks.zip(0..).map(|((role, index), id)| (id, role, index)))
    }

    pub fn has_task(&self, id: u32) -> bool {
        self.array.as_ref().map_or(u64::from(id) < self.most_tasks(), |array| array.contains(id))
    }

    /// The role whose tasks are placed one by one, with its position: an array's, or an elastic one.
    pub fn growing_role(&self) -> Option<(usize, &RoleSpec)> {
        self.roles.iter().enumerate().find(|(_, role)| role.elastic || self.array.is_some())
    }

    /// One task's output file. Several tasks never share one: without `%t`, it is added.
    pub fn output_of(&self, job: JobId, role: &RoleName, index: u32) -> Option<PathBuf> {
        // A name must not lead to another folder.
        let name = self.name.replace('/', "_").replace("..", "__");
        let mut pattern = self.output.as_ref()?.to_string_lossy().into_owned();
        if (self.most_tasks() > 1 || self.array.is_some()) && !pattern.contains("%t") {
            pattern += ".%t";
        }
        let path =
            pattern.replace("%j", &job.to_string()).replace("%t", &format!("{role}.{index}"));
        Some(path.replace("%x", &name).into())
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
