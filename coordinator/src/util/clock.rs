//! The cluster's time, which is the only time that a coordinator may act on.
//!
//! It is advanced by the monotonic clock, so no jump of the system's date can lose a node or end a
//! job. Only the leader steps it, on the evidence that `leader/date_witnesses.rs` weighs.
//!
//! Whatever deletes by age must use [`Clock::cutoff`] or [`Clock::ages_from`]. It must not use
//! nats-server's `max_age`, which goes by that server's date.

use std::{
    sync::Mutex,
    time::{Duration, SystemTime},
};

use remuda_client::lock;
use remuda_common::base::{time::Timestamp, units::Seconds};
use remuda_scheduler::ClockStep;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// A head's date that is within this much of the cluster's time agrees with it.
pub(crate) const MAX_DRIFT: Duration = Duration::from_secs(30);
/// A gap is added to the one before it if that one is more recent than this.
const GAPS_MERGE_WITHIN: Seconds = Seconds::days(30);

/// The date by this machine's clock, which may be wrong.
pub(crate) fn system_date() -> Timestamp {
    SystemTime::now().into()
}

/// How far apart two times are.
pub(crate) fn distance(first: Timestamp, second: Timestamp) -> Duration {
    first.since(second).max(second.since(first))
}

/// A time that the monotonic clock advances.
#[derive(Clone, Copy)]
pub(crate) struct Reading {
    time: Timestamp,
    taken: Instant,
}

impl Reading {
    pub fn of(time: Timestamp) -> Self {
        Self { time, taken: Instant::now() }
    }

    pub fn now(self) -> Timestamp {
        self.time + self.taken.elapsed()
    }
}

/// Time that the clock has stepped over. Nothing ages in it: either it has not really passed, or
/// the cluster was down and nobody could fetch anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Gap {
    end: Timestamp,
    length: Seconds,
}

/// What the journal says of the clock.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ClockHistory {
    /// The number of steps. A reading from before a step says nothing of the time after it.
    pub steps: u32,
    pub last_step: Option<ClockStep>,
    /// Set while the clock is held back: it goes on from this time, at which the cluster stopped,
    /// because nothing has shown yet how long the cluster was down.
    pub held_since: Option<Timestamp>,
    gap: Option<Gap>,
}

impl ClockHistory {
    pub fn on_step(&mut self, step: ClockStep) {
        self.steps += 1;
        self.last_step = Some(step);
        self.held_since = None;
        let earlier = self.gap.filter(|gap| step.from < gap.end + GAPS_MERGE_WITHIN);
        let earlier_length = earlier.map_or(Seconds(0), |gap| gap.length);
        let forward = Seconds(step.to.since(step.from).as_secs());
        let back = Seconds(step.from.since(step.to).as_secs());
        self.gap = Some(Gap { end: step.to, length: earlier_length + forward - back });
    }

    fn ages_from(&self, made_at: Timestamp) -> Timestamp {
        match self.gap {
            Some(gap) if made_at < gap.end => gap.end.min(made_at + gap.length),
            _ => made_at,
        }
    }

    fn cutoff(&self, now: Timestamp, age: Seconds) -> Timestamp {
        let by_date = now - age;
        match self.gap {
            Some(gap) if by_date < gap.end => by_date - gap.length,
            _ => by_date,
        }
    }
}

struct Setting {
    reading: Reading,
    history: ClockHistory,
}

/// A handle on the clock. Every copy sees the leader's steps.
#[derive(Clone, Copy)]
pub(crate) struct Clock(&'static Mutex<Setting>);

impl Clock {
    /// Starts at the system's date. This is for work that comes before there is a leader.
    pub fn start() -> Self {
        Self::new(Reading::of(system_date()), ClockHistory::default())
    }

    /// The setting is never freed, which lets a handle be `Copy`. A process makes about one for
    /// each term that it leads.
    pub fn new(reading: Reading, history: ClockHistory) -> Self {
        Self(Box::leak(Box::new(Mutex::new(Setting { reading, history }))))
    }

    pub fn now(self) -> Timestamp {
        lock(self.0).reading.now()
    }

    /// The later of this clock and the system's date. It is for times that other machines check by
    /// their own clocks, which may or may not have jumped with the head's.
    pub fn latest(self) -> Timestamp {
        self.now().max(system_date())
    }

    /// What was made at or before the returned time has reached this age, and may be deleted.
    pub fn cutoff(self, age: Seconds) -> Timestamp {
        let setting = lock(self.0);
        setting.history.cutoff(setting.reading.now(), age)
    }

    /// The time from which the age of something that was made at this time counts.
    pub fn ages_from(self, made_at: Timestamp) -> Timestamp {
        lock(self.0).history.ages_from(made_at)
    }

    pub fn is_held_back(self) -> bool {
        lock(self.0).history.held_since.is_some()
    }

    /// The time, and the number of steps that have led to it.
    pub fn now_and_steps(self) -> (Timestamp, u32) {
        let setting = lock(self.0);
        (setting.reading.now(), setting.history.steps)
    }

    /// Only the leader may call this, with a step that it journals.
    pub fn step(self, step: ClockStep) {
        let mut setting = lock(self.0);
        step.shift(&mut setting.reading.time);
        setting.history.on_step(step);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn day(number: u64) -> Timestamp {
        Timestamp::from_millis(0) + Seconds::days(number)
    }

    fn step(from: u64, to: u64) -> ClockStep {
        ClockStep { from: day(from), to: day(to), moves_after: day(0), moves_plans: false }
    }

    #[test]
    fn nothing_ages_in_time_that_the_clock_has_stepped_over() {
        let month = Seconds::days(30);
        let mut history = ClockHistory::default();
        history.on_step(step(100, 140));
        assert_eq!(history.cutoff(day(140), month), day(70));
        assert_eq!(history.ages_from(day(90)), day(130));
        assert_eq!(history.cutoff(day(160), month), day(90));
        assert_eq!(history.ages_from(day(150)), day(150));
        assert_eq!(history.cutoff(day(180), month), day(150));

        history.on_step(step(141, 101));
        assert_eq!(history.cutoff(day(101), month), day(71), "the step has been undone");
    }
}
