//! The policy that a replay tries, and what it assumes.

use remuda_common::{
    base::units::Seconds,
    policy::{Order, Placement, Policy},
};

#[derive(Debug, Default, Clone)]
pub struct ReplayOptions {
    pub policy: Policy,
    /// No real scheduler does.
    pub knows_run_times: bool,
    /// How often jobs save their work. Without it, one that is preempted starts over.
    pub checkpoint_every: Option<Seconds>,
}

impl From<Policy> for ReplayOptions {
    fn from(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }
}

impl ReplayOptions {
    /// In order of arrival. Nothing passes a blocked job.
    pub fn fifo() -> Self {
        Policy { backfill: false, ..Self::easy().policy }.into()
    }

    /// Shortest first. Nothing passes a blocked job.
    pub fn sjf() -> Self {
        Self {
            knows_run_times: true,
            ..Policy { order: Order::Shortest, ..Self::fifo().policy }.into()
        }
    }

    /// In order of arrival, with backfill around the first blocked job.
    pub fn easy() -> Self {
        Policy {
            order: Order::FirstCome,
            placement: Placement::BestFit,
            reservations: 1,
            patience: 0,
            ..Policy::default()
        }
        .into()
    }
}
