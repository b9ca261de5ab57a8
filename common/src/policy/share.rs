//! What a class or a user is entitled to, and what it holds.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::units::{Bytes, Cpus, Gpus},
    node::resources::Resources,
};

/// What a class, or one user within a class, is entitled to, holds and waits for. An entitlement is
/// what it would get if the cluster were divided again among everyone who wants it now.
/// Opportunistic work is not counted.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Share {
    /// The GPUs that the class or user is entitled to.
    pub entitled_gpus: Gpus,
    /// The CPUs that the class or user is entitled to.
    pub entitled_cpus: Cpus,
    /// The memory that the class or user is entitled to.
    pub entitled_memory_bytes: Bytes,
    /// The resources that the class or user holds now.
    pub held: Resources,
    /// The GPUs that queued tasks ask for.
    pub waiting_gpus: Gpus,
    pub running_jobs: u64,
    /// The number of jobs that have at least one task in the queue.
    pub waiting_jobs: u64,
}
