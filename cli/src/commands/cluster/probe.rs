//! `probe`: this machine's GPUs, as an agent would see them.

use std::path::PathBuf;

use remuda_agent::{Config, node::doctor};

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
    args.format.print(&probe, |probe| {
        let rows = probe.gpus.iter().map(|reading| {
            let with_unit = |value: Option<u32>, unit| or_dash(value.map(|n| format!("{n}{unit}")));
            [
                reading.gpu.index.to_string(),
                or_dash(reading.gpu.model.as_ref()),
                or_dash(reading.gpu.memory),
                or_dash(reading.memory_used_bytes),
                with_unit(reading.utilization_percent, "%"),
                with_unit(reading.temperature_celsius, " °C"),
                with_unit(reading.power_watts.map(|watts| watts.round() as u32), " W"),
                joined(&reading.gpu.topology.nvlink_peers, ","),
                or_dash(reading.gpu.topology.numa_node),
                or_dash(reading.minor),
                reading.gpu.uuid.to_string(),
            ]
        });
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
        let mut lines = if probe.gpus.is_empty() {
            vec![format!("no GPUs: {}", or_dash(probe.fault.as_ref()))]
        } else {
            [output::table(header, rows)].into_iter().chain(probe.fault.clone()).collect()
        };
        for reading in &probe.gpus {
            let processes =
                reading.processes.iter().flatten().map(|process| format!("in use by {process}"));
            let throttles =
                reading.vitals.throttled_by.iter().map(|cause| format!("throttled: {cause}"));
            let remarks = reading
                .gpu
                .fault
                .iter()
                .chain(&reading.unread)
                .cloned()
                .chain(throttles)
                .chain(processes);
            lines.extend(remarks.map(|remark| format!("GPU {}: {remark}", reading.gpu.index)));
        }
        lines.extend(probe.driver_version.iter().map(|version| format!("driver {version}")));
        lines.extend(probe.cuda_version.map(|version| format!("CUDA up to {version}")));
        lines.join("\n")
    })
}

/// Runs this process as one of the children that call the GPU driver for an agent, if it is one.
pub fn as_an_agents_child() -> Option<anyhow::Result<u8>> {
    Some(remuda_agent::gpu::run_helper()?.map(|()| 0))
}
