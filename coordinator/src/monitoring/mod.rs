//! Metrics, events and webhooks.

pub(crate) mod metrics;
pub(crate) mod publisher;
pub(crate) mod webhooks;
