//! Jobs that follow one another, and changes to jobs.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
};

use remuda_harness::{
    assert_has, until,
    web::{Server, answer},
};
use serde_json::Value;

use crate::{SMALL, cluster, gate, noise};

#[test]
fn a_pipeline_with_a_straggler_runs_from_an_upload_and_comes_back_byte_for_byte() {
    let cluster = cluster(&[0, 0]);
    cluster.apply_policy("classes.default.brakes.initial_cap = 4");
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let data = noise(1, 3_000_000);
    alice.write("raw data.bin", &data);
    alice.write(".gitignore", "ignored\n");
    alice.write("ignored", "");
    alice.write(
        "prepare.sh",
        "test ! -e ignored && mkdir parts && split -d -a 1 -n 4 'raw data.bin' parts/",
    );
    alice.write("sweep.sh", "mkdir out; cp parts/$REMUDA_TASK_INDEX out/part; echo $REMUDA_ATTEMPT > out/attempt
        if [ $REMUDA_TASK_INDEX.$REMUDA_ATTEMPT = 2.1 ]; then echo spoilt > out/part; touch out/of-the-loser; sleep 600; fi");
    alice.write("evaluate.sh", "mkdir model; cat sweep/[0-3]/out/part > model/whole.bin; ln -s /workspace/model/whole.bin model/latest");

    let prepare = alice.submit(&format!("{SMALL} --upload . --outputs parts"), "sh prepare.sh");
    let sweep_flags = format!(
        "{SMALL} --upload . --array 0-3 --speculate --after-ok {prepare} --input job:{prepare} --outputs out"
    );
    let sweep = alice.submit(&sweep_flags, "sh sweep.sh");
    let evaluate = alice.submit(
        &format!(
            "{SMALL} --upload . --after-ok {sweep} --input job:{sweep},to=sweep --outputs model/"
        ),
        "sh evaluate.sh",
    );
    let clean_up = alice.submit(&format!("--after-failed {evaluate}"), "true");
    alice.call(&["wait", &prepare, &sweep, &evaluate]).ok();
    assert_has!(
        alice.call(&["wait", &clean_up]).fails_with(130),
        "its dependency can never be met"
    );

    alice.call(&["fetch", &evaluate, "out/"]).ok();
    assert!(fs::read(alice.directory.join("out/model/latest")).unwrap() == data);
    alice.call(&["fetch", &sweep, "tasks"]).ok();
    assert_eq!(
        [0, 1, 2, 3].map(|index| alice.read(&format!("tasks/{index}/out/attempt"))),
        ["1\n", "1\n", "2\n", "1\n"]
    );
    assert!(!alice.directory.join("tasks/2/out/of-the-loser").exists());
}

#[test]
fn retry_runs_only_the_failed_tasks_from_their_checkpoints() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let script = "[ $REMUDA_TASK_INDEX != 2 ] || cat saved/state || { echo half way > saved/state; exit 3; }";
    alice.run(&format!("{SMALL} --array 0-3 --checkpoint saved"), script).fails_with(3);
    let again = alice.call(&["retry", "1", "--failed"]).ok();
    assert_eq!(alice.call(&["attach", again.trim()]).ok(), "half way\n");
    assert_eq!(alice.show(again.trim())["spec"]["array"], "2");
    assert_has!(
        alice.call(&["retry", again.trim(), "--failed"]).fails_with(2),
        "nothing of job 2 has failed"
    );
}

#[test]
fn an_update_changes_no_gpu_and_jobs_are_held_and_cancelled_by_filter() {
    let cluster = cluster(&[2]);
    cluster.apply_policy("classes.default.max_time = '3d'\nclasses.other = {}");
    let alice = &cluster.alice;
    let size = format!("{SMALL} --gpus 1");
    let running = alice.submit(&format!("{size} --name long --time 1h"), &gate("go"));
    let gpus = alice.until_job(&running, "state", "running")["tasks"][0]["gpus"].take();
    assert_has!(alice.call(&["update", &running, "--time", "4d"]).fails_with(2), "at most 3d");
    alice.call(&["update", &running, "--time", "3d", "--priority", "-2", "--class", "other"]).ok();
    let shown = alice.show(&running);
    assert_eq!(shown["tasks"][0]["gpus"], gpus);
    assert_eq!(shown["spec"]["time_limit_s"], 259_200);
    let real = alice.call(&["exec", &running, "--", "printenv", "REMUDA_GPUS"]).ok();
    assert_eq!(real.trim(), gpus[0]);
    assert_ne!(alice.run(&size, "printenv REMUDA_GPUS").ok(), real);

    let held = ["sweep-a", "sweep-b", "kept"]
        .map(|name| alice.submit(&format!("{size} --hold --name {name}"), "true"));
    let bobs_job = cluster.add_user("bob", 42_421).submit("--hold --name sweep-c", "true");
    alice.call(&["cancel", "--name", "sweep-*", "--state", "pending"]).ok();
    let states = [&held[0], &held[1], &held[2], &bobs_job, &running]
        .map(|job| alice.show(job)["state"].take());
    assert_eq!(states, ["cancelled", "cancelled", "pending", "pending", "running"]);
    assert_has!(alice.call(&["cancel", "--user", "bob"]).fails_with(2), "only bob or an operator");
    alice.call(&["cancel"]).fails_with(2);
    alice.call(&["release", &held[2]]).ok();
    alice.call(&["wait", &held[2]]).ok();
}

