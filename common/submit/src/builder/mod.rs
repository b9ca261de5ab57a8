//! A job while it is put together from a file and flags, which both speak in the same settings.

mod files;

use std::{
    path::{Component, Path, PathBuf},
    str::FromStr,
};

use remuda_common::{
    base::{
        error::{UserError, quoted},
        hostlist,
        ids::{RoleName, SecretName},
        limits,
        time::{TimeZone, Timestamp},
        units::{Bytes, Gpus, plain_number, whole_number, yes_or_no},
    },
    job::{
        dependencies::{Condition, Dependency},
        directories, environment,
        files::{Git, Upload, Workspace},
        spec::{self, JobSpec, Mount, RoleSpec, priority},
    },
    node::inventory::{check_labels, read_labels},
};

use crate::job_file::ROLE_KEYS;

pub(crate) use self::files::InputParts;

/// Where and when the person is, which gives meaning to relative paths, `~` and deadlines.
#[derive(Debug, Clone)]
pub struct SubmitContext {
    pub folder: PathBuf,
    pub home: Option<PathBuf>,
    pub now: Timestamp,
    pub zone: TimeZone,
}

impl SubmitContext {
    pub(crate) fn resolve(&self, path: &Path) -> Result<PathBuf, UserError> {
        let whole = match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => self.folder.join(path),
        };
        let mut clean = PathBuf::new();
        for part in whole.components() {
            match part {
                Component::ParentDir => drop(clean.pop()),
                other => clean.push(other),
            }
        }
        directories::check_path(&clean)?;
        Ok(clean)
    }
}

/// A setting that takes one piece of text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Setting {
    Name,
    Class,
    Pool,
    Booking,
    Array,
    Opportunistic,
    NoPreempt,
    Signal,
    Time,
    Grace,
    Output,
    Priority,
    Deadline,
    Locality,
    Image,
    Entrypoint,
    Cuda,
    Gpus,
    GpuMemory,
    Cpus,
    Memory,
    Workdir,
    /// `4`, or `2..16` for an elastic role.
    Replicas,
    /// Replicas with a node each: `4` or `2..8`.
    Nodes,
    /// Adds `KEY=VALUE`, or several with commas.
    Label,
    Hosts,
    Exclude,
    /// Adds a mount, or replaces the one with the same target.
    Mount,
    /// `NAME=VALUE`.
    Variable,
    /// A line for the shell.
    Script,
    Exclusive,
    /// Adds `a&b`.
    Constraint,
    Auxiliary,
    /// Adds roles that this one waits for.
    After,
    Lead,
    /// Adds jobs, with commas.
    AfterJobs(Condition),
    Retries,
    RetryDelay,
    Requeue,
    OnNodeLoss,
    Speculate,
    /// These two add one, or several with commas.
    Secret,
    Port,
    Webhook,
    Trace,
    Upload,
    Git,
    GitRef,
    GitSecret,
    /// Adds `SOURCE[,to=PATH][,sha256=HEX][,unpack]`.
    Input,
    /// Adds one.
    Outputs,
    Checkpoint,
}

#[derive(Debug, Clone)]
pub struct JobBuilder {
    pub(crate) context: SubmitContext,
    /// The roles here are those before the one being set.
    pub(crate) job: JobSpec,
    pub(crate) role: RoleSpec,
    /// A name taken from a line for the shell, whose words the command no longer shows.
    script_name: Option<String>,
}

impl Setting {
    fn is_of_a_role(self) -> bool {
        ROLE_KEYS.iter().any(|(_, key)| key.settings().contains(&self))
    }
}

impl JobBuilder {
    pub fn new(context: SubmitContext) -> Self {
        Self { context, job: JobSpec::default(), role: RoleSpec::default(), script_name: None }
    }

    /// Goes on from a job that has no roles yet.
    pub fn based_on(context: SubmitContext, job: JobSpec) -> Self {
        Self { job, ..Self::new(context) }
    }

    pub fn first_role(&mut self, role: RoleSpec) {
        self.role = role;
    }

    /// Keeps the role being set, and goes on with another.
    pub fn next_role(&mut self, role: RoleSpec) {
        self.job.roles.push(std::mem::replace(&mut self.role, role));
    }

