//! Finds out whose each process on a GPU is. The driver gives the node's process ids, and the node's
//! cgroups say which container each process is in.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use nix::unistd::{Uid, User};
use remuda_common::{
    base::{
        error::excerpt,
        ids::{AttemptId, NodeName},
    },
    protocol::telemetry::{GpuProcess, ProcessOwner},
};
use tokio::time::timeout;

use super::Probe;
use crate::{
    base::lookup::Lookup,
    runtime::{ContainerEngine, Tenant, cgroup},
};

/// Programs that use a GPU without taking it from jobs. The kernel cuts each name to 15 bytes.
const SERVICES: [&str; 12] = [
    "X",
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "gnome-remote-de",
    "kwin_x11",
    "kwin_wayland",
    "plasmashell",
    "sddm-greeter",
    "nvidia-cuda-mps",
    "nvidia-persiste",
    "nv-hostengine",
];
const COMMAND_BYTES: usize = 15;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// What /proc says about a process.
struct ProcessInfo {
    container_id: Option<String>,
    user: String,
    command: String,
}

impl ProcessInfo {
    /// Returns `None` if the process has gone. This blocks.
    fn read(pid: u32) -> Option<Self> {
        let read = |name: &str| {
            let bytes = fs::read(format!("/proc/{pid}/{name}")).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        let status = read("status")?;
        let uids = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
        let uid = uids.split_whitespace().next()?.parse().ok()?;
        let user = match User::from_uid(Uid::from_raw(uid)) {
            Ok(Some(user)) => user.name,
            _ => format!("uid {uid}"),
        };
        Some(Self {
            container_id: read("cgroup")?.lines().find_map(cgroup::container_id).map(str::to_owned),
            user,
            command: excerpt(read("comm")?.trim(), COMMAND_BYTES + 1),
        })
    }

    /// Copies the user and the command to a process, and marks the process if it is a service.
    fn describe(&self, process: &mut GpuProcess, more_services: &[String]) {
        let mut services = SERVICES.into_iter().chain(more_services.iter().map(String::as_str));
        if services.any(|name| name.get(..COMMAND_BYTES).unwrap_or(name) == self.command) {
            process.owner = ProcessOwner::Service;
        }
        process.user = Some(self.user.clone());
        process.command = Some(self.command.clone());
    }
}

/// Gives each process its user and command, and marks the services, without asking the container
/// engine. This blocks.
pub fn describe_processes(probe: &mut Probe, more_services: &[String]) {
    for process in probe.processes_mut() {
        if let Some(info) = ProcessInfo::read(process.pid) {
            info.describe(process, more_services);
        }
    }
}

/// A process that an earlier probe has found in an attempt's container.
#[derive(Clone)]
struct TaskProcess {
    container_id: String,
    attempt: AttemptId,
}

/// The container engine's answers during one probe.
#[derive(Default)]
struct Tenants {
    by_container_id: BTreeMap<String, Tenant>,
    /// After one call has failed, no more are made, so that the probe is not held up.
    has_engine_failed: bool,
}

/// Attributes the processes of each probe to tasks, services and outsiders.
pub struct ProcessAttributor {
    node: NodeName,
    engine: Arc<dyn ContainerEngine>,
    /// The admin's `gpu_services`.
    more_services: Vec<String>,
    /// A task's process is remembered for as long as the driver lists it, because a process that is
    /// dying has already left its cgroup.
    task_processes: BTreeMap<u32, TaskProcess>,
    lookup: Lookup<BTreeMap<u32, ProcessInfo>>,
}

impl ProcessAttributor {
    pub fn new(
        node: NodeName,
        engine: Arc<dyn ContainerEngine>,
        more_services: Vec<String>,
    ) -> Self {
        Self {
            node,
            engine,
            more_services,
            task_processes: BTreeMap::new(),
            lookup: Lookup::default(),
        }
    }

    pub async fn attribute(&mut self, probe: &mut Probe) {
        let pids: Vec<_> = probe.processes().map(|process| process.pid).collect();
        if probe.is_complete && probe.gpus.iter().all(|reading| reading.processes.is_some()) {
            self.task_processes.retain(|pid, _| pids.contains(pid));
        }
        // Looking up a user may need a directory server, which may hang.
        let read_all = move || {
            pids.into_iter().filter_map(|pid| Some((pid, ProcessInfo::read(pid)?))).collect()
        };
        let infos = self.lookup.within(LOOKUP_TIMEOUT, read_all).await.unwrap_or_default();
        let mut tenants = Tenants::default();
        for process in probe.processes_mut() {
            let info = infos.get(&process.pid);
            self.attribute_process(process, info, &mut tenants).await;
        }
    }

    async fn attribute_process(
        &mut self,
        process: &mut GpuProcess,
        info: Option<&ProcessInfo>,
        tenants: &mut Tenants,
    ) {
        let remembered = self.task_processes.get(&process.pid).cloned();
        let container_id = match &remembered {
            Some(remembered) => Some(remembered.container_id.clone()),
            None => info.and_then(|info| info.container_id.clone()),
        };
        let tenant = match &container_id {
            Some(id) => self.tenant(id, tenants).await,
            None => Some(Tenant::Other),
        };
        let (attempt, owner) = match (tenant, remembered) {
            (Some(Tenant::Attempt { id, is_running: true }), _) => (id, ProcessOwner::Task),
            (Some(Tenant::Attempt { id, is_running: false }), _) => (id, ProcessOwner::Leftover),
            // The task's container has been removed.
            (Some(Tenant::Other), Some(remembered)) => (remembered.attempt, ProcessOwner::Leftover),
            // The engine does not answer, so the task is assumed to be running still.
            (None, Some(remembered)) => (remembered.attempt, ProcessOwner::Task),
            (Some(Tenant::Other), None) => {
                if let Some(info) = info {
                    info.describe(process, &self.more_services);
                    if process.owner != ProcessOwner::Service {
                        process.owner = ProcessOwner::Outsider;
                    }
                }
                return;
            }
            (None, None) => return,
        };
        process.owner = owner;
        process.attempt = Some(attempt);
        if let Some(container_id) = container_id {
            self.task_processes.insert(process.pid, TaskProcess { container_id, attempt });
        }
    }

    /// Returns `None` if the engine does not answer.
    async fn tenant(&self, container_id: &str, tenants: &mut Tenants) -> Option<Tenant> {
        if !tenants.has_engine_failed && !tenants.by_container_id.contains_key(container_id) {
            match timeout(LOOKUP_TIMEOUT, self.engine.tenant(container_id, &self.node)).await {
                Ok(Ok(tenant)) => {
                    tenants.by_container_id.insert(container_id.to_owned(), tenant);
                }
                _ => tenants.has_engine_failed = true,
            }
        }
        tenants.by_container_id.get(container_id).copied()
    }
}
