//! Pretended GPUs, for trying remuda on a machine that has none.

use std::str::FromStr;

use remuda_common::{
    base::{
        error::{UserError, excerpt, quoted},
        ids::NodeName,
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    node::inventory::Gpu,
    protocol::telemetry::GpuReading,
};

use super::Probe;
use crate::telemetry::usage::Task;

const MOST: usize = 64;

/// Each GPU's model and memory, from `4` or `A100:80G:4,T4:16G:1`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FakeGpus {
    gpus: Vec<(String, Bytes)>,
    pretends_use: bool,
}

impl FromStr for FakeGpus {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let malformed = || {
            UserError::new(format!("{} does not describe 1 to {MOST} GPUs", quoted(text)))
                .hint("write a count such as `4`, or a list such as `A100:80G:4,T4:16G:1`")
        };
        let mut gpus = Vec::new();
        for group in text.split(',') {
            let (model, memory, count) = match group.split(':').map(str::trim).collect::<Vec<_>>()[..]
            {
                [count] => ("A100", Bytes::gib(80), count),
                [model, memory, count] if !model.is_empty() => (model, memory.parse()?, count),
                _ => return Err(malformed()),
            };
            let count = count.parse().ok().filter(|count| (1..=MOST - gpus.len()).contains(count));
            gpus.extend(vec![(excerpt(model, 64), memory); count.ok_or_else(malformed)?]);
        }
        Ok(Self { gpus, pretends_use: false })
    }
}

impl FakeGpus {
    pub(crate) fn capacity(&self) -> (Cpus, Bytes) {
        let count = self.gpus.len() as u64;
        (Cpus::whole(12 * count), Bytes::gib(96 * count))
    }

    /// For a demonstration: each job seems to keep its GPUs busy in a way of its own.
    #[must_use]
    pub fn pretending_use(self) -> Self {
        Self { pretends_use: true, ..self }
    }

    /// Nothing is measured, so every reading is missing, unless use is pretended.
    pub(crate) fn probe(&self, node: &NodeName, running: &[Task], now: Timestamp) -> Probe {
        let gpus = self.gpus.iter().zip(0..).filter_map(|((model, memory), index)| {
            let uuid = format!("GPU-{node}-{index}").parse().ok()?;
            let task = running.iter().find(|task| task.assignment.gpus.contains(&uuid));
            let reading =
                GpuReading::unmeasured(Gpu::new(uuid, index, Some(model.clone()), Some(*memory)));
            Some(if self.pretends_use { in_use(reading, task, now) } else { reading })
        });
        Probe { gpus: gpus.collect(), ..Probe::default() }
    }
}

fn in_use(reading: GpuReading, task: Option<&Task>, now: Timestamp) -> GpuReading {
    const USUAL_PERCENTS: [f64; 7] = [88.0, 93.0, 84.0, 62.0, 90.0, 5.0, 38.0];
    let usual = task.map_or(0.0, |task| USUAL_PERCENTS[(task.assignment.id.job.0 % 7) as usize]);
    let wave = (now.millis() as f64 / 9000.0 + f64::from(reading.gpu.index)).sin();
    let percent = usual * (1.0 + 0.07 * wave);
    GpuReading {
        utilization_percent: Some(percent as u32),
        memory_used_bytes: reading.gpu.memory.map(|all| all.share(usual as u64, 110)),
        temperature_celsius: Some(31 + percent as u32 * 2 / 5),
        power_watts: Some((70.0 + 5.5 * percent).round()),
        ..reading
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_gives_each_gpu_its_model_and_memory() {
        let gpus: FakeGpus = "A100:80G:2, T4:16G:1".parse().unwrap();
        let a100 = ("A100".to_owned(), Bytes::gib(80));
        assert_eq!(gpus.gpus, [a100.clone(), a100, ("T4".to_owned(), Bytes::gib(16))]);
        assert_eq!(gpus.capacity(), (Cpus::whole(36), Bytes::gib(288)));
        for bad in ["", "0", "65", "64,1", "-1", "A100:4", "A100:80:4"] {
            assert!(bad.parse::<FakeGpus>().is_err(), "{bad}");
        }
    }
}
