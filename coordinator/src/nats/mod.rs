//! The coordinator's connection to NATS, its streams, and the configuration of nats-server.

pub(crate) mod connection;
pub mod server_config;
pub(crate) mod stream;
pub(crate) mod system_account;
