//! What the routes that exist for the portal alone take and give. They may change in any release.

use serde::{Deserialize, Serialize};

use crate::{
    api::{
        jobs::JobSummary,
        nodes::{GpuView, NodeView},
    },
    base::{
        ids::{ClassName, JobId, NodeName, UserName},
        time::Timestamp,
    },
    job::state::JobState,
    protocol::telemetry::{GpuReading, HostUsage},
};

/// The filters of a search for jobs. A job must pass all of them.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct JobSearch {
    pub user: Option<UserName>,
    pub class: Option<ClassName>,
    pub state: Option<JobState>,
    pub is_unfinished: bool,
    /// A part of the job's name, in lower case.
    pub text: String,
    pub before: Option<JobId>,
    pub limit: u8,
}

impl JobSearch {
    /// The search finds only jobs whose id is lower than this.
    pub fn end(&self) -> JobId {
        self.before.unwrap_or(JobId(u64::MAX))
    }
}

/// Picks one task of a job, by the task's `id`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TaskQuery {
    pub task: u32,
}

/// One attempt of a task, with its outcome in words.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AttemptView {
    pub number: u32,
    pub node: NodeName,
    pub started_at: Option<Timestamp>,
    pub outcome: String,
}

/// All that a node's page shows, apart from the node's events.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeDetail {
    pub node: NodeView,
    pub gpus: Vec<GpuView>,
    pub jobs: Vec<JobSummary>,
    pub readings: Option<(HostUsage, Vec<GpuReading>)>,
}
