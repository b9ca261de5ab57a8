//! The policy that a replay runs under, and the presets that serve as baselines.

use remuda_common::{
    base::units::Seconds,
    policy::{Order, Placement, Policy},
};

/// A policy, and what the replay assumes about the jobs.
#[derive(Debug, Default, Clone)]
pub struct ReplayOptions {
    pub policy: Policy,
    /// Tells the scheduler each job's true run time, which no real scheduler knows.
    pub knows_run_times: bool,
    /// How often jobs save a checkpoint. With `None`, a preempted job starts over.
    pub checkpoint_every: Option<Seconds>,
}

impl From<Policy> for ReplayOptions {
    fn from(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }
}

impl ReplayOptions {
    /// First come, first served, with no backfill.
    pub fn fifo() -> Self {
        Self::from(Policy { backfill: false, ..Self::easy().policy })
    }

    /// Shortest job first, by true run times, with no backfill.
    pub fn sjf() -> Self {
        let policy = Policy { order: Order::Shortest, ..Self::fifo().policy };
        Self { policy, knows_run_times: true, checkpoint_every: None }
    }

    /// EASY backfill: first come, first served, with backfill around the first blocked job.
    pub fn easy() -> Self {
        Self::from(Policy {
            order: Order::FirstCome,
            placement: Placement::BestFit,
            reservations: 1,
            patience: 0,
            ..Policy::default()
        })
    }
}
