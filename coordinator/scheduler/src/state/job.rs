//! The record of one job.
//!
//! A job is placed and preempted in units. Its gang is one unit. Each task of an array is a unit,
//! and so is each task that an elastic role adds. Where a `task` or a `unit` is an `Option`, `None`
//! means the gang.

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
        bundle::{Bundle, Saved},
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
    state::serde_compact::is_default,
    state::{
        array_progress::Growth, dependencies::Outcome, event::Grant, salvage::RestoreHold,
        unfit_nodes::UnfitNode,
    },
    text::listed,
};

/// A submitted job, and everything that has happened to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub accepted: Arc<Accepted>,
    pub submitted_at: Timestamp,
    /// When the job first became free to start, which sets its place in the queue. A job does not age
    /// while it is held or waits for other jobs. A requeue does not change this time.
    pub(crate) eligible_at: Timestamp,
    /// The run time of the job, or of one task of an array, as predicted at submission.
    pub predicted: Seconds,
    /// Each task's latest attempt. An array drops those of tasks that are done.
    pub(crate) attempts: BTreeMap<u32, Box<Attempt>>,
    /// By task, the second of two copies that run at once: the duplicate, or the copy that has
    /// lost.
    #[serde(rename = "twins")]
    pub(crate) speculative_copies: BTreeMap<u32, Box<Attempt>>,
    /// The stage whose gang runs, or is next to run.
    pub stage: u32,
    pub(crate) first_stage_started_at: Option<Timestamp>,
    /// How often the job's gang has been placed.
    pub(crate) round: u32,
    /// When the first task started. `None` again once the gang is back in the queue.
    pub started_at: Option<Timestamp>,
    /// Set once all the job's tasks have been asked to stop.
    pub stopping: Option<Stop>,
    /// Whether the job was cancelled with no grace period.
    pub(crate) is_killed: bool,
    pub finish: Option<Finish>,
    pub(crate) preemptions: u32,
    pub(crate) failed_starts: u32,
    /// Healthy nodes that could not start the job, each with the cause. The job tries other nodes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) unfit_nodes: BTreeMap<NodeName, UnfitNode>,
    /// How often in a row the gang has lost a node soon after starting.
    pub(crate) quick_losses: u32,
    /// The retries that the gang has used up.
    pub(crate) failures: u32,
    /// How often any unit has gone back to the queue after failing.
    pub(crate) retries: u32,
    /// When each unit that has failed is back in the queue. A job also waits here for its `begin`.
    #[serde(rename = "back_offs")]
    pub(crate) backoffs: BTreeSet<(Timestamp, Option<u32>)>,
    pub held_by: Option<UserName>,
    /// Set if a restore or a repair is why the job is held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) restore_hold: Option<RestoreHold>,
    /// Whether the job is held because its user may no longer run jobs. No release lifts this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) owner_lacks_access: bool,
    /// How the job's dependencies have ended so far. `None` once the dependencies are met.
    pub(crate) outcomes: Option<BTreeMap<JobId, Outcome>>,
    /// The cards and nodes that have lately failed while the job ran on them, and when.
    #[serde(rename = "harms")]
    pub(crate) hardware_faults: BTreeMap<String, Timestamp>,
    pub(crate) claims: Vec<Claim>,
    pub(crate) growth: Option<Box<Growth>>,
    pub(crate) live: LiveTotals,
    /// When a job that names outputs was first placed. A requeue does not change this time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_placed_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub results: JobResults,
}

/// What a job has in the store, besides what is in its attempts' own records.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobResults {
    /// By task, the last checkpoint that was saved while an attempt ran or for a whole gang.
    pub checkpoints: BTreeMap<u32, (AttemptId, Bundle)>,
    pub(crate) has_outputs: bool,
    pub(crate) has_checkpoint: bool,
}

/// Sums over the attempts that hold resources. An array has too many to count at each event.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LiveTotals {
    pub tasks: u32,
    /// How many of the tasks have been asked to stop, or have released their resources.
    pub leaving: u32,
    /// How many of the leaving tasks have released their resources.
    #[serde(default, skip_serializing_if = "is_default")]
    pub released: u32,
    pub granted: Resources,
}

/// What follows once tasks have stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    End(Ending),
    /// A node could not start one of the tasks.
    Requeue,
    /// The task's node is backing off, or the GPU that the task was to take over has not come free.
    Withdrawn,
    Preempt(PreemptedFor),
    Retry {
        after: Ending,
        at: Timestamp,
    },
    /// The roles that the next stage waits for have finished.
    NextStage,
    /// Another copy of the task counts in place of this one.
    Superseded,
}

impl Stop {
    pub(crate) const SUCCESS: Self = Self::End(Ending::SUCCESS);

    /// A unit's count of quick losses after this stop, given the count before it.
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

    /// Whether the stop costs one of the job's retries. A node's fault, a failed start, the job's
    /// own request and an outgrown predicted size cost none.
    pub(crate) fn uses_a_retry(&self) -> bool {
        let Self::Retry { after, .. } = self else { return false };
        let is_free = matches!(after, Ending::AskedToRequeue | Ending::Outgrew { .. });
        !is_free && !self.is_failed_start() && after.owner() != FaultDomain::Node
    }
}

