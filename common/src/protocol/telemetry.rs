//! The messages that monitoring tools may subscribe to.
//! docs/reference/monitoring.md describes them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        ids::{AttemptId, ClassName, GpuUuid, JobId, NodeName, UserName},
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    job::{cache_keys::Fingerprint, resource_usage::ResourceUsage, state::JobState},
    node::{
        inventory::{Gpu, Inventory},
        state::{GpuState, NodeState},
    },
    policy::share::Share,
    protocol::enrollment::ProtocolVersion,
};

/// The version of these messages. It rises only when a key changes its meaning. New keys may be
/// added at any time.
pub const SCHEMA: u32 = 1;

/// An agent's periodic sign of life, with its node's hardware.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Heartbeat {
    /// The version of this message's format.
    pub schema: u32,
    pub node: NodeName,
    pub time: Timestamp,
    /// The time that the agent last had from a leader, advanced by the node's uptime. Unlike
    /// `time`, it does not depend on the node's date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_time: Option<Timestamp>,
    /// The version of remuda that the agent runs.
    pub version: String,
    /// The version of the protocol that the agent uses with the coordinator.
    #[schema(value_type = u32)]
    pub protocol: ProtocolVersion,
    pub agent: AgentId,
    pub inventory: Inventory,
}

/// Identifies one run of an agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AgentId {
    /// An id that stays the same until the machine reboots. It distinguishes two machines that
    /// claim the same node name.
    pub boot: String,
    /// An id that changes each time that the agent starts.
    pub run: String,
}

/// One sample of the usage of a node, its GPUs and its tasks.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeUsage {
    /// The version of this message's format.
    pub schema: u32,
    pub node: NodeName,
    pub time: Timestamp,
    pub host: HostUsage,
    pub gpus: Vec<GpuReading>,
    /// The usage of each attempt that is running on the node.
    pub attempts: Vec<AttemptUsage>,
    /// Fingerprints of the images and the inputs that the node has cached.
    pub cached: Vec<Fingerprint>,
}

/// The CPU and memory usage of a whole node.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostUsage {
    /// The utilisation of all CPUs together since the previous sample.
    pub cpu_percent: Option<u32>,
    pub memory_total_bytes: Bytes,
    pub memory_used_bytes: Bytes,
}

/// The readings of one GPU at one moment. A reading that could not be taken is null.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuReading {
    #[serde(flatten)]
    pub gpu: Gpu,
    /// The device's minor number: the N of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub memory_used_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    pub temperature_celsius: Option<u32>,
    pub power_watts: Option<f64>,
    /// The processes that are using the GPU.
    pub processes: Option<Vec<GpuProcess>>,
    /// For a MIG slice, the ids of its GPU instance and its compute instance.
    pub instance: Option<[u32; 2]>,
    #[serde(flatten)]
    pub extended: ExtendedMetrics,
    /// The readings that could not be taken, each with the cause.
    pub unread: Vec<String>,
}

impl GpuReading {
    /// A reading of `gpu` with no measurements in it.
    pub fn unmeasured(gpu: Gpu) -> Self {
        Self {
            gpu,
            minor: None,
            memory_used_bytes: None,
            utilization_percent: None,
            temperature_celsius: None,
            power_watts: None,
            processes: None,
            instance: None,
            extended: ExtendedMetrics::default(),
            unread: Vec::new(),
        }
    }
}

/// Readings that many GPU models do not provide. Counters start when the driver is loaded.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ExtendedMetrics {
    pub pci_bus_id: Option<String>,
    /// The percentage of time in which the GPU's memory was being read or written.
    pub memory_busy_percent: Option<u32>,
    /// The memory that the driver reserves for itself. It counts as neither used nor free.
    pub memory_reserved_bytes: Option<Bytes>,
    pub encoder_percent: Option<u32>,
    pub decoder_percent: Option<u32>,
    pub sm_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub memory_temperature_celsius: Option<u32>,
    pub energy_millijoules: Option<u64>,
    pub corrected_ecc_errors: Option<u64>,
    pub uncorrected_ecc_errors: Option<u64>,
    pub remapped_rows: Option<RemappedRows>,
    /// The reasons why the GPU is slowed down, other than being idle or at its power limit.
    pub throttled_by: Vec<Throttle>,
}

words!(
    /// A reason why a GPU has lowered its clock speed.
    Throttle {
        Heat = "heat",
        PowerBrake = "power-brake",
        Hardware = "hardware",
    }
);

/// The rows of a GPU's memory that were replaced with spare rows because of errors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RemappedRows {
    /// The number of rows that were remapped because of correctable errors.
    pub correctable: u32,
    /// The number of rows that were remapped because of uncorrectable errors.
    pub uncorrectable: u32,
    /// True if a remapping will take effect when the GPU is next reset.
    pub is_pending: bool,
    /// True if a remapping has failed.
    pub has_failed: bool,
}

words!(
    /// What a process on a GPU belongs to: a running `task`, a task that has ended (`leftover`),
    /// something outside remuda (`outsider`), or a system `service` such as a display server.
    ProcessOwner {
        Task = "task",
        /// The process belongs to a task that has ended.
        Leftover = "leftover",
        /// The process was started outside remuda.
        Outsider = "outsider",
        /// A display server, a desktop program, or NVIDIA's MPS.
        Service = "service",
        /// The node has no process with this pid, or the process's container could not be looked
        /// up.
        Unknown = "unknown",
    }
);

/// A process that is using a GPU.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GpuProcess {
    pub pid: u32,
    /// The GPU memory that the process uses.
    pub memory_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    pub owner: ProcessOwner,
    /// The attempt that the process belongs to, as `JOB-TASK-NUMBER`.
    #[schema(value_type = Option<String>)]
    pub attempt: Option<AttemptId>,
    /// The user who runs the process. Set only for a process outside remuda.
    pub user: Option<String>,
    /// The process's command. Set only for a process outside remuda.
    pub command: Option<String>,
}

