//! The record of one job.

use std::sync::Arc;

use remuda_common::{
    api::JobState,
    ending::{Ending, Exit},
    ids::{AttemptId, JobId},
    spec::{Accepted, Demand},
    time::Timestamp,
    units::Bytes,
};
use serde::{Deserialize, Serialize};

use crate::event::Grant;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub accepted: Arc<Accepted>,
    pub submitted_at: Timestamp,
    /// Each task's latest attempt. Empty until the job is first placed.
    pub attempts: Vec<Attempt>,
    /// Set once its tasks have been told to stop.
    pub stopping: Option<Ending>,
    pub finish: Option<Finish>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finish {
    pub at: Timestamp,
    pub ending: Ending,
    /// This was the nth job ever to finish, counting from 1. History is copied in this order.
    pub ordinal: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    pub grant: Grant,
    pub placed_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub exit: Option<Exit>,
    pub log_bytes: Bytes,
}

impl Job {
    pub fn state(&self) -> JobState {
        match self.finish.as_ref().map(|finish| &finish.ending) {
            Some(Ending::Exited { code: 0 }) => JobState::Succeeded,
            Some(Ending::Cancelled { .. }) => JobState::Cancelled,
            Some(_) => JobState::Failed,
            None if self.live_attempts().next().is_none() => JobState::Pending,
            None if self.started_at().is_some() => JobState::Running,
            None => JobState::Starting,
        }
    }

    /// The attempts that hold resources.
    pub fn live_attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.exit.is_none())
    }

    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.attempts.get(id.task as usize).filter(|attempt| attempt.id == id)
    }

    pub fn started_at(&self) -> Option<Timestamp> {
        self.attempts.iter().filter_map(|attempt| attempt.started_at).min()
    }

    pub(crate) fn demand(&self) -> Demand {
        self.accepted.spec.demand()
    }

    /// When it must be told to stop, if it is running and has not been told.
    pub(crate) fn time_limit_at(&self) -> Option<Timestamp> {
        if self.stopping.is_some() || self.finish.is_some() {
            return None;
        }
        Some(self.started_at()? + self.accepted.spec.time_limit?)
    }
}
