//! Messages between the coordinator and agents. Any of them may be lost, repeated or late.

use std::{collections::BTreeMap, fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    base::{
        error::UserError,
        ids::{AttemptId, ClusterId, GpuUuid, SecretName, UserName},
        secrets::Secret,
        signal::Signal,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        bundle::{Bundle, Saved},
        directories::AllowList,
        ending::Exit,
        environment::Environment,
        files::{Checkpoint, Files, InnerPath, WORKSPACE},
        network::Ports,
        process::ProcessSettings,
        resource_usage::ResourceUsage,
        slurm::{Output, TimeLimitSignal},
        spec::{Identity, RoleSpec},
    },
    node::{gpu_fault::Incident, maintenance::LogLevel},
    protocol::{enrollment::Protocol, telemetry::AgentId},
};

/// Orders desired sets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub incarnation: u32,
    /// The journal's sequence when the set was made.
    pub sequence: u64,
    /// Of the leader that made it. A journal that has never had that term has gone back.
    pub term: u64,
}

/// Everything that should be on a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DesiredSet {
    pub cluster: ClusterId,
    /// A restarted agent has forgotten generations, so it takes only sets made for this run of it.
    pub agent: AgentId,
    pub generation: Generation,
    pub attempts: Vec<Assignment>,
    /// The number of the node's latest incident that the journal has.
    pub incidents_heard: u64,
    /// The directories that every job may use.
    pub shared: Vec<PathBuf>,
    /// Strays that are to be stopped.
    pub unwanted: Vec<AttemptId>,
    /// The revision of the list of heads.
    pub roster: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub id: AttemptId,
    pub gpus: Vec<GpuUuid>,
    /// Of each of those GPUs.
    pub gpu_share: Gpus,
    /// Of its GPU's memory, if it has only a part.
    pub gpu_memory_limit: Option<Bytes>,
    /// Its memory was predicted, so running out of it counts even if the job then exits with 0.
    pub has_guessed_memory: bool,
    /// Other tasks of its gang are on this node, and it can open their GPUs.
    #[serde(default)]
    pub is_colocated: bool,
    /// Null for a container that nobody has asked for.
    pub user: Option<UserName>,
    /// Until this is set, it waits its turn among the starts.
    pub may_start: bool,
    pub follows: Option<Handover>,
    /// The journal knows that it began, so it must never begin again.
    pub started: bool,
    /// Its time limit is near, and it has asked to be told.
    pub warn: bool,
    pub stop: Option<StopOrder>,
    pub grace: Seconds,
    /// Of the latest set that had it. The agent fills this in.
    #[serde(skip)]
    pub incarnation: u32,
}

/// The attempt that is winding down on the same GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    pub from: AttemptId,
    /// What the newcomer should need. Without it, the two never run at once.
    pub gpu_memory: Option<Bytes>,
}

/// How an attempt is asked to stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StopOrder {
    pub signal: Signal,
    pub cause: HaltCause,
}

words!(HaltCause {
    Preempted = "preempted",
    TimeLimit = "time-limit",
    /// By a person, or because the rest of its gang has gone.
    Stopped = "stopped",
    /// With no grace period, or no more of it.
    Killed = "killed",
});

impl StopOrder {
    pub const PLAIN: Self = Self { signal: Signal::Term, cause: HaltCause::Stopped };
    pub const KILL: Self = Self { cause: HaltCause::Killed, ..Self::PLAIN };
}

