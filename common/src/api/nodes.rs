//! Nodes and GPUs, as REST lists them.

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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct NodeView {
    pub name: NodeName,
    pub state: NodeState,
    /// What is wrong, or why it has no GPUs.
    pub reason: Option<String>,
    /// From -10 to 10, as learnt from how its starts have gone. 0 is neutral.
    pub score: Points,
    pub score_parts: ScoreParts,
    pub starts_in_flight: u32,
    pub starts_allowed: u32,
    pub back_off_until: Option<Timestamp>,
    pub drain: Option<Drain>,
    pub pool: PoolName,
    pub gpus_total: u32,
    pub gpus_free: u32,
    pub cpus_total: Cpus,
    pub cpus_free: Cpus,
    pub memory_total_bytes: Bytes,
    pub memory_free_bytes: Bytes,
    /// What processes outside remuda take. It is not free.
    pub outside_cpus: Cpus,
    pub outside_memory_bytes: Bytes,
    pub fake: bool,
    pub driver_version: Option<String>,
    /// The newest CUDA that its driver supports.
    #[schema(value_type = Option<String>)]
    pub cuda_version: Option<CudaVersion>,
    /// Whether it can give GPUs to a job with an image. Null if that is not known.
    pub has_toolkit: Option<bool>,
    pub labels: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    pub jobs: Vec<JobId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct GpuView {
    pub uuid: GpuUuid,
    pub node: NodeName,
    pub index: u32,
    pub model: Option<String>,
    pub memory_bytes: Option<Bytes>,
    pub state: GpuState,
    pub reason: Option<String>,
    pub jobs: Vec<JobId>,
    /// From 0 to 1: what a job that asks for a fraction could still have.
    pub share_free: Gpus,
    /// The driver holds a fraction to its part of the memory. Otherwise only the watchdog does.
    #[serde(default)]
    pub has_hard_limit: bool,
    pub fake: bool,
    pub memory_used_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    /// For a MIG slice, its card.
    pub slice_of: Option<GpuUuid>,
    /// Quarantined, missing or broken, and not merely in use outside remuda.
    pub is_faulty: bool,
    pub quarantine: Option<Quarantine>,
    pub drain: Option<Drain>,
    /// Processes on it that are no running task's.
    pub outsiders: Vec<GpuProcess>,
}
