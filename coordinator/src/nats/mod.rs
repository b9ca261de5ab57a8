//! The coordinator's use of NATS.
//!
//! - `connection`: connecting, and publishing messages that may be lost.
//! - `stream`: a JetStream stream with a byte limit.
//! - `fair_stream`: a stream that, when full, drops the messages of whoever has the most.
//! - `system_account`: requests to nats-server itself.
//! - `server_config`: the configuration of a nats-server that remuda runs.

pub(crate) mod connection;
pub(crate) mod fair_stream;
pub mod server_config;
pub(crate) mod stream;
pub(crate) mod system_account;
