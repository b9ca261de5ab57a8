//! Decides from a probe which tasks take GPU memory that is not theirs, and which GPUs must be withheld
//! from new tasks. No I/O.

use std::collections::BTreeSet;

use remuda_common::{
    base::{
        ids::{AttemptId, GpuUuid},
        units::Bytes,
    },
    protocol::telemetry::{GpuProcess, ProcessOwner},
};

use super::{Probe, task_usage::RunningTask};

/// A task that uses more GPU memory than it may.
pub struct Excess {
    pub task: RunningTask,
    pub used: Bytes,
}

/// The tasks that are over their share of their own GPU, or that use another job's GPU.
pub fn find_excesses(probe: &Probe, running: &[RunningTask]) -> Vec<Excess> {
    let mut excesses: Vec<_> = running.iter().filter_map(|task| over_share(task, probe)).collect();
    // A task can open the GPUs of its gang's other tasks here, even after another job has got them.
    for reading in &probe.gpus {
        let gpu = &reading.gpu.uuid;
        let Some(holder) = running.iter().find(|task| task.assignment.gpus.contains(gpu)) else {
            continue;
        };
        for process in reading.processes.iter().flatten() {
            if let Some(task) = colocated_task(process, gpu, running)
                && task.assignment.id.job != holder.assignment.id.job
            {
                let used = process.memory_bytes.unwrap_or_default();
                excesses.push(Excess { task: task.clone(), used });
            }
        }
    }
    excesses
}

fn over_share(task: &RunningTask, probe: &Probe) -> Option<Excess> {
    let limit = task.assignment.gpu_memory_limit?;
    let reading = probe.reading(task.assignment.gpus.first()?)?;
    let used = task.use_of(reading).memory_bytes?;
    (used > limit).then(|| Excess { task: task.clone(), used })
}

/// The task of a process, if that task can open this GPU only because another task of its gang had it.
fn colocated_task<'a>(
    process: &GpuProcess,
    gpu: &GpuUuid,
    running: &'a [RunningTask],
) -> Option<&'a RunningTask> {
    let task = running.iter().find(|task| Some(task.assignment.id) == process.attempt)?;
    (task.assignment.is_colocated && !task.assignment.gpus.contains(gpu)).then_some(task)
}

/// Sets `withheld` on each GPU that has a process on it which no task there accounts for. `exited` are
/// the attempts whose containers have exited, some of which may still be listed in `running`.
pub fn withhold_busy_gpus(
    probe: &mut Probe,
    running: &[RunningTask],
    exited: &BTreeSet<AttemptId>,
) {
    for reading in &mut probe.gpus {
        let gpu = &reading.gpu.uuid;
        let holders: Vec<_> =
            running.iter().filter(|task| task.assignment.gpus.contains(gpu)).collect();
        let have_holders_exited = holders.iter().all(|task| exited.contains(&task.assignment.id));
        let reason = |process: &GpuProcess| match process.owner {
            ProcessOwner::Leftover => Some(format!("held by what is left of {process}")),
            ProcessOwner::Outsider => Some(format!("used outside remuda by {process}")),
            // On a GPU that a task holds, an unknown process may well be that task's.
            ProcessOwner::Unknown if holders.is_empty() => Some(format!("used by {process}")),
            ProcessOwner::Task
                if have_holders_exited && colocated_task(process, gpu, running).is_some() =>
            {
                Some(format!("still used by {process}"))
            }
            _ => None,
        };
        reading.gpu.withheld = reading.processes.iter().flatten().find_map(reason);
    }
}
