//! What the coordinator receives from agents, and how it answers them.

pub(crate) mod launch;
pub(crate) mod subscriber;
pub(crate) mod usage_ingest;
