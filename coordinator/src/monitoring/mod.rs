//! What the leader gives to other systems: the page for Prometheus, totals on NATS, and webhooks.

pub(crate) mod metrics;
pub(crate) mod publisher;
pub(crate) mod webhooks;
