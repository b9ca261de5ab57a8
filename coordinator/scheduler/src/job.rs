//! The record of one job.

use std::sync::Arc;

use remuda_common::{
    api::JobState,
    ending::{Ending, Exit},
    ids::{AttemptId, JobId},
    spec::Accepted,
    time::Timestamp,
    units::{Bytes, Span},
};
use serde::{Deserialize, Serialize};

use crate::event::Grant;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub accepted: Arc<Accepted>,
    pub submitted_at: Timestamp,
    /// Its run time, as predicted when it was submitted.
    pub predicted: Span,
    /// Each task's latest attempt. Empty until the job is first placed.
    pub attempts: Vec<Attempt>,
    /// Set once its tasks have been told to stop.
    pub stopping: Option<Stop>,
    pub finish: Option<Finish>,
}

/// What follows once all of a job's tasks have stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    End(Ending),
    /// One member of the gang could not be started.
    Requeue,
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
    /// Among the tasks of its role.
    pub index: u32,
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
            None if self.attempts.iter().all(|attempt| attempt.started_at.is_some()) => {
                JobState::Running
            }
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

    /// Of its first task. A job that is back in the queue has not started.
    pub fn started_at(&self) -> Option<Timestamp> {
        let starts = self.attempts.iter().filter_map(|attempt| attempt.started_at);
        starts.min().filter(|_| self.state() != JobState::Pending)
    }

    fn began_at(&self) -> Timestamp {
        let placed_at = self.attempts.first().map(|attempt| attempt.placed_at);
        self.started_at().or(placed_at).unwrap_or(self.submitted_at)
    }

    /// When a placed job is sure to have given everything back.
    pub(crate) fn latest_end(&self) -> Option<Timestamp> {
        let spec = &self.accepted.spec;
        spec.time_limit.map(|limit| self.began_at() + limit + spec.grace)
    }

    /// A job that has outrun its prediction is taken to be half way through.
    pub(crate) fn likely_end(&self, now: Timestamp) -> Timestamp {
        let (began_at, predicted) = (self.began_at(), self.began_at() + self.predicted);
        let likely = if predicted > now { predicted } else { now + now.since(began_at) };
        let latest = if self.stopping.is_some() {
            Some(now + self.accepted.spec.grace)
        } else {
            self.latest_end()
        };
        latest.map_or(likely, |latest| likely.min(latest)).max(now)
    }

    /// When it must be told to stop, if it is running and has not been told.
    pub(crate) fn time_limit_at(&self) -> Option<Timestamp> {
        if self.stopping.is_some() || self.finish.is_some() {
            return None;
        }
        Some(self.started_at()? + self.accepted.spec.time_limit?)
    }
}
