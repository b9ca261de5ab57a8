//! Readings that many models of GPU lack, so that a missing one is not reported as an error.

use nvml_wrapper::{
    Device, Nvml,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::{Clock, EccCounter, MemoryError},
    enums::device::SampleValue,
    structs::device::FieldId,
    sys_exports::field_id::{NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_FI_DEV_MEMORY_TEMP},
};
use remuda_common::{
    base::units::Bytes,
    protocol::telemetry::{ExtendedMetrics, Throttle},
};

use super::{MAX_CELSIUS, raw};

/// A count near the top of its type is a failed read.
const MAX_ERRORS: u64 = 1 << 31;

fn throttles(reasons: ThrottleReasons) -> Vec<Throttle> {
    let named = [
        (
            ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN,
            Throttle::Heat,
        ),
        (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, Throttle::PowerBrake),
        (ThrottleReasons::HW_SLOWDOWN, Throttle::Hardware),
    ];
    named
        .into_iter()
        .filter(|(bits, _)| reasons.intersects(*bits))
        .map(|(_, throttle)| throttle)
        .collect()
}

fn field(device: &Device<'_>, id: u32) -> Option<u64> {
    let sample = device.field_values_for(&[FieldId(id)]).ok()?.pop()?.ok()?;
    match sample.value.ok()? {
        SampleValue::U32(value) => Some(value.into()),
        SampleValue::U64(value) => Some(value),
        _ => None,
    }
}

fn memory_temperature(device: &Device<'_>) -> Option<u32> {
    let celsius = u32::try_from(field(device, NVML_FI_DEV_MEMORY_TEMP)?).ok()?;
    (1..=MAX_CELSIUS).contains(&celsius).then_some(celsius)
}

/// The memory that the driver keeps for itself. Drivers before 510 count that as used.
pub fn reserved_memory(device: &Device<'_>) -> Option<Bytes> {
    let memory = device.memory_info().ok()?;
    (memory.reserved <= memory.total).then_some(Bytes(memory.reserved))
}

/// What the driver says that a GPU needs, from `nvmlDeviceGpuRecoveryAction_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    None,
    /// The GPU or its bus needs a reset, or the node a reboot. Work on the GPU cannot go on.
    Reset,
    /// The GPU needs a reset, but the work on it may finish first.
    DrainThenReset,
    ImexDomain,
}

impl Recovery {
    pub fn reason_to_drain(self) -> Option<String> {
        match self {
            Self::DrainThenReset => Some("it needs a reset once its jobs have ended".to_owned()),
            Self::ImexDomain => {
                Some("its IMEX domain needs recovery; is nvidia-imex running?".to_owned())
            }
            Self::None | Self::Reset => None,
        }
    }
}

pub fn recovery(device: &Device<'_>) -> Recovery {
    match field(device, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION) {
        Some(1 | 2 | 6 | 7) => Recovery::Reset,
        Some(3 | 4) => Recovery::DrainThenReset,
        Some(5) => Recovery::ImexDomain,
        _ => Recovery::None,
    }
}

pub fn read(nvml: &Nvml, device: &Device<'_>) -> ExtendedMetrics {
    let percent = |value: Option<u32>| value.filter(|percent| *percent <= 100);
    let errors = |kind| {
        device.total_ecc_errors(kind, EccCounter::Volatile).ok().filter(|count| *count < MAX_ERRORS)
    };
    ExtendedMetrics {
        pci_bus_id: device.pci_info().ok().map(|pci| pci.bus_id),
        memory_busy_percent: percent(device.utilization_rates().ok().map(|rates| rates.memory)),
        memory_reserved_bytes: reserved_memory(device),
        encoder_percent: percent(
            device.encoder_utilization().ok().map(|encoder| encoder.utilization),
        ),
        decoder_percent: percent(
            device.decoder_utilization().ok().map(|decoder| decoder.utilization),
        ),
        sm_clock_mhz: device.clock_info(Clock::SM).ok(),
        memory_clock_mhz: device.clock_info(Clock::Memory).ok(),
        memory_temperature_celsius: memory_temperature(device),
        energy_millijoules: device.total_energy_consumption().ok(),
        corrected_ecc_errors: errors(MemoryError::Corrected),
        uncorrected_ecc_errors: errors(MemoryError::Uncorrected),
        remapped_rows: raw::remapped_rows(nvml, device).ok(),
        throttled_by: device.current_throttle_reasons().map(throttles).unwrap_or_default(),
    }
}
