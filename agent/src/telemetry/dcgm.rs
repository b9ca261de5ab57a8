//! The metrics of a GPU under dcgm-exporter's names and labels, so that existing dashboards work.

use remuda_common::{
    base::{ids::NodeName, metrics_page::Page, units::Bytes},
    protocol::telemetry::GpuReading,
};

use crate::gpu::incidents::Incidents;

pub fn labels(
    node: &NodeName,
    reading: &GpuReading,
    device: Option<String>,
) -> [(&'static str, String); 10] {
    let (model, profile) = reading.gpu.model_and_profile();
    let slice = reading.gpu.slice_of.as_ref().map(|_| reading.gpu.uuid.to_string());
    [
        ("gpu", reading.gpu.index.to_string()),
        ("UUID", reading.gpu.card().to_string()),
        ("pci_bus_id", reading.extended.pci_bus_id.clone().unwrap_or_default()),
        ("device", device.unwrap_or_default()),
        // promtool refuses dcgm-exporter's `modelName`. The scrape configuration restores it.
        ("model_name", model.to_owned()),
        // dcgm-exporter has renamed this label, and dashboards use either.
        ("Hostname", node.to_string()),
        ("hostname", node.to_string()),
        ("GPU_I_ID", reading.instance.map(|[id, _]| id.to_string()).unwrap_or_default()),
        ("GPU_I_PROFILE", profile.to_owned()),
        ("slice", slice.unwrap_or_default()),
    ]
}

pub fn add_metrics(
    page: &mut Page,
    labels: &[(&str, String)],
    reading: &GpuReading,
    incidents: &Incidents,
) {
    let vitals = &reading.extended;
    let rows = reading.extended.remapped_rows;
    let used = reading.memory_used_bytes;
    let reserved = vitals.memory_reserved_bytes;
    let number = |value: Option<u32>| value.map(f64::from);
    let count = |value: Option<u64>| value.map(|count| count as f64);
    let mebibytes = |value: Option<Bytes>| value.map(|bytes| (bytes.0 >> 20) as f64);
    let xids_of_card = incidents.xids.iter().filter(|((card, _), _)| card == reading.gpu.card());
    let last_xid =
        xids_of_card.max_by_key(|(_, seen)| seen.last_at).map_or(0, |((_, xid), _)| *xid);
    for (name, help, value) in [
        (
            "DCGM_FI_DEV_GPU_UTIL",
            "How busy the GPU is, in percent.",
            number(reading.utilization_percent),
        ),
        (
            "DCGM_FI_DEV_MEM_COPY_UTIL",
            "How busy its memory is, in percent.",
            number(vitals.memory_busy_percent),
        ),
        (
            "DCGM_FI_DEV_ENC_UTIL",
            "How busy its encoder is, in percent.",
            number(vitals.encoder_percent),
        ),
        (
            "DCGM_FI_DEV_DEC_UTIL",
            "How busy its decoder is, in percent.",
            number(vitals.decoder_percent),
        ),
        ("DCGM_FI_DEV_FB_USED", "MiB of its memory in use.", mebibytes(used)),
        (
            "DCGM_FI_DEV_FB_FREE",
            "MiB of its memory that programs can still have.",
            mebibytes(
                reading
                    .gpu
                    .memory
                    .zip(used)
                    .map(|(all, used)| all - used - reserved.unwrap_or_default()),
            ),
        ),
        (
            "DCGM_FI_DEV_FB_RESERVED",
            "MiB of its memory that the driver keeps.",
            mebibytes(reserved),
        ),
        (
            "DCGM_FI_DEV_GPU_TEMP",
            "Degrees Celsius of its chip.",
            number(reading.temperature_celsius),
        ),
        (
            "DCGM_FI_DEV_MEMORY_TEMP",
            "Degrees Celsius of its memory.",
            number(vitals.memory_temperature_celsius),
        ),
        ("DCGM_FI_DEV_POWER_USAGE", "Watts that it draws.", reading.power_watts),
        (
            "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
            "Millijoules since the driver was loaded.",
            count(vitals.energy_millijoules),
        ),
        ("DCGM_FI_DEV_SM_CLOCK", "MHz of its multiprocessors.", number(vitals.sm_clock_mhz)),
        ("DCGM_FI_DEV_MEM_CLOCK", "MHz of its memory.", number(vitals.memory_clock_mhz)),
        (
            "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL",
            "Corrected ECC errors since the driver was loaded.",
            count(vitals.corrected_ecc_errors),
        ),
        (
            "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL",
            "Uncorrected ECC errors since the driver was loaded.",
            count(vitals.uncorrected_ecc_errors),
        ),
        (
            "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS",
            "Rows replaced after corrected errors.",
            number(rows.map(|rows| rows.correctable)),
        ),
        (
            "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS",
            "Rows replaced after uncorrected errors.",
            number(rows.map(|rows| rows.uncorrectable)),
        ),
        (
            "DCGM_FI_DEV_ROW_REMAP_PENDING",
            "1 if a row is replaced at the next reset.",
            rows.map(|rows| f64::from(rows.is_pending)),
        ),
        (
            "DCGM_FI_DEV_ROW_REMAP_FAILURE",
            "1 if a row could not be replaced.",
            rows.map(|rows| f64::from(rows.has_failed)),
        ),
        (
            "DCGM_FI_DEV_XID_ERRORS",
            "Its latest Xid since the agent started, or 0.",
            Some(last_xid.into()),
        ),
    ] {
        page.add(name, help, labels, value);
    }
}