    /// For a flag. One that would override a different value in each role is refused.
    pub fn set_everywhere(&mut self, setting: Setting, text: &str) -> Result<(), UserError> {
        use Setting::{Cpus, GpuMemory, Gpus, Memory, Nodes, Replicas};
        if matches!(setting, Gpus | GpuMemory | Cpus | Memory | Nodes | Replicas) {
            self.require_one_role()?;
            // A flag says what each node has, so nothing is left to divide.
            if let Some(batch) = &mut self.job.slurm {
                batch.divide = None;
                batch.gpus_per_task.take_if(|_| setting == Gpus);
                batch.cpus_per_task.take_if(|_| setting == Cpus);
                if setting == Cpus {
                    batch.cpus_per_gpu = None;
                }
                if setting == Memory {
                    batch.memory_per_cpu_bytes = None;
                    batch.memory_per_gpu_bytes = None;
                }
            }
        }
        for position in (0..self.job.roles.len()).filter(|_| setting.is_of_a_role()) {
            std::mem::swap(&mut self.role, &mut self.job.roles[position]);
            let outcome = self.set(setting, text);
            std::mem::swap(&mut self.role, &mut self.job.roles[position]);
            outcome?;
        }
        self.set(setting, text)
    }

    pub fn require_one_role(&self) -> Result<(), UserError> {
        if self.job.roles.is_empty() {
            Ok(())
        } else {
            Err(UserError::new("the job has several roles, and this is of one")
                .hint("set it under that role in the job file"))
        }
    }

