//! Reads NVML. Each GPU and each reading may fail by itself.

mod memory_limits;
mod processes;
mod raw;
mod topology;
mod vitals;
mod xids;

use std::{ffi::OsStr, path::Path};

use nvml_wrapper::{Device, Nvml, enum_wrappers::device::TemperatureSensor, error::NvmlError};
use remuda_common::{
    base::units::Bytes,
    node::{cuda::CudaVersion, gpu_fault::GpuFault, inventory::Gpu},
    protocol::telemetry::{ExtendedMetrics, GpuReading},
};

use self::vitals::Recovery;
pub use self::{memory_limits::set_memory_limit, xids::watch};
pub(crate) use self::{
    memory_limits::{LIMIT_VARIABLE, MemoryLimit, cgroup_root},
    xids::Line,
};
use crate::gpu::Probe;

/// The name without a version comes only with development packages, and never under WSL.
const LIBRARY: &str = "libnvidia-ml.so.1";
const HOTTEST_CELSIUS: u32 = 200;
const MAX_MILLIWATTS: u32 = 10_000_000;

fn library_name(library: Option<&Path>) -> &OsStr {
    library.map_or(OsStr::new(LIBRARY), Path::as_os_str)
}

fn open(library: Option<&Path>) -> Result<Nvml, String> {
    Nvml::builder().lib_path(library_name(library)).init().map_err(|error| why_unavailable(&error))
}

/// This can block for ever. Call it through [`crate::gpu::Prober`].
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
        // With none at all, the driver is the likelier cause.
        is_complete: count > 0,
        ..Probe::default()
    };
    let mut faults =
        Vec::from_iter((count == 0).then(|| "the NVIDIA driver finds no GPU".to_owned()));
    let mut is_unknown = false;
    for index in 0..count {
        if let Err(error) = read_card(&nvml, library, index, count, &mut probe) {
            // A card that has fallen off the bus gives either.
            is_unknown |= matches!(error.downcast_ref(), Some(NvmlError::Unknown));
            probe.is_complete &=
                matches!(error.downcast_ref(), Some(NvmlError::GpuLost | NvmlError::Unknown));
            faults.push(format!("GPU {index} cannot be read: {error}"));
        }
    }
    probe.is_complete &= !(is_unknown && probe.gpus.is_empty());
    let fault = if faults.is_empty() { None } else { Probe::failed(&faults.join("; ")).fault };
    Probe { fault, ..probe }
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
    symptom: Option<GpuFault>,
}

impl Readings {
    fn take<T>(&mut self, what: &str, reading: Result<T, NvmlError>) -> Option<T> {
        if let Err(error) = &reading {
            self.unread.push(format!("{what}: {error}"));
            match error {
                NvmlError::GpuLost => self.symptom = Some(GpuFault::Vanished),
                NvmlError::ResetRequired => self.symptom = Some(GpuFault::NeedsReset),
                _ => {}
            }
        }
        reading.ok()
    }

    /// A figure that cannot be true is no reading.
    fn at_most<T: PartialOrd + std::fmt::Debug>(
        &mut self,
        what: &str,
        reading: Option<T>,
        most: T,
    ) -> Option<T> {
        let absurd = reading.as_ref().filter(|value| **value > most);
        self.unread.extend(absurd.map(|value| format!("{what}: {value:?} cannot be true")));
        reading.filter(|value| *value <= most)
    }

    fn take_at_most(
        &mut self,
        what: &str,
        reading: Result<u32, NvmlError>,
        most: u32,
    ) -> Option<u32> {
        let reading = self.take(what, reading);
        self.at_most(what, reading, most)
    }

    /// Total and used.
    fn memory(
        &mut self,
        reading: Result<(Bytes, Bytes), NvmlError>,
    ) -> (Option<Bytes>, Option<Bytes>) {
        let (total, used) = self.take("memory", reading).filter(|(total, _)| total.0 > 0).unzip();
        (
            total,
            self.at_most("memory used", used.map(|used| used.0), total.map_or(0, |total| total.0))
                .map(Bytes),
        )
    }
}

fn read_card(
    nvml: &Nvml,
    library: Option<&Path>,
    index: u32,
    count: u32,
    probe: &mut Probe,
) -> anyhow::Result<()> {
    let device = nvml.device_by_index(index)?;
    let uuid = device.uuid()?.parse()?;
    let mut readings = Readings::default();
    let is_partitioned = device.mig_mode().is_ok_and(|mode| mode.current != 0);
    let model = readings.take("model", device.name());
    let minor = readings.take("minor number", device.minor_number());
    let memory = raw::memory(nvml, &device);
    let is_unified = matches!(memory, Err(NvmlError::NotSupported));
    let (memory, memory_used_bytes) = readings.memory(memory);
    let busy = device.utilization_rates().map(|rates| rates.gpu);
    let utilization_percent = readings.take_at_most("utilisation", busy, 100);
    let temperature_celsius = readings.take_at_most(
        "temperature",
        device.temperature(TemperatureSensor::Gpu),
        HOTTEST_CELSIUS,
    );
    let milliwatts = readings.take_at_most("power", device.power_usage(), MAX_MILLIWATTS);
    let processes =
        readings.take("processes", processes::read(&device, memory, utilization_percent));
    let vitals = vitals::read(nvml, &device);

    let has_failed_remap = vitals.remapped_rows.is_some_and(|rows| rows.has_failed);
    let recovery = vitals::recovery(&device);
    let symptom = readings
        .symptom
        .or(has_failed_remap.then_some(GpuFault::RemapFailed))
        .or((recovery == Recovery::Reset).then_some(GpuFault::NeedsReset));
    let fault = match symptom {
        Some(symptom) => Some(symptom.to_string()),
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
        vitals,
        unread: readings.unread,
    };
    probe.symptoms.extend(symptom.map(|symptom| (card.gpu.uuid.clone(), symptom)));
    let positions = 0..if is_partitioned { device.mig_device_count().unwrap_or(0) } else { 0 };
    // A position that holds no slice gives an error.
    let slices = positions.filter_map(|position| {
        read_slice(nvml, &device.mig_device_by_index(position).ok()?, &card)
    });
    let slices = Vec::from_iter(slices);
    if slices.is_empty() {
        card.gpu.fault = card
            .gpu
            .fault
            .or_else(|| is_partitioned.then(|| "MIG mode is on, and it has no slices".to_owned()));
        probe.gpus.push(card);
    }
    probe.gpus.extend(slices);
    Ok(())
}

/// NVML has no utilisation for a slice. Its heat, power and faults are its card's.
fn read_slice(nvml: &Nvml, slice: &Device<'_>, card: &GpuReading) -> Option<GpuReading> {
    let mut readings = Readings::default();
    let uuid = slice.uuid().ok()?.parse().ok()?;
    let model = readings.take("model", slice.name());
    let (memory, memory_used_bytes) = readings.memory(raw::memory(nvml, slice));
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
        vitals: ExtendedMetrics {
            memory_busy_percent: None,
            memory_reserved_bytes: vitals::reserved_memory(slice),
            ..card.vitals.clone()
        },
        unread: readings.unread,
        ..*card
    })
}
