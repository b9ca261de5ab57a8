//! No GPU is left idle for a size that nobody asked for.

use remuda_harness::{assert_has, until};
use serde_json::{Value, json};

use crate::{SMALL, cluster, gate};

const PRINT_MEMORY_LIMIT: &str =
    "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null; true";

#[track_caller]
fn assert_placed(job: &Value) {
    assert_ne!(job["state"], "pending", "{}", job["reason"]);
}

#[test]
fn a_job_for_whole_nodes_starts_beside_a_small_cpu_job_with_what_is_left() {
    let cluster = cluster(&[2, 2]);
    let alice = &cluster.alice;
    let small = alice.submit("", &gate("go"));
    let small_task = alice.until_job(&small, "state", "running")["tasks"][0].take();
    let nodes = alice.json(&["nodes"]);
    let node = nodes.as_array().unwrap().iter().find(|node| node["name"] == small_task["node"]);
    let node = node.unwrap();

    let wide = alice.submit("--nodes 2 --gpus 2", PRINT_MEMORY_LIMIT);
    assert_placed(&alice.show(&wide));
    alice.call(&["wait", &wide]).ok();

    let tasks = alice.show(&wide)["tasks"].take();
    let task = tasks.as_array().unwrap().iter().find(|task| task["node"] == node["name"]).unwrap();
    let free_cpus = node["cpus_free"].as_f64().unwrap();
    let cpus = task["cpus"].as_f64().unwrap();
    assert!(cpus <= free_cpus && cpus >= free_cpus.floor(), "{cpus} of {free_cpus}");
    let memory = task["memory_bytes"].as_u64().unwrap();
    assert_eq!(memory >> 20, node["memory_free_bytes"].as_u64().unwrap() >> 20);
    let enforced = alice.call(&["logs", &wide, "--task", &task["index"].to_string()]).ok();
    assert_eq!(enforced.trim(), memory.to_string());
    cluster.open_gate("go");
}

#[test]
fn cpu_jobs_with_default_sizes_leave_enough_for_the_idle_gpus() {
    let cluster = cluster(&[2]);
    let alice = &cluster.alice;
    let is_waiting = |job: &String| alice.show(job)["state"] == "pending";
    let waiting = (0..1000).map(|_| alice.submit("", &gate("go"))).find(is_waiting).unwrap();
    let reason = alice.show(&waiting)["reason"].take();

    let on_gpus = [(); 2].map(|()| alice.submit("--gpus 1", &gate("go")));
    for job in &on_gpus {
        assert_placed(&alice.show(job));
    }
    assert_has!(reason, "for its idle GPUs");
    cluster.open_gate("go");
    alice.call(&["wait", &on_gpus[0], &on_gpus[1], &waiting]).ok();
}

#[test]
fn as_many_shares_fit_on_a_gpu_as_its_memory_holds() {
    let cluster = cluster(&[1]);
    let alice = &cluster.alice;
    let third = alice.json(&["gpus"])[0]["memory_bytes"].as_u64().unwrap() / 3;
    let flags = format!("{SMALL} --gpu-memory {third}B");
    let jobs = [(); 3].map(|()| alice.submit(&flags, &gate("go")));
    for job in &jobs {
        assert_placed(&alice.show(job));
    }
    until("all three run", || jobs.iter().all(|job| alice.show(job)["state"] == "running"));
    assert_eq!(alice.json(&["gpus"])[0]["share_free"], 0);
    let one_more = alice.submit(&format!("{SMALL} --gpu-memory 1M"), "true");
    assert_has!(alice.show(&one_more)["reason"], "no part of a GPU free");
    cluster.open_gate("go");
    alice.call(&["wait", &jobs[0], &jobs[1], &jobs[2], &one_more]).ok();

    let token = format!("Bearer {}", cluster.token("alice"));
    let role = json!({"command": ["true"], "gpus": 1.0 / 6.0, "replicas": 6});
    let job = json!({"job": {"name": "sixths", "roles": [role]}});
    let (status, plan) =
        cluster.rest("/api/v1/jobs/plan", &[("authorization", &token)], Some(&job));
    assert_eq!(status, 200, "{plan}");
}
