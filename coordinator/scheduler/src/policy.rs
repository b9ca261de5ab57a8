//! The choices that shape scheduling.

use remuda_common::{limits, units::Span};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Queueing {
    /// Small and short jobs first, within a day. A blocked job earns a reservation by waiting.
    #[default]
    Default,
    /// In order of arrival. Nothing passes a blocked job.
    Fifo,
    /// By predicted run time. Nothing passes a blocked job.
    Sjf,
    /// In order of arrival, with backfill around the first blocked job.
    Easy,
}

impl Queueing {
    /// Each reservation idles GPUs while it waits, so only a few jobs have one.
    pub(crate) fn reservations(self) -> usize {
        match self {
            Self::Default => 3,
            Self::Easy => 1,
            Self::Fifo | Self::Sjf => 0,
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// Wastes the least GPU, judged by the mix of recent requests.
    #[default]
    LeastWaste,
    BestFit,
    Spread,
    /// Fragmentation gradient descent, of Weng et al., USENIX ATC 2023.
    Fgd,
}

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// After this much silence a node gets no new work.
    pub suspect_after: Span,
    /// After this much silence its jobs end.
    pub lost_after: Span,
    pub tasks_per_node: u32,
    pub queueing: Queueing,
    pub placement: Placement,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            suspect_after: Span(20),
            lost_after: Span::minutes(5),
            tasks_per_node: limits::ATTEMPTS_PER_NODE,
            queueing: Queueing::default(),
            placement: Placement::default(),
        }
    }
}
