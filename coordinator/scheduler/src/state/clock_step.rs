//! A step of the cluster's time, and what it does to the records. A step that corrects a wrong time
//! moves the records' times with it, so that nothing ends for time that has not passed.

use std::{mem, sync::Arc};

use remuda_common::base::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::state::{
    State,
    index::StateIndex,
    job::{Attempt, Job, Stop},
    node::NodeRecord,
};

/// A change of the cluster's time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockStep {
    pub from: Timestamp,
    pub to: Timestamp,
    /// The recorded times after this one were taken by the wrong clock, and move.
    pub moves_after: Timestamp,
    /// Whether bookings and planned drains move.
    pub moves_plans: bool,
}

impl ClockStep {
    /// The size of the step, which is negative for a step back.
    pub fn millis(self) -> i64 {
        self.to.millis().saturating_sub(self.from.millis())
    }

    pub fn moves(self, recorded: Timestamp) -> bool {
        recorded > self.moves_after
    }

    /// Moves a time by the size of the step.
    pub fn shift(self, time: &mut Timestamp) {
        *time = Timestamp::from_millis(time.millis().saturating_add(self.millis()).max(0));
    }

    /// Moves those of these recorded times that were taken by the wrong clock.
    fn correct<'a>(self, times: impl IntoIterator<Item = &'a mut Timestamp>) {
        for time in times {
            if self.moves(*time) {
                self.shift(time);
            }
        }
    }

    fn corrected(self, mut time: Timestamp) -> Timestamp {
        self.correct([&mut time]);
        time
    }

    fn correct_stop(self, stop: &mut Option<Stop>) {
        if let Some(Stop::Retry { at, .. }) = stop {
            self.correct([at]);
        }
    }

    fn correct_attempt(self, attempt: &mut Attempt, gang_started_at: Option<Timestamp>) {
        // A time limit moves only with the start that it counts from.
        if let Some(limit_at) = &mut attempt.limit_at
            && gang_started_at.or(attempt.started_at).is_some_and(|start| self.moves(start))
        {
            self.shift(limit_at);
        }
        attempt.first_placed_at.get_or_insert(attempt.placed_at);
        self.correct([&mut attempt.placed_at]);
        self.correct(&mut attempt.started_at);
        self.correct(attempt.released.as_mut().map(|released| &mut released.at));
        self.correct(&mut attempt.preempt_exempt_until);
        self.correct(&mut attempt.idle_warned_at);
        self.correct_stop(&mut attempt.stop);
    }

    fn correct_job(self, job: &mut Job) {
        let gang_started_at = job.gang_started_at();
        for attempt in job.attempts.values_mut().chain(job.speculative_copies.values_mut()) {
            self.correct_attempt(attempt, gang_started_at);
        }
        self.correct([&mut job.submitted_at, &mut job.eligible_at]);
        self.correct(&mut job.first_stage_started_at);
        self.correct(&mut job.started_at);
        self.correct_stop(&mut job.stopping);
        self.correct(job.unfit_nodes.values_mut().filter_map(|unfit| unfit.until.as_mut()));
        self.correct(job.hardware_faults.values_mut());
        self.correct(job.claims.iter_mut().map(|claim| &mut claim.until));
        let backoffs = mem::take(&mut job.backoffs).into_iter();
        job.backoffs = backoffs.map(|(at, unit)| (self.corrected(at), unit)).collect();
        if let Some(growth) = &mut job.growth {
            self.correct(&mut growth.last_success);
            let newest = mem::take(&mut growth.newest).into_iter();
            growth.newest = newest.map(|(at, task)| (self.corrected(at), task)).collect();
        }
    }

    fn correct_node(self, node: &mut NodeRecord) {
        self.correct([&mut node.reputation.score.at]);
        self.correct(node.reputation.backoff.as_mut().map(|backoff| &mut backoff.until));
        for drain in node.drain.iter_mut().chain(node.drained_cards.values_mut()) {
            if self.moves_plans && !drain.has_begun {
                self.shift(&mut drain.at);
            }
        }
    }
}

impl State {
    pub(super) fn on_clock_step(&mut self, step: ClockStep) {
        let records = &mut self.records;
        for job in records.jobs.values_mut().filter(|job| job.finish.is_none()) {
            step.correct_job(Arc::make_mut(job));
        }
        for node in records.nodes.values_mut() {
            step.correct_node(node);
        }
        for (of_class, of_users) in records.recent.values_mut() {
            step.correct([&mut of_class.at]);
            step.correct(of_users.values_mut().map(|usage| &mut usage.at));
        }
        if step.moves_plans {
            for booking in records.bookings.values_mut() {
                step.shift(&mut booking.start);
                step.shift(&mut booking.end);
            }
        }
        self.index = StateIndex::of(&self.records);
    }
}
