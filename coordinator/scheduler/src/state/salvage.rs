//! Rebuilds the state after going back to a backup, or to before the damage in a journal.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use remuda_common::base::ids::{JobId, UserName};
use serde::{Deserialize, Serialize};

use crate::state::{Records, State, apply::InconsistentEvent, event::Event, job::Job};

/// What may have happened to a held job in the time that the state has lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RestoreHold {
    /// Nothing is known, except that the job was unfinished. Its user may lift this hold.
    MayHaveRun,
    /// The job is known to have run on. Only an operator may lift this hold.
    MayHaveFinished,
}

impl Records {
    /// Skips every job id that may have been given out since the backup. No cluster takes a job
    /// each millisecond, so later ids are new, even if this backup or a later one has been restored
    /// before.
    pub fn skip_job_ids(&mut self, since_backup: Duration) {
        let first = JobId(self.last_job + 1);
        let millis = u64::try_from(since_backup.as_millis()).unwrap_or(0);
        self.last_job += millis + 1000;
        // History may hold later entries too, and takes only those that are numbered above them.
        self.last_ordinal += (millis + 1000) * 1000;
        self.skipped.push(first..=JobId(self.last_job));
    }

    /// Holds every unfinished job, since any of them may have run or been cancelled in the lost
    /// time, and starts nothing until an admin has reviewed the cluster.
    pub fn await_review(&mut self) {
        self.awaits_review = true;
        for job in self.jobs.values_mut() {
            if job.is_active() && job.held_by.is_none() {
                let job = Arc::make_mut(job);
                job.held_by = Some(UserName::scheduler());
                job.restore_hold = Some(RestoreHold::MayHaveRun);
            }
        }
    }
}

/// Holds a job that has run on in the lost time.
pub(crate) fn hold_as_maybe_finished(job: JobId) -> Event {
    Event::JobHeld { job, by: UserName::scheduler(), may_have_finished: true }
}

impl State {
    /// The jobs that are held because they have run on in the lost time.
    pub fn jobs_that_may_have_finished(&self) -> impl Iterator<Item = &Job> {
        self.jobs_after(JobId::NONE).filter(|job| job.may_have_finished() && job.is_active())
    }

    /// The jobs that are held only because they were unfinished when the state went back.
    pub fn jobs_that_may_have_run(&self) -> impl Iterator<Item = &Job> {
        self.jobs_after(JobId::NONE).filter(|job| job.may_have_run() && job.is_active())
    }

    /// Applies the submissions and policies among the events that follow a gap in the journal. Any
    /// job that the events mention may have run or been cancelled since, so it is held. Returns the
    /// records and the held jobs.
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
                state.apply(&hold_as_maybe_finished(job))?;
                held.insert(job);
            }
        }
        let mut records = state.records().clone();
        records.last_job = records.last_job.max(last_job);
        records.await_review();
        Ok((records, held))
    }
}
