//! The machine that the command runs on: its files, signals, terminal and logging.

pub(crate) mod files;
pub mod logging;
pub mod loopback;
pub(crate) mod nats_server;
pub mod paths;
pub(crate) mod signals;
pub(crate) mod terminal;
