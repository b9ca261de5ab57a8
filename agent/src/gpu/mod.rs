//! This machine's GPUs.

mod fake;
mod fault_detection;
pub(crate) mod incidents;
pub(crate) mod memory_limit;
pub(crate) mod monitor;
pub mod nvidia;
mod process_attribution;
pub(crate) mod test;

use std::{path::Path, process::Stdio};

use remuda_common::{
    base::{error::excerpt, ids::GpuUuid, limits::DETAIL_CHARACTERS, units::Seconds},
    node::{cuda::CudaVersion, gpu_fault::GpuFault},
    protocol::telemetry::{GpuProcess, GpuReading},
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

pub use self::{
    fake::FakeGpus,
    nvidia::nvml::{read as read_nvml, set_memory_limit, watch as watch_nvml},
    process_attribution::describe_outsiders,
    test::cuda::run as run_cuda_test,
};

/// The hidden subcommand of this binary that calls [`read_nvml`] and prints the result.
pub const PROBE_SUBCOMMAND: &str = "read-nvml";
/// The one that calls [`watch_nvml`].
pub const WATCH_SUBCOMMAND: &str = "watch-nvml";
/// The one that calls [`set_memory_limit`].
pub const LIMIT_SUBCOMMAND: &str = "limit-gpu-memory";
/// The one that calls [`run_cuda_test`] and prints the result.
pub const TEST_SUBCOMMAND: &str = "test-cuda";

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub driver_version: Option<String>,
    /// The newest that the driver supports.
    pub cuda_version: Option<CudaVersion>,
    pub gpus: Vec<GpuReading>,
    /// Why some or all GPUs are not listed.
    pub fault: Option<String>,
    /// Every card that is not listed is known to be gone.
    pub is_complete: bool,
    /// What the readings themselves show to be wrong with cards.
    pub symptoms: Vec<(GpuUuid, GpuFault)>,
    /// Counts an agent's probes, as they begin.
    #[serde(skip)]
    pub(crate) number: u64,
}

/// Runs a hidden subcommand of this program.
fn spawn(subcommand: &str, library: Option<&Path>) -> std::io::Result<Child> {
    own_command(subcommand, library).spawn()
}

fn own_command(subcommand: &str, library: Option<&Path>) -> Command {
    // This path still leads to the running program after an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("remuda")
        .arg(subcommand)
        .args(library)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    command
}

impl Probe {
    pub(crate) fn reading(&self, gpu: &GpuUuid) -> Option<&GpuReading> {
        self.gpus.iter().find(|reading| reading.gpu.uuid == *gpu)
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = &GpuProcess> {
        self.gpus.iter().flat_map(|reading| reading.processes.iter().flatten())
    }

    pub(crate) fn failed(fault: &str) -> Self {
        Self { fault: Some(excerpt(fault, DETAIL_CHARACTERS)), ..Self::default() }
    }
}

/// Probes in a fresh child process each time. A hung driver can block a caller beyond even
/// SIGKILL, and only a fresh process notices a driver that was installed or upgraded.
#[derive(Default)]
pub struct Prober {
    /// A child that has missed its deadline. No other starts until it has died.
    stuck: Option<Child>,
}

impl Prober {
    pub async fn probe(&mut self, library: Option<&Path>, deadline: Seconds) -> Probe {
        match self.run_child(library, deadline).await {
            Ok(Some(probe)) => probe,
            Ok(None) => Probe::failed(&format!(
                "NVML did not answer within {deadline}; the NVIDIA driver may be hung"
            )),
            Err(error) => Probe::failed(&format!("the GPU probe failed: {error:#}")),
        }
    }

    async fn run_child(
        &mut self,
        library: Option<&Path>,
        deadline: Seconds,
    ) -> anyhow::Result<Option<Probe>> {
        if let Some(stuck) = &mut self.stuck
            && stuck.try_wait()?.is_none()
        {
            return Ok(None);
        }
        let mut child = spawn(PROBE_SUBCOMMAND, library)?;
        let mut output = Vec::new();
        let finish = async {
            if let Some(stdout) = child.stdout.as_mut() {
                stdout.take(16 << 20).read_to_end(&mut output).await?;
            }
            child.wait().await
        };
        let Ok(status) = tokio::time::timeout(deadline.duration(), finish).await else {
            child.start_kill()?;
            self.stuck = Some(child);
            return Ok(None);
        };
        let status = status?;
        anyhow::ensure!(status.success(), "it ended with {status}");
        // The driver's library may print notices of its own first.
        let last_line = output.trim_ascii_end().rsplit(|byte| *byte == b'\n').next();
        Ok(Some(serde_json::from_slice(last_line.unwrap_or_default())?))
    }
}
