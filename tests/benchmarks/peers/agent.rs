//! What an agent costs a node that has 8 GPUs and 8 tasks.

use std::{thread::sleep, time::Duration};

use remuda_harness::figures::{cpu_seconds, median, resident_mib, with_children};

use crate::{
    load,
    slurm::Slurm,
    table::{self, Target},
};

const TASKS: usize = 8;
/// A task's GPUs are probed more often in its first minute.
const SETTLING: Duration = Duration::from_secs(65);
const SECONDS: u32 = 120;

pub fn measure() {
    let cluster = load::cluster(&[TASKS as u32]);
    let slurm = Slurm::start();
    load::submit_all(&cluster, &load::users(&cluster, 1), (0..TASKS).map(|_| load::job(1, 1000)));
    load::wait_until(|| load::jobs_that_are(&cluster, "running") == TASKS as u64);
    for slurm in slurm.iter() {
        slurm.start_sleepers(TASKS);
    }
    sleep(SETTLING);

    let sum = |of: fn(u32) -> f64| {
        with_children(cluster.agents["a"].id()).into_iter().map(of).sum::<f64>()
    };
    let before = sum(cpu_seconds);
    let sample = |_| {
        sleep(Duration::from_secs(1));
        sum(resident_mib)
    };
    let memory = median((0..SECONDS).map(sample).collect());
    let percent = 100.0 * (sum(cpu_seconds) - before) / f64::from(SECONDS);
    let beside = ("slurmd", slurm.as_ref().map(|slurm| resident_mib(slurm.slurmd.id())));
    table::ratio(
        "An agent and its probes, with 8 GPUs and 8 tasks",
        " MiB",
        memory,
        beside,
        Target::AtMost(3.0),
    );
    table::alone("Their part of a core", "%", percent, Target::AtMost(1.0));
}
