//! Processes that use a node's GPUs or memory without going through remuda.

use std::{fs, os::unix::fs::symlink};

use remuda_harness::{Cluster, Process, Setup, assert_has, eventually, until};
use stand_in_nvml::Script;

use crate::{NO_SUCH_PID, SMALL, cluster, cluster_with, gate};

/// Starts a process with this name, as root and outside remuda.
fn start_external(cluster: &Cluster, name: &str) -> Process {
    let program = cluster.sandbox.path(name);
    symlink("/bin/sh", &program).unwrap();
    let mut process = cluster
        .admin
        .other(program.to_str().unwrap(), &["-c", &format!("echo up; {}", gate("never"))]);
    process.until_output("up");
    process
}

#[test]
fn an_external_process_blocks_its_gpu_and_is_left_alone_but_system_services_block_nothing() {
    let cluster = cluster(&[3]);
    let [mut trainer, display, mps, browser] =
        ["trainer", "Xorg", "nvidia-cuda-mps-server", "browser"]
            .map(|name| start_external(&cluster, name));
    let mut script = Script::with_gpus("a", 3);
    script.gpus[0].processes = vec![(trainer.id(), 70 << 30)];
    script.gpus[1].processes = vec![(mps.id(), 1 << 20), (display.id(), 1 << 20)];
    script.gpus[2].drawing = vec![(browser.id(), 1 << 20)];
    cluster.script_gpus("a", &script);

    let withheld = cluster.alice.until_gpu(0, "state", "unavailable");
    assert_eq!(
        withheld["reason"],
        format!("used outside remuda by root (trainer, pid {})", trainer.id())
    );
    assert_eq!(withheld["is_faulty"], false);
    assert_eq!(cluster.alice.run("--gpus 2", "echo $REMUDA_GPUS").ok(), "GPU-a1,GPU-a2\n");
    let all = cluster.alice.submit("--gpus 3", "true");
    assert_has!(cluster.alice.show(&all)["reason"], "root (trainer");
    assert!(!trainer.has_ended());

    script.gpus[2].drawing = vec![(browser.id(), 40 << 30)];
    cluster.script_gpus("a", &script);
    cluster.alice.until_gpu(2, "reason", "root (browser");

    cluster.script_gpus("a", &Script::with_gpus("a", 3));
    cluster.alice.call(&["wait", &all]).ok();
}

#[test]
fn small_desktop_programs_block_no_gpu_even_if_they_compute() {
    let cluster = cluster(&[2]);
    let [files, renderer] = ["nautilus", "blender"].map(|name| start_external(&cluster, name));
    let mut script = Script::with_gpus("a", 2);
    for (gpu, process) in
        script.gpus.iter_mut().zip([(files.id(), 54 << 20), (renderer.id(), 6 << 30)])
    {
        gpu.processes = vec![process];
        gpu.drawing = vec![process];
    }
    cluster.script_gpus("a", &script);
    cluster.alice.until_gpu(1, "reason", "root (blender");
    assert_eq!(cluster.alice.run("--gpus 1", "echo $REMUDA_GPUS").ok(), "GPU-a0\n");
}

#[test]
fn an_external_process_on_a_jobs_gpu_is_reported_and_not_charged_to_it() {
    let cluster = cluster(&[1]);
    let job = cluster.alice.submit(&format!("--gpu-memory 10G {SMALL}"), &gate("go"));
    let job_pid = cluster.pid_of(&job);
    let external = start_external(&cluster, "trainer");
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].processes = vec![(job_pid, 2 << 30), (external.id(), 60 << 30)];
    script.gpus[0].busy = vec![(job_pid, 20), (external.id(), 75)];
    script.gpus[0].utilization = 95;
    cluster.script_gpus("a", &script);

    cluster.alice.until_job(&job, "tasks", "root (trainer");
    let task = eventually("the sample is in", || {
        let task = cluster.alice.json(&["top"])[0].take();
        (task["gpu_memory_used_bytes"].as_u64() > Some(0)).then_some(task)
    });
    assert_eq!([&task["gpu_percent"], &task["gpu_memory_used_bytes"]], [20, 2u64 << 30]);

    script.gpus[0].busy.clear();
    cluster.script_gpus("a", &script);
    until("a busy GPU with no samples for each process gives no reading", || {
        cluster.alice.json(&["top"])[0]["gpu_percent"].is_null()
    });
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &job]).ok();
}

#[test]
fn unknown_pids_and_absurd_readings_fail_no_job_and_do_not_count_as_idle() {
    let cluster = cluster(&[1]);
    cluster.apply_policy(
        "paused = false\nclasses.default.idle = { warn_after = '1s', stop_after = '2s' }",
    );
    let job = cluster.alice.submit(&format!("--gpu-memory 50G {SMALL}"), &gate("go"));
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].processes = vec![(NO_SUCH_PID, 79 << 30), (cluster.pid_of(&job), 1 << 50)];
    script.gpus[0].utilization = 4000;
    cluster.script_gpus("a", &script);
    until("the readings are in", || cluster.alice.json(&["top"])[0]["gpu_percent"].is_null());
    let waiting = cluster.alice.submit("--gpus 1", "true");

    let sampled = || {
        cluster.alice.until_job(&job, "state", "running")["tasks"][0]["used"]["sampled_s"]
            .as_u64()
            .unwrap_or(0)
    };
    let from = sampled();
    until("an idle job would have been stopped twice over", || sampled() > from + 6);

    cluster.script_gpus("a", &Script::with_gpus("a", 1));
    assert_has!(cluster.alice.until_job(&job, "state", "failed")["reason"], "idle");
    cluster.alice.call(&["wait", &waiting]).ok();
}

#[test]
fn memory_that_is_used_outside_remuda_is_not_offered() {
    let setup = Setup {
        subtracts_outside_use: true,
        agent_limits: "reserve_memory = '1M'",
        ..Setup::with_gpus(&[0])
    };
    let cluster = cluster_with(setup);
    let total = cluster.alice.json(&["nodes"])[0]["memory_total_bytes"].as_u64().unwrap();
    // A node reports outside use in steps of 1/32 of its memory.
    let taken = total / 30;
    let disk = cluster.sandbox.small_disk("memory", &(2 * taken).to_string());
    nix::fcntl::posix_fallocate(
        fs::File::create(disk.join("ballast")).unwrap(),
        0,
        taken.cast_signed(),
    )
    .unwrap();

    let node = eventually("the outside use is reported", || {
        let node = cluster.alice.json(&["nodes"])[0].take();
        (node["outside_memory_bytes"].as_u64() >= Some(total / 32)).then_some(node)
    });
    assert_eq!(node["memory_free_bytes"], total - node["outside_memory_bytes"].as_u64().unwrap());
    let whole = cluster.alice.submit(&format!("--memory {}M", total >> 20), "true");
    assert_has!(cluster.alice.show(&whole)["reason"], "outside remuda");
}
