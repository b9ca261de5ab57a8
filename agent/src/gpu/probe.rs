//! One reading of all the node's GPUs.

use remuda_common::{
    base::{error::excerpt, ids::GpuUuid, limits::DETAIL_CHARACTERS},
    node::{cuda::CudaVersion, gpu_fault::GpuFault},
    protocol::telemetry::{GpuProcess, GpuReading},
};
use serde::{Deserialize, Serialize};

/// What a backend has read from its driver. `remuda probe --json` prints this.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub driver_version: Option<String>,
    /// The newest version of CUDA that the driver supports, if it supports any.
    pub cuda_version: Option<CudaVersion>,
    pub gpus: Vec<GpuReading>,
    /// Why some or all GPUs are not listed.
    pub fault: Option<String>,
    /// Every card that is not listed is known to be gone.
    pub is_complete: bool,
    /// The faults of cards that the readings themselves show.
    #[serde(rename = "symptoms")]
    pub card_faults: Vec<(GpuUuid, GpuFault)>,
    /// The monitor numbers its probes in the order in which they begin.
    #[serde(skip)]
    pub(crate) number: u64,
}

impl Probe {
    /// A probe that has read no GPU, for this reason.
    pub(crate) fn failed(fault: &str) -> Self {
        Self { fault: Some(excerpt(fault, DETAIL_CHARACTERS)), ..Self::default() }
    }

    pub(crate) fn reading(&self, gpu: &GpuUuid) -> Option<&GpuReading> {
        self.gpus.iter().find(|reading| reading.gpu.uuid == *gpu)
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = &GpuProcess> {
        self.gpus.iter().flat_map(|reading| reading.processes.iter().flatten())
    }

    pub(crate) fn processes_mut(&mut self) -> impl Iterator<Item = &mut GpuProcess> {
        self.gpus.iter_mut().flat_map(|reading| reading.processes.iter_mut().flatten())
    }
}
