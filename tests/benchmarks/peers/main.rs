//! remuda compared with Slurm, Nomad, HyperQueue and plain Docker, and at 10,000 nodes.
//! The arguments name the parts to run. With none, all parts run.
//!
//! A figure stands beside a peer's only if both sides do the same work between the same two points.
//! `hyperqueue`, `nomad` and `slurm` run the peers, `load` runs remuda, and `table` prints.
//! Each other module is one part.

mod agent;
mod churn;
mod containers;
mod control_plane;
mod hyperqueue;
mod latency;
mod load;
mod nomad;
mod restart;
mod run_overhead;
mod scale;
mod slurm;
mod slurm_commands;
mod submissions;
mod table;
mod throughput;

use std::{env, process::Command};

use nix::{
    sched::{CloneFlags, unshare},
    sys::resource::{Resource, getrlimit, setrlimit},
};
use remuda_harness::Sandbox;

const PARTS: [(&str, fn()); 11] = [
    ("latency", latency::measure),
    ("run", run_overhead::measure),
    ("containers", containers::measure),
    ("submissions", submissions::measure),
    ("slurm-commands", slurm_commands::measure),
    ("throughput", throughput::measure),
    ("control-plane", control_plane::measure),
    ("scale", scale::measure),
    ("agent", agent::measure),
    ("restart", restart::measure),
    ("churn", churn::measure),
];

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_remuda"))
}

fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).exists())
}

/// Some peers listen on every interface, so everything runs in a network that has only loopback.
fn isolate() {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS).expect("this needs root");
    nix::unistd::sethostname("localhost").unwrap();
    // Slurm resolves no name on a machine whose only address is 127.0.0.1.
    for arguments in ["link set lo up", "addr add 127.0.0.2/8 dev lo"] {
        assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
    }
}

fn main() {
    let wanted: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "the parts are {names:?}");
    isolate();
    remuda_client::bus::provider().as_ref().clone().install_default().unwrap();
    // Each simulated agent has a connection of its own.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).unwrap();
    table::header();
    for (name, measure) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            measure();
        }
    }
}
