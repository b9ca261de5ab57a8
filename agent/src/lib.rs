//! The agent: probes a node, runs its share of the cluster's work in containers, and reports.
//!
//! Internal to remuda.
//!
//! The agent is a set of concurrent tasks. Each piece of state that they share belongs to one type
//! or task, and the others read it through a `watch::Receiver` or change it through that type's
//! methods. `run` connects them all.
//!
//! # Layers
//!
//! - `base`: the clock, backoff, blocking work and shell commands.
//! - `disk`: a disk's free space, its reserve, and the ballast.
//! - `failure`, `user`, `state_dir`, `bus`: failed starts, file access as a job's user, the state
//!   directory, and the connection to NATS.
//! - `runtime`: the `ContainerRuntime` trait, Docker, and the pins and firewalls around a container.
//! - `gpu`: the `GpuBackend` trait, NVIDIA's GPUs and the fake ones, and their monitoring.
//! - `config`: `agent.toml`.
//! - `files`, `logs`, `sessions`: an attempt's workspace, its log, and connections to its init.
//! - `scratch`: each task's share of the node's disks, and the reserve for remuda.
//! - `node`: the node's inventory and health.
//! - `telemetry`: usage samples, and the page for Prometheus.
//! - `attempt`: the supervisor, and everything that it takes to start a container.
//! - `control`: the reconciler, and the loop that talks to the coordinator.
//! - `run`: starts and connects all of the above.

pub mod attempt;
mod base;
mod bus;
mod config;
pub mod control;
mod disk;
pub mod failure;
mod files;
pub mod gpu;
mod logs;
pub mod node;
mod run;
pub mod runtime;
mod scratch;
mod sessions;
mod state_dir;
mod telemetry;
mod user;

pub use crate::{
    attempt::container_spec::resource,
    config::{Config, Limits},
    node::{
        address::{default_node_name, likely_address},
        status::STILL_PROBING,
    },
    run::run,
    state_dir::is_running,
};
