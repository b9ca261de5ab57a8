//! How jobs follow one another, try again, and are changed.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{JobState, Origin},
    ids::{ClassName, JobId},
    limits,
    mistake::Mistake,
    spec::{JobSpec, check_priority, check_time, within},
    units::Span,
};

const LONGEST_BACK_OFF: Span = Span::minutes(60);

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

    pub(crate) fn check(&self) -> Result<(), Mistake> {
        if self.any_one && (self.singleton || self.are_by_task()) {
            return Err(Mistake::new("`singleton` and `aftercorr` cannot be alternatives")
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
                Err(Mistake::new(format!("job {} cannot both succeed and fail", both.job))
                    .hint("`--after-any` waits for either"))
            }
            None => Ok(()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Retries {
    /// How often its gang, or each task of an array, starts again after failing.
    pub count: u32,
    /// Before the first. It doubles each time, up to an hour.
    #[serde(rename = "delay_s")]
    pub delay: Span,
    /// If false, a preemption or a failed GPU ends it, and so by default does a lost node.
    pub requeue: Option<bool>,
    /// By default `requeue`, and for a shell `fail`.
    pub on_node_loss: Option<NodeLoss>,
}

words!(NodeLoss {
    Requeue = "requeue",
    /// It runs again only once its attempt is known to be dead.
    Wait = "wait",
    Fail = "fail",
});

impl JobSpec {
    pub fn on_node_loss(&self) -> NodeLoss {
        let runs_once = self.shell || self.retries.requeue == Some(false);
        self.retries.on_node_loss.unwrap_or(if runs_once {
            NodeLoss::Fail
        } else {
            NodeLoss::Requeue
        })
    }
}

impl Default for Retries {
    fn default() -> Self {
        Self { count: 0, delay: Span(10), requeue: None, on_node_loss: None }
    }
}

impl Retries {
    pub fn delay_after(self, earlier_failures: u32) -> Span {
        let doubled = Span(self.delay.0.saturating_mul(2u64.saturating_pow(earlier_failures)));
        doubled.min(LONGEST_BACK_OFF.max(self.delay))
    }

    pub(crate) fn check(self) -> Result<(), Mistake> {
        within(self.count, 0, limits::RETRIES, "the number of retries")?;
        within(self.delay, Span(0), Span::days(1), "the delay before a retry").map(drop)
    }
}

/// What is null stays as it is.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Update {
    pub priority: Option<i32>,
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Span>,
    pub class: Option<ClassName>,
}

impl Update {
    pub fn check(&self) -> Result<(), Mistake> {
        if *self == Self::default() {
            return Err(Mistake::new("there is nothing to change")
                .hint("give a priority, a time limit or a class"));
        }
        self.priority.map(|priority| check_priority(priority.into())).transpose()?;
        self.time_limit.map(check_time).transpose().map(drop)
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Retry {
    /// Of an array, only the tasks that have not succeeded.
    pub failed: bool,
    /// In place of the first job's.
    #[serde(rename = "time_limit_s")]
    pub time_limit: Option<Span>,
    /// Of a finished job's inherited variables only the names are kept, so it gets their values from here.
    pub origin: Option<Origin>,
}
