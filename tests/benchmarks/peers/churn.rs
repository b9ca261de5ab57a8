//! An hour of steady work: 50 jobs a second for simulated agents, and a real container every five seconds.

use std::{
    fs,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use remuda_harness::{
    Cluster, Fleet,
    figures::{open_files, resident_mib},
};
use serde_json::json;

use crate::{
    load,
    table::{self, Target},
};

const SECONDS: u64 = 3600;
const JOBS_PER_SECOND: u64 = 50;
const JOURNAL: &str = "REMUDA_JOURNAL";

/// Of the files that lie anywhere in a directory of the journal's name.
fn journal_mib(directory: &Path) -> f64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => journal_mib(&entry.path()),
        Ok(found) if directory.iter().any(|part| part == JOURNAL) => {
            found.len() as f64 / f64::from(1 << 20)
        }
        _ => 0.0,
    };
    fs::read_dir(directory).into_iter().flatten().flatten().map(size).sum()
}

fn levels(cluster: &Cluster) -> Vec<(String, &'static str, f64)> {
    let processes = [
        ("the coordinator", &cluster.coordinator),
        ("nats-server", &cluster.nats),
        ("an agent", &cluster.agents["a"]),
    ];
    let of_processes = processes.into_iter().flat_map(|(whose, process)| {
        [
            (format!("memory of {whose}"), " MiB", resident_mib(process.id())),
            (format!("open files of {whose}"), "", open_files(process.id())),
        ]
    });
    of_processes
        .chain([("the journal".to_owned(), " MiB", journal_mib(&cluster.sandbox.path("nats")))])
        .collect()
}

pub fn measure() {
    let cluster = load::cluster(&[0]);
    let _fleet = Fleet::start(&cluster, 100, 8);
    let users = load::users(&cluster, 50);
    let mut real = load::job(0, 1);
    real["roles"][0]["hosts"] = json!(["a"]);
    let began = Instant::now();
    let one_second = |second: u64| {
        let simulated = (0..JOBS_PER_SECOND).map(|number| load::job(1, 1 + (second + number) % 20));
        load::submit_all(
            &cluster,
            &users,
            simulated.chain(second.is_multiple_of(5).then(|| real.clone())),
        );
        sleep(Duration::from_secs(second + 1).saturating_sub(began.elapsed()));
        levels(&cluster)
    };
    let samples: Vec<_> = (0..SECONDS).map(one_second).collect();
    assert_eq!(load::jobs_that_are(&cluster, "failed"), 0);
    for (position, (what, unit, _)) in samples[0].iter().enumerate() {
        let peak =
            |some: &[Vec<(_, _, f64)>]| some.iter().map(|it| it[position].2).fold(0.0, f64::max);
        let peaks: Vec<_> = samples.chunks(600).map(peak).collect();
        eprintln!("{what}, the peak of each ten minutes: {peaks:.0?}");
        let measure = format!("An hour of churn, the peak of the last ten minutes: {what}");
        table::ratio(
            &measure,
            unit,
            peaks[5],
            ("the ten before", Some(peaks[4])),
            Target::AtMost(1.1),
        );
    }
}
