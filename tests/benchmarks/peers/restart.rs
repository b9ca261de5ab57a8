//! From the start of a killed head's services until they show a finished job, as history grows.

use std::time::Instant;

use remuda_harness::{
    Cluster, Fleet,
    figures::{median, millis},
};

use crate::{
    load,
    table::{self, Target},
};

const BATCH: u64 = 10_000;
const RESTARTS: usize = 5;

fn restart(cluster: &mut Cluster, with_nats: bool) -> f64 {
    let token = format!("Bearer {}", cluster.token("alice"));
    let url = format!("http://{}/api/v1/jobs/1", cluster.rest_address());
    cluster.coordinator.kill();
    if with_nats {
        cluster.nats.kill();
    }
    let began = Instant::now();
    if with_nats {
        cluster.start_nats();
    }
    cluster.coordinator = cluster.spawn_coordinator();
    while cluster
        .fetch("GET", &url, &[("authorization", &token)], None)
        .is_none_or(|(status, _)| status != 200)
    {
        assert!(!cluster.coordinator.has_ended(), "{}", cluster.coordinator.stderr());
    }
    millis(began.elapsed())
}

pub fn measure() {
    let mut cluster = load::cluster(&[]);
    let _fleet = Fleet::start(&cluster, 100, 8);
    let users = load::users(&cluster, 64);
    let [fewer, more] = [100_000, 1_000_000].map(|history| {
        while let finished = load::jobs_that_are(&cluster, "succeeded")
            && finished < history
        {
            load::submit_all(&cluster, &users, (0..BATCH).map(|_| load::job(1, 0)));
            load::wait_until(|| load::jobs_that_are(&cluster, "succeeded") == finished + BATCH);
        }
        [false, true].map(|with_nats| {
            median((0..RESTARTS).map(|_| restart(&mut cluster, with_nats)).collect())
        })
    });
    let measures =
        ["The coordinator's restart, with 1,000,000 jobs in history", "The same, with nats-server"];
    for (measure, (fewer, more)) in measures.into_iter().zip(fewer.into_iter().zip(more)) {
        table::ratio(measure, " ms", more, ("with 100,000", Some(fewer)), Target::AtMost(2.0));
    }
}
