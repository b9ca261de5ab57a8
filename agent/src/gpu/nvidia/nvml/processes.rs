//! The processes on a GPU, as NVML lists them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nvml_wrapper::{Device, enums::device::UsedGpuMemory, error::NvmlError};
use remuda_common::{
    base::units::Bytes,
    protocol::telemetry::{GpuProcess, ProcessOwner},
};

const MAX_PROCESSES_PER_GPU: usize = 64;
/// The driver keeps its samples of processes for some seconds.
const SAMPLE_WINDOW: Duration = Duration::from_secs(3);

/// The part of a GPU's utilisation that the samples of its processes need not account for.
const UNATTRIBUTED_PERCENT: u32 = 4;
/// The max memory of a desktop program that only draws.
const MAX_DRAWING_BYTES: u64 = 2 << 30;
/// The max memory of a desktop program that is also listed as computing, as those that use Vulkan are.
/// Real CUDA work takes more.
const MAX_DRAWING_AND_COMPUTING_BYTES: u64 = 512 << 20;

/// A process that draws, and in little memory, is taken for a desktop program, unless it is later found
/// in a task's container.
fn likely_owner(memory: &UsedGpuMemory, computes: bool, draws: bool) -> ProcessOwner {
    let is_desktop_program = match *memory {
        UsedGpuMemory::Used(bytes) if computes => draws && bytes <= MAX_DRAWING_AND_COMPUTING_BYTES,
        UsedGpuMemory::Used(bytes) => bytes <= MAX_DRAWING_BYTES,
        UsedGpuMemory::Unavailable => !computes,
    };
    if is_desktop_program { ProcessOwner::Service } else { ProcessOwner::Unknown }
}

/// Lists the processes on a GPU, given the GPU's total memory and its utilisation in percent.
pub fn read(
    device: &Device<'_>,
    total: Option<Bytes>,
    busy: Option<u32>,
) -> Result<Vec<GpuProcess>, NvmlError> {
    let computing = match device.running_compute_processes() {
        Err(NvmlError::FailedToLoadSymbol(_)) => device.running_compute_processes_v2(),
        other => other,
    }?;
    let drawing = device.running_graphics_processes().unwrap_or_default();
    let since = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .saturating_sub(SAMPLE_WINDOW);
    let samples = match device.process_utilization_stats(since.as_micros() as u64) {
        // No process has done any work in that time.
        Err(NvmlError::NotFound) => Some(Vec::new()),
        other => other.ok().filter(|samples| samples.iter().all(|sample| sample.sm_util <= 100)),
    };
    // Samples that do not account for a busy GPU would make its tasks look idle.
    let samples = samples.filter(|samples| {
        let accounted: u32 = samples.iter().map(|sample| sample.sm_util).sum();
        busy.is_some_and(|busy| busy <= 2 * accounted + UNATTRIBUTED_PERCENT)
    });
    let computes = |pid| computing.iter().any(|process| process.pid == pid);
    let draws = |pid| drawing.iter().any(|process| process.pid == pid);
    let all = computing.iter().chain(drawing.iter().filter(|process| !computes(process.pid)));
    let processes = all.take(MAX_PROCESSES_PER_GPU).map(|process| {
        let owner =
            likely_owner(&process.used_gpu_memory, computes(process.pid), draws(process.pid));
        let memory = match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => {
                Some(Bytes(bytes)).filter(|used| total.is_none_or(|total| *used <= total))
            }
            UsedGpuMemory::Unavailable => None,
        };
        let utilization_percent = samples.as_ref().map(|samples| {
            let of_process = samples.iter().filter(|sample| sample.pid == process.pid);
            of_process.map(|sample| sample.sm_util).max().unwrap_or(0)
        });
        GpuProcess { owner, utilization_percent, ..GpuProcess::unknown(process.pid, memory) }
    });
    Ok(processes.collect())
}
