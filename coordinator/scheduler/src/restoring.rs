//! What follows from going back to a backup, after which the cluster had gone on.

use remuda_common::{
    ids::{AttemptId, JobId, UserName},
    time::Timestamp,
};

use crate::{Records, Scheduler, event::Event};

/// More jobs than are likely to have come since a backup.
const SKIPPED_IDS: u64 = 1_000_000;

impl Records {
    pub fn skip_job_ids(&mut self) {
        self.last_job = (self.last_job + SKIPPED_IDS).next_multiple_of(SKIPPED_IDS);
    }
}

impl Scheduler {
    /// A stray runs on a node, and began after the backup. Its job must not start a second time
    /// beside it, and its id must not be given out again.
    pub fn hear_of_stray(&mut self, now: Timestamp, stray: AttemptId) {
        let next = self.state.next_job_id();
        if (next.0..next.0 + 100 * SKIPPED_IDS).contains(&stray.job.0) {
            let last = JobId((stray.job.0 + 1).next_multiple_of(SKIPPED_IDS));
            self.decide(now, Event::JobIdsSkipped { last });
        }
        if self
            .state
            .job(stray.job)
            .is_some_and(|job| job.finish.is_none() && !job.is_ending() && job.held_by.is_none())
        {
            self.decide(now, Event::JobHeld { job: stray.job, by: UserName::scheduler() });
        }
    }
}
