//! What the reconciler tells a supervisor to do.

use remuda_common::protocol::agent::StopOrder;

/// What a supervisor is to do. Orders never go back to an earlier stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Run,
    /// Warn the job that its time limit is near. An extension of the limit turns this back into `Run`.
    Warn,
    Stop(StopOrder),
    /// The coordinator has journalled the attempt's result, so its container and files can go.
    Remove,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Running,
    Stopping,
    Killing,
    Removing,
}

impl Order {
    /// Stop with no grace period, or no more of it.
    pub const KILL: Self = Self::Stop(StopOrder::KILL);

    fn stage(self) -> Stage {
        match self {
            Self::Run | Self::Warn => Stage::Running,
            Self::Stop(stop) if stop != StopOrder::KILL => Stage::Stopping,
            Self::Stop(_) => Stage::Killing,
            Self::Remove => Stage::Removing,
        }
    }

    /// Whether this order takes the place of the one that a supervisor has.
    pub(crate) fn supersedes(self, current: Self) -> bool {
        self.stage() > current.stage() || (current.stage() == Stage::Running && self != current)
    }

    /// How the attempt is to be stopped, unless it may run on.
    pub fn stop_order(self) -> Option<StopOrder> {
        match self {
            Self::Run | Self::Warn => None,
            Self::Stop(stop) => Some(stop),
            Self::Remove => Some(StopOrder::PLAIN),
        }
    }
}
