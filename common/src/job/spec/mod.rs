//! What a job asks for.

mod checks;
mod default_name;
mod fields;
mod role;
mod stages;

use std::{collections::BTreeSet, path::PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{
    checks::*,
    default_name::{default_name, name_of_shell_line},
    fields::spec_fields,
    role::{Demand, Mount, RoleSpec},
};
use crate::{
    base::{
        error::UserError,
        ids::{BookingId, ClassName, JobId, PoolName, RoleName, SecretName, UserName},
        limits,
        signal::Signal,
        time::Timestamp,
        units::Seconds,
        url::WebUrl,
    },
    job::{
        array::Array,
        dependencies::Dependencies,
        directories,
        environment::{self, Environment},
        files::Files,
        process::ProcessSettings,
        retries::Retries,
        slurm::Batch,
    },
};

pub const DEFAULT_GRACE: Seconds = Seconds(30);

/// What a job asks for.
// This type is at once the REST body, the journal's record and, by way of `RoleSpec`, part of the message
// to agents, which refuse unknown fields. So a new field needs `#[serde(default, skip_serializing_if)]`.
// People set the fields through the table in common/submit/src/settings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobSpec {
    pub name: String,
    /// The class to run in. If null, the user's usual class. An accepted job always has one.
    pub class: Option<ClassName>,
    /// The pool to run in. If null, the class's own pool.
    pub pool: Option<PoolName>,
    pub booking: Option<BookingId>,
    /// Indexes, such as `0-999%8`, with one task for each. The tasks start, end and are preempted one by one.
    #[schema(value_type = Option<String>)]
    pub array: Option<Array>,
    /// If true, the job uses only idle capacity, counts against no share or quota, and is preempted first.
    #[serde(default)]
    pub opportunistic: bool,
    /// If true, the job is never preempted, and so counts against its user's allotment.
    #[serde(default)]
    pub no_preempt: bool,
    /// The signal that the tasks get at a preemption or a time limit.
    #[serde(default = "default_signal")]
    pub signal: Signal,
    /// How long the job may run. If null, the class's default applies, or else there is no limit.
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Seconds>,
    /// How long a task has between being asked to stop and SIGKILL.
    #[serde(rename = "grace_s", default = "default_grace")]
    pub grace: Seconds,
    /// A file on the node that gets the log too. `%j` is the job's id, `%x` its name and `%t` the task.
    #[schema(value_type = Option<String>)]
    pub output: Option<PathBuf>,
    /// Higher goes first, among its user's jobs. One point is worth a day of waiting.
    #[serde(default)]
    pub priority: i32,
    /// When the job should have finished. It is never stopped for missing the deadline.
    pub deadline: Option<Timestamp>,
    #[serde(default = "default_locality")]
    pub locality: Locality,
    /// If true, each task has a whole node.
    #[serde(default)]
    pub exclusive: bool,
    pub roles: Vec<RoleSpec>,
    /// The role whose outcome is the job's. The others are stopped when it ends.
    pub lead: Option<RoleName>,
    #[serde(default)]
    pub after: Dependencies,
    #[serde(default)]
    pub retries: Retries,
    /// If true, a straggler of an array gets one duplicate, and the first of the two to succeed counts.
    #[serde(default)]
    pub speculate: bool,
    /// If true, an array runs every task, however many fail.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_going: bool,
    #[serde(default)]
    pub files: Files,
    /// The user's secrets that the job gets, each as a variable.
    #[serde(default)]
    pub secrets: BTreeSet<SecretName>,
    /// The ports that `remuda run` and `remuda attach` forward.
    #[serde(default)]
    pub ports: BTreeSet<u16>,
    /// The tasks' network. If null, a gang uses its nodes' networks, and any other task has a private one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkMode>,
    /// If true, the command runs on a terminal that the user attaches to. A shell is never preempted.
    #[serde(default)]
    pub shell: bool,
    /// A URL that gets the job as JSON when it has ended.
    pub webhook: Option<WebUrl>,
    /// If true, the job's scheduling and staging are recorded in detail.
    #[serde(default)]
    pub trace: bool,
    /// A Slurm batch script, in place of a command.
    pub slurm: Option<Box<Batch>>,
    /// The job that this one retries, and whose checkpoint it continues from.
    pub retry_of: Option<JobId>,
}

fn default_locality() -> Locality {
    Locality::Pack
}

