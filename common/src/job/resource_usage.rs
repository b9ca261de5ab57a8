//! What a task has really used, from its node's samples.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::units::{Bytes, Cpus, Seconds};

/// A GPU counts as busy above this utilisation.
pub const BUSY_ABOVE_PERCENT: u32 = 15;

/// Null is what could not be measured.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ResourceUsage {
    /// From its first sample to its latest.
    pub sampled_s: Seconds,
    pub peak_cpus: Option<Cpus>,
    pub peak_memory_bytes: Option<Bytes>,
    /// On the fullest of its GPUs.
    pub peak_gpu_memory_bytes: Option<Bytes>,
    /// Of the busiest of its GPUs.
    pub peak_gpu_percent: Option<u32>,
    /// Over all of its GPUs.
    pub mean_gpu_percent: Option<u32>,
    /// How many of its GPUs have ever been busy with it. Null unless all have been read.
    pub gpus_used: Option<u32>,
    /// The time for which its GPUs have readings, summed over them.
    pub measured_gpu_ms: u64,
    /// The same, weighted by their utilisation.
    pub used_gpu_ms: u64,
    pub mean_received_bytes_per_s: Option<Bytes>,
    /// Before its first busy sample, and since its last.
    pub before_busy_s: Option<Seconds>,
    pub after_busy_s: Option<Seconds>,
    /// Another task or an outsider has been on one of its GPUs.
    pub had_company: bool,
}
