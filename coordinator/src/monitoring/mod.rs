//! What the leader gives to other systems: the page for Prometheus, totals on NATS, and webhooks.
//! `charts` stores the history of usage that the portal draws.

pub(crate) mod charts;
pub(crate) mod metrics;
pub(crate) mod publisher;
pub(crate) mod webhooks;
