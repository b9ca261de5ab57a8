//! The durable record of every decision, and its snapshots.

pub(crate) mod append_log;
pub(crate) mod envelope;
pub(crate) mod high_water_mark;
pub(crate) mod record;
pub(crate) mod snapshots;
pub(crate) mod writer;
