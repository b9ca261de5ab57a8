//! How events change the record of a job.

use std::sync::Arc;

use remuda_common::{
    base::{
        ids::{AttemptId, UserName},
        time::Timestamp,
        units::{Bytes, Seconds},
    },
    job::{
        bundle::Saved,
        ending::{Ending, Exit},
        network::Ports,
        resource_usage::ResourceUsage,
        spec::Accepted,
    },
    node::gpu_fault::GpuFault,
};

use crate::state::{
    array_progress::Growth,
    event::{Grant, NextAction},
    job::{Attempt, Job, Released, Stop, tasks_of},
    salvage::RestoreHold,
};

/// Hardware faults that lie further apart than this are bad luck, which any long and large job has.
const FAULT_WINDOW: Seconds = Seconds::minutes(60);

const MAX_GPU_FAULTS: usize = 8;

/// What an attempt leaves behind when it ends.
pub(crate) struct AttemptResult {
    pub exit: Exit,
    pub log_bytes: Bytes,
    pub saved: Option<Box<Saved>>,
    pub used: Option<Box<ResourceUsage>>,
}

impl Job {
    pub(super) fn attempt_mut(&mut self, id: AttemptId) -> Option<&mut Attempt> {
        let copies = self
            .attempts
            .get_mut(&id.task)
            .into_iter()
            .chain(self.speculative_copies.get_mut(&id.task));
        copies.map(Box::as_mut).find(|attempt| attempt.id == id)
    }

    fn new_attempt(&mut self, at: Timestamp, task: u32, is_alone: bool, grant: &Grant) -> Attempt {
        let last = self.latest_attempt(task);
        let of_duplicate = self.growth.as_ref().and_then(|growth| growth.duplicated.get(&task));
        let number = last.map(|last| last.id.number).max(of_duplicate.copied()).unwrap_or(0) + 1;
        // A gang counts for all its tasks. A task that is a unit by itself counts on from its last
        // attempt.
        let mut failed_starts = self.failed_starts;
        let mut failures = self.failures;
        let mut quick_losses = self.quick_losses;
        if is_alone {
            failed_starts = last.map_or(0, |last| last.failed_starts);
            failures = last.map_or(0, |last| last.failures);
            quick_losses = 0;
            if let Some(last) = last
                && let Some(stop) = &last.stop
            {
                failed_starts += u32::from(stop.is_failed_start());
                failures += u32::from(stop.uses_a_retry());
                quick_losses = stop.count_losses(last.quick_losses, last.started_at);
            }
        }
        self.live.tasks += 1;
        self.live.granted += grant.resources();
        Attempt {
            id: AttemptId { job: self.id, task, number },
            grant: grant.clone(),
            index: task.saturating_sub(self.accepted.spec.first_task_of(grant.role)),
            is_alone,
            round: self.round,
            wave: self.growth.as_ref().map_or(0, |growth| growth.wave),
            failed_starts,
            failures,
            quick_losses,
            ports: None,
            is_warned: false,
            placed_at: at,
            first_placed_at: None,
            preempt_exempt_until: None,
            started_at: None,
            limit_at: None,
            stop: None,
            exit: None,
            log_bytes: Bytes(0),
            saved: None,
            used: None,
            gpu_faults: Vec::new(),
            idle_warned_at: None,
            released: None,
            checkpoint_problem: None,
        }
    }

    pub(crate) fn place(
        &mut self,
        at: Timestamp,
        unit: Option<u32>,
        grants: &[Grant],
        ports: &[Ports],
        preempt_exempt_until: Option<Timestamp>,
    ) {
        if !self.accepted.spec.files.outputs.is_empty() {
            self.first_placed_at.get_or_insert(at);
        }
        if unit.is_none() {
            self.round += 1;
            if let Some(growth) = &mut self.growth {
                **growth = Growth::default();
            }
        }
        let of_roles =
            grants.chunk_by(|a, b| a.role == b.role).flat_map(|role| role.iter().zip(0..));
        for (position, (grant, index)) in of_roles.enumerate() {
            let task = unit.unwrap_or(self.accepted.spec.first_task_of(grant.role) + index);
            let ports = ports.get(position).copied();
            let attempt = Attempt {
                ports,
                preempt_exempt_until,
                ..self.new_attempt(at, task, unit.is_some(), grant)
            };
            self.on_task_placed(task);
            self.attempts.insert(task, Box::new(attempt));
        }
    }

