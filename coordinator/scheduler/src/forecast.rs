//! When a job will start: the scheduler itself, run forward with every job taking as long as
//! predicted, and no new ones.

use std::collections::BTreeMap;

use remuda_common::{
    control::{Ended, Observed},
    ending::Exit,
    ids::JobId,
    time::Timestamp,
};

use crate::{Scheduler, agenda::Agenda, event::Event, job::Stop};

/// Further ahead than this, a forecast is worth neither the wait nor the trust.
const MOST_STEPS: usize = 20_000;

#[derive(Default, Clone, Copy)]
pub(crate) struct Forecast {
    pub start: Option<Timestamp>,
    /// A job with no time limit starts before it.
    pub is_guess: bool,
}

impl Scheduler {
    pub(crate) fn forecast(mut self, mut now: Timestamp, wanted: JobId) -> Forecast {
        self.hearing.stop_judging();
        self.is_forecast = true;
        self.speculators.clear();
        self.traces.jobs.clear();
        // The ends that it makes up must teach it nothing.
        let predictor = self.state.predictor().clone();
        let mut predicted = BTreeMap::new();
        let (mut ends, mut forecast) = (Agenda::default(), Forecast::default());
        for (job, attempt) in self.ends.in_order().filter_map(|(_, id)| self.state.live_attempt(id))
        {
            ends.set(attempt.id, Some(job.likely_end(attempt, now)));
        }
        for _ in 0..MOST_STEPS {
            self.advance(now);
            for decision in self.take_decisions() {
                let (Event::JobPlaced { job, task, .. } | Event::StopRequested { job, task, .. }) =
                    decision.event
                else {
                    continue;
                };
                let Some(record) = self.state.job(job) else { continue };
                if job == wanted {
                    return Forecast { start: Some(now), ..forecast };
                }
                forecast.is_guess |= record.accepted.spec.time_limit.is_none();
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
                starts.into_iter().for_each(|(node, id)| {
                    self.observe(now, &node, id, Observed::Running { since: now })
                });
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
                let exit = if is_preempted {
                    Exit::Interrupted { code: None }
                } else {
                    Exit::Finished { code: 0 }
                };
                self.end_attempt(now, id, Ended::without_running(exit));
            }
        }
        forecast
    }
}
