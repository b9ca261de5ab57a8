//! What a task has really used, from its node's samples.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::units::{Bytes, Cpus, Seconds};

/// A GPU counts as busy above this utilisation.
pub const BUSY_ABOVE_PERCENT: u32 = 15;

/// What a task has used. A figure is null if it could not be measured.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ResourceUsage {
    /// The time from the task's first sample to its latest.
    pub sampled_s: Seconds,
    pub peak_cpus: Option<Cpus>,
    pub peak_memory_bytes: Option<Bytes>,
    /// The peak memory on the fullest of the task's GPUs.
    pub peak_gpu_memory_bytes: Option<Bytes>,
    /// The peak utilisation of the busiest of the task's GPUs.
    pub peak_gpu_percent: Option<u32>,
    /// The mean utilisation over all of the task's GPUs.
    pub mean_gpu_percent: Option<u32>,
    /// How many of its GPUs the task has ever kept busy. Null unless all of them have readings.
    pub gpus_used: Option<u32>,
    /// The time for which the task's GPUs have readings, summed over the GPUs.
    pub measured_gpu_ms: u64,
    /// `measured_gpu_ms`, weighted by utilisation.
    pub used_gpu_ms: u64,
    pub mean_received_bytes_per_s: Option<Bytes>,
    /// The time before the first sample in which a GPU was busy.
    pub before_busy_s: Option<Seconds>,
    /// The time since the last sample in which a GPU was busy.
    pub after_busy_s: Option<Seconds>,
    /// Whether another task, or a process outside remuda, has been on one of the task's GPUs.
    pub had_company: bool,
}
