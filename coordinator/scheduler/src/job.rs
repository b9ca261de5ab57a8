//! The record of one job.
//!
//! A job is placed and preempted in units. Its gang is one unit. Each task of an array is one, and
//! so is each task that an elastic role adds. Where a `task` is optional, none means the gang.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::RangeInclusive,
    sync::Arc,
};

use remuda_common::{
    base::{
        ids::{AttemptId, BookingId, ClassName, JobId, NodeName, UserName},
        time::Timestamp,
        units::{Bytes, Seconds},
    },
    job::{
        bundle::Saved,
        ending::{Ending, Exit, FaultDomain},
        network::Ports,
        resource_usage::ResourceUsage,
        spec::Accepted,
        state::JobState,
    },
    node::{gpu_fault::GpuFault, resources::Resources},
    protocol::agent::Colocated,
};
use serde::{Deserialize, Serialize};

use crate::{
    compact::is_default, dependencies::Outcome, event::Grant, failed_starts::Unfit, growth::Growth,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub accepted: Arc<Accepted>,
    pub submitted_at: Timestamp,
    /// From when its wait counts: a job does not age while it is held, or waits for other jobs.
    pub(crate) eligible_at: Timestamp,
    /// Its run time, or that of one task of an array, as predicted when it was submitted.
    pub predicted: Seconds,
    /// Each task's latest attempt. An array drops those of tasks that are done.
    pub(crate) attempts: BTreeMap<u32, Box<Attempt>>,
    /// By task, the second of two copies that run at once: a duplicate, or the one that has lost.
    pub(crate) twins: BTreeMap<u32, Box<Attempt>>,
    /// Which of its gangs runs, or is next.
    pub stage: u32,
    pub(crate) first_stage_started_at: Option<Timestamp>,
    /// How often its gang has been placed.
    pub(crate) round: u32,
    /// Of its first task. A gang that is back in the queue has not started.
    pub started_at: Option<Timestamp>,
    /// Set once all its tasks have been told to stop.
    pub stopping: Option<Stop>,
    /// It was cancelled with no grace period.
    pub(crate) is_killed: bool,
    pub finish: Option<Finish>,
    pub(crate) preemptions: u32,
    pub(crate) failed_starts: u32,
    /// Sound nodes that could not start it, each with the cause. It tries others.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) unfit_nodes: BTreeMap<NodeName, Unfit>,
    /// How often in a row its gang has lost a node soon after starting.
    pub(crate) quick_losses: u32,
    /// The retries that its gang has used up.
    pub(crate) failures: u32,
    /// How often any unit has gone back to the queue after failing.
    pub(crate) retries: u32,
    /// When each unit that has failed is back in the queue.
    pub(crate) back_offs: BTreeSet<(Timestamp, Option<u32>)>,
    pub held_by: Option<UserName>,
    /// Until its dependencies are met, how those jobs have ended.
    pub(crate) outcomes: Option<BTreeMap<JobId, Outcome>>,
    /// The cards and nodes that have lately gone bad under it, and when.
    pub(crate) harms: BTreeMap<String, Timestamp>,
    pub(crate) claims: Vec<Claim>,
    pub(crate) growth: Option<Box<Growth>>,
    pub(crate) live: Live,
}

/// Sums over the attempts that hold resources. An array has too many to count at each event.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Live {
    pub tasks: u32,
    /// Those that have been told to stop.
    pub leaving: u32,
    pub granted: Resources,
}

/// What follows once tasks have stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    End(Ending),
    /// A node could not start one of them.
    Requeue,
    /// Its node rests, or the GPU that it was to take over has not come free.
    Withdrawn,
    Preempt(Preemptor),
    Retry {
        after: Ending,
        at: Timestamp,
    },
    /// The roles that the next stage waits for have finished.
    NextStage,
    /// Another copy of the task counts in its place.
    Superseded,
}

impl Stop {
    pub(crate) const SUCCESS: Self = Self::End(Ending::SUCCESS);

    /// A unit's quick losses, once it has been stopped in this way.
    pub(crate) fn count_losses(&self, earlier: u32, started_at: Option<Timestamp>) -> u32 {
        match self {
            Self::Retry { after: Ending::NodeLost { .. } | Ending::Interrupted { .. }, at } => {
                with_one_more_loss(earlier, started_at, *at)
            }
            _ => earlier,
        }
    }

    pub(crate) fn is_failed_start(&self) -> bool {
        matches!(self, Self::Requeue | Self::Retry { after: Ending::CannotStart { .. }, .. })
    }

