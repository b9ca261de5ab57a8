//! One task, as the guard of the disks sees it: where it writes, how much, and how to stop it.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use remuda_bundles::tree::{DiskUsage, measure};
use remuda_client::{files::if_present, lock};
use remuda_common::{base::units::Bytes, job::ending::ScratchExcess, protocol::agent::Launch};
use remuda_wire::{fence::LEASE, uptime::Uptime};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};

use super::{freezer::Freezer, processes::Processes};
use crate::{
    base::off_thread,
    disk::Device,
    runtime::{ContainerEngine, ContainerName, ContainerStorage},
    state_dir::AttemptDirectory,
};

/// A task with too many files to count in this time is judged by what has been counted.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(60);
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// What a task's share is worked out from. It is kept on disk, since the agent may restart.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ShareTerms {
    /// The scratch space that the task has asked for.
    pub(super) stated: Option<Bytes>,
    /// The task's memory, which stands for its part of the node.
    pub(super) memory: Bytes,
}

impl ShareTerms {
    pub fn of(launch: &Launch) -> Self {
        Self { stated: launch.role.scratch, memory: launch.memory }
    }

    /// Also forgets an excess of an earlier try to start. This blocks.
    pub fn save(self, directory: &AttemptDirectory) -> io::Result<()> {
        if_present(fs::remove_file(directory.disk_excess_file()))?;
        fs::write(directory.disk_share_file(), serde_json::to_vec(&self)?)
    }

    /// An attempt has none before its directory is made, or if an older release has started it.
    /// This blocks.
    pub(super) fn load(directory: &AttemptDirectory) -> Option<Self> {
        serde_json::from_slice(&fs::read(directory.disk_share_file()).ok()?).ok()
    }
}

/// A task's container, once it runs.
#[derive(Clone)]
pub(super) struct Container {
    pub name: ContainerName,
    pub since: Instant,
}

/// What is known of a task.
#[derive(Default, Clone)]
pub(super) struct TaskState {
    pub container: Option<Container>,
    pub processes: Option<Processes>,
    /// The task was judged before its container was known, so some of its files may have been missed.
    pub is_partly_measured: bool,
    /// `None` until the engine has been asked.
    pub storage: Option<ContainerStorage>,
    /// The guard knows the disks that `storage` is on.
    pub are_disks_watched: bool,
    pub has_ended: bool,
}

/// What a task takes up on each disk.
#[derive(Default, Clone)]
pub(super) struct Usage {
    pub by_disk: BTreeMap<Device, DiskUsage>,
    /// Whether every file has been counted.
    pub is_whole: bool,
}

/// An attempt that may have files on the node.
pub(super) struct Task {
    pub directory: AttemptDirectory,
    pub state: Mutex<TaskState>,
    /// Why the task is being stopped, once it is.
    pub excess: watch::Sender<Option<ScratchExcess>>,
    pub freezer: Freezer,
    /// An earlier run of the agent has started the task, so its files may be of any age.
    pub is_recovered: bool,
}

impl Task {
    pub fn new(directory: AttemptDirectory, uptime: Arc<Uptime>) -> Self {
        Self {
            freezer: Freezer::new(directory.fence().join(LEASE), uptime),
            directory,
            state: Mutex::default(),
            excess: watch::Sender::new(None),
            is_recovered: false,
        }
    }

    /// Takes up a task that an earlier run of the agent has left, and perhaps has left frozen. That cannot
    /// wait for the task's supervisor, which starts only when a head has answered. This blocks.
    pub fn recover(directory: AttemptDirectory, uptime: Arc<Uptime>) -> Self {
        let saved = fs::read(directory.cgroup_file()).ok();
        let processes: Option<Processes> =
            saved.and_then(|json| serde_json::from_slice(&json).ok());
        let mut task = Self::new(directory, uptime);
        task.is_recovered = true;
        if let Some(processes) = &processes
            && processes.is_frozen()
        {
            task.freezer.adopt(processes.clone());
        }
        lock(&task.state).processes = processes;
        task.update_freeze();
        task
    }

    /// Freezes or thaws the task. Returns whether another update is needed soon. This blocks.
    pub fn update_freeze(&self) -> bool {
        self.freezer.update(self.processes())
    }

    /// Finds the running container's processes, and notes them for [`Self::recover`]. This blocks.
    pub fn attach(&self, init_pid: u32) -> io::Result<()> {
        let Some(processes) = Processes::find(init_pid) else { return Ok(()) };
        let json = serde_json::to_vec(&processes)?;
        lock(&self.state).processes = Some(processes);
        fs::write(self.directory.cgroup_file(), json)
    }

    pub fn state(&self) -> TaskState {
        lock(&self.state).clone()
    }

    pub fn is_leaving(&self) -> bool {
        self.excess.borrow().is_some() || lock(&self.state).has_ended
    }

    pub fn processes(&self) -> Option<Processes> {
        self.state().processes
    }