fn default_signal() -> Signal {
    Signal::Term
}

fn default_grace() -> Seconds {
    DEFAULT_GRACE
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

/// A job as the coordinator has accepted it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accepted {
    pub user: Identity,
    pub spec: JobSpec,
    /// The variables of the submitter's shell. They often hold secrets, so no listing shows them.
    pub inherited_env: Environment,
    /// The job's variables, encrypted by the coordinator. While this is set, `inherited_env` is
    /// empty, and so is each value in the `env` of a role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_env: Option<String>,
    #[serde(default, skip_serializing_if = "ProcessSettings::is_default")]
    pub process: ProcessSettings,
}

impl Accepted {
    /// A job that inherits nothing from a shell.
    pub fn new(user: Identity, spec: JobSpec) -> Self {
        let process = ProcessSettings::default();
        Self { user, spec, inherited_env: Environment::new(), sealed_env: None, process }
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
            exclusive: false,
            roles: Vec::new(),
            lead: None,
            after: Dependencies::default(),
            retries: Retries::default(),
            speculate: false,
            keep_going: false,
            files: Files::default(),
            secrets: BTreeSet::new(),
            ports: BTreeSet::new(),
            network: None,
            shell: false,
            webhook: None,
            trace: false,
            slurm: None,
            retry_of: None,
        }
    }
}

impl JobSpec {
    /// Checks all that can be checked without knowing the cluster.
    pub fn check(&self) -> Result<(), UserError> {
        check_role_count(self.roles.len())?;
        for (position, role) in self.roles.iter().enumerate() {
            let place = |error: UserError| match self.roles.len() {
                1 => error,
                _ => error.at(format_args!("role {}", role.name)),
            };
            role.check(!self.shell && self.slurm.is_none()).map_err(place)?;
            if self.roles[..position].iter().any(|other| other.name == role.name) {
                return Err(UserError::new(format!("two roles are named {}", role.name)));
            }
        }
        check_task_count(self.max_tasks())?;
        if let Some(conflict) = self.conflicting_settings() {
            return Err(UserError::new(conflict));
        }
        self.check_stages()?;
        self.check_network()?;
        self.after.check()?;
        self.retries.check()?;
        self.files.check(&self.roles)?;
        self.slurm.as_deref().map(Batch::check).transpose()?;
        within(self.secrets.len(), 0, limits::SECRETS_PER_JOB, "the number of secrets")?;
        for name in &self.secrets {
            environment::check_secret_name(name)?;
        }
        within(self.ports.len(), 0, limits::PORTS, "the number of ports")?;
        for port in &self.ports {
            within(*port, 1, u16::MAX, "a port")?;
        }
        check_priority(self.priority.into())?;
        check_name(&self.name)?;
        self.time_limit.map(check_time).transpose()?;
        check_grace(self.grace)?;
        self.output.as_deref().map(directories::check_path).transpose()?;
        Ok(())
    }

    /// Describes the first combination of settings that cannot work together, if there is one.
    fn conflicting_settings(&self) -> Option<&'static str> {
        let is_array = self.array.is_some();
        let is_script = self.slurm.is_some();
        let has_several_tasks = self.max_tasks() > 1;
        let elastic_roles = self.roles.iter().filter(|role| role.elastic).count();
        let suits_a_script = match &self.roles[..] {
            [role] => {
                let has_one_task_per_node = role.one_per_node || role.replica_limit() == 1;
                has_one_task_per_node && !role.elastic && role.command.is_empty()
            }
            _ => false,
        };