impl GpuProcess {
    /// A process whose owner has not been identified.
    pub fn unknown(pid: u32, memory_bytes: Option<Bytes>) -> Self {
        Self {
            pid,
            memory_bytes,
            utilization_percent: None,
            owner: ProcessOwner::Unknown,
            attempt: None,
            user: None,
            command: None,
        }
    }
}

impl std::fmt::Display for GpuProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pid = self.pid;
        if let Some(attempt) = self.attempt {
            write!(f, "job {} (pid {pid})", attempt.job)
        } else if let Some(user) = &self.user
            && let Some(command) = &self.command
        {
            write!(f, "{user} ({command}, pid {pid})")
        } else {
            write!(f, "an unknown process (pid {pid})")
        }
    }
}

/// The usage of one attempt, which is one try at running a task.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AttemptUsage {
    pub job: JobId,
    /// The task's `id` within its job.
    pub task: u32,
    /// The number of the attempt, counting from 1.
    pub attempt: u32,
    pub gpus: Vec<GpuUuid>,
    #[serde(flatten)]
    pub now: TaskSample,
    /// How many items of work the job has left, as the task last wrote to `REMUDA_REMAINING_FILE`.
    pub remaining_work: Option<f64>,
    /// What the attempt has used since it started.
    pub so_far: ResourceUsage,
}

impl AttemptUsage {
    pub fn id(&self) -> AttemptId {
        AttemptId { job: self.job, task: self.task, number: self.attempt }
    }
}

/// The usage of one task at one moment. Rates cover the time since the previous sample. A value
/// that could not be measured is null.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskSample {
    pub cpus_used: Option<Cpus>,
    pub memory_used_bytes: Option<Bytes>,
    /// The rate of incoming network traffic. Null for a task on the host's network.
    pub received_bytes_per_s: Option<Bytes>,
    /// The rate of outgoing network traffic. Null for a task on the host's network.
    pub sent_bytes_per_s: Option<Bytes>,
    /// The task's own use of each of its GPUs, in the same order as `gpus`.
    pub on_gpus: Vec<GpuUse>,
}

/// One task's use of one GPU.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GpuUse {
    pub utilization_percent: Option<u32>,
    pub memory_bytes: Option<Bytes>,
    /// True if another task, or a process outside remuda, is using the GPU too.
    pub has_company: bool,
}

impl TaskSample {
    /// The utilisation of each GPU, if all of them were read.
    fn gpu_percents(&self) -> Option<Vec<u32>> {
        self.on_gpus.iter().map(|gpu| gpu.utilization_percent).collect()
    }

    /// The mean utilisation of the task's GPUs. `None` unless it has GPUs and all of them were
    /// read.
    pub fn mean_gpu_percent(&self) -> Option<u32> {
        let percents = self.gpu_percents()?;
        let total: u32 = percents.iter().map(|percent| percent.min(&100)).sum();
        total.checked_div(percents.len() as u32)
    }

    /// The utilisation of the task's busiest GPU. `None` unless it has GPUs and all of them were
    /// read.
    pub fn highest_gpu_percent(&self) -> Option<u32> {
        self.gpu_percents()?.into_iter().max()
    }

    /// The memory used on all of the task's GPUs. `None` unless it has GPUs and all of them were
    /// read.
    pub fn gpu_memory(&self) -> Option<Bytes> {
        if self.on_gpus.is_empty() {
            return None;
        }
        self.on_gpus.iter().map(|gpu| gpu.memory_bytes).sum()
    }
}

/// A periodic summary of the whole cluster.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ClusterUsage {
    /// The version of this message's format.
    pub schema: u32,
    pub time: Timestamp,
    #[serde(flatten)]
    pub totals: Totals,
}

/// Something that happened to a job.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct JobEvent {
    /// The version of this message's format.
    pub schema: u32,
    pub time: Timestamp,
    pub job: JobId,
    pub user: UserName,
    /// The job's state after the event.
    pub state: JobState,
    /// The nodes that the event concerns.
    pub nodes: Vec<NodeName>,
    /// What happened, in words.
    pub reason: String,
}

/// Something that happened to a node or to one of its GPUs.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeEvent {
    /// The version of this message's format.
    pub schema: u32,
    pub time: Timestamp,
    pub node: NodeName,
    /// The node's state after the event.
    pub state: NodeState,
    pub kind: NodeEventKind,
    /// The GPU that the event concerns, if any. For a MIG slice, this is the whole card.
    pub gpu: Option<GpuUuid>,
    /// What happened, in words.
    pub reason: Option<String>,
}

words!(
    /// What happened to a node. `state` is a change in the node's state or in the reason for it.
    /// `gpu-error` is a fault on a GPU, whatever its consequences. `quarantined` and `resumed` mean
    /// that a GPU left or returned to service. `removed` means that the node left the cluster.
    NodeEventKind {
        State = "state",
        GpuError = "gpu-error",
        Quarantined = "quarantined",
        Resumed = "resumed",
        Removed = "removed",
    }
);

/// Counts of the cluster's jobs, nodes and GPUs, and each class's share.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Totals {
    /// The number of jobs in each state. Final states count every job since the cluster was
    /// created.
    pub jobs: BTreeMap<JobState, u64>,
    /// The number of nodes in each state.
    pub nodes: BTreeMap<NodeState, u64>,
    /// The number of GPUs in each state.
    pub gpus: BTreeMap<GpuState, u64>,
    /// What each class is entitled to, holds and waits for.
    pub classes: BTreeMap<ClassName, Share>,
}
