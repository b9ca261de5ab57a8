//! Applies an event to the state. Nothing here consults the policy's rules, so an old journal
//! replays to the same state under any release.

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId, NodeName},
        time::Timestamp,
    },
    job::{ending::Ending, state::JobState},
};

use crate::state::{
    Records, State,
    event::{Event, NextAction},
    index::booked_nodes,
    job::{Finish, Job},
    job_changes::AttemptResult,
    learning::learn_from,
    node::NodeRecord,
    usage::{DecayedUsage, UsageRecord},
};

/// An event that does not follow from the events before it.
#[derive(Debug, thiserror::Error)]
#[error("an event refers to {0}, which earlier events did not make")]
pub struct InconsistentEvent(String);

impl State {
    /// Applies one event. An error means that the journal is corrupt.
    pub fn apply(&mut self, event: &Event) -> Result<(), InconsistentEvent> {
        match event {
            Event::JobSubmitted { at, job, accepted, predicted, held_by, outcomes } => {
                let mut new = Job::new(*job, accepted.clone(), *at, *predicted);
                new.held_by.clone_from(held_by);
                for outcome in outcomes.iter() {
                    new.add_outcome(outcome.clone());
                }
                self.index.add_job(&new);
                self.records.jobs.insert(*job, new.into());
                self.records.last_job = job.0;
            }
            Event::JobAmended { job, accepted, predicted } => {
                self.change_unit(*job, None, |job| job.amend(accepted.clone(), *predicted))?
            }
            Event::JobHeld { job, by, may_have_finished } => {
                self.change_job(*job, |job| job.hold(by.clone(), *may_have_finished))?;
            }
            Event::JobReleased { at, job } => self.change_job(*job, |job| job.release(*at))?,
            Event::OwnerAccessChanged { at, job, has_access } => {
                self.change_job(*job, |job| job.set_owner_access(*at, *has_access))?
            }
            Event::DependenciesMet { at, job, array } => {
                self.remove_dependencies(*job);
                self.change_job(*job, |job| job.clear_to_start(*at, array.clone()))?;
            }
            Event::BackoffEnded { at, job } => self.change_job(*job, |job| job.end_backoff(*at))?,
            Event::JobPlaced { at, job, task, grants, ports, preempt_exempt_until } => {
                self.change_unit(*job, *task, |job| {
                    job.place(*at, *task, grants, ports, *preempt_exempt_until)
                })?;
            }
            Event::TaskDuplicated { at, job, task, grant } => {
                self.change_unit(*job, Some(*task), |job| job.duplicate(*at, *task, grant))?
            }
            Event::DuplicateDropped { attempt } => {
                self.change_attempt(*attempt, |job| job.supersede(attempt.task))?
            }
            Event::AttemptWarned { attempt } => {
                self.change_attempt(*attempt, |job| job.warn(*attempt))?
            }
            Event::AttemptStarted { at, attempt, score } => {
                self.change_attempt(*attempt, |job| job.start(*at, *attempt))?;
                self.records.forget_fenced_by(*attempt);
                let node =
                    self.live_attempt(*attempt).map(|(_, attempt)| attempt.grant.node.clone());
                if let Some((node, score)) = node.zip(*score) {
                    self.node_mut(&node)?.reputation.on_start(score);
                }
            }
            Event::IdleWarning { job, task, at } => {
                self.change_job(*job, |job| job.warn_of_idleness(*task, *at))?
            }
            Event::JobImplicated { at, job, to } => {
                self.change_job(*job, |job| job.add_hardware_fault(*at, to))?
            }
            Event::StopRequested { job, task, stop } => {
                self.change_unit(*job, *task, |job| job.stop(*task, stop))?
            }
            Event::TaskCancelled { at, job, task, by } => {
                self.change_job(*job, |job| job.cancel_waiting_task(*at, *task, by))?
            }
            Event::JobKilled { job } => self.change_job(*job, |job| job.is_killed = true)?,
            Event::AttemptReleased { at, attempt } => {
                self.change_attempt(*attempt, |job| job.release_resources(*at, *attempt))?
            }
            Event::CheckpointSaved { job, parts } => {
                self.change_job(*job, |job| job.save_checkpoint(parts))?
            }
            Event::CheckpointBlocked { attempt, reason } => {
                self.change_attempt(*attempt, |job| job.block_checkpoint(*attempt, reason))?
            }
            Event::AttemptEnded { at, attempt, exit, log_bytes, saved, used, then } => {
                let result = AttemptResult {
                    exit: exit.clone(),
                    log_bytes: *log_bytes,
                    saved: saved.clone(),
                    used: used.clone(),
                };
                self.end_attempt(*at, *attempt, result, then)?;
            }
            Event::JobEnded { at, job, ending } => self.finish(*at, *job, ending)?,
            Event::JobWidened { job, width } => self.change_job(*job, |job| job.widen(*width))?,
            Event::RoomClaimed { job, claim } => {
                self.change_job(*job, |job| job.claims.push(claim.clone()))?
            }
            Event::ClaimDropped { job, position } => {
                let remove_claim = |job: &mut Job| {
                    (*position < job.claims.len()).then(|| job.claims.remove(*position))
                };
                self.change_job(*job, remove_claim)?
                    .ok_or_else(|| InconsistentEvent(format!("a claim of job {job}")))?;
            }
            Event::PolicySet { policy } => {
                self.records.policy = policy.clone();
                self.records.recent.retain(|class, _| policy.classes.contains_key(class));
            }
            Event::ClockStepped { step } => self.on_clock_step(*step),
            Event::Booked { booking } => {
                self.records.bookings.insert(booking.id, booking.clone());
                self.index.booked.extend(booked_nodes(booking));
                self.records.last_booking = booking.id.0;
            }
            Event::ReviewConfirmed { .. } => self.records.awaits_review = false,
            Event::BookingClosed { at, booking } => {
                let closed = self
                    .records
                    .bookings
                    .remove(booking)
                    .ok_or_else(|| InconsistentEvent(format!("booking {booking}")))?;
                for node in booked_nodes(&closed) {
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
                if let Some(backoff) = before.backoff {
                    self.index.backoffs.remove(&(backoff.until, node.clone()));
                }
                if let Some(backoff) = &reputation.backoff {
                    self.index.backoffs.insert((backoff.until, node.clone()));
                }
            }
            Event::IncidentHandled { node, incident, noted } => {
                self.node_mut(node)?.incidents_heard = incident.number;
                for id in noted {
                    self.change_job(id.job, |job| job.add_gpu_fault(*id, incident.symptom))?;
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
                if let Some(at) = before {
                    self.index.drains.remove(&(at, name.clone()));
                }
                if let Some(at) = after {
                    self.index.drains.insert((at, name.clone()));
                }
            }
            Event::NodeLabelled { node, labels } => {
                let node = self.node_mut(node)?;
                node.labels.clone_from(labels);
                node.rebuild_inventory();
            }
            Event::NodeRemoved { node } => {
                self.records.nodes.remove(node);
                self.index.backoffs.retain(|(_, name)| name != node);
                self.index.drains.retain(|(_, name)| name != node);
            }
        }
        Ok(())
    }

    /// Changes a job, but neither its live attempts nor their time limits.
    fn change_job<T>(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut Job) -> T,
    ) -> Result<T, InconsistentEvent> {
        let job = job_mut(&mut self.records, id)?;
        self.index.remove_claims(job);
        let result = change(job);
        self.index.add_claims(job);
        Ok(result)
    }

    /// Changes a job and the live attempts of one of its units. The attempts leave the index first
    /// and enter it again afterwards, so the index cannot fall out of step.
    fn change_unit<T>(
        &mut self,
        id: JobId,
        unit: Option<u32>,
        change: impl FnOnce(&mut Job) -> T,
    ) -> Result<T, InconsistentEvent> {
        let job = job_mut(&mut self.records, id)?;
        self.index.remove_claims(job);
        for attempt in job.attempts_of(unit) {
            self.index.remove_attempt(attempt);
        }
        let result = change(job);
        for attempt in job.attempts_of(unit) {
            self.index.add_attempt(attempt);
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
        self.change_unit(id.job, Some(id.task), change)
    }

    fn remove_dependencies(&mut self, id: JobId) {
        for other in
            self.records.jobs.get(&id).into_iter().flat_map(|job| job.unfinished_dependencies())
        {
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
        result: AttemptResult,
        then: &NextAction,
    ) -> Result<(), InconsistentEvent> {
        self.require_live(id)?;
        let released = self.live_attempt(id).and_then(|(_, attempt)| attempt.released.as_ref());
        let held_until = released.map_or(at, |released| released.at);
        let unit = match then {
            NextAction::StopTheRest(_) => None,
            _ => Some(id.task),
        };
        let ended = self.change_unit(id.job, unit, |job| job.end(at, id, result, then))?;
        if let Some(attempt) = &ended {
            self.records.note_if_given_up(attempt);
        }
        let Some((job, attempt)) = self.records.jobs.get(&id.job).zip(ended) else {
            return Err(InconsistentEvent(format!("attempt {id}")));
        };
        learn_from(&mut self.records.predictor, job, &attempt, then, at);
        let usage = UsageRecord::by_attempt(job, attempt, held_until);
        if !job.accepted.spec.opportunistic {
            let half_life = self.records.policy.half_life;
            let (of_class, of_users) = self
                .records
                .recent
                .entry(job.class())
                .or_insert((DecayedUsage::NONE, BTreeMap::new()));
            of_class.add(&usage, half_life);
            let of_user =
                of_users.entry(job.accepted.user.name.clone()).or_insert(DecayedUsage::NONE);
            of_user.add(&usage, half_life);
        }
        self.record(usage);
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
        self.remove_dependencies(id);
        let ordinal = self.records.last_ordinal + 1;
        let state = self.change_job(id, |job| {
            job.finish = Some(Finish { at, ending: ending.clone(), ordinal });
            job.claims.clear();
            job.state()
        })?;
        self.records.last_ordinal = ordinal;
        self.index.finished.insert(ordinal, id);
        if state == JobState::Succeeded {
            self.records.forget_given_up_of(id);
        }
        *self.records.finished.entry(state).or_default() += 1;
        // Dependents get the outcome within this event: history may take the job before the next.
        for dependent in self.dependents_of(Some(id)) {
            self.index.dependents.remove(&(id, dependent));
            let outcome = self.job(id).zip(self.job(dependent)).and_then(|(job, dependent)| {
                job.outcome(dependent.accepted.spec.after.are_by_task())
            });
            if let Some(outcome) = outcome {
                self.change_job(dependent, |job| job.add_outcome(outcome))?;
            }
        }
        Ok(())
    }

    fn node_mut(&mut self, name: &NodeName) -> Result<&mut NodeRecord, InconsistentEvent> {
        self.records.nodes.get_mut(name).ok_or_else(|| InconsistentEvent(format!("node {name}")))
    }
}

fn job_mut(records: &mut Records, id: JobId) -> Result<&mut Job, InconsistentEvent> {
    let job = records.jobs.get_mut(&id).ok_or_else(|| InconsistentEvent(format!("job {id}")))?;
    Ok(Arc::make_mut(job))
}
