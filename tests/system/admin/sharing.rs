//! Policies, preemption, bookings and usage, in real containers.

use std::fs;

use remuda_harness::{USER_ID, assert_has, docker, until};
use serde_json::{Value, json};

use crate::{cluster, gate};

/// A script that counts steps from its checkpoint on, and saves the checkpoint on SIGUSR1.
const TRAINER: &str = r#"
    file=step-$REMUDA_JOB_ID; step=$(cat $file 2>/dev/null || echo 0)
    trap 'echo $step > $file; echo saved at $step; cat $REMUDA_WARNING_FILE >&2; exit 0' USR1
    echo attempt $REMUDA_ATTEMPT from $step
    until [ -e done ]; do step=$((step + 1)); sleep 0.05; done"#;

#[test]
fn victims_save_a_checkpoint_for_a_second_class_and_later_resume_from_it() {
    let mut cluster = cluster(&[2]);
    let alice = cluster.alice.clone();
    let bob = cluster.add_user("bob", USER_ID + 1);
    cluster.apply_policy("preempt = 'share'\nmin_run = '1s'\nclasses.vision.users = ['alice']\nclasses.speech = { users = ['bob'], weight = 10000 }");
    let mut attached =
        alice.script("run", "--gpus 1 --cpus 0.1 --memory 64M --signal USR1 --output out", TRAINER);
    attached.until_output("attempt 1 from 0");
    let second = alice.submit("--gpus 1 --cpus 0.1 --memory 64M --signal usr1", TRAINER);
    alice.until_log(&second, "attempt 1 from 0");

    let bobs_jobs = [(); 2].map(|()| bob.submit("--gpus 1 --cpus 0.1 --memory 64M", &gate("go")));
    bob.until_job(&bobs_jobs[0], "state", "running");
    assert_eq!(alice.json(&["classes"])[0]["entitled_gpus"], json!(1.98));
    cluster.admin.call(&["policy", "set", "classes.speech.priority", "1"]).ok();
    bob.until_job(&bobs_jobs[1], "state", "running");
    assert_has!(alice.show(&second)["reason"], "preempted for job");
    cluster.coordinator.kill();
    cluster.start_coordinator();

    cluster.open_gate("go");
    attached.until_output("attempt 2 from");
    alice.until_log(&second, "attempt 2 from");
    cluster.open_gate("done");
    let outcome = attached.finish();
    assert_has!(outcome.stderr, r#""cause":"preempted""#);
    let saved = |job: &str| -> u32 {
        let text = fs::read_to_string(cluster.shared(&format!("step-{job}"))).unwrap();
        text.trim().parse().unwrap()
    };
    let expected_log = |step| format!("attempt 1 from 0\nsaved at {step}\nattempt 2 from {step}\n");
    assert_eq!(outcome.ok(), expected_log(saved("1")));
    alice.call(&["wait", &second]).ok();
    assert_eq!(alice.call(&["logs", &second]).ok(), expected_log(saved(&second)));
    assert!(saved("1") > 0);
    assert_eq!(alice.show("1")["preemptions"], 1);
    assert_eq!(fs::read_to_string(cluster.shared("out")).unwrap().matches("attempt").count(), 2);
    let usage = alice.json(&["usage", "--by", "class"]);
    assert!(
        usage[1]["class"] == "vision" && usage[1]["preempted_gpu_hours"].as_f64() > Some(0.0),
        "{usage}"
    );
}

/// The script acts like torchrun: it passes the signal on, and kills a worker that is late.
#[test]
fn a_worker_has_the_whole_grace_period_to_save() {
    let cluster = cluster(&[1]);
    let script = r#"
        sh -c 'trap "sleep 33; touch saved; exit" TERM; echo ready; while :; do sleep 0.1; done' & worker=$!
        trap 'kill $worker; (sleep ${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-30}; kill -9 $worker) & wait $worker; exit' TERM
        wait"#;
    let victim = cluster.alice.submit("--gpus 1 --opportunistic --grace 2m", script);
    cluster.alice.until_log(&victim, "ready");
    cluster.alice.run("--gpus 1", "test -e saved").ok();
}

#[test]
fn a_policy_is_tried_refused_whole_changed_and_kept_across_a_restart() {
    let mut cluster = cluster(&[1]);
    let admin = cluster.admin.clone();
    let alice = cluster.alice.clone();
    cluster.apply_policy("min_run = 0\n[classes.default]\nenforce_memory = false\n[classes.urgent]\n[classes.closed]\nusers = ['nobody']");
    let low = alice.submit("--gpus 1", &gate("go"));
    alice.until_job(&low, "state", "running");
    let container = &cluster.sandbox.containers()[0];
    let memory_limit = docker(&["inspect", "--format", "{{.HostConfig.Memory}}", container]);
    assert_eq!(memory_limit.trim(), "0");
    let high = alice.submit("--gpus 1 --class urgent", "true");
    assert_has!(
        alice.run("--class closed", "true").fails_with(2),
        "alice may use: default, urgent"
    );

    let before = admin.call(&["policy", "show"]).ok();
    fs::write(
        cluster.shared("new.toml"),
        "min_run = 0\n[classes.default]\n[classes.urgent]\npriority = 1",
    )
    .unwrap();
    let effect = admin.json(&["policy", "apply", "new.toml", "--dry-run"]);
    assert_eq!([&effect["start"], &effect["preempt"]], [&json!([2]), &json!([1])]);
    assert_has!(alice.call(&["policy", "apply", "new.toml"]).fails_with(2), "only an admin");
    for (text, printed) in [
        ("[classes.urgent]\nweight = 0", "bad.toml: line 2"),
        ("\n", "the policy is empty"),
        ("# The lab's policy\n", "the policy is empty"),
        ("[classes.default]", "class urgent cannot be removed: it has jobs 2"),
    ] {
        fs::write(cluster.shared("bad.toml"), text).unwrap();
        assert_has!(admin.call(&["policy", "apply", "bad.toml"]).fails_with(2), printed);
    }
    cluster.coordinator.kill();
    cluster.start_coordinator();
    assert_eq!(alice.call(&["policy", "show"]).ok(), before);
    assert_eq!(alice.show(&low)["preemptions"], 0);

    admin.call(&["policy", "set", "paused", "true"]).ok();
    cluster.open_gate("go");
    alice.call(&["wait", &low]).ok();
    assert_eq!(alice.show(&high)["reason"], "the scheduler is paused");
    admin.call(&["policy", "set", "paused", "false"]).ok();
    alice.call(&["wait", &high]).ok();
}

#[test]
fn a_booking_keeps_its_node_for_its_owner_and_is_charged_for_all_of_it() {
    let cluster = cluster(&[2]);
    let alice = &cluster.alice;
    cluster.apply_policy("[classes.default]\n[classes.booked]\npolicy = 'reserve'");
    let booking =
        alice.json(&["reserve", "create", "--time", "1h", "--", "printenv", "REMUDA_GPUS"]);
    alice.call(&["wait", &booking["job"].to_string()]).ok();
    assert_eq!(alice.call(&["logs", "1"]).ok(), "GPU-a0,GPU-a1\n");
    let outside = alice.submit("--gpus 1", "true");
    assert_has!(alice.show(&outside)["reason"], "a is in booking 1");
    alice.run("--booking 1 --gpus 1", "true").ok();
    assert_eq!(alice.json(&["reserve", "list"])[0]["nodes"], json!(["a"]));

    let charged = alice.json(&["usage", "--by", "job"]);
    assert!(charged.as_array().unwrap().len() == 1 && charged[0]["booking"] == 1, "{charged}");
    alice.call(&["reserve", "cancel", "1"]).ok();
    alice.call(&["wait", &outside]).ok();
}

#[test]
fn usage_counts_what_is_held_and_its_csv_keeps_names_as_text() {
    let cluster = cluster(&[2]);
    let alice = &cluster.alice;
    for name in ["=1+1", "007"] {
        alice.run(&format!("--gpus 2 --name {name}"), "sleep 1").ok();
    }
    let hours = |rows: Value| {
        rows.as_array().unwrap().iter().map(|row| row["gpu_hours"].as_f64().unwrap()).sum::<f64>()
    };
    let by_user = hours(alice.json(&["usage", "--since", "1h"]));
    assert!(by_user >= 4.0 / 3600.0);
    until("the history has both jobs", || {
        cluster.admin.json(&["simulate", "replay", "--history", "1h"])["jobs"] == 2
    });
    assert!((hours(alice.json(&["usage", "--by", "job"])) - by_user).abs() < 1e-9);
    assert_eq!(alice.json(&["usage", "--until", "1h"]), json!([]));
    let csv = alice.call(&["usage", "--by", "job", "--csv"]).ok();
    assert_has!(csv, r#"1,"","'=1+1","alice","default",0.0"#);
    assert_has!(csv, r#""'007""#);
}
