//! Commands that submit, inspect, change and follow jobs, and manage the files and secrets of jobs.

pub mod fetch;
pub mod files;
pub mod follow;
pub mod log_copy;
pub mod predict;
pub mod secrets;
pub mod show;
pub mod submit;
pub mod update;
pub mod upload;
pub mod watch;
pub mod why;
