//! The passing of time: what falls due, and in which order.

use remuda_common::{
    base::{ids::JobId, time::Timestamp},
    job::ending::Ending,
};

use crate::{
    allocation::claims::needless_claim,
    bookings::{evict, leaves_booking_at},
    engine::Scheduler,
    invariant::Checked,
    lifecycle::{
        attempt::{enforce_time_limit, withdraw},
        job::{end_job, end_job_backoff},
    },
    nodes::{ClusterView, drain::begin_due_drain, score::end_due_backoff},
    scaling::brakes::{end_of_array, widen_if_due},
    state::event::Event,
    timers::{Timer, TimerPhase},
};

impl Scheduler {
    /// Acts on every deadline that has come, then starts what it can within one pass's budget.
    pub fn advance(&mut self, now: Timestamp) {
        self.clock = now;
        self.check_heartbeats(now);
        while let Some(event) = end_due_backoff(now, &self.state) {
            self.commit(now, event);
        }
        self.fire_timers(now, TimerPhase::BeforeTimeLimits);
        let result = self.enforce_time_limits(now);
        self.or_report(result);
        self.fire_timers(now, TimerPhase::AfterTimeLimits);
        self.schedule(now);
    }

    /// When [`Self::advance`] next has something to do, if no input comes first.
    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let has_work_now = self.pass.is_some() || self.start_throttle.is_due();
        let deadlines = [
            has_work_now.then_some(now),
            self.timers.next_deadline(),
            self.nodes.heartbeats().next_deadline(now),
            self.state.index().next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// The part of [`Self::advance`] that leads to starting jobs.
    pub(super) fn schedule(&mut self, now: Timestamp) {
        while let Some(event) = begin_due_drain(now, &self.state) {
            self.commit(now, event);
        }
        self.refresh_capacity(now);
        for phase in
            [TimerPhase::Bookings, TimerPhase::Evictions, TimerPhase::Jobs, TimerPhase::BeforePass]
        {
            self.fire_timers(now, phase);
        }
        self.nodes.decay_scores(self.clock, &self.rules.policy.scores);
        self.run_pass(now);
        let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
        for node in self.start_throttle.release_starts(self.clock, cluster) {
            self.rescore(&node);
        }
    }

    fn fire_timers(&mut self, now: Timestamp, phase: TimerPhase) {
        while let Some(timer) = self.timers.take_due(phase, now) {
            self.on_timer(now, timer);
        }
    }

    fn on_timer(&mut self, now: Timestamp, timer: Timer) {
        match timer {
            Timer::TimeLimitWarning(attempt) => self.commit(now, Event::AttemptWarned { attempt }),
            Timer::HandoverTimeout(id) => {
                if self
                    .state
                    .live_attempt(id)
                    .is_some_and(|(_, attempt)| self.state.overlaps(attempt))
                {
                    self.commit_all(now, withdraw(&self.state, id));
                }
            }
            Timer::Booking(id) => match self.state.records().bookings.get(&id) {
                Some(booking) if booking.end <= now => {
                    self.commit(now, Event::BookingClosed { at: now, booking: id })
                }
                _ => self.on_booking_changed(now, id),
            },
            Timer::Eviction(id) => self.commit_all(now, evict(self.cluster(), id)),
            Timer::JobReview(job) => self.review_job(now, job),
            Timer::Pass => self.request_pass(),
        }
    }

    fn enforce_time_limits(&mut self, now: Timestamp) -> Checked<()> {
        while let Some(event) = enforce_time_limit(now, &self.state)? {
            self.commit(now, event);
        }
        Ok(())
    }

    /// Does all that has fallen due for one job.
    pub(super) fn review_job(&mut self, now: Timestamp, id: JobId) {
        // A finished job may be forgotten before its timer fires.
        if self.state.job(id).is_some() {
            let result = self.commit_due_events(now, id);
            self.or_report(result);
        }
        self.request_pass();
    }

    /// Each step looks the job up again, since the step before it may have changed the job.
    fn commit_due_events(&mut self, now: Timestamp, id: JobId) -> Checked<()> {
        let job = self.state.require_job(id)?;
        if let Some((at, booking)) = leaves_booking_at(&self.state, now, job)
            && at <= now
        {
            self.commit_all(now, end_job(now, job, Ending::BookingEnded { booking }));
        }
        self.commit_all(now, self.state.require_job(id)?.dependency_event(now));
        self.commit_all(now, end_job_backoff(now, self.state.require_job(id)?));
        self.commit_all(now, widen_if_due(now, &self.rules, self.state.require_job(id)?));
        loop {
            let job = self.state.require_job(id)?;
            let allowed_units = || self.scaler.allowance(now, self.cluster(), job).units;
            let Some(position) = needless_claim(now, job, allowed_units) else { break };
            self.commit(now, Event::ClaimDropped { job: id, position });
        }
        if let Some(ending) = end_of_array(self.state.require_job(id)?) {
            self.commit(now, Event::JobEnded { at: now, job: id, ending });
        }
        self.on_job_changed(now, id);
        Ok(())
    }
}
