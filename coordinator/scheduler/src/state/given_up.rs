//! The attempts that have been given up, and that may still be running on their nodes. A later
//! attempt must fence them before it starts.

use std::collections::BTreeMap;

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, UserName},
        time::Timestamp,
    },
    job::ending::Exit,
};
use serde::{Deserialize, Serialize};

use crate::state::{
    Records, State,
    job::{Attempt, Job, tasks_of},
};

/// Past this many jobs, the oldest that has finished is dropped, and a retry of it fences nothing.
const MAX_JOBS: usize = 4096;

/// Identifies an attempt for good. Its id alone may be used again after a restore.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FenceId {
    pub attempt: AttemptId,
    pub placed_at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    id: FenceId,
    /// Anyone can submit a job that claims to be the retry of another user's job.
    user: UserName,
}

/// The entries by job, and then by task. A retry is filed under the first job, so the entries of a
/// job that was cancelled on a silent node outlive that job.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GivenUp(BTreeMap<JobId, BTreeMap<u32, Vec<Entry>>>);

fn first_job(job: &Job) -> JobId {
    job.accepted.spec.retry_of.unwrap_or(job.id)
}

impl Attempt {
    pub fn fence_id(&self) -> FenceId {
        FenceId { attempt: self.id, placed_at: self.first_placed_at.unwrap_or(self.placed_at) }
    }

    /// Whether the attempt has ended without anyone having seen its container exit.
    fn may_run_on(&self) -> bool {
        match self.exit {
            _ if self.released.is_some() => false,
            Some(Exit::NodeLost) => true,
            // The agent has no such container. Another machine may have taken the node's name.
            Some(Exit::Interrupted { code: None }) => self.started_at.is_some(),
            _ => false,
        }
    }
}

impl GivenUp {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops the entries of a job's task that `is_settled` chooses, or those of all its tasks.
    fn remove(&mut self, job: &Job, task: Option<u32>, is_settled: impl Fn(AttemptId) -> bool) {
        let first = first_job(job);
        let Some(tasks) = self.0.get_mut(&first) else { return };
        let chosen: Vec<u32> = tasks.range(tasks_of(task)).map(|(task, _)| *task).collect();
        for task in chosen {
            let Some(entries) = tasks.get_mut(&task) else { continue };
            entries.retain(|entry| {
                entry.user != job.accepted.user.name || !is_settled(entry.id.attempt)
            });
            if entries.is_empty() {
                tasks.remove(&task);
            }
        }
        if tasks.is_empty() {
            self.0.remove(&first);
        }
    }
}

impl Records {
    /// Notes an attempt that has just ended, if it may still be running.
    pub(super) fn note_if_given_up(&mut self, attempt: &Attempt) {
        let Some(job) = self.jobs.get(&attempt.id.job) else { return };
        if !attempt.may_run_on() {
            return;
        }
        let entry = Entry { id: attempt.fence_id(), user: job.accepted.user.name.clone() };
        let by_job = &mut self.given_up.0;
        by_job.entry(first_job(job)).or_default().entry(attempt.id.task).or_default().push(entry);
        if by_job.len() <= MAX_JOBS {
            return;
        }
        let has_finished = |entry: &Entry| {
            self.jobs.get(&entry.id.attempt.job).is_none_or(|job| job.finish.is_some())
        };
        let oldest = by_job.iter().find(|(_, tasks)| tasks.values().flatten().all(has_finished));
        if let Some((&oldest, _)) = oldest {
            by_job.remove(&oldest);
        }
    }

    /// An attempt that has started has fenced the earlier attempts of its task.
    pub(super) fn forget_fenced_by(&mut self, started: AttemptId) {
        if let Some(job) = self.jobs.get(&started.job) {
            self.given_up.remove(job, Some(started.task), |attempt| attempt < started);
        }
    }

    /// Nothing continues the work of a job that has succeeded.
    pub(super) fn forget_given_up_of(&mut self, succeeded: JobId) {
        if let Some(job) = self.jobs.get(&succeeded) {
            self.given_up.remove(job, None, |attempt| attempt.job == succeeded);
        }
    }
}

impl State {
    /// The attempts that this one must fence before it starts. The tasks of a gang share their
    /// files, so each of them fences what is left of the whole gang.
    pub fn superseded_by(&self, job: &Job, attempt: &Attempt) -> Vec<FenceId> {
        let Some(tasks) = self.records.given_up.0.get(&first_job(job)) else { return Vec::new() };
        let entries = tasks.range(tasks_of(attempt.unit())).flat_map(|(_, entries)| entries);
        entries.filter(|entry| entry.user == job.accepted.user.name).map(|entry| entry.id).collect()
    }
}