/// Everything that is on a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub protocol: Protocol,
    pub agent: AgentId,
    /// Of the newest desired set that the agent has.
    pub generation: Option<Generation>,
    pub attempts: Vec<(AttemptId, Observed)>,
    /// They are taken in before `attempts`, whose endings they may explain.
    pub incidents: Vec<Incident>,
    /// Some of the finished logs that the node keeps until the coordinator has stored them.
    pub logs: Vec<AttemptId>,
    /// What runs on from before a restore, though the coordinator does not know it. Null until Docker
    /// has been asked.
    pub strays: Option<Vec<AttemptId>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observed {
    Preparing(Progress),
    Running {
        since: Timestamp,
    },
    /// Its command has ended, and its files are on their way to the store.
    Saving {
        since: Timestamp,
        progress: Progress,
    },
    Ended(Ended),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub exit: Exit,
    /// When it started and ended, by the node's clock.
    pub ran: Option<(Timestamp, Timestamp)>,
    /// All that it wrote, dropped parts included.
    pub log_bytes: Bytes,
    pub saved: Option<Box<Saved>>,
    pub used: Option<Box<ResourceUsage>>,
    /// Some of its processes are still on its GPUs.
    pub leaves_processes: bool,
    /// How the admin's script has failed to clean up after it.
    pub script_failure: Option<String>,
}

impl Ended {
    pub fn without_running(exit: Exit) -> Self {
        Self {
            exit,
            ran: None,
            log_bytes: Bytes(0),
            saved: None,
            used: None,
            leaves_processes: false,
            script_failure: None,
        }
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    #[default]
    Starting,
    WaitingItsTurn,
    WaitingForGpus,
    WaitingForDocker,
    Pulling {
        done: Bytes,
        total: Bytes,
    },
    RunningScript,
    Cloning,
    Staging {
        done: Bytes,
        total: Bytes,
    },
    Saving {
        done: Bytes,
        total: Bytes,
    },
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting => f.write_str("starting"),
            Self::WaitingForGpus => f.write_str("waiting for another container to leave its GPUs"),
            Self::WaitingItsTurn => f.write_str("waiting its turn to start"),
            Self::WaitingForDocker => f.write_str("waiting for Docker to answer"),
            Self::RunningScript => f.write_str("waiting for the node's own script"),
            Self::Cloning => f.write_str("cloning its repository"),
            Self::Staging { done: Bytes(0), .. } => f.write_str("fetching its files"),
            Self::Staging { done, total: Bytes(0) } => write!(f, "fetching its files ({done})"),
            Self::Staging { done, total } => write!(f, "fetching its files ({done} of {total})"),
            Self::Saving { done, total } => write!(f, "saving its files ({done} of {total})"),
            Self::Pulling { total: Bytes(0), .. } => f.write_str("pulling the image"),
            Self::Pulling { done, total } => write!(f, "pulling the image ({done} of {total})"),
        }
    }
}

/// What an agent needs to make an attempt's container. It asks for this by attempt id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub user: Identity,
    pub role: RoleSpec,
    pub index: u32,
    /// How many tasks the role has.
    pub replicas: u32,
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
    pub allowed: AllowList,
    /// What its gang and its frameworks need to know. The job's own variables override these.
    pub gang_env: Environment,
    pub secrets: BTreeMap<SecretName, Secret>,
    /// `USER:PASSWORD` for its image's registry.
    pub registry_login: Option<Secret>,
    /// Without it, the task has a network of its own.
    pub network: Option<Network>,
    pub main: Main,
    pub staging: Option<Staging>,
    pub link: ApiEndpoint,
    pub is_traced: bool,
}

impl Launch {
    pub fn has_workspace(&self) -> bool {
        self.staging.as_ref().is_some_and(|staging| staging.files.has_workspace(&self.role))
    }

    /// Its directory, as the task sees it.
    pub fn checkpoint(&self) -> Option<PathBuf> {
        let files = &self.staging.as_ref()?.files;
        Some(match files.checkpoint.as_ref()? {
            Checkpoint::Shared(directory) => directory.clone(),
            Checkpoint::Relative(directory) => {
                files.shared_base(&self.role).unwrap_or(WORKSPACE.as_ref()).join(directory.path())
            }
        })
    }
}

/// In its place comes null if the attempt is not this node's.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LaunchAnswer {
    Go(Box<Launch>),
    /// It can start nowhere.
    Refused(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    pub ports: Ports,
    /// Lines for /etc/hosts.
    pub hosts: String,
    /// Set if other tasks of its gang are on the same node.
    pub colocated: Option<Colocated>,
}

