//! Faults on three heads and three nodes under a steady load, and a check of what clients were told
//! against what the containers themselves recorded.

mod checker;
mod load;
mod nemesis;

use std::sync::atomic::{AtomicBool, Ordering};

use rand::SeedableRng;
use rand_pcg::Pcg64;

use crate::{Sandbox, ThreeHeads};

const NODES: [&str; 3] = ["gpu1", "gpu2", "gpu3"];
/// Short, so that the longer faults lose nodes.
const LIMITS: &str = "suspect_after = '6s'\nlost_after = '10s'\nsnapshot_every = '64K'";

/// Stops the clients even if a fault fails the run.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Panics at what it finds wrong, and else sums the run up.
pub fn run(sandbox: Sandbox, count: usize, seed: u64) -> String {
    println!("{count} faults, from seed {seed}");
    let mut cluster = ThreeHeads::start(sandbox, &NODES, LIMITS);
    // Or nodes that are lost again and again would mostly rest.
    cluster.admin.call(&["policy", "set", "scores.longest_back_off", "2s"]).ok();
    let is_done = AtomicBool::new(false);
    let alice = cluster.alice.clone();
    let flags = cluster.flags("");
    let (told, struck) = std::thread::scope(|scope| {
        let done = Done(&is_done);
        let clients: Vec<_> = (1..=4)
            .map(|number| {
                let rng = Pcg64::seed_from_u64(seed + number);
                let alice = &alice;
                let flags = &flags;
                let is_done = &is_done;
                scope.spawn(move || load::client(number, rng, alice, flags, is_done))
            })
            .collect();
        let struck = nemesis::strike(&mut cluster, &mut Pcg64::seed_from_u64(seed), count);
        drop(done);
        (clients.into_iter().flat_map(|client| client.join().unwrap()).collect::<Vec<_>>(), struck)
    });
    cluster.until_whole();
    format!("{}\n{}", struck.summary(), checker::check(&cluster, &told, &struck))
}
