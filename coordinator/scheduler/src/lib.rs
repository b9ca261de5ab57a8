//! Cluster state and every decision about it. No I/O, clock or threads.
//!
//! The scheduler takes the time and an [`Input`], decides, and records each decision as an
//! [`Event`]. Its [`State`] is the fold of those events.
//!
//! Internal to remuda.

mod access;
mod admission;
mod agenda;
mod amending;
mod answers;
mod appraisal;
mod bookings;
mod books;
mod brakes;
mod census;
mod class_views;
mod compact;
mod dependencies;
mod entitlement;
mod event;
mod explain;
mod failed_starts;
mod filing;
mod fleet;
mod flights;
mod forecast;
mod gang;
mod growth;
mod health;
mod host;
mod idleness;
mod invariant;
mod job;
mod job_changes;
mod job_views;
mod lifecycle;
mod liveness;
mod maintenance;
mod mix;
mod node;
mod occupants;
mod order;
mod overlap;
mod pass;
mod plan;
mod policy;
mod pool_views;
mod ports;
mod prediction;
mod preemption;
mod queue;
mod quota;
mod remedies;
mod reputation;
mod reservation;
mod reserving;
mod restoring;
mod rules;
mod scoring;
mod sequel;
mod settings;
mod sizing;
mod slurm_terms;
mod speculation;
mod standing_reasons;
mod starting;
mod state;
mod terms;
#[cfg(test)]
mod tests;
mod topology;
mod tracing;
mod turns;
mod usage;
mod victims;
mod views;
mod want;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use remuda_common::{
    api::{booking::Booking, prediction::Prediction},
    base::{
        error::UserError,
        ids::{AttemptId, BookingId, JobId, NodeName, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::{
        ending::Ending,
        spec::{Accepted, JobSpec},
    },
    node::{gpu_fault::Incident, inventory::Inventory},
    policy::Groups,
    protocol::agent::Observed,
};

use crate::agenda::Agenda;
pub use crate::{
    appraisal::verdicts,
    dependencies::Outcome,
    event::{Decision, Event, Grant, NextAction},
    forecast::{ExpectedRun, StartForecast},
    host::Load,
    invariant::InvariantError,
    job::{Attempt, Job, Stop},
    job_views::Viewer,
    plan::{AdmittedJob, Rejection},
    scoring::TRUSTED_ABOVE,
    settings::Settings,
    state::{InconsistentEvent, Records, State},
    usage::UsageRecord,
};

#[derive(Debug, Clone)]
pub enum Input {
    Cancel {
        job: JobId,
        by: UserName,
    },
    /// Ends the grace period of a job that is stopping for good.
    Kill {
        job: JobId,
    },
    Heartbeat {
        node: NodeName,
        inventory: Inventory,
    },
    /// The node is there, and says what cannot be understood. Its jobs are taken to run on.
    Unintelligible {
        node: NodeName,
        fault: String,
    },
    Load {
        node: NodeName,
        load: Load,
    },
    Report {
        node: NodeName,
        attempts: Vec<(AttemptId, Observed)>,
    },
    Incident {
        node: NodeName,
        incident: Incident,
    },
    /// What the name service says now. It comes before anything that a class may refuse the user.
    Groups {
        user: UserName,
        groups: Groups,
    },
    /// The caller could not hear nodes until now, so their silence so far means nothing.
    Listening,
}

/// What comes with a job at its submission.
#[derive(Debug, Default)]
pub struct SubmitOptions {
    pub wait_for_nodes: bool,
    pub held_by: Option<UserName>,
    /// Of the jobs that it depends on and that the scheduler has forgotten.
    pub outcomes: BTreeMap<JobId, Outcome>,
    /// For a simulation that grants the scheduler knowledge of the run time.
    pub known_run: Option<Seconds>,
}

#[derive(Clone)]
pub struct Scheduler {
    state: State,
    settings: Settings,
    /// Decided and applied, but not yet taken by the caller.
    decided: Vec<Decision>,
    invariant_errors: Vec<InvariantError>,

    // What agents last said. They repeat it, so it is not journalled.
    hearing: liveness::Hearing,
    samples: BTreeMap<NodeName, Arc<host::Sample>>,
    flights: flights::Flights,
    idle_since: BTreeMap<AttemptId, idleness::IdleSpell>,
    idlers_reviewed_at: Timestamp,
    work: BTreeMap<JobId, brakes::Work>,
    groups: BTreeMap<UserName, Groups>,

    // Derived from the state and the settings, and made afresh at a restart.
    rules: rules::Rules,
    fleet: fleet::Fleet,
    census: census::Census,
    books: books::Books,
    queue: queue::Queue,
    mix: mix::Mix,
    /// When each attempt will give its resources back, and when it must leave for a booking.
    ends: Agenda<AttemptId>,
    evictions: Agenda<AttemptId>,
    /// When it is to be told that its time limit is near.
    warnings: Agenda<AttemptId>,
    /// When it should be done with its GPU, and until when it may wait for another's.
    wind_downs: Agenda<AttemptId>,
    handovers: Agenda<AttemptId>,
    /// The latest time that it has been told, and when the fleet's scores last drifted.
    clock: Timestamp,
    drifted_at: Timestamp,
    /// Counts them, for the lots that nodes are drawn by.
    placements: u64,
    /// Unfinished arrays that speculate.
    speculators: BTreeSet<JobId>,
    traces: tracing::Traces,
    /// Counts the ports given out, so that they go round.
    port_turn: u64,
    is_forecast: bool,
    /// When time alone next changes something for a job, and for a booking.
    reviews: Agenda<JobId>,
    windows: Agenda<BookingId>,
    verdicts: pass::Verdicts,
    /// Rises whenever a lane that has found no room might find some.
    sweep: u64,
    searches_rest_until: Timestamp,
    reservations: Vec<reservation::Reservation>,
    /// Set when something has happened that might let a waiting job start.
    pass: Option<pass::Pass>,
    /// When time alone makes another pass worth while.
    pass_due_at: Option<Timestamp>,
}

impl Scheduler {
    pub fn new(now: Timestamp, settings: Settings, state: State) -> Self {
        let mut scheduler = Self {
            rules: rules::Rules::new(state.records().policy.clone()),
            state,
            settings,
            decided: Vec::new(),
            invariant_errors: Vec::new(),
            hearing: liveness::Hearing::default(),
            samples: BTreeMap::new(),
            flights: flights::Flights::default(),
            idle_since: BTreeMap::new(),
            idlers_reviewed_at: now,
            wind_downs: Agenda::default(),
            handovers: Agenda::default(),
            clock: now,
            drifted_at: now,
            placements: now.millis().unsigned_abs(),
            fleet: fleet::Fleet::default(),
            queue: queue::Queue::default(),
            mix: mix::Mix::default(),
            ends: Agenda::default(),
            evictions: Agenda::default(),
            warnings: Agenda::default(),
            speculators: BTreeSet::new(),
            traces: tracing::Traces::default(),
            port_turn: now.millis().unsigned_abs(),
            is_forecast: false,
            reviews: Agenda::default(),
            windows: Agenda::default(),
            work: BTreeMap::new(),
            groups: BTreeMap::new(),
            census: census::Census::default(),
            books: books::Books::default(),
            verdicts: pass::Verdicts::default(),
            sweep: 0,
            searches_rest_until: now,
            reservations: Vec::new(),
            pass: None,
            pass_due_at: None,
        };
        scheduler.restart_grace(now);
        scheduler.file_everything(now);
        for job in scheduler.state.records().jobs.keys().copied().collect::<Vec<_>>() {
            scheduler.add_to_mix(job);
        }
        scheduler
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// How long such a job is likely to run.
    pub fn predict(&self, job: &Accepted) -> Seconds {
        self.state.predictor().predict(job)
    }

    pub fn prediction(&self, job: &Accepted) -> Prediction {
        self.state.predictor().prediction(job)
    }

    /// Queues a job, unless it is malformed, its class forbids it, or the known nodes could never hold it.
    pub fn submit(
        &mut self,
        now: Timestamp,
        accepted: Accepted,
        wait_for_nodes: bool,
    ) -> Result<JobId, UserError> {
        self.submit_with(
            now,
            accepted,
            SubmitOptions { wait_for_nodes, ..SubmitOptions::default() },
        )
    }

    pub fn submit_with(
        &mut self,
        now: Timestamp,
        accepted: Accepted,
        options: SubmitOptions,
    ) -> Result<JobId, UserError> {
        self.retake_census(now);
        let admitted = self.plan_submission(accepted, options)?;
        Ok(self.commit_submission(now, admitted))
    }

    /// The broken invariants found since the last call.
    pub fn take_invariant_errors(&mut self) -> Vec<InvariantError> {
        std::mem::take(&mut self.invariant_errors)
    }

    /// For a simulation that grants the scheduler knowledge of the mix of requests to come.
    pub fn seed_request_mix(&mut self, jobs: &[JobSpec]) {
        for role in jobs.iter().flat_map(|job| &job.roles) {
            self.mix.add(&role.demand());
        }
        self.mix.is_foretold = true;
    }

    /// Takes in news. Inputs that are late, repeated or about nothing known change nothing.
    pub fn handle(&mut self, now: Timestamp, input: Input) {
        self.clock = now;
        match input {
            Input::Cancel { job, by } => self.end_job(now, job, Ending::Cancelled { by }),
            Input::Kill { job } => self.kill(now, job),
            Input::Heartbeat { node, inventory } => self.heartbeat(now, node, inventory),
            Input::Unintelligible { node, fault } => {
                let known = self.host(&node).map(|host| Inventory::clone(&host.node.described));
                self.heartbeat(
                    now,
                    node,
                    Inventory { fault: Some(fault), ..known.unwrap_or_default() },
                );
            }
            Input::Load { node, load } => {
                self.hear_of_work(now, &node, &load);
                self.watch_idleness(now, &node, &load);
                if let Some(sample) = self.host(&node).map(|host| host::Sample::new(load, host)) {
                    self.samples.insert(node.clone(), sample.into());
                    self.node_changed(&node);
                }
            }
            Input::Report { node, attempts } => {
                for (attempt, observed) in attempts {
                    self.observe(now, &node, attempt, observed);
                }
            }
            Input::Incident { node, incident } => self.hear_of_incident(now, &node, incident),
            Input::Groups { user, groups } => drop(self.groups.insert(user, groups)),
            Input::Listening => self.restart_grace(now),
        }
    }

    /// Acts on every deadline that has come, then starts what it can within one pass's budget.
    pub fn advance(&mut self, now: Timestamp) {
        self.clock = now;
        self.judge_silence(now);
        self.end_rests(now);
        self.enforce_time_limits(now);
        self.give_up_handovers(now);
        self.schedule(now);
    }

    fn schedule(&mut self, now: Timestamp) {
        self.begin_drains(now);
        self.retake_census(now);
        self.keep_bookings(now);
        while let Some(job) = self.reviews.take_due(now) {
            self.review_job(now, job);
        }
        if self.pass_due_at.take_if(|at| *at <= now).is_some() {
            self.begin_pass();
        }
        self.let_scores_drift();
        self.run_pass(now);
        self.give_turns();
    }

    /// When [`Self::advance`] next has something to do, if no input comes first.
    pub fn next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        let index = self.state.index();
        let deadlines = [
            self.pass.as_ref().map(|_| now),
            (self.flights.is_due() || self.hearing.is_stirred()).then_some(now),
            self.handovers.next(),
            self.pass_due_at,
            self.reviews.next(),
            self.windows.next(),
            self.evictions.next(),
            self.warnings.next(),
            self.hearing.next_deadline(),
            index.time_limits.first().map(|(at, _)| *at),
            index.rests.first().map(|(at, _)| *at),
            index.drains.first().map(|(at, _)| *at),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// The decisions since the last call, in order. Every prefix of them is a sound state, so a
    /// journal may split them between records.
    pub fn take_decisions(&mut self) -> Vec<Decision> {
        std::mem::take(&mut self.decided)
    }

    /// Drops what history now holds: finished jobs and what was spent, up to this ordinal.
    pub fn forget_finished(&mut self, count: u64) {
        self.state.forget_finished(count);
    }

    fn decide(&mut self, now: Timestamp, event: Event) {
        self.clock = now;
        let state_of_job = |state: &State| Some(state.job(event.job()?)?.state());
        let attempts = |state: &State| {
            event
                .unit()
                .into_iter()
                .flat_map(|(job, unit)| state.attempts_of(job, unit))
                .map(|attempt| attempt.id)
                .collect::<Vec<_>>()
        };
        let nodes = event.nodes(&self.state);
        let was = state_of_job(&self.state);
        let live_before = attempts(&self.state);
        let dependents = self.state.dependents_of(event.finished_job());
        self.state.apply(&event).expect("a decision is made from the state that it changes");
        for node in &nodes {
            self.node_changed(node);
            self.hearing.stir(node);
        }
        let changed: BTreeSet<_> = live_before.into_iter().chain(attempts(&self.state)).collect();
        for attempt in changed {
            self.attempt_changed(now, attempt);
        }
        match &event {
            Event::PolicySet { .. } => self.file_everything(now),
            Event::NodeRemoved { node } => self.forget_node(now, node),
            Event::Booked { booking: Booking { id, .. } }
            | Event::BookingClosed { booking: id, .. } => {
                self.booking_changed(now, *id);
                for node in nodes.iter() {
                    self.file_attempts_on(now, node);
                }
            }
            _ => event.job().into_iter().for_each(|job| self.job_changed(now, job)),
        }
        for job in dependents {
            self.job_changed(now, job);
        }
        self.trace_event(now, &event);
        if event.may_let_a_job_start() {
            self.begin_pass();
        }
        let became = state_of_job(&self.state).filter(|is| Some(*is) != was);
        self.decided.push(Decision { event, nodes, became });
    }

    fn begin_pass(&mut self) {
        self.pass = Some(pass::Pass::default());
    }

    fn add_to_mix(&mut self, job: JobId) {
        for role in self.state.job(job).iter().flat_map(|job| &job.accepted.spec.roles) {
            self.mix.add(&role.demand());
        }
    }
}
