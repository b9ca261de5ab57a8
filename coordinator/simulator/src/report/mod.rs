//! The figures and charts of a replay.

pub(crate) mod chart;
pub(crate) mod metrics;
