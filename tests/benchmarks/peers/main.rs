//! remuda beside Slurm, Nomad and HyperQueue, and at 10,000 nodes. Arguments pick parts by name.

mod agent;
mod churn;
mod containers;
mod hyperqueue;
mod latency;
mod load;
mod nomad;
mod restart;
mod run_overhead;
mod scale;
mod slurm;
mod submissions;
mod table;
mod throughput;

use std::{env, process::Command};

use nix::{
    sched::{CloneFlags, unshare},
    sys::resource::{Resource, getrlimit, setrlimit},
};
use remuda_harness::Sandbox;

const PARTS: [(&str, fn()); 9] = [
    ("latency", latency::measure),
    ("run", run_overhead::measure),
    ("containers", containers::measure),
    ("submissions", submissions::measure),
    ("throughput", throughput::measure),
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

/// Some peers listen on every interface, so all runs in a network that has only loopback.
fn isolate() {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS).expect("this needs root");
    nix::unistd::sethostname("localhost").unwrap();
    // With 127.0.0.1 alone, Slurm resolves no name.
    for arguments in ["link set lo up", "addr add 127.0.0.2/8 dev lo"] {
        assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
    }
}

fn main() {
    let wanted: Vec<_> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|it| names.contains(&it.as_str())), "the parts are {names:?}");
    isolate();
    remuda_client::bus::provider().as_ref().clone().install_default().unwrap();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    table::header();
    for (name, measure) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|it| it == name) {
            measure();
        }
    }
}
