//! The private routes behind Slurm's commands, which see jobs and nodes in Slurm's terms.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{
    api::nodes::NodeView,
    base::{
        ids::{BookingId, JobId, NodeName, UserName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::{array::Array, dependencies::Dependencies, slurm::SlurmId},
};

/// The most rows that one listing has.
pub const MAX_ROWS: usize = 500_000;

/// Selects jobs. An empty list selects all.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct JobQuery {
    pub ids: Vec<SlurmId>,
    pub users: Vec<UserName>,
    /// If true, only the caller's own jobs are selected, and only if `users` selects them too.
    pub only_own: bool,
    pub names: Vec<String>,
    /// Jobs and tasks that have ended since this time are selected too.
    pub ended_since: Option<Timestamp>,
    /// If true, the caller gets the [`Details`] that they may see.
    pub with_details: bool,
}

/// The jobs that a query has selected, by id.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobListing {
    pub now: Timestamp,
    pub jobs: Vec<SlurmJob>,
    /// The query's ids, with the number of a task turned into its array and its index.
    pub ids: Vec<SlurmId>,
    /// Those of the query's users that have no account.
    pub unknown_users: Vec<UserName>,
}

/// What all the tasks of a job have in common.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SlurmJob {
    pub id: JobId,
    pub name: String,
    pub user: UserName,
    pub uid: u32,
    pub gid: u32,
    pub partition: String,
    pub account: String,
    pub qos: String,
    pub submitted_at: Timestamp,
    pub time_limit: Option<Seconds>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub begin: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub booking: Option<BookingId>,
    pub priority: i32,
    pub is_batch: bool,
    /// What the job, or one task of an array, asks for.
    pub request: Size,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<Box<Details>>,
    pub rows: Vec<Row>,
}

/// The resources of a job, over all its nodes.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Size {
    pub nodes: u32,
    pub cpus: Cpus,
    pub memory: Bytes,
    pub gpus: Gpus,
}

/// The parts of a job's specification that only its user and the operators may see.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Details {
    pub comment: Option<String>,
    pub command: Option<String>,
    pub workdir: Option<PathBuf>,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub after: Dependencies,
    pub features: Vec<String>,
    pub hosts: Vec<String>,
    pub exclude: Vec<String>,
    pub tasks: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub memory_per_cpu: Option<Bytes>,
    pub scratch: Bytes,
    pub is_exclusive: bool,
    pub may_requeue: bool,
}

/// What one row of a listing stands for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tasks {
    /// A job that is no array.
    Whole,
    One(u32),
    /// Tasks of an array that have never been placed.
    Several(Array),
}

words!(SlurmState {
    Pending = "PENDING",
    Configuring = "CONFIGURING",
    Running = "RUNNING",
    Completing = "COMPLETING",
    Completed = "COMPLETED",
    Cancelled = "CANCELLED",
    Failed = "FAILED",
    Timeout = "TIMEOUT",
    NodeFail = "NODE_FAIL",
    Preempted = "PREEMPTED",
    OutOfMemory = "OUT_OF_MEMORY",
});

impl SlurmState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Configuring | Self::Running | Self::Completing)
    }
}

/// Why a job waits or has ended. Each name is Slurm's word for that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    None,
    Resources,
    Priority,
    Dependency,
    DependencyNeverSatisfied,
    BeginTime,
    JobHeldUser,
    JobHeldAdmin,
    JobArrayTaskLimit,
    QOSResourceLimit,
    Reservation,
    PartitionDown,
    ReqNodeNotAvail,
    NonZeroExitCode,
    JobLaunchFailure,
    TimeLimit,
    NodeDown,
    OutOfMemory,
}

/// A job, or tasks of an array, as one line of `squeue` or `sacct`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Row {
    pub tasks: Tasks,
    pub state: SlurmState,
    pub reason: Reason,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Box<Run>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    /// How often it has gone back to the queue.
    pub restarts: u32,
}

/// The latest placement of a job or a task.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    /// The script's own node comes first.
    pub nodes: Vec<NodeName>,
    /// The ids of the tasks that are running, through which a signal reaches the job.
    pub running_tasks: Vec<u32>,
    pub size: Size,
    pub started_at: Timestamp,
    pub peak_memory: Option<Bytes>,
}

/// How a job or a task has ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct End {
    pub at: Timestamp,
    /// 0 if a signal has ended it.
    pub code: i32,
    /// 0 unless a signal has ended it.
    pub signal: u8,
    pub cancelled_by: Option<UserName>,
    /// The uid of `cancelled_by`, if that user still has an account.
    pub cancelled_by_uid: Option<u32>,
}

/// The tasks of an array that a request is about.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskSelection {
    /// `None` for the whole job.
    pub tasks: Option<Array>,
}

/// The cluster, as `sinfo` and `sacctmgr` show it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SlurmCluster {
    pub partitions: Vec<Partition>,
    pub nodes: Vec<SlurmNode>,
}

/// A name that `--partition` takes. It stands for a class, and for the nodes of that class's pool.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Partition {
    pub name: String,
    /// Whether the caller's jobs go here if they name no partition.
    pub is_default: bool,
    pub is_up: bool,
    pub default_time: Option<Seconds>,
    pub max_time: Option<Seconds>,
    /// Positions in [`SlurmCluster::nodes`].
    pub nodes: Vec<usize>,
}

/// A node, with the model of its GPUs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SlurmNode {
    pub view: NodeView,
    /// `None` unless all the node's GPUs are of one model.
    pub gpu_model: Option<String>,
}

/// An account that the caller may name in `--account`. It stands for a class.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Association {
    pub user: UserName,
    pub account: String,
    pub is_default: bool,
    pub qos: Vec<String>,
    pub weight: u32,
}