    pub fn set(&mut self, setting: Setting, text: &str) -> Result<(), UserError> {
        let trimmed = text.trim();
        let path = || self.context.resolve(Path::new(trimmed));
        match setting {
            Setting::Name => {
                spec::check_name(trimmed)?;
                self.job.name = trimmed.to_owned();
            }
            Setting::Class => self.job.class = Some(trimmed.parse()?),
            Setting::Pool => self.job.pool = Some(trimmed.parse()?),
            Setting::Booking => self.job.booking = Some(trimmed.parse()?),
            Setting::Array => self.job.array = Some(trimmed.parse()?),
            Setting::Opportunistic => self.job.opportunistic = yes_or_no(trimmed)?,
            Setting::NoPreempt => self.job.no_preempt = yes_or_no(trimmed)?,
            Setting::Signal => {
                self.job.signal = trimmed.to_uppercase().trim_start_matches("SIG").parse()?
            }
            Setting::Time => self.job.time_limit = Some(spec::check_time(text.parse()?)?),
            Setting::Grace => self.job.grace = spec::check_grace(text.parse()?)?,
            Setting::Output => self.job.output = Some(path()?),
            Setting::Priority => self.job.priority = priority(trimmed)?,
            Setting::Deadline => {
                let SubmitContext { now, zone, .. } = &self.context;
                self.job.deadline = Some(Timestamp::typed(text, *now, zone)?);
            }
            Setting::Locality => {
                self.job.locality =
                    trimmed.parse().map_err(|m: UserError| m.hint("`pack` is the default"))?
            }
            Setting::GpuMemory => {
                (self.role.auto_gpu_memory, self.role.gpu_memory) =
                    size_or_auto(trimmed, spec::check_gpu_memory)?;
            }
            Setting::Nodes | Setting::Replicas => {
                let (least, most) = range(trimmed)?;
                self.role.replicas = least;
                self.role.one_per_node = setting == Setting::Nodes;
                self.role.max_replicas = Some(most).filter(|most| *most != least);
                self.role.elastic = setting == Setting::Replicas && most != least;
            }
            Setting::Label => {
                self.role.labels.extend(read_labels(text)?);
                check_labels(&self.role.labels)?;
            }
            Setting::Hosts => self.role.hosts = hostlist::expand(text)?.into_iter().collect(),
            Setting::Exclude => self.role.exclude = hostlist::expand(text)?.into_iter().collect(),
            Setting::Image => {
                spec::check_image(trimmed)?;
                self.role.image = Some(trimmed.to_owned());
            }
            Setting::Entrypoint => self.role.entrypoint = Some(trimmed.to_owned()),
            Setting::Cuda => self.role.cuda = Some(trimmed.parse()?),
            Setting::Gpus => (self.role.gpu_model, self.role.gpus) = gpus(trimmed)?,
            Setting::Cpus => self.role.cpus = Some(spec::check_cpus(text.parse()?)?),
            Setting::Memory => {
                (self.role.auto_memory, self.role.memory) =
                    size_or_auto(trimmed, spec::check_memory)?;
            }
            Setting::Workdir => self.role.workdir = Some(path()?),
            Setting::Mount => self.add_mount(text.parse()?)?,
            Setting::Variable => {
                let (name, value) = text.split_once('=').ok_or_else(|| {
                    UserError::new(format!("{} has no value", quoted(text)))
                        .hint("write `NAME=VALUE`")
                })?;
                self.set_variable(name, value)?;
            }
            Setting::Exclusive => self.job.exclusive = yes_or_no(trimmed)?,
            Setting::Constraint => {
                for feature in text.split(['&', ',']).map(str::trim) {
                    spec::check_feature(feature)?;
                    self.role.features.insert(feature.to_owned());
                }
            }
            Setting::Auxiliary => self.role.auxiliary = yes_or_no(trimmed)?,
            Setting::After => self
                .role
                .after
                .extend(list::<RoleName>(text).map_err(|error| {
                    error.hint("name a role; `after_ok` waits for another job")
                })?),
            Setting::Lead => self.job.lead = Some(trimmed.parse()?),
            Setting::AfterJobs(condition) => {
                let jobs = list(&text.replace(':', ","))?;
                self.job
                    .after
                    .jobs
                    .extend(jobs.into_iter().map(|job| Dependency { job, condition }));
            }
            Setting::Retries => {
                self.job.retries.count = spec::within(
                    whole_number(trimmed)?,
                    0,
                    limits::RETRIES.into(),
                    "the number of retries",
                )? as u32
            }
            Setting::RetryDelay => self.job.retries.delay = text.parse()?,
            Setting::Requeue => self.job.retries.requeue = Some(yes_or_no(trimmed)?),
            Setting::OnNodeLoss => self.job.retries.on_node_loss = Some(trimmed.parse()?),
            Setting::Speculate => self.job.speculate = yes_or_no(trimmed)?,
            // What follows `=` would be the secret itself, so it stays out of the message.
            Setting::Secret if text.contains('=') => {
                return Err(UserError::new("this takes a secret's name, and no value")
                    .hint("store the value with `remuda secret set NAME`"));
            }
            Setting::Secret => self.job.secrets.extend(list::<SecretName>(text)?),
            Setting::Port => {
                self.job.ports.extend(list::<Port>(text)?.into_iter().map(|port| port.0))
            }
            Setting::Webhook => self.job.webhook = Some(text.parse()?),
            Setting::Trace => self.job.trace = yes_or_no(trimmed)?,
            Setting::Upload => {
                self.job.files.workspace =
                    Some(Workspace::Upload(Upload { path: path()?, bundle: None }))
            }
            Setting::Git => self.set_git(trimmed)?,
            Setting::GitRef => {
                Git::check_reference(trimmed)?;
                self.git()?.reference = Some(trimmed.to_owned());
            }
            Setting::GitSecret => self.git()?.secret = Some(trimmed.parse()?),
            Setting::Input => self.add_input(InputParts::of_flag(trimmed))?,
            Setting::Outputs => self.job.files.outputs.push(files::in_workspace(trimmed)?),
            Setting::Checkpoint => self.set_checkpoint(trimmed)?,
            Setting::Script => {
                spec::check_argument(text)?;
                let first_words = RoleSpec {
                    command: text.split_whitespace().take(16).map(str::to_owned).collect(),
                    ..RoleSpec::default()
                };
                self.script_name.get_or_insert_with(|| spec::default_name(&first_words));
                self.role.command = ["/bin/sh", "-c", trimmed].map(str::to_owned).into();
            }
        }
        Ok(())
    }

    pub fn make_shell(&mut self) {
        self.job.shell = true;
    }

