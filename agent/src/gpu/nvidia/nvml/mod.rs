//! Reads NVML. Each GPU and each reading may fail by itself. Only helper processes run this code.

mod memory_limits;
mod optional_metrics;
mod processes;
mod raw;
mod topology;
mod xids;

use std::{ffi::OsStr, path::Path};

use nvml_wrapper::{Device, Nvml, enum_wrappers::device::TemperatureSensor, error::NvmlError};
use remuda_common::{
    base::{error::UserError, units::Bytes},
    node::{cuda::CudaVersion, gpu_fault::GpuFault, inventory::Gpu},
    protocol::telemetry::{ExtendedMetrics, GpuReading},
};

use self::optional_metrics::Recovery;
pub use self::{
    memory_limits::{MemoryLimit, set_memory_limit},
    xids::{WatcherMessage, watch_xids},
};
use crate::gpu::Probe;

/// The library's name without a version comes only with development packages, and never under WSL.
const LIBRARY: &str = "libnvidia-ml.so.1";
const MAX_CELSIUS: u32 = 200;
const MAX_MILLIWATTS: u32 = 10_000_000;

fn library_name(library: Option<&Path>) -> &OsStr {
    library.map_or(OsStr::new(LIBRARY), Path::as_os_str)
}

fn open(library: Option<&Path>) -> Result<Nvml, String> {
    Nvml::builder().lib_path(library_name(library)).init().map_err(|error| why_unavailable(&error))
}

/// Reads every GPU. This can block for ever.
pub fn read(library: Option<&Path>) -> Probe {
    let nvml = match open(library) {
        Ok(nvml) => nvml,
        Err(why) => return Probe::failed(&why),
    };
    let count = match nvml.device_count() {
        Ok(count) => count,
        Err(error) => return Probe::failed(&format!("NVML cannot list the GPUs: {error}")),
    };
    let mut probe = Probe {
        driver_version: nvml.sys_driver_version().ok(),
        cuda_version: nvml.sys_cuda_driver_version().ok().and_then(CudaVersion::from_driver),
        // With no GPU at all, the driver is the likelier cause.
        is_complete: count > 0,
        ..Probe::default()
    };
    let mut faults = Vec::new();
    if count == 0 {
        faults.push("the NVIDIA driver finds no GPU".to_owned());
    }
    let mut has_unknown_error = false;
    for index in 0..count {
        let Err(error) = read_card(&nvml, library, index, count, &mut probe) else { continue };
        // A card that has fallen off the bus gives one of the first two errors.
        match error {
            CardError::Nvml(NvmlError::GpuLost) => {}
            CardError::Nvml(NvmlError::Unknown) => has_unknown_error = true,
            _ => probe.is_complete = false,
        }
        faults.push(format!("GPU {index} cannot be read: {error}"));
    }
    // If no card at all can be read, an unknown error more likely comes from the driver.
    if has_unknown_error && probe.gpus.is_empty() {
        probe.is_complete = false;
    }
    if !faults.is_empty() {
        probe.fault = Probe::failed(&faults.join("; ")).fault;
    }
    probe
}

