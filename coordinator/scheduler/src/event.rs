//! Decisions, as the journal keeps them. Applying one never asks a policy anything.

use std::sync::Arc;

use remuda_common::{
    ending::{Ending, Exit},
    ids::{AttemptId, GpuUuid, JobId, NodeName},
    inventory::Inventory,
    spec::Accepted,
    time::Timestamp,
    units::{Bytes, Cpus, Gpus, Span},
};
use serde::{Deserialize, Serialize};

use crate::{
    State,
    job::Stop,
    node::{Liveness, Strikes},
};

/// What one attempt holds. It stays the same for the whole attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The role's position in the job.
    pub role: usize,
    pub node: NodeName,
    pub gpus: Vec<GpuUuid>,
    /// Of each of those GPUs.
    pub gpu_share: Gpus,
    pub cpus: Cpus,
    pub memory: Bytes,
}

impl Grant {
    pub fn gpu_amount(&self) -> Gpus {
        self.gpu_share.share(self.gpus.len() as u64, 1)
    }
}

/// What one attempt's end means for its job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sequel {
    /// Other tasks still hold resources, and nothing changes for them.
    GoOn,
    StopTheRest(Stop),
    /// It was the last, and the job goes back to its place in the queue.
    Requeue,
    Finish(Ending),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    JobSubmitted {
        at: Timestamp,
        job: JobId,
        accepted: Arc<Accepted>,
        predicted: Span,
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

    AttemptEnded {
        at: Timestamp,
        attempt: AttemptId,
        exit: Exit,
        log_bytes: Bytes,
        then: Sequel,
    },
    /// A job that held nothing has ended.
    JobWithdrawn {
        at: Timestamp,
        job: JobId,
        ending: Ending,
    },
    NodeDescribed {
        node: NodeName,
        inventory: Arc<Inventory>,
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

    /// The nodes whose record or ledger it changed, given the state just after it.
    pub(crate) fn nodes<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a NodeName> {
        let (grants, attempt) = match self {
            Self::JobPlaced { grants, .. } => (&grants[..], None),
            Self::AttemptStarted { attempt, .. } | Self::AttemptEnded { attempt, .. } => {
                (&[][..], state.job(attempt.job).and_then(|job| job.attempt(*attempt)))
            }
            _ => (&[][..], None),
        };
        grants
            .iter()
            .chain(attempt.map(|attempt| &attempt.grant))
            .map(|grant| &grant.node)
            .chain(self.node())
    }

    /// The nodes whose desired set it changes, given the state just after it.
    pub fn agents<'a>(&self, state: &'a State) -> impl Iterator<Item = &'a NodeName> + use<'a> {
        let only = match self {
            Self::AttemptEnded { then: Sequel::StopTheRest(_), .. } => None,
            Self::AttemptStarted { attempt, .. } | Self::AttemptEnded { attempt, .. } => {
                Some(attempt.task)
            }
            _ => None,
        };
        let attempts =
            self.job().and_then(|job| state.job(job)).into_iter().flat_map(|job| &job.attempts);
        attempts
            .filter(move |attempt| only.is_none_or(|task| task == attempt.id.task))
            .map(|attempt| &attempt.grant.node)
    }

    pub(crate) fn may_let_a_job_start(&self) -> bool {
        !matches!(
            self,
            Self::JobPlaced { .. } | Self::AttemptStarted { .. } | Self::StopRequested { .. }
        )
    }
}