    /// For a Slurm script, its arguments.
    pub fn set_command(&mut self, command: Vec<String>) {
        if let Some(batch) = &mut self.job.slurm {
            batch.arguments = command;
            return;
        }

        self.role.command = command;
        self.script_name = None;
    }

    pub fn set_variable(&mut self, name: &str, value: &str) -> Result<(), UserError> {
        environment::check_stated(name, value)?;
        self.role.env.insert(name.to_owned(), value.to_owned());
        Ok(())
    }

    fn add_mount(&mut self, mut mount: Mount) -> Result<(), UserError> {
        if mount.target == mount.source || mount.target.starts_with("~") {
            mount.target = self.context.resolve(&mount.target)?;
        }
        mount.source = self.context.resolve(&mount.source)?;
        directories::check_path(&mount.target)?;
        self.role.mounts.retain(|other| other.target != mount.target);
        self.role.mounts.push(mount);
        spec::check_mount_count(self.role.mounts.len())
    }

    pub fn finish(self) -> Result<JobSpec, UserError> {
        let mut job = self.job;
        if job.name.is_empty() && job.shell && self.role.command.is_empty() {
            "shell".clone_into(&mut job.name);
        }
        if job.name.is_empty() {
            job.name = self.script_name.unwrap_or_else(|| spec::default_name(&self.role));
        }
        job.roles.push(self.role);
        job.check()?;
        Ok(job)
    }
}

/// Items with commas or spaces between them, and at least one.
fn list<T: FromStr<Err = UserError>>(text: &str) -> Result<Vec<T>, UserError> {
    let items = text.split([',', ' ']).filter(|item| !item.is_empty());
    match items.map(str::parse).collect::<Result<Vec<T>, _>>()? {
        // As from a variable that is not set.
        items if items.is_empty() => Err(UserError::new("this is empty")),
        items => Ok(items),
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Port(pub u16);

impl FromStr for Port {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let number = text.trim().parse().ok().filter(|port| *port > 0);
        number.map(Self).ok_or_else(|| {
            UserError::new(format!("{} is not a port", quoted(text)))
                .hint("give the one that the job listens on, such as `8888`")
        })
    }
}

fn task_count(text: &str) -> Result<u32, UserError> {
    let count = whole_number(text)?.unsigned_abs();
    spec::check_task_count(count).map(|()| count as u32)
}

/// `4`, `2..8`, or `2-8` as Slurm has it.
pub(crate) fn range(text: &str) -> Result<(u32, u32), UserError> {
    let ends = text
        .split_once("..")
        .or_else(|| text.split_once('-').filter(|(least, _)| !least.is_empty()));
    let (least, most) = ends.unwrap_or((text, text));
    let read = || match (task_count(least)?, task_count(most)?) {
        (least, most) if least <= most => Ok((least, most)),
        _ => Err(UserError::new(format!("the range {} runs backwards", quoted(text)))),
    };
    read().map_err(|error| error.hint(format!("write `4` or `2..8`, up to {}", limits::TASKS)))
}

/// `2`, `0.25` or `h100:2`.
pub fn gpus(text: &str) -> Result<(Option<String>, Gpus), UserError> {
    const HINT: &str =
        "write a count such as `2`, a fraction such as `0.25`, or a model too: `h100:2`";
    let (model, count) = match text.rsplit_once(':') {
        Some((model, count)) => (Some(model.trim().to_lowercase()), count),
        None => (None, text),
    };
    model.as_deref().map(spec::check_gpu_model).transpose()?;
    let count = plain_number(count).map_err(|error| error.hint(HINT))?;
    if count > 0.0 && count < 0.001 {
        return Err(UserError::new(format!("{} is less than a thousandth of a GPU", quoted(text)))
            .hint(HINT));
    }
    // Rounded down, so that six tasks of 0.1666 share one GPU.
    Ok((model, spec::check_gpus(Gpus((count * 1000.0 + 1e-6) as u64))?))
}

fn size_or_auto(
    text: &str,
    check: fn(Bytes) -> Result<Bytes, UserError>,
) -> Result<(bool, Option<Bytes>), UserError> {
    if text.eq_ignore_ascii_case("auto") {
        Ok((true, None))
    } else {
        Ok((false, Some(check(text.parse()?)?)))
    }
}
