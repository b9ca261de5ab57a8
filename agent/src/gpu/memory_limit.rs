//! Makes the driver hold a task to its share of a GPU's memory, where the driver can. The limit is set
//! on the container's cgroup, so the init holds the command back until that is done.

use std::{io, sync::Arc};

use anyhow::Context;
use remuda_common::{
    base::{error::excerpt, limits::DETAIL_CHARACTERS},
    protocol::agent::{Assignment, Launch},
};
use tokio::sync::watch;

use super::{GpuBackend, Probe, monitor::Probes};
use crate::{
    base::{off_thread, send_if_changed},
    runtime::cgroup,
    state_dir::AttemptDirectory,
};

/// Sets hard limits, and remembers whether the latest one has failed.
pub struct MemoryLimiter {
    backend: Arc<dyn GpuBackend>,
    probes: Probes,
    failure: watch::Sender<Option<String>>,
}

impl MemoryLimiter {
    pub fn new(backend: Arc<dyn GpuBackend>, probes: Probes) -> Self {
        Self { backend, probes, failure: watch::Sender::new(None) }
    }

    /// Why the driver did not take the latest limit, if it did not.
    pub fn failure(&self) -> watch::Receiver<Option<String>> {
        self.failure.subscribe()
    }

    /// Whether a task gets a hard limit. A size that remuda has guessed gets none, because such a job
    /// is given more memory only after the watchdog has stopped it.
    pub fn applies(&self, assignment: &Assignment, launch: &Launch, probe: &Probe) -> bool {
        let reading = assignment.gpus.first().and_then(|gpu| probe.reading(gpu));
        // After a failure the probes offer no hard limit, but each new task tries again.
        let is_supported = reading.is_some_and(|reading| reading.gpu.has_hard_limit)
            || self.failure.borrow().is_some();
        is_supported && assignment.gpu_memory_limit.is_some() && !launch.role.auto_gpu_memory
    }

    /// If the init is holding the command back, sets the limit and releases the command. The command is
    /// released even if the driver refuses the limit.
    pub async fn impose(
        &self,
        assignment: &Assignment,
        directory: AttemptDirectory,
        init_pid: Option<u32>,
    ) -> io::Result<()> {
        let to_check = directory.clone();
        if !off_thread(move || to_check.is_command_held()).await {
            return Ok(());
        }
        let failure = self.set(assignment, init_pid).await.err().map(|error| {
            let text = format!(
                "only the watchdog limits GPU memory, since the driver's limit failed: {error:#}"
            );
            excerpt(&text, DETAIL_CHARACTERS)
        });
        // If the task was killed meanwhile, the result says nothing about the driver.
        let is_running =
            tokio::fs::try_exists(format!("/proc/{}", init_pid.unwrap_or_default())).await?;
        if is_running && send_if_changed(&self.failure, failure) {
            self.probes.request();
        }
        off_thread(move || directory.release_command()).await
    }

    async fn set(&self, assignment: &Assignment, init_pid: Option<u32>) -> anyhow::Result<()> {
        let Some(gpu) = assignment.gpus.first() else { return Ok(()) };
        let Some(bytes) = assignment.gpu_memory_limit else { return Ok(()) };
        let pid = init_pid.context("Docker gives no process id")?;
        let cgroups = tokio::fs::read_to_string(format!("/proc/{pid}/cgroup")).await?;
        let path = cgroups
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .filter(|path| cgroup::container_id(path).is_some())
            .context("the container has no cgroup v2 of its own")?;
        let root = off_thread(cgroup::v2_root).await.context("no cgroup v2 is mounted")?;
        self.backend.set_memory_limit(gpu, &root.join(path), bytes).await
    }
}
