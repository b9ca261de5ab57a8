//! 10,000 simulated agents, first idle and then full, with a million tasks waiting.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use remuda_harness::{
    Cli, Cluster, Fleet,
    figures::{cpu_seconds, millis, peak_mib, quantile},
};
use serde_json::{Value, json};

use crate::{
    load,
    table::{self, Target},
};

const NODES: u32 = 10_000;
const USERS: u32 = 500;
const SHAPES: u64 = 1000;
const WAITING_JOBS: u64 = 100_000;
const IDLE_FOR: Duration = Duration::from_secs(120);
const LOADED_FOR: Duration = Duration::from_secs(600);
const COMMANDS: [&str; 3] = ["submit", "jobs", "why"];

/// Ten tasks. Lengths are spread evenly up to 100 minutes, so that 1% of those that run end each minute.
fn job(number: u64) -> Value {
    // So that each user has many shapes.
    let shape = (number + number / u64::from(USERS) * 37) % SHAPES;
    let gpus = 1 << (shape % 4);
    let cpus = gpus * (4 + shape / 4 % 10);
    let gib = gpus * (8 + shape / 40 * 4);
    let seconds = 1 + number * 7919 % 6000;
    let role = json!({ "gpus": gpus, "cpus": cpus, "memory_bytes": gib << 30, "command": ["sleep", seconds.to_string()] });
    json!({ "name": format!("sweep-{number}"), "array": "1-10", "time_limit_s": 7200, "roles": [role] })
}

/// The 99th percentile of each whole command. The users take turns, and cancel what they submit.
fn time_commands(users: &[load::User], length: Duration) -> [f64; 3] {
    let began = Instant::now();
    let mut times = <[Vec<f64>; 3]>::default();
    for (turn, user) in users.iter().cycle().enumerate().take_while(|_| began.elapsed() < length) {
        let call = |cli: &Cli, line: String| {
            let mut command = cli.command(&line.split(' ').collect::<Vec<_>>());
            let began = Instant::now();
            let output = command.output().unwrap();
            assert!(output.status.success(), "{line}: {output:?}");
            (millis(began.elapsed()), String::from_utf8(output.stdout).unwrap())
        };
        let gpus = 1 << (turn % 4);
        let (submit, job) =
            call(&user.cli, format!("submit --gpus {gpus} --time 2h -- sleep 3000"));
        let [(jobs, _), (why, _), _] =
            ["jobs".to_owned(), format!("why {}", job.trim()), format!("cancel {}", job.trim())]
                .map(|line| call(&user.cli, line));
        for (all, one) in times.iter_mut().zip([submit, jobs, why]) {
            all.push(one);
        }
        sleep(Duration::from_millis(300));
    }
    let medians = times.clone().map(|all| quantile(all, 0.5).round());
    eprintln!("{} turns of {COMMANDS:?}, with medians of {medians:?} ms", times[0].len());
    times.map(|all| quantile(all, 0.99))
}

fn cores_used(cluster: &Cluster, work: impl FnOnce()) -> [f64; 3] {
    let processes = [cluster.coordinator.id(), cluster.nats.id(), std::process::id()];
    let before = processes.map(cpu_seconds);
    let began = Instant::now();
    work();
    [0, 1, 2].map(|at| (cpu_seconds(processes[at]) - before[at]) / began.elapsed().as_secs_f64())
}

pub fn measure() {
    let cluster = load::cluster(&[]);
    let users = load::users(&cluster, USERS);
    let fleet = Fleet::start(&cluster, NODES, 8);
    let silences = fleet.count_silences(&cluster);
    let idle = time_commands(&users, IDLE_FOR);

    let mut submitted = 0;
    while let lacking @ 1.. = WAITING_JOBS.saturating_sub(load::jobs_that_are(&cluster, "pending"))
    {
        let batch = lacking.max(USERS.into());
        load::submit_all(&cluster, &users, (submitted..submitted + batch).map(job));
        submitted += batch;
        load::wait_until(|| load::jobs_that_are(&cluster, "starting") < 10);
    }
    eprintln!("{}", cluster.get("status"));
    let mut loaded = [0.0; 3];
    let (running, ended) = fleet.tasks();
    let cores = cores_used(&cluster, || loaded = time_commands(&users, LOADED_FOR));
    let per_minute = (fleet.tasks().1 - ended) as f64 * 60.0 / LOADED_FOR.as_secs_f64();

    table::alone("10,000 nodes: tasks that run", "", running as f64, Target::None);
    table::alone(
        "Of those, ended each minute",
        "%",
        100.0 * per_minute / running as f64,
        Target::None,
    );
    table::alone("Nodes falsely suspect", "", *silences.borrow() as f64, Target::AtMost(0.0));
    for (command, (idle, loaded)) in COMMANDS.into_iter().zip(idle.into_iter().zip(loaded)) {
        let measure = format!("99th percentile of `remuda {command}`");
        table::ratio(
            &measure,
            " ms",
            loaded,
            ("the same nodes, idle", Some(idle)),
            Target::AtMost(5.0),
        );
    }
    table::alone(
        "The coordinator's peak memory",
        " MiB",
        peak_mib(cluster.coordinator.id()),
        Target::AtMost(2048.0),
    );
    table::alone("That of nats-server", " MiB", peak_mib(cluster.nats.id()), Target::None);
    for (whose, cores) in
        ["the coordinator", "nats-server", "the simulated agents"].into_iter().zip(cores)
    {
        table::alone(&format!("Cores used by {whose}"), "", cores, Target::None);
    }
}
