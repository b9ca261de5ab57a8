//! Measuring what tasks really use, and acting on those measurements.

use remuda_harness::{Image, assert_has, eventually, until};
use serde_json::Value;
use stand_in_nvml::Script;

use crate::{SMALL, cluster, gate};

/// A script that holds this many MB for 4 s. It exits with 0 even if the holding process is killed.
fn hold_memory(megabytes: u32) -> String {
    format!(
        "/usr/bin/python3 -c 'import time; kept = b\"x\" * {megabytes}_000_000; time.sleep(4)'; true"
    )
}

#[test]
fn usage_is_shown_live_rated_accounted_and_used_for_predictions() {
    let cluster = cluster(&[4]);
    let alice = &cluster.alice;
    let flags = "--name train --gpus 4 --cpus 0.3 --memory 256M";
    let predict = || {
        alice.json(
            &[&["predict"], &flags.split(' ').collect::<Vec<_>>()[..], &["--", "true"]].concat(),
        )
    };
    let without_history = predict();
    assert_eq!(without_history["basis"], "nothing");
    assert_eq!(without_history["total_s"], Value::Null);

    let job = alice.submit(flags, "until [ -e go ]; do :; done");
    let mut script = Script::with_gpus("a", 4);
    script.gpus[0].processes = vec![(cluster.pid_of(&job), 3 << 30)];
    script.gpus[0].utilization = 94;
    cluster.script_gpus("a", &script);
    let task = eventually("all is measured", || {
        let task = alice.json(&["top", &job])[0].take();
        (task["gpu_percent"] == 25 && task["cpus_used"].as_f64() > Some(0.05)).then_some(task)
    });
    assert_eq!(task["gpu_memory_used_bytes"], 3u64 << 30);
    assert_has!(alice.call(&["top"]).ok(), "25%   3 GiB");

    alice.until_job(&job, "verdicts", "asked for 4 GPUs and used 1");
    let points = cluster.get(&format!("jobs/{job}/usage"))[0]["points"].take();
    assert_eq!(points.as_array().unwrap().last().unwrap()["gpu_percent"], 25);
    let pool = cluster.get("pools/usage")[0]["points"].as_array().unwrap().last().unwrap().clone();
    assert_eq!(
        [&pool["held"]["gpus"], &pool["gpus_used"]].map(Value::as_f64),
        [Some(4.0), Some(1.0)]
    );

    cluster.open_gate("go");
    alice.call(&["wait", &job]).ok();
    let shown = alice.call(&["show", &job]).ok();
    assert_has!(shown, "asked for 4 GPUs and used 1");
    assert_has!(shown, "3 GiB            94%");
    let usage = alice.json(&["usage"])[0].take();
    let [held, measured, used] = ["gpu_hours", "measured_gpu_hours", "used_gpu_hours"]
        .map(|key| usage[key].as_f64().unwrap());
    assert!(measured <= held && (0.15..=0.25).contains(&(used / measured)), "{usage}");

    let prediction = predict();
    let gpu_memory = &prediction["roles"][0]["gpu_memory_bytes"];
    assert_eq!(gpu_memory["likely"].as_f64(), Some(f64::from(3u32 << 30)));
    assert_eq!(gpu_memory["runs"], 1);
    assert!(prediction["total_s"]["likely"].as_f64() >= Some(30.0), "{prediction}");
    assert_has!(alice.call(&["predict", "--name", "train", "--", "true"]).ok(), "3 GiB to 3 GiB");
}

#[test]
fn a_task_on_a_network_of_its_own_has_its_traffic_measured() {
    let cluster = cluster(&[0]);
    let image = Image::of(&["/bin/sh", "/bin/sleep"], &[]);
    cluster.alice.submit(&format!("--image {} {SMALL}", image.name), "sleep 100");
    let network =
        eventually("the container is created", || cluster.docker.creates().pop())["HostConfig"]["NetworkMode"]
            .take();
    let task = eventually("the task has rates", || {
        cluster.alice.json(&["top"]).get(0).filter(|task| task["cpus_used"].is_number()).cloned()
    });
    assert_eq!(task["received_bytes_per_s"].is_number(), network != "host", "{network}: {task}");
}

#[test]
fn a_task_over_its_gpu_memory_is_stopped_and_its_neighbour_is_not() {
    let cluster = cluster(&[1]);
    let submit = || cluster.alice.submit(&format!("--gpu-memory 10G {SMALL}"), &gate("go"));
    let greedy = submit();
    let modest = submit();
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].processes =
        vec![(cluster.pid_of(&greedy), 14 << 30), (cluster.pid_of(&modest), 9 << 30)];
    cluster.script_gpus("a", &script);

    let reason = cluster.alice.until_job(&greedy, "state", "failed")["reason"].take();
    assert_has!(reason, "14 GiB");
    assert_has!(reason, "10 GiB");
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &modest]).ok();
}

#[test]
fn automatic_memory_follows_the_last_run_and_grows_after_running_out() {
    let cluster = cluster(&[0]);
    let run = |megabytes| {
        let job = cluster.alice.submit("--name load --memory auto", &hold_memory(megabytes));
        cluster.alice.call(&["wait", &job]).ok();
        cluster.alice.show(&job)["tasks"][0].take()
    };
    assert!(run(60)["used"]["peak_memory_bytes"].as_u64() > Some(60_000_000));
    let larger = run(170);
    assert_eq!([&larger["attempt"], &larger["memory_bytes"]], [2, 256 << 20]);
}

#[test]
fn the_next_job_starts_once_the_previous_one_has_stopped_using_their_gpu() {
    let cluster = cluster(&[1]);
    cluster.apply_policy("classes.default.packing.overlap = true");
    let alice = &cluster.alice;
    let flags = format!("--name step --gpus 1 {SMALL}");
    let keep_busy = |job: &str, utilization: u32| {
        let mut script = Script::with_gpus("a", 1);
        script.gpus[0].processes = vec![(cluster.pid_of(job), 1 << 30)];
        script.gpus[0].utilization = utilization;
        cluster.script_gpus("a", &script);
        until("the utilisation is reported", || {
            alice.json(&["top", job])[0]["gpu_percent"] == utilization
        });
    };
    let first = alice.submit(&flags, &gate("first"));
    keep_busy(&first, 90);
    keep_busy(&first, 0);
    until("the first job has been idle for a while", || {
        alice.show(&first)["tasks"][0]["used"]["after_busy_s"].as_u64() >= Some(6)
    });
    cluster.script_gpus("a", &Script::with_gpus("a", 1));
    cluster.open_gate("first");
    alice.call(&["wait", &first]).ok();

    let [second, third] = ["second", "third"].map(|name| alice.submit(&flags, &gate(name)));
    keep_busy(&second, 90);
    assert_eq!(alice.show(&third)["state"], "starting");
    assert_eq!(cluster.docker.creates().len(), 2);
    keep_busy(&second, 0);
    alice.until_job(&third, "state", "running");
    assert_eq!(alice.show(&second)["state"], "running");
}
