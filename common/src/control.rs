//! Messages between the coordinator and agents. Any of them may be lost, repeated or late.

use std::{fmt, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    api::Signal,
    ending::Exit,
    environment::Environment,
    folders::AllowList,
    ids::{AttemptId, ClusterId, GpuUuid},
    spec::{Identity, RoleSpec},
    telemetry::AgentId,
    time::Timestamp,
    units::{Bytes, Cpus, Gpus, Span},
};

/// Orders desired sets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub incarnation: u32,
    /// The journal's sequence when the set was made.
    pub sequence: u64,
}

/// Everything that should be on a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DesiredSet {
    pub cluster: ClusterId,
    /// A restarted agent has forgotten generations, so it takes only sets made for this run of it.
    pub agent: AgentId,
    pub generation: Generation,
    pub attempts: Vec<Assignment>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub id: AttemptId,
    pub gpus: Vec<GpuUuid>,
    /// Of each of those GPUs.
    pub gpu_share: Gpus,
    /// The journal knows that it began, so it must never begin again.
    pub started: bool,
    pub stop: Option<Halt>,
    pub grace: Span,
}

/// How an attempt is asked to stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Halt {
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

impl Halt {
    pub const PLAIN: Self = Self { signal: Signal::Term, cause: HaltCause::Stopped };
    pub const KILL: Self = Self { cause: HaltCause::Killed, ..Self::PLAIN };
}

/// Everything that is on a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub agent: AgentId,
    /// Of the newest desired set that the agent has.
    pub generation: Option<Generation>,
    pub attempts: Vec<(AttemptId, Observed)>,
    /// Some of the finished logs that the node keeps until the coordinator has stored them.
    pub logs: Vec<AttemptId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observed {
    Preparing(Progress),
    Running { since: Timestamp },
    Ended(Ended),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub exit: Exit,
    /// When it started and ended, by the node's clock.
    pub ran: Option<(Timestamp, Timestamp)>,
    /// All that it wrote, dropped parts included.
    pub log_bytes: Bytes,
}

impl Ended {
    pub fn without_running(exit: Exit) -> Self {
        Self { exit, ran: None, log_bytes: Bytes(0) }
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    #[default]
    Starting,
    WaitingForGpus,
    WaitingForDocker,
    Pulling {
        done: Bytes,
        total: Bytes,
    },
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting => f.write_str("starting"),
            Self::WaitingForGpus => f.write_str("waiting for another container to leave its GPUs"),
            Self::WaitingForDocker => f.write_str("waiting for Docker to answer"),
            Self::Pulling { total: Bytes(0), .. } => f.write_str("pulling the image"),
            Self::Pulling { done, total } => write!(f, "pulling the image ({done} of {total})"),
        }
    }
}

/// What an agent needs to make an attempt's container. It asks for this by attempt id, and gets
/// `null` for an attempt that is no longer its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub user: Identity,
    pub role: RoleSpec,
    pub index: u32,
    /// How many tasks the role has.
    pub replicas: u32,
    pub inherited_env: Environment,
    pub cpus: Cpus,
    pub memory: Bytes,
    pub enforce_memory: bool,
    pub grace: Span,
    pub signal: Signal,
    pub output: Option<PathBuf>,
    pub allowed: AllowList,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogRequest {
    /// Frames from `offset` on. With `wait`, the agent holds the request until it has some.
    Read { attempt: AttemptId, offset: u64, wait: bool },
    /// The log is stored, or nobody wants it.
    Release { attempt: AttemptId },
}

/// How long an agent holds a request for more of a log.
pub const LOG_WAIT: Span = Span(5);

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

/// How a coordinator or an agent reaches NATS: the `[nats]` table of its configuration.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BusLogin {
    pub url: String,
    pub user: String,
    pub password: String,
}
