//! When jobs will start. The engine runs a copy of the scheduler forward, with no new jobs and with
//! every job taking as long as predicted. This file has the results, and the stand-in for the
//! agents.

use std::collections::BTreeMap;

use remuda_common::{
    api::jobs::JobSummary,
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
        units::Seconds,
    },
    job::ending::Exit,
};

use crate::{
    allocation::PassView,
    explain::blockers::Occupant,
    prediction::Predictor,
    state::{
        State,
        job::{Job, Stop},
    },
    timers::deadline_queue::DeadlineQueue,
};

/// When one job is expected to start.
#[derive(Default, Clone, Copy)]
pub(crate) struct Forecast {
    pub start: Option<Timestamp>,
    /// Whether a job with no time limit starts before this one.
    pub is_guess: bool,
}

/// One forecast of all the jobs that wait.
pub struct StartForecast {
    pub(crate) of_job: BTreeMap<JobId, Forecast>,
    /// The running jobs, as they were when the forecast was made.
    pub(crate) occupants: Vec<Occupant>,
}

impl StartForecast {
    pub(crate) fn of(&self, now: Timestamp, job: JobId) -> Forecast {
        let found = self.of_job.get(&job).copied().unwrap_or_default();
        Forecast { start: found.start.map(|at| at.max(now)), ..found }
    }
}

/// A job, and the time for which it is expected to hold its resources.
pub struct ExpectedRun {
    pub summary: JobSummary,
    /// `start` and `end` are `None` if the forecast does not see the job start.
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    /// Whether this job, or one that runs before it, has no time limit.
    pub is_guess: bool,
}

/// Stands in for the agents: every attempt starts at once, and ends when predicted.
pub(crate) struct PredictedAgents {
    /// A copy from before the forecast, so that the ends that it makes up teach it nothing.
    predictor: Predictor,
    run_times: BTreeMap<JobId, Seconds>,
    ends: DeadlineQueue<AttemptId>,
}

impl PredictedAgents {
    pub fn new(view: &PassView<'_>) -> Self {
        let state = view.cluster.state;
        let mut ends = DeadlineQueue::default();
        for (job, attempt) in
            view.backfill.expected_ends().in_order().filter_map(|(_, id)| state.live_attempt(id))
        {
            ends.set(attempt.id, Some(job.likely_end(attempt, view.now)));
        }
        Self { predictor: state.predictor().clone(), run_times: BTreeMap::new(), ends }
    }

    /// Schedules the ends of a unit that has been placed or asked to stop. Returns its attempts,
    /// which are to be reported as running.
    pub fn on_unit_changed(
        &mut self,
        now: Timestamp,
        job: &Job,
        unit: Option<u32>,
    ) -> Vec<(NodeName, AttemptId)> {
        let mut attempts = Vec::new();
        for attempt in job.attempts_of(unit) {
            // A task that an elastic role adds ends with its gang.
            let runs_in_full = attempt.is_staying() && (unit.is_none() || job.is_array());
            let end = if runs_in_full {
                now + *self
                    .run_times
                    .entry(job.id)
                    .or_insert_with(|| self.predictor.predict(&job.accepted))
            } else {
                job.likely_end(attempt, now)
            };
            self.ends.set(attempt.id, Some(end));
            attempts.push((attempt.grant.node.clone(), attempt.id));
        }
        attempts
    }

    pub fn next_end(&self) -> Option<Timestamp> {
        self.ends.next()
    }

    /// The next attempt that has ended by `now`, and how.
    pub fn take_exit(&mut self, now: Timestamp, state: &State) -> Option<(AttemptId, Exit)> {
        let id = self.ends.take_due(now)?;
        let stop = state.live_attempt(id).and_then(|(_, attempt)| attempt.stop.as_ref());
        let exit = match stop {
            Some(Stop::Preempt(_) | Stop::Superseded | Stop::Withdrawn) => {
                Exit::Interrupted { code: None }
            }
            _ => Exit::SUCCESS,
        };
        Some((id, exit))
    }
}
