//! Running jobs: what they see, print, read and leave.

pub mod arrays;
pub mod bad_input;
pub mod basics;
pub mod checkpoints;
pub mod containers;
pub mod distributed;
pub mod examples;
pub mod files;
pub mod interactive;
pub mod logs;
pub mod odd_files;
mod pipelines;
pub mod results;
pub mod retry;
pub mod secrets;
pub mod shell;
pub mod slurm;
pub mod stdin;
pub mod store;
