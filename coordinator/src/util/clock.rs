//! The time that a leader decides by.

use std::time::{Duration, SystemTime};

use remuda_common::base::time::Timestamp;
use tokio::time::Instant;

/// A new leader whose date is further than this from the last leader's clock ignores its own date.
const MAX_SKEW: Duration = Duration::from_secs(30);

/// A date that the monotonic clock advances, so that no jump of the system's date can lose a node
/// or end a job.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    start_date: Timestamp,
    started: Instant,
}

impl Clock {
    /// Starts at the system's date.
    pub fn start() -> Self {
        Self::at(SystemTime::now().into())
    }

    pub fn at(now: Timestamp) -> Self {
        Self { start_date: now, started: Instant::now() }
    }

    /// The clock of a new leader. It continues the last leader's clock if the new leader's own date
    /// is far from that, since a wrong date would act like a jump.
    pub fn for_new_leader(last_leader: Option<Self>, own_date: Timestamp) -> Self {
        if let Some(clock) = last_leader {
            let skew = clock.now().since(own_date).max(own_date.since(clock.now()));
            if skew > MAX_SKEW {
                return clock;
            }
        }
        Self::at(own_date)
    }

    pub fn now(self) -> Timestamp {
        self.start_date + self.started.elapsed()
    }

    /// The later of this clock and the system's date. It is for times that other machines check by
    /// their own clocks, which may or may not have jumped with the head's.
    pub fn latest(self) -> Timestamp {
        self.now().max(SystemTime::now().into())
    }
}