/// Why a card cannot be identified.
#[derive(Debug, thiserror::Error)]
enum CardError {
    #[error(transparent)]
    Nvml(#[from] NvmlError),
    #[error(transparent)]
    BadUuid(#[from] UserError),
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

/// Collects what goes wrong while the readings of one GPU are taken.
#[derive(Default)]
struct Readings {
    /// Each missing reading, with the cause.
    unread: Vec<String>,
    fault: Option<GpuFault>,
}

/// The readings of a GPU's memory.
#[derive(Default)]
struct MemoryReading {
    total: Option<Bytes>,
    used: Option<Bytes>,
}

impl Readings {
    fn take<T>(&mut self, what: &str, reading: Result<T, NvmlError>) -> Option<T> {
        if let Err(error) = &reading {
            self.unread.push(format!("{what}: {error}"));
            match error {
                NvmlError::GpuLost => self.fault = Some(GpuFault::Vanished),
                NvmlError::ResetRequired => self.fault = Some(GpuFault::NeedsReset),
                _ => {}
            }
        }
        reading.ok()
    }

    /// Treats a value above `max` as a failed reading.
    fn plausible<T: PartialOrd + std::fmt::Debug>(
        &mut self,
        what: &str,
        value: T,
        max: T,
    ) -> Option<T> {
        if value > max {
            self.unread.push(format!("{what}: {value:?} cannot be true"));
            return None;
        }
        Some(value)
    }

    fn take_at_most(
        &mut self,
        what: &str,
        reading: Result<u32, NvmlError>,
        max: u32,
    ) -> Option<u32> {
        let value = self.take(what, reading)?;
        self.plausible(what, value, max)
    }

    fn take_memory(&mut self, reading: Result<raw::Memory, NvmlError>) -> MemoryReading {
        match self.take("memory", reading) {
            Some(raw::Memory { total, used }) if total.0 > 0 => MemoryReading {
                total: Some(total),
                used: self.plausible("memory used", used.0, total.0).map(Bytes),
            },
            _ => MemoryReading::default(),
        }
    }
}

/// Adds a card to the probe, or its slices if it has any.
fn read_card(
    nvml: &Nvml,
    library: Option<&Path>,
    index: u32,
    count: u32,
    probe: &mut Probe,
) -> Result<(), CardError> {
    let device = nvml.device_by_index(index)?;
    let uuid = device.uuid()?.parse()?;
    let mut readings = Readings::default();
    let is_partitioned = device.mig_mode().is_ok_and(|mode| mode.current != 0);
    let model = readings.take("model", device.name());
    let minor = readings.take("minor number", device.minor_number());
    let memory = raw::memory(nvml, &device);
    let is_unified = matches!(memory, Err(NvmlError::NotSupported));
    let MemoryReading { total: memory, used: memory_used_bytes } = readings.take_memory(memory);
    let busy = device.utilization_rates().map(|rates| rates.gpu);
    let utilization_percent = readings.take_at_most("utilisation", busy, 100);
    let temperature_celsius = readings.take_at_most(
        "temperature",
        device.temperature(TemperatureSensor::Gpu),
        MAX_CELSIUS,
    );
    let milliwatts = readings.take_at_most("power", device.power_usage(), MAX_MILLIWATTS);
    let processes =
        readings.take("processes", processes::read(&device, memory, utilization_percent));
    let vitals = optional_metrics::read(nvml, &device);

    let recovery = optional_metrics::recovery(&device);
    let card_fault = if readings.fault.is_some() {
        readings.fault
    } else if vitals.remapped_rows.is_some_and(|rows| rows.has_failed) {
        Some(GpuFault::RemapFailed)
    } else if recovery == Recovery::Reset {
        Some(GpuFault::NeedsReset)
    } else {
        None
    };
    let fault = match card_fault {
        Some(card_fault) => Some(card_fault.to_string()),
        None => recovery.reason_to_drain().or_else(|| raw::fabric_fault(nvml, &device)),
    };
    let has_hard_limit =
        !is_partitioned && !is_unified && memory_limits::are_supported(library, &device);
    let topology = topology::read(nvml, &device, index, count);
    let mut card = GpuReading {
        gpu: Gpu {
            fault,
            is_unified,
            has_hard_limit,
            topology,
            ..Gpu::new(uuid, index, model, memory)
        },
        minor,
        memory_used_bytes,
        utilization_percent,
        temperature_celsius,
        power_watts: milliwatts.map(|milliwatts| f64::from(milliwatts) / 1000.0),
        processes,
        instance: None,
        extended: vitals,
        unread: readings.unread,
    };
    if let Some(card_fault) = card_fault {
        probe.card_faults.push((card.gpu.uuid.clone(), card_fault));
    }
    if is_partitioned {
        let slices = read_slices(nvml, &device, &card);
        if !slices.is_empty() {
            probe.gpus.extend(slices);
            return Ok(());
        }
        card.gpu.fault.get_or_insert_with(|| "MIG mode is on, and it has no slices".to_owned());
    }
    probe.gpus.push(card);
    Ok(())
}

fn read_slices(nvml: &Nvml, device: &Device<'_>, card: &GpuReading) -> Vec<GpuReading> {
    let mut slices = Vec::new();
    for position in 0..device.mig_device_count().unwrap_or(0) {
        // A position that holds no slice gives an error.
        if let Ok(slice) = device.mig_device_by_index(position) {
            slices.extend(read_slice(nvml, &slice, card));
        }
    }
    slices
}

/// NVML has no utilisation for a slice. A slice's temperature, power and faults are those of its card.
fn read_slice(nvml: &Nvml, slice: &Device<'_>, card: &GpuReading) -> Option<GpuReading> {
    let mut readings = Readings::default();
    let uuid = slice.uuid().ok()?.parse().ok()?;
    let model = readings.take("model", slice.name());
    let MemoryReading { total: memory, used: memory_used_bytes } =
        readings.take_memory(raw::memory(nvml, slice));
    Some(GpuReading {
        gpu: Gpu {
            uuid,
            model,
            memory,
            slice_of: Some(card.gpu.uuid.clone()),
            is_unified: false,
            ..card.gpu.clone()
        },
        memory_used_bytes,
        utilization_percent: None,
        processes: readings.take("processes", processes::read(slice, memory, None)),
        instance: readings.take("instance", raw::instance(nvml, slice)),
        extended: ExtendedMetrics {
            memory_busy_percent: None,
            memory_reserved_bytes: optional_metrics::reserved_memory(slice),
            ..card.extended.clone()
        },
        unread: readings.unread,
        ..*card
    })
}
