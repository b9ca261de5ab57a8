//! Backup, restore and repair.

pub mod backup;
pub mod repair;