    /// A node's fault costs no retry, and nor does a failed start, a job's own request or a size that was predicted.
    pub(crate) fn uses_a_retry(&self) -> bool {
        !self.is_failed_start()
            && matches!(self, Self::Retry { after, .. } if after.owner() != FaultDomain::Node && !matches!(after, Ending::AskedToRequeue | Ending::Outgrew { .. }))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Preemptor {
    Job(JobId),
    Booking(BookingId),
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::End(Ending::SUCCESS) | Self::NextStage => {
                f.write_str("the roles that do the work have finished")
            }
            Self::End(ending) | Self::Retry { after: ending, .. } => ending.fmt(f),
            Self::Withdrawn => f.write_str("its place was not ready for it"),
            Self::Superseded => f.write_str("another copy of the task counts"),
            Self::Requeue => f.write_str("one of its tasks could not be started"),
            Self::Preempt(Preemptor::Job(job)) => write!(f, "preempted for job {job}"),
            Self::Preempt(Preemptor::Booking(booking)) => {
                write!(f, "preempted for booking {booking}")
            }
        }
    }
}

/// Room that is held for one more unit of a job, while its victims leave.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub grants: Vec<Grant>,
    pub victims: Vec<JobId>,
    pub until: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finish {
    pub at: Timestamp,
    pub ending: Ending,
    /// History is copied in this order.
    pub ordinal: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    pub grant: Grant,
    /// Among the tasks of its role.
    pub index: u32,
    /// It is a unit by itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_alone: bool,
    /// The job's round and wave when it was placed.
    pub(crate) round: u32,
    pub(crate) wave: u32,
    /// Of its unit, before this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) failed_starts: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) failures: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) quick_losses: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports: Option<Ports>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_warned: bool,
    pub placed_at: Timestamp,
    /// Until then, being over its share does not get it preempted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) sheltered_until: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    /// When its time limit is reached.
    pub(crate) limit_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop: Option<Stop>,
    pub exit: Option<Exit>,
    pub log_bytes: Bytes,
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved: Option<Box<Saved>>,
    #[serde(with = "crate::compact")]
    pub used: Option<Box<ResourceUsage>>,
    /// The first few errors on its GPUs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) symptoms: Vec<GpuFault>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) idle_warned_at: Option<Timestamp>,
}

impl Attempt {
    pub fn unit(&self) -> Option<u32> {
        self.is_alone.then_some(self.id.task)
    }

    pub(crate) fn is_staying(&self) -> bool {
        self.exit.is_none() && self.stop.is_none()
    }

    pub(crate) fn began_at(&self) -> Timestamp {
        self.started_at.unwrap_or(self.placed_at)
    }
}

impl Job {
    pub(crate) fn new(
        id: JobId,
        accepted: Arc<Accepted>,
        submitted_at: Timestamp,
        predicted: Seconds,
    ) -> Self {
        Self {
            id,
            growth: accepted.spec.growing_role().map(|_| Box::default()),
            outcomes: (!accepted.spec.after.jobs.is_empty()).then(BTreeMap::new),
            accepted,
            submitted_at,
            eligible_at: submitted_at,
            predicted,
            attempts: BTreeMap::new(),
            twins: BTreeMap::new(),
            stage: 0,
            first_stage_started_at: None,
            failures: 0,
            quick_losses: 0,
            retries: 0,
            back_offs: BTreeSet::new(),
            held_by: None,
            round: 0,
            started_at: None,
            stopping: None,
            is_killed: false,
            finish: None,
            preemptions: 0,
            failed_starts: 0,
            unfit_nodes: BTreeMap::new(),
            harms: BTreeMap::new(),
            claims: Vec::new(),
            live: Live::default(),
        }
    }

    /// A copy without its attempts, of which an array may have very many.
    #[must_use]
    pub fn outline(&self) -> Self {
        Self {
            finish: self.finish.clone(),
            ..Self::new(self.id, self.accepted.clone(), self.submitted_at, self.predicted)
        }
    }

    pub fn class(&self) -> ClassName {
        self.accepted.spec.class.clone().unwrap_or_default()
    }

    /// It has been told to stop, and will not return to the queue.
    pub(crate) fn is_ending(&self) -> bool {
        matches!(self.stopping, Some(Stop::End(_)))
    }

    /// If that is why it is held.
    pub(crate) fn harm_done(&self) -> Option<String> {
        self.is_held_for_harm().then(|| {
            format!(
                "these went bad under it: {}",
                crate::terms::listed(self.harms.keys().collect())
            )
        })
    }

    pub(crate) fn is_held_for_harm(&self) -> bool {
        self.held_by == Some(UserName::scheduler()) && !self.harms.is_empty()
    }

    pub(crate) fn grace(&self) -> Seconds {
        if self.is_killed { Seconds(0) } else { self.accepted.spec.grace }
    }

    pub fn is_array(&self) -> bool {
        self.accepted.spec.array.is_some()
    }

