//! The NVML calls that the `nvml-wrapper` crate lacks.
#![allow(unsafe_code)]

use nvml_wrapper::{
    Device, EventSet, Nvml,
    bitmasks::event::EventTypes,
    error::{NvmlError, nvml_sym, nvml_try},
};
use remuda_common::{base::units::Bytes, protocol::telemetry::RemappedRows};

pub struct Memory {
    pub total: Bytes,
    pub used: Bytes,
}

/// Falls back on the first version of the call, which is all that drivers before 510 have.
pub fn memory(nvml: &Nvml, device: &Device<'_>) -> Result<Memory, NvmlError> {
    match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            let call = nvml_sym(nvml.lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            let mut total_free_used = [0u64; 3];
            // SAFETY: the handle is live, and `nvmlMemory_t` is these three integers.
            nvml_try(unsafe { call(device.handle(), total_free_used.as_mut_ptr().cast()) })?;
            let [total, _free, used] = total_free_used;
            Ok(Memory { total: Bytes(total), used: Bytes(used) })
        }
        other => {
            other.map(|memory| Memory { total: Bytes(memory.total), used: Bytes(memory.used) })
        }
    }
}

pub fn remapped_rows(nvml: &Nvml, device: &Device<'_>) -> Result<RemappedRows, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let [mut correctable, mut uncorrectable, mut pending, mut failed] = [0; 4];
    // SAFETY: the handle is live, and each pointer is to an integer.
    nvml_try(unsafe {
        call(device.handle(), &mut correctable, &mut uncorrectable, &mut pending, &mut failed)
    })?;
    Ok(RemappedRows {
        correctable,
        uncorrectable,
        is_pending: pending == 1,
        has_failed: failed == 1,
    })
}

/// The GPU instance and the compute instance of a MIG slice.
pub fn instance(nvml: &Nvml, slice: &Device<'_>) -> Result<[u32; 2], NvmlError> {
    let of_gpu = nvml_sym(nvml.lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let of_compute = nvml_sym(nvml.lib().nvmlDeviceGetComputeInstanceId.as_ref())?;
    let [mut gpu, mut compute] = [0; 2];
    // SAFETY: the handle is live, and each pointer is to an integer.
    unsafe {
        nvml_try(of_gpu(slice.handle(), &mut gpu))
            .and(nvml_try(of_compute(slice.handle(), &mut compute)))
    }?;
    Ok([gpu, compute])
}

/// The NUMA node of the host memory nearest to a GPU. `nvmlDeviceGetNumaNodeId` would give that of the
/// GPU's own memory.
pub fn numa_node(nvml: &Nvml, device: &Device<'_>) -> Option<u32> {
    const WITHIN_A_NODE: u32 = 0;
    let call = nvml.lib().nvmlDeviceGetMemoryAffinity.as_ref().ok()?;
    let mut nodes = 0;
    // SAFETY: the handle is live, and the set has the one word that the call is told of.
    nvml_try(unsafe { call(device.handle(), 1, &mut nodes, WITHIN_A_NODE) }).ok()?;
    (nodes != 0).then(|| nodes.trailing_zeros())
}

/// `nvmlGpuFabricInfo_t`.
#[repr(C)]
#[derive(Default)]
struct Fabric {
    cluster: [u8; 16],
    status: u32,
    clique: u32,
    state: u8,
}

/// On a machine with NVSwitches, CUDA fails with error 802 until the fabric manager has done its work.
pub fn fabric_fault(nvml: &Nvml, device: &Device<'_>) -> Option<String> {
    let call = nvml.lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    let mut fabric = Fabric::default();
    // SAFETY: the handle is live, and `Fabric` has the layout that the call fills in.
    nvml_try(unsafe { call(device.handle(), (&raw mut fabric).cast()) }).ok()?;
    let problem = match (fabric.state, nvml_try(fabric.status)) {
        (1 | 2, _) => "is not ready".to_owned(),
        (3, Err(error)) if !matches!(error, NvmlError::NotSupported) => {
            format!("has failed ({error})")
        }
        _ => return None,
    };
    Some(format!("its NVLink fabric {problem}; is nvidia-fabricmanager running?"))
}

/// A number that tells devices apart even after they have left the bus, when they no longer give their UUID.
pub fn address(device: &Device<'_>) -> usize {
    // SAFETY: the handle is only compared.
    unsafe { device.handle() as usize }
}

/// Adds a device to an event set. The wrapper's call would free the whole set if one device refused.
pub fn register_xids(
    nvml: &Nvml,
    device: &Device<'_>,
    set: &EventSet<'_>,
) -> Result<(), NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlDeviceRegisterEvents.as_ref())?;
    // SAFETY: both handles are live.
    nvml_try(unsafe { call(device.handle(), EventTypes::CRITICAL_XID_ERROR.bits(), set.handle()) })
}

/// `nvmlEventData_t`. The wrapper's version leaves out the instances.
#[repr(C)]
#[derive(Default)]
pub struct Event {
    pub device: usize,
    pub kind: u64,
    pub data: u64,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

pub fn next_event(nvml: &Nvml, set: &EventSet<'_>, wait_ms: u32) -> Result<Event, NvmlError> {
    let call = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?;
    let mut event = Event::default();
    // SAFETY: the handle is live, and `Event` has the layout that the call fills in.
    nvml_try(unsafe { call(set.handle(), (&raw mut event).cast(), wait_ms) }).map(|()| event)
}
