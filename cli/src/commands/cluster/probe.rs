//! `probe`: this machine's GPUs, as an agent would see them.

use std::path::PathBuf;

use remuda_agent::{Config, gpu::Probe, node::doctor};
use remuda_common::protocol::telemetry::GpuReading;

use crate::output::{self, Format, joined, or_dash};

#[derive(clap::Args)]
pub struct Args {
    /// The NVML library [default: libnvidia-ml.so.1 on the library path]
    #[arg(long, value_name = "PATH")]
    nvml_library: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub async fn show(args: Args) -> anyhow::Result<()> {
    // A probe uses no state directory.
    let config = Config { nvml_library: args.nvml_library, ..Config::new(PathBuf::new()) };
    let probe = doctor::probe(&config).await;
    args.format.print(&probe, describe)
}

fn gpu_row(reading: &GpuReading) -> [String; 11] {
    let with_unit =
        |value: Option<u32>, unit| or_dash(value.map(|number| format!("{number}{unit}")));
    let gpu = &reading.gpu;
    [
        gpu.index.to_string(),
        or_dash(gpu.model.as_ref()),
        or_dash(gpu.memory),
        or_dash(reading.memory_used_bytes),
        with_unit(reading.utilization_percent, "%"),
        with_unit(reading.temperature_celsius, " °C"),
        with_unit(reading.power_watts.map(|watts| watts.round() as u32), " W"),
        joined(&gpu.topology.nvlink_peers, ","),
        or_dash(gpu.topology.numa_node),
        or_dash(reading.minor),
        gpu.uuid.to_string(),
    ]
}

/// What the table has no column for: faults, values that could not be read, throttling and processes.
fn remarks(reading: &GpuReading) -> Vec<String> {
    let mut remarks = Vec::new();
    remarks.extend(reading.gpu.fault.clone());
    remarks.extend(reading.unread.iter().cloned());
    for cause in &reading.extended.throttled_by {
        remarks.push(format!("throttled: {cause}"));
    }
    for process in reading.processes.iter().flatten() {
        remarks.push(format!("in use by {process}"));
    }
    remarks
}

fn describe(probe: &Probe) -> String {
    let mut lines = Vec::new();
    if probe.gpus.is_empty() {
        lines.push(format!("no GPUs: {}", or_dash(probe.fault.as_ref())));
    } else {
        let header = [
            "GPU",
            "MODEL",
            "MEMORY",
            "USED",
            "BUSY",
            "HEAT",
            "POWER",
            "NVLINK TO",
            "NUMA",
            "MINOR",
            "UUID",
        ];
        lines.push(output::table(header, probe.gpus.iter().map(gpu_row)));
        lines.extend(probe.fault.clone());
    }
    for reading in &probe.gpus {
        for remark in remarks(reading) {
            lines.push(format!("GPU {}: {remark}", reading.gpu.index));
        }
    }
    if let Some(version) = &probe.driver_version {
        lines.push(format!("driver {version}"));
    }
    if let Some(version) = probe.cuda_version {
        lines.push(format!("CUDA up to {version}"));
    }
    lines.join("\n")
}
