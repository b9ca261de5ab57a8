//! Jobs and their tasks, as the REST API lists them.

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

/// A job, without the details of its tasks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobSummary {
    pub id: JobId,
    pub name: String,
    pub user: UserName,
    pub class: ClassName,
    pub state: JobState,
    /// Why the job waits, what it is doing, or why it ended.
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    /// Why the job waits, in a form for programs.
    pub waiting: Option<PendingReason>,
    /// How the job ended.
    pub ending: Option<Ending>,
    /// Who or what is responsible for the way that the job ended.
    pub ending_owner: Option<FaultDomain>,
    /// The GPUs that the job's tasks hold together or, if none is placed, that they ask for. Null
    /// if the job asks for a part of a GPU whose size is not decided yet.
    pub gpu_count: Option<Gpus>,
    /// How many times the job, or one of its tasks, has been preempted.
    pub preemptions: u32,
    /// How many times the job, or one of its tasks, has restarted after a failure.
    pub retries: u32,
    /// The user who put the job on hold. Null if the job is not on hold.
    pub held_by: Option<UserName>,
    /// The progress of an array. Null for other jobs.
    pub array: Option<ArrayCounts>,
    pub priority: i32,
    pub deadline: Option<Timestamp>,
    pub nodes: Vec<NodeName>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// Whether a task had outputs stored when it ended.
    #[serde(default)]
    pub has_outputs: bool,
    /// Whether a checkpoint of the job has been stored.
    #[serde(default)]
    pub has_checkpoint: bool,
}

impl JobSummary {
    /// Says what the job has left in the store, and how its user gets that.
    pub fn fetch_advice(&self, spec: &JobSpec) -> Option<String> {
        let id = self.id;
        let names_outputs = !spec.files.outputs.is_empty();
        let what = match (self.has_outputs, self.has_checkpoint) {
            (false, false) => return None,
            (true, true) if names_outputs => {
                format!("its outputs, and `remuda fetch {id} --checkpoint` its last checkpoint")
            }
            (false, true) if names_outputs => {
                return Some(format!(
                    "`remuda fetch {id} --checkpoint` brings its last checkpoint"
                ));
            }
            (true, false) if names_outputs => "its outputs".to_owned(),
            (true, true) => "the files that it wrote, with its last checkpoint".to_owned(),
            (true, false) => "the files that it wrote".to_owned(),
            (false, true) => "its last checkpoint".to_owned(),
        };
        Some(format!("`remuda fetch {id}` brings {what}"))
    }

    /// How long the job ran, or has run by `now`. `None` if it has not started.
    pub fn run_time(&self, now: Timestamp) -> Option<Seconds> {
        let start = self.started_at?;
        let end = self.finished_at.unwrap_or(now);
        Some(end.since(start).into())
    }
}

/// The progress of an array's tasks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ArrayCounts {
    /// The total number of tasks.
    pub tasks: u32,
    /// The number of tasks that have ever been placed on a node. These are always the array's first
    /// tasks.
    pub begun: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
}

/// A job, with its tasks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct JobView {
    #[serde(flatten)]
    pub summary: JobSummary,
    /// The job's tasks. For an array, this is one page of at most 1,024 tasks.
    pub tasks: Vec<TaskView>,
    /// Sentences that compare what the job used with what it asked for. For an array, they cover
    /// only the page in `tasks`.
    pub verdicts: Vec<String>,
    /// The command of each role. Null unless the caller owns the job or is an operator, or the
    /// policy sets `access.show_commands`.
    pub commands: Option<BTreeMap<RoleName, Vec<String>>>,
    /// The job's full specification. Null unless the caller owns the job or is an operator.
    pub spec: Option<JobSpec>,
}

/// One task of a job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskView {
    /// The task's number among all the tasks that the job may have. In an array, it equals `index`.
    pub id: u32,
    pub role: RoleName,
    /// The task's index within its role.
    pub index: u32,
    pub state: JobState,
    /// The number of the latest attempt, counting from 1. It is 0 before the first attempt.
    pub attempt: u32,
    pub node: Option<NodeName>,
    pub gpus: Vec<GpuUuid>,
    /// How much of each GPU in `gpus` the task has: 1, or a fraction.
    pub gpu_share: Option<Gpus>,
    pub cpus: Option<Cpus>,
    pub memory_bytes: Option<Bytes>,
    pub exit_code: Option<i32>,
    /// The size of all the output that the task wrote. Null until the task has ended.
    pub log_bytes: Option<Bytes>,
    /// What the task has used so far or, once it has ended, in total.
    pub used: Option<ResourceUsage>,
    /// The score of the task's node at the time when the node was chosen.
    pub score_parts: Option<ScoreParts>,
    /// Notes about errors and other processes on the task's GPUs, and about files that could not be
    /// saved.
    pub notes: Vec<String>,
}

/// Selects a page of jobs.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    /// If true, return every user's jobs, and not only the caller's.
    pub all: bool,
    /// If true, return finished jobs too.
    pub finished: bool,
    /// Return only jobs with a higher id. To get the next page, pass the last id of the previous
    /// page.
    pub after: Option<u64>,
    /// The maximum number of jobs to return. The default is 1,000, which is also the upper limit.
    pub limit: Option<usize>,
}

pub const JOBS_PER_PAGE: usize = 1000;
pub const TASKS_PER_PAGE: usize = 1024;

/// Selects a page of an array's tasks.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct TaskPage {
    /// For an array, the index of the first task to return.
    pub from: u32,
}

/// A finished job, with what the simulator needs to replay it.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PastJob {
    pub id: JobId,
    pub user: UserName,
    /// The job's specification, without its variables and mounts. A size that was given as a range
    /// is fixed at the size that the job ran with.
    pub spec: JobSpec,
    pub submitted_at: Timestamp,
    /// How long the job ran, in milliseconds. For an array, this is the mean of its tasks. Null if
    /// the job never ran.
    pub run_ms: Option<u64>,
}

/// Selects a page of finished jobs.
#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// Return only jobs that were submitted within this many seconds before now.
    #[param(value_type = u64)]
    pub within_s: Seconds,
    /// Return only jobs with a higher id. To get the next page, pass the last id of the previous
    /// page.
    pub after: Option<u64>,
}

/// One step in the scheduling or staging of a job that has tracing turned on.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TraceLine {
    pub time: Timestamp,
    /// The node where the step happened. Null for a step of the scheduler.
    pub node: Option<NodeName>,
    pub message: String,
}

/// Selects the task for an interactive session.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct SessionQuery {
    /// The `id` of the task. The default is the first task that is running.
    pub task: Option<u32>,
    /// If true, the request is refused unless the caller owns the job, even if the caller is an
    /// operator.
    pub as_owner: bool,
}
