//! The answer to "why does my job wait, and until when?"

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    api::{fit_error::FitError, policy_reason::PolicyReason},
    base::{
        ids::{JobId, NodeName, RoleName, UserName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::state::JobState,
    policy::share::Share,
};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub job: JobId,
    pub state: JobState,
    /// The most telling first.
    pub reasons: Vec<Reason>,
    /// Waiting jobs that are tried before it: its user's own, and one for each user who goes first.
    pub jobs_ahead: usize,
    /// Of its class, and of its user in that class, while it has a task in the queue.
    pub class_share: Option<Share>,
    pub user_share: Option<Share>,
    /// Running jobs that fill its quota, or else those on the nodes that could hold it: the first to
    /// end, and the number of them all.
    pub holders: Vec<Holder>,
    pub holder_count: usize,
    /// Flags with which it would start now. Each is enough by itself.
    pub would_start_with: Vec<String>,
    pub reservation: Option<ReservationView>,
    /// From running the scheduler forward, with no new jobs.
    pub expected_start: Option<Timestamp>,
    /// The forecast rests on jobs that have no time limit.
    pub is_guess: bool,
    #[serde(rename = "expected_run_s")]
    pub expected_run: Seconds,
    /// Null without a deadline.
    pub meets_deadline: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Reason {
    pub message: String,
    pub role: Option<RoleName>,
    /// How many nodes refuse in this way.
    pub nodes: usize,
    /// That of the node which is nearest to taking a task.
    pub refusal: Option<FitError>,
    pub restraint: Option<PolicyReason>,
}

impl Reason {
    pub fn plain(message: String) -> Self {
        Self { message, role: None, nodes: 0, refusal: None, restraint: None }
    }
}

impl From<PolicyReason> for Reason {
    fn from(restraint: PolicyReason) -> Self {
        Self { restraint: Some(restraint.clone()), ..Self::plain(restraint.to_string()) }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Holder {
    pub job: JobId,
    pub user: UserName,
    pub nodes: Vec<NodeName>,
    pub gpus: Gpus,
    pub cpus: Cpus,
    pub memory_bytes: Bytes,
    pub expected_end: Timestamp,
    pub has_time_limit: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ReservationView {
    pub nodes: Vec<NodeName>,
    /// Null where the nodes run jobs with no time limit, and so are simply held.
    pub latest_start: Option<Timestamp>,
}
