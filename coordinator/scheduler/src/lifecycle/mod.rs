//! What becomes of a job once it is placed: starts, exits, retries, time limits, holds and cancels.

pub(crate) mod after_restore;
pub(crate) mod attempt;
pub(crate) mod attempt_outcome;
pub(crate) mod checkpoints;
pub(crate) mod failed_starts;
pub(crate) mod job;
pub(crate) mod start_throttle;
pub(crate) mod tasks;
