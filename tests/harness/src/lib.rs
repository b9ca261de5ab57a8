//! Real clusters for tests and benchmarks: the binary, nats-server and Docker.
//!
//! Internal to remuda.
//!
//! A test makes a [`Sandbox`], and starts one of these in it:
//!
//! - [`Dev`]: `remuda dev`, the quickest.
//! - [`Cluster`]: separate processes, with a [`proxy`] that injects faults into Docker's API.
//!   A [`Fleet`] adds simulated agents to it.
//! - [`Site`]: empty machines with networks of their own, for `remuda init` and `remuda join`.
//! - [`ThreeHeads`]: a site with high availability already set up.
//!
//! It then acts as a user through a [`Cli`], a [`Terminal`] or a [`Browser`].

mod browser;
mod cli;
mod cluster;
mod dev;
mod docker;
pub mod faults;
pub mod figures;
mod fleet;
mod heads;
mod process;
pub mod proxy;
mod sandbox;
mod site;
mod terminal;
pub mod web;

use std::time::{Duration, Instant};

pub use crate::{
    browser::Browser,
    cli::{Cli, Outcome, RECOVERY_KEY},
    cluster::{AgentSetup, Cluster, Setup, USER_ID},
    dev::Dev,
    docker::{Image, docker},
    fleet::Fleet,
    heads::{HEADS, ThreeHeads},
    process::Process,
    sandbox::{Sandbox, stand_in_nvml},
    site::{BOB_ID, Host, Site},
    terminal::Terminal,
};

const TIMEOUT: Duration = Duration::from_secs(90);

/// Polls until `attempt` gives a value. The timeout only keeps a broken test from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(40));
    }
}

/// Polls until the condition holds.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}

/// Asserts that a text or a JSON value contains another text, and prints both if not.
#[macro_export]
macro_rules! assert_has {
    ($whole:expr, $part:expr) => {{
        let (whole, part) = ($whole.to_string(), $part.to_string());
        assert!(whole.contains(&part), "expected {part:?} in:\n{whole}");
    }};
}
