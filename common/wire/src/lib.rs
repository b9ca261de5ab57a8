//! The formats that the init inside a container shares with the programs outside it.
//!
//! Internal to remuda. This crate has no dependencies, because the init is built without Cargo.
//!
//! - `setup`: the init's arguments, and the files that the agent prepares for it.
//! - `exit_marker`: how the init records whether the command ran, and how it ended.
//! - `uptime`, `fence`: the clock of leases, and when an attempt may write to shared directories.
//! - `frame`, `writer`, `reader`: a task's log.
//! - `session`: the protocol of `exec`, shells, forwarded ports and `srun`.
//! - `hostlist`, `slurm`: Slurm's syntax for lists of nodes, options, file names and counts.

pub mod exit_marker;
pub mod fence;
pub mod frame;
pub mod hostlist;
pub mod reader;
pub mod session;
pub mod setup;
pub mod slurm;
#[cfg(test)]
mod tests;
pub mod uptime;
pub mod writer;
