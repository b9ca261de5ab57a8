//! 10,000 simulated agents, first idle and then full, with a million tasks waiting.

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, Instant},
};

use remuda_harness::{
    Cluster, Fleet,
    figures::{cpu_seconds, median, millis, peak_mib, quantile},
};
use serde_json::{Value, json};

use crate::{load, table};

const NODES: u32 = 10_000;
const USERS: u32 = 500;
const SHAPES: u64 = 1000;
const WAITING_JOBS: u64 = 100_000;
const IDLE_FOR: Duration = Duration::from_secs(120);
const LOADED_FOR: Duration = Duration::from_secs(600);

/// An array of ten tasks. Run times are spread evenly up to 100 minutes, so that about 1% of the
/// running tasks end each minute.
fn job(number: u64) -> Value {
    // The offset changes in each round of the users, so that each user has many shapes.
    let shape = (number + number / u64::from(USERS) * 37) % SHAPES;
    let gpus = 1 << (shape % 4);
    let cpus = gpus * (4 + shape / 4 % 10);
    let gib = gpus * (8 + shape / 40 * 4);
    let seconds = 1 + number * 7919 % 6000;
    let role = json!({ "gpus": gpus, "cpus": cpus, "memory_bytes": gib << 30, "command": ["sleep", seconds.to_string()] });
    json!({ "name": format!("sweep-{number}"), "array": "1-10", "time_limit_s": 7200, "roles": [role] })
}

/// Runs commands as each user in turn, and returns each command's 99th percentile in milliseconds.
fn time_commands(users: &[load::User], duration: Duration) -> BTreeMap<&'static str, f64> {
    let mut times = BTreeMap::<&str, Vec<f64>>::new();
    let end = Instant::now() + duration;
    for (turn, user) in users.iter().cycle().enumerate() {
        if Instant::now() >= end {
            break;
        }
        let mut run = |name, arguments: &str| {
            let mut command = user.cli.command(&[name]);
            command.args(arguments.split_whitespace());
            let start = Instant::now();
            let output = command.output().unwrap();
            times.entry(name).or_default().push(millis(start.elapsed()));
            assert!(output.status.success(), "{name} {arguments}: {output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        let gpus = 1 << (turn % 4);
        let job = run("submit", &format!("--gpus {gpus} --time 2h -- sleep 3000"));
        run("jobs", "");
        run("why", &job);
        run("cancel", &job);
        sleep(Duration::from_millis(300));
    }
    for (name, times) in &times {
        eprintln!(
            "`{name}` ran {} times, with a median of {:.0} ms",
            times.len(),
            median(times.clone())
        );
    }
    times.into_iter().map(|(name, times)| (name, quantile(times, 0.99))).collect()
}

/// Submits jobs until the cluster is full and `WAITING_JOBS` wait.
fn fill(cluster: &Cluster, users: &[load::User]) {
    let mut submitted = 0;
    loop {
        let missing = WAITING_JOBS.saturating_sub(load::count_jobs(cluster, "pending"));
        if missing == 0 {
            return;
        }
        let batch = missing.max(USERS.into());
        load::submit_all(cluster, users, (submitted..submitted + batch).map(job));
        submitted += batch;
        load::wait_until(|| load::count_jobs(cluster, "starting") < 10);
    }
}

pub fn measure() {
    let cluster = load::cluster(&[]);
    let users = load::users(&cluster, USERS);
    let fleet = Fleet::start(&cluster, NODES, 8);
    let suspicions = fleet.count_suspicions(&cluster);
    let idle = time_commands(&users, IDLE_FOR);
    fill(&cluster, &users);
    eprintln!("{}", cluster.get("status"));

    let processes = [
        ("the coordinator", cluster.coordinator.id()),
        ("nats-server", cluster.nats.id()),
        ("the simulated agents", std::process::id()),
    ];
    let running = fleet.running_tasks() as f64;
    let ended_before = fleet.ended_tasks();
    let cpu_before = processes.map(|(_, pid)| cpu_seconds(pid));
    let start = Instant::now();
    let loaded = time_commands(&users, LOADED_FOR);
    let seconds = start.elapsed().as_secs_f64();
    let ended_per_minute = (fleet.ended_tasks() - ended_before) as f64 * 60.0 / seconds;

    for ((name, pid), before) in processes.into_iter().zip(cpu_before) {
        table::alone(&format!("Cores used by {name}"), "", (cpu_seconds(pid) - before) / seconds);
    }
    table::alone("Running tasks on 10,000 nodes", "", running);
    table::alone("Share of those that end each minute", "%", 100.0 * ended_per_minute / running);
    table::alone("Nodes wrongly marked suspect", "", *suspicions.borrow() as f64);
    for command in ["submit", "jobs", "why"] {
        let measure = format!("99th percentile of `remuda {command}`");
        let other = "the same nodes, idle";
        table::compared(&measure, " ms", loaded[command], other, Some(idle[command]));
    }
    table::alone(
        "Peak memory of the coordinator",
        " MiB",
        peak_mib(cluster.coordinator.id()).unwrap(),
    );
    table::alone("Peak memory of nats-server", " MiB", peak_mib(cluster.nats.id()).unwrap());
}
