//! How a job waits for the outcome of other jobs.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{error::UserError, ids::JobId, limits},
    job::{spec::within, state::JobState},
};

words!(Condition {
    Ok = "ok",
    Any = "any",
    /// It has failed or was cancelled.
    Failed = "failed",
    /// Of two arrays: the other has ended, and only the indexes that succeeded there are run.
    SameIndexOk = "same-index-ok",
});

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Dependency {
    pub job: JobId,
    pub condition: Condition,
}

impl Dependency {
    pub fn is_met_by(self, end: JobState) -> bool {
        match self.condition {
            Condition::Ok => end == JobState::Succeeded,
            Condition::Failed => end != JobState::Succeeded,
            Condition::Any | Condition::SameIndexOk => true,
        }
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.condition {
            Condition::Ok => "succeed",
            Condition::Failed => "fail",
            Condition::Any | Condition::SameIndexOk => "end",
        };
        write!(f, "job {} to {verb}", self.job)
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Dependencies {
    pub jobs: Vec<Dependency>,
    /// One of them is enough.
    pub any_one: bool,
    /// At submission, its user's unfinished jobs of the same name are added.
    pub singleton: bool,
}

impl Dependencies {
    pub fn are_by_task(&self) -> bool {
        self.jobs.iter().any(|dependency| dependency.condition == Condition::SameIndexOk)
    }

    pub fn check(&self) -> Result<(), UserError> {
        if self.any_one && (self.singleton || self.are_by_task()) {
            return Err(UserError::new("`singleton` and `aftercorr` cannot be alternatives")
                .hint("join them with `,`"));
        }
        within(self.jobs.len(), 0, limits::DEPENDENCIES, "the number of dependencies")?;
        let must_succeed = |job| self.jobs.contains(&Dependency { job, condition: Condition::Ok });
        match self
            .jobs
            .iter()
            .find(|it| !self.any_one && it.condition == Condition::Failed && must_succeed(it.job))
        {
            Some(both) => {
                Err(UserError::new(format!("job {} cannot both succeed and fail", both.job))
                    .hint("`--after-any` waits for either"))
            }
            None => Ok(()),
        }
    }
}
