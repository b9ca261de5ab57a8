//! The time from starting a killed head's services until they answer a query, as history grows.

use std::time::Instant;

use remuda_harness::{
    Cluster, Fleet,
    figures::{median, millis},
};

use crate::{
    load::{self, User},
    table,
};

const BATCH: u64 = 10_000;
const RESTARTS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
enum Killed {
    Coordinator,
    CoordinatorAndNats,
}

fn ms_to_restart(cluster: &mut Cluster, killed: Killed) -> f64 {
    let token = format!("Bearer {}", cluster.token("alice"));
    let url = format!("http://{}/api/v1/jobs/1", cluster.rest_address());
    cluster.coordinator.kill();
    if killed == Killed::CoordinatorAndNats {
        cluster.nats.kill();
    }
    let start = Instant::now();
    if killed == Killed::CoordinatorAndNats {
        cluster.start_nats();
    }
    cluster.coordinator = cluster.spawn_coordinator();
    loop {
        if let Some((200, _)) = cluster.fetch("GET", &url, &[("authorization", &token)], None) {
            return millis(start.elapsed());
        }
        assert!(!cluster.coordinator.has_ended(), "{}", cluster.coordinator.stderr());
    }
}

fn median_ms_to_restart(cluster: &mut Cluster, killed: Killed) -> f64 {
    median((0..RESTARTS).map(|_| ms_to_restart(cluster, killed)).collect())
}

fn fill_history(cluster: &Cluster, users: &[User], jobs: u64) {
    let mut finished = load::count_jobs(cluster, "succeeded");
    while finished < jobs {
        load::submit_all(cluster, users, (0..BATCH).map(|_| load::job(1, 0)));
        finished += BATCH;
        load::wait_until(|| load::count_jobs(cluster, "succeeded") == finished);
    }
}

pub fn measure() {
    let mut cluster = load::cluster(&[]);
    let _fleet = Fleet::start(&cluster, 100, 8);
    let users = load::users(&cluster, 64);
    fill_history(&cluster, &users, 100_000);
    let coordinator_before = median_ms_to_restart(&mut cluster, Killed::Coordinator);
    let both_before = median_ms_to_restart(&mut cluster, Killed::CoordinatorAndNats);
    fill_history(&cluster, &users, 1_000_000);
    let coordinator = median_ms_to_restart(&mut cluster, Killed::Coordinator);
    let both = median_ms_to_restart(&mut cluster, Killed::CoordinatorAndNats);

    let measure = "Restart of the coordinator, with 1,000,000 jobs in history";
    table::compared(measure, " ms", coordinator, "with 100,000", Some(coordinator_before));
    let measure = "Restart of the coordinator and nats-server, with 1,000,000 jobs in history";
    table::compared(measure, " ms", both, "with 100,000", Some(both_before));
}
