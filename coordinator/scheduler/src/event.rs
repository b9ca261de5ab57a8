//! Decisions, as the journal keeps them. Applying one never asks a policy anything.

use std::sync::Arc;

use remuda_common::{
    ending::{Ending, Exit},
    ids::{AttemptId, GpuUuid, JobId, NodeName},
    inventory::Inventory,
    spec::Accepted,
    time::Timestamp,
    units::{Bytes, Cpus},
};
use serde::{Deserialize, Serialize};

use crate::node::{Liveness, Strikes};

/// What one attempt holds. It stays the same for the whole attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub node: NodeName,
    pub gpus: Vec<GpuUuid>,
    pub cpus: Cpus,
    pub memory: Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    JobSubmitted {
        at: Timestamp,
        job: JobId,
        accepted: Arc<Accepted>,
    },
    /// One grant for each task, in the order of the job's tasks.
    JobPlaced {
        at: Timestamp,
        job: JobId,
        grants: Vec<Grant>,
    },
    AttemptStarted {
        at: Timestamp,
        attempt: AttemptId,
    },
    /// `ending` is how the job ends if the request reaches its tasks in time.
    StopRequested {
        job: JobId,
        ending: Ending,
    },
    /// Without an `ending` the job goes back to its place in the queue.
    AttemptEnded {
        at: Timestamp,
        attempt: AttemptId,
        exit: Exit,
        log_bytes: Bytes,
        ending: Option<Ending>,
    },
    /// A job that held nothing has ended.
    JobWithdrawn {
        at: Timestamp,
        job: JobId,
        ending: Ending,
    },
    NodeDescribed {
        node: NodeName,
        inventory: Inventory,
    },
    NodeLiveness {
        node: NodeName,
        liveness: Liveness,
    },
    NodeStrikes {
        node: NodeName,
        strikes: Strikes,
    },
}

impl Event {
    pub fn job(&self) -> Option<JobId> {
        match self {
            Self::JobSubmitted { job, .. }
            | Self::JobPlaced { job, .. }
            | Self::StopRequested { job, .. }
            | Self::JobWithdrawn { job, .. } => Some(*job),
            Self::AttemptStarted { attempt, .. } | Self::AttemptEnded { attempt, .. } => {
                Some(attempt.job)
            }
            Self::NodeDescribed { .. } | Self::NodeLiveness { .. } | Self::NodeStrikes { .. } => {
                None
            }
        }
    }

    pub fn node(&self) -> Option<&NodeName> {
        match self {
            Self::NodeDescribed { node, .. }
            | Self::NodeLiveness { node, .. }
            | Self::NodeStrikes { node, .. } => Some(node),
            _ => None,
        }
    }

    pub(crate) fn may_let_a_job_start(&self) -> bool {
        !matches!(
            self,
            Self::JobPlaced { .. } | Self::AttemptStarted { .. } | Self::StopRequested { .. }
        )
    }
}
