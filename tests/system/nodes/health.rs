//! Faults of GPUs and nodes, and what happens to their jobs.

use std::fs;

use remuda_harness::{Cluster, Setup, assert_has, until};
use serde_json::{Value, json};
use stand_in_nvml::Script;

use crate::{SMALL, cluster, cluster_with, gate, node_with};

fn gpu_states(cluster: &Cluster) -> Vec<Value> {
    cluster
        .alice
        .json(&["gpus"])
        .as_array()
        .unwrap()
        .iter()
        .map(|gpu| gpu["state"].clone())
        .collect()
}

fn running_on_one_gpu(cluster: &Cluster) -> String {
    let script = format!("echo on $REMUDA_GPUS; {}", gate("go"));
    let job = cluster.alice.submit(&format!("--gpus 1 {SMALL}"), &script);
    cluster.alice.until_job(&job, "state", "running");
    job
}

fn until_event(cluster: &Cluster, words: &str) {
    until(words, || cluster.alice.call(&["events", "--node", "a"]).ok().contains(words));
}

#[test]
fn xid_95_quarantines_one_gpu_and_its_job_moves_while_xid_13_quarantines_nothing() {
    let cluster = cluster(&[3]);
    let affected = running_on_one_gpu(&cluster);
    let neighbour = running_on_one_gpu(&cluster);

    cluster.raise_xids("a", &[(1, 13)]);
    cluster.alice.until_job(&neighbour, "tasks", "Xid 13");
    assert_eq!(gpu_states(&cluster), ["allocated", "allocated", "free"]);

    cluster.raise_xids("a", &[(0, 95)]);
    cluster.alice.until_job(&affected, "tasks", "GPU-a2");
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &affected, &neighbour]).ok();
    assert_has!(cluster.alice.call(&["logs", &affected]).ok(), "on GPU-a2");
    let attempts =
        [&affected, &neighbour].map(|job| cluster.alice.show(job)["tasks"][0]["attempt"].take());
    assert_eq!(attempts, [2, 1]);
    assert_eq!(gpu_states(&cluster), ["unavailable", "free", "free"]);
    assert_has!(cluster.alice.call(&["gpus"]).ok(), "quarantined: Xid 95");
    assert_has!(cluster.alice.call(&["status"]).ok(), "Xid 95");
    assert!(cluster.alice.json(&["nodes"])[0]["score"].as_f64() >= Some(0.0));
}

#[test]
fn after_an_xid_that_may_be_severe_the_recovery_action_decides() {
    let cluster = cluster(&[3]);
    let job = running_on_one_gpu(&cluster);
    let mut script = Script::with_gpus("a", 3);
    let reset = 1;
    let drain_and_reset = 4;
    script.gpus[1].recovery_action = reset;
    script.gpus[2].recovery_action = drain_and_reset;
    cluster.script_gpus("a", &script);
    cluster.raise_xids("a", &[(0, 109), (1, 149), (2, 154)]);
    cluster.alice.until_job(&job, "tasks", "Xid 109");
    cluster.alice.until_gpu(1, "reason", "quarantined");
    cluster.alice.until_gpu(2, "reason", "it needs a reset once its jobs have ended");
    assert_eq!(gpu_states(&cluster), ["allocated", "unavailable", "unavailable"]);
}

#[test]
fn a_contained_error_fails_the_job_and_keeps_the_gpu() {
    let cluster = cluster(&[1]);
    let job = running_on_one_gpu(&cluster);
    cluster.raise_xids("a", &[(0, 94)]);
    assert_has!(cluster.alice.until_job(&job, "state", "failed")["reason"], "Xid 94");
    cluster.alice.run("--gpus 1", "true").ok();

    cluster.raise_xids("a", &[(0, 95)]);
    cluster.alice.until_gpu(0, "state", "unavailable");
}

#[test]
fn a_quarantine_survives_restarts_and_renumbered_gpus_until_an_admin_ends_it() {
    let mut cluster = cluster(&[2]);
    cluster.raise_xids("a", &[(0, 48)]);
    cluster.alice.until_gpu(0, "reason", "Xid 48");

    cluster.kill_agent("a");
    cluster.coordinator.kill();
    let mut reversed = Script::with_gpus("a", 2);
    reversed.gpus.reverse();
    cluster.script_gpus("a", &reversed);
    cluster.start_coordinator();
    cluster.start_agent("a");
    assert_has!(cluster.alice.until_gpu(1, "uuid", "GPU-a0")["reason"], "Xid 48");
    let both = cluster.alice.submit("--gpus 2", "true");
    assert_has!(cluster.alice.show(&both)["reason"], "Xid 48");

    assert_has!(cluster.alice.call(&["resume", "a:1"]).fails_with(2), "admin");
    assert_has!(cluster.admin.call(&["resume", "a:7"]).fails_with(2), "a has no GPU `7`");
    cluster.admin.call(&["resume", "a:1"]).ok();
    cluster.alice.call(&["wait", &both]).ok();
}

