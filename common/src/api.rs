//! What REST takes and gives, which is also what `--json` prints.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    access::AccessRole,
    cuda::CudaVersion,
    ending::{Ending, Owner},
    footprint::Footprint,
    health::Quarantine,
    ids::{
        ClassName, ClusterId, GpuUuid, IdempotencyKey, JobId, NodeName, PoolName, RoleName,
        UserName,
    },
    maintenance::Drain,
    process::ProcessSettings,
    refusal::Wait,
    score::{Points, ScoreParts},
    shares::Share,
    spec::JobSpec,
    telemetry::GpuProcess,
    time::Timestamp,
    units::{Bytes, Cpus, Gpus, Span},
};

words!(JobState {
    Pending = "pending",
    Starting = "starting",
    Running = "running",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});

impl JobState {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

words!(NodeState {
    Ready = "ready",
    /// It takes no new job, and still runs some.
    Draining = "draining",
    Drained = "drained",
    /// It answers, but can start no job.
    Faulty = "faulty",
    /// It has been silent for a while. Its jobs may well be running.
    Suspect = "suspect",
    Lost = "lost",
});

words!(GpuState {
    Free = "free",
    Allocated = "allocated",
    Unavailable = "unavailable",
});

words!(Locality {
    /// As few racks and nodes as will do.
    Pack = "pack",
    /// As many racks and nodes as can be had.
    Spread = "spread",
    Any = "any",
});

words!(Signal {
    Term = "TERM",
    Int = "INT",
    Hup = "HUP",
    Quit = "QUIT",
    Usr1 = "USR1",
    Usr2 = "USR2",
});

words!(LogFormat {
    /// Frames, which keep stdout and stderr apart.
    Frames = "frames",
    /// Both streams, merged.
    Text = "text",
});

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub job: JobSpec,
    pub origin: Option<Origin>,
    /// Queue the job even if no known node could hold it.
    #[serde(default)]
    pub wait_for_nodes: bool,
    /// For admins: whose job it is to be.
    pub user: Option<UserName>,
    /// It waits until it is released.
    #[serde(default)]
    pub hold: bool,
    /// The soft limits count unless `origin` is a machine outside the cluster.
    #[serde(default)]
    pub process: ProcessSettings,
}

impl Submission {
    /// From no shell, and with every default.
    pub fn of(job: JobSpec) -> Self {
        Self {
            job,
            origin: None,
            wait_for_nodes: false,
            user: None,
            hold: false,
            process: ProcessSettings::default(),
        }
    }
}

/// The shell that a job comes from. It counts only if `hostname` is a cluster machine.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    pub hostname: String,
    #[schema(value_type = Option<String>)]
    pub folder: Option<PathBuf>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Submitted {
    pub id: JobId,
    /// What the submitter may not expect.
    pub notes: Vec<String>,
}

/// A job as understood, with every default filled in.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Plan {
    #[serde(flatten)]
    pub job: JobSpec,
    pub user: UserName,
    /// The node whose size gave the default CPUs and memory. Another node may give others.
    pub sized_for: Option<NodeName>,
    /// Names only.
    pub inherited_env: Vec<String>,
    pub notes: Vec<String>,
    /// Whether the nodes have the folder that it comes from.
    pub shares_folder: bool,
}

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
    pub waiting: Option<Wait>,
    pub ending: Option<Ending>,
    pub ending_owner: Option<Owner>,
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
    pub used: Option<Footprint>,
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

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// The task's `id`. By default, the job's first.
    pub task: Option<u32>,
    /// Counts from 1. By default, the latest.
    pub attempt: Option<u32>,
    /// Bytes of output to skip.
    pub offset: u64,
    /// Skip all but the last so many bytes that it has written by now.
    pub tail: Option<u64>,
    /// Keep sending until the job ends.
    pub follow: bool,
    /// `text` by default.
    #[param(inline)]
    pub format: Option<LogFormat>,
}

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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Totals {
    /// By state. Final states count since the cluster began.
    pub jobs: BTreeMap<JobState, u64>,
    pub nodes: BTreeMap<NodeState, u64>,
    pub gpus: BTreeMap<GpuState, u64>,
    pub classes: BTreeMap<ClassName, Share>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub cluster: ClusterId,
    pub version: String,
    /// The caller.
    pub user: UserName,
    pub role: AccessRole,
    #[serde(flatten)]
    pub totals: Totals,
    /// Empty where there is only one.
    pub heads: Vec<crate::heads::HeadView>,
    /// What needs an admin's attention.
    pub problems: Vec<String>,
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
    pub within_s: Span,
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

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct Whose {
    /// For operators. By default, the caller's.
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct ChunkQuery {
    /// For operators. By default, the caller's.
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
    /// Any name that the client makes up. The chunk is kept until that upload is closed, or has been
    /// idle for an hour.
    #[param(value_type = Option<String>)]
    pub upload: Option<IdempotencyKey>,
}
