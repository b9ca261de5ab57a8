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

/// The short form of why a job waits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PendingReason {
    /// The role that is furthest from having room.
    pub role: RoleName,
    pub tasks: u32,
    pub room_for: u32,
    /// The most promising node that takes none of its tasks, and what that node says.
    pub node: Option<NodeName>,
    pub refusal: Option<FitError>,
    /// What keeps it waiting whatever the nodes say.
    pub restraint: Option<PolicyReason>,
}

impl fmt::Display for PendingReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { role, tasks, room_for, node, refusal, restraint } = self;
        if let Some(restraint) = restraint {
            return restraint.fmt(f);
        }
        f.write_str(match refusal.as_ref().map(FitError::remedy) {
            _ if room_for >= tasks => {
                return f.write_str("waiting for room for all its tasks at once");
            }
            Some(Remedy::OtherHardware) if *room_for == 0 => "waiting for a node that can hold it",
            _ if matches!(
                refusal,
                Some(FitError::Drained { .. } | FitError::GpuDrained { .. })
            ) =>
            {
                "waiting for maintenance to end"
            }
            Some(Remedy::Repair) => "waiting for a node to recover",
            _ => "waiting for room",
        })?;
        if *tasks > 1 {
            write!(f, " ({room_for} of {tasks} {role} tasks fit)")?;
        }
        node.as_ref()
            .zip(refusal.as_ref())
            .map_or(Ok(()), |(node, refusal)| write!(f, ": {node} {refusal}"))
    }
}
