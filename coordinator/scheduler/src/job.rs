//! The record of one job.
//!
//! A job is placed and preempted in units. Its gang is one unit. Each task of an array is one, and
//! so is each task that an elastic role adds. Where a `task` is optional, none means the gang.

use std::{collections::BTreeMap, fmt, sync::Arc};

use remuda_common::{
    api::JobState,
    ending::{Ending, Exit},
    ids::{AttemptId, BookingId, ClassName, JobId},
    resources::Resources,
    spec::Accepted,
    time::Timestamp,
    units::{Bytes, Span},
};
use serde::{Deserialize, Serialize};

use crate::{
    event::{Grant, Sequel},
    growth::Growth,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub accepted: Arc<Accepted>,
    pub submitted_at: Timestamp,
    /// Its run time, or that of one task of an array, as predicted when it was submitted.
    pub predicted: Span,
    /// Each task's latest attempt. An array drops those of tasks that are done.
    pub(crate) attempts: BTreeMap<u32, Box<Attempt>>,
    /// How often its gang has been placed.
    pub(crate) round: u32,
    /// Of its first task. A gang that is back in the queue has not started.
    pub started_at: Option<Timestamp>,
    /// Set once all its tasks have been told to stop.
    pub stopping: Option<Stop>,
    /// It was cancelled with no grace period.
    pub(crate) is_killed: bool,
    pub finish: Option<Finish>,
    pub(crate) preemptions: u32,
    failed_starts: u32,
    pub(crate) claims: Vec<Claim>,
    pub(crate) growth: Option<Box<Growth>>,
    pub(crate) live: Live,
}

/// Sums over the attempts that hold resources. An array has too many to count at each event.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Live {
    pub tasks: u32,
    /// Those that have been told to stop.
    pub leaving: u32,
    pub granted: Resources,
}

/// What follows once tasks have stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    End(Ending),
    /// A node could not start one of them.
    Requeue,
    Preempt(Preemptor),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Preemptor {
    Job(JobId),
    Booking(BookingId),
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::End(ending) => ending.fmt(f),
            Self::Requeue => f.write_str("one of its tasks could not be started"),
            Self::Preempt(Preemptor::Job(job)) => write!(f, "preempted for job {job}"),
            Self::Preempt(Preemptor::Booking(booking)) => {
                write!(f, "preempted for booking {booking}")
            }
        }
    }
}

/// Room that is held for one more unit of a job, while its victims leave.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub grants: Vec<Grant>,
    pub victims: Vec<JobId>,
    pub until: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finish {
    pub at: Timestamp,
    pub ending: Ending,
    /// History is copied in this order.
    pub ordinal: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    pub grant: Grant,
    /// Among the tasks of its role.
    pub index: u32,
    /// It is a unit by itself.
    pub is_alone: bool,
    /// The job's round and wave when it was placed.
    pub(crate) round: u32,
    pub(crate) wave: u32,
    /// Of its unit, before this one.
    pub(crate) failed_starts: u32,
    pub placed_at: Timestamp,
    /// Until then, being over its share does not get it preempted.
    pub(crate) sheltered_until: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    /// When its time limit is reached.
    pub(crate) limit_at: Option<Timestamp>,
    pub stop: Option<Stop>,
    pub exit: Option<Exit>,
    pub log_bytes: Bytes,
}

impl Attempt {
    pub fn unit(&self) -> Option<u32> {
        self.is_alone.then_some(self.id.task)
    }

    pub(crate) fn is_staying(&self) -> bool {
        self.exit.is_none() && self.stop.is_none()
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
        predicted: Span,
    ) -> Self {
        Self {
            id,
            growth: accepted.spec.growing_role().map(|_| Box::default()),
            accepted,
            submitted_at,
            predicted,
            attempts: BTreeMap::new(),
            round: 0,
            started_at: None,
            stopping: None,
            is_killed: false,
            finish: None,
            preemptions: 0,
            failed_starts: 0,
            claims: Vec::new(),
            live: Live::default(),
        }
    }

    /// A copy without its attempts, of which an array may have very many.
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

    /// It has been told to stop, and will not return to the queue.
    pub(crate) fn is_ending(&self) -> bool {
        matches!(self.stopping, Some(Stop::End(_)))
    }

    pub(crate) fn grace(&self) -> Span {
        if self.is_killed { Span(0) } else { self.accepted.spec.grace }
    }

    pub fn is_array(&self) -> bool {
        self.accepted.spec.array.is_some()
    }

    pub fn state(&self) -> JobState {
        let gang_is_up =
            || self.attempts().all(|attempt| attempt.is_alone || attempt.started_at.is_some());
        match self.finish.as_ref().map(|finish| &finish.ending) {
            Some(Ending::Exited { code: 0 }) => JobState::Succeeded,
            Some(Ending::Cancelled { .. }) => JobState::Cancelled,
            Some(_) => JobState::Failed,
            None if self.live.tasks == 0 => JobState::Pending,
            None if self.started_at.is_some() && (self.is_array() || gang_is_up()) => {
                JobState::Running
            }
            None => JobState::Starting,
        }
    }

    /// Each task's latest, since its gang was last placed.
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> + Clone {
        self.attempts.values().map(Box::as_ref).filter(|attempt| attempt.round == self.round)
    }

