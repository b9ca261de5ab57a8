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
    /// The other job has failed or was cancelled.
    Failed = "failed",
    /// Between two arrays: the other array has ended, and only the indexes that succeeded there are run.
    SameIndexOk = "same-index-ok",
});

/// Another job, and how it must have ended.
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

/// The jobs that must end before a job starts.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Dependencies {
    pub jobs: Vec<Dependency>,
    /// Whether one met dependency is enough.
    pub any_one: bool,
    /// Whether the user's unfinished jobs of the same name are added to `jobs` at submission.
    pub singleton: bool,
}

impl Dependencies {
    /// Whether each task waits for the same index of another array, as with Slurm's `aftercorr`.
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
        for dependency in &self.jobs {
            let job = dependency.job;
            if !self.any_one && dependency.condition == Condition::Failed && must_succeed(job) {
                return Err(UserError::new(format!("job {job} cannot both succeed and fail"))
                    .hint("`--after-any` waits for either"));
            }
        }
        Ok(())
    }
}
