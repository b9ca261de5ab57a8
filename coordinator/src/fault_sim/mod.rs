//! The fault simulation. The leader, the standby, the journal, snapshots, the scheduler and the
//! agent's reconciler and supervisor are the real ones. Time, JetStream, the bus and Docker are
//! simulated, and a seed decides everything that they do.
//!
//! - `world`: virtual time, the queue of events, and the random number generator.
//! - `head`, `node`, `store`, `clients`: the simulated coordinators, nodes, JetStream and users.
//! - `faults`: what goes wrong, and when that stops.
//! - `oracle`: the checks of safety and progress.
//!
//! The order of random draws is part of each seed's story. A change to it changes every digest.

mod clients;
mod faults;
mod head;
mod node;
mod oracle;
mod store;
mod world;

use std::{
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use self::world::Statistics;

const QUICK_SEEDS: u64 = 150;
const MAX_FAILURES_SHOWN: usize = 5;

fn run(seed: u64, is_verbose: bool) -> Result<Statistics, String> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(world::run(seed, is_verbose))
}

/// Runs the seeds on several threads, and fails if any seed violates a check.
fn run_all(seeds: Range<u64>, threads: usize) -> Statistics {
    let is_verbose = seeds.end - seeds.start == 1;
    let next_seed = AtomicU64::new(seeds.start);
    let sum = Mutex::new(Statistics::default());
    let failures = Mutex::new(Vec::new());
    let work = || {
        while let seed = next_seed.fetch_add(1, Ordering::Relaxed)
            && seed < seeds.end
            && failures.lock().unwrap().len() < MAX_FAILURES_SHOWN
        {
            match run(seed, is_verbose) {
                Ok(statistics) => sum.lock().unwrap().add(&statistics),
                Err(violation) => {
                    failures.lock().unwrap().push(format!("seed {seed}: {violation}"))
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(work);
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(
        failures.is_empty(),
        "{}\n`tests/run --simulate SEED` tells what led to one",
        failures.join("\n")
    );
    sum.into_inner().unwrap()
}

#[test]
fn a_quick_set_of_seeds_is_safe_and_meets_every_fault() {
    let statistics = run_all(0..QUICK_SEEDS, 1);
    for kind in world::ALL_KINDS {
        assert!(
            statistics.counts.contains_key(kind),
            "no seed has had `{kind}`: {:#?}",
            statistics.counts
        );
    }
}

#[test]
fn a_seed_always_runs_the_same_way() {
    let digests = || (0..12).map(|seed| run(seed, false).unwrap().digest).collect::<Vec<_>>();
    let first = digests();
    let second = digests();
    assert_eq!(first, second);
    assert_ne!(first[0], first[1]);
}

#[test]
#[ignore = "it prints a digest to compare between commits; tests/run --digests"]
fn print_digests_of_the_fault_seeds() {
    let mut journals = crc32fast::Hasher::new();
    for seed in 0..QUICK_SEEDS {
        journals.update(&run(seed, false).unwrap().digest.to_be_bytes());
    }
    println!("digest {:016x} {QUICK_SEEDS} fault seeds", journals.finalize());
}

#[test]
#[ignore = "it takes as long as it is told to; tests/run --simulate"]
fn many_seeds() {
    let stated = std::env::var("REMUDA_SEEDS").unwrap();
    let seeds = match stated.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => {
            let seed: u64 = stated.parse().unwrap();
            seed..seed + 1
        }
    };
    let statistics = run_all(seeds.clone(), std::thread::available_parallelism().unwrap().get());
    println!("seeds {seeds:?} are safe, and each has made progress once its faults stopped");
    for (kind, count) in &statistics.counts {
        println!("{count:>12} {kind}");
    }
}
