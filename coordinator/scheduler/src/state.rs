//! The fold of events, and the indexes that are derived from it.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
    sync::Arc,
};

use remuda_common::{
    api::booking::Booking,
    base::{
        ids::{AttemptId, BookingId, ClassName, JobId, NodeName, UserName},
        time::Timestamp,
        units::Gpus,
    },
    job::{ending::Ending, state::JobState},
    policy::Policy,
};
use serde::{Deserialize, Serialize};

use crate::{
    event::{Event, Grant, NextAction},
    job::{Attempt, Finish, Job},
    job_changes::Remains,
    node::{Ledger, Node},
    prediction::Predictor,
    usage::{Recent, UsageRecord},
};

/// An event that does not follow from the events before it.
#[derive(Debug, thiserror::Error)]
#[error("an event refers to {0}, which earlier events did not make")]
pub struct InconsistentEvent(String);

/// All that a snapshot needs to hold.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    /// Shared, so that a copy for a snapshot or a forecast is quickly made.
    pub(crate) jobs: BTreeMap<JobId, Arc<Job>>,
    pub(crate) nodes: BTreeMap<NodeName, Node>,
    pub(crate) last_job: u64,
    /// The ids that restores have skipped.
    pub(crate) skipped: Vec<std::ops::RangeInclusive<JobId>>,
    /// How many jobs have ever reached each final state.
    pub(crate) finished: BTreeMap<JobState, u64>,
    predictor: Predictor,
    pub(crate) policy: Arc<Policy>,
    pub(crate) bookings: BTreeMap<BookingId, Booking>,
    pub(crate) last_booking: u64,
    /// For each class, of them all and of each user.
    pub(crate) recent: BTreeMap<ClassName, (Recent, BTreeMap<UserName, Recent>)>,
    pub(crate) spent: VecDeque<UsageRecord>,
    /// Finished jobs and what was spent are numbered together, from 1.
    pub(crate) last_ordinal: u64,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub(crate) struct Index {
    pub ledgers: BTreeMap<NodeName, Ledger>,
    /// Of the attempts that have not been told to stop.
    pub time_limits: BTreeSet<(Timestamp, AttemptId)>,
    pub claimants: BTreeSet<JobId>,
    pub claimants_on: BTreeMap<NodeName, BTreeSet<JobId>>,
    booked: BTreeSet<(NodeName, BookingId)>,
    /// An unfinished job, and one that has yet to hear of its end.
    dependents: BTreeSet<(JobId, JobId)>,
    pub rests: BTreeSet<(Timestamp, NodeName)>,
    /// The next drain to begin on each node.
    pub drains: BTreeSet<(Timestamp, NodeName)>,
    jobs_of: BTreeMap<UserName, BTreeSet<JobId>>,
    /// Finished jobs that are still here, by ordinal.
    finished: BTreeMap<u64, JobId>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct State {
    records: Records,
    index: Index,
}

impl From<Records> for State {
    fn from(mut records: Records) -> Self {
        records.nodes.values_mut().for_each(Node::rebuild_inventory);
        let mut index = Index::default();
        for job in records.jobs.values() {
            index.dependents.extend(job.unheard().map(|other| (other, job.id)));
            index.jobs_of.entry(job.accepted.user.name.clone()).or_default().insert(job.id);
            index.add_claims(job);
            for attempt in job.live_attempts() {
                index.hold(attempt);
            }
            index.finished.extend(job.finish.iter().map(|finish| (finish.ordinal, job.id)));
        }
        for (name, node) in &records.nodes {
            index.drains.extend(node.next_drain().map(|at| (at, name.clone())));
            index.rests.extend(node.reputation.rest.iter().map(|rest| (rest.until, name.clone())));
        }
        for booking in records.bookings.values() {
            index.booked.extend(nodes_of(booking));
        }
        Self { records, index }
    }
}

fn nodes_of(booking: &Booking) -> impl Iterator<Item = (NodeName, BookingId)> {
    booking.nodes.iter().map(|node| (node.clone(), booking.id))
}

impl Index {
    fn add_claims(&mut self, job: &Job) {
        for grant in job.claims.iter().flat_map(|claim| &claim.grants) {
            self.claimants.insert(job.id);
            self.claimants_on.entry(grant.node.clone()).or_default().insert(job.id);
        }
    }

    fn remove_claims(&mut self, job: &Job) {
        for grant in job.claims.iter().flat_map(|claim| &claim.grants) {
            self.claimants.remove(&job.id);
            if self
                .claimants_on
                .get_mut(&grant.node)
                .is_some_and(|jobs| jobs.remove(&job.id) && jobs.is_empty())
            {
                self.claimants_on.remove(&grant.node);
            }
        }
    }

    fn hold(&mut self, attempt: &Attempt) {
        self.time_limits
            .extend(attempt.limit_at.filter(|_| attempt.is_staying()).map(|at| (at, attempt.id)));
        self.ledgers.entry(attempt.grant.node.clone()).or_insert_with(Ledger::new).add(attempt);
    }

    fn release(&mut self, attempt: &Attempt) {
        attempt.limit_at.map(|at| self.time_limits.remove(&(at, attempt.id)));
        if let Some(ledger) = self.ledgers.get_mut(&attempt.grant.node) {
            ledger.remove(attempt);
            if ledger.attempts.is_empty() {
                self.ledgers.remove(&attempt.grant.node);
            }
        }
    }
}

impl State {
    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.records.jobs.get(&id).map(Arc::as_ref)
    }

    /// The newest first.
    pub fn jobs_before(&self, before: JobId) -> impl Iterator<Item = &Job> {
        self.records.jobs.range(..before).rev().map(|(_, job)| job.as_ref())
    }

    /// Jobs with an id above `after`, in order. Finished ones stay until they are forgotten.
    pub fn jobs_after(&self, after: JobId) -> impl Iterator<Item = &Job> {
        self.records.jobs.range(JobId(after.0.saturating_add(1))..).map(|(_, job)| job.as_ref())
    }

    /// The same, of one user.
    pub fn jobs_of(&self, user: &UserName, after: JobId) -> impl Iterator<Item = &Job> + use<'_> {
        let own = self.index.jobs_of.get(user).into_iter();
        own.flat_map(move |ids| ids.range(JobId(after.0.saturating_add(1))..))
            .filter_map(|id| self.job(*id))
    }

    /// Finished jobs that are not yet forgotten, in the order that they finished.
    pub fn finished_jobs(&self) -> impl Iterator<Item = &Job> {
        self.index.finished.values().filter_map(|id| self.job(*id))
    }

    /// In order, from the first that comes after `last`.
    pub fn nodes_after(
        &self,
        last: Option<&NodeName>,
    ) -> impl Iterator<Item = &NodeName> + use<'_> {
        let from = last.map_or(Bound::Unbounded, Bound::Excluded);
        self.records.nodes.range::<NodeName, _>((from, Bound::Unbounded)).map(|(name, _)| name)
    }

    pub fn has_hostname(&self, hostname: &str) -> bool {
        self.records.nodes.values().any(|node| node.inventory.hostname == hostname)
    }

    /// An attempt that holds resources, with its job.
    pub fn live_attempt(&self, id: AttemptId) -> Option<(&Job, &Attempt)> {
        let job = self.job(id.job)?;
        Some((job, job.attempts_of(Some(id.task)).find(|attempt| attempt.id == id)?))
    }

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

    /// The one that the job runs in, until that has closed.
    pub(crate) fn booking_of(&self, job: &Job) -> Option<&Booking> {
        self.records.bookings.get(&job.accepted.spec.booking?)
    }

    pub(crate) fn bookings_on(&self, node: &NodeName) -> impl Iterator<Item = &Booking> {
        let own = self
            .index
            .booked
            .range((node.clone(), BookingId(0))..=(node.clone(), BookingId(u64::MAX)));
        own.filter_map(|(_, id)| self.records.bookings.get(id))
    }

    /// The attempts that hold resources on a node, with their jobs.
    pub fn attempts_on(&self, node: &NodeName) -> impl Iterator<Item = (&Job, &Attempt)> + use<'_> {
        self.ledger(node).attempts.iter().filter_map(|id| self.live_attempt(*id))
    }

    /// Whether it has its GPU together with the attempt that it follows, or that follows it. Its end
    /// then frees nothing.
    pub(crate) fn overlaps(&self, attempt: &Attempt) -> bool {
        let Grant { gpus, node, .. } = &attempt.grant;
        matches!(&gpus[..], [gpu] if self.ledger(node).share_of(gpu) > Gpus::whole(1))
    }

    /// The number of the node's latest incident that has been dealt with.
    pub fn incidents_heard(&self, node: &NodeName) -> u64 {
        self.records.nodes.get(node).map_or(0, |node| node.incidents_heard)
    }

    /// What is held on a node for jobs that have preempted others.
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

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    pub(crate) fn predictor(&self) -> &Predictor {
        &self.records.predictor
    }

    pub(crate) fn next_job_id(&self) -> JobId {
        JobId(self.records.last_job + 1)
    }

    pub(crate) fn ledger(&self, node: &NodeName) -> &Ledger {
        static IDLE: Ledger = Ledger::new();
        self.index.ledgers.get(node).unwrap_or(&IDLE)
    }

    pub fn forget_finished(&mut self, count: u64) {
        while let Some(entry) = self.index.finished.first_entry().filter(|e| *e.key() <= count) {
            let Some(job) = self.records.jobs.remove(&entry.remove()) else { continue };
            let user = &job.accepted.user.name;
            let jobs_of = &mut self.index.jobs_of;
            if jobs_of.get_mut(user).is_some_and(|own| own.remove(&job.id) && own.is_empty()) {
                jobs_of.remove(user);
            }
        }
        let copied = self.records.spent.partition_point(|spent| spent.ordinal <= count);
        self.records.spent.drain(..copied);
    }

    pub fn apply(&mut self, event: &Event) -> Result<(), InconsistentEvent> {
        match event {
            Event::JobSubmitted { at, job, accepted, predicted, held_by, outcomes } => {
                let mut new = Job::new(*job, accepted.clone(), *at, *predicted);
                new.held_by.clone_from(held_by);
                for outcome in outcomes.iter() {
                    new.hear(outcome.clone());
                }
                self.index.dependents.extend(new.unheard().map(|other| (other, *job)));
                self.index.jobs_of.entry(accepted.user.name.clone()).or_default().insert(*job);
                self.records.jobs.insert(*job, new.into());
                self.records.last_job = job.0;
            }
            Event::JobAmended { job, accepted, predicted } => {
                self.change_job(*job, Some(None), |job| job.amend(accepted.clone(), *predicted))?
            }
            Event::JobHeld { job, by } => {
                self.change_job(*job, None, |job| job.held_by = Some(by.clone()))?
            }
            Event::JobReleased { at, job } => {
                self.change_job(*job, None, |job| job.release(*at))?
            }
            Event::DependenciesMet { at, job, array } => {
                self.stop_listening(*job);
                self.change_job(*job, None, |job| job.clear_to_start(*at, array.clone()))?;
            }
            Event::BackOffEnded { at, job } => {
                self.change_job(*job, None, |job| job.end_back_off(*at))?
            }
            Event::JobPlaced { at, job, task, grants, ports, sheltered_until } => {
                self.change_job(*job, Some(*task), |job| {
                    job.place(*at, *task, (grants, ports), *sheltered_until)
                })?;
            }
            Event::TaskDuplicated { at, job, task, grant } => {
                self.change_job(*job, Some(Some(*task)), |job| job.duplicate(*at, *task, grant))?
            }
            Event::DuplicateDropped { attempt } => {
                self.change_attempt(*attempt, |job| job.supersede(attempt.task))?
            }
            Event::AttemptWarned { attempt } => {
                self.change_attempt(*attempt, |job| job.warn(*attempt))?
            }
            Event::AttemptStarted { at, attempt, score } => {
                self.change_attempt(*attempt, |job| job.start(*at, *attempt))?;
                let node = self.live_attempt(*attempt).map(|(_, own)| own.grant.node.clone());
                if let Some((node, score)) = node.zip(*score) {
                    self.node_mut(&node)?.reputation.note_start(score);
                }
            }
            Event::IdleWarning { job, task, at } => {
                self.change_job(*job, None, |job| job.warn_of_idleness(*task, *at))?
            }
            Event::JobHarmed { at, job, to } => {
                self.change_job(*job, None, |job| job.harm(*at, to))?
            }
            Event::StopRequested { job, task, stop } => {
                self.change_job(*job, Some(*task), |job| job.stop(*task, stop))?
            }
            Event::JobKilled { job } => self.change_job(*job, None, |job| job.is_killed = true)?,
            Event::AttemptEnded { at, attempt, exit, log_bytes, saved, used, then } => {
                self.end_attempt(
                    *at,
                    *attempt,
                    (exit.clone(), *log_bytes, saved.clone(), used.clone()),
                    then,
                )?;
            }
            Event::JobEnded { at, job, ending } => self.finish(*at, *job, ending)?,
            Event::JobWidened { job, width } => {
                self.change_job(*job, None, |job| job.widen(*width))?
            }
            Event::RoomClaimed { job, claim } => {
                self.change_job(*job, None, |job| job.claims.push(claim.clone()))?
            }
            Event::ClaimDropped { job, position } => {
                let drop_it = |job: &mut Job| {
                    (*position < job.claims.len()).then(|| job.claims.remove(*position))
                };
                self.change_job(*job, None, drop_it)?
                    .ok_or_else(|| InconsistentEvent(format!("a claim of job {job}")))?;
            }
            Event::PolicySet { policy } => {
                self.records.policy = policy.clone();
                self.records.recent.retain(|class, _| policy.classes.contains_key(class));
            }
            Event::Booked { booking } => {
                self.records.bookings.insert(booking.id, booking.clone());
                self.index.booked.extend(nodes_of(booking));
                self.records.last_booking = booking.id.0;
            }
            Event::BookingClosed { at, booking } => {
                let closed = self
                    .records
                    .bookings
                    .remove(booking)
                    .ok_or_else(|| InconsistentEvent(format!("booking {booking}")))?;
                for node in nodes_of(&closed) {
                    self.index.booked.remove(&node);
                }
                self.record(UsageRecord::by_booking(&closed, *at));
            }
            Event::NodeDescribed { node, inventory } => {
                let node = self.records.nodes.entry(node.clone()).or_default();
                node.described = inventory.clone();
                node.rebuild_inventory();
            }
            Event::NodeLiveness { node, liveness } => self.node_mut(node)?.liveness = *liveness,
            Event::NodeScored { node, reputation } => {
                let before =
                    std::mem::replace(&mut self.node_mut(node)?.reputation, reputation.clone());
                if let Some(rest) = before.rest {
                    self.index.rests.remove(&(rest.until, node.clone()));
                }
                self.index
                    .rests
                    .extend(reputation.rest.iter().map(|rest| (rest.until, node.clone())));
            }
            Event::IncidentHandled { node, incident, noted } => {
                self.node_mut(node)?.incidents_heard = incident.number;
                for id in noted {
                    self.change_job(id.job, None, |job| job.note_symptom(*id, incident.symptom))?;
                }
            }
            Event::GpuQuarantined { node, card, quarantine } => {
                let node = self.node_mut(node)?;
                node.quarantines.insert(card.clone(), quarantine.clone());
                node.rebuild_inventory();
            }
            Event::GpuResumed { node, card } => {
                let ledger = self.ledger(node).clone();
                self.node_mut(node)?.resume(card, &ledger);
            }
            Event::DrainSet { node: name, card, drain } => {
                let node = self.node_mut(name)?;
                let before = node.next_drain();
                node.set_drain(card.as_ref(), drain.clone());
                let after = node.next_drain();
                before.map(|at| self.index.drains.remove(&(at, name.clone())));
                self.index.drains.extend(after.map(|at| (at, name.clone())));
            }
            Event::NodeLabelled { node, labels } => {
                let node = self.node_mut(node)?;
                node.labels.clone_from(labels);
                node.rebuild_inventory();
            }
            Event::NodeRemoved { node } => {
                self.records.nodes.remove(node);
                self.index.rests.retain(|(_, name)| name != node);
                self.index.drains.retain(|(_, name)| name != node);
            }
        }
        Ok(())
    }

    /// The only way that a job changes, so no index can fall out of step with it. `unit` is the one
    /// whose attempts change, if any do.
    fn change_job<T>(
        &mut self,
        id: JobId,
        unit: Option<Option<u32>>,
        change: impl FnOnce(&mut Job) -> T,
    ) -> Result<T, InconsistentEvent> {
        let job =
            self.records.jobs.get_mut(&id).ok_or_else(|| InconsistentEvent(format!("job {id}")))?;
        let job = Arc::make_mut(job);
        self.index.remove_claims(job);
        for attempt in unit.into_iter().flat_map(|unit| job.attempts_of(unit)) {
            self.index.release(attempt);
        }
        let result = change(job);
        for attempt in unit.into_iter().flat_map(|unit| job.attempts_of(unit)) {
            self.index.hold(attempt);
        }
        self.index.add_claims(job);
        Ok(result)
    }

    fn change_attempt(
        &mut self,
        id: AttemptId,
        change: impl FnOnce(&mut Job),
    ) -> Result<(), InconsistentEvent> {
        self.require_live(id)?;
        self.change_job(id.job, Some(Some(id.task)), change)
    }

    /// The jobs that have yet to hear of this one's end.
    pub(crate) fn dependents_of(&self, job: Option<JobId>) -> Vec<JobId> {
        let pairs = job.into_iter().flat_map(|job| {
            self.index.dependents.range((job, JobId::NONE)..=(job, JobId(u64::MAX)))
        });
        pairs.map(|(_, dependent)| *dependent).collect()
    }

    fn stop_listening(&mut self, id: JobId) {
        for other in self.records.jobs.get(&id).into_iter().flat_map(|job| job.unheard()) {
            self.index.dependents.remove(&(other, id));
        }
    }

    fn require_live(&self, id: AttemptId) -> Result<(), InconsistentEvent> {
        self.live_attempt(id).map(drop).ok_or_else(|| InconsistentEvent(format!("attempt {id}")))
    }

    fn end_attempt(
        &mut self,
        at: Timestamp,
        id: AttemptId,
        result: Remains,
        then: &NextAction,
    ) -> Result<(), InconsistentEvent> {
        self.require_live(id)?;
        let unit = (!matches!(then, NextAction::StopTheRest(_))).then_some(id.task);
        let ended = self.change_job(id.job, Some(unit), |job| job.end(at, id, result, then))?;
        let Some((job, attempt)) = self.records.jobs.get(&id.job).zip(ended) else { return Ok(()) };
        self.records.predictor.learn_from(job, &attempt, then, at);
        let spent = UsageRecord::by_attempt(job, attempt, at);
        if !job.accepted.spec.opportunistic {
            let (all, users) =
                self.records.recent.entry(job.class()).or_insert((Recent::NONE, BTreeMap::new()));
            for recent in [all, users.entry(job.accepted.user.name.clone()).or_insert(Recent::NONE)]
            {
                recent.add(&spent, self.records.policy.half_life);
            }
        }
        self.record(spent);
        match then {
            NextAction::Finish(ending) => self.finish(at, id.job, ending),
            _ => Ok(()),
        }
    }

    fn record(&mut self, spent: UsageRecord) {
        self.records.last_ordinal += 1;
        self.records.spent.push_back(UsageRecord { ordinal: self.records.last_ordinal, ..spent });
    }

    fn finish(
        &mut self,
        at: Timestamp,
        id: JobId,
        ending: &Ending,
    ) -> Result<(), InconsistentEvent> {
        self.stop_listening(id);
        let ordinal = self.records.last_ordinal + 1;
        let state = self.change_job(id, None, |job| {
            job.finish = Some(Finish { at, ending: ending.clone(), ordinal });
            job.claims.clear();
            job.state()
        })?;
        self.records.last_ordinal = ordinal;
        self.index.finished.insert(ordinal, id);
        *self.records.finished.entry(state).or_default() += 1;
        // Within this one event, since history may take the job away before any other.
        for dependent in self.dependents_of(Some(id)) {
            self.index.dependents.remove(&(id, dependent));
            let outcome = self.job(id).zip(self.job(dependent)).and_then(|(job, dependent)| {
                job.outcome(dependent.accepted.spec.after.are_by_task())
            });
            self.change_job(dependent, None, |job| {
                if let Some(it) = outcome {
                    job.hear(it);
                }
            })?;
        }
        Ok(())
    }

    fn node_mut(&mut self, name: &NodeName) -> Result<&mut Node, InconsistentEvent> {
        self.records.nodes.get_mut(name).ok_or_else(|| InconsistentEvent(format!("node {name}")))
    }
}
