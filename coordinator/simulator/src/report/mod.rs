//! The figures and charts that are computed from the record of a replay.
//!
//! `metrics` has the figures. `series` works out what the charts show, and `chart` draws them.

pub(crate) mod chart;
pub(crate) mod metrics;
mod series;
