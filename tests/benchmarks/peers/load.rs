//! Clusters under test, and users who submit to them over REST.

use std::{thread::sleep, time::Duration};

use futures_util::{StreamExt, stream};
use remuda_client::{Client, routes};
use remuda_common::base::ids::JobId;
use remuda_harness::{Cli, Cluster, Setup, until};
use serde_json::{Value, json};

pub struct User {
    pub cli: Cli,
    pub api: Client,
}

/// The default settings, but with no limit on a user's rate of requests. There is one real node
/// for each entry of `gpus_of_real_nodes`.
pub fn setup(gpus_of_real_nodes: &[u32]) -> Setup {
    Setup {
        coordinator_limits: "requests_per_second = 1000000",
        has_default_intervals: true,
        bypasses_docker_proxy: true,
        ..Setup::with_gpus(gpus_of_real_nodes)
    }
}

pub fn cluster(gpus_of_real_nodes: &[u32]) -> Cluster {
    Cluster::start(crate::sandbox(), setup(gpus_of_real_nodes))
}

pub fn users(cluster: &Cluster, count: u32) -> Vec<User> {
    let add = |number| {
        let name = format!("user{number}");
        let cli = cluster.add_user(&name, 43_000 + number);
        User { cli, api: Client::new(cluster.link(&name)).unwrap() }
    };
    (0..count).map(add).collect()
}

/// A job that runs for this many seconds, on a real agent or a simulated one.
pub fn job(gpus: u64, seconds: u64) -> Value {
    let role = json!({ "gpus": gpus, "cpus": 0.1, "memory_bytes": 128 << 20, "command": ["sleep", seconds.to_string()] });
    json!({ "name": "work", "roles": [role] })
}

impl User {
    pub async fn submit(&self, job: Value) -> JobId {
        let body = json!({ "job": job, "wait_for_nodes": true });
        let request = routes::submit_job(&serde_json::from_value(body).unwrap());
        self.api.call(request.idempotency_key(uuid::Uuid::new_v4().to_string())).await.unwrap().id
    }

    /// Waits for a job to end, and returns its final state.
    pub async fn wait(&self, job: JobId) -> Value {
        let mut views = self.api.stream_lines(routes::watch_job(job)).await.unwrap();
        let mut last = None;
        while let Some(view) = views.next().await.unwrap() {
            last = Some(view);
        }
        json!(last.unwrap())
    }
}

/// Submits the jobs as each user in turn, with 64 requests in flight.
pub fn submit_all(cluster: &Cluster, users: &[User], jobs: impl Iterator<Item = Value>) {
    let each = stream::iter(jobs.zip(users.iter().cycle()));
    cluster.runtime.block_on(each.for_each_concurrent(64, async |(job, user)| {
        user.submit(job).await;
    }));
}

pub fn count_jobs(cluster: &Cluster, state: &str) -> u64 {
    cluster.get("status")["jobs"][state].as_u64().unwrap_or(0)
}

/// Polls with no timeout, because a benchmark may take longer than the harness's `until` allows.
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(200));
    }
}

/// Waits until the last job's container has been removed.
pub fn wait_until_idle(cluster: &Cluster) {
    until("the cluster is idle", || {
        count_jobs(cluster, "running") == 0 && cluster.sandbox.containers().is_empty()
    });
}
