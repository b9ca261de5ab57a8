//! How long the coordinator takes to accept an array of a million tasks, beside one of ten.

use std::time::{Duration, Instant};

use remuda_harness::{Cluster, Sandbox, Setup};
use serde_json::json;

const PAIRS: usize = 200;

fn main() {
    let cluster =
        Cluster::start(Sandbox::new(env!("CARGO_BIN_EXE_remuda")), Setup::with_gpus(&[1]));
    // With the GPU taken, no container starts while a submission is timed.
    let blocker = cluster.alice.submit("--gpus 1", "sleep 1000");
    cluster.alice.until_job(&blocker, "state", "running");
    let token = format!("Bearer {}", cluster.token("alice"));
    let mut times: [Vec<Duration>; 2] = Default::default();
    for side in (0..PAIRS).flat_map(|pair| [pair % 2, 1 - pair % 2]) {
        let array = ["1-10", "1-1000000"][side];
        let body = json!({ "job": { "name": "sweep", "array": array, "roles": [{ "gpus": 1, "command": ["true"] }] } });
        let start = Instant::now();
        let (status, answer) =
            cluster.rest("/api/v1/jobs", &[("Authorization", &token)], Some(&body));
        times[side].push(start.elapsed());
        assert_eq!(status, 200, "{answer}");
    }
    let [ten, million] = times.map(|mut times| {
        times.sort();
        times[PAIRS / 2].as_secs_f64() * 1000.0
    });
    println!(
        "| 10 tasks | 1,000,000 tasks | Ratio |\n| {ten:.2} ms | {million:.2} ms | {:.2} |",
        million / ten
    );
}
