//! Cluster state and every decision about it. No I/O, clock or threads.
//!
//! The scheduler takes the time and an [`Input`], decides, and records each decision as an
//! [`Event`]. Its [`State`] is the fold of those events and nothing else.
//!
//! Internal to remuda.

mod admission;
mod event;
mod job;
mod lifecycle;
mod liveness;
mod node;
mod placement;
mod queue;
mod state;
#[cfg(test)]
mod tests;
mod views;

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    control::{Observed, Progress},
    ids::{AttemptId, JobId, NodeName, UserName},
    inventory::Inventory,
    mistake::Mistake,
    spec::Accepted,
    telemetry::{GpuReading, HostUsage},
    time::Timestamp,
    units::Span,
};

pub use crate::{
    event::{Event, Grant},
    job::{Attempt, Job},
    state::{Corrupt, Records, State},
    views::Viewer,
};

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// After this much silence a node gets no new work.
    pub suspect_after: Span,
    /// After this much silence its jobs end.
    pub lost_after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self { suspect_after: Span(20), lost_after: Span::minutes(5) }
    }
}

#[derive(Debug, Clone)]
pub enum Input {
    Cancel {
        job: JobId,
        by: UserName,
    },
    Heartbeat {
        node: NodeName,
        inventory: Inventory,
    },
    Load {
        node: NodeName,
        load: Load,
    },
    Report {
        node: NodeName,
        attempts: Vec<(AttemptId, Observed)>,
    },
    /// The caller could not hear nodes until now, so their silence so far means nothing.
    Listening,
}

/// A node's latest usage sample.
#[derive(Debug, Default, Clone)]
pub struct Load {
    pub host: HostUsage,
    pub gpus: Vec<GpuReading>,
}

pub struct Scheduler {
    state: State,
    settings: Settings,
    /// Decided and applied, but not yet taken by the caller.
    decided: Vec<Event>,
    /// Whether something has happened that might let a waiting job start.
    worth_a_pass: bool,

    // What agents last said. They repeat it, so it is not journalled.
    hearing: liveness::Hearing,
    loads: BTreeMap<NodeName, Load>,
    progress: BTreeMap<AttemptId, Progress>,
}

impl Scheduler {
    pub fn new(now: Timestamp, settings: Settings, state: State) -> Self {
        let mut scheduler = Self {
            state,
            settings,
            decided: Vec::new(),
            worth_a_pass: true,
            hearing: liveness::Hearing::default(),
            loads: BTreeMap::new(),
            progress: BTreeMap::new(),
        };
        scheduler.restart_grace(now);
        scheduler
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Queues a job, unless it is malformed or no known node could ever hold it.
    pub fn submit(
        &mut self,
        now: Timestamp,
        accepted: Arc<Accepted>,
        wait_for_nodes: bool,
    ) -> Result<JobId, Mistake> {
        self.admit(&accepted.spec, wait_for_nodes)?;
        let job = self.state.next_job_id();
        self.decide(Event::JobSubmitted { at: now, job, accepted });
        Ok(job)
    }

    /// Takes in news. Inputs that are late, repeated or about nothing known change nothing.
    pub fn handle(&mut self, now: Timestamp, input: Input) {
        match input {
            Input::Cancel { job, by } => self.cancel(now, job, by),
            Input::Heartbeat { node, inventory } => self.heartbeat(now, node, inventory),
            Input::Load { node, load } => drop(self.loads.insert(node, load)),
            Input::Report { node, attempts } => {
                for (attempt, observed) in attempts {
                    self.observe(now, &node, attempt, observed);
                }
            }
            Input::Listening => self.restart_grace(now),
        }
    }

    /// Acts on every deadline that has come, then starts what it can within one pass's budget.
    pub fn advance(&mut self, now: Timestamp) {
        self.judge_silence(now);
        self.end_rests(now);
        self.enforce_time_limits(now);
        if self.worth_a_pass {
            self.worth_a_pass = self.start_waiting_jobs(now) == queue::Pass::OutOfBudget;
        }
    }

    /// When [`Self::advance`] next has something to do, if no input comes first.
    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let index = self.state.index();
        let deadlines = [
            self.worth_a_pass.then_some(now),
            self.hearing.next_deadline(),
            index.time_limits.first().map(|(at, _)| *at),
            index.rests.first().map(|(at, _)| *at),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// The decisions since the last call, in order. Every prefix of them is a sound state, so a
    /// journal may split them between records.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.decided)
    }

    /// Drops finished jobs that history now holds: the first `count` ever to finish.
    pub fn forget_finished(&mut self, count: u64) {
        self.state.forget_finished(count);
    }

    fn decide(&mut self, event: Event) {
        self.state.apply(&event).expect("a decision is made from the state that it changes");
        self.worth_a_pass |= event.may_let_a_job_start();
        self.decided.push(event);
    }
}
