//! Clusters under test, and users who submit to them over REST.

use std::{thread::sleep, time::Duration};

use futures_util::{StreamExt, stream};
use remuda_client::Endpoint;
use remuda_common::{api::submission::Submitted, base::ids::JobId};
use remuda_harness::{Cli, Cluster, Setup};
use serde_json::{Value, json};

pub struct User {
    pub cli: Cli,
    pub api: Endpoint,
}

/// With the defaults, but that one user may send as fast as they can.
pub fn cluster(gpus_of_real_nodes: &[u32]) -> Cluster {
    let setup = Setup {
        coordinator_limits: "requests_per_second = 1000000",
        has_default_pace: true,
        ..Setup::with_gpus(gpus_of_real_nodes)
    };
    Cluster::start(crate::sandbox(), setup)
}

pub fn users(cluster: &Cluster, count: u32) -> Vec<User> {
    let add = |number| {
        let name = format!("user{number}");
        let cli = cluster.add_user(&name, 43_000 + number);
        User { cli, api: Endpoint::new(cluster.link(&name)).unwrap() }
    };
    (0..count).map(add).collect()
}

/// A simulated agent ends it after so many seconds.
pub fn job(gpus: u64, seconds: u64) -> Value {
    let role = json!({ "gpus": gpus, "cpus": 0.1, "memory_bytes": 128 << 20, "command": ["sleep", seconds.to_string()] });
    json!({ "name": "work", "roles": [role] })
}

impl User {
    pub async fn submit(&self, job: Value) -> JobId {
        let body = json!({ "job": job, "wait_for_nodes": true });
        let request =
            self.api.post("jobs").header("idempotency-key", uuid::Uuid::new_v4().to_string());
        self.api.call::<Submitted>(request.json(&body)).await.unwrap().id
    }

    /// Gives its last state.
    pub async fn wait(&self, job: JobId) -> Value {
        let answer = self.api.send(self.api.get(&format!("jobs/{job}/watch"))).await.unwrap();
        serde_json::from_str(answer.text().await.unwrap().lines().last().unwrap()).unwrap()
    }
}

/// The users take turns, 64 at a time.
pub fn submit_all(cluster: &Cluster, users: &[User], jobs: impl Iterator<Item = Value>) {
    let each = stream::iter(jobs.zip(users.iter().cycle()));
    cluster.runtime.block_on(each.for_each_concurrent(64, async |(job, user)| {
        user.submit(job).await;
    }));
}

pub fn jobs_that_are(cluster: &Cluster, state: &str) -> u64 {
    cluster.get("status")["jobs"][state].as_u64().unwrap_or(0)
}

/// With no deadline, unlike the tests' own.
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        sleep(Duration::from_millis(200));
    }
}
