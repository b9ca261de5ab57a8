//! Why a job is pending.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{
        fit_error::{FitError, Remedy},
        policy_reason::PolicyReason,
    },
    base::ids::{NodeName, RoleName},
};

/// A summary of why a job waits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PendingReason {
    /// The role that has room for the smallest part of its tasks.
    pub role: RoleName,
    /// The number of tasks that the role needs to place.
    pub tasks: u32,
    /// The number of the role's tasks that the nodes have room for now.
    pub room_for: u32,
    /// Of the nodes that can take none of the role's tasks, the one that is closest to taking one.
    pub node: Option<NodeName>,
    /// Why `node` cannot take a task.
    pub refusal: Option<FitError>,
    /// A reason that keeps the job waiting even if the nodes have room.
    pub restraint: Option<PolicyReason>,
}

impl PendingReason {
    /// What the job is waiting for, when the nodes have too little room for it.
    fn headline(&self) -> &'static str {
        let Some(fit_error) = &self.refusal else { return "waiting for room" };
        if matches!(fit_error, FitError::Drained { .. } | FitError::GpuDrained { .. }) {
            return "waiting for maintenance to end";
        }
        match fit_error.remedy() {
            Remedy::OtherHardware if self.room_for == 0 => "waiting for a node that can hold it",
            Remedy::Repair => "waiting for a node to recover",
            Remedy::OtherHardware | Remedy::Waiting => "waiting for room",
        }
    }
}

impl fmt::Display for PendingReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { role, tasks, room_for, node, refusal, restraint } = self;
        if let Some(policy_reason) = restraint {
            return policy_reason.fmt(f);
        }
        if room_for >= tasks {
            return f.write_str("waiting for room for all its tasks at once");
        }
        f.write_str(self.headline())?;
        if *tasks > 1 {
            write!(f, " ({room_for} of {tasks} {role} tasks fit)")?;
        }
        if let Some(node) = node
            && let Some(fit_error) = refusal
        {
            write!(f, ": {node} {fit_error}")?;
        }
        Ok(())
    }
}
