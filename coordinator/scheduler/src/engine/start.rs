//! The ways in which a waiting job gets resources: free ones, claimed ones, a handover, or
//! preemption.

use remuda_common::{
    base::{ids::JobId, time::Timestamp},
    node::resources::Resources,
};

use crate::{
    allocation::{
        claims::ready_claim,
        free_slots::{choose_slots, fit_to_quota},
        gpu_handover::HandoverPlan,
    },
    engine::Scheduler,
    explain::decision_trace::describe_choice,
    invariant::{Checked, InvariantError},
    nodes::ClusterView,
    preemption::{Preemption, find_victims, may_find_victims},
    queue::entry::QueueEntry,
    state::{
        event::{Event, Grant},
        job::{Attempt, PreemptedFor, Stop},
    },
};

use super::cycle::Pass;

/// What keeps a job from starting now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
    OverQuota,
    NoRoom,
}

/// The resources that a job could have now.
enum Allocation {
    Granted(Vec<Grant>),
    Blocked(Obstacle),
}

/// The result of trying to start a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StartOutcome {
    Started,
    Blocked(Obstacle),
}

impl Scheduler {
    pub(super) fn min_charge(&mut self, entry: &QueueEntry) -> Checked<Resources> {
        self.queue.min_charge(entry, self.nodes.index())
    }

    pub(super) fn is_possible(&mut self, entry: &QueueEntry) -> Checked<bool> {
        self.queue.is_possible(entry, self.nodes.index(), &self.placer)
    }

    /// Starts the job's next unit, if its quotas and the free resources allow.
    pub(super) fn try_to_start(
        &mut self,
        now: Timestamp,
        entry: &QueueEntry,
    ) -> Checked<StartOutcome> {
        match self.allocate(now, entry)? {
            Allocation::Granted(grants) => {
                self.place(now, entry, grants)?;
                Ok(StartOutcome::Started)
            }
            Allocation::Blocked(obstacle) => Ok(StartOutcome::Blocked(obstacle)),
        }
    }

    /// Whether the job is within its quotas, and finds no room.
    pub(super) fn lacks_only_room(&mut self, now: Timestamp, entry: &QueueEntry) -> Checked<bool> {
        Ok(matches!(self.allocate(now, entry)?, Allocation::Blocked(Obstacle::NoRoom)))
    }

    fn allocate(&mut self, now: Timestamp, entry: &QueueEntry) -> Checked<Allocation> {
        let view = self.pass_view(now);
        let bypass = view.bypass_mask(entry);
        let headroom = view.headroom(entry, bypass);
        if !headroom.is_unlimited() && !headroom.allows(self.min_charge(entry)?) {
            return Ok(Allocation::Blocked(Obstacle::OverQuota));
        }

        let index = self.nodes.index();
        let class = self.queue.refresh_class(entry, index)?;
        let eligibility = self.backfill.eligibility(now, index, &class.shape, bypass);
        // A job of the same shape has just failed, although it could ignore as many reservations.
        if self
            .queue
            .failure_of(entry.shape_class)
            .is_some_and(|failed| bypass.is_subset_of(failed))
        {
            return Ok(Allocation::Blocked(Obstacle::NoRoom));
        }
        if self.queue.has_slots(entry, index, |node| eligibility.room(node))? {
            let view = self.pass_view(now);
            let candidate = view.candidate(entry)?;
            if let Some(slots) = choose_slots(&view, &candidate) {
                return Ok(match fit_to_quota(&view, &candidate, slots, &headroom) {
                    Some(slots) => Allocation::Granted(candidate.grants(index, &slots)),
                    None => Allocation::Blocked(Obstacle::NoRoom),
                });
            }
        }
        self.queue.record_failure(entry, bypass);
        Ok(Allocation::Blocked(Obstacle::NoRoom))
    }

    /// Commits the placement of the job's next unit.
    fn place(&mut self, now: Timestamp, entry: &QueueEntry, mut grants: Vec<Grant>) -> Checked<()> {
        let id = entry.job();
        let job = self.state.require_job(id)?;
        let (task, _) = job.waiting_units().ok_or(InvariantError::NothingToPlace(id))?;
        if self.trace.is_traced(id) {
            let view = self.pass_view(now);
            for line in describe_choice(&view, &view.candidate(entry)?) {
                self.trace.add_line(now, id, line);
            }
        }
        let preempt_exempt_until = match self.backfill.on_placed(now, entry) {
            Some(turn_end) if !self.shares().is_within_share(entry) => Some(turn_end),
            _ => None,
        };
        let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
        self.placer.on_placed(cluster, job, &mut grants)?;
        let ports = self.placer.assign_ports(&self.state, job, &grants);
        // A gang that has found other room must not leave its claims to the tasks that it grows by.
        let stale_claims = if task.is_none() { job.claims.len() } else { 0 };

        self.release_promises(id);
        for _ in 0..stale_claims {
            self.commit(now, Event::ClaimDropped { job: id, position: 0 });
        }
        let gains_before = self.nodes.index().mark();
        self.commit(
            now,
            Event::JobPlaced { at: now, job: id, task, grants, ports, preempt_exempt_until },
        );
        // The job may have taken less than was kept for its GPUs, which frees the rest for others.
        if self.queue.has_yielded_to_gpus() && self.nodes.index().mark() > gains_before {
            self.request_pass();
        }
        self.retime_reservations(now);
        Ok(())
    }

