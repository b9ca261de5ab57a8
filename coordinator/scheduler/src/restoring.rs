//! What follows from going back to a backup, after which the cluster had gone on.

use std::time::Duration;

use remuda_common::{
    ids::{AttemptId, JobId, UserName},
    time::Timestamp,
};

use crate::{Records, Scheduler, event::Event};

impl Records {
    /// No cluster takes a job each millisecond. So the ids that follow are new, even where this backup or
    /// a later one has been restored before.
    pub fn skip_job_ids(&mut self, since_backup: Duration) {
        let (first, millis) =
            (JobId(self.last_job + 1), u64::try_from(since_backup.as_millis()).unwrap_or(0));
        self.last_job += millis + 1000;
        self.skipped.push(first..=JobId(self.last_job));
    }
}

impl Scheduler {
    /// An attempt from before a restore runs on a node, and is not among that node's. Says whether it
    /// began after the backup, and so is to run on. Its job must then not start a second time beside it.
    pub fn hear_of_stray(&mut self, now: Timestamp, stray: AttemptId) -> bool {
        let records = self.state.records();
        let Some(latest) = records.skipped.last() else { return false };
        let job = self
            .state
            .job(stray.job)
            .filter(|job| job.id < *latest.start() && job.finish.is_none() && !job.is_ending());
        let Some(job) = job else {
            return records.skipped.iter().any(|ids| ids.contains(&stray.job));
        };
        let is_known = job.is_done_with(stray.task)
            || job.latest_attempt(stray.task).is_some_and(|known| known.id.number >= stray.number);
        if !is_known && job.held_by.is_none() {
            self.decide(now, Event::JobHeld { job: stray.job, by: UserName::scheduler() });
        }
        !is_known
    }
}
