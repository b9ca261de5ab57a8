//! When a job starts again after a failure or the loss of its node.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::{error::UserError, limits, units::Seconds},
    job::spec::{JobSpec, within},
};

const MAX_BACKOFF: Seconds = Seconds::minutes(60);

/// When a job starts again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Retries {
    /// How many times the job, or each task of an array, starts again after failing.
    pub count: u32,
    /// The pause before the first retry. It doubles each time, up to an hour.
    #[serde(rename = "delay_s")]
    pub delay: Seconds,
    /// If false, a preemption or a failed GPU ends the job, and so by default does a lost node.
    pub requeue: Option<bool>,
    /// What happens when the job's node is lost. The default is `requeue`, and `fail` for a shell.
    pub on_node_loss: Option<NodeLoss>,
}

words!(NodeLoss {
    Requeue = "requeue",
    /// The job runs again only once its attempt is known to be dead.
    Wait = "wait",
    Fail = "fail",
});

impl Default for Retries {
    fn default() -> Self {
        Self { count: 0, delay: Seconds(10), requeue: None, on_node_loss: None }
    }
}

impl Retries {
    pub fn delay_after(self, earlier_failures: u32) -> Seconds {
        let doubled = Seconds(self.delay.0.saturating_mul(2u64.saturating_pow(earlier_failures)));
        doubled.min(MAX_BACKOFF.max(self.delay))
    }

    pub fn check(self) -> Result<(), UserError> {
        within(self.count, 0, limits::RETRIES, "the number of retries")?;
        within(self.delay, Seconds(0), Seconds::days(1), "the delay before a retry").map(drop)
    }
}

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
