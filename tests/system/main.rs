//! Whole-system tests: the binary, against real nats-server and real Docker.

mod admin;
mod faults;
mod interfaces;
mod jobs;
mod nodes;

use remuda_common::job::bundle::Digest;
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

/// Shell that waits until the test has made this file in the working directory.
fn gate(name: &str) -> String {
    format!("until [ -e {name} ]; do sleep 0.05; done")
}

/// Flags for a task so small that many fit a small machine.
const SMALL: &str = "--cpus 0.1 --memory 128M";

/// Bytes that neither compress nor repeat.
fn noise(seed: u32, length: usize) -> Vec<u8> {
    let blocks = (0u32..)
        .flat_map(|block| Digest::of(&[seed.to_be_bytes(), block.to_be_bytes()].concat()).0);
    blocks.take(length).collect()
}
