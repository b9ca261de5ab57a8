//! Commits a decision: the one way in which the state changes.

use std::collections::BTreeSet;

use remuda_common::{
    api::booking::Booking,
    base::{ids::AttemptId, time::Timestamp},
    job::state::JobState,
};

use crate::{
    engine::Scheduler,
    invariant::Checked,
    state::{
        State,
        event::{Decision, Event},
    },
};

/// A caller that never takes the reports of broken invariants must not run out of memory.
const MAX_INVARIANT_ERRORS: usize = 64;

impl Scheduler {
    /// Applies an event, tells every part what it has changed, and queues it for the journal.
    pub(super) fn commit(&mut self, now: Timestamp, event: Event) {
        self.clock = now;
        let nodes = event.nodes(&self.state);
        let state_before = job_state(&self.state, &event);
        let mut attempts: BTreeSet<AttemptId> = attempts_of_unit(&self.state, &event).collect();
        let dependents = self.state.dependents_of(event.finished_job());

        // A state that is half changed cannot be trusted, and the journal has a whole one.
        self.state.apply(&event).expect("a decision is made from the state that it changes");

        for node in &nodes {
            self.on_node_changed(node);
            self.nodes.heartbeats_mut().mark_dirty(node);
        }
        attempts.extend(attempts_of_unit(&self.state, &event));
        for attempt in attempts {
            self.on_attempt_changed(now, attempt);
        }
        match &event {
            Event::PolicySet { .. } => self.rebuild_indexes(now),
            Event::NodeRemoved { node } => {
                self.nodes.remove(node);
                self.rebuild_indexes(now);
            }
            Event::Booked { booking: Booking { id, .. } }
            | Event::BookingClosed { booking: id, .. } => {
                self.on_booking_changed(now, *id);
                for node in &nodes {
                    self.reindex_attempts_on(now, node);
                }
            }
            _ => {
                if let Some(job) = event.job() {
                    self.on_job_changed(now, job);
                }
            }
        }
        for job in dependents {
            self.on_job_changed(now, job);
        }
        self.trace.on_event(now, &self.state, &event);
        if event.may_let_a_job_start() {
            self.request_pass();
        }

        let became = job_state(&self.state, &event).filter(|state| Some(*state) != state_before);
        self.decisions.push(Decision { event, nodes, became });
    }

    /// Commits each of the events that a part has returned, in order.
    pub(super) fn commit_all(&mut self, now: Timestamp, events: impl IntoIterator<Item = Event>) {
        for event in events {
            self.commit(now, event);
        }
    }

    /// Returns a step's result, or else records the broken invariant that has cut the step short.
    pub(super) fn or_report<T>(&mut self, result: Checked<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                if self.invariant_errors.len() < MAX_INVARIANT_ERRORS
                    && !self.invariant_errors.contains(&error)
                {
                    self.invariant_errors.push(error);
                }
                None
            }
        }
    }
}

fn job_state(state: &State, event: &Event) -> Option<JobState> {
    Some(state.job(event.job()?)?.state())
}

fn attempts_of_unit(state: &State, event: &Event) -> impl Iterator<Item = AttemptId> {
    let attempts = event.unit().into_iter().flat_map(|(job, unit)| state.attempts_of(job, unit));
    attempts.map(|attempt| attempt.id)
}
