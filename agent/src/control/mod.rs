//! The agent's side of its conversation with the coordinator.

pub(crate) mod commands;
pub(crate) mod main_loop;
pub mod reconciler;
pub(crate) mod renewal;