        if is_array && has_several_tasks {
            Some("each index of an array is one task, with no replicas, nodes or other roles")
        } else if elastic_roles > 1 {
            Some("only one role of a job may be elastic")
        } else if self.opportunistic && self.no_preempt {
            Some("an opportunistic job cannot opt out of preemption")
        } else if self.booking.is_some() && (self.opportunistic || self.pool.is_some()) {
            Some("a job in a booking has no pool, and is not opportunistic")
        } else if self.speculate && !is_array {
            Some("only an array can speculate")
        } else if self.after.are_by_task() && !is_array {
            Some("only an array can follow another task by task")
        } else if self.shell && (is_array || has_several_tasks || is_script) {
            Some("a shell is one task")
        } else if self.shell && self.opportunistic {
            Some("a shell is never preempted, so it cannot be opportunistic")
        } else if is_script && !suits_a_script {
            Some("a Slurm script has one task on each node, and no other command")
        } else if is_script && self.roles.iter().any(|role| role.entrypoint.is_some()) {
            Some("a Slurm script runs without any entry point")
        } else {
            None
        }
    }

    /// The time before which the job must not start, if its script states one.
    pub fn begin(&self) -> Option<Timestamp> {
        self.slurm.as_ref()?.begin
    }

    pub fn secret_names(&self) -> impl Iterator<Item = &SecretName> {
        self.secrets.iter().chain(self.files.git().and_then(|git| git.secret.as_ref()))
    }

    /// The largest number of tasks that the job can have. For an array, this counts one index.
    pub fn max_tasks(&self) -> u64 {
        self.roles.iter().map(|role| u64::from(role.replica_limit())).sum()
    }

    /// Whether a stage has tasks that run together, and so must reach each other.
    pub fn is_gang(&self, stage: u32) -> bool {
        self.roles_of_stage(stage).iter().map(|role| self.roles[*role].replica_limit()).sum::<u32>()
            > 1
    }

    /// Whether the tasks of a stage use their nodes' own networks.
    pub fn uses_node_network(&self, stage: u32) -> bool {
        self.network == Some(NetworkMode::Host) || self.is_gang(stage)
    }

    fn check_network(&self) -> Result<(), UserError> {
        let has_gang = || (0..=self.last_stage()).any(|stage| self.is_gang(stage));
        if self.network == Some(NetworkMode::Private) && has_gang() {
            return Err(UserError::new("tasks with private networks cannot reach each other")
                .hint("leave out `network`, or use an array if the tasks are independent"));
        }
        Ok(())
    }

    /// The id of a role's first task. Its other tasks have the ids that follow.
    pub fn first_task_of(&self, role: usize) -> u32 {
        self.roles.iter().take(role).map(RoleSpec::replica_limit).sum()
    }

    /// Every task that the job may have, in order: its id, its role and its index there.
    pub fn tasks(&self) -> Box<dyn Iterator<Item = (u32, &RoleSpec, u32)> + '_> {
        if let Some((array, role)) = self.array.as_ref().zip(self.roles.first()) {
            return Box::new(array.indexes_from(0).map(move |index| (index, role, index)));
        }
        let tasks = self
            .roles
            .iter()
            .flat_map(|role| (0..role.replica_limit()).map(move |index| (role, index)));
        Box::new(tasks.zip(0..).map(|((role, index), id)| (id, role, index)))
    }

    /// The id of the task that gets the standard input of `remuda run`.
    pub fn input_task(&self) -> u32 {
        if let Some(array) = &self.array {
            return array.bounds().0;
        }
        let first_stage = self.roles_of_stage(0);
        let working = first_stage.iter().find(|role| !self.roles[**role].auxiliary);
        self.first_task_of(working.copied().unwrap_or(0))
    }

    pub fn has_task(&self, id: u32) -> bool {
        self.array.as_ref().map_or(u64::from(id) < self.max_tasks(), |array| array.contains(id))
    }

    /// The role whose tasks are placed one by one, with its position: an array's, or an elastic one.
    pub fn growing_role(&self) -> Option<(usize, &RoleSpec)> {
        self.roles.iter().enumerate().find(|(_, role)| role.elastic || self.array.is_some())
    }

    /// One task's output file. Several tasks never share one: without `%t`, it is added.
    pub fn output_of(&self, job: JobId, role: &RoleName, index: u32) -> Option<PathBuf> {
        // A name must not lead to another directory.
        let name = self.name.replace('/', "_").replace("..", "__");
        let mut pattern = self.output.as_ref()?.to_string_lossy().into_owned();
        if (self.max_tasks() > 1 || self.array.is_some()) && !pattern.contains("%t") {
            pattern += ".%t";
        }
        let path =
            pattern.replace("%j", &job.to_string()).replace("%t", &format!("{role}.{index}"));
        Some(path.replace("%x", &name).into())
    }
}

words!(NetworkMode {
    /// The node's own network. Whoever can reach the node can reach the task.
    Host = "host",
    /// A network of the task's own, which lets connections out and none in.
    Private = "private",
});

words!(Locality {
    /// As few racks and nodes as will do.
    Pack = "pack",
    /// As many racks and nodes as can be had.
    Spread = "spread",
    Any = "any",
});
