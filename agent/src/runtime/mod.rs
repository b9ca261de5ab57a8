//! The container runtime, behind two traits with neutral types.
//!
//! [`ContainerRuntime`] is the life cycle of a container, which is all that the supervisor needs.
//! Docker implements it, and so does the fake in the coordinator's fault simulation.
//! [`ContainerEngine`] adds what the rest of a node needs: images, statistics and trials.

pub(crate) mod cgroup;
pub(crate) mod docker;
mod error;
pub(crate) mod firewall;
pub(crate) mod node_devices;
pub(crate) mod pins;
mod spec;
pub(crate) mod trial;

use std::path::PathBuf;

use async_trait::async_trait;
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        secrets::Secret,
        time::Timestamp,
        units::{Bytes, Cpus, Seconds},
    },
    node::doctor::Finding,
    protocol::agent::{Assignment, Progress},
};

pub(crate) use self::spec::{comma_separated, private_path};
use self::trial::{Trial, TrialResult};
pub use self::{
    error::{Feature, RuntimeError},
    spec::{
        ContainerName, ContainerSpec, DeviceFile, DeviceRequest, Devices, Mount, Owner, Process,
        Resources, leftover_assignment,
    },
};

/// How the name of the image for jobs that name none begins.
pub(crate) const NODE_IMAGE_PREFIX: &str = "remuda-node:";

/// Receives the progress of a long step, such as a pull.
pub type OnProgress<'a> = &'a mut (dyn FnMut(Progress) + Send);

/// Creates, watches and removes containers.
///
/// A call that fails may still have taken effect, or may take effect later. Only
/// [`Self::inspect`] says what state a container is in.
#[async_trait]
pub trait ContainerRuntime: Send + Sync {
    /// The attempts that have a container here, running or not, as far as their labels describe them.
    async fn list(&self, owner: &Owner) -> Result<Vec<Assignment>, RuntimeError>;

    async fn create(&self, spec: &ContainerSpec) -> Result<(), RuntimeError>;

    /// Starts the container that was created from `spec`.
    async fn start(&self, spec: &ContainerSpec) -> Result<(), RuntimeError>;

    /// Returns `None` if there is no such container.
    async fn inspect(&self, name: &ContainerName) -> Result<Option<ContainerStatus>, RuntimeError>;

    /// Returns once the container is not running, or does not exist.
    async fn wait(&self, name: &ContainerName) -> Result<(), RuntimeError>;

    /// Sends a signal, such as `SIGTERM`, to the init. Succeeds if the container is not running.
    async fn signal(&self, name: &ContainerName, signal: &str) -> Result<(), RuntimeError>;

    /// Removes a container if it exists. Fails if the container is running, and leaves it to run.
    async fn remove(&self, name: &ContainerName) -> Result<(), RuntimeError>;
}

/// A container runtime with everything else that a real node needs from it.
#[async_trait]
pub(crate) trait ContainerEngine: ContainerRuntime {
    /// Checks that the engine answers. Gives up after a few seconds.
    async fn ping(&self) -> Result<(), RuntimeError>;

    async fn capabilities(&self) -> Result<Capabilities, RuntimeError>;

    /// The names of the devices that the engine can add through the Container Device Interface.
    async fn cdi_devices(&self) -> Result<Vec<String>, RuntimeError>;

    /// The directories in which images take up space.
    async fn image_directories(&self) -> Result<Vec<PathBuf>, RuntimeError>;

    /// Checks the engine's version and settings, for `remuda doctor`. The error is the finding for
    /// an engine that does not answer.
    async fn check_installation(&self) -> Result<Vec<Finding>, Finding>;

    /// Looks an image up on the node, and pulls nothing.
    async fn find_image(&self, name: &str) -> Result<Option<Image>, RuntimeError>;

    /// A pull may take any time, but fails if it makes no progress for `stall_timeout`.
    async fn pull_image(
        &self,
        name: &str,
        login: Option<&Secret>,
        stall_timeout: Seconds,
        on_progress: OnProgress<'_>,
    ) -> Result<Image, RuntimeError>;

    /// The image for jobs that name none. It is nearly empty, and the node's directories are mounted
    /// over it.
    async fn node_image(&self) -> Result<Image, RuntimeError>;

    /// Every tag and digest on the node, newest image first. Gives up after a few seconds.
    async fn image_names(&self) -> Result<Vec<String>, RuntimeError>;

    /// Removes these names from an image, and the image itself unless it has other names. Returns
    /// false, and leaves the image, if a container uses it.
    async fn remove_image(&self, id: &str, names: &[String]) -> Result<bool, RuntimeError>;

    /// Gives up after a few seconds.
    async fn stats(&self, name: &ContainerName) -> Result<ContainerStats, RuntimeError>;

    /// The directories of the node that hold what a container writes outside its mounts: its writable
    /// layer and its image's volumes. Gives up after a few seconds.
    async fn container_storage(
        &self,
        name: &ContainerName,
    ) -> Result<ContainerStorage, RuntimeError>;

    /// Says whose a container is, given the id that its cgroup shows.
    async fn tenant(&self, container_id: &str, node: &NodeName) -> Result<Tenant, RuntimeError>;

    /// Runs a short container to its end, and removes it.
    async fn run_trial(&self, trial: Trial) -> Result<TrialResult, RuntimeError>;

    /// Removes the container of every trial on the machine, whoever has started it.
    async fn remove_trials(&self) -> Result<(), RuntimeError>;
}

/// What an inspection says about a container.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ContainerStatus {
    /// The container exists, and has never run.
    Created,
    Running {
        since: Option<Timestamp>,
        /// The node's process id for the container's init.
        pid: Option<u32>,
    },
    Exited(ContainerExit),
}

/// How a container has ended, as far as the runtime knows.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct ContainerExit {
    pub code: Option<i32>,
    /// The kernel has killed one of the container's processes for lack of memory.
    pub was_oom_killed: bool,
    /// When the container started, and when it ended.
    pub ran: Option<(Timestamp, Timestamp)>,
}

/// What an engine offers. This does not change while an agent runs.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    pub cpus: Cpus,
    pub has_cpusets: bool,
}

/// An image on the node, with the defaults that it gives a container.
#[derive(Default)]
pub(crate) struct Image {
    pub name: String,
    /// The id is empty for a node image that has just been made.
    pub id: String,
    /// The image's variables, as `NAME=VALUE`.
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub working_dir: Option<PathBuf>,
}

impl Image {
    /// The value that the image gives a variable.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
}

/// A container's use of resources. The counters run from its start, and any figure may be missing.
#[derive(Default, Clone, Copy)]
pub(crate) struct ContainerStats {
    pub cpu_nanoseconds: Option<u64>,
    pub received_bytes: Option<u64>,
    pub sent_bytes: Option<u64>,
    /// The memory in use, without the file cache that the kernel would give up.
    pub memory_used: Option<Bytes>,
}

/// Where the engine keeps what a container writes.
#[derive(Default, Clone)]
pub(crate) struct ContainerStorage {
    /// Not every storage driver has a directory for the writable layer, or says which it is.
    pub layer: Option<PathBuf>,
    pub volumes: Vec<PathBuf>,
}

/// Who a container belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Tenant {
    Attempt {
        id: AttemptId,
        is_running: bool,
    },
    /// The container is not one of this node's attempts, or no longer exists.
    Other,
}
