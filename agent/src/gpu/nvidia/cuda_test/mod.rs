//! Tests one GPU with real CUDA work. `container` describes the container in which the test runs, and
//! `cuda` is the work inside it.

mod container;
mod cuda;

use std::path::Path;

pub use self::cuda::run;
use crate::{
    base::off_thread,
    failure::Failure,
    gpu::{Probe, testing::TestReport},
    runtime::{ContainerEngine, Devices},
};

/// Tests the one GPU in `devices`.
pub async fn run_in_container(
    engine: &dyn ContainerEngine,
    devices: Devices,
    probe: &Probe,
    nvml_library: Option<&Path>,
) -> Result<TestReport, Failure> {
    let probe = probe.clone();
    let nvml_library = nvml_library.map(Path::to_owned);
    let trial =
        off_thread(move || container::trial(devices, &probe, nvml_library.as_deref())).await?;
    let result = engine.run_trial(trial).await?;
    let report = result.output.lines().rev().find_map(|line| serde_json::from_str(line).ok());
    report.ok_or_else(|| result.to_failure())
}