#[test]
fn an_xid_is_not_lost_while_the_coordinator_is_down() {
    let mut cluster = cluster(&[1]);
    cluster.coordinator.kill();
    cluster.raise_xids("a", &[(0, 79)]);
    let stored = cluster.agent_state("a").join("incidents");
    until("the agent has stored it", || {
        fs::read_to_string(&stored).is_ok_and(|text| text.contains("\"xid\":79"))
    });
    cluster.kill_agent("a");
    cluster.start_agent("a");
    cluster.start_coordinator();
    cluster.alice.until_gpu(0, "reason", "Xid 79");
}

#[test]
fn a_gpu_that_is_gone_after_a_restart_is_reported_as_faulty() {
    let mut cluster = cluster(&[4]);
    cluster.kill_agent("a");
    cluster.script_gpus("a", &Script::with_gpus("a", 3));
    cluster.start_agent("a");
    assert_eq!(cluster.alice.until_gpu(3, "reason", "no longer lists it")["is_faulty"], true);
    assert_has!(cluster.alice.json(&["status"])["problems"], "no longer lists it");
    let wide = cluster.alice.submit("--gpus 4", "true");
    assert_has!(cluster.alice.show(&wide)["reason"], "has 3 GPUs working");

    cluster.admin.call(&["resume", "a"]).ok();
    assert_eq!(gpu_states(&cluster), ["free"; 3]);
}

#[test]
fn mig_slices_count_as_gpus_and_a_fault_of_their_card_affects_all() {
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].slices = Some(7);
    let cluster = node_with(script, "");
    assert_eq!(gpu_states(&cluster), ["free"; 7]);
    assert_eq!(cluster.alice.run("--gpus 1g.10gb:1", "echo $REMUDA_GPUS").ok(), "MIG-a0-0\n");

    cluster.raise_xids("a", &[(0, 48)]);
    cluster.alice.until_gpu(0, "reason", "Xid 48");
    assert_eq!(gpu_states(&cluster), ["unavailable"; 7]);
}

#[test]
fn a_gpu_is_offered_only_once_its_fabric_is_ready() {
    let in_progress = 2;
    let completed = 3;
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].fabric_state = in_progress;
    let cluster = node_with(script.clone(), "");
    let job = cluster.alice.submit("--gpus 1", "true");
    assert_has!(cluster.alice.show(&job)["reason"], "fabric is not ready");

    script.gpus[0].fabric_state = completed;
    cluster.script_gpus("a", &script);
    cluster.alice.call(&["wait", &job]).ok();
}

#[test]
fn every_xid_is_kept_and_the_worst_decides() {
    let cluster = cluster(&[1]);
    cluster.raise_xids("a", &[(0, 62), (0, 45)]);
    until_event(&cluster, "Xid 45");
    until_event(&cluster, "Xid 62");
    assert_has!(cluster.alice.json(&["gpus"])[0]["reason"], "quarantined: Xid 62");
}

#[test]
fn the_job_of_a_gpu_that_vanishes_without_an_xid_moves_to_another() {
    let cluster = cluster(&[2]);
    let job = running_on_one_gpu(&cluster);
    let mut script = Script::with_gpus("a", 2);
    script.gpus.remove(0);
    cluster.script_gpus("a", &script);
    cluster.alice.until_job(&job, "tasks", "GPU-a1");
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &job]).ok();
    until_event(&cluster, "it has vanished [GPU-a0]");
}

#[test]
fn memory_errors_quarantine_up_to_the_cap_and_a_throttled_gpu_is_used_last() {
    let mut script = Script::with_gpus("a", 4);
    let too_hot = 0x40;
    script.gpus[0].throttle_reasons = too_hot;
    script.gpus[1].uncorrected_errors = 5;
    let cluster = node_with(script.clone(), "");
    cluster.alice.until_gpu(0, "reason", "throttled");
    let allocated_gpu = || cluster.alice.run("--gpus 1", "echo $REMUDA_GPUS").ok();
    assert_eq!(
        allocated_gpu(),
        "GPU-a1\n",
        "errors from before it was first seen count for nothing"
    );

    script.gpus[1].uncorrected_errors += 1;
    cluster.script_gpus("a", &script);
    cluster.alice.until_gpu(1, "reason", "quarantined: an uncorrectable ECC error");
    cluster.raise_xids("a", &[(2, 48)]);
    assert_eq!(cluster.alice.until_gpu(2, "reason", "used last")["state"], "free");
    assert_eq!(allocated_gpu(), "GPU-a3\n");

    script.gpus[3].has_failed_remap = true;
    cluster.script_gpus("a", &script);
    assert_has!(cluster.alice.until_gpu(3, "state", "unavailable")["reason"], "row remapping");
}

