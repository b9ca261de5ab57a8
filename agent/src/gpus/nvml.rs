//! Reads NVML. Each GPU and each reading may fail by itself.

use std::{ffi::OsStr, path::Path};

use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::TemperatureSensor,
    enums::device::UsedGpuMemory,
    error::{NvmlError, nvml_sym, nvml_try},
};
use remuda_common::{
    inventory::Gpu,
    telemetry::{GpuProcess, GpuReading},
    units::Bytes,
};

use super::Probe;

/// The name without a version comes only with development packages, and never under WSL.
const LIBRARY: &str = "libnvidia-ml.so.1";
const PROCESSES_PER_GPU: usize = 64;

/// This can block for ever. Call it through [`super::Prober`].
pub fn read(library: Option<&Path>) -> Probe {
    let library = library.map_or(OsStr::new(LIBRARY), Path::as_os_str);
    let nvml = match Nvml::builder().lib_path(library).init() {
        Ok(nvml) => nvml,
        Err(error) => return Probe::failed(&why_unavailable(&error)),
    };
    let (mut gpus, mut faults) = (Vec::new(), Vec::new());
    match nvml.device_count() {
        Err(error) => faults.push(format!("NVML cannot list the GPUs: {error}")),
        Ok(0) => faults.push("the NVIDIA driver finds no GPU".to_owned()),
        Ok(count) => {
            for index in 0..count {
                match read_gpu(&nvml, index) {
                    Ok(gpu) => gpus.push(gpu),
                    Err(error) => faults.push(format!("GPU {index} cannot be read: {error}")),
                }
            }
        }
    }
    let fault = if faults.is_empty() { None } else { Probe::failed(&faults.join("; ")).fault };
    Probe { driver_version: nvml.sys_driver_version().ok(), gpus, fault }
}

fn why_unavailable(error: &NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(cause) => {
            let cause = std::error::Error::source(cause).unwrap_or(cause);
            format!("no NVIDIA driver is installed ({cause})")
        }
        NvmlError::DriverNotLoaded => "the NVIDIA driver is installed but not loaded".to_owned(),
        NvmlError::LibRmVersionMismatch => {
            "the NVIDIA driver and its library differ in version, as after an upgrade; \
             reboot this machine once its jobs have ended"
                .to_owned()
        }
        other => format!("NVML does not start: {other}"),
    }
}

/// Keeps what went wrong while readings are taken.
#[derive(Default)]
struct Readings {
    unread: Vec<String>,
    fault: Option<String>,
}

impl Readings {
    fn take<T>(&mut self, what: &str, reading: Result<T, NvmlError>) -> Option<T> {
        if let Err(error) = &reading {
            self.unread.push(format!("{what}: {error}"));
            if matches!(error, NvmlError::GpuLost | NvmlError::ResetRequired) {
                self.fault = Some(error.to_string());
            }
        }
        reading.ok()
    }
}

fn read_gpu(nvml: &Nvml, index: u32) -> anyhow::Result<GpuReading> {
    let device = nvml.device_by_index(index)?;
    let uuid = device.uuid()?.parse()?;
    let mut readings = Readings::default();
    let model = readings.take("model", device.name());
    let minor = readings.take("minor number", device.minor_number());
    let memory = readings.take("memory", memory(nvml, &device));
    let utilization = readings.take("utilisation", device.utilization_rates());
    let temperature = readings.take("temperature", device.temperature(TemperatureSensor::Gpu));
    let milliwatts = readings.take("power", device.power_usage());
    let processes = readings.take("processes", processes(&device));
    let partitioned = device.mig_mode().is_ok_and(|mode| mode.current != 0);
    let fault = readings.fault.or_else(|| partitioned.then(|| "MIG mode is on".to_owned()));
    Ok(GpuReading {
        gpu: Gpu { uuid, index, model, memory: memory.map(|(total, _)| total), fault },
        minor,
        memory_used_bytes: memory.map(|(_, used)| used),
        utilization_percent: utilization.map(|rates| rates.gpu),
        temperature_celsius: temperature,
        power_watts: milliwatts.map(|milliwatts| f64::from(milliwatts) / 1000.0),
        processes,
        unread: readings.unread,
    })
}

/// Total and used. Drivers before 510 have only the first form of the call.
#[allow(unsafe_code)]
fn memory(nvml: &Nvml, device: &Device<'_>) -> Result<(Bytes, Bytes), NvmlError> {
    match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            let call = nvml_sym(nvml.lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            let mut total_free_used = [0u64; 3];
            // SAFETY: the handle is live, and `nvmlMemory_t` is these three integers.
            nvml_try(unsafe { call(device.handle(), total_free_used.as_mut_ptr().cast()) })?;
            Ok((Bytes(total_free_used[0]), Bytes(total_free_used[2])))
        }
        other => other.map(|memory| (Bytes(memory.total), Bytes(memory.used))),
    }
}

fn processes(device: &Device<'_>) -> Result<Vec<GpuProcess>, NvmlError> {
    let found = match device.running_compute_processes() {
        Err(NvmlError::FailedToLoadSymbol(_)) => device.running_compute_processes_v2(),
        other => other,
    }?;
    let processes = found.into_iter().take(PROCESSES_PER_GPU).map(|process| GpuProcess {
        pid: process.pid,
        memory_bytes: match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(Bytes(bytes)),
            UsedGpuMemory::Unavailable => None,
        },
    });
    Ok(processes.collect())
}
