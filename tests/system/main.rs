//! Whole-system tests: the binary, against real nats-server and real Docker.
//!
//! A name that starts with a code such as `g3` or `d9` is a fault that another scheduler has met.

mod access;
mod arrays;
mod backup;
mod blame;
mod bus;
mod confinement;
mod containers;
mod crashes;
mod damage;
mod dev;
mod disks;
mod distributed;
mod docker_faults;
mod examples;
mod files;
mod formats;
mod gpus;
mod hard_limits;
mod heads;
mod health;
mod input;
mod install;
mod interactive;
mod jobs;
mod logs;
mod lost_nodes;
mod maintenance;
mod measuring;
mod monitoring;
mod neighbours;
mod node_test;
mod outsiders;
mod packages;
mod pipelines;
mod portal;
mod portal_guards;
mod promises;
mod rest;
mod scheduling;
mod secrets;
mod sharing;
mod shell;
mod simulate;
mod slurm;
mod stdin;
mod store;

use remuda_common::bundle::Digest;
use remuda_harness::{AgentSetup, Cluster, Sandbox, Setup};
use stand_in_nvml::Script;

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

fn node_with(gpus: Script, agent_limits: &'static str) -> Cluster {
    cluster_with(Setup {
        agents: vec![AgentSetup { name: "a", gpus }],
        agent_limits,
        ..Setup::default()
    })
}

/// Above the highest that Linux gives.
const NO_SUCH_PID: u32 = 5_000_000;

/// Shell that waits until the test has made this file in the working folder.
fn gate(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.05; done")
}

/// So that many tasks fit a small machine.
const SMALL: &str = "--cpus 0.1 --memory 128M";

/// Bytes that neither compress nor repeat.
fn noise(seed: u32, length: usize) -> Vec<u8> {
    let blocks = (0u32..)
        .flat_map(|block| Digest::of(&[seed.to_be_bytes(), block.to_be_bytes()].concat()).0);
    blocks.take(length).collect()
}
