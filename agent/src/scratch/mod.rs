//! Keeps tasks from filling the node's disks. It needs no quotas, so it works on any file system.
//!
//! A task that states `scratch` is stopped when it passes that size. Any other task may use what is free.
//! When a disk reaches its reserve, all tasks are frozen and measured. If the tasks have caused the
//! shortage, the one that is furthest over its share is stopped.
//!
//! - `shares`: who is over their share. No I/O.
//! - `processes`, `freezer`, `task`: freezing, measuring and stopping one task.
//! - `walks`: measures tasks in the background.
//! - `guard`: watches the disks and the tasks.
//! - `offer`: how much space the node offers to the scheduler.

mod freezer;
mod guard;
mod offer;
mod processes;
mod shares;
mod task;
mod walks;

pub use self::{guard::DiskGuard, offer::ScratchOffer, task::ShareTerms};
