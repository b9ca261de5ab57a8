//! The agent's side of its conversation with the coordinator: the main loop and its reconciler, the
//! coordinator's commands, and the renewal of the node's credential.

pub(crate) mod commands;
pub mod contact;
pub(crate) mod main_loop;
pub mod reconciler;
pub(crate) mod renewal;
pub(crate) mod survey;
