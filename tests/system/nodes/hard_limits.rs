//! The driver's job_pid limit on the GPU memory of a fraction.

use std::fs;

use remuda_harness::{Cluster, assert_has};
use stand_in_nvml::{LIMITS_SUFFIX, MemoryLimit, Script, UNKNOWN};

use crate::{SMALL, gate, node_with};

/// Two GPUs, of which only the first supports a memory limit.
fn mixed_gpus() -> Script {
    let mut script = Script::with_gpus("a", 2);
    script.gpus[0].has_memory_limits = true;
    script
}

/// The limits that the agent has set through the stand-in NVML.
fn limits_set(cluster: &Cluster) -> Vec<MemoryLimit> {
    let file = cluster.sandbox.path(&format!("a.gpus{LIMITS_SUFFIX}"));
    let lines = fs::read_to_string(file).unwrap_or_default();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_fraction_gets_the_drivers_limit_before_its_command_starts() {
    let cluster = node_with(mixed_gpus(), "");
    let table = cluster.alice.call(&["gpus"]).ok();
    let [_, first, second] = <[_; 3]>::try_from(table.lines().collect::<Vec<_>>()).unwrap();
    assert_has!(first, "driver");
    assert_has!(second, "watchdog");

    let job = cluster
        .alice
        .submit(&format!("--gpu-memory 20G {SMALL}"), &format!("echo up; {}", gate("go")));
    cluster.alice.until_log(&job, "up");
    let [limit] = <[_; 1]>::try_from(limits_set(&cluster)).unwrap();
    assert_eq!((limit.gpu.as_str(), limit.hard), ("GPU-a0", 20 << 30));
    let members = fs::read_to_string(format!("{}/cgroup.procs", limit.cgroup)).unwrap();
    let job_pid = cluster.pid_of(&job);
    assert!(members.lines().any(|pid| pid == job_pid.to_string()), "{members}");

    let mut script = mixed_gpus();
    script.gpus[0].processes = vec![(job_pid, 30 << 30)];
    cluster.script_gpus("a", &script);
    let stopped = cluster.alice.until_job(&job, "state", "failed");
    assert_has!(stopped["reason"], "stopped for using 30 GiB");

    cluster.script_gpus("a", &mixed_gpus());
    cluster.alice.run("--gpus 2", "true").ok();
    assert_eq!(limits_set(&cluster).len(), 1, "a whole GPU needs no limit");
}

#[test]
fn where_the_driver_refuses_the_limit_the_job_runs_and_the_node_says_so() {
    let mut script = mixed_gpus();
    script.gpus[0].failing.insert("nvmlDeviceSetMemoryLimits_v1".into(), UNKNOWN);
    let cluster = node_with(script, "");
    cluster.alice.run(&format!("--gpus 0.5 {SMALL}"), "true").ok();
    cluster.alice.until_node("warnings", "only the watchdog limits GPU memory");
    cluster.alice.until_gpu(0, "has_hard_limit", "false");
}
