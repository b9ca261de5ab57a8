//! Whole-system tests: the binary, against real nats-server and real Docker.
//!
//! A name that starts with a code such as `g3` or `d9` is a fault that another scheduler has met.

mod arrays;
mod bus;
mod containers;
mod crashes;
mod dev;
mod docker_faults;
mod gpus;
mod hardware;
mod input;
mod jobs;
mod logs;
mod rest;
mod scheduling;
mod sharing;
mod simulate;

use remuda_harness::{Cluster, Sandbox, Setup};

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_remuda"))
}

fn cluster_with(setup: Setup) -> Cluster {
    Cluster::start(sandbox(), setup)
}

/// One node for each count of GPUs.
fn cluster(gpus: &[u32]) -> Cluster {
    cluster_with(Setup::with_gpus(gpus))
}

/// Shell that waits until the test has made this file in the working folder.
fn gate(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.05; done")
}
