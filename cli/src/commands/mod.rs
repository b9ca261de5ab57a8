//! The commands that use a running cluster, or need none. Each file has the flags of its commands, calls
//! the cluster, and prints the result. The list of commands is in `command_line.rs`.

pub mod admin;
pub mod cluster;
pub mod completions;
pub mod interactive;
pub mod jobs;
pub mod login;
pub mod simulate;
pub mod slurm;
