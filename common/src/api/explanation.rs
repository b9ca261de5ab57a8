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

/// Why an expected start is only a guess. It reads on from "a guess, ".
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

impl Holder {
    /// The words that follow the expected end wherever it is shown. Empty if the end is certain.
    pub fn end_caveat(&self) -> &'static str {
        if self.has_time_limit { "" } else { ", a guess" }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ReservationView {
    pub nodes: Vec<NodeName>,
    /// Null where the nodes run jobs with no time limit, and so are simply held.
    pub latest_start: Option<Timestamp>,
}
