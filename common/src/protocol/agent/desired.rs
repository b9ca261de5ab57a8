//! The desired set: what the coordinator wants on a node.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{
    base::{
        ids::{AttemptId, ClusterId, GpuUuid, UserName},
        signal::Signal,
        units::{Bytes, Gpus, Seconds},
    },
    protocol::telemetry::AgentId,
};

/// The complete list of attempts that the coordinator wants on a node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DesiredSet {
    pub cluster: ClusterId,
    /// The run of the agent that this set is for. A restarted agent has forgotten which generations
    /// it has seen, so it accepts only sets that were made for its current run.
    pub agent: AgentId,
    pub generation: Generation,
    pub attempts: Vec<Assignment>,
    /// The number of the node's latest GPU incident that is in the journal.
    #[serde(rename = "incidents_heard")]
    pub last_journaled_incident: u64,
    /// The shared directories that every job may use.
    pub shared: Vec<PathBuf>,
    /// The attempts in [`Report::strays`](super::Report::strays) that the agent must stop.
    pub unwanted: Vec<AttemptId>,
    /// The revision of the list of heads.
    pub roster: u64,
}

/// Orders desired sets, so that an agent can ignore one that arrives late.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    /// The incarnation of the cluster's journal. A restore begins a new one.
    pub incarnation: u32,
    /// The journal's sequence number when the set was made.
    pub sequence: u64,
    /// The term of the leader that made the set. If an agent reports a term that the journal has
    /// never had, the journal has been rolled back.
    pub term: u64,
}

/// One attempt that should be on a node, and what should happen to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub id: AttemptId,
    pub gpus: Vec<GpuUuid>,
    /// How much of each GPU in `gpus` the attempt has: 1, or a fraction.
    pub gpu_share: Gpus,
    /// The limit on the attempt's GPU memory, if it has only a fraction of a GPU.
    pub gpu_memory_limit: Option<Bytes>,
    /// The attempt's memory limit was predicted. Running out of memory therefore counts as a
    /// failure even if the job then exits with 0.
    #[serde(rename = "has_guessed_memory")]
    pub has_predicted_memory: bool,
    /// Other tasks of the same gang are on this node, and this attempt can open their GPUs.
    #[serde(default)]
    pub is_colocated: bool,
    /// `None` for a container that no desired set has asked for.
    pub user: Option<UserName>,
    /// False while the attempt waits its turn under the limit on concurrent starts.
    pub may_start: bool,
    /// Set if this attempt takes over a GPU from an attempt that is still finishing.
    pub follows: Option<Handover>,
    /// The journal records that the attempt started, so the agent must never start it again.
    pub started: bool,
    /// The attempt is near its time limit, and its job asked for a warning.
    pub warn: bool,
    /// Set when the attempt must stop.
    pub stop: Option<StopOrder>,
    /// How long the attempt has between its stop signal and SIGKILL.
    pub grace: Seconds,
    /// The incarnation of the latest desired set that listed this attempt. The agent fills this in.
    #[serde(skip)]
    pub incarnation: u32,
}

/// The passing of a GPU from an attempt that is finishing to the next attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    /// The attempt that is finishing.
    pub from: AttemptId,
    /// The GPU memory that the next attempt is predicted to need. With `None`, the two attempts
    /// never run at the same time.
    pub gpu_memory: Option<Bytes>,
}

/// An order to stop an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StopOrder {
    pub signal: Signal,
    pub cause: StopCause,
}

impl StopOrder {
    /// Sends SIGTERM, and allows the grace period.
    pub const PLAIN: Self = Self { signal: Signal::Term, cause: StopCause::Stopped };
    /// Stops the attempt with no grace period.
    pub const KILL: Self = Self { cause: StopCause::Killed, ..Self::PLAIN };
}

words!(
    /// Why an attempt is being stopped.
    StopCause {
        Preempted = "preempted",
        TimeLimit = "time-limit",
        /// A person stopped the attempt, or the rest of its gang has ended.
        Stopped = "stopped",
        /// The attempt has no grace period, or has used it up.
        Killed = "killed",
    }
);
