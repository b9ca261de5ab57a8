//! NVIDIA's GPUs. Only this directory knows NVML, CUDA, the container toolkit, and NVIDIA's device files
//! and variables.

mod cuda_test;
mod devices;
mod doctor;
pub mod environment;
pub mod helper;
mod image_requirement;
mod numa_memory;
mod nvml;
mod toolkit;
mod xid_listener;

use std::{
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use async_trait::async_trait;
use remuda_client::lock;
use remuda_common::{
    base::{
        ids::GpuUuid,
        units::{Bytes, Seconds},
    },
    job::environment::Environment,
    node::doctor::Finding,
    protocol::telemetry::GpuReading,
};

use self::{
    devices::{Access, Injector},
    helper::Helpers,
    numa_memory::GpuNumaNodes,
    nvml::MemoryLimit,
    toolkit::{RENEW_CDI, Toolkit},
    xid_listener::XidListener,
};
use super::{
    BackendStatus, DeviceError, GpuBackend, MemoryTotals, Probe, WatchContext,
    task_usage::RunningTask, testing::TestReport,
};
use crate::{
    failure::Failure,
    runtime::{
        ContainerEngine, DeviceFile, Devices, Image, RuntimeError, trial::KnownGoodContainer,
    },
};

/// The parts of the agent's configuration that this backend uses.
pub struct Settings {
    /// NVML's library, if it is not on the loader's usual path.
    pub nvml_library: Option<PathBuf>,
    /// How long a call to NVML may take.
    pub nvml_timeout: Seconds,
    /// How often the agent looks for a newly installed container toolkit.
    pub toolkit_poll_interval: Seconds,
}

/// The backend for NVIDIA's GPUs. It is also what a node without GPUs runs, since a driver may be
/// installed at any time.
pub struct Nvidia {
    helpers: Helpers,
    toolkit: Toolkit,
    xid_listener: XidListener,
    numa_nodes: Mutex<GpuNumaNodes>,
    /// The latest task that got its GPUs through the hook has [`Access::Revocable`].
    has_revocable_access: AtomicBool,
}

impl Nvidia {
    pub fn new(settings: Settings) -> Self {
        Self {
            helpers: Helpers::new(settings.nvml_library, settings.nvml_timeout),
            toolkit: Toolkit::new(settings.toolkit_poll_interval),
            xid_listener: XidListener::default(),
            numa_nodes: Mutex::new(GpuNumaNodes::new("/".into())),
            has_revocable_access: AtomicBool::new(false),
        }
    }
}

#[async_trait]
impl GpuBackend for Nvidia {
    async fn probe(&self, _: &[RunningTask]) -> Probe {
        let mut probe = self.helpers.probe().await;
        self.toolkit.mark_failed_gpus(&mut probe);
        probe
    }

    async fn watch(&self, context: WatchContext) -> anyhow::Result<()> {
        tokio::try_join!(
            self.xid_listener.run(&self.helpers, &context),
            self.toolkit.watch(&context)
        )?;
        Ok(())
    }

    fn status(&self) -> BackendStatus {
        let mut status = self.toolkit.status();
        status.warnings.extend(self.xid_listener.warning());
        if self.has_revocable_access.load(Ordering::Relaxed) {
            status.warnings.push(format!(
                "Docker has no CDI names for the GPUs, and their device files are not known, so \
                 `systemctl daemon-reload` may cut jobs off from them; with Docker 28.2 or later, \
                 {RENEW_CDI}"
            ));
        }
        status
    }

    fn memory_counted_as_hosts(&self) -> MemoryTotals {
        lock(&self.numa_nodes).memory()
    }

    fn device_name(&self, reading: &GpuReading) -> Option<String> {
        reading.minor.map(|minor| format!("nvidia{minor}"))
    }

    fn check_image(
        &self,
        image: &Image,
        job_env: &Environment,
        probe: &Probe,
    ) -> Result<(), Failure> {
        image_requirement::check(image, job_env, probe)
    }

    fn explain_unmet_condition(&self, condition: &str) -> Option<Failure> {
        image_requirement::explain_unmet(condition)
    }

    async fn choose_devices(
        &self,
        engine: &dyn ContainerEngine,
        gpus: Vec<GpuUuid>,
        has_image: bool,
    ) -> Result<Devices, DeviceError> {
        if gpus.is_empty() || !has_image {
            return Ok(Devices { gpus, ..Devices::default() });
        }
        let cdi_devices = engine.cdi_devices().await.map_err(DeviceError::Runtime)?;
        match self.toolkit.choose(&cdi_devices, &gpus) {
            Some(injector) => Ok(injector.devices(gpus)),
            None => Err(DeviceError::NoToolkit(
                "the node has no working NVIDIA container toolkit".to_owned(),
            )),
        }
    }

    fn add_device_files(&self, devices: &mut Devices, probe: &Probe) -> Result<(), Failure> {
        if devices.gpus.is_empty() {
            return Ok(());
        }
        let access = devices::add_gpu_files(devices, probe)?;
        if Injector::of(devices) == Some(Injector::Hook) {
            self.has_revocable_access.store(access == Access::Revocable, Ordering::Relaxed);
        }
        Ok(())
    }

    fn default_variables(&self) -> Environment {
        environment::defaults()
    }

    fn is_read_by_runtime(&self, name: &str) -> bool {
        environment::is_read_by_hook(name)
    }

    fn confine_variables(
        &self,
        env: &mut Environment,
        devices: &Devices,
        assigned: &[GpuUuid],
        image: &Image,
    ) {
        environment::confine(env, devices, assigned, image);
    }

    fn record_toolkit_fault(&self, devices: &Devices, fault: &str) {
        if let Some(injector) = Injector::of(devices) {
            self.toolkit.record_fault(injector, &devices.gpus, fault);
        }
    }

    fn recheck_toolkit(&self) {
        self.toolkit.recheck();
    }

    async fn set_memory_limit(
        &self,
        gpu: &GpuUuid,
        cgroup: &Path,
        bytes: Bytes,
    ) -> anyhow::Result<()> {
        let limit = MemoryLimit { gpu: gpu.clone(), cgroup: cgroup.to_owned(), bytes };
        self.helpers.set_memory_limit(&limit).await
    }

    async fn test_gpu(
        &self,
        engine: &dyn ContainerEngine,
        gpu: &GpuUuid,
        probe: &Probe,
        node_devices: Vec<DeviceFile>,
    ) -> Result<TestReport, Failure> {
        let devices = Devices { gpus: vec![gpu.clone()], request: None, files: node_devices };
        cuda_test::run_in_container(engine, devices, probe, self.helpers.nvml_library()).await
    }

    fn check_driver(&self, probe: &Probe) -> Finding {
        doctor::check_driver(probe)
    }

    async fn check_toolkit(
        &self,
        known_good: &KnownGoodContainer,
        probe: &Probe,
    ) -> Result<Vec<Finding>, RuntimeError> {
        doctor::check_toolkit(known_good, probe).await
    }
}
