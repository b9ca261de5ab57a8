//! The messages that monitoring tools may subscribe to. docs/api.md describes them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{JobState, NodeState, Totals},
    ids::{GpuUuid, JobId, NodeName, UserName},
    inventory::{Gpu, Inventory},
    time::Timestamp,
    units::{Bytes, Cpus},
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
    pub agent: AgentId,
    pub inventory: Inventory,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct AgentId {
    /// The same across restarts. It tells apart two machines that claim one name.
    pub install: String,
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
            unread: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GpuProcess {
    pub pid: u32,
    pub memory_bytes: Option<Bytes>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AttemptUsage {
    pub job: JobId,
    pub task: u32,
    pub attempt: u32,
    pub gpus: Vec<GpuUuid>,
    /// CPUs kept busy since the previous sample.
    pub cpus_used: Option<Cpus>,
    /// The items of work that its job has left, as the task last wrote to `REMUDA_REMAINING_FILE`.
    pub remaining_work: Option<f64>,
    pub memory_used_bytes: Option<Bytes>,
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
    pub reason: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeEvent {
    pub schema: u32,
    pub time: Timestamp,
    pub node: NodeName,
    pub state: NodeState,
    pub reason: Option<String>,
}
