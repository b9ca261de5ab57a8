//! The time that a leader decides by.

use std::time::{Duration, SystemTime};

use remuda_common::base::time::Timestamp;
use tokio::time::Instant;

const TRUSTED_WITHIN: Duration = Duration::from_secs(30);

/// A date, moved on by the monotonic clock, so that no jump of the date can lose a node or end a job.
#[derive(Clone, Copy)]
pub(crate) struct Clock(Timestamp, Instant);

impl Clock {
    pub fn start() -> Self {
        Self::at(SystemTime::now().into())
    }

    pub fn at(now: Timestamp) -> Self {
        Self(now, Instant::now())
    }

    /// Nor must a new leader whose own date is wrong.
    pub fn succeeding(last_leaders: Option<Self>, own_date: Timestamp) -> Self {
        let is_far = |other: &Self| {
            other.now().since(own_date).max(own_date.since(other.now())) > TRUSTED_WITHIN
        };
        last_leaders.filter(is_far).unwrap_or(Self::at(own_date))
    }

    pub fn now(self) -> Timestamp {
        self.0 + self.1.elapsed()
    }

    /// For what others check by their own clocks, which may have jumped with the head's or not.
    pub fn latest(self) -> Timestamp {
        self.now().max(SystemTime::now().into())
    }
}
