//! Everything that the leader knows. No I/O.
//!
//! The methods that change a [`Cluster`] are visible only within `leader`.
//!
//! - `submission`: the checks and records of a new job.
//! - `agent_messages`: what the leader does with heartbeats, reports and usage samples.
//! - `timekeeping`: steps of the cluster's time.

mod agent_messages;
mod submission;
mod timekeeping;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use remuda_common::{
    api::{explanation::Explanation, monitoring::ClusterEvent, nodes::NodeView},
    base::{
        error::UserError,
        ids::{ClusterId, JobId, NodeName},
        time::Timestamp,
    },
    node::state::NodeState,
    protocol::{
        agent::{DesiredSet, Generation},
        enrollment::MachineKind,
        heads::Roster,
    },
};
use remuda_scheduler::{Event, Input, Job, Scheduler, StartForecast, State};
use tokio::sync::watch;

pub(crate) use self::submission::SubmitRequest;
use self::timekeeping::Timekeeping;
use super::{
    agent_sessions::AgentSessions, announcer::Announcer, queue_size::QueueSize,
    time_series::UsageHistory,
};
use crate::{
    auth::accounts::AccountChange,
    config::Config,
    journal::{
        record::{Change, IdempotencyRecord},
        registry::Registry,
        snapshots::Snapshot,
    },
};

/// The leader's state: what the journal folds into, and what the leader keeps only in memory.
pub(crate) struct Cluster {
    scheduler: Scheduler,
    registry: Registry,
    agents: AgentSessions,
    usage_history: UsageHistory,
    queue: QueueSize,
    /// Changes that have been applied here, and are not in the journal yet.
    unwritten: Vec<Change>,
    /// Events for monitoring tools, which are held back until their round is in the journal.
    announcer: Announcer,
    /// A channel for each watched job. Dropping the sender wakes the job's watchers.
    watchers: BTreeMap<JobId, watch::Sender<()>>,
    /// Jobs whose watchers are to be woken once this round is written.
    changed_jobs: BTreeSet<JobId>,
    /// Whether to write this round even if it changes nothing.
    is_write_forced: bool,
    is_snapshot_requested: bool,
    settling: Option<Settling>,
    timekeeping: Timekeeping,
}

/// The period after a restore or a repair in which nothing starts, because a job that waits in
/// the older state may be running by now.
struct Settling {
    until: Timestamp,
    /// Nodes that have not reported what they run. The period ends early once none is left.
    awaited: BTreeSet<NodeName>,
}

/// Queries.
impl Cluster {
    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn agents(&self) -> &AgentSessions {
        &self.agents
    }

    pub fn usage_history(&self) -> &UsageHistory {
        &self.usage_history
    }

    /// Whether nothing may start yet, because of a recent restore or repair.
    pub fn is_settling(&self, now: Timestamp) -> bool {
        self.settling.as_ref().is_some_and(|settling| {
            now < settling.until && settling.awaited.iter().any(|node| self.has_joined(node))
        })
    }

    /// A copy of the journalled state. `sequence` is that of the last record that it covers.
    pub fn snapshot(&self, sequence: u64, at: Timestamp) -> Snapshot {
        Snapshot {
            sequence,
            at: Some(at),
            registry: self.registry.clone(),
            records: self.scheduler.state().records().clone(),
        }
    }

    /// The scheduler's view of a node, with the warnings about its agent.
    pub fn node(&self, now: Timestamp, name: &NodeName) -> Option<NodeView> {
        let mut node = self.scheduler.node(name)?;
        node.warnings.extend(self.agents.warnings(now, name));
        Some(node)
    }

    /// Whether a node has a credential. A removed node can still publish for a moment, because
    /// NATS learns of a revocation after the journal does.
    fn has_joined(&self, node: &NodeName) -> bool {
        self.registry.accounts.machine(MachineKind::Node, node).is_some()
    }
}

/// Changes.
impl Cluster {
    /// `generation` is that of the record with which this leader has taken over.
    pub(super) fn new(
        now: Timestamp,
        config: &Config,
        registry: Registry,
        state: State,
        id: ClusterId,
        generation: Generation,
    ) -> Self {
        let limits = config.limits;
        let scheduler = Scheduler::new(now, config.settings(), state);
        let mut settling = None;
        if let Some(went_back_at) = registry.went_back_at
            && now < went_back_at + limits.lost_after
        {
            let nodes = scheduler.nodes().into_iter().filter(|node| node.state != NodeState::Lost);
            let awaited = nodes.map(|node| node.name).collect();
            // After a restore, the cluster's time is still the backup's until nodes confirm the date.
            let until = went_back_at.min(now) + limits.lost_after;
            settling = Some(Settling { until, awaited });
        }
        let mut queue = QueueSize::default();
        for job in scheduler.state().jobs_after(JobId::NONE) {
            queue.count(job);
        }
        Self {
            scheduler,
            registry,
            agents: AgentSessions::new(id, generation, config.shared.clone(), limits.suspect_after),
            usage_history: UsageHistory::default(),
            queue,
            unwritten: Vec::new(),
            announcer: Announcer::default(),
            watchers: BTreeMap::new(),
            changed_jobs: BTreeSet::new(),
            is_write_forced: false,
            is_snapshot_requested: false,
            settling,
            timekeeping: Timekeeping::new(now, config.settings()),
        }
    }

    pub(super) fn agents_mut(&mut self) -> &mut AgentSessions {
        &mut self.agents
    }

    /// Runs a step of the scheduler, and queues its decisions for the journal.
    pub(super) fn decide<T>(
        &mut self,
        now: Timestamp,
        step: impl FnOnce(&mut Scheduler) -> T,
    ) -> T {
        let outcome = step(&mut self.scheduler);
        self.collect(now, None);
        outcome
    }