    /// The attempts that hold resources.
    pub fn live_attempts(&self) -> impl Iterator<Item = &Attempt> + Clone {
        self.attempts().filter(|attempt| attempt.exit.is_none())
    }

    /// Those that hold resources, and go when the unit goes.
    pub fn attempts_of(&self, unit: Option<u32>) -> impl Iterator<Item = &Attempt> {
        let tasks = self.attempts.range(unit.unwrap_or(0)..=unit.unwrap_or(u32::MAX));
        tasks.map(|(_, attempt)| attempt.as_ref()).filter(|attempt| attempt.exit.is_none())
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

    /// Work that has outrun its prediction is taken to be half way through.
    pub(crate) fn likely_end(&self, attempt: &Attempt, now: Timestamp) -> Timestamp {
        let began_at = self.started_at.filter(|_| !self.is_array()).unwrap_or(attempt.began_at());
        let predicted = began_at + self.predicted;
        let likely = if predicted > now { predicted } else { now + now.since(began_at) };
        let latest = match attempt.stop {
            Some(_) => Some(now + self.grace()),
            None => self.latest_end(attempt),
        };
        latest.map_or(likely, |latest| likely.min(latest)).max(now)
    }

    pub(crate) fn place(
        &mut self,
        at: Timestamp,
        unit: Option<u32>,
        grants: &[Grant],
        sheltered_until: Option<Timestamp>,
    ) {
        if unit.is_none() {
            self.round += 1;
            self.growth.iter_mut().for_each(|growth| **growth = Growth::default());
        }
        let of_roles =
            grants.chunk_by(|a, b| a.role == b.role).flat_map(|role| role.iter().zip(0..));
        for (grant, index) in of_roles {
            let first = self.accepted.spec.first_task_of(grant.role);
            let task = unit.unwrap_or(first + index);
            let (number, failed_starts) = match (unit, self.attempts.get(&task)) {
                (None, _) => (self.round, self.failed_starts),
                (_, None) => (1, 0),
                (_, Some(last)) => (
                    last.id.number + 1,
                    last.failed_starts + u32::from(last.stop == Some(Stop::Requeue)),
                ),
            };
            let attempt = Attempt {
                id: AttemptId { job: self.id, task, number },
                grant: grant.clone(),
                index: task.saturating_sub(first),
                is_alone: unit.is_some(),
                round: self.round,
                wave: self.growth.as_ref().map_or(0, |growth| growth.wave),
                failed_starts,
                placed_at: at,
                sheltered_until,
                started_at: None,
                limit_at: None,
                stop: None,
                exit: None,
                log_bytes: Bytes(0),
            };
            self.live.tasks += 1;
            self.live.granted += grant.resources();
            self.note_placed(task);
            self.attempts.insert(task, Box::new(attempt));
        }
    }

    pub(crate) fn start(&mut self, at: Timestamp, task: u32) {
        let first = self.started_at.map_or(at, |first| first.min(at));
        let counts_from = if self.is_array() { at } else { first };
        let Some(attempt) = self.attempts.get_mut(&task) else { return };
        (self.started_at, attempt.started_at) = (Some(first), Some(at));
        attempt.limit_at = self.accepted.spec.time_limit.map(|limit| counts_from + limit);
        self.note_started(task);
    }

    pub(crate) fn stop(&mut self, unit: Option<u32>, stop: &Stop) {
        let tasks = self.attempts.range_mut(unit.unwrap_or(0)..=unit.unwrap_or(u32::MAX));
        for (_, attempt) in tasks.filter(|(_, attempt)| attempt.exit.is_none()) {
            self.live.leaving += u32::from(attempt.stop.replace(stop.clone()).is_none());
        }
        self.preemptions += u32::from(matches!(stop, Stop::Preempt(_)));
        if unit.is_none() {
            self.stopping = Some(stop.clone());
            self.claims.clear();
        }
    }

    /// Gives the attempt as it has ended.
    pub(crate) fn end(
        &mut self,
        at: Timestamp,
        task: u32,
        (exit, log_bytes): (Exit, Bytes),
        then: &Sequel,
    ) -> Option<Attempt> {
        let attempt = self.attempts.get_mut(&task)?;
        self.live.tasks -= 1;
        self.live.leaving -= u32::from(attempt.stop.is_some());
        self.live.granted -= attempt.grant.resources();
        (attempt.exit, attempt.log_bytes) = (Some(exit), log_bytes);
        if let Sequel::StopTheRest(stop) | Sequel::Requeue(stop) | Sequel::OfTask(stop) = then {
            attempt.stop = Some(stop.clone());
        }
        let attempt = Attempt::clone(attempt);
        self.note_ended(at, &attempt);
        match then {
            Sequel::StopTheRest(stop) => self.stop(None, stop),
            Sequel::Requeue(stop) => {
                (self.stopping, self.started_at) = (None, None);
                self.failed_starts += u32::from(*stop == Stop::Requeue);
                self.claims.clear();
            }
            Sequel::OfTask(Stop::End(_)) => drop(self.attempts.remove(&task)),
            _ => {}
        }
        Some(attempt)
    }
}