/// What a preempted job makes way for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PreemptedFor {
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
            Self::Preempt(PreemptedFor::Job(job)) => write!(f, "preempted for job {job}"),
            Self::Preempt(PreemptedFor::Booking(booking)) => {
                write!(f, "preempted for booking {booking}")
            }
        }
    }
}

/// Resources that are held for one more unit of a job, while the jobs that it preempts stop.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub grants: Vec<Grant>,
    pub victims: Vec<JobId>,
    pub until: Timestamp,
}

/// When and how a job ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finish {
    pub at: Timestamp,
    pub ending: Ending,
    /// History is copied in this order.
    pub ordinal: u64,
}

/// One try at running a task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    pub grant: Grant,
    /// The task's index among the tasks of its role.
    pub index: u32,
    /// Whether the task is a unit by itself, and not part of the gang.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_alone: bool,
    /// The value of `Job::round` when the attempt was placed.
    pub(crate) round: u32,
    /// The value of `Growth::wave` when the attempt was placed.
    pub(crate) wave: u32,
    /// This count and the next two are of the unit's earlier attempts.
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
    /// What `placed_at` was before a step of the clock moved it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) first_placed_at: Option<Timestamp>,
    /// Until this time, the attempt is not preempted for being over its user's share.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "sheltered_until")]
    pub(crate) preempt_exempt_until: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    /// When the attempt reaches its time limit.
    pub(crate) limit_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop: Option<Stop>,
    pub exit: Option<Exit>,
    pub log_bytes: Bytes,
    #[serde(default, skip_serializing_if = "is_default")]
    pub saved: Option<Box<Saved>>,
    #[serde(with = "crate::state::serde_compact")]
    pub used: Option<Box<ResourceUsage>>,
    /// The first few faults on the attempt's GPUs.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "symptoms")]
    pub(crate) gpu_faults: Vec<GpuFault>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) idle_warned_at: Option<Timestamp>,
    /// Set while the attempt only saves its files. `grant` is empty meanwhile.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) released: Option<Box<Released>>,
    /// Why the attempt's checkpoint is not being saved while it runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) checkpoint_problem: Option<String>,
}

/// The resources that an attempt has given back before its end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Released {
    pub at: Timestamp,
    pub grant: Grant,
}

impl Attempt {
    /// The resources that the attempt was given, even if it has released them.
    pub(crate) fn original_grant(&self) -> &Grant {
        self.released.as_ref().map_or(&self.grant, |released| &released.grant)
    }

    pub fn unit(&self) -> Option<u32> {
        self.is_alone.then_some(self.id.task)
    }

    /// Whether the attempt holds its resources, and has not been asked to stop.
    pub(crate) fn is_staying(&self) -> bool {
        self.exit.is_none() && self.stop.is_none() && self.released.is_none()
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
        let begin = accepted.spec.begin().filter(|begin| *begin > submitted_at);
        Self {
            id,
            growth: accepted.spec.growing_role().map(|_| Box::default()),
            outcomes: (!accepted.spec.after.jobs.is_empty()).then(BTreeMap::new),
            accepted,
            submitted_at,
            eligible_at: begin.unwrap_or(submitted_at),
            predicted,
            attempts: BTreeMap::new(),
            speculative_copies: BTreeMap::new(),
            stage: 0,
            first_stage_started_at: None,
            failures: 0,
            quick_losses: 0,
            retries: 0,
            backoffs: begin.map(|begin| (begin, None)).into_iter().collect(),
            held_by: None,
            restore_hold: None,
            owner_lacks_access: false,
            round: 0,
            started_at: None,
            stopping: None,
            is_killed: false,
            finish: None,
            preemptions: 0,
            failed_starts: 0,
            unfit_nodes: BTreeMap::new(),
            hardware_faults: BTreeMap::new(),
            claims: Vec::new(),
            live: LiveTotals::default(),
            first_placed_at: None,
            results: JobResults::default(),
        }
    }

    /// A copy of the job without its attempts, of which an array may have very many.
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

    /// Whether the job has been asked to stop, and will not return to the queue.
    pub(crate) fn is_ending(&self) -> bool {
        matches!(self.stopping, Some(Stop::End(_)))
    }

    /// Says which hardware failed, if the job is held because of that.
    pub(crate) fn fault_hold_reason(&self) -> Option<String> {
        self.is_held_for_faults().then(|| {
            format!("these went bad under it: {}", listed(self.hardware_faults.keys().collect()))
        })
    }

    /// Who holds the job. remuda itself holds the jobs of a user who has lost access.
    pub(crate) fn holder(&self) -> Option<UserName> {
        self.held_by.clone().or_else(|| self.owner_lacks_access.then(UserName::scheduler))
    }

    pub(crate) fn may_have_run(&self) -> bool {
        self.restore_hold == Some(RestoreHold::MayHaveRun)
    }

