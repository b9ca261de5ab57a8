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
    protocol::enrollment::Protocol,
};

/// Raised only when a key changes its meaning. New keys may come at any time.
pub const SCHEMA: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Heartbeat {
    pub schema: u32,
    pub node: NodeName,
    pub time: Timestamp,
    /// The agent's version.
    pub version: String,
    /// Of what it says to the coordinator.
    #[schema(value_type = u32)]
    pub protocol: Protocol,
    pub agent: AgentId,
    pub inventory: Inventory,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AgentId {
    /// The same until its machine boots again. It tells apart two machines that claim one name.
    pub boot: String,
    /// New at each start.
    pub run: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeUsage {
    pub schema: u32,
    pub node: NodeName,
    pub time: Timestamp,
    pub host: HostUsage,
    pub gpus: Vec<GpuReading>,
    pub attempts: Vec<AttemptUsage>,
    /// Its images, and the inputs in its cache.
    pub cached: Vec<Fingerprint>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct HostUsage {
    /// Of all CPUs, since the previous sample.
    pub cpu_percent: Option<u32>,
    pub memory_total_bytes: Bytes,
    pub memory_used_bytes: Bytes,
}

/// One GPU at one moment. Any reading may be missing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct GpuReading {
    #[serde(flatten)]
    pub gpu: Gpu,
    /// The N of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub memory_used_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    pub temperature_celsius: Option<u32>,
    pub power_watts: Option<f64>,
    pub processes: Option<Vec<GpuProcess>>,
    /// The GPU instance and the compute instance of a MIG slice.
    pub instance: Option<[u32; 2]>,
    #[serde(flatten)]
    pub vitals: ExtendedMetrics,
    /// Each missing reading, with the cause.
    pub unread: Vec<String>,
}

impl GpuReading {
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
            vitals: ExtendedMetrics::default(),
            unread: Vec::new(),
        }
    }
}

/// Readings that many models lack. Counts are since the driver was loaded.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ExtendedMetrics {
    pub pci_bus_id: Option<String>,
    pub memory_busy_percent: Option<u32>,
    /// What the driver keeps for itself. It is neither used nor free.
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
    /// What slows it down, other than idleness or its power limit.
    pub throttled_by: Vec<Throttle>,
}

words!(Throttle {
    Heat = "heat",
    PowerBrake = "power-brake",
    Hardware = "hardware",
});

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct RemappedRows {
    pub correctable: u32,
    pub uncorrectable: u32,
    /// It takes effect at the next reset.
    pub is_pending: bool,
    pub has_failed: bool,
}

words!(ProcessOwner {
    Task = "task",
    /// Of a task that has ended.
    Leftover = "leftover",
    Outsider = "outsider",
    /// A display server, a desktop's program, or MPS.
    Service = "service",
    /// The host has no such process, or its container could not be asked about.
    Unknown = "unknown",
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GpuProcess {
    pub pid: u32,
    pub memory_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    pub owner: ProcessOwner,
    /// As `JOB-TASK-NUMBER`.
    #[schema(value_type = Option<String>)]
    pub attempt: Option<AttemptId>,
    /// These two are of processes outside remuda.
    pub user: Option<String>,
    pub command: Option<String>,
}

impl GpuProcess {
    pub fn unknown(pid: u32, memory_bytes: Option<Bytes>) -> Self {
        let owner = ProcessOwner::Unknown;
        Self {
            pid,
            memory_bytes,
            utilization_percent: None,
            owner,
            attempt: None,
            user: None,
            command: None,
        }
    }
}

impl std::fmt::Display for GpuProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.attempt, self.user.as_ref().zip(self.command.as_ref())) {
            (Some(id), _) => write!(f, "job {} (pid {})", id.job, self.pid),
            (_, Some((user, command))) => write!(f, "{user} ({command}, pid {})", self.pid),
            _ => write!(f, "an unknown process (pid {})", self.pid),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AttemptUsage {
    pub job: JobId,
    pub task: u32,
    pub attempt: u32,
    pub gpus: Vec<GpuUuid>,
    #[serde(flatten)]
    pub now: TaskSample,
    /// The items of work that its job has left, as the task last wrote to `REMUDA_REMAINING_FILE`.
    pub remaining_work: Option<f64>,
    pub so_far: ResourceUsage,
}

impl AttemptUsage {
    pub fn id(&self) -> AttemptId {
        AttemptId { job: self.job, task: self.task, number: self.attempt }
    }
}

/// One task at one moment. Rates are since the previous sample. Null is what could not be measured.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskSample {
    pub cpus_used: Option<Cpus>,
    pub memory_used_bytes: Option<Bytes>,
    /// Null for a task on the host's network.
    pub received_bytes_per_s: Option<Bytes>,
    pub sent_bytes_per_s: Option<Bytes>,
    /// Its own use of each of its GPUs, in their order.
    pub on_gpus: Vec<GpuUse>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GpuUse {
    pub utilization_percent: Option<u32>,
    pub memory_bytes: Option<Bytes>,
    /// Another task or an outsider is on it too.
    pub has_company: bool,
}

impl TaskSample {
    fn each_gpu_percent(&self) -> Option<Vec<u32>> {
        self.on_gpus.iter().map(|gpu| gpu.utilization_percent).collect()
    }

    /// Like the next two, only if every one of its GPUs was read.
    pub fn mean_gpu_percent(&self) -> Option<u32> {
        let each = self.each_gpu_percent()?;
        each.iter().map(|percent| percent.min(&100)).sum::<u32>().checked_div(each.len() as u32)
    }

    pub fn highest_gpu_percent(&self) -> Option<u32> {
        self.each_gpu_percent()?.into_iter().max()
    }

    pub fn gpu_memory(&self) -> Option<Bytes> {
        self.on_gpus.first().and(self.on_gpus.iter().map(|gpu| gpu.memory_bytes).sum())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ClusterUsage {
    pub schema: u32,
    pub time: Timestamp,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct JobEvent {
    pub schema: u32,
    pub time: Timestamp,
    pub job: JobId,
    pub user: UserName,
    pub state: JobState,
    /// Those that the change is on.
    pub nodes: Vec<NodeName>,
    pub reason: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeEvent {
    pub schema: u32,
    pub time: Timestamp,
    pub node: NodeName,
    pub state: NodeState,
    pub kind: NodeEventKind,
    /// The card that it is about.
    pub gpu: Option<GpuUuid>,
    pub reason: Option<String>,
}

words!(NodeEventKind {
/// Its state, or the reason for that, has changed.
State = "state",
/// An Xid or another symptom, whatever follows from it.
GpuError = "gpu-error",
Quarantined = "quarantined",
Resumed = "resumed",
    Removed = "removed",
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Totals {
    /// By state. Final states count since the cluster began.
    pub jobs: BTreeMap<JobState, u64>,
    pub nodes: BTreeMap<NodeState, u64>,
    pub gpus: BTreeMap<GpuState, u64>,
    pub classes: BTreeMap<ClassName, Share>,
}
