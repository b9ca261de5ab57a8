//! The fault simulation. The leader, the standby, the journal, snapshots, the scheduler and the agent's
//! reconciler are the real ones. Time, JetStream, the bus and Docker are not, and a seed decides all that
//! they do.

mod clients;
mod faults;
mod head;
mod node;
mod oracle;
mod store;
mod world;

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use self::world::Tally;

const QUICK_SEEDS: u64 = 150;

fn run(seed: u64, is_told: bool) -> Result<Tally, String> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(world::run(seed, is_told))
}

fn run_all(seeds: Range<u64>, threads: usize) -> Tally {
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let mut sum = Tally::default();
        let mut failures = Vec::new();
        while let seed = next.fetch_add(1, Ordering::Relaxed)
            && seed < seeds.end
            && failures.len() < 5
        {
            match run(seed, seeds.end - seeds.start == 1) {
                Ok(tally) => sum.add(&tally),
                Err(violation) => failures.push(format!("seed {seed}: {violation}")),
            }
        }
        (sum, failures)
    };
    let mut sum = Tally::default();
    let mut failures = Vec::new();
    std::thread::scope(|scope| {
        for thread in (0..threads).map(|_| scope.spawn(work)).collect::<Vec<_>>() {
            let (own, failed) = thread.join().unwrap();
            sum.add(&own);
            failures.extend(failed);
        }
    });
    assert!(
        failures.is_empty(),
        "{}\n`tests/run --simulate SEED` tells what led to one",
        failures.join("\n")
    );
    sum
}

#[test]
fn a_quick_set_of_seeds_is_safe_and_meets_every_fault() {
    let tally = run_all(0..QUICK_SEEDS, 1);
    for kind in world::ALL_KINDS {
        assert!(tally.counts.contains_key(kind), "no seed has had `{kind}`: {:#?}", tally.counts);
    }
}

#[test]
fn a_seed_always_runs_the_same_way() {
    let digests = |_| (0..12).map(|seed| run(seed, false).unwrap().digest).collect::<Vec<_>>();
    let [first, second] = [(); 2].map(digests);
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
    let (first, end) =
        stated.split_once("..").map_or((&stated[..], None), |(first, end)| (first, Some(end)));
    let first = first.parse().unwrap();
    let seeds = first..end.map_or(first + 1, |end| end.parse().unwrap());
    let tally = run_all(seeds.clone(), std::thread::available_parallelism().unwrap().get());
    println!("seeds {seeds:?} are safe, and each has made progress once its faults stopped");
    for (kind, count) in &tally.counts {
        println!("{count:>12} {kind}");
    }
}
