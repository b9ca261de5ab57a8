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
        self.skip_to(JobId((self.last_job + SKIPPED_IDS).next_multiple_of(SKIPPED_IDS)));
    }

    pub(crate) fn skip_to(&mut self, last: JobId) {
        let joined = self.skipped.pop_if(|ids| ids.end().0 == self.last_job);
        self.skipped.push(joined.map_or(JobId(self.last_job + 1), |ids| *ids.start())..=last);
        self.last_job = last.0;
    }
}

impl Scheduler {
    /// An attempt from before a restore runs on a node, and is not among that node's. Says whether it
    /// began after the backup, and so is to run on. Its job must then not start a second time beside it.
    pub fn hear_of_stray(&mut self, now: Timestamp, stray: AttemptId) -> bool {
        let records = self.state.records();
        let Some(latest) = records.skipped.last() else { return false };
        // The same backup has been restored before, and these ids were given out then.
        let is_untouched = latest.end().0 == records.last_job;
        if is_untouched
            && (1..100 * SKIPPED_IDS).contains(&stray.job.0.saturating_sub(records.last_job))
        {
            self.decide(
                now,
                Event::JobIdsSkipped {
                    last: JobId((stray.job.0 + 1).next_multiple_of(SKIPPED_IDS)),
                },
            );
            return true;
        }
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
