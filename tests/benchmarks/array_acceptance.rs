//! How long the coordinator takes to accept an array of a million tasks, and an array of ten.

use std::time::Instant;

use remuda_harness::{
    Cluster, Sandbox, Setup,
    figures::{interleave, median, millis},
};
use serde_json::json;

const TURNS: usize = 200;

fn main() {
    let cluster =
        Cluster::start(Sandbox::new(env!("CARGO_BIN_EXE_remuda")), Setup::with_gpus(&[1]));
    // With the only GPU taken, no container starts while a submission is timed.
    let blocker = cluster.alice.submit("--gpus 1", "sleep 1000");
    cluster.alice.until_job(&blocker, "state", "running");
    let token = format!("Bearer {}", cluster.token("alice"));

    let times = interleave(&["1-10", "1-1000000"], TURNS, |array| {
        let roles = json!([{ "gpus": 1, "command": ["true"] }]);
        let body = json!({ "job": { "name": "sweep", "array": array, "roles": roles } });
        let start = Instant::now();
        let (status, answer) =
            cluster.rest("/api/v1/jobs", &[("Authorization", &token)], Some(&body));
        let elapsed = start.elapsed();
        assert_eq!(status, 200, "{answer}");
        millis(elapsed)
    });
    let [ten, million] = times.map(median);
    println!("| 10 tasks | 1,000,000 tasks | Ratio |");
    println!("| {ten:.2} ms | {million:.2} ms | {:.2} |", million / ten);
}
