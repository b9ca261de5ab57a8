//! What the init inside a container shares with the programs outside it: its arguments, its log,
//! its verdict, the sessions that it serves, and lists of hosts.
//!
//! Internal to remuda.

pub mod frame;
pub mod hostlist;
pub mod reader;
pub mod session;
pub mod setup;
pub mod writer;

pub mod exit_marker;
#[cfg(test)]
mod tests;
