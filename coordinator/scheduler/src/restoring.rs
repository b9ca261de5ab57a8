//! What follows from going back to a backup, or to before the damage in a journal, after which the
//! cluster had gone on.

use std::{collections::BTreeSet, time::Duration};

use remuda_common::base::{
    ids::{AttemptId, JobId, UserName},
    time::Timestamp,
};

use crate::{InconsistentEvent, Records, Scheduler, State, event::Event};

impl Records {
    /// No cluster takes a job each millisecond. So the ids that follow are new, even where this backup or
    /// a later one has been restored before.
    pub fn skip_job_ids(&mut self, since_backup: Duration) {
        let first = JobId(self.last_job + 1);
        let millis = u64::try_from(since_backup.as_millis()).unwrap_or(0);
        self.last_job += millis + 1000;
        // History may hold later entries too, and takes only those that are numbered above them.
        self.last_ordinal += (millis + 1000) * 1000;
        self.skipped.push(first..=JobId(self.last_job));
    }
}

impl State {
    /// Takes what still makes sense of the events that follow a gap: submissions and policies. Any job
    /// that they speak of may have run or been cancelled since, so it is held. Gives those too.
    pub fn salvage<'a>(
        &self,
        later: impl Iterator<Item = &'a Event>,
        since_gap: Duration,
    ) -> Result<(Records, BTreeSet<JobId>), InconsistentEvent> {
        let mut records = self.records().clone();
        records.skip_job_ids(since_gap);
        let last_job = records.last_job;
        let mut state = Self::from(records);
        let mut held = BTreeSet::new();
        for event in later {
            if matches!(event, Event::JobSubmitted { .. } | Event::PolicySet { .. }) {
                state.apply(event)?;
            }
            let job = event.job().and_then(|job| state.job(job)).filter(|job| job.finish.is_none());
            if let Some(job) = job.filter(|job| job.held_by.is_none()).map(|job| job.id) {
                state.apply(&Event::JobHeld { job, by: UserName::scheduler() })?;
                held.insert(job);
            }
        }
        let mut records = state.records().clone();
        records.last_job = records.last_job.max(last_job);
        Ok((records, held))
    }
}

impl Scheduler {
    /// Its node no longer has an attempt that ran before the cluster went back. It may well have ended in
    /// the time that was lost, so only a person may start it again.
    pub fn on_vanished_attempt(
        &mut self,
        now: Timestamp,
        attempt: AttemptId,
        went_back_at: Timestamp,
    ) {
        let live = self.state.live_attempt(attempt);
        if live.is_some_and(|(job, own)| own.placed_at < went_back_at && job.held_by.is_none()) {
            self.decide(now, Event::JobHeld { job: attempt.job, by: UserName::scheduler() });
        }
    }

    /// An attempt from before a restore runs on a node, and is not among that node's. Says whether it
    /// began after the backup, and so is to run on. Its job must then not start a second time beside it.
    pub fn on_stray_attempt(&mut self, now: Timestamp, stray: AttemptId) -> bool {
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