    /// Like [`Self::decide`], for a step that may change the stored size of `job`.
    pub(super) fn amend(
        &mut self,
        now: Timestamp,
        job: JobId,
        step: impl FnOnce(&mut Scheduler) -> Result<(), UserError>,
    ) -> Result<(), UserError> {
        self.decide(now, step)?;
        if let Some(job) = self.scheduler.state().job(job) {
            self.queue.count(job);
        }
        Ok(())
    }

    pub(super) fn handle(&mut self, now: Timestamp, input: Input) {
        self.decide(now, |scheduler| scheduler.handle(now, input));
    }

    /// Lets the scheduler fire its timers and start jobs.
    pub(super) fn advance(&mut self, now: Timestamp) {
        if !self.is_settling(now) && !self.waits_for_clock(now) {
            self.decide(now, |scheduler| scheduler.advance(now));
        }
    }

    /// Applies a change to the registry, and queues it for the journal.
    pub(super) fn record(&mut self, change: Change) {
        self.registry.apply(&change);
        self.unwritten.push(change);
    }

    pub(super) fn change_accounts(&mut self, change: AccountChange) {
        self.record(Change::Account(change));
    }

    /// Replaces the roster, under the next revision. Every agent learns that revision with its set.
    pub(super) fn set_roster(&mut self, roster: Roster) {
        let revision = self.registry.roster.revision + 1;
        self.record(Change::Heads(Roster { revision, ..roster }.into()));
        self.agents.mark_all_changed();
    }

    /// Drops the finished jobs and attempts up to this ordinal, which history now holds.
    pub(super) fn forget_finished(&mut self, ordinal: u64) {
        let is_copied = |job: &&Job| job.finish.as_ref().is_some_and(|end| end.ordinal <= ordinal);
        for job in self.scheduler.state().finished_jobs().take_while(is_copied) {
            self.queue.forget(job);
        }
        self.scheduler.forget_finished(ordinal);
    }

    /// Explains why a job waits. It needs `&mut` only for the scheduler's scratch state.
    pub(super) fn explain(
        &mut self,
        now: Timestamp,
        job: JobId,
        starts: &StartForecast,
    ) -> Option<Explanation> {
        self.scheduler.why_by(now, job, starts)
    }

    pub(super) fn sample_pools(&mut self, time: Timestamp) {
        self.usage_history.add_pool_points(time, self.scheduler.pools());
    }

    pub(super) fn restore_usage_history(&mut self, earlier: UsageHistory) {
        self.usage_history.put_before(earlier);
    }

    /// Has this round written even if it changes nothing. That proves that no other coordinator leads.
    pub(super) fn force_write(&mut self) {
        self.is_write_forced = true;
    }

    pub(super) fn request_snapshot(&mut self) {
        self.is_snapshot_requested = true;
    }

    /// Returns a receiver that closes when the job next changes, or `None` for a finished job.
    pub(super) fn watch(&mut self, id: JobId) -> Option<watch::Receiver<()>> {
        if self.scheduler.state().job(id)?.finish.is_some() {
            return None;
        }
        Some(self.watchers.entry(id).or_default().subscribe())
    }

    /// Queues the scheduler's new decisions for the journal, and notes whom they affect. The first
    /// decision carries `receipt`.
    fn collect(&mut self, now: Timestamp, mut receipt: Option<IdempotencyRecord>) {
        for error in self.scheduler.take_invariant_errors() {
            tracing::error!(%error, "the scheduler has a bug");
            if cfg!(test) {
                panic!("{error}");
            }
        }
        for node in self.scheduler.take_changed_nodes() {
            self.agents.mark_changed(&node);
        }
        for decision in self.scheduler.take_decisions() {
            self.announcer.on_decision(&self.scheduler, now, &decision);
            if let Event::IncidentHandled { node, .. } = &decision.event {
                self.agents.mark_changed(node);
            }
            if let Some(job) = decision.event.job() {
                self.changed_jobs.insert(job);
                for node in &decision.nodes {
                    self.agents.mark_changed(node);
                }
            }
            self.record(Change::Decided { event: decision.event, receipt: receipt.take() });
        }
    }
}

/// What the main loop takes at the end of a round.
impl Cluster {
    pub(super) fn take_unwritten(&mut self) -> Vec<Change> {
        mem::take(&mut self.unwritten)
    }

    pub(super) fn take_events(&mut self, now: Timestamp) -> Vec<ClusterEvent> {
        self.announcer.take_events(&self.scheduler, now)
    }

    /// A set can change with no event, as when the throttle lets an attempt start. It still needs a
    /// generation of its own, or nobody could tell that the agent has missed it.
    pub(super) fn take_forced_write(&mut self) -> bool {
        mem::take(&mut self.is_write_forced) || self.agents.has_changed_set()
    }

    pub(super) fn take_snapshot_request(&mut self) -> bool {
        mem::take(&mut self.is_snapshot_requested)
    }

    /// The sets that agents are due. `sequence` is that of the last record in the journal.
    pub(super) fn take_desired_sets(&mut self, sequence: u64) -> Vec<(NodeName, DesiredSet)> {
        self.agents.take_desired_sets(&self.scheduler, sequence, self.registry.roster.revision)
    }

    pub(super) fn take_trace(&mut self) -> Vec<(JobId, Timestamp, String)> {
        self.scheduler.take_trace()
    }

    pub(super) fn wake_watchers(&mut self) {
        for job in mem::take(&mut self.changed_jobs) {
            self.watchers.remove(&job);
        }
    }
}
