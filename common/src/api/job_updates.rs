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

/// A request to change a job. A field that is null or omitted keeps its current value.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct JobUpdate {
    pub priority: Option<i32>,
    /// The new time limit, in seconds.
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Seconds>,
    pub class: Option<ClassName>,
}

impl JobUpdate {
    /// Fails if the update changes nothing, or if a value is out of range.
    pub fn check(&self) -> Result<(), UserError> {
        if *self == Self::default() {
            return Err(UserError::new("there is nothing to change")
                .hint("give a priority, a time limit or a class"));
        }
        if let Some(priority) = self.priority {
            check_priority(priority.into())?;
        }
        if let Some(time_limit) = self.time_limit {
            check_time(time_limit)?;
        }
        Ok(())
    }
}

/// A request to run a finished job again, as a new job.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RetryRequest {
    /// If true and the job is an array, only the tasks that did not succeed run again.
    pub failed: bool,
    /// A time limit in seconds, to use in place of the original job's.
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Seconds>,
    /// If true, the variables that the original job inherited get the values that they have in
    /// `origin`. Otherwise they keep the original's values.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub current_env: bool,
    /// If true, a job whose standard input was piped in runs again with empty input.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_stdin: bool,
    /// If true, a job whose git ref was not pinned to a commit runs again with what the ref names now.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub latest_commit: bool,
    /// The shell that the request comes from. Only `current_env` uses it.
    pub origin: Option<Origin>,
}
