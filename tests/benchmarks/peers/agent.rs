//! The memory and CPU that an agent uses on a node with 8 GPUs and 8 tasks.

use std::{thread::sleep, time::Duration};

use remuda_harness::{
    Cluster, Setup,
    figures::{cpu_seconds, median, resident_mib, with_children},
};

use crate::{load, slurm::Slurm, table};

const TASKS: u32 = 8;
/// The agent probes a task's GPUs more often in the task's first minute, which is left out.
const WARM_UP: Duration = Duration::from_secs(65);
const MEASURED_SECONDS: u32 = 120;

pub fn measure() {
    // The proxy strips the requests for GPUs, which this machine's Docker may refuse.
    let setup = Setup { bypasses_docker_proxy: false, ..load::setup(&[TASKS]) };
    let cluster = Cluster::start(crate::sandbox(), setup);
    let slurm = Slurm::start();
    load::submit_all(&cluster, &load::users(&cluster, 1), (0..TASKS).map(|_| load::job(1, 1000)));
    load::wait_until(|| load::count_jobs(&cluster, "running") == u64::from(TASKS));
    if let Some(slurm) = &slurm {
        slurm.start_sleepers(TASKS);
    }
    sleep(WARM_UP);

    let of_agent_and_probes = |figure: fn(u32) -> f64| {
        with_children(cluster.agents["a"].id()).into_iter().map(figure).sum::<f64>()
    };
    let cpu_before = of_agent_and_probes(cpu_seconds);
    let mut memory = Vec::new();
    for _ in 0..MEASURED_SECONDS {
        sleep(Duration::from_secs(1));
        memory.push(of_agent_and_probes(resident_mib));
    }
    let cpu_used = of_agent_and_probes(cpu_seconds) - cpu_before;

    let slurmd_memory = slurm.as_ref().map(|slurm| resident_mib(slurm.slurmd.id()));
    let measure = "Memory of an agent and its probes, with 8 GPUs and 8 tasks";
    table::compared(measure, " MiB", median(memory), "slurmd", slurmd_memory);
    table::alone("Their share of a core", "%", 100.0 * cpu_used / f64::from(MEASURED_SECONDS));
}