/// The tasks of one gang on one node, taken together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Colocated {
    /// How often the gang has been placed. Each placement gets a new /dev/shm.
    pub round: u32,
    /// Those that the tasks have whole.
    pub gpus: Vec<GpuUuid>,
    pub memory: Bytes,
}

/// What the init runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Main {
    Command,
    /// The command, or else a shell, on a terminal.
    Terminal,
    Slurm {
        /// On the first node. The others only wait for steps.
        script: Option<(String, Vec<String>)>,
        /// Proves to the other nodes that a step is of this job.
        step_key: Secret,
        warning: Option<TimeLimitSignal>,
    },
}

/// The files to fetch before an attempt, and to save after it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staging {
    /// Its patterns are filled in.
    pub files: Files,
    pub git_login: Option<Secret>,
    pub largest_checkpoint: Bytes,
    /// Even if it succeeds, its gang may start again, or a later stage take its checkpoint.
    pub job_goes_on: bool,
    /// Other tasks are not expected to leave the outputs in its place.
    pub owes_outputs: bool,
}

/// Outputs and checkpoints of other attempts, for one attempt's workspace. There may be very many, so
/// an agent asks for them over HTTP.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct UpstreamArtifacts {
    /// Each with its directory.
    pub outputs: Vec<(InnerPath, Bundle)>,
    /// Each with whether it is the same task's.
    pub checkpoints: Vec<(Bundle, bool)>,
}

/// How to reach the coordinator's HTTP, for one purpose.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiEndpoint {
    /// `https://`, `http://` on loopback, or `unix:` and a socket's path.
    pub url: String,
    /// The URLs of all its heads, if it has several, in the order to try them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub heads: Vec<String>,
    /// The PEM to trust, in place of the machine's own roots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
    /// A socket needs none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
}

impl ApiEndpoint {
    pub fn to(url: String, authority: Option<String>, token: Option<Secret>) -> Self {
        Self { url, heads: Vec::new(), authority, token }
    }

    /// A `url` that was never a head's stays, since it may be the only one that this machine can reach.
    pub fn set_heads(&mut self, heads: Vec<String>) {
        let is_gone = self.heads.contains(&self.url) && !heads.contains(&self.url);
        if let Some(first) = heads.first().filter(|_| is_gone) {
            self.url.clone_from(first);
        }
        self.heads = heads;
    }
}

/// Asks an agent to connect an attempt's init to the coordinator. The answer is empty, or says why not.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SessionRequest {
    pub attempt: AttemptId,
    pub link: ApiEndpoint,
}

/// The `Upgrade` of a connection that leads to an init.
pub const SESSION_PROTOCOL: &str = "remuda-session";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogRequest {
    /// Frames from `offset` on. With `wait`, the agent holds the request until it has some.
    Read { attempt: AttemptId, offset: u64, wait: bool },
    /// An empty frame at the end of what is written so far.
    Measure { attempt: AttemptId },
    /// The log is stored, or nobody wants it.
    Release { attempt: AttemptId },
}

/// How long an agent holds a request for more of a log.
pub const LOG_WAIT: Seconds = Seconds(5);

/// The first byte of the answer to a [`LogRequest`]. Frames follow it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum LogStatus {
    /// More is written than fits one answer.
    More,
    /// These frames reach the end of what is written so far.
    CaughtUp,
    /// The node does not have this log.
    Absent,
    /// An error's text follows in place of frames.
    Failed,
}

impl LogStatus {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::More, Self::CaughtUp, Self::Absent, Self::Failed]
            .into_iter()
            .find(|status| *status as u8 == byte)
    }
}

/// What a coordinator has to say to an agent, beside its work. An answer is empty, or says why not.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentCommand {
    SetLogLevel(LogLevel),
    /// Its answer is a JSON list of results, unless it says why not.
    TestGpus,
    /// For its log.
    Warn(UserError),
    /// This run of the agent is to end, and to leave its containers as they are.
    Dismiss {
        run: String,
        why: UserError,
    },
}
