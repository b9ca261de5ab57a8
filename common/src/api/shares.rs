//! Who is entitled to what, who holds what, and who has used what.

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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct UserShare {
    pub user: UserName,
    #[serde(flatten)]
    pub share: Share,
    /// Of work that has ended, halved for each half-life since.
    pub recent_gpu_hours: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ClassView {
    pub name: ClassName,
    pub policy: ClassPolicy,
    pub pool: PoolName,
    pub priority: i32,
    pub weight: u32,
    /// Null for everyone.
    #[schema(value_type = Option<Vec<String>>)]
    pub authorised_users: Option<Vec<Member>>,
    pub default_time_s: Option<Seconds>,
    pub max_time_s: Option<Seconds>,
    /// 0 is unlimited.
    pub quota: Resources,
    #[serde(flatten)]
    pub share: Share,
    pub opportunistic_gpus: Gpus,
    /// Those who hold or want something.
    pub users: Vec<UserShare>,
}

words!(UsageBy {
    User = "user",
    Class = "class",
    Job = "job",
});

#[derive(Debug, Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    #[param(inline)]
    pub by: UsageBy,
    /// By default, from the beginning.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// By default, now.
    #[param(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
}

/// What is null is not what the rows are grouped by.
#[derive(
    Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
pub struct Consumer {
    pub job: Option<JobId>,
    /// In place of `job`. The jobs in a booking are not charged again.
    pub booking: Option<BookingId>,
    pub name: Option<String>,
    pub user: Option<UserName>,
    pub class: Option<ClassName>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    #[serde(flatten)]
    pub consumer: Consumer,
    /// Held, from placement to exit, whether or not they were busy.
    pub gpu_hours: f64,
    /// The part of those in attempts that were preempted.
    pub preempted_gpu_hours: f64,
    /// The part of `gpu_hours` for which there are readings of utilisation.
    pub measured_gpu_hours: f64,
    /// Those hours, weighted by the utilisation.
    pub used_gpu_hours: f64,
    pub cpu_hours: f64,
}
