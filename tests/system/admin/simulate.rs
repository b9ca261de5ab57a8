//! `remuda simulate`, from the command line. The simulator's own tests are in its crate.

use std::fs;

use remuda_harness::{Cli, assert_has, until};
use serde_json::{Value, json};

use crate::{cluster, gate, sandbox};

/// The JSON that `remuda simulate` prints for these arguments.
fn figures(cli: &Cli, arguments: &str) -> Value {
    let arguments: Vec<&str> =
        ["simulate"].into_iter().chain(arguments.split(' ')).chain(["--json"]).collect();
    serde_json::from_str(&cli.call(&arguments).ok()).unwrap()
}

#[test]
fn policies_are_compared_in_a_table_in_json_and_in_a_chart() {
    let sandbox = sandbox();
    let cli = sandbox.cli(None);
    sandbox.write(
        "shared/<jobs>.csv",
        "user,gpu_num,submit_time,duration\nann,4,0,100\nann,4,0,10\nbo,9,0,1\nbo,x,0,1\n",
    );
    let one = figures(&cli, "replay <jobs>.csv --nodes 1 --gpus-per-node 4 --preset fifo");
    let keys = [
        "jobs",
        "mean_completion_s",
        "mean_wait_s",
        "max_wait_s",
        "mean_bounded_slowdown",
        "utilization",
    ];
    assert_eq!(keys.map(|key| one[key].as_f64().unwrap()), [2.0, 105.0, 50.0, 100.0, 6.0, 1.0]);
    assert_eq!(
        figures(&cli, "replay <jobs>.csv --nodes 1 --gpus-per-node 4 --preset fifo,sjf")[1]["mean_wait_s"],
        5.0
    );

    let arguments =
        "simulate replay <jobs>.csv --nodes 1 --gpus-per-node 4 --preset fifo,sjf --report out.svg";
    let printed = cli.call(&arguments.split(' ').collect::<Vec<_>>());
    assert_has!(printed.stderr, "1: `gpu_num` is not a number (first on line 5)");
    assert_has!(printed.stderr, "left out 1 job that the cluster cannot hold");
    assert_has!(printed.ok(), "ann   2     50s, 1m40s                5s, 10s");
    let chart = fs::read_to_string(sandbox.path("shared/out.svg")).unwrap();
    assert_has!(chart, "&lt;jobs&gt;.csv");
    assert_eq!(chart.matches("<polyline").count(), 6);
    assert_has!(cli.call(&["simulate", "replay", "<jobs>.csv"]).fails_with(2), "give `--nodes N`");
}

#[test]
fn pack_gives_the_part_of_the_gpus_that_can_be_allocated() {
    let sandbox = sandbox();
    let cli = sandbox.cli(None);
    sandbox.write(
        "shared/nodes.csv",
        "sn,cpu_milli,memory_mib,gpu,model\nn1,64000,65536,8,T4\nn2,64000,65536,2,T4\n",
    );
    sandbox.write(
        "shared/pods.csv",
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1000,1024,1,300\n",
    );
    let got = figures(&cli, "pack --nodes nodes.csv --pods pods.csv --seeds 2 --placement fgd");
    assert_eq!([&got["allocated_at_100"], &got["allocated_at_130"]], [&json!(90.0); 2]);
}

#[test]
fn the_clusters_own_history_shows_what_another_node_would_do() {
    let cluster = cluster(&[1]);
    let jobs =
        [(); 2].map(|()| cluster.alice.submit("--gpus 1", &format!("{}; sleep 1", gate("go"))));
    cluster.alice.until_job(&jobs[0], "state", "running");
    let submitted = cluster.alice.submit("--gpus 1", "true");
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &jobs[0], &jobs[1], &submitted]).ok();

    until("the history has all three jobs", || {
        figures(&cluster.admin, "replay --history 1h")["jobs"] == 3
    });
    assert!(figures(&cluster.admin, "replay --history 1h")["max_wait_s"].as_f64() > Some(0.5));
    assert_eq!(figures(&cluster.admin, "replay --history 1h --add-nodes 2")["max_wait_s"], 0.0);
    let without =
        cluster.admin.call(&["simulate", "replay", "--history", "1h", "--remove-nodes", "a"]);
    assert_has!(without.fails_with(2), "can hold none of the jobs");
    assert_has!(
        cluster.alice.call(&["simulate", "replay", "--history", "1h"]).fails_with(2),
        "only an operator"
    );
}
