//! The leader's side of its conversation with agents over NATS.
//!
//! - `subscriber`: receives heartbeats, reports and requests to launch.
//! - `launch`: builds the answer to a request to launch.
//! - `fence`: the part of that answer that keeps attempts from overlapping.
//! - `log_shipping`: decides which logs are copied from the nodes to the store.
//! - `log_shipment`: copies one log.
//! - `usage_ingest`: receives usage samples.
//! - `revocations`: keeps NATS refusing the credentials of removed nodes and monitors.

pub(crate) mod fence;
pub(crate) mod launch;
mod log_shipment;
pub(crate) mod log_shipping;
pub(crate) mod revocations;
pub(crate) mod subscriber;
pub(crate) mod usage_ingest;
