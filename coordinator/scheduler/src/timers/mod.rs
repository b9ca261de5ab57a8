//! Timers: the moments at which the scheduler must act although no input has arrived.
//!
//! A rule that acts on one job at a certain time needs no new timer, because every job has a
//! [`Timer::JobReview`]. Add the rule's time to `next_review` in `engine/reindex.rs`, and its action to
//! `commit_due_events` in `engine/timers.rs`.
//!
//! To add a timer for an attempt or a booking:
//!
//! 1. Add a variant to [`Timer`], and give it a phase in `Timer::phase`.
//! 2. Set the timer in `engine/reindex.rs`, where the job, attempt or booking changes. Timers are
//!    not stored, and the engine runs that code for every record after a restart.
//! 3. Handle the timer in `on_timer`, in `engine/timers.rs`.
//!
//! Three kinds of deadline are part of the stored state, and `state/index.rs` orders them: time
//! limits, drains and node backoffs. A new deadline for a node goes there too.
//! Heartbeat deadlines are in `nodes/liveness.rs`.

pub(crate) mod deadline_queue;

use std::collections::BTreeMap;

use remuda_common::base::{
    ids::{AttemptId, BookingId, JobId},
    time::Timestamp,
};

use crate::timers::deadline_queue::DeadlineQueue;

/// Something that falls due at a time. Setting a timer again replaces its time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// The attempt is to get a signal that its time limit is near.
    TimeLimitWarning(AttemptId),
    /// The attempt has waited long enough to take over another attempt's GPU.
    HandoverTimeout(AttemptId),
    /// The booking starts or ends.
    Booking(BookingId),
    /// The attempt must be stopped, so that it has left when a booking starts.
    Eviction(AttemptId),
    /// The job's backoff, priority, brakes, claims or dependencies need another look.
    JobReview(JobId),
    /// A waiting job may be able to do more than it could in the last pass.
    Pass,
}

/// A point in `Scheduler::advance` at which timers fire. Several kinds of timer may share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TimerPhase {
    /// Before attempts are stopped for their time limits.
    BeforeTimeLimits,
    /// After those stops, and before drains begin.
    AfterTimeLimits,
    /// After drains have begun, and the cluster's capacity is up to date.
    Bookings,
    /// After bookings have started and ended.
    Evictions,
    /// After evictions. This suits a rule that needs no particular order.
    Jobs,
    /// Last, just before the pass over the queue.
    BeforePass,
}

impl Timer {
    fn phase(self) -> TimerPhase {
        match self {
            Self::TimeLimitWarning(_) => TimerPhase::BeforeTimeLimits,
            Self::HandoverTimeout(_) => TimerPhase::AfterTimeLimits,
            Self::Booking(_) => TimerPhase::Bookings,
            Self::Eviction(_) => TimerPhase::Evictions,
            Self::JobReview(_) => TimerPhase::Jobs,
            Self::Pass => TimerPhase::BeforePass,
        }
    }
}

/// All the timers that are set.
#[derive(Default, Clone)]
pub(crate) struct Timers {
    phases: BTreeMap<TimerPhase, DeadlineQueue<Timer>>,
}

impl Timers {
    /// Sets the timer, or cancels it if `at` is `None`.
    pub fn set(&mut self, timer: Timer, at: Option<Timestamp>) {
        self.phases.entry(timer.phase()).or_default().set(timer, at);
    }

    /// Removes and returns the phase's earliest timer, if it is due.
    pub fn take_due(&mut self, phase: TimerPhase, now: Timestamp) -> Option<Timer> {
        self.phases.get_mut(&phase)?.take_due(now)
    }

    pub fn next_deadline(&self) -> Option<Timestamp> {
        self.phases.values().filter_map(DeadlineQueue::next).min()
    }
}

/// The earlier of two times, either of which may be absent.
pub(crate) fn earliest(first: Option<Timestamp>, second: Option<Timestamp>) -> Option<Timestamp> {
    first.into_iter().chain(second).min()
}
