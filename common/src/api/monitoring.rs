//! What REST gives of live and recent usage, and of events.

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

/// Null is what could not be measured.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskFigures {
    pub cpus_used: Option<Cpus>,
    pub memory_used_bytes: Option<Bytes>,
    pub received_bytes_per_s: Option<Bytes>,
    pub sent_bytes_per_s: Option<Bytes>,
    /// The mean of its GPUs.
    pub gpu_percent: Option<u32>,
    /// The sum of its GPUs.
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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct RunningTask {
    pub job: JobId,
    pub name: String,
    pub user: UserName,
    /// The task's `id`.
    pub task: u32,
    pub role: RoleName,
    pub index: u32,
    pub node: NodeName,
    pub held: Resources,
    #[serde(flatten)]
    pub figures: TaskFigures,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct TaskFilter {
    #[param(value_type = Option<u64>)]
    pub job: Option<JobId>,
    #[param(value_type = Option<String>)]
    pub user: Option<UserName>,
    #[param(value_type = Option<String>)]
    pub node: Option<NodeName>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct TaskPoint {
    pub time: Timestamp,
    #[serde(flatten)]
    pub figures: TaskFigures,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TaskHistory {
    pub task: u32,
    pub attempt: u32,
    pub points: Vec<TaskPoint>,
}

/// The nodes that answer. A sub-pool's are no part of its parent's.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct PoolFigures {
    pub size: Resources,
    pub held: Resources,
    /// By tasks, as far as that was measured. For GPUs it is the sum of their utilisations.
    pub gpus_used: Option<Gpus>,
    pub cpus_used: Option<Cpus>,
    pub memory_used_bytes: Option<Bytes>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct PoolPoint {
    pub time: Timestamp,
    #[serde(flatten)]
    pub figures: PoolFigures,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct PoolHistory {
    pub pool: PoolName,
    pub points: Vec<PoolPoint>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct PoolFilter {
    #[param(value_type = Option<String>)]
    pub pool: Option<PoolName>,
    /// By default, an hour ago.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(tag = "about", rename_all = "snake_case")]
pub enum ClusterEvent {
    Job(JobEvent),
    Node(NodeEvent),
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LoggedEvent {
    /// Later events have higher ones.
    pub number: u64,
    #[serde(flatten)]
    pub news: ClusterEvent,
}

pub const EVENTS_PER_PAGE: usize = 1000;

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, default)]
#[into_params(parameter_in = Query)]
pub struct EventFilter {
    /// Its own events, and those of jobs as they come and go there.
    #[param(value_type = Option<String>)]
    pub node: Option<NodeName>,
    #[param(value_type = Option<u64>)]
    pub job: Option<JobId>,
    /// The first events after this number. Without it, the latest.
    pub after: Option<u64>,
    /// 1,000 at most, and by default.
    pub limit: Option<usize>,
}