#[test]
fn a_failing_health_script_blocks_new_jobs_and_spares_running_ones() {
    let directory = tempfile::tempdir().unwrap();
    let flag = directory.path().join("broken");
    let agent_keys = format!(
        "check = {{ every = '1s', command = 'if [ -e {} ]; then echo no scratch on $REMUDA_NODE; exit 1; fi' }}\n",
        flag.display()
    );
    let cluster = cluster_with(Setup { agent_keys, ..Setup::with_gpus(&[2]) });
    let running = running_on_one_gpu(&cluster);
    fs::write(&flag, "").unwrap();
    assert_has!(
        cluster.alice.until_node("state", "faulty")["reason"],
        "its check failed: no scratch on a"
    );
    let waiting = cluster.alice.submit(SMALL, "true");
    assert_has!(cluster.alice.show(&waiting)["reason"], "no scratch");

    fs::remove_file(&flag).unwrap();
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &running, &waiting]).ok();
}

#[test]
fn a_gpu_is_held_until_a_killed_jobs_processes_have_left_it() {
    let cluster = cluster(&[1]);
    let job = running_on_one_gpu(&cluster);
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].processes = vec![(cluster.pid_of(&job), 1 << 30)];
    cluster.script_gpus("a", &script);
    cluster.alice.until_job(&job, "tasks", "\"peak_gpu_memory_bytes\":1073741824");
    let next = cluster.alice.submit("--gpus 1", "true");

    cluster.alice.call(&["cancel", "--kill", &job]).ok();
    cluster.alice.until_job(&job, "state", "cancelled");
    assert_has!(cluster.alice.json(&["gpus"])[0]["reason"], format!("what is left of job {job}"));
    assert_eq!(cluster.alice.show(&next)["state"], "pending");

    cluster.script_gpus("a", &Script::with_gpus("a", 1));
    cluster.alice.call(&["wait", &next]).ok();
}

#[test]
fn a_job_that_leaves_stuck_processes_on_each_node_is_held() {
    let cluster = cluster(&[1, 1, 1]);
    cluster.apply_policy("health.hold_after = 2");
    let script = "until [ -e end-$REMUDA_GPUS ]; do sleep 0.05; done; exit 1";
    let job = cluster.alice.submit("--gpus 1 --retries 9 --retry-delay 0s", script);
    for attempt in 1..=2 {
        let task =
            cluster.alice.until_job(&job, "tasks", &format!("\"attempt\":{attempt}"))["tasks"][0]
                .take();
        let node = task["node"].as_str().unwrap();
        let mut script = Script::with_gpus(node, 1);
        script.gpus[0].processes = vec![(cluster.pid_of(&job), 1 << 30)];
        cluster.script_gpus(node, &script);
        cluster.alice.until_job(&job, "tasks", "\"peak_gpu_memory_bytes\":1073741824");
        cluster.open_gate(&format!("end-GPU-{node}0"));
    }
    let held = cluster.alice.until_job(&job, "state", "pending");
    assert_has!(held["reason"], "held");
    assert_eq!(held["tasks"][0]["attempt"], 2);
    assert_eq!(
        cluster.alice.json(&["status"])["gpus"],
        json!({ "free": 1, "allocated": 0, "unavailable": 2 })
    );
}

#[test]
fn errors_from_while_the_agent_was_down_count_and_a_driver_that_lists_nothing_quarantines_nothing()
{
    let mut cluster = cluster(&[2]);
    let job = running_on_one_gpu(&cluster);
    cluster.script_gpus("a", &Script::default());
    cluster.alice.until_node("reason", "finds no GPU");

    cluster.kill_agent("a");
    let mut script = Script::with_gpus("a", 2);
    script.gpus[1].uncorrected_errors = 3;
    cluster.script_gpus("a", &script);
    cluster.start_agent("a");
    cluster.alice.until_gpu(1, "reason", "uncorrectable");
    cluster.alice.until_gpu(0, "state", "allocated");
    assert_eq!(cluster.alice.until_job(&job, "state", "running")["tasks"][0]["attempt"], 1);
}
