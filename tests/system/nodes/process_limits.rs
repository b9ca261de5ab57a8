//! No job can fill the node's process table.

use std::fs;

use remuda_harness::{Setup, assert_has};

use crate::{SMALL, cluster, cluster_with, gate};

fn kernel_setting(name: &str) -> u64 {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap().trim().parse().unwrap()
}

#[test]
fn by_default_a_task_gets_a_part_of_the_process_table_that_grows_with_its_size() {
    let cluster = cluster(&[0]);
    let [small, whole_node] = [SMALL, "--exclusive"].map(|flags| {
        let script = "cd /sys/fs/cgroup; cat pids/pids.max 2>/dev/null || cat pids.max";
        let limit = cluster.alice.run(flags, script).ok();
        limit.trim().parse::<u64>().unwrap_or_else(|_| panic!("the limit is {limit}"))
    });
    let table = kernel_setting("pid_max").min(kernel_setting("threads-max"));
    assert!(small < whole_node / 8, "{small} and {whole_node}");
    assert!((table / 3..=table / 4 * 3).contains(&whole_node), "{whole_node} of {table}");
}

/// Starts up to 400 threads, and prints how many it got.
const THREADS: &str = "
import threading, time
started = 0
try:
    while started < 400:
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
        started += 1
finally:
    print('threads', started, flush=True)
";

#[test]
fn a_job_that_reaches_its_limit_is_told_so() {
    let cluster = cluster_with(Setup { agent_limits: "processes = 150", ..Setup::with_gpus(&[0]) });
    let alice = &cluster.alice;
    alice.write("threads.py", THREADS);
    let told = "reached its limit of 116 processes and threads";
    assert_has!(alice.run("--exclusive", "/usr/bin/python3 threads.py").fails_with(1), told);

    // A job that goes on is told while it runs, and only once.
    let script = format!("/usr/bin/python3 threads.py; {}", gate("go"));
    let mut run = alice.script("run", "--exclusive", &script);
    run.until_output(told);
    cluster.open_gate("go");
    assert_eq!(run.finish().stderr.matches(told).count(), 1);
    assert_eq!(alice.run("--exclusive", "true").stderr, "");
}
