//! Live usage, recent usage and events, as the REST API returns them.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    base::{
        ids::{JobId, NodeName, PoolName, RoleName, UserName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    node::resources::Resources,
    protocol::telemetry::{JobEvent, NodeEvent, TaskSample},
};

/// A task's usage at one moment. A value that could not be measured is null.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskFigures {
    pub cpus_used: Option<Cpus>,
    pub memory_used_bytes: Option<Bytes>,
    pub received_bytes_per_s: Option<Bytes>,
    pub sent_bytes_per_s: Option<Bytes>,
    /// The mean utilisation of the task's GPUs.
    pub gpu_percent: Option<u32>,
    /// The memory that the task uses on all of its GPUs together.
    pub gpu_memory_used_bytes: Option<Bytes>,
}

impl From<&TaskSample> for TaskFigures {
    fn from(sample: &TaskSample) -> Self {
        Self {
            cpus_used: sample.cpus_used,
            memory_used_bytes: sample.memory_used_bytes,
            received_bytes_per_s: sample.received_bytes_per_s,
            sent_bytes_per_s: sample.sent_bytes_per_s,
            gpu_percent: sample.mean_gpu_percent(),
            gpu_memory_used_bytes: sample.gpu_memory(),
        }
    }
}

/// A running task, with its latest usage.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RunningTask {
    pub job: JobId,
    /// The name of the job.
    pub name: String,
    pub user: UserName,
    /// The task's `id` within its job.
    pub task: u32,
    pub role: RoleName,
    /// The task's index within its role.
    pub index: u32,
    pub node: NodeName,
    /// The resources that are allocated to the task.
    pub held: Resources,
    #[serde(flatten)]
    pub figures: TaskFigures,
}

/// Selects running tasks.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct TaskFilter {
    /// Return only the tasks of this job.
    #[param(value_type = Option<u64>)]
    pub job: Option<JobId>,
    /// Return only the tasks of this user.
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
    /// Return only the tasks on this node.
    #[param(value_type = Option<String>)]
    pub node: Option<NodeName>,
}

/// A task's usage at one point in its history.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct TaskPoint {
    pub time: Timestamp,
    #[serde(flatten)]
    pub figures: TaskFigures,
}

/// The recent usage of one attempt of a task.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TaskHistory {
    /// The task's `id` within its job.
    pub task: u32,
    /// The number of the attempt, counting from 1.
    pub attempt: u32,
    pub points: Vec<TaskPoint>,
}

/// The size and the usage of a pool. Only nodes that are responding count, and a pool does not
/// include the nodes of its sub-pools.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct PoolFigures {
    /// The resources that the pool's nodes offer, without faulty GPUs.
    pub size: Resources,
    /// The resources that are allocated to tasks.
    pub held: Resources,
    /// The sum of the measured utilisations of the tasks' GPUs, where a fully busy GPU counts as 1.
    pub gpus_used: Option<Gpus>,
    /// The CPUs that tasks are measured to use.
    pub cpus_used: Option<Cpus>,
    /// The memory that tasks are measured to use.
    pub memory_used_bytes: Option<Bytes>,
}

/// A pool's size and usage at one point in its history.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct PoolPoint {
    pub time: Timestamp,
    #[serde(flatten)]
    pub figures: PoolFigures,
}

/// The recent usage of a pool.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PoolHistory {
    pub pool: PoolName,
    pub points: Vec<PoolPoint>,
}

/// Selects the history of pools.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct PoolFilter {
    /// Return only this pool.
    #[param(value_type = Option<String>)]
    pub pool: Option<PoolName>,
    /// The start of the history. The default is one hour ago.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
}

/// Something that happened to a job or to a node.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "about", rename_all = "snake_case")]
pub enum ClusterEvent {
    Job(JobEvent),
    Node(NodeEvent),
}

/// An entry in the cluster's log of events.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LoggedEvent {
    /// The event's sequence number. Later events have higher numbers.
    pub number: u64,
    #[serde(flatten)]
    pub event: ClusterEvent,
}

pub const EVENTS_PER_PAGE: usize = 1000;

/// Selects a page of events.
#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct EventFilter {
    /// Return only this node's events, and the events of jobs that arrive on it or leave it.
    #[param(value_type = Option<String>)]
    pub node: Option<NodeName>,
    /// Return only this job's events.
    #[param(value_type = Option<u64>)]
    pub job: Option<JobId>,
    /// Return the first events after the one with this number. Without it, the latest events are
    /// returned.
    pub after: Option<u64>,
    /// The maximum number of events to return. The default is 1,000, which is also the upper limit.
    pub limit: Option<usize>,
}
