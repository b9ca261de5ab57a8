//! Measurements of the node and its tasks.

pub(crate) mod meter;
pub(crate) mod metrics;
pub(crate) mod usage;
