//! What classes and users are entitled to, what they hold, and what they have used.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    base::{
        ids::{BookingId, ClassName, JobId, PoolName, UserName},
        time::Timestamp,
        units::{Gpus, Seconds},
    },
    node::resources::Resources,
    policy::{ClassPolicy, Member, share::Share},
};

/// One user's share within a class.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserShare {
    pub user: UserName,
    #[serde(flatten)]
    pub share: Share,
    /// The GPU-hours of the user's work that has ended. Their weight halves with each of the
    /// policy's `half_life` periods.
    pub recent_gpu_hours: f64,
}

/// A class, with its terms and its current share.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ClassView {
    pub name: ClassName,
    pub policy: ClassPolicy,
    pub pool: PoolName,
    pub priority: i32,
    pub weight: u32,
    /// The users, and the groups as `@NAME`, who may use the class. Null if everyone may.
    #[schema(value_type = Option<Vec<String>>)]
    pub authorised_users: Option<Vec<Member>>,
    /// The time limit in seconds of a job that sets none.
    pub default_time_s: Option<Seconds>,
    /// The longest time limit, in seconds. Null if there is no maximum.
    pub max_time_s: Option<Seconds>,
    /// How much all the class's jobs may hold together. A value of 0 means unlimited.
    pub quota: Resources,
    #[serde(flatten)]
    pub share: Share,
    /// The GPUs that the class's opportunistic jobs hold. They are not part of `held`.
    pub opportunistic_gpus: Gpus,
    /// The users who hold or wait for resources in the class.
    pub users: Vec<UserShare>,
}

words!(
    /// How usage is grouped into rows.
    UsageBy {
        User = "user",
        Class = "class",
        Job = "job",
    }
);

/// Selects a period of usage, and how to group it.
#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// How to group the usage into rows.
    #[param(inline)]
    pub by: UsageBy,
    /// The start of the period. By default, the period covers all history.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// The end of the period. The default is now.
    #[param(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
}

/// What a row of usage belongs to. A field that the rows are not grouped by is null. Among rows by
/// job, one with no job and no booking sums the jobs that history no longer has.
#[derive(
    Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
pub struct UsageOwner {
    pub job: Option<JobId>,
    /// Set in place of `job` in the row of a booking. The jobs that ran in a booking are not
    /// charged again.
    pub booking: Option<BookingId>,
    /// The name of the job.
    pub name: Option<String>,
    pub user: Option<UserName>,
    pub class: Option<ClassName>,
}

/// The resources that one user, class, job or booking used in a period.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    #[serde(flatten)]
    pub consumer: UsageOwner,
    /// The GPU-hours that were held, from placement to exit, whether or not the GPUs were busy.
    pub gpu_hours: f64,
    /// The part of `gpu_hours` that was spent in attempts that were preempted.
    pub preempted_gpu_hours: f64,
    /// The part of `gpu_hours` for which utilisation was measured.
    pub measured_gpu_hours: f64,
    /// `measured_gpu_hours`, weighted by the GPUs' utilisation.
    pub used_gpu_hours: f64,
    /// The CPU-hours that were held.
    pub cpu_hours: f64,
}
