//! Durable submissions to a new cluster that has no nodes, and the memory in use afterwards.

use std::time::Instant;

use futures_util::future::join_all;
use remuda_harness::figures::{median, resident_mib};
use tokio::runtime::Runtime;

use crate::{load, nomad::Nomad, table};

const JOBS: usize = 2000;
const ROUNDS: usize = 3;

struct Round {
    jobs_per_second: f64,
    memory_mib: f64,
}

/// Each client waits for an answer before it sends its next job.
fn jobs_per_second(runtime: &Runtime, clients: usize, submit: impl AsyncFn(usize)) -> f64 {
    let client = async |first| {
        for number in (first..JOBS).step_by(clients) {
            submit(number).await;
        }
    };
    let start = Instant::now();
    runtime.block_on(join_all((0..clients).map(client)));
    JOBS as f64 / start.elapsed().as_secs_f64()
}

fn of_remuda(runtime: &Runtime, clients: usize) -> Round {
    let cluster = load::cluster(&[]);
    let users = load::users(&cluster, clients as u32);
    let jobs_per_second = jobs_per_second(runtime, clients, async |number| {
        users[number % clients].submit(load::job(0, 0)).await;
    });
    assert_eq!(load::count_jobs(&cluster, "pending"), JOBS as u64);
    let memory_mib = resident_mib(cluster.coordinator.id()) + resident_mib(cluster.nats.id());
    Round { jobs_per_second, memory_mib }
}

fn of_nomad(runtime: &Runtime, clients: usize) -> Option<Round> {
    let nomad = Nomad::start(runtime)?;
    let jobs_per_second =
        jobs_per_second(runtime, clients, async |number| nomad.submit(number).await);
    Some(Round { jobs_per_second, memory_mib: resident_mib(nomad.server.id()) })
}

fn medians(rounds: &[Round]) -> Round {
    Round {
        jobs_per_second: median(rounds.iter().map(|round| round.jobs_per_second).collect()),
        memory_mib: median(rounds.iter().map(|round| round.memory_mib).collect()),
    }
}

pub fn measure() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for (clients, measure) in
        [(1, "Durable submissions, from one client"), (64, "Durable submissions, from 64 clients")]
    {
        let mut our_rounds = Vec::new();
        let mut nomad_rounds = Vec::new();
        for _ in 0..ROUNDS {
            our_rounds.push(of_remuda(&runtime, clients));
            nomad_rounds.extend(of_nomad(&runtime, clients));
        }
        let ours = medians(&our_rounds);
        let nomad = (!nomad_rounds.is_empty()).then(|| medians(&nomad_rounds));
        let nomad_rate = nomad.as_ref().map(|nomad| nomad.jobs_per_second);
        table::compared(measure, "/s", ours.jobs_per_second, "Nomad", nomad_rate);
        if clients == 1 {
            let measure = "Memory of the coordinator and nats-server, after 2,000 submissions";
            let nomad_memory = nomad.map(|nomad| nomad.memory_mib);
            table::compared(measure, " MiB", ours.memory_mib, "Nomad's server", nomad_memory);
        }
    }
}
