//! The report: what an agent has on its node.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Generation;
use crate::{
    base::{
        ids::{AttemptId, ClusterId},
        time::Timestamp,
        units::Bytes,
    },
    job::{bundle::Saved, ending::Exit, resource_usage::ResourceUsage},
    node::gpu_fault::Incident,
    protocol::{enrollment::ProtocolVersion, telemetry::AgentId},
};

/// An agent's complete account of the attempts on its node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub protocol: ProtocolVersion,
    pub agent: AgentId,
    /// The generation of the newest desired set that the agent has.
    pub generation: Option<Generation>,
    /// The newest desired set that the agent had before it restarted, until it gets another. It
    /// reveals a journal that has been rolled back, as `generation` does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before_restart: Option<LastSet>,
    pub attempts: Vec<(AttemptId, Observed)>,
    /// GPU incidents. The coordinator handles these before `attempts`, because an incident may
    /// explain why an attempt ended.
    pub incidents: Vec<Incident>,
    /// Some of the finished attempts whose logs the node keeps until the coordinator has stored
    /// them.
    pub logs: Vec<AttemptId>,
    /// The node's limit on the stored log of one attempt. An agent that gives none keeps its logs
    /// within their limit by itself, and cannot trim them.
    #[serde(default)]
    pub log_limit: Option<Bytes>,
    /// Attempts that the coordinator does not know, and that have kept running since before a
    /// restore. `None` until the agent has listed the node's containers.
    pub strays: Option<Vec<AttemptId>>,
    /// The node's uptime, if the agent asks for a [`LeaseRenewal`](super::LeaseRenewal).
    #[serde(default)]
    pub asked_at_ms: Option<u64>,
}

/// Identifies the newest desired set that a node has had.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastSet {
    pub cluster: ClusterId,
    pub generation: Generation,
}

/// The state of an attempt, as its agent sees it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observed {
    Preparing(Progress),
    Running {
        since: Timestamp,
    },
    /// The attempt's command has ended, and its files are being uploaded to the store.
    Saving {
        since: Timestamp,
        progress: Progress,
        /// Set if the attempt's GPUs, CPUs and memory may go to another job meanwhile.
        #[serde(default)]
        release: Option<Release>,
    },
    Ended(Ended),
}

/// The end of an attempt's command, after which the attempt needs none of its resources.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    /// When the command ended, by the node's clock.
    pub at: Timestamp,
    pub exit: Exit,
}

/// The result of an attempt that has ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub exit: Exit,
    /// When the attempt started and ended, by the node's clock. `None` if it never ran.
    pub ran: Option<(Timestamp, Timestamp)>,
    /// The size of all the output that the attempt wrote, including any that was dropped.
    pub log_bytes: Bytes,
    /// The files that were saved from the attempt.
    pub saved: Option<Box<Saved>>,
    pub used: Option<Box<ResourceUsage>>,
    /// Some of the attempt's processes are still on its GPUs.
    pub leaves_processes: bool,
    /// The error from the admin's epilog script, if that script failed.
    pub script_failure: Option<String>,
}

impl Ended {
    /// `None` if the attempt must keep its resources until the scheduler has this whole result,
    /// because the result may keep other jobs off them.
    pub fn release(&self) -> Option<Release> {
        if self.leaves_processes || self.script_failure.is_some() {
            return None;
        }
        let (_, at) = self.ran?;
        Some(Release { at, exit: self.exit.clone() })
    }

    /// The result of an attempt that ended before its command started.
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

/// What an agent is doing for an attempt, before or after the attempt's command runs.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    #[default]
    Starting,
    /// The limit on concurrent starts holds the attempt back.
    #[serde(rename = "waiting_its_turn")]
    Throttled,
    WaitingForGpus,
    WaitingForDocker,
    /// The attempt waits out the lease of an earlier attempt on a lost node.
    Fencing,
    Pulling {
        done: Bytes,
        total: Bytes,
    },
    /// The admin's script is running.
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
            Self::Throttled => f.write_str("waiting its turn to start"),
            Self::WaitingForGpus => f.write_str("waiting for another container to leave its GPUs"),
            Self::WaitingForDocker => f.write_str("waiting for Docker to answer"),
            Self::Fencing => f.write_str("waiting until its earlier attempt can no longer write"),
            Self::RunningScript => f.write_str("waiting for the node's own script"),
            Self::Cloning => f.write_str("cloning its repository"),
            Self::Staging { done: Bytes(0), .. } => f.write_str("fetching its files"),
            Self::Staging { done, total: Bytes(0) } => write!(f, "fetching its files ({done})"),
            Self::Staging { done, total } => write!(f, "fetching its files ({done} of {total})"),
            Self::Saving { total: Bytes(0), .. } => f.write_str("saving its files"),
            Self::Saving { done, total } => write!(f, "saving its files ({done} of {total})"),
            Self::Pulling { total: Bytes(0), .. } => f.write_str("pulling the image"),
            Self::Pulling { done, total } => write!(f, "pulling the image ({done} of {total})"),
        }
    }
}
