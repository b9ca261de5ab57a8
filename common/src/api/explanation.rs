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
    node::resources::Resource,
    policy::share::Share,
};

/// Why a job is waiting, and when it is expected to start.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub job: JobId,
    pub state: JobState,
    /// The reasons why the job waits, with the most important first.
    pub reasons: Vec<Reason>,
    /// The number of waiting jobs that are tried before this one. It counts the same user's jobs
    /// that go first, and one job for each user who goes first.
    pub jobs_ahead: usize,
    /// The share of the job's class. Null unless the job has a task in the queue.
    pub class_share: Option<Share>,
    /// The share of the job's user within that class. Null unless the job has a task in the queue.
    pub user_share: Option<Share>,
    /// The running jobs that are in the way, limited to those that will end first. They either fill
    /// the job's quota, or occupy the nodes that could run the job.
    pub holders: Vec<BlockingJob>,
    /// The total number of running jobs that are in the way, including any that `holders` leaves
    /// out.
    pub holder_count: usize,
    /// Command-line flags with which the job would start now. Any one of them is enough.
    pub would_start_with: Vec<String>,
    /// The nodes that the scheduler is holding for the job, if any.
    pub reservation: Option<ReservationView>,
    /// When the job is expected to start. The forecast simulates the scheduler, and assumes that no
    /// new jobs arrive.
    pub expected_start: Option<Timestamp>,
    /// True if `expected_start` depends on jobs that have no time limit.
    pub is_guess: bool,
    /// How long the job is expected to run, in seconds.
    #[serde(rename = "expected_run_s")]
    pub expected_run: Seconds,
    /// Whether the job is expected to meet its deadline. Null if it has no deadline.
    pub meets_deadline: Option<bool>,
}

/// Why an expected start is only a guess. This text follows "a guess, ".
pub const WHY_A_GUESS: &str = "since jobs that go before it have no time limit";

/// One labelled line of an [`Explanation`], as both `remuda why` and the portal show it.
pub struct Fact<'a> {
    pub label: &'static str,
    pub value: FactValue<'a>,
}

/// The value of a [`Fact`]. Times, nodes and flags look different on a terminal and on a page.
pub enum FactValue<'a> {
    Text(String),
    Reservation(&'a ReservationView),
    ExpectedStart { at: Option<Timestamp>, is_guess: bool },
    ExpectedRun(Seconds),
    Flags(&'a str),
}

impl Explanation {
    /// What the job's class and its user hold, and what they are entitled to.
    pub fn share_facts(&self) -> Vec<Fact<'_>> {
        let mut facts = Vec::new();
        for (label, share) in [("its class", self.class_share), ("its user", self.user_share)] {
            let Some(Share { held, entitled_gpus, entitled_cpus, .. }) = share else { continue };
            let gpus = held.describe(Resource::Gpus);
            let cpus = held.describe(Resource::Cpus);
            let text = format!(
                "holds {gpus} and {cpus}, and is entitled to {entitled_gpus} and {entitled_cpus}"
            );
            facts.push(Fact { label, value: FactValue::Text(text) });
        }
        facts
    }

    /// The job's place in the queue, its forecast, and what would make it start sooner.
    pub fn queue_facts(&self) -> Vec<Fact<'_>> {
        let mut facts = Vec::new();
        let mut add = |label, value| facts.push(Fact { label, value });

        add("jobs ahead", FactValue::Text(self.jobs_ahead.to_string()));
        if let Some(reservation) = &self.reservation {
            let label = if reservation.latest_start.is_some() { "reserved" } else { "held for it" };
            add(label, FactValue::Reservation(reservation));
        }
        let start = FactValue::ExpectedStart { at: self.expected_start, is_guess: self.is_guess };
        add("expected start", start);
        add("expected run", FactValue::ExpectedRun(self.expected_run));
        if let Some(meets_deadline) = self.meets_deadline {
            let text = if meets_deadline { "will be met" } else { "will be missed" };
            add("deadline", FactValue::Text(text.to_owned()));
        }
        for flags in &self.would_start_with {
            add("starts now with", FactValue::Flags(flags));
        }
        facts
    }
}

/// One reason why a job waits.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Reason {
    /// The reason, in words.
    pub message: String,
    /// The role that the reason applies to, if it applies to one role.
    pub role: Option<RoleName>,
    /// The number of nodes that cannot take a task for this reason.
    pub nodes: usize,
    /// The details from whichever of those nodes is closest to taking a task. Null if the reason is
    /// not about nodes.
    pub refusal: Option<FitError>,
    /// The details of a reason that does not depend on any node, such as a quota.
    pub restraint: Option<PolicyReason>,
}

impl Reason {
    /// A reason that has only a message.
    pub fn plain(message: String) -> Self {
        Self { message, role: None, nodes: 0, refusal: None, restraint: None }
    }
}

impl From<PolicyReason> for Reason {
    fn from(reason: PolicyReason) -> Self {
        let message = reason.to_string();
        Self { restraint: Some(reason), ..Self::plain(message) }
    }
}

/// A running job that holds resources which a waiting job needs.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct BlockingJob {
    pub job: JobId,
    pub user: UserName,
    pub nodes: Vec<NodeName>,
    pub gpus: Gpus,
    pub cpus: Cpus,
    pub memory_bytes: Bytes,
    pub expected_end: Timestamp,
    /// False if the job has no time limit, in which case `expected_end` is a guess.
    pub has_time_limit: bool,
}

impl BlockingJob {
    /// The words that follow the expected end wherever it is shown. Empty if the end is certain.
    pub fn end_caveat(&self) -> &'static str {
        if self.has_time_limit { "" } else { ", a guess" }
    }
}

/// Nodes that the scheduler holds for a waiting job, so that other jobs cannot keep delaying it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ReservationView {
    pub nodes: Vec<NodeName>,
    /// The time by which the job will start. Null if the nodes run jobs with no time limit, in
    /// which case the nodes are held until they are free.
    pub latest_start: Option<Timestamp>,
}
