//! Small helpers that know nothing of the cluster.

pub(crate) mod cache;
pub(crate) mod clock;
pub(crate) mod low_priority;
pub mod unavailable;
