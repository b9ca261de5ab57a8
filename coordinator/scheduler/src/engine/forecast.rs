//! Runs the scheduler forward in time, to say when waiting jobs will start. That uses the scheduler
//! up, so callers do it on a clone, away from the live one.

use std::{collections::BTreeMap, ops::ControlFlow};

use remuda_common::{
    api::explanation::Explanation,
    base::{ids::JobId, time::Timestamp},
    job::state::JobState,
    protocol::agent::{Ended, Observed},
};

use crate::{
    engine::Scheduler,
    explain::blockers::occupants,
    explain::{
        StatusView,
        blockers::Occupant,
        forecast::{ExpectedRun, Forecast, PredictedAgents, StartForecast},
        why::{DraftExplanation, explain},
    },
    fair_share::entitlement::Entitlements,
    state::event::Event,
    timers::earliest,
    views::jobs::Viewer,
};

/// Further ahead than this, a forecast is worth neither the wait nor the trust.
const MAX_STEPS: usize = 20_000;

/// A step costs more with more queues and shape classes. This caps the steps times their number.
const MAX_WORK: usize = 500_000;

/// A scheduler with more jobs, attempts and nodes than this, together, is costly to clone.
const MAX_TO_COPY_OFTEN: usize = 20_000;

impl Scheduler {
    /// Whether callers should share one forecast, in place of cloning the scheduler for each
    /// question.
    pub fn is_costly_to_copy(&self) -> bool {
        let size = self.state.records().jobs.len()
            + self.backfill.expected_ends().len()
            + self.nodes.index().nodes.len();
        size > MAX_TO_COPY_OFTEN
    }

    /// Explains a job's wait, with a forecast that is made for it. `None` if the job is unknown.
    pub fn why(mut self, now: Timestamp, id: JobId) -> Option<Explanation> {
        self.fair_share.set_entitlements(Entitlements::compute(self.shares()));
        let view = self.status_view(now);
        let draft = draft_explanation(view, id, &occupants(&view.pass))?;
        Some(draft.finish(now, || self.forecast_of(now, id)))
    }

    /// Explains a job's wait by an earlier forecast. `None` if the job is unknown.
    pub fn why_by(
        &self,
        now: Timestamp,
        id: JobId,
        forecast: &StartForecast,
    ) -> Option<Explanation> {
        let entitlements = Entitlements::compute(self.shares());
        let mut view = self.status_view(now);
        view.pass.shares.entitlements = &entitlements;
        let draft = draft_explanation(view, id, &forecast.occupants)?;
        Some(draft.finish(now, || forecast.of(now, id)))
    }

    /// Forecasts the start of every waiting job.
    pub fn starts(mut self, now: Timestamp) -> StartForecast {
        let mut starts =
            StartForecast { of_job: BTreeMap::new(), occupants: occupants(&self.pass_view(now)) };
        self.run_forward(now, |job, forecast| {
            starts.of_job.entry(job).or_insert(forecast);
            ControlFlow::Continue(())
        });
        starts
    }

    fn forecast_of(&mut self, now: Timestamp, wanted: JobId) -> Forecast {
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

    /// When each running job, and each of the oldest `max_waiting` waiting jobs, is expected to
    /// run.
    pub fn outlook(mut self, now: Timestamp, max_waiting: usize) -> BTreeMap<JobId, ExpectedRun> {
        let mut runs = BTreeMap::new();
        let mut run_times = BTreeMap::new();
        let mut viewer = self.viewer(now);
        let mut waiting = 0;
        let mut is_guess = false;
        for job in self.state.jobs_after(JobId::NONE).filter(|job| job.finish.is_none()) {
            let has_no_limit = job.accepted.spec.time_limit.is_none();
            let (summary, start) = match job.state() {
                JobState::Pending if waiting == max_waiting => continue,
                JobState::Pending => {
                    waiting += 1;
                    let run_time = self.state.predictor().predict(&job.accepted);
                    if job.holder().is_none() {
                        run_times.insert(job.id, run_time);
                    }
                    (viewer.summary(job), None)
                }
                _ => {
                    is_guess |= has_no_limit;
                    (job.summary(), Some(job.started_at.unwrap_or(now)))
                }
            };
            let end = job.live_attempts().map(|attempt| job.likely_end(attempt, now)).max();
            runs.insert(job.id, ExpectedRun { summary, start, end, is_guess: has_no_limit });
        }
        if !run_times.is_empty() {
            self.run_forward(now, |job, forecast| {
                if let Some((run_time, run)) = run_times.remove(&job).zip(runs.get_mut(&job)) {
                    run.start = forecast.start;
                    run.end = forecast.start.map(|at| at + run_time);
                    run.is_guess = is_guess || forecast.is_guess;
                }
                if run_times.is_empty() {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            });
        }
        runs
    }

    /// Calls `on_job` for each job that is placed or asked to stop, until it breaks or nothing more
    /// happens.
    fn run_forward(
        &mut self,
        mut now: Timestamp,
        mut on_job: impl FnMut(JobId, Forecast) -> ControlFlow<()>,
    ) {
        self.nodes.heartbeats_mut().stop_checking();
        self.scaler.turn_speculation_off();
        self.trace.turn_off();
        let mut agents = PredictedAgents::new(&self.pass_view(now));
        let mut is_guess = false;
        let step_cost = 1 + self.queue.user_queues().len() + self.queue.listed_class_count();
        for _ in 0..(MAX_WORK / step_cost).clamp(1, MAX_STEPS) {
            self.advance(now);
            for decision in self.take_decisions() {
                let (Event::JobPlaced { job, task, .. } | Event::StopRequested { job, task, .. }) =
                    decision.event
                else {
                    continue;
                };
                let Some(job) = self.state.job(job) else { continue };
                if on_job(job.id, Forecast { start: Some(now), is_guess }).is_break() {
                    return;
                }
                is_guess |= job.accepted.spec.time_limit.is_none();
                for (node, id) in agents.on_unit_changed(now, job, task) {
                    self.on_report(now, &node, id, Observed::Running { since: now });
                }
            }
            self.forget_finished(u64::MAX);
            let Some(next) = earliest(self.next_deadline(now), agents.next_end()) else { break };
            now = now.max(next);
            while let Some((id, exit)) = agents.take_exit(now, &self.state) {
                if self.state.live_attempt(id).is_some() {
                    self.end_attempt(now, id, Ended::without_running(exit));
                }
            }
        }
    }
}

fn draft_explanation(
    view: StatusView<'_>,
    id: JobId,
    occupants: &[Occupant],
) -> Option<DraftExplanation> {
    let job = view.pass.cluster.state.job(id)?;
    let summary = Viewer::new(view).summary(job);
    // A reader cannot record a broken invariant, so the answer names it. The job's next turn
    // records it.
    let draft = explain(&view.pass, job, summary, occupants);
    Some(draft.unwrap_or_else(|error| DraftExplanation::of_bug(job, &error)))
}
