//! A fault-injection test in the manner of Jepsen, on three heads and three nodes.
//!
//! `load` submits jobs while `nemesis` injects faults. Afterwards `checker` compares what the
//! clients were told, what the containers recorded, and what the cluster reports.

mod checker;
mod load;
mod nemesis;

use std::sync::atomic::{AtomicBool, Ordering};

use rand::SeedableRng;
use rand_pcg::Pcg64;

use crate::{Sandbox, ThreeHeads};

const NODES: [&str; 3] = ["gpu1", "gpu2", "gpu3"];
const CLIENTS: u64 = 4;
/// The timeouts are short, so that the longer faults make nodes lost.
const LIMITS: &str = "suspect_after = '6s'\nlost_after = '10s'\nsnapshot_every = '64K'";

/// Sets the flag when dropped, so that the clients stop even if the nemesis panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Injects `count` faults. Panics if it finds a violation, and otherwise returns a summary.
pub fn run(sandbox: Sandbox, count: usize, seed: u64) -> String {
    println!("{count} faults, from seed {seed}");
    let mut cluster = ThreeHeads::start(sandbox, &NODES, LIMITS);
    // Otherwise, nodes that are lost again and again would spend most of the run in backoff.
    cluster.admin.call(&["policy", "set", "scores.longest_back_off", "2s"]).ok();
    let should_stop = &AtomicBool::new(false);
    let alice = &cluster.alice.clone();
    let flags = &cluster.flags("");

    let mut jobs = Vec::new();
    let faults = std::thread::scope(|scope| {
        let stop_clients = StopOnDrop(should_stop);
        let mut clients = Vec::new();
        for number in 1..=CLIENTS {
            let rng = Pcg64::seed_from_u64(seed + number);
            clients.push(scope.spawn(move || load::client(number, rng, alice, flags, should_stop)));
        }
        let faults =
            nemesis::inject(&mut cluster, &mut Pcg64::seed_from_u64(seed), count, &mut jobs);
        drop(stop_clients);
        for client in clients {
            jobs.extend(client.join().unwrap());
        }
        faults
    });
    cluster.until_standbys_are_ready();
    format!("{}\n{}", faults.summary(), checker::check(&cluster, &jobs, &faults))
}
