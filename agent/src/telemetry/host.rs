//! Samples the CPUs and the memory of the whole machine. Everything here blocks.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use remuda_common::{
    base::units::{Bytes, Cpus},
    protocol::telemetry::HostUsage,
};
use sysinfo::System;

use crate::{base::Capacity, gpu::GpuBackend};

/// Over a shorter time than this, a rate would be mostly noise.
pub const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(900);

/// Its figures leave out any GPU memory that Linux counts as the machine's.
pub struct HostSampler {
    system: System,
    cpus_sampled_at: Instant,
    gpu_backend: Arc<dyn GpuBackend>,
}

impl HostSampler {
    pub fn new(gpu_backend: Arc<dyn GpuBackend>) -> anyhow::Result<Self> {
        let mut system = System::new()?;
        system.refresh_cpu_usage();
        system.refresh_memory();
        Ok(Self { system, cpus_sampled_at: Instant::now(), gpu_backend })
    }

    pub fn total(&self) -> Capacity {
        let of_gpus = self.gpu_backend.memory_counted_as_hosts();
        Capacity {
            cpus: Cpus::whole(self.system.cpus().len() as u64),
            memory: Bytes(self.system.total_memory()) - of_gpus.total,
        }
    }

    pub fn sample(&mut self) -> HostUsage {
        self.system.refresh_memory();
        let mut cpu_percent = None;
        if self.cpus_sampled_at.elapsed() >= MIN_SAMPLE_INTERVAL {
            self.system.refresh_cpu_usage();
            self.cpus_sampled_at = Instant::now();
            cpu_percent = Some(self.system.global_cpu_usage().round() as u32);
        }
        let of_gpus = self.gpu_backend.memory_counted_as_hosts();
        let total = Bytes(self.system.total_memory()) - of_gpus.total;
        let available = Bytes(self.system.available_memory()) - of_gpus.available;
        HostUsage { cpu_percent, memory_total_bytes: total, memory_used_bytes: total - available }
    }
}
