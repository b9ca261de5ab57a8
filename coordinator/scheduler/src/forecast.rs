//! When a job will start: the scheduler itself, run forward with every job taking as long as
//! predicted, and no new ones.

use std::{collections::BTreeMap, ops::ControlFlow};

use remuda_common::{
    api::jobs::JobSummary,
    base::{ids::JobId, time::Timestamp},
    job::{ending::Exit, state::JobState},
    protocol::agent::{Ended, Observed},
};

use crate::{Scheduler, agenda::Agenda, event::Event, job::Stop, occupants::Occupant};

/// Further ahead than this, a forecast is worth neither the wait nor the trust.
const MAX_STEPS: usize = 20_000;
/// A step costs by the users and the shapes that wait. This is the most steps times those.
const MAX_WORK: usize = 500_000;
/// Jobs, attempts and nodes together.
const MAX_TO_COPY_OFTEN: usize = 20_000;

#[derive(Default, Clone, Copy)]
pub(crate) struct Forecast {
    pub start: Option<Timestamp>,
    /// A job with no time limit starts before it.
    pub is_guess: bool,
}

/// One forecast of all the jobs that wait.
pub struct StartForecast {
    of_job: BTreeMap<JobId, Forecast>,
    /// As they were when it was made.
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
    /// Both are null where the forecast has no start for it.
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    /// It, or a job that runs before it, has no time limit.
    pub is_guess: bool,
}

impl Scheduler {
    /// Whether those who ask should share one forecast, and not have a copy each.
    pub fn is_costly_to_copy(&self) -> bool {
        self.state.records().jobs.len() + self.ends.len() + self.fleet.machines.len()
            > MAX_TO_COPY_OFTEN
    }

    pub fn starts(mut self, now: Timestamp) -> StartForecast {
        let mut starts = StartForecast { of_job: BTreeMap::new(), occupants: self.occupants(now) };
        self.run_forward(now, |job, forecast| {
            starts.of_job.entry(job).or_insert(forecast);
            ControlFlow::Continue(())
        });
        starts
    }

    pub(crate) fn forecast(&mut self, now: Timestamp, wanted: JobId) -> Forecast {
        let mut found = Forecast::default();
        self.run_forward(now, |job, forecast| {
            if job != wanted {
                return ControlFlow::Continue(());
            }
            found = forecast;
            ControlFlow::Break(())
        });
        found
    }

    /// Every job that runs, and the oldest so many of those that wait.
    pub fn outlook(mut self, now: Timestamp, most_waiting: usize) -> BTreeMap<JobId, ExpectedRun> {
        let mut all = BTreeMap::new();
        let mut lengths = BTreeMap::new();
        let mut viewer = self.viewer(now);
        let mut waiting = 0;
        let mut is_guess = false;
        for job in self.state.jobs_after(JobId::NONE).filter(|job| job.finish.is_none()) {
            let has_no_limit = job.accepted.spec.time_limit.is_none();
            let (summary, start) = match job.state() {
                JobState::Pending if waiting == most_waiting => continue,
                JobState::Pending => {
                    waiting += 1;
                    let length = self.state.predictor().predict(&job.accepted);
                    lengths.extend(job.held_by.is_none().then_some((job.id, length)));
                    (viewer.summary(job), None)
                }
                _ => {
                    is_guess |= has_no_limit;
                    (job.summary(), Some(job.started_at.unwrap_or(now)))
                }
            };
            let end = job.live_attempts().map(|attempt| job.likely_end(attempt, now)).max();
            all.insert(job.id, ExpectedRun { summary, start, end, is_guess: has_no_limit });
        }
        if !lengths.is_empty() {
            self.run_forward(now, |job, forecast| {
                if let Some((length, own)) = lengths.remove(&job).zip(all.get_mut(&job)) {
                    (own.start, own.end) = (forecast.start, forecast.start.map(|at| at + length));
                    own.is_guess = is_guess || forecast.is_guess;
                }
                if lengths.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
        }
        all
    }

    /// `hear` is told of each job that is placed or stopped.
    fn run_forward(
        &mut self,
        mut now: Timestamp,
        mut hear: impl FnMut(JobId, Forecast) -> ControlFlow<()>,
    ) {
        self.hearing.stop_judging();
        self.is_forecast = true;
        self.speculators.clear();
        self.traces.jobs.clear();
        // The ends that it makes up must teach it nothing.
        let predictor = self.state.predictor().clone();
        let mut predicted = BTreeMap::new();
        let mut is_guess = false;
        let mut ends = Agenda::default();
        for (job, attempt) in self.ends.in_order().filter_map(|(_, id)| self.state.live_attempt(id))
        {
            ends.set(attempt.id, Some(job.likely_end(attempt, now)));
        }
        for _ in 0..MAX_STEPS
            .min(MAX_WORK / (1 + self.queue.lines.len() + self.queue.listed_lanes))
            .max(1)
        {
            self.advance(now);
            for decision in self.take_decisions() {
                let (Event::JobPlaced { job, task, .. } | Event::StopRequested { job, task, .. }) =
                    decision.event
                else {
                    continue;
                };
                let Some(record) = self.state.job(job) else { continue };
                if hear(job, Forecast { start: Some(now), is_guess }).is_break() {
                    return;
                }
                is_guess |= record.accepted.spec.time_limit.is_none();
                let mut starts = Vec::new();
                for attempt in record.attempts_of(task) {
                    let is_of_its_own =
                        attempt.is_staying() && (task.is_none() || record.is_array());
                    let end = if is_of_its_own {
                        now + *predicted
                            .entry(job)
                            .or_insert_with(|| predictor.predict(&record.accepted))
                    } else {
                        record.likely_end(attempt, now)
                    };
                    ends.set(attempt.id, Some(end));
                    starts.push((attempt.grant.node.clone(), attempt.id));
                }
                for (node, id) in starts {
                    self.observe(now, &node, id, Observed::Running { since: now })
                }
            }
            self.forget_finished(u64::MAX);
            let Some(next) = self.next_deadline(now).into_iter().chain(ends.next()).min() else {
                break;
            };
            now = now.max(next);
            while let Some(id) = ends.take_due(now) {
                let is_preempted = self.state.live_attempt(id).is_some_and(|(_, attempt)| {
                    matches!(
                        attempt.stop,
                        Some(Stop::Preempt(_) | Stop::Superseded | Stop::Withdrawn)
                    )
                });
                let exit =
                    if is_preempted { Exit::Interrupted { code: None } } else { Exit::SUCCESS };
                self.end_attempt(now, id, Ended::without_running(exit));
            }
        }
    }
}
