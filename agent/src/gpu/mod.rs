//! The node's GPUs.
//!
//! [`GpuBackend`] is how the agent reads a vendor's GPUs and gives them to containers. `nvidia`
//! implements it, and so does `fake`. The other files here monitor and test the GPUs of any backend.
//!
//! docs/internals/contributing.md has the steps for another vendor, and lists what outside the trait
//! still assumes NVIDIA.

pub(crate) mod fake;
mod fault_detection;
pub(crate) mod incidents;
pub(crate) mod memory_limit;
pub(crate) mod monitor;
pub(crate) mod nvidia;
mod probe;
mod process_attribution;
pub(crate) mod task_usage;
pub(crate) mod testing;
mod watchdog;

use std::path::Path;

use async_trait::async_trait;
use remuda_common::{
    base::{ids::GpuUuid, units::Bytes},
    job::environment::Environment,
    node::doctor::Finding,
    protocol::telemetry::GpuReading,
};

pub(crate) use self::process_attribution::describe_processes;
pub use self::{fake::FakeGpus, probe::Probe};
use self::{incidents::IncidentLog, monitor::Probes, task_usage::RunningTask, testing::TestReport};
use crate::{
    base::{Capacity, Trigger},
    failure::Failure,
    runtime::{
        ContainerEngine, DeviceFile, Devices, Image, RuntimeError, trial::KnownGoodContainer,
    },
};

/// One vendor's GPUs: how to read them, and how to give them to a container.
///
/// The methods with a default are for features that a backend may lack.
#[async_trait]
pub(crate) trait GpuBackend: Send + Sync {
    /// Reads every GPU. It returns within the probe's deadline even if the driver hangs.
    async fn probe(&self, running: &[RunningTask]) -> Probe;

    /// Runs beside the agent, to report faults as they happen and to keep [`Self::status`] current.
    async fn watch(&self, _context: WatchContext) -> anyhow::Result<()> {
        Ok(())
    }

    fn status(&self) -> BackendStatus {
        BackendStatus::default()
    }

    /// The CPUs and memory that the node claims in place of its own, if its hardware is pretended.
    fn pretended_capacity(&self) -> Option<Capacity> {
        None
    }

    /// GPU memory that Linux lists as system memory, as it does on Grace Hopper. The agent subtracts
    /// it from the node's memory. This call blocks.
    fn memory_counted_as_hosts(&self) -> MemoryTotals {
        MemoryTotals::default()
    }

    /// The name of a GPU's device file, for the labels of metrics.
    fn device_name(&self, _reading: &GpuReading) -> Option<String> {
        None
    }

    /// Fails if the driver is too old for an image. The job's variables override the image's.
    fn check_image(
        &self,
        _image: &Image,
        _job_env: &Environment,
        _probe: &Probe,
    ) -> Result<(), Failure> {
        Ok(())
    }

    /// Explains why the runtime has refused an image for a requirement that the node does not meet,
    /// such as `cuda>=12.8`. `None` means that the backend does not know the requirement.
    fn explain_unmet_condition(&self, _condition: &str) -> Option<Failure> {
        None
    }

    /// Chooses how a container gets these GPUs. The result has no device files yet.
    async fn choose_devices(
        &self,
        engine: &dyn ContainerEngine,
        gpus: Vec<GpuUuid>,
        has_image: bool,
    ) -> Result<Devices, DeviceError>;

    /// Adds the device files of the GPUs that [`Self::choose_devices`] has chosen. This blocks.
    fn add_device_files(&self, _devices: &mut Devices, _probe: &Probe) -> Result<(), Failure> {
        Ok(())
    }

    /// Variables for every container, which its image or its job may override.
    fn default_variables(&self) -> Environment;

    /// Whether the container runtime reads this variable, which must then be part of the container.
    fn is_read_by_runtime(&self, name: &str) -> bool;

    /// Sets the variables that keep a container to its devices. `assigned` are the task's own GPUs,
    /// which may be fewer than it can open. Nothing overrides these variables.
    fn confine_variables(
        &self,
        env: &mut Environment,
        devices: &Devices,
        assigned: &[GpuUuid],
        image: &Image,
    );

    /// Records that a known-good container has failed with these GPUs and has run without them, so
    /// that [`Self::choose_devices`] takes another way.
    fn record_toolkit_fault(&self, _devices: &Devices, _fault: &str) {}

    /// Asks for the container toolkit to be examined again at once.
    fn recheck_toolkit(&self) {}

    /// Makes the driver limit the memory that the processes of a cgroup can take on a GPU. It is called
    /// only if a probe has offered `has_hard_limit`.
    async fn set_memory_limit(
        &self,
        _gpu: &GpuUuid,
        _cgroup: &Path,
        _bytes: Bytes,
    ) -> anyhow::Result<()> {
        anyhow::bail!("the driver has no limits on memory")
    }

    /// Runs real work on one idle GPU, in a container that also gets the node's other devices.
    async fn test_gpu(
        &self,
        engine: &dyn ContainerEngine,
        gpu: &GpuUuid,
        probe: &Probe,
        node_devices: Vec<DeviceFile>,
    ) -> Result<TestReport, Failure>;

    /// Checks the driver, for `remuda doctor`.
    fn check_driver(&self, probe: &Probe) -> Finding;

    /// Checks that an image can get a GPU, for `remuda doctor`.
    async fn check_toolkit(
        &self,
        _known_good: &KnownGoodContainer,
        _probe: &Probe,
    ) -> Result<Vec<Finding>, RuntimeError> {
        Ok(Vec::new())
    }
}

/// What a backend's background work uses.
pub(crate) struct WatchContext {
    pub probes: Probes,
    pub incidents: IncidentLog,
    pub known_good: KnownGoodContainer,
    /// Tells the agent that [`GpuBackend::status`] has changed.
    pub recheck_health: Trigger,
}

/// A backend's part of the node's inventory.
#[derive(Default)]
pub(crate) struct BackendStatus {
    /// Whether an image can get GPUs. `None` until that is known.
    pub has_toolkit: Option<bool>,
    pub warnings: Vec<String>,
}

/// Why a container cannot get its GPUs.
pub(crate) enum DeviceError {
    /// There is no working way to put GPUs into an image, and [`GpuBackend::status`] says so.
    NoToolkit(String),
    Runtime(RuntimeError),
}

/// The size of some memory, and how much of it is available.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct MemoryTotals {
    pub total: Bytes,
    pub available: Bytes,
}

/// Runs this process as a backend's helper, if its arguments ask for that.
///
/// A backend calls its driver in child processes, which are hidden subcommands of the agent's own
/// program. They start without the argument parser and the async runtime, which would be most of
/// their memory.
pub fn run_helper() -> Option<anyhow::Result<()>> {
    nvidia::helper::run_from_arguments()
}
