//! The stored state: the records of jobs, nodes and bookings, and the events that change them.
//!
//! [`State`] is the fold of all [`Event`]s. It changes only in [`State::apply`], apart from
//! forgetting what history has taken over. Everything that is serialized here is part of the stored
//! format.

pub(crate) mod apply;
pub(crate) mod array_progress;
pub(crate) mod clock_step;
pub(crate) mod dependencies;
pub(crate) mod event;
pub(crate) mod given_up;
pub(crate) mod gpu_share;
pub(crate) mod index;
pub(crate) mod job;
pub(crate) mod job_changes;
pub(crate) mod learning;
pub(crate) mod node;
mod peers;
pub(crate) mod reputation;
mod results;
pub(crate) mod salvage;
pub(crate) mod serde_compact;
pub(crate) mod unfit_nodes;
pub(crate) mod usage;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
};

use remuda_common::{
    api::booking::Booking,
    base::{
        error::{ErrorCode, UserError},
        ids::{AttemptId, BookingId, ClassName, JobId, NodeName, UserName},
        units::Gpus,
    },
    job::state::JobState,
    policy::Policy,
};
use serde::{Deserialize, Serialize};

use crate::{
    invariant::{Checked, InvariantError},
    prediction::Predictor,
    state::{
        event::Grant,
        given_up::GivenUp,
        index::StateIndex,
        job::{Attempt, Job},
        node::{Ledger, Liveness, NodeRecord},
        usage::{DecayedUsage, UsageRecord},
    },
};

/// Everything that a snapshot stores.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    /// Jobs are shared, so that a copy for a snapshot or a forecast is cheap.
    pub(crate) jobs: BTreeMap<JobId, Arc<Job>>,
    pub(crate) nodes: BTreeMap<NodeName, NodeRecord>,
    pub(crate) last_job: u64,
    /// The ids that restores have skipped.
    pub(crate) skipped: Vec<std::ops::RangeInclusive<JobId>>,
    /// Whether a restore or a repair is still to be reviewed. Until then no job starts, and no node is
    /// given up for its silence.
    #[serde(default, skip_serializing_if = "serde_compact::is_default")]
    pub(crate) awaits_review: bool,
    /// How many jobs have ever reached each final state.
    pub(crate) finished: BTreeMap<JobState, u64>,
    predictor: Predictor,
    pub(crate) policy: Arc<Policy>,
    pub(crate) bookings: BTreeMap<BookingId, Booking>,
    pub(crate) last_booking: u64,
    /// Recent usage in each class: that of the whole class, and that of each user.
    pub(crate) recent: BTreeMap<ClassName, (DecayedUsage, BTreeMap<UserName, DecayedUsage>)>,
    /// Usage that has ended, and that history has not taken over yet.
    pub(crate) spent: VecDeque<UsageRecord>,
    /// Finished jobs and usage records are numbered together, from 1.
    pub(crate) last_ordinal: u64,
    #[serde(default, skip_serializing_if = "GivenUp::is_empty")]
    pub(crate) given_up: GivenUp,
}

/// The records, and the indexes that are derived from them.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct State {
    records: Records,
    index: StateIndex,
}

impl From<Records> for State {
    fn from(mut records: Records) -> Self {
        for node in records.nodes.values_mut() {
            node.rebuild_inventory();
        }
        let index = StateIndex::of(&records);
        Self { records, index }
    }
}