    pub fn state(&self) -> JobState {
        let gang_is_up =
            || self.attempts().all(|attempt| attempt.is_alone || attempt.started_at.is_some());
        match self.finish.as_ref().map(|finish| &finish.ending) {
            Some(&Ending::SUCCESS) => JobState::Succeeded,
            Some(Ending::Cancelled { .. } | Ending::DependencyFailed { .. }) => JobState::Cancelled,
            Some(_) => JobState::Failed,
            None if self.live.tasks == 0 => JobState::Pending,
            None if self.started_at.is_some() && (self.is_array() || gang_is_up()) => {
                JobState::Running
            }
            None => JobState::Starting,
        }
    }

    /// Each task's latest, since its gang was last placed.
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> + Clone {
        let all = self.attempts.values().chain(self.twins.values());
        all.map(Box::as_ref).filter(|attempt| attempt.round == self.round)
    }

    /// Of a finished job, to store it without them. Each is to be given to [`Self::regain`], in this order.
    pub fn shed_attempts(&mut self) -> Vec<AttemptId> {
        let all = [&mut self.attempts, &mut self.twins].map(std::mem::take);
        all.iter().flat_map(BTreeMap::values).map(|attempt| attempt.id).collect()
    }

    pub fn regain(&mut self, attempt: Attempt) {
        let is_second = self.attempts.contains_key(&attempt.id.task);
        let own = if is_second { &mut self.twins } else { &mut self.attempts };
        own.insert(attempt.id.task, attempt.into());
    }

    /// The tasks of the attempt's gang on its node, if there are several. A task that was added
    /// later is not among them, since the others could not open its GPUs.
    pub fn colocated_with(&self, attempt: &Attempt) -> Option<Colocated> {
        if attempt.is_alone {
            return None;
        }
        let is_beside =
            |other: &&Attempt| !other.is_alone && other.grant.node == attempt.grant.node;
        let grants: Vec<_> = self.attempts().filter(is_beside).map(|other| &other.grant).collect();
        if grants.len() < 2 {
            return None;
        }
        let live = self.live_attempts().filter(is_beside).map(|other| &other.grant);
        let with_whole_gpus = live.filter(|grant| grant.gpu_share.is_whole());
        Some(Colocated {
            round: self.round,
            gpus: with_whole_gpus.flat_map(|grant| grant.gpus.clone()).collect(),
            memory: grants.iter().map(|grant| grant.memory).sum(),
        })
    }

    /// The attempts that hold resources.
    pub fn live_attempts(&self) -> impl Iterator<Item = &Attempt> + Clone {
        self.attempts().filter(|attempt| attempt.exit.is_none())
    }

    /// Those that hold resources, and go when the unit goes.
    pub fn attempts_of(&self, unit: Option<u32>) -> impl Iterator<Item = &Attempt> {
        let tasks = self.attempts.range(tasks_of(unit)).chain(self.twins.range(tasks_of(unit)));
        tasks.map(|(_, attempt)| attempt.as_ref()).filter(|attempt| attempt.exit.is_none())
    }

    pub(crate) fn claimed(&self) -> Resources {
        self.claims.iter().flat_map(|claim| &claim.grants).map(Grant::resources).sum()
    }

    pub fn latest_attempt(&self, task: u32) -> Option<&Attempt> {
        self.attempts.get(&task).map(Box::as_ref)
    }

    /// When an attempt is sure to have given everything back.
    pub(crate) fn latest_end(&self, attempt: &Attempt) -> Option<Timestamp> {
        let spec = &self.accepted.spec;
        Some(attempt.limit_at.unwrap_or(attempt.placed_at + spec.time_limit?) + spec.grace)
    }

    /// Work that has outrun its prediction is taken to be half way through.
    pub(crate) fn likely_end(&self, attempt: &Attempt, now: Timestamp) -> Timestamp {
        let began_at = self.started_at.filter(|_| !self.is_array()).unwrap_or(attempt.began_at());
        let predicted = began_at + self.predicted;
        let likely = if predicted > now { predicted } else { now + now.since(began_at) };
        let latest = match attempt.stop {
            Some(_) => Some(now + self.grace()),
            None => self.latest_end(attempt),
        };
        latest.map_or(likely, |latest| likely.min(latest)).max(now)
    }
}

pub(crate) fn tasks_of(unit: Option<u32>) -> RangeInclusive<u32> {
    unit.unwrap_or(0)..=unit.unwrap_or(u32::MAX)
}

/// A loss after an hour of work says nothing against the job, and clears its record.
pub(crate) fn with_one_more_loss(
    earlier: u32,
    started_at: Option<Timestamp>,
    at: Timestamp,
) -> u32 {
    match started_at {
        Some(start) if at >= start + Seconds::minutes(60) => 0,
        _ => earlier + 1,
    }
}
