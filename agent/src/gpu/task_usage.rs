//! The tasks that run, and each one's part of the load on a GPU. No I/O.

use remuda_common::{
    base::{time::Timestamp, units::Bytes},
    protocol::{
        agent::Assignment,
        telemetry::{GpuReading, GpuUse, ProcessOwner},
    },
};

use crate::runtime::ContainerName;

/// An attempt whose container is running.
#[derive(Clone)]
pub struct RunningTask {
    pub assignment: Assignment,
    pub container: ContainerName,
    pub since: Timestamp,
}

impl RunningTask {
    /// This task's part of what is on a GPU. A figure that cannot be attributed is left out.
    pub fn use_of(&self, reading: &GpuReading) -> GpuUse {
        let attempt = Some(self.assignment.id);
        let has_whole_gpu = self.assignment.gpu_share.is_whole();
        let utilization_if_whole = if has_whole_gpu { reading.utilization_percent } else { None };
        let Some(processes) = &reading.processes else {
            return GpuUse { utilization_percent: utilization_if_whole, ..GpuUse::default() };
        };
        let own_processes: Vec<_> =
            processes.iter().filter(|process| process.attempt == attempt).collect();
        let has_company = processes.iter().any(|process| {
            process.attempt != attempt
                && !matches!(process.owner, ProcessOwner::Service | ProcessOwner::Unknown)
        });
        // An unknown process may be this task's, so the task cannot be said to use nothing.
        let has_unknown = processes.iter().any(|process| process.owner == ProcessOwner::Unknown);
        let utilization_percent = match (has_company, has_unknown) {
            (false, false) => reading.utilization_percent,
            (false, true) => utilization_if_whole,
            (true, false) => {
                let each = own_processes.iter().map(|process| process.utilization_percent);
                each.sum::<Option<u32>>().map(|sum| sum.min(100))
            }
            (true, true) => None,
        };
        let memory_bytes = if own_processes.is_empty() && has_unknown {
            None
        } else {
            let sum: Option<Bytes> = own_processes.iter().map(|process| process.memory_bytes).sum();
            sum.filter(|sum| reading.gpu.memory.is_none_or(|total| *sum <= total))
        };
        GpuUse { utilization_percent, memory_bytes, has_company }
    }
}
