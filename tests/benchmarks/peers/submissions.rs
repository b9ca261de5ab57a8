//! Durable submissions to a new cluster that has no nodes, and the memory that they leave in use.

use std::time::Instant;

use futures_util::future::join_all;
use remuda_harness::figures::{median, resident_mib};
use tokio::runtime::Runtime;

use crate::{
    load,
    nomad::Nomad,
    table::{self, Target},
};

const JOBS: usize = 2000;
const ROUNDS: usize = 3;

/// Each client waits for one answer before it sends the next.
fn rate(runtime: &Runtime, clients: usize, submit: impl AsyncFn(usize)) -> f64 {
    let client = async |first| {
        for number in (first..JOBS).step_by(clients) {
            submit(number).await;
        }
    };
    let began = Instant::now();
    runtime.block_on(join_all((0..clients).map(client)));
    JOBS as f64 / began.elapsed().as_secs_f64()
}

fn of_remuda(runtime: &Runtime, clients: usize) -> (f64, f64) {
    let cluster = load::cluster(&[]);
    let users = load::users(&cluster, clients as u32);
    let rate = rate(runtime, clients, async |number| {
        users[number % clients].submit(load::job(0, 0)).await;
    });
    assert_eq!(load::jobs_that_are(&cluster, "pending"), JOBS as u64);
    (rate, resident_mib(cluster.coordinator.id()) + resident_mib(cluster.nats.id()))
}

fn of_nomad(runtime: &Runtime, clients: usize) -> Option<(f64, f64)> {
    let nomad = Nomad::start(runtime)?;
    let rate = rate(runtime, clients, async |number| nomad.submit(number).await);
    Some((rate, resident_mib(nomad.server.id())))
}

fn medians(rounds: Vec<(f64, f64)>) -> (f64, f64) {
    let (rates, memory) = rounds.into_iter().unzip();
    (median(rates), median(memory))
}

pub fn measure() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    for (clients, measure, times) in
        [(1, "Durable submissions, one client", 3.0), (64, "The same, 64 clients", 10.0)]
    {
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..ROUNDS)
            .map(|_| (of_remuda(&runtime, clients), of_nomad(&runtime, clients)))
            .unzip();
        let (rate, memory) = medians(ours);
        let (their_rate, their_memory) = Option::from_iter(theirs).map(medians).unzip();
        table::ratio(measure, "/s", rate, ("Nomad", their_rate), Target::AtLeast(times));
        if clients == 1 {
            let measure = "Coordinator and NATS after 2,000 of them";
            table::ratio(
                measure,
                " MiB",
                memory,
                ("Nomad's server", their_memory),
                Target::AtMost(0.5),
            );
        }
    }
}
