//! The scheduler itself. It owns the state and the parts, asks the parts for plans, and commits
//! them.
//!
//! The engine decides in what order things happen, and the parts decide what happens.
//!
//! - `commit.rs` applies one event, and `reindex.rs` tells each part what the event has changed.
//! - `inputs.rs`, `attempts.rs` and `nodes.rs` take what agents report, and `commands.rs` what
//!   people ask for.
//! - `timers.rs` acts on deadlines.
//! - `cycle.rs` is one pass over the queue, in which `start.rs` starts jobs and `reserve.rs`
//!   reserves for them.
//! - `queries.rs` and `forecast.rs` answer questions.

mod attempts;
mod commands;
mod commit;
mod cycle;
mod forecast;
pub(crate) mod inputs;
#[cfg(test)]
mod invariants;
mod nodes;
mod queries;
mod reindex;
mod reserve;
mod start;
mod timers;

use std::collections::BTreeSet;

use remuda_common::base::{
    ids::{JobId, NodeName},
    time::Timestamp,
};

use crate::{
    admission::AdmissionView,
    allocation::{PassView, gpu_handover::Handovers},
    backfill::Backfill,
    explain::{StatusView, decision_trace::DecisionTrace},
    fair_share::{FairShare, ShareView},
    invariant::InvariantError,
    lifecycle::{checkpoints::CheckpointOffers, start_throttle::StartThrottle},
    nodes::{ClusterView, Nodes},
    placement::Placer,
    policy::{compiled::CompiledPolicy, settings::Settings, user_groups::UserGroups},
    preemption::{Preemptor, idle_reclaim::IdleReclaimer},
    queue::Queue,
    scaling::Scaler,
    state::{
        State,
        clock_step::ClockStep,
        event::{Decision, Event},
    },
    timers::Timers,
};

use self::cycle::Pass;

/// Makes every decision about the cluster.
///
/// A caller passes in inputs and commands, calls [`Self::advance`] whenever [`Self::next_deadline`]
/// is reached, and stores what [`Self::take_decisions`] returns.
#[derive(Clone)]
pub struct Scheduler {
    state: State,
    /// The latest time that the caller has given.
    clock: Timestamp,
    /// Applied to the state, and not yet taken by the caller.
    decisions: Vec<Decision>,
    invariant_errors: Vec<InvariantError>,
    /// Set when something has happened that might let a waiting job start.
    pass: Option<Pass>,

    // The parts. None is stored: each is derived from the state, or from reports that are repeated.
    rules: CompiledPolicy,
    user_groups: UserGroups,
    timers: Timers,
    nodes: Nodes,
    placer: Placer,
    queue: Queue,
    fair_share: FairShare,
    backfill: Backfill,
    handovers: Handovers,
    preemptor: Preemptor,
    idle_reclaimer: IdleReclaimer,
    scaler: Scaler,
    start_throttle: StartThrottle,
    checkpoint_offers: CheckpointOffers,
    trace: DecisionTrace,
}

impl Scheduler {
    /// A scheduler that carries on from `state`. Every node gets a fresh grace period to send a
    /// heartbeat.
    pub fn new(now: Timestamp, settings: Settings, state: State) -> Self {
        let mut scheduler = Self {
            rules: CompiledPolicy::new(state.shared_policy()),
            state,
            clock: now,
            decisions: Vec::new(),
            invariant_errors: Vec::new(),
            pass: None,
            user_groups: UserGroups::default(),
            timers: Timers::default(),
            nodes: Nodes::new(now, settings),
            placer: Placer::new(now, settings),
            queue: Queue::default(),
            fair_share: FairShare::default(),
            backfill: Backfill::default(),
            handovers: Handovers::default(),
            preemptor: Preemptor::new(now),
            idle_reclaimer: IdleReclaimer::new(now),
            scaler: Scaler::default(),
            start_throttle: StartThrottle::default(),
            checkpoint_offers: CheckpointOffers::default(),
            trace: DecisionTrace::default(),
        };
        scheduler.nodes.heartbeats_mut().restart_grace(now, &scheduler.state);
        scheduler.rebuild_indexes(now);
        for job in scheduler.state.records().jobs.values() {
            scheduler.placer.on_submitted(&job.accepted.spec);
        }
        scheduler
    }

    /// Sets the time. The parts hold times too, so they are rebuilt as after a restart.
    pub fn step_clock(&mut self, settings: Settings, step: ClockStep) {
        self.commit(step.to, Event::ClockStepped { step });
        let rebuilt = Self::new(step.to, settings, std::mem::take(&mut self.state));
        let old = std::mem::replace(self, rebuilt);
        self.decisions = old.decisions;
        self.invariant_errors.extend(old.invariant_errors);
        self.user_groups = old.user_groups;
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// The decisions since the last call, in order. Every prefix of them gives a valid state, so a
    /// journal may split them between records.
    pub fn take_decisions(&mut self) -> Vec<Decision> {
        std::mem::take(&mut self.decisions)
    }

    /// The broken invariants that were found since the last call. Each is a bug, which the caller
    /// must log as an error.
    pub fn take_invariant_errors(&mut self) -> Vec<InvariantError> {
        std::mem::take(&mut self.invariant_errors)
    }

    /// The nodes whose assignments have changed since the last call, although no decision says so.
    pub fn take_changed_nodes(&mut self) -> BTreeSet<NodeName> {
        self.start_throttle.take_changed_nodes()
    }

    /// The lines that traced jobs have logged since the last call.
    pub fn take_trace(&mut self) -> Vec<(JobId, Timestamp, String)> {
        self.trace.take_lines()
    }

    /// Drops what history holds: the finished jobs and usage records up to this ordinal.
    pub fn forget_finished(&mut self, ordinal: u64) {
        self.state.forget_finished(ordinal);
    }

    fn cluster(&self) -> ClusterView<'_> {
        ClusterView::new(&self.state, &self.rules, &self.nodes)
    }

    fn shares(&self) -> ShareView<'_> {
        self.fair_share.view(self.cluster())
    }

    fn admission_view(&self) -> AdmissionView<'_> {
        AdmissionView {
            cluster: self.cluster(),
            placer: &self.placer,
            user_groups: &self.user_groups,
        }
    }

    fn pass_view(&self, now: Timestamp) -> PassView<'_> {
        PassView {
            now,
            cluster: self.cluster(),
            shares: self.shares(),
            quota_holds: self.fair_share.quota_holds(),
            placer: &self.placer,
            queue: &self.queue,
            backfill: &self.backfill,
        }
    }

    fn status_view(&self, now: Timestamp) -> StatusView<'_> {
        StatusView {
            pass: self.pass_view(now),
            scaler: &self.scaler,
            start_throttle: &self.start_throttle,
        }
    }
}
