//! The machine that the command runs on: its account, files, signals, terminal, log and nats-server.

pub mod account;
pub mod files;
pub mod logging;
pub mod loopback;
pub mod nats_server;
pub mod paths;
pub mod signals;
pub mod terminal;
