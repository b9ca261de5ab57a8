//! The coordinator: keeps the journal, runs the scheduler, directs the agents, and serves REST.
//!
//! Internal to remuda. To follow a coordinator from its start, read `run`. To follow a change from
//! a request to the journal, read `leader`.
//!
//! # Layers
//!
//! Each module uses only those on earlier lines.
//!
//! - `util`, `config`: small helpers, and the configuration file.
//! - `auth`: accounts, tokens, keys, certificates and secrets.
//! - `nats`: the connection to NATS, its streams, and the configuration of its server.
//! - `journal`: the durable record of every decision, and its snapshots.
//! - `error`, `logs`: the error that decides whether a coordinator restarts; job logs, traces and events.
//! - `leader`: the one task that owns the cluster's state, with its commands and queries.
//! - `history`: finished jobs, usage and the audit log.
//! - `artifacts`, `bootstrap`, `monitoring`: users' files; what `remuda init` leaves; metrics and webhooks.
//! - `recovery`: backup, restore and repair.
//! - `ha`: standing by, taking over, and growing from one head to three.
//! - `agents`: the messages from agents, and the answers to them.
//! - `api`: REST.
//! - `portal_backend`: what the portal's crate may use.
//! - `run`, `fault_sim`: wires everything together; tests the leader and the journal under faults.

mod agents;
mod api;
mod artifacts;
pub mod auth;
pub mod bootstrap;
mod config;
mod error;
#[cfg(test)]
mod fault_sim;
pub mod ha;
mod history;
mod journal;
mod leader;
mod logs;
mod monitoring;
pub mod nats;
pub mod portal_backend;
pub mod recovery;
mod run;
mod util;

pub use crate::{
    auth::keys::Keys,
    config::{Config, DEFAULT_PORT, Limits, SiteCertificate, StoreConfig},
    run::{
        Coordinator, End,
        listen::{listen, listen_locally},
    },
};
