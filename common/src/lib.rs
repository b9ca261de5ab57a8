//! The types that remuda's programs share. This crate does no I/O.
//!
//! Internal to remuda. Other programs rely on the CLI, REST and the NATS subjects instead.
//!
//! # Layers
//!
//! Each module uses only those listed before it.
//!
//! - `base`: ids, units, time, limits and errors.
//! - `node`: what a node has to offer, and what can go wrong with it.
//! - `job`: what a job asks for, and how it runs and ends.
//! - `auth`: users, roles and tokens.
//! - `policy`: pools, classes and the other scheduling rules that admins set.
//! - `protocol`: the messages between agents, coordinators and monitoring tools.
//! - `api`: what REST takes and gives.

#[macro_use]
pub mod base;

pub mod api;
pub mod auth;
pub mod job;
pub mod node;
pub mod policy;
pub mod protocol;

pub use crate::base::VERSION;
