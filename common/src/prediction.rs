//! What a job is likely to use, as `remuda predict` gives it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::ids::RoleName;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Estimate {
    pub likely: f64,
    /// Four in five of the runs that are most like it lie from `low` to `high`. No run has
    /// had more memory or GPU memory than `high`.
    pub low: f64,
    pub high: f64,
    pub runs: u32,
    /// The numeric flags that it was found to depend on.
    pub follows: Vec<String>,
}

words!(Basis {
    /// Its user's runs of the same name.
    SameName = "same-name",
    /// Its user's other jobs, which say something of its time alone.
    OtherJobs = "other-jobs",
    Nothing = "nothing",
});

/// An estimate is null where no run is behind it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Prediction {
    pub basis: Basis,
    /// Of the job, or of one task of an array.
    pub total_s: Option<Estimate>,
    pub roles: Vec<RolePrediction>,
}

/// Of the role's hungriest task. CPUs and memory are peaks; the rest are means.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RolePrediction {
    pub role: RoleName,
    pub cpus: Option<Estimate>,
    pub memory_bytes: Option<Estimate>,
    pub gpu_percent: Option<Estimate>,
    pub gpu_memory_bytes: Option<Estimate>,
    pub received_bytes_per_s: Option<Estimate>,
    /// The parts of the total before its GPUs are first busy, and after they last are.
    pub before_busy_s: Option<Estimate>,
    pub after_busy_s: Option<Estimate>,
}
