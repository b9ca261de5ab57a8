//! Installing, operating and sharing a cluster.

pub mod access;
pub mod default_sizes;
pub mod dev;
pub mod history;
pub mod install;
pub mod leavers;
pub mod maintenance;
pub mod monitoring;
pub mod packages;
pub mod recovery_keys;
pub mod rotation;
pub mod scheduling;
pub mod sharing;
pub mod simulate;
pub mod uninstall;