    /// Asks the engine where the container writes, unless that is known. If the engine does not answer,
    /// the next call asks again.
    pub async fn find_storage(&self, engine: &dyn ContainerEngine) {
        let TaskState { container: Some(container), processes, storage: None, .. } = self.state()
        else {
            return;
        };
        let Ok(mut storage) = engine.container_storage(&container.name).await else { return };
        if storage.layer.is_none() {
            storage.layer = off_thread(move || processes?.upper_directory()).await;
        }
        lock(&self.state).storage = Some(storage);
    }

    /// The directories that the task can write to, each with its disk. An agent that is not root cannot
    /// see the engine's. This blocks.
    pub fn directories(&self) -> Vec<(Device, PathBuf)> {
        let ContainerStorage { layer, volumes } = self.state().storage.unwrap_or_default();
        let all = [self.directory.scratch("")].into_iter().chain(layer).chain(volumes);
        all.filter_map(|directory| Some((directory.metadata().ok()?.dev(), directory))).collect()
    }

    /// Measures the task's files. Its log is remuda's own, so only what the log directory has beyond
    /// `log_allowance` counts. This blocks.
    pub fn measure(&self, log_allowance: Bytes) -> Usage {
        let deadline = Instant::now() + MEASURE_TIMEOUT;
        let mut by_disk = BTreeMap::<Device, DiskUsage>::new();
        let log = self.directory.log();
        if let Ok(metadata) = log.metadata() {
            let mut in_log = measure_directory(&log, deadline);
            in_log.bytes -= log_allowance;
            by_disk.insert(metadata.dev(), in_log);
        }
        for (device, directory) in self.directories() {
            *by_disk.entry(device).or_default() += measure_directory(&directory, deadline);
        }
        self.add_deleted_files(&mut by_disk, deadline);
        Usage { by_disk, is_whole: Instant::now() < deadline }
    }

    fn add_deleted_files(&self, usage: &mut BTreeMap<Device, DiskUsage>, deadline: Instant) {
        let Some(processes) = self.processes() else { return };
        let layer = self.state().storage.and_then(|storage| storage.layer);
        let layer_device = layer.and_then(|layer| Some(layer.metadata().ok()?.dev()));
        let root_device = processes.root_device();
        for ((device, _), file) in processes.deleted_files(deadline) {
            let disk = if Some(device) == root_device { layer_device } else { Some(device) };
            // A file on any other device is in memory, or in a shared directory.
            if let Some(on_disk) = disk.and_then(|disk| usage.get_mut(&disk)) {
                *on_disk += file;
            }
        }
    }

    /// Kills the task, or cuts its preparation short.
    pub async fn stop(self: &Arc<Self>, excess: ScratchExcess, engine: &dyn ContainerEngine) {
        let id = self.directory.id;
        tracing::warn!(attempt = %id, "stopping it for {excess}");
        self.excess.send_replace(Some(excess));
        let task = self.clone();
        let is_killed = off_thread(move || {
            // The reason is written down first, for an agent that restarts before it has reported it.
            if let Err(error) = task.record(excess) {
                tracing::warn!(attempt = %id, "cannot record why it is stopped: {error}");
            }
            let is_killed = task.processes().is_some_and(|processes| processes.kill());
            if is_killed {
                task.freezer.let_die();
            }
            is_killed
        });
        if !is_killed.await
            && let Some(container) = self.state().container
        {
            let killed = timeout(KILL_TIMEOUT, engine.signal(&container.name, "SIGKILL")).await;
            if !matches!(killed, Ok(Ok(()))) {
                tracing::warn!(attempt = %id, "cannot kill it yet");
                // The task is judged again.
                self.excess.send_replace(None);
            }
        }
    }

    fn record(&self, excess: ScratchExcess) -> io::Result<()> {
        fs::write(self.directory.disk_excess_file(), serde_json::to_vec(&excess)?)
    }

    /// Why this agent, or an earlier run of it, has stopped the task. This blocks.
    pub fn recorded_excess(&self) -> Option<ScratchExcess> {
        let known = *self.excess.borrow();
        known.or_else(|| self.directory.disk_excess())
    }
}

/// This blocks.
fn measure_directory(directory: &Path, deadline: Instant) -> DiskUsage {
    measure(directory, deadline).unwrap_or_else(|error| {
        tracing::debug!("cannot measure {}: {error}", directory.display());
        DiskUsage::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_directory_counts_only_beyond_its_allowance() {
        let root = tempfile::tempdir().unwrap();
        let directory = AttemptDirectory::at(root.path(), "1-0-1".parse().unwrap());
        let content = vec![1; Bytes::mib(3).length()];
        for place in [directory.log(), directory.workspace()] {
            fs::create_dir_all(&place).unwrap();
            fs::write(place.join("data"), &content).unwrap();
        }
        let task = Task::new(directory, Arc::new(Uptime::open().unwrap()));
        let mebibytes = |allowance: Bytes| {
            let usage = task.measure(allowance);
            usage.by_disk.values().map(|on_disk| on_disk.bytes.0).sum::<u64>() >> 20
        };
        assert_eq!(mebibytes(Bytes::mib(256)), 3);
        assert_eq!(mebibytes(Bytes::mib(1)), 5);
    }
}