    pub(crate) fn duplicate(&mut self, at: Timestamp, task: u32, grant: &Grant) {
        let copy = self.new_attempt(at, task, true, grant);
        if let Some(growth) = &mut self.growth {
            growth.duplicated.insert(task, copy.id.number);
        }
        self.speculative_copies.insert(task, Box::new(copy));
    }

    /// Marks the task's speculative copy as the one that does not count.
    pub(crate) fn supersede(&mut self, task: u32) {
        if let Some(copy) = self.speculative_copies.get_mut(&task) {
            self.live.leaving += u32::from(copy.is_staying());
            copy.stop = Some(Stop::Superseded);
        }
    }

    /// When the attempt would have to end under this time limit.
    pub(crate) fn limit_of(&self, attempt: &Attempt, limit: Option<Seconds>) -> Option<Timestamp> {
        let started_at = attempt.started_at?;
        Some(self.gang_started_at().unwrap_or(started_at) + limit?)
    }

    fn set_limit(&mut self, id: AttemptId) {
        let attempt = self.attempts_of(Some(id.task)).find(|attempt| attempt.id == id);
        let limit_at =
            attempt.and_then(|attempt| self.limit_of(attempt, self.accepted.spec.time_limit));
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.is_warned &= limit_at <= attempt.limit_at;
            attempt.limit_at = limit_at;
        }
    }

    pub(crate) fn start(&mut self, at: Timestamp, id: AttemptId) {
        self.started_at = Some(self.started_at.map_or(at, |first| first.min(at)));
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.started_at = Some(at);
        }
        self.set_limit(id);
        if self.latest_attempt(id.task).is_some_and(|latest| latest.id == id) {
            self.on_task_started(id.task);
        }
    }

    pub(crate) fn warn(&mut self, id: AttemptId) {
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.is_warned = true;
        }
    }

    pub(crate) fn add_gpu_fault(&mut self, id: AttemptId, symptom: GpuFault) {
        if let Some(Attempt { gpu_faults, .. }) = self.attempt_mut(id)
            && gpu_faults.len() < MAX_GPU_FAULTS
            && !gpu_faults.contains(&symptom)
        {
            gpu_faults.push(symptom);
        }
    }

    pub(crate) fn warn_of_idleness(&mut self, unit: Option<u32>, at: Option<Timestamp>) {
        let tasks = self
            .attempts
            .range_mut(tasks_of(unit))
            .chain(self.speculative_copies.range_mut(tasks_of(unit)));
        for (_, attempt) in tasks {
            attempt.idle_warned_at = at;
        }
    }

    pub(crate) fn add_hardware_fault(&mut self, at: Timestamp, to: &str) {
        self.hardware_faults.retain(|_, then| *then + FAULT_WINDOW > at);
        self.hardware_faults.insert(to.to_owned(), at);
    }

    pub(crate) fn hold(&mut self, by: UserName, may_have_finished: bool) {
        self.held_by = Some(by);
        self.restore_hold = may_have_finished.then_some(RestoreHold::MayHaveFinished);
    }

    pub(crate) fn release(&mut self, at: Timestamp) {
        if self.is_held_for_faults() {
            self.hardware_faults.clear();
        }
        self.held_by = None;
        self.restore_hold = None;
        self.eligible_at = at;
    }

    pub(crate) fn set_owner_access(&mut self, at: Timestamp, has_access: bool) {
        self.owner_lacks_access = !has_access;
        if has_access {
            self.eligible_at = at;
        }
    }

    /// Replaces the job's spec. What its attempts hold stays as it is.
    pub(crate) fn amend(&mut self, accepted: Arc<Accepted>, predicted: Seconds) {
        self.accepted = accepted;
        self.predicted = predicted;
        self.claims.clear();
        let staying = self.live_attempts().filter(|attempt| attempt.is_staying());
        for id in staying.map(|attempt| attempt.id).collect::<Vec<_>>() {
            self.set_limit(id);
        }
    }

    pub(crate) fn end_backoff(&mut self, at: Timestamp) {
        self.expire_unfit_nodes(at);
        while let Some((_, unit)) = self.backoffs.first().copied().filter(|(due, _)| *due <= at) {
            self.backoffs.pop_first();
            if let Some(growth) = &mut self.growth {
                growth.again.extend(unit);
            }
        }
    }

    pub(crate) fn stop(&mut self, unit: Option<u32>, stop: &Stop) {
        let tasks = self
            .attempts
            .range_mut(tasks_of(unit))
            .chain(self.speculative_copies.range_mut(tasks_of(unit)));
        for (_, attempt) in tasks {
            if attempt.exit.is_none() && attempt.stop != Some(Stop::Superseded) {
                self.live.leaving += u32::from(attempt.is_staying());
                attempt.stop = Some(stop.clone());
            }
        }
        self.preemptions += u32::from(matches!(stop, Stop::Preempt(_)));
        if unit.is_none() {
            self.stopping = Some(stop.clone());
            self.claims.clear();
        }
    }

    /// Empties an attempt's grant, so that every part of the scheduler sees its resources as free.
    pub(crate) fn release_resources(&mut self, at: Timestamp, id: AttemptId) {
        let Some(attempt) = self.attempt_mut(id) else { return };
        let was_staying = attempt.is_staying();
        let empty = attempt.grant.released();
        let grant = std::mem::replace(&mut attempt.grant, empty);
        let resources = grant.resources();
        attempt.released = Some(Box::new(Released { at, grant }));
        self.live.leaving += u32::from(was_staying);
        self.live.released += 1;
        self.live.granted -= resources;
    }

    /// Makes the copy that counts the task's latest attempt, and the other its speculative copy.
    fn rank_copies(&mut self, id: AttemptId, counts: bool) {
        if let Some((latest, copy)) =
            self.attempts.get_mut(&id.task).zip(self.speculative_copies.get_mut(&id.task))
            && (latest.id == id) != counts
        {
            std::mem::swap(latest, copy);
        }
    }

    /// Ends an attempt, and returns the attempt as it has ended.
    pub(crate) fn end(
        &mut self,
        at: Timestamp,
        id: AttemptId,
        AttemptResult { exit, log_bytes, saved, used }: AttemptResult,
        then: &NextAction,
    ) -> Option<Attempt> {
        self.rank_copies(id, *then != NextAction::Withdrawn);
        let saved = self.take_in_results(id, saved);
        let attempt = self.attempt_mut(id)?;
        let was_leaving = !attempt.is_staying();
        let held = attempt.grant.resources();
        // The record of an attempt that has ended says what it ran on.
        let released = attempt.released.take();
        let was_released = released.is_some();
        if let Some(released) = released {
            attempt.grant = released.grant;
        }
        attempt.checkpoint_problem = None;
        attempt.exit = Some(exit);
        attempt.log_bytes = log_bytes;
        attempt.saved = saved;
        attempt.used = used;
        match then {
            NextAction::StopTheRest(stop)
            | NextAction::Requeue(stop)
            | NextAction::OfTask(stop) => attempt.stop = Some(stop.clone()),
            NextAction::Withdrawn => attempt.stop = Some(Stop::Superseded),
            NextAction::GoOn | NextAction::Finish(_) => {}
        }
        let attempt = attempt.clone();
        self.live.tasks -= 1;
        self.live.leaving -= u32::from(was_leaving);
        self.live.released -= u32::from(was_released);
        self.live.granted -= held;
        self.on_task_ended(at, &attempt);
        self.on_failed_start(at, &attempt);
        match then {
            NextAction::StopTheRest(stop) => self.stop(None, stop),
            NextAction::Requeue(stop) => self.requeue(stop),
            NextAction::OfTask(Stop::End(ending)) => {
                self.attempts.remove(&id.task);
                if *ending == Ending::SUCCESS {
                    self.supersede(id.task);
                }
            }
            NextAction::OfTask(Stop::Retry { at, .. }) => self.backoff(*at, Some(id.task)),
            NextAction::Withdrawn => {
                self.speculative_copies.remove(&id.task);
            }
            _ => {}
        }
        Some(attempt)
    }

    fn backoff(&mut self, until: Timestamp, unit: Option<u32>) {
        self.retries += 1;
        self.backoffs.insert((until, unit));
    }

    fn requeue(&mut self, stop: &Stop) {
        match stop {
            Stop::Retry { at, .. } => self.backoff(*at, None),
            Stop::NextStage => {
                self.first_stage_started_at = self.first_stage_started_at.or(self.started_at);
                self.stage += 1;
                self.failed_starts = 0;
            }
            _ => {}
        }
        self.failed_starts += u32::from(stop.is_failed_start());
        // The job has run since, so what was wrong then says little of the nodes now.
        if self.started_at.is_some() && !stop.is_failed_start() {
            self.unfit_nodes.clear();
        }
        self.failures += u32::from(stop.uses_a_retry());
        self.quick_losses = stop.count_losses(self.quick_losses, self.started_at);
        self.stopping = None;
        self.started_at = None;
        self.claims.clear();
    }
}
