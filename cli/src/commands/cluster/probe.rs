//! `probe`: this machine's GPUs, as an agent would see them.

use std::path::PathBuf;

use remuda_agent::{
    Limits,
    gpu::{self, Prober},
};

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
    let deadline = Limits::default().probe_deadline;
    let mut probe = Prober::default().probe(args.nvml_library.as_deref(), deadline).await;
    gpu::describe_outsiders(&mut probe, &[]);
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

/// The children that call the driver for an agent go without the parser and the runtime, which would be most of their memory.
pub fn as_an_agents_child() -> Option<anyhow::Result<u8>> {
    let mut arguments = std::env::args_os().skip(1);
    let verb = arguments.next()?;
    let library = arguments.next().map(PathBuf::from);
    let read = || {
        let probe = serde_json::to_string(&gpu::read_nvml(library.as_deref()))?;
        output::print(format_args!("\n{probe}"))
    };
    let test =
        || output::print(format_args!("\n{}", serde_json::to_string(&gpu::run_cuda_test())?));
    let done = match verb.to_str()? {
        gpu::PROBE_SUBCOMMAND => read(),
        gpu::WATCH_SUBCOMMAND => gpu::watch_nvml(library.as_deref()),
        gpu::LIMIT_SUBCOMMAND => gpu::set_memory_limit(library.as_deref()),
        gpu::TEST_SUBCOMMAND => test(),
        _ => return None,
    };
    Some(done.map(|()| 0))
}
