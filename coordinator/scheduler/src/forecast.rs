//! When a job will start: the scheduler itself, run forward with every job taking as long as
//! predicted, and no new ones.

use std::collections::BTreeSet;

use remuda_common::{
    control::Ended,
    ending::Exit,
    ids::{AttemptId, JobId},
    time::Timestamp,
};

use crate::{Scheduler, event::Event};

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
        // The ends that it makes up must teach it nothing.
        let predictor = self.state.predictor().clone();
        let placed = self.ends.in_order().filter_map(|(_, id)| self.state.job(id));
        let mut ends: BTreeSet<_> = placed.map(|job| (job.likely_end(now), job.id)).collect();
        let mut forecast = Forecast::default();
        for _ in 0..MOST_STEPS {
            self.advance(now);
            for event in self.take_events() {
                let Event::JobPlaced { job, .. } = event else { continue };
                if job == wanted {
                    return Forecast { start: Some(now), ..forecast };
                }
                if let Some(record) = self.state.job(job) {
                    forecast.is_guess |= record.accepted.spec.time_limit.is_none();
                    ends.insert((now + predictor.predict(&record.accepted), job));
                }
            }
            let Some(next) =
                self.next_deadline(now).into_iter().chain(ends.first().map(|end| end.0)).min()
            else {
                break;
            };
            now = now.max(next);
            while let Some((_, job)) = ends.first().copied().filter(|(at, _)| *at <= now) {
                ends.pop_first();
                let live = self.state.job(job).into_iter().flat_map(|job| job.live_attempts());
                for attempt in live.map(|attempt| attempt.id).collect::<Vec<AttemptId>>() {
                    self.end_attempt(
                        now,
                        attempt,
                        Ended::without_running(Exit::Finished { code: 0 }),
                    );
                }
            }
        }
        forecast
    }
}
