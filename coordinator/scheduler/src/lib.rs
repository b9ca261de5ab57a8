//! Cluster state and every decision about it. No I/O, clock or threads.
//!
//! The scheduler takes the time and an [`Input`], decides, and records each decision as an
//! [`Event`]. Its [`State`] is the fold of those events and nothing else.
//!
//! Internal to remuda.

mod admission;
mod ends;
mod event;
mod explain;
mod fleet;
mod forecast;
mod gang;
mod host;
mod job;
mod lifecycle;
mod liveness;
mod mix;
mod node;
mod order;
mod pass;
mod policy;
mod prediction;
mod queue;
mod reservation;
mod scoring;
mod state;
#[cfg(test)]
mod tests;
mod views;
mod want;

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    api::JobState,
    control::{Observed, Progress},
    ids::{AttemptId, JobId, NodeName, UserName},
    inventory::Inventory,
    mistake::Mistake,
    spec::{Accepted, JobSpec},
    time::Timestamp,
    units::Span,
};

pub use crate::{
    event::{Event, Grant, Sequel},
    host::Load,
    job::{Attempt, Job, Stop},
    policy::{Placement, Queueing, Settings},
    state::{Corrupt, Records, State},
    views::Viewer,
};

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

#[derive(Clone)]
pub struct Scheduler {
    state: State,
    settings: Settings,
    /// Decided and applied, but not yet taken by the caller.
    decided: Vec<Event>,

    // What agents last said. They repeat it, so it is not journalled.
    hearing: liveness::Hearing,
    samples: BTreeMap<NodeName, host::Sample>,
    progress: BTreeMap<AttemptId, Progress>,

    // Derived from the state and the settings, and made afresh at a restart.
    fleet: fleet::Fleet,
    queue: queue::Queue,
    mix: mix::Mix,
    ends: ends::Ends,
    reservations: Vec<reservation::Reservation>,
    /// Set when something has happened that might let a waiting job start.
    pass: Option<pass::Pass>,
    /// When time alone makes another pass worth while.
    pass_due_at: Option<Timestamp>,
}

impl Scheduler {
    pub fn new(now: Timestamp, settings: Settings, state: State) -> Self {
        let mut scheduler = Self {
            state,
            settings,
            decided: Vec::new(),
            hearing: liveness::Hearing::default(),
            samples: BTreeMap::new(),
            progress: BTreeMap::new(),
            fleet: fleet::Fleet::default(),
            queue: queue::Queue::default(),
            mix: mix::Mix::default(),
            ends: ends::Ends::default(),
            reservations: Vec::new(),
            pass: None,
            pass_due_at: None,
        };
        scheduler.restart_grace(now);
        let records = scheduler.state.records();
        let (nodes, jobs) = (
            Vec::from_iter(records.nodes.keys().cloned()),
            Vec::from_iter(records.jobs.keys().copied()),
        );
        nodes.iter().for_each(|node| scheduler.node_changed(node));
        for job in jobs {
            scheduler.add_to_mix(job);
            scheduler.job_changed(now, job);
        }
        scheduler
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// How long such a job is likely to run.
    pub fn predict(&self, job: &Accepted) -> Span {
        self.state.predictor().predict(job)
    }

    /// What to tell someone whose job would miss its deadline even if it started now.
    pub fn deadline_warning(&self, now: Timestamp, job: &Accepted) -> Option<String> {
        let run = self.predict(job);
        let deadline = job.spec.deadline.filter(|deadline| now + run > *deadline)?;
        Some(format!(
            "it cannot make its deadline of {deadline:#} if it runs for {run}, as expected"
        ))
    }

    /// Queues a job, unless it is malformed or the known nodes could never hold it.
    pub fn submit(
        &mut self,
        now: Timestamp,
        accepted: Arc<Accepted>,
        wait_for_nodes: bool,
    ) -> Result<JobId, Mistake> {
        let predicted = self.predict(&accepted);
        self.submit_predicted(now, accepted, wait_for_nodes, predicted)
    }

    /// As [`Self::submit`], for a simulation that grants the scheduler knowledge of the run time.
    pub fn submit_predicted(
        &mut self,
        now: Timestamp,
        accepted: Arc<Accepted>,
        wait_for_nodes: bool,
        predicted: Span,
    ) -> Result<JobId, Mistake> {
        self.admit(&accepted.spec, wait_for_nodes)?;
        let job = self.state.next_job_id();
        self.decide(now, Event::JobSubmitted { at: now, job, accepted, predicted });
        self.add_to_mix(job);
        Ok(job)
    }

    /// For a simulation that grants the scheduler knowledge of the mix of requests to come.
    pub fn foretell(&mut self, jobs: &[JobSpec]) {
        jobs.iter().flat_map(|job| &job.roles).for_each(|role| self.mix.add(&role.demand()));
        self.mix.is_foretold = true;
    }

    /// Takes in news. Inputs that are late, repeated or about nothing known change nothing.
    pub fn handle(&mut self, now: Timestamp, input: Input) {
        match input {
            Input::Cancel { job, by } => self.cancel(now, job, by),
            Input::Heartbeat { node, inventory } => self.heartbeat(now, node, inventory),
            Input::Load { node, load } => {
                if let Some(sample) = self.host(&node).map(|host| host::Sample::new(load, host)) {
                    self.samples.insert(node.clone(), sample);
                    self.node_changed(&node);
                }
            }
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
        while let Some((_, job)) = self.queue.next_change().filter(|(at, _)| *at <= now) {
            self.job_changed(now, job);
            self.begin_pass();
        }
        if self.pass_due_at.take_if(|at| *at <= now).is_some() {
            self.begin_pass();
        }
        self.run_pass(now);
    }

    /// When [`Self::advance`] next has something to do, if no input comes first.
    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let index = self.state.index();
        let deadlines = [
            self.pass.map(|_| now),
            self.pass_due_at,
            self.queue.next_change().map(|(at, _)| at),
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

    fn decide(&mut self, now: Timestamp, event: Event) {
        self.state.apply(&event).expect("a decision is made from the state that it changes");
        for node in event.nodes(&self.state).cloned().collect::<Vec<_>>() {
            self.node_changed(&node);
        }
        if let Some(job) = event.job() {
            self.job_changed(now, job);
        }
        if event.may_let_a_job_start() {
            self.begin_pass();
        }
        self.decided.push(event);
    }

    fn begin_pass(&mut self) {
        self.pass = Some(pass::Pass::default());
    }

    fn node_changed(&mut self, name: &NodeName) {
        let host = host::Host::find(name, &self.state, &self.hearing, &self.samples);
        if let Some(node) =
            host.and_then(|host| self.fleet.update(host, self.settings.tasks_per_node))
        {
            // Seats on a node that has closed or been rebuilt mean nothing.
            self.reservations.retain(|held| !held.plan.spare.contains_key(&node));
            self.begin_pass();
        }
    }

    fn job_changed(&mut self, now: Timestamp, id: JobId) {
        let Some(job) = self.state.job(id) else { return };
        self.ends.update(job, now);
        self.queue.remove(id);
        if job.state() == JobState::Pending {
            let standing = order::standing(job, self.settings.queueing, self.fleet.total, now);
            self.queue.add(standing, (&job.accepted.spec).into(), &self.fleet);
        } else {
            self.reservations.retain(|held| held.job != id);
        }
    }

    fn add_to_mix(&mut self, job: JobId) {
        for role in self.state.job(job).iter().flat_map(|job| &job.accepted.spec.roles) {
            self.mix.add(&role.demand());
        }
    }
}
