//! What the reconciler tells a supervisor to do.

use remuda_common::protocol::agent::StopOrder;

/// What a supervisor is to do. Orders never go back to an earlier stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Run,
    /// Its time limit is near. An extension takes that back.
    Warn,
    Stop(StopOrder),
    Remove,
}

impl Order {
    pub(crate) fn stage(self) -> u8 {
        match self {
            Self::Run | Self::Warn => 0,
            Self::Stop(halt) if halt != StopOrder::KILL => 1,
            Self::Stop(_) => 2,
            Self::Remove => 3,
        }
    }

    pub fn halt(self) -> Option<StopOrder> {
        match self {
            Self::Run | Self::Warn => None,
            Self::Stop(halt) => Some(halt),
            Self::Remove => Some(StopOrder::PLAIN),
        }
    }
}
