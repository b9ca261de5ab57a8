//! The coordinator's part of [the fence](remuda_wire::fence).

use serde::{Deserialize, Serialize};

use super::Generation;
use crate::{
    base::{secrets::Secret, time::Timestamp, units::Seconds},
    protocol::telemetry::AgentId,
};

/// What keeps one attempt from running beside the attempts before and after it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    /// The name of the file that says that this attempt is superseded.
    pub mark: Secret,
    /// The marks of the earlier attempts that may still be running on a lost node.
    pub supersedes: Vec<Secret>,
    /// How long the attempt may run on after it was last known to be wanted.
    pub lease: Seconds,
    /// How long the attempt waits after it has written those marks.
    pub wait: Seconds,
}

/// The leader's answer to a report that has asked for one. It says that the desired set of this
/// generation was still the newest when the agent asked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseRenewal {
    pub agent: AgentId,
    pub generation: Generation,
    /// A copy of [`Report::asked_at_ms`](super::Report::asked_at_ms). A lease counts from the
    /// question, because the answer may be late.
    pub asked_at_ms: u64,
    pub lease: Seconds,
    /// The cluster's time, unless the leader is unsure of it.
    pub time: Option<Timestamp>,
}
