//! What a class is entitled to, and what it holds.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::units::{Bytes, Cpus, Gpus},
    node::resources::Resources,
};

/// Of a class, or of a user in one. Opportunistic work is no part of it.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Share {
    /// What it would get if the cluster were divided afresh among those who want it now.
    pub entitled_gpus: Gpus,
    pub entitled_cpus: Cpus,
    pub entitled_memory_bytes: Bytes,
    pub held: Resources,
    pub waiting_gpus: Gpus,
    pub running_jobs: u64,
    /// With any task in the queue.
    pub waiting_jobs: u64,
}
