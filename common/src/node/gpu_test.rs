//! The result of running real work on a GPU, as `remuda node test` does.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{
    ids::{GpuUuid, NodeName},
    units::Seconds,
};

/// How long a caller waits for a node to test its GPUs.
pub const GPU_TEST_TIMEOUT: Seconds = Seconds::minutes(5);

words!(TestOutcome {
    Passed = "passed",
    /// CUDA gave a definite error or a wrong result, so the GPU takes no job.
    Failed = "failed",
    /// The test says nothing about the GPU.
    NotRun = "not_run",
});

/// The result of `remuda node test` for one GPU.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct GpuTest {
    pub node: NodeName,
    /// The GPU's index.
    pub gpu: u32,
    pub uuid: GpuUuid,
    pub outcome: TestOutcome,
    pub detail: String,
    /// What an admin can do about a test that has not passed.
    pub remedy: Option<String>,
}