    pub(crate) fn may_have_finished(&self) -> bool {
        self.restore_hold == Some(RestoreHold::MayHaveFinished)
    }

    pub(crate) fn is_held_for_faults(&self) -> bool {
        self.held_by == Some(UserName::scheduler())
            && self.restore_hold.is_none()
            && !self.hardware_faults.is_empty()
    }

    pub(crate) fn grace(&self) -> Seconds {
        if self.is_killed { Seconds(0) } else { self.accepted.spec.grace }
    }

    /// Whether the job has neither ended nor been asked to stop for good.
    pub(crate) fn is_active(&self) -> bool {
        self.finish.is_none() && !self.is_ending()
    }

    /// Whether any of the job's tasks is in the queue.
    pub fn is_waiting(&self) -> bool {
        self.waiting_units().is_some()
    }

    /// When the gang started. An array has no gang: each of its tasks counts from its own start.
    pub(crate) fn gang_started_at(&self) -> Option<Timestamp> {
        if self.is_array() { None } else { self.started_at }
    }

    pub fn is_array(&self) -> bool {
        self.accepted.spec.array.is_some()
    }

    pub fn state(&self) -> JobState {
        let gang_is_up =
            || self.attempts().all(|attempt| attempt.is_alone || attempt.started_at.is_some());
        match self.finish.as_ref().map(|finish| &finish.ending) {
            Some(ending) => ending.job_state(),
            None if self.live.tasks == 0 => JobState::Pending,
            None if self.started_at.is_some() && (self.is_array() || gang_is_up()) => {
                JobState::Running
            }
            None => JobState::Starting,
        }
    }

    /// Each task's latest attempt since the gang was last placed, and any speculative copies.
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> + Clone {
        let copies = self.attempts.values().chain(self.speculative_copies.values());
        copies.map(Box::as_ref).filter(|attempt| attempt.round == self.round)
    }

    /// Removes a finished job's attempts, so that the job can be stored without them. To restore
    /// them, pass each to [`Self::regain`] in the returned order.
    pub fn shed_attempts(&mut self) -> Vec<AttemptId> {
        let copies = [&mut self.attempts, &mut self.speculative_copies].map(std::mem::take);
        copies.iter().flat_map(BTreeMap::values).map(|attempt| attempt.id).collect()
    }

    /// Puts back an attempt that [`Self::shed_attempts`] removed.
    pub fn regain(&mut self, attempt: Attempt) {
        let is_second = self.attempts.contains_key(&attempt.id.task);
        let copies = if is_second { &mut self.speculative_copies } else { &mut self.attempts };
        copies.insert(attempt.id.task, attempt.into());
    }

    /// The tasks of the attempt's gang on its node, if there are several. A task that was added
    /// later is not among them, since the others could not open its GPUs.
    pub fn colocated_with(&self, attempt: &Attempt) -> Option<Colocated> {
        if attempt.is_alone {
            return None;
        }
        let is_colocated =
            |other: &&Attempt| !other.is_alone && other.grant.node == attempt.grant.node;
        let grants: Vec<_> =
            self.attempts().filter(is_colocated).map(|other| &other.grant).collect();
        if grants.len() < 2 {
            return None;
        }
        let live = self.live_attempts().filter(is_colocated).map(|other| &other.grant);
        let with_whole_gpus = live.filter(|grant| grant.gpu_share.is_whole());
        Some(Colocated {
            round: self.round,
            gpus: with_whole_gpus.flat_map(|grant| grant.gpus.clone()).collect(),
            memory: grants.iter().map(|grant| grant.memory).sum(),
        })
    }

    /// The attempts that have not ended.
    pub fn live_attempts(&self) -> impl Iterator<Item = &Attempt> + Clone {
        self.attempts().filter(|attempt| attempt.exit.is_none())
    }

    /// The live attempts that stop when the unit stops.
    pub fn attempts_of(&self, unit: Option<u32>) -> impl Iterator<Item = &Attempt> {
        let tasks = self
            .attempts
            .range(tasks_of(unit))
            .chain(self.speculative_copies.range(tasks_of(unit)));
        tasks.map(|(_, attempt)| attempt.as_ref()).filter(|attempt| attempt.exit.is_none())
    }

    /// The attempts of the gang's latest placement, without the tasks that were added later.
    pub fn gang(&self) -> impl Iterator<Item = &Attempt> + Clone {
        self.attempts().filter(|attempt| !attempt.is_alone)
    }

    /// Whether the attempt was placed together with other tasks.
    pub fn is_in_gang(&self, attempt: &Attempt) -> bool {
        !attempt.is_alone && self.gang().nth(1).is_some()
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

    /// When an attempt will probably end. Work that has outrun its prediction is taken to be half
    /// done.
    pub(crate) fn likely_end(&self, attempt: &Attempt, now: Timestamp) -> Timestamp {
        let began_at = self.gang_started_at().unwrap_or(attempt.began_at());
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

/// Counts one more lost node. A loss after an hour of work says nothing against the job, and resets
/// the count.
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