    /// Drops the reservation and the quota holds of a job that has got its resources.
    fn release_promises(&mut self, job: JobId) {
        if self.backfill.release(job) {
            self.queue.begin_sweep();
        }
        self.fair_share.release_quota_holds(job);
    }

    /// Starts the job's units whose victims have left, or that have found other room meanwhile.
    pub(super) fn serve_claims(&mut self, now: Timestamp, job: JobId) -> Checked<()> {
        while let Some(entry) = self.queue.entry(job) {
            let view = self.pass_view(now);
            let candidate = view.candidate(&entry)?;
            let Some(position) = ready_claim(&view, &candidate) else { break };
            let grants = candidate.job.claims[position].grants.clone();
            self.commit(now, Event::ClaimDropped { job, position });
            self.place(now, &entry, grants)?;
        }
        // A job that has claimed all that it needs gets no turn, so it looks for other room here.
        if self.state.index().claimants.contains(&job)
            && let Some(entry) = self.queue.entry(job)
            && !entry.is_listed
            && self.try_to_start(now, &entry)? == StartOutcome::Started
        {
            self.review_job(now, job);
        }
        Ok(())
    }

    /// Stops speculative copies that are in the job's way. Returns whether the job can start once
    /// they have left.
    pub(super) fn displace_copies(&mut self, now: Timestamp, entry: &QueueEntry) -> Checked<bool> {
        let Some(copies) = self.scaler.copies_in_the_way(&self.pass_view(now), entry)? else {
            return Ok(false);
        };
        for attempt in copies {
            self.commit(now, Event::DuplicateDropped { attempt });
        }
        Ok(true)
    }

    /// Places the job on a GPU whose last job is winding down. Returns whether it did.
    pub(super) fn try_handover(
        &mut self,
        now: Timestamp,
        entry: &QueueEntry,
        pass: &mut Pass,
    ) -> Checked<bool> {
        if self.handovers.is_empty() {
            return Ok(false);
        }
        let view = self.pass_view(now);
        match self.handovers.plan(&view, &view.candidate(entry)?)? {
            HandoverPlan::Ready(grant) => {
                self.place(now, entry, vec![grant])?;
                return Ok(true);
            }
            HandoverPlan::NotBefore(at) => pass.wake_by(at),
            HandoverPlan::None => {}
        }
        Ok(false)
    }

    /// Stops victims for the job, and claims their resources. Returns whether it did.
    pub(super) fn try_to_preempt(
        &mut self,
        now: Timestamp,
        entry: &QueueEntry,
        pass: &mut Pass,
    ) -> Checked<bool> {
        if !may_find_victims(&self.shares(), entry) || !self.is_possible(entry)? {
            return Ok(false);
        }
        let job = self.state.require_job(entry.job())?;
        let allowance = self.scaler.allowance_to_preempt(now, self.cluster(), job);
        if allowance.units as usize <= job.claims.len() {
            if let Some(at) = allowance.changes_at {
                pass.wake_by(at);
            }
            return Ok(false);
        }
        if let Some(until) = self.preemptor.pause_if_over_budget(now) {
            pass.wake_by(until);
            return Ok(false);
        }
        let min_charge = self.min_charge(entry)?;
        let view = self.pass_view(now);
        let result = find_victims(&view, &view.candidate(entry)?, min_charge)?;
        self.preemptor.on_searched(&result);
        if let Some(at) = result.retry_at {
            pass.wake_by(at);
        }
        let Some(Preemption { units, claim }) = result.preemption else { return Ok(false) };

        let id = entry.job();
        for (job, task) in units {
            // A task may have been stopped with its gang already.
            if self.state.attempts_of(job, task).any(Attempt::is_staying) {
                self.commit(
                    now,
                    Event::StopRequested { job, task, stop: Stop::Preempt(PreemptedFor::Job(id)) },
                );
            }
        }
        self.release_promises(id);
        self.commit(now, Event::RoomClaimed { job: id, claim });
        self.retime_reservations(now);
        Ok(true)
    }
}
