//! Nodes and GPUs, as the REST API lists them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{
        ids::{GpuUuid, JobId, NodeName, PoolName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    node::{
        cuda::CudaVersion,
        gpu_fault::Quarantine,
        maintenance::Drain,
        score::{Points, ScoreParts},
        state::{GpuState, NodeState},
    },
    protocol::telemetry::GpuProcess,
};

/// A node, with its state and its resources.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeView {
    pub name: NodeName,
    pub state: NodeState,
    /// What is wrong with the node or its GPUs, or why it has no GPUs.
    pub reason: Option<String>,
    /// The score that the node has earned from its successful and failed starts. It ranges from -10
    /// to 10, and 0 is neutral.
    pub score: Points,
    pub score_parts: ScoreParts,
    /// The number of tasks that are starting on the node.
    pub starts_in_flight: u32,
    /// The number of tasks that may be starting on the node at once.
    pub starts_allowed: u32,
    /// After a failed start, the time until which the node takes no jobs.
    pub back_off_until: Option<Timestamp>,
    pub drain: Option<Drain>,
    pub pool: PoolName,
    pub gpus_total: u32,
    pub gpus_free: u32,
    pub cpus_total: Cpus,
    pub cpus_free: Cpus,
    pub memory_total_bytes: Bytes,
    pub memory_free_bytes: Bytes,
    /// The disk space that jobs may use.
    #[serde(default)]
    pub scratch_total_bytes: Bytes,
    /// The part of that space which no task has asked for.
    #[serde(default)]
    pub scratch_free_bytes: Bytes,
    /// The CPUs that processes outside remuda use. They do not count as free.
    pub outside_cpus: Cpus,
    /// The memory that processes outside remuda use. It does not count as free.
    pub outside_memory_bytes: Bytes,
    /// True if the node's GPUs, CPUs and memory are simulated.
    pub fake: bool,
    pub driver_version: Option<String>,
    /// The newest CUDA version that the node's driver supports.
    #[schema(value_type = Option<String>)]
    pub cuda_version: Option<CudaVersion>,
    /// Whether the node has a working NVIDIA container toolkit, which a job with an image needs for
    /// its GPUs. Null if that is not known.
    pub has_toolkit: Option<bool>,
    pub labels: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    /// The jobs that have a task on the node.
    pub jobs: Vec<JobId>,
}

/// A GPU or a MIG slice, with its state and its usage.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct GpuView {
    pub uuid: GpuUuid,
    pub node: NodeName,
    /// The index of the card on its node.
    pub index: u32,
    pub model: Option<String>,
    pub memory_bytes: Option<Bytes>,
    pub state: GpuState,
    pub reason: Option<String>,
    /// The jobs that have a task on the GPU.
    pub jobs: Vec<JobId>,
    /// The fraction of the GPU that a job could still get, from 0 to 1.
    pub share_free: Gpus,
    /// True if the driver keeps a task with a fraction of the GPU within its part of the memory.
    /// Otherwise only remuda's watchdog enforces that limit.
    #[serde(default)]
    pub has_hard_limit: bool,
    /// True if the GPU is simulated.
    pub fake: bool,
    pub memory_used_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    /// For a MIG slice, the UUID of its card.
    pub slice_of: Option<GpuUuid>,
    /// True if the GPU is quarantined, missing or broken. A GPU that is merely in use outside
    /// remuda is not faulty.
    pub is_faulty: bool,
    pub quarantine: Option<Quarantine>,
    pub drain: Option<Drain>,
    /// The processes on the GPU that belong to no running task.
    pub outsiders: Vec<GpuProcess>,
}
