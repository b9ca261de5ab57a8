//! Requests that change a job or run it again.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    api::submission::Origin,
    base::{error::UserError, ids::ClassName, units::Seconds},
    job::spec::{check_priority, check_time},
};

/// How to cancel a job.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct CancelQuery {
    /// SIGKILL at once, even if its grace period has begun.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kill: bool,
}

/// What is null stays as it is.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct JobUpdate {
    pub priority: Option<i32>,
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Seconds>,
    pub class: Option<ClassName>,
}

impl JobUpdate {
    pub fn check(&self) -> Result<(), UserError> {
        if *self == Self::default() {
            return Err(UserError::new("there is nothing to change")
                .hint("give a priority, a time limit or a class"));
        }
        self.priority.map(|priority| check_priority(priority.into())).transpose()?;
        self.time_limit.map(check_time).transpose().map(drop)
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RetryRequest {
    /// Of an array, only the tasks that have not succeeded.
    pub failed: bool,
    /// In place of the first job's.
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Seconds>,
    /// Of a finished job's inherited variables only the names are kept, so it gets their values from here.
    pub origin: Option<Origin>,
}
