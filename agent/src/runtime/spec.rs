//! The description of a container, in terms that any runtime can carry out.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use remuda_common::{
    base::{
        ids::{AttemptId, ClusterId, GpuUuid, NodeName},
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{directories::PRIVATE, environment::Environment, spec::DEFAULT_GRACE},
    protocol::agent::{Assignment, StopOrder},
};

/// A path in the directory that remuda keeps for its own files inside every container.
pub fn private_path(name: &str) -> PathBuf {
    Path::new(PRIVATE).join(name)
}

/// A list of GPUs, as labels and variables give it. An empty list is an empty string.
pub fn comma_separated(gpus: &[GpuUuid]) -> String {
    let uuids: Vec<_> = gpus.iter().map(GpuUuid::as_str).collect();
    uuids.join(",")
}

/// The node and the cluster that a container belongs to. Several agents can share one runtime.
#[derive(Debug, Clone)]
pub struct Owner {
    pub cluster: ClusterId,
    pub node: NodeName,
}

impl Owner {
    pub fn container_name(&self, attempt: AttemptId) -> ContainerName {
        ContainerName(format!("remuda-{}-{}-{attempt}", self.cluster, self.node))
    }
}

/// The name of a container. A runtime refuses a second container with the same name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerName(pub(super) String);

impl fmt::Display for ContainerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An attempt's container. The runtime also drops all capabilities, and filters system calls.
#[derive(Debug, Clone)]
pub struct ContainerSpec {
    pub owner: Owner,
    /// The runtime keeps this in labels, so that an agent that restarts can adopt the container.
    pub assignment: Assignment,
    pub image: String,
    pub process: Process,
    pub resources: Resources,
    pub uses_node_network: bool,
    pub mounts: Vec<Mount>,
    pub devices: Devices,
}

impl ContainerSpec {
    pub fn name(&self) -> ContainerName {
        self.owner.container_name(self.assignment.id)
    }
}

/// The process that runs as PID 1 of a container.
#[derive(Debug, Default, Clone)]
pub struct Process {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub env: Environment,
    pub uid: u32,
    pub gid: u32,
    /// The user's supplementary groups.
    pub groups: Vec<u32>,
    /// The time between SIGTERM and SIGKILL, if something other than remuda stops the container.
    pub stop_timeout: Seconds,
}

/// The limits on a container's CPUs, memory and processes.
#[derive(Debug, Default, Clone)]
pub struct Resources {
    pub cpus: Cpus,
    /// The CPUs that the container is pinned to, unless it may use them all.
    pub cpuset: Option<Vec<u32>>,
    pub memory_limit: Option<Bytes>,
    /// The limit on processes and threads.
    pub process_limit: Option<u64>,
    pub shm_size: Bytes,
    pub has_unlimited_memlock: bool,
}

/// Something that is mounted in a container.
#[derive(Debug, Clone)]
pub enum Mount {
    /// A file or directory of the node.
    Bind {
        source: PathBuf,
        target: PathBuf,
        read_only: bool,
        /// Later mounts under `source`, such as those of autofs, appear in the container too.
        propagates: bool,
    },
    /// An empty, read-only directory.
    EmptyDirectory { target: PathBuf },
}

impl Mount {
    pub fn read_only(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self::Bind {
            source: source.into(),
            target: target.into(),
            read_only: true,
            propagates: false,
        }
    }

    pub fn writable(source: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Self {
        Self::Bind {
            source: source.into(),
            target: target.into(),
            read_only: false,
            propagates: false,
        }
    }

    pub fn target(&self) -> &Path {
        match self {
            Self::Bind { target, .. } | Self::EmptyDirectory { target } => target,
        }
    }
}

/// The devices that a container gets.
#[derive(Debug, Default, Clone)]
pub struct Devices {
    /// The real GPUs that `request` and `files` let the container open.
    pub gpus: Vec<GpuUuid>,
    /// How the driver's libraries get into an image. A job without an image has the node's own.
    pub request: Option<DeviceRequest>,
    pub files: Vec<DeviceFile>,
}

impl Devices {
    /// Adds device files under their own paths, unless the container has those paths already.
    pub fn add_files(&mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) {
        for path in paths {
            let path = path.into();
            if self.files.iter().all(|known| known.in_container != path) {
                self.files.push(DeviceFile { on_node: path.clone(), in_container: path });
            }
        }
    }
}

/// A device file that a container may read and write.
#[derive(Debug, Clone)]
pub struct DeviceFile {
    pub on_node: PathBuf,
    pub in_container: PathBuf,
}

/// Asks the runtime to add GPUs, with their driver's libraries, to a container.
#[derive(Debug, Clone)]
pub enum DeviceRequest {
    /// Through the Container Device Interface.
    Cdi { names: Vec<String> },
    /// Through a vendor's hook, which the runtime knows by the name of its driver.
    Hook { driver: String, ids: Vec<String> },
}

/// An assignment for an attempt of which only traces are on the node, and which the coordinator may
/// no longer want. A supervisor never starts such an attempt.
pub fn leftover_assignment(id: AttemptId) -> Assignment {
    Assignment {
        id,
        gpus: Vec::new(),
        gpu_share: Gpus::whole(1),
        gpu_memory_limit: None,
        has_predicted_memory: false,
        is_colocated: false,
        user: None,
        may_start: true,
        follows: None,
        started: true,
        warn: false,
        stop: Some(StopOrder::PLAIN),
        grace: DEFAULT_GRACE,
        incarnation: u32::MAX,
    }
}
