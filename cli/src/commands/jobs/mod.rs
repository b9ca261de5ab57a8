//! Commands that submit, inspect, change and follow jobs.

pub mod fetch;
pub mod files;
pub mod follow;
pub(crate) mod log_copy;
pub mod predict;
pub mod secrets;
pub mod show;
pub mod submit;
pub mod update;
pub(crate) mod upload;
pub mod why;
