//! An hour of steady work, to find leaks: 50 jobs a second on simulated agents, and a real
//! container every five seconds.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use remuda_harness::{
    Cluster, Fleet,
    figures::{open_files, resident_mib},
};
use serde_json::{Value, json};

use crate::load;

const PERIODS: usize = 6;
const PERIOD_SECONDS: u64 = 600;
const JOBS_PER_SECOND: u64 = 50;
const SECONDS_PER_CONTAINER: u64 = 5;
/// JetStream keeps the journal in a directory that is named after its stream.
const JOURNAL_STREAM: &str = "REMUDA_JOURNAL";

/// The size of the journal's files, wherever they are below `directory`.
fn journal_mib(directory: &Path) -> f64 {
    let is_in_journal = directory.iter().any(|part| part == JOURNAL_STREAM);
    // Files come and go while they are listed, so errors are ignored.
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => journal_mib(&entry.path()),
        Ok(metadata) if is_in_journal => metadata.len() as f64 / f64::from(1 << 20),
        _ => 0.0,
    };
    fs::read_dir(directory).into_iter().flatten().flatten().map(size).sum()
}

/// The current value of each measure, by its name.
fn sample(cluster: &Cluster) -> BTreeMap<String, f64> {
    let mut values = BTreeMap::new();
    for (name, process) in [
        ("the coordinator", &cluster.coordinator),
        ("nats-server", &cluster.nats),
        ("the agent", &cluster.agents["a"]),
    ] {
        values.insert(format!("Memory of {name}, MiB"), resident_mib(process.id()));
        values.insert(format!("Open files of {name}"), open_files(process.id()));
    }
    values
        .insert("Size of the journal, MiB".to_owned(), journal_mib(&cluster.sandbox.path("nats")));
    values
}

fn jobs_of_second(second: u64) -> Vec<Value> {
    let mut jobs: Vec<Value> =
        (0..JOBS_PER_SECOND).map(|number| load::job(1, 1 + (second + number) % 20)).collect();
    if second.is_multiple_of(SECONDS_PER_CONTAINER) {
        let mut on_real_node = load::job(0, 1);
        on_real_node["roles"][0]["hosts"] = json!(["a"]);
        jobs.push(on_real_node);
    }
    jobs
}

pub fn measure() {
    let cluster = load::cluster(&[0]);
    let _fleet = Fleet::start(&cluster, 100, 8);
    let users = load::users(&cluster, 50);
    let mut peaks = BTreeMap::<String, [f64; PERIODS]>::new();
    let start = Instant::now();
    for second in 0..PERIODS as u64 * PERIOD_SECONDS {
        load::submit_all(&cluster, &users, jobs_of_second(second).into_iter());
        sleep(Duration::from_secs(second + 1).saturating_sub(start.elapsed()));
        for (measure, value) in sample(&cluster) {
            let peak = &mut peaks.entry(measure).or_default()[(second / PERIOD_SECONDS) as usize];
            *peak = peak.max(value);
        }
    }
    assert_eq!(load::count_jobs(&cluster, "failed"), 0);
    for (measure, peaks) in peaks {
        println!("| {measure}: the peak of each ten minutes | {peaks:.0?} | | |");
    }
}