impl State {
    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.records.jobs.get(&id).map(Arc::as_ref)
    }

    /// Jobs with an id below `before`, newest first.
    pub fn jobs_before(&self, before: JobId) -> impl Iterator<Item = &Job> {
        self.records.jobs.range(..before).rev().map(|(_, job)| job.as_ref())
    }

    /// Jobs with an id above `after`, in order. Finished ones stay until they are forgotten.
    pub fn jobs_after(&self, after: JobId) -> impl Iterator<Item = &Job> {
        self.records.jobs.range(JobId(after.0.saturating_add(1))..).map(|(_, job)| job.as_ref())
    }

    /// One user's jobs with an id above `after`, in order.
    pub fn jobs_of(&self, user: &UserName, after: JobId) -> impl Iterator<Item = &Job> + use<'_> {
        let matching = self.index.jobs_of.get(user).into_iter();
        matching
            .flat_map(move |ids| ids.range(JobId(after.0.saturating_add(1))..))
            .filter_map(|id| self.job(*id))
    }

    /// Finished jobs that are not yet forgotten, in the order that they finished.
    pub fn finished_jobs(&self) -> impl Iterator<Item = &Job> {
        self.index.finished.values().filter_map(|id| self.job(*id))
    }

    /// The names of the nodes that come after `last`, in order.
    pub fn nodes_after(
        &self,
        last: Option<&NodeName>,
    ) -> impl Iterator<Item = &NodeName> + use<'_> {
        let from = last.map_or(Bound::Unbounded, Bound::Excluded);
        self.records.nodes.range::<NodeName, _>((from, Bound::Unbounded)).map(|(name, _)| name)
    }

    /// The nodes that are neither suspect nor lost.
    pub fn alive_nodes(&self) -> impl Iterator<Item = &NodeName> {
        let alive = self.records.nodes.iter().filter(|(_, node)| node.liveness == Liveness::Alive);
        alive.map(|(name, _)| name)
    }

    pub fn has_hostname(&self, hostname: &str) -> bool {
        self.records.nodes.values().any(|node| node.inventory.hostname == hostname)
    }

    /// An attempt that has not ended, with its job.
    pub fn live_attempt(&self, id: AttemptId) -> Option<(&Job, &Attempt)> {
        let job = self.job(id.job)?;
        Some((job, job.attempts_of(Some(id.task)).find(|attempt| attempt.id == id)?))
    }

    /// The live attempts of one task, or of the whole job if `unit` is `None`.
    pub fn attempts_of(&self, job: JobId, unit: Option<u32>) -> impl Iterator<Item = &Attempt> {
        self.job(job).into_iter().flat_map(move |job| job.attempts_of(unit))
    }

    pub fn policy(&self) -> &Policy {
        &self.records.policy
    }

    pub fn shared_policy(&self) -> Arc<Policy> {
        self.records.policy.clone()
    }

    pub fn bookings(&self) -> impl Iterator<Item = &Booking> {
        self.records.bookings.values()
    }

    /// The booking that the job runs in, until that booking closes.
    pub(crate) fn booking_of(&self, job: &Job) -> Option<&Booking> {
        self.records.bookings.get(&job.accepted.spec.booking?)
    }

    pub(crate) fn bookings_on(&self, node: &NodeName) -> impl Iterator<Item = &Booking> {
        let matching = self
            .index
            .booked
            .range((node.clone(), BookingId(0))..=(node.clone(), BookingId(u64::MAX)));
        matching.filter_map(|(_, id)| self.records.bookings.get(id))
    }

    /// The attempts that hold resources on a node, with their jobs.
    pub fn attempts_on(&self, node: &NodeName) -> impl Iterator<Item = (&Job, &Attempt)> + use<'_> {
        self.ledger(node).attempts.iter().filter_map(|id| self.live_attempt(*id))
    }

    /// Whether the attempt shares its GPU with another attempt in a handover. If so, its end frees
    /// nothing.
    pub(crate) fn overlaps(&self, attempt: &Attempt) -> bool {
        let Grant { gpus, node, .. } = &attempt.grant;
        matches!(&gpus[..], [gpu] if self.ledger(node).share_of(gpu) > Gpus::whole(1))
    }

    /// The number of the node's latest incident that has been handled.
    pub fn incidents_heard(&self, node: &NodeName) -> u64 {
        self.records.nodes.get(node).map_or(0, |node| node.incidents_heard)
    }

    /// The resources on a node that are held for jobs that have preempted others.
    pub(crate) fn claims_on<'a>(
        &'a self,
        node: &'a NodeName,
    ) -> impl Iterator<Item = (JobId, &'a Grant)> {
        let jobs =
            self.index.claimants_on.get(node).into_iter().flatten().filter_map(|id| self.job(*id));
        let grants = jobs.flat_map(|job| {
            job.claims.iter().flat_map(|claim| &claim.grants).map(|grant| (job.id, grant))
        });
        grants.filter(move |(_, grant)| grant.node == *node)
    }

    pub(crate) fn index(&self) -> &StateIndex {
        &self.index
    }

    pub(crate) fn predictor(&self) -> &Predictor {
        &self.records.predictor
    }

    pub fn next_job_id(&self) -> JobId {
        JobId(self.records.last_job + 1)
    }

    pub(crate) fn ledger(&self, node: &NodeName) -> &Ledger {
        static IDLE: Ledger = Ledger::new();
        self.index.ledgers.get(node).unwrap_or(&IDLE)
    }

    /// The jobs that wait for this job to end.
    pub(crate) fn dependents_of(&self, job: Option<JobId>) -> Vec<JobId> {
        let pairs = job.into_iter().flat_map(|job| {
            self.index.dependents.range((job, JobId::NONE)..=(job, JobId(u64::MAX)))
        });
        pairs.map(|(_, dependent)| *dependent).collect()
    }

    /// A job that one of the scheduler's indexes refers to.
    pub(crate) fn require_job(&self, id: JobId) -> Checked<&Job> {
        self.job(id).ok_or(InvariantError::MissingJob(id))
    }

    /// A live attempt that one of the scheduler's indexes refers to.
    pub(crate) fn require_attempt(&self, id: AttemptId) -> Checked<(&Job, &Attempt)> {
        self.live_attempt(id).ok_or(InvariantError::MissingAttempt(id))
    }

    pub(crate) fn has_started(&self, id: AttemptId) -> bool {
        self.live_attempt(id).is_some_and(|(_, attempt)| attempt.started_at.is_some())
    }

    /// The booking that a person has named.
    pub(crate) fn find_booking(&self, id: BookingId) -> Result<&Booking, UserError> {
        self.records.bookings.get(&id).ok_or_else(|| {
            UserError::new(format!("there is no booking {id}"))
                .code(ErrorCode::NotFound)
                .hint("`remuda reserve list` has those that have not ended")
        })
    }

    /// The job that a person wants to change. A job that has ended or is ending cannot change.
    pub(crate) fn find_active_job(&self, id: JobId) -> Result<&Job, UserError> {
        self.job(id).filter(|job| job.is_active()).ok_or_else(|| {
            UserError::new(format!("job {id} has ended, or is ending"))
                .code(ErrorCode::Conflict)
                .hint(format!("`remuda retry {id}` runs it again"))
        })
    }

    /// Drops what history holds: the finished jobs and usage records up to this ordinal.
    pub fn forget_finished(&mut self, count: u64) {
        while let Some(entry) =
            self.index.finished.first_entry().filter(|entry| *entry.key() <= count)
        {
            let Some(job) = self.records.jobs.remove(&entry.remove()) else { continue };
            let user = &job.accepted.user.name;
            let jobs_of = &mut self.index.jobs_of;
            if jobs_of.get_mut(user).is_some_and(|ids| ids.remove(&job.id) && ids.is_empty()) {
                jobs_of.remove(user);
            }
        }
        let copied = self.records.spent.partition_point(|spent| spent.ordinal <= count);
        self.records.spent.drain(..copied);
    }
}
