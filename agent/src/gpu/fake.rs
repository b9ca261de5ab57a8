//! Fake GPUs, for trying remuda on a machine that has none.

use std::str::FromStr;

use async_trait::async_trait;
use remuda_common::{
    base::{
        error::{UserError, excerpt, quoted},
        ids::{GpuUuid, NodeName},
        text::counted,
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    job::environment::Environment,
    node::{doctor::Finding, inventory::Gpu},
    protocol::telemetry::GpuReading,
};

use super::{DeviceError, GpuBackend, Probe, nvidia, task_usage::RunningTask, testing::TestReport};
use crate::{
    base::{Capacity, now},
    failure::Failure,
    runtime::{ContainerEngine, DeviceFile, Devices, Image},
};

const MAX_GPUS: usize = 64;
const CPUS_PER_GPU: u64 = 12;
const GIB_PER_GPU: u64 = 96;

/// The GPUs of a fake node, parsed from `4` or `A100:80G:4,T4:16G:1`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FakeGpus {
    /// Each GPU's model and memory.
    gpus: Vec<(String, Bytes)>,
    pretends_use: bool,
}

impl FromStr for FakeGpus {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let malformed = || {
            UserError::new(format!("{} does not describe 1 to {MAX_GPUS} GPUs", quoted(text)))
                .hint("write a count such as `4`, or a list such as `A100:80G:4,T4:16G:1`")
        };
        let mut gpus = Vec::new();
        for group in text.split(',') {
            let fields: Vec<_> = group.split(':').map(str::trim).collect();
            let (model, memory, count) = match fields[..] {
                [count] => ("A100", Bytes::gib(80), count),
                [model, memory, count] if !model.is_empty() => (model, memory.parse()?, count),
                _ => return Err(malformed()),
            };
            let count: usize = count.parse().map_err(|_| malformed())?;
            if count == 0 || count > MAX_GPUS - gpus.len() {
                return Err(malformed());
            }
            gpus.extend(vec![(excerpt(model, 64), memory); count]);
        }
        Ok(Self { gpus, pretends_use: false })
    }
}

impl FakeGpus {
    /// Makes each job seem to keep its GPUs busy in a way of its own, for a demonstration.
    #[must_use]
    pub fn pretending_use(self) -> Self {
        Self { pretends_use: true, ..self }
    }

    fn capacity(&self) -> Capacity {
        let count = self.gpus.len() as u64;
        Capacity {
            cpus: Cpus::whole(CPUS_PER_GPU * count),
            memory: Bytes::gib(GIB_PER_GPU * count),
        }
    }
}

/// The backend of a fake node. Its containers get no GPU.
pub(crate) struct FakeBackend {
    pub node: NodeName,
    pub gpus: FakeGpus,
}

#[async_trait]
impl GpuBackend for FakeBackend {
    /// Nothing is measured, so every reading is missing unless use is pretended.
    async fn probe(&self, running: &[RunningTask]) -> Probe {
        let mut probe = Probe::default();
        for (index, (model, memory)) in (0..).zip(&self.gpus.gpus) {
            let Ok(uuid) = format!("GPU-{}-{index}", self.node).parse() else { continue };
            let task = running.iter().find(|task| task.assignment.gpus.contains(&uuid));
            let gpu = Gpu::new(uuid, index, Some(model.clone()), Some(*memory));
            let mut reading = GpuReading::unmeasured(gpu);
            if self.gpus.pretends_use {
                reading = pretend_use(reading, task, now());
            }
            probe.gpus.push(reading);
        }
        probe
    }

    fn pretended_capacity(&self) -> Option<Capacity> {
        Some(self.gpus.capacity())
    }

    async fn choose_devices(
        &self,
        _: &dyn ContainerEngine,
        _: Vec<GpuUuid>,
        _: bool,
    ) -> Result<Devices, DeviceError> {
        Ok(Devices::default())
    }

    /// The fake GPUs pose as NVIDIA's, so a job sees the variables that it would on a real node.
    fn default_variables(&self) -> Environment {
        nvidia::environment::defaults()
    }

    fn is_read_by_runtime(&self, name: &str) -> bool {
        nvidia::environment::is_read_by_hook(name)
    }

    /// The machine may have real GPUs too, which an image must not be able to claim.
    fn confine_variables(
        &self,
        env: &mut Environment,
        devices: &Devices,
        assigned: &[GpuUuid],
        image: &Image,
    ) {
        nvidia::environment::confine(env, devices, assigned, image);
    }

    async fn test_gpu(
        &self,
        _: &dyn ContainerEngine,
        _: &GpuUuid,
        _: &Probe,
        _: Vec<DeviceFile>,
    ) -> Result<TestReport, Failure> {
        Ok(TestReport::not_run("it is a fake GPU", None))
    }

    fn check_driver(&self, probe: &Probe) -> Finding {
        Finding::ok(
            "driver",
            format!("none is needed for {}", counted(probe.gpus.len(), "fake GPU")),
        )
    }
}

/// Gives a GPU a load that depends on its job, and that rises and falls slowly.
fn pretend_use(reading: GpuReading, task: Option<&RunningTask>, now: Timestamp) -> GpuReading {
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
        assert_eq!(gpus.capacity(), Capacity { cpus: Cpus::whole(36), memory: Bytes::gib(288) });
        for bad in ["", "0", "65", "64,1", "-1", "A100:4", "A100:80:4"] {
            assert!(bad.parse::<FakeGpus>().is_err(), "{bad}");
        }
    }
}
