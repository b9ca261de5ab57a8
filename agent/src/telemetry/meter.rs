//! Sums a task's samples up into its resource usage.

use std::{collections::BTreeSet, fs, io};

use remuda_common::{
    base::{
        time::Timestamp,
        units::{Bytes, Seconds},
    },
    job::resource_usage::{BUSY_ABOVE_PERCENT, ResourceUsage},
    protocol::telemetry::TaskSample,
};
use serde::{Deserialize, Serialize};

use crate::state_dir::AttemptDirectory;

/// A longer gap between samples, as when the agent was stopped, does not count as measured time.
const MAX_STEP: Seconds = Seconds::minutes(5);

/// The running totals of one attempt.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Meter {
    #[serde(rename = "footprint")]
    pub usage: ResourceUsage,
    /// The times of the first and the latest sample.
    sampled: Option<[Timestamp; 2]>,
    /// The times of the first and the latest sample in which a GPU was busy.
    busy: Option<[Timestamp; 2]>,
    /// The positions, among the task's GPUs, of those whose utilisation has been read.
    gpus_read: BTreeSet<usize>,
    /// The positions of the GPUs that have been busy.
    gpus_used: BTreeSet<usize>,
    received: Bytes,
    received_over_ms: u64,
}

fn extended(span: Option<[Timestamp; 2]>, to: Timestamp) -> [Timestamp; 2] {
    [span.map_or(to, |[first, _]| first), to]
}

impl Meter {
    /// Returns `None` if the attempt has not been sampled, or a crash has damaged the file. This blocks.
    pub fn load(directory: &AttemptDirectory) -> Option<Self> {
        serde_json::from_slice(&fs::read(directory.usage_file()).ok()?).ok()
    }

    /// This blocks.
    pub fn save(&self, directory: &AttemptDirectory) -> io::Result<()> {
        let temporary = directory.usage_file().with_extension("new");
        fs::write(&temporary, serde_json::to_vec(self)?)?;
        fs::rename(temporary, directory.usage_file())
    }

    pub fn add(&mut self, at: Timestamp, sample: &TaskSample) {
        let step = self
            .sampled
            .map(|[_, latest]| at.since(latest))
            .filter(|step| *step <= MAX_STEP.duration());
        let step_ms = step.map_or(0, |step| step.as_millis() as u64);
        let used = &mut self.usage;
        used.peak_cpus = used.peak_cpus.max(sample.cpus_used);
        used.peak_memory_bytes = used.peak_memory_bytes.max(sample.memory_used_bytes);
        if let Some(rate) = sample.received_bytes_per_s {
            self.received += rate.share(step_ms, 1000);
            self.received_over_ms += step_ms;
            used.mean_received_bytes_per_s =
                Some(self.received.share(1000, self.received_over_ms.max(1)));
        }
        for (position, gpu) in sample.on_gpus.iter().enumerate() {
            used.peak_gpu_memory_bytes = used.peak_gpu_memory_bytes.max(gpu.memory_bytes);
            used.had_company |= gpu.has_company;
            let Some(percent) = gpu.utilization_percent else { continue };
            used.peak_gpu_percent = used.peak_gpu_percent.max(Some(percent));
            used.measured_gpu_ms += step_ms;
            used.used_gpu_ms += step_ms * u64::from(percent) / 100;
            self.gpus_read.insert(position);
            if percent > BUSY_ABOVE_PERCENT {
                self.gpus_used.insert(position);
                self.busy = Some(extended(self.busy, at));
            }
        }
        let mean =
            (used.used_gpu_ms * 100 + used.measured_gpu_ms / 2).checked_div(used.measured_gpu_ms);
        used.mean_gpu_percent = mean.map(|percent| percent as u32);
        used.gpus_used =
            (self.gpus_read.len() == sample.on_gpus.len()).then_some(self.gpus_used.len() as u32);

        let [first, latest] = *self.sampled.insert(extended(self.sampled, at));
        used.sampled_s = latest.since(first).into();
        if let Some([first_busy, last_busy]) = self.busy {
            // With only one busy sample, the times before and after it would leave no busy time, so
            // each is halved.
            let parts = [first_busy.since(first), latest.since(last_busy)];
            let [before, after] =
                parts.map(|part| if first_busy == last_busy { part / 2 } else { part });
            used.before_busy_s = Some(before.into());
            used.after_busy_s = Some(after.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::protocol::telemetry::GpuUse;

    use super::*;

    fn of(percents: &[Option<u32>]) -> ResourceUsage {
        let mut meter = Meter::default();
        for (&utilization_percent, step) in percents.iter().zip(0..) {
            let on_gpus = vec![GpuUse { utilization_percent, ..GpuUse::default() }];
            meter.add(
                Timestamp::from_millis(step * 5000),
                &TaskSample { on_gpus, ..TaskSample::default() },
            );
        }
        meter.usage
    }

    #[test]
    fn a_run_has_a_part_before_and_a_part_after_its_gpu_is_busy() {
        let used = of(&[0, 0, 0, 80, 90, 85, 10, 0].map(Some));
        assert_eq!(
            (used.sampled_s, used.before_busy_s, used.after_busy_s),
            (Seconds(35), Some(Seconds(15)), Some(Seconds(10)))
        );
        assert_eq!(
            (used.mean_gpu_percent, used.gpus_used, used.used_gpu_ms),
            (Some(38), Some(1), 13_250)
        );
    }

    #[test]
    fn a_missing_reading_is_not_idleness() {
        let used = of(&[Some(90), None, None, Some(90)]);
        assert_eq!((used.mean_gpu_percent, used.measured_gpu_ms), (Some(90), 5000));
        assert_eq!((of(&[None; 3]).mean_gpu_percent, of(&[None; 3]).gpus_used), (None, None));
    }
}
