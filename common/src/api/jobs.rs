//! Jobs and their tasks, as REST lists them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    api::pending_reason::PendingReason,
    base::{
        ids::{ClassName, GpuUuid, JobId, NodeName, RoleName, UserName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{
        ending::{Ending, FaultDomain},
        resource_usage::ResourceUsage,
        spec::JobSpec,
        state::JobState,
    },
    node::score::ScoreParts,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobSummary {
    pub id: JobId,
    pub name: String,
    pub user: UserName,
    pub class: ClassName,
    pub state: JobState,
    /// Why it waits, what it is doing, or why it ended.
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    pub waiting: Option<PendingReason>,
    pub ending: Option<Ending>,
    pub ending_owner: Option<FaultDomain>,
    /// Held by all its tasks together, or else asked for. Null for a part of a GPU that is not chosen yet.
    pub gpu_count: Option<Gpus>,
    /// How often it, or one of its tasks, has been preempted.
    pub preemptions: u32,
    /// How often it, or one of its tasks, has started again after failing.
    pub retries: u32,
    pub held_by: Option<UserName>,
    pub array: Option<ArrayCounts>,
    pub priority: i32,
    pub deadline: Option<Timestamp>,
    pub nodes: Vec<NodeName>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

impl JobSummary {
    /// How long the job ran, or has run by `now`. `None` if it has not started.
    pub fn run_time(&self, now: Timestamp) -> Option<Seconds> {
        let start = self.started_at?;
        let end = self.finished_at.unwrap_or(now);
        Some(end.since(start).into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ArrayCounts {
    pub tasks: u32,
    /// Those that have ever been placed. They are the first so many.
    pub begun: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobView {
    #[serde(flatten)]
    pub summary: JobSummary,
    /// Of an array, a page of up to 1,024.
    pub tasks: Vec<TaskView>,
    /// What it has used, against what it asked for. Of an array, by this page.
    pub verdicts: Vec<String>,
    /// By role. For others than its user and operators, only if the policy shows commands.
    pub commands: Option<BTreeMap<RoleName, Vec<String>>>,
    /// Only for the job's user and for operators.
    pub spec: Option<JobSpec>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskView {
    /// Among all the tasks that the job may have. In an array, the same as `index`.
    pub id: u32,
    pub role: RoleName,
    pub index: u32,
    pub state: JobState,
    /// The latest attempt, counting from 1, or 0 before the first.
    pub attempt: u32,
    pub node: Option<NodeName>,
    pub gpus: Vec<GpuUuid>,
    /// Of each of those GPUs: 1, or a fraction.
    pub gpu_share: Option<Gpus>,
    pub cpus: Option<Cpus>,
    pub memory_bytes: Option<Bytes>,
    pub exit_code: Option<i32>,
    /// All that it wrote, once it has ended.
    pub log_bytes: Option<Bytes>,
    /// What it has used so far, or in all.
    pub used: Option<ResourceUsage>,
    /// What its node scored when it was chosen.
    pub score_parts: Option<ScoreParts>,
    /// Errors and outsiders on its GPUs, and what could not be saved of its files.
    pub notes: Vec<String>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    /// Everyone's jobs, not only the caller's.
    pub all: bool,
    /// Finished jobs too.
    pub finished: bool,
    /// Only jobs with a higher id: the last id of the page before.
    pub after: Option<u64>,
    /// The size of a page: 1,000 at most, and by default.
    pub limit: Option<usize>,
}

pub const JOBS_PER_PAGE: usize = 1000;
pub const TASKS_PER_PAGE: usize = 1024;

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct TaskPage {
    /// In an array, the index at which `tasks` begins.
    pub from: u32,
}

/// A finished job, with what is needed to simulate it again.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PastJob {
    pub id: JobId,
    pub user: UserName,
    /// With no variables or mounts, and a range fixed at the size that it ran with.
    pub spec: JobSpec,
    pub submitted_at: Timestamp,
    /// Null if it never ran. For an array, the mean of its tasks.
    pub run_ms: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// Jobs submitted within so many seconds before now.
    #[param(value_type = u64)]
    pub within_s: Seconds,
    /// Only jobs with a higher id: the last id of the page before.
    pub after: Option<u64>,
}

/// One step in the scheduling or staging of a job that is traced.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TraceLine {
    pub time: Timestamp,
    /// The node that took it. Null for the scheduler.
    pub node: Option<NodeName>,
    pub message: String,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct SessionQuery {
    /// The task's `id`. By default, the first that is running.
    pub task: Option<u32>,
    /// Refuse even an operator, unless the job is theirs.
    pub as_owner: bool,
}
