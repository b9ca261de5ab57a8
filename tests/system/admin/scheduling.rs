//! Gangs, fractions, backfill and `why`, in real containers.

use std::fs;

use remuda_harness::{USER_ID, assert_has, until};
use serde_json::{Value, json};

use crate::{cluster, gate};

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn a_two_node_gang_waits_on_its_reservation_while_a_short_job_backfills() {
    let cluster = cluster(&[2, 2]);
    let alice = &cluster.alice;
    let blocker = alice.submit("--gpus 1 --time 1h", &gate("go"));
    alice.until_job(&blocker, "state", "running");
    // Neither task can end unless the other is running too.
    let rendezvous = format!(
        "touch here-$REMUDA_TASK_INDEX; {}; {}; echo $REMUDA_GPUS of $REMUDA_REPLICAS",
        gate("here-0"),
        gate("here-1")
    );
    let mut gang = alice.script("run", "--nodes 2 --gpus 2 --output out", &rendezvous);
    gang.until_output("1 of 2 main tasks fit");
    let too_long = alice.submit("--gpus 1 --time 2h", "test -e here-0");
    assert_eq!(alice.run("--gpus 2 --time 10m", "echo backfilled").ok(), "backfilled\n");

    let why = alice.json(&["why", "2"]);
    assert_eq!(why["holders"][0]["job"], 1);
    assert_eq!(why["is_guess"], false);
    let expected_start = why["expected_start"].as_str().unwrap();
    assert!(expected_start <= why["reservation"]["latest_start"].as_str().unwrap(), "{why}");
    assert_eq!(why["would_start_with"], json!(["--nodes 1", "--gpus 1"]));
    let message = alice.call(&["why", &too_long]).ok();
    assert_has!(message, "is reserved for job 2");
    assert_has!(message, "starts now with  --time 5");
    assert_has!(alice.call(&["jobs"]).ok(), "it starts by");

    cluster.open_gate("go");
    let printed = gang.finish().ok();
    let mut gpus = sorted_lines(&printed)
        .into_iter()
        .map(|line| line.split_once("] ").unwrap().1)
        .collect::<Vec<_>>();
    gpus.sort_unstable();
    assert_eq!(gpus, ["GPU-a0,GPU-a1 of 2", "GPU-b0,GPU-b1 of 2"]);
    let second = alice.call(&["logs", "2", "--task", "main.1"]).ok();
    assert_has!(printed, format!("[main.1] {second}"));
    assert_eq!(fs::read_to_string(cluster.shared("out.main.1")).unwrap(), second);
    alice.call(&["wait", &too_long]).ok();
}

#[test]
fn a_gang_that_cannot_start_whole_is_rolled_back_and_a_failure_stops_it_all() {
    let cluster = cluster(&[1, 1]);
    cluster.docker.break_next_start("cannot make a cgroup");
    let script = "if [ $REMUDA_ATTEMPT$REMUDA_TASK_INDEX = 21 ]; then until [ -e up ]; do sleep 0.05; done; exit 3; fi
                  echo attempt $REMUDA_ATTEMPT; [ $REMUDA_ATTEMPT = 1 ] || touch up; sleep 1000";
    let outcome = cluster.alice.run("--nodes 2 --gpus 1", script);
    assert_eq!(outcome.code, Some(3), "{}", outcome.stderr);
    assert_eq!(outcome.stdout, "[main.0] attempt 2\n", "{}", outcome.stderr);
    until("no container is left", || cluster.sandbox.containers().is_empty());
}

#[test]
fn roles_from_a_file_go_where_their_labels_say() {
    let cluster = cluster(&[1, 1]);
    let file = "command: echo $REMUDA_ROLE $REMUDA_NODE $A\nenv: {A: top}\ncpus: 0.2\nroles:\n  \
                ps: {labels: {rack: of-b}, env: {A: own}}\n  worker: {nodes: 1..5, gpus: 1, exclude: b}\n";
    fs::write(cluster.shared("job.yaml"), file).unwrap();
    let printed = cluster.alice.call(&["run", "job.yaml"]).ok();
    assert_eq!(sorted_lines(&printed), ["[ps.0] ps b own", "[worker.0] worker a top"]);
    assert_has!(
        cluster.alice.call(&["run", "job.yaml", "--gpus", "1"]).fails_with(2),
        "several roles"
    );
    assert_has!(
        cluster.alice.call(&["logs", "1", "--task", "chief"]).fails_with(2),
        "it has ps.0, worker.0"
    );
}

#[test]
fn fractions_run_side_by_side_on_one_gpu_and_survive_a_restart_of_the_agent() {
    let mut cluster = cluster(&[1]);
    let script = format!("echo $REMUDA_GPUS $REMUDA_GPU_SHARE; {}", gate("go"));
    for (flags, share) in [("--gpus 0.5", "0.5"), ("--gpu-memory 20G", "0.25")] {
        cluster
            .alice
            .until_log(&cluster.alice.submit(flags, &script), &format!("GPU-a0 {share}\n"));
    }
    let gpu: Value = cluster.alice.json(&["gpus"])[0].take();
    assert_eq!(gpu["jobs"], json!([1, 2]));
    assert_eq!(gpu["share_free"], 0.25);
    cluster.kill_agent("a");
    cluster.start_agent("a");
    cluster.alice.run("--gpus 0.25", "true").ok();
    assert_has!(
        cluster.alice.show(&cluster.alice.submit("--gpus 0.3", "true"))["reason"],
        "at most 0.25 of a GPU free"
    );
}

#[test]
fn a_job_that_cannot_make_its_deadline_is_told_so_and_still_runs() {
    let cluster = cluster(&[0]);
    let outcome = cluster.alice.run("--time 2h --deadline 1h --priority -2", "true");
    assert_has!(outcome.stderr, "it cannot make its deadline");
    outcome.ok();
    assert_eq!(cluster.alice.show("1")["priority"], -2);
    assert_eq!(cluster.alice.json(&["why", "1"])["reasons"][0]["message"], "exited with code 0");
}

#[test]
fn one_user_cannot_fill_the_queue_for_the_others() {
    let cluster = cluster(&[]);
    cluster.add_user("bob", USER_ID + 1);
    let role = json!({"command": ["true"], "replicas": 1024});
    let job =
        json!({"job": {"name": "large", "roles": [role]}, "hold": true, "wait_for_nodes": true});
    let submit = |user: &str| {
        let token = format!("Bearer {}", cluster.token(user));
        cluster.rest("/api/v1/jobs", &[("authorization", &token)], Some(&job))
    };
    let (_, refusal) =
        (0..2000).map(|_| submit("alice")).find(|(status, _)| *status != 200).unwrap();

    let (status, answer) = submit("bob");
    assert_eq!(status, 200, "{answer}");
    assert_has!(refusal, "queue_full");
    assert_has!(refusal, "alice's share of the queue is full");

    // A retry is a new job, and an ended job gives its space back.
    let alice = &cluster.alice;
    alice.call(&["cancel", "1", "2"]).ok();
    until("alice has room again", || submit("alice").0 == 200);
    until("a retry is refused", || {
        submit("alice");
        alice.call(&["retry", "1"]).stderr.contains("alice's share of the queue is full")
    });
}
