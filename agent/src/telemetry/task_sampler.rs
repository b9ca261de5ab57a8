//! Turns the counters of one task's container into rates, and keeps the task's totals on disk.

use std::time::Instant;

use remuda_common::{
    base::units::{Bytes, Cpus},
    protocol::telemetry::{AttemptUsage, GpuUse, TaskSample},
};

use super::meter::Meter;
use crate::{
    base::{Capacity, now},
    gpu::task_usage::RunningTask,
    runtime::ContainerStats,
    state_dir::AttemptDirectory,
};

/// A container's statistics at one moment.
#[derive(Clone, Copy)]
pub struct Counters {
    pub at: Instant,
    pub stats: ContainerStats,
}

/// What is remembered of a task from one sample to the next. Its methods block.
pub struct TaskSampler {
    directory: AttemptDirectory,
    meter: Meter,
    previous: Option<Counters>,
}

impl TaskSampler {
    /// Continues from the totals that an earlier run of the agent has saved.
    pub fn open(directory: AttemptDirectory) -> Self {
        Self { meter: Meter::load(&directory).unwrap_or_default(), directory, previous: None }
    }

    /// Figures that are impossible on a machine of this size are left out.
    pub fn sample(
        &mut self,
        task: &RunningTask,
        counters: Counters,
        on_gpus: Vec<GpuUse>,
        machine: Capacity,
    ) -> AttemptUsage {
        let previous = self.previous.replace(counters);
        // A counter that has gone back gives no rate.
        let per_second = |counter: fn(&ContainerStats) -> Option<u64>| {
            let previous = previous?;
            let increase = counter(&counters.stats)?.checked_sub(counter(&previous.stats)?)?;
            Some(increase as f64 / (counters.at - previous.at).as_secs_f64())
        };
        let cpus =
            per_second(|stats| stats.cpu_nanoseconds).map(|rate| Cpus::from_count(rate / 1e9));
        let to_bytes = |rate: f64| Bytes(rate as u64);
        let sample = TaskSample {
            cpus_used: cpus.filter(|used| used.0 <= 2 * machine.cpus.0),
            memory_used_bytes: counters.stats.memory_used.filter(|used| *used <= machine.memory),
            received_bytes_per_s: per_second(|stats| stats.received_bytes).map(to_bytes),
            sent_bytes_per_s: per_second(|stats| stats.sent_bytes).map(to_bytes),
            on_gpus,
        };
        let id = task.assignment.id;
        self.meter.add(now(), &sample);
        if let Err(error) = self.meter.save(&self.directory) {
            tracing::debug!(attempt = %id, "cannot keep its figures: {error}");
        }
        AttemptUsage {
            job: id.job,
            task: id.task,
            attempt: id.number,
            gpus: task.assignment.gpus.clone(),
            now: sample,
            remaining_work: self.directory.remaining_work(),
            so_far: self.meter.usage.clone(),
        }
    }
}