#[test]
fn a_webhook_is_called_at_allowed_hosts_only_and_outlasts_a_restart() {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    let mut cluster = cluster(&[0]);
    let server = Server::start(&cluster.runtime, |_| {
        if IS_UP.load(Ordering::Relaxed) {
            answer(200, &[], "")
        } else {
            answer(307, &[("location", "/elsewhere")], "")
        }
    });
    let flags = format!("--webhook {}", server.url("/hook?token=abc"));
    assert_has!(cluster.alice.run(&flags, "true").fails_with(2), "the policy allows no webhook");
    cluster.apply_policy(&format!("webhook_hosts = ['{}']", server.address));
    cluster.alice.run(&flags, "exit 3").fails_with(3);
    let trace = |cluster: &remuda_harness::Cluster| cluster.alice.call(&["trace", "1"]).ok();
    until("the webhook has failed once", || trace(&cluster).contains("answered 307"));

    cluster.coordinator.kill();
    IS_UP.store(true, Ordering::Relaxed);
    cluster.start_coordinator();
    until("the webhook has been called", || {
        trace(&cluster).contains("its webhook has been called")
    });
    let job: Value =
        serde_json::from_slice(&server.bodies_received("/hook").pop().unwrap()).unwrap();
    assert_eq!(job["state"], "failed");
    assert_eq!(job["exit_code"], 3);
    assert!(server.bodies_received("/elsewhere").is_empty() && !trace(&cluster).contains("abc"));
}

#[test]
fn an_admin_submits_as_another_user_and_a_trace_shows_each_step() {
    let cluster = cluster(&[1]);
    let admin = cluster.admin.with_env("OF_THE_ADMIN", "1").on_laptop(&cluster.sandbox);
    admin.write("who.sh", "id -u; echo ${OF_THE_ADMIN:-unset} | tee out");
    assert_eq!(
        admin.run("--user alice --trace --gpus 1 --outputs out", "sh who.sh").ok(),
        "42420\nunset\n"
    );
    assert_eq!(
        cluster
            .admin
            .with_env("OF_THE_ADMIN", "1")
            .run("--user alice", "echo ${OF_THE_ADMIN:-unset}")
            .ok(),
        "unset\n"
    );
    until("the trace is complete", || {
        cluster.alice.call(&["trace", "1"]).ok().contains("the job has ended")
    });
    let trace = cluster.alice.call(&["trace", "1"]).ok();
    for step in [
        "submitted to class",
        "could take it",
        "placed on a",
        "staged the workspace",
        "has started",
        "saved its outputs",
    ] {
        assert_has!(trace, step);
    }
    assert_has!(
        cluster.alice.run("--user root", "true").fails_with(2),
        "only an admin may submit as"
    );
}

#[test]
fn load_plays_a_workload_as_containers() {
    let cluster = cluster(&[0]);
    let task = |kind: &str, count: u32| {
        format!(
            r#"{{"type": "{kind}", "priority": 10, "count": {{"val": {count}}}, "time": {{"val": 60000}}, "max_memory": {{"val": 2048}}, "max_vcores": {{"val": 2}}}}"#
        )
    };
    let workload = format!(
        r#"{{"num_nodes": 2, "nodes_per_rack": 2, "num_jobs": 2, "rand_seed": 1, "workloads": [{{"workload_name": "w", "workload_weight": 1, "queue_name": "q",
            "time_distribution": [{{"time": 1, "weight": 1}}, {{"time": 60, "weight": 0}}],
            "job_classes": [{{"class_name": "c", "user_name": "u", "class_weight": 1, "duration": {{"val": 60}},
            "reservation": {{"val": 0}}, "deadline_factor": {{"val": 10}}, "tasks": [{}, {}]}}]}}]}}"#,
        task("map", 2),
        task("reduce", 1)
    );
    cluster.alice.write("synth.json", workload);
    let outcome = cluster.alice.json(&["load", "synth.json", "--speed", "600", "--shrink", "8"]);
    assert_eq!([&outcome["jobs"], &outcome["tasks"], &outcome["succeeded"]], [2, 6, 2]);
    let [map, reduce] = ["1", "2"].map(|job| cluster.alice.show(job));
    assert_eq!(map["spec"]["roles"][0]["command"][5], "0.100");
    assert!(reduce["started_at"].as_str() >= map["finished_at"].as_str(), "{map}{reduce}");
}
