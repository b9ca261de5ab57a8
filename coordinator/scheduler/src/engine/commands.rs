//! What people ask of the scheduler. Each command is refused with an error, or committed in full.

use std::{collections::BTreeSet, sync::Arc};

use remuda_common::{
    api::{
        booking::{Booking, BookingRequest},
        job_updates::JobUpdate,
        review::{ReviewConfirmation, ReviewConfirmed},
    },
    base::{
        error::{ErrorCode, UserError},
        ids::{BookingId, JobId, NodeName, UserName},
        time::Timestamp,
    },
    job::{
        array::Array,
        spec::{Accepted, JobSpec},
    },
    node::maintenance::{DrainRequest, LabelChanges},
    policy::{Policy, PolicyEffect, PolicyError},
};

use crate::{
    admission::{
        Rejection,
        notes::submission_notes,
        plan::{AdmittedJob, SubmitOptions, plan_submission},
        policy_change::{check_against_cluster, policy_notes},
        update::plan_update,
    },
    allocation::claims::drop_claim_on,
    bookings::{
        booking_charge_key, check_cancellation,
        plan::{check_booking_quota, plan_booking},
    },
    engine::Scheduler,
    fair_share::ShareView,
    invariant::Checked,
    lifecycle::{
        job::{change_owner_access, hold_job, release_job},
        tasks::{cancel_tasks, requeue},
    },
    nodes::{
        drain::{plan_drain, plan_labels, plan_resume},
        gpu_health::{may_quarantine, unenforced_quarantines},
    },
    policy::compiled::CompiledPolicy,
    queue::entry::QueueEntry,
    state::{event::Event, job::Stop, node::Liveness},
};

use crate::nodes::score;

/// A change of policy reports what it starts at once, over at most this many passes.
const MAX_PASSES_FOR_POLICY: usize = 64;

impl Scheduler {
    /// Makes every check that a new job must pass, and changes nothing. A dry run stops here, and a
    /// submission passes the result to [`Self::commit_submission`].
    pub fn plan_submission(
        &self,
        accepted: Accepted,
        options: SubmitOptions,
    ) -> Result<AdmittedJob, Rejection> {
        plan_submission(self.admission_view(), accepted, options)
    }

    /// What the submitter of an admitted job may not expect.
    pub fn submission_notes(&self, now: Timestamp, job: &AdmittedJob) -> Vec<String> {
        let capacity = self.nodes.current_capacity(&self.rules);
        let shares = ShareView { capacity: &capacity, ..self.shares() };
        submission_notes(now, self.cluster(), shares, job)
    }

    /// Queues a job. The scheduler must not have changed since it admitted the job.
    pub fn commit_submission(&mut self, now: Timestamp, job: AdmittedJob) -> JobId {
        self.refresh_capacity(now);
        self.placer.on_submitted(&job.accepted().spec);
        let id = self.state.next_job_id();
        self.commit(now, job.into_event(now, id, self.state.predictor()));
        id
    }

    /// Admits a job and queues it.
    pub fn submit_with(
        &mut self,
        now: Timestamp,
        accepted: Accepted,
        options: SubmitOptions,
    ) -> Result<JobId, UserError> {
        self.refresh_capacity(now);
        let admitted = self.plan_submission(accepted, options)?;
        Ok(self.commit_submission(now, admitted))
    }

    /// The same as [`Self::submit_with`], with the default for every other option.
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

    /// Tells placement the requests to come, for a simulation that lets the scheduler know them.
    pub fn seed_request_mix(&mut self, jobs: &[JobSpec]) {
        self.placer.seed_request_mix(jobs);
    }

    /// Changes an unfinished job's priority, time limit or class.
    pub fn update(
        &mut self,
        now: Timestamp,
        id: JobId,
        update: JobUpdate,
        is_operator: bool,
    ) -> Result<(), UserError> {
        let event =
            plan_update(self.admission_view(), &self.pass_view(now), id, update, is_operator)?;
        self.backfill.release(id);
        self.fair_share.release_quota_holds(id);
        self.commit(now, event);
        Ok(())
    }

    /// Cancels some of an array's tasks. The others go on.
    pub fn cancel_tasks(
        &mut self,
        now: Timestamp,
        job: JobId,
        tasks: &Array,
        by: &UserName,
    ) -> Result<(), UserError> {
        self.commit_all(now, cancel_tasks(now, self.state.find_active_job(job)?, tasks, by)?);
        Ok(())
    }

    /// Stops a running job, or some tasks of an array, and puts them back in the queue.
    pub fn requeue(
        &mut self,
        now: Timestamp,
        job: JobId,
        tasks: Option<&Array>,
    ) -> Result<(), UserError> {
        self.commit_all(now, requeue(now, self.state.find_active_job(job)?, tasks)?);
        Ok(())
    }

    /// Holds a job. Its running tasks go on, and no other task starts.
    pub fn hold(&mut self, now: Timestamp, job: JobId, by: UserName) -> Result<(), UserError> {
        self.commit_all(now, hold_job(self.state.find_active_job(job)?, by));
        Ok(())
    }

    /// Lifts a job's hold. Only an operator may lift a hold that the job's user did not set.
    pub fn release(
        &mut self,
        now: Timestamp,
        job: JobId,
        is_operator: bool,
    ) -> Result<(), UserError> {
        self.commit_all(now, release_job(now, self.state.find_active_job(job)?, is_operator)?);
        Ok(())
    }

    /// Lets jobs start again after a restore or a repair. Every node gets a new grace period.
    pub fn confirm_review(
        &mut self,
        now: Timestamp,
        confirmation: ReviewConfirmation,
    ) -> ReviewConfirmed {
        self.commit(now, Event::ReviewConfirmed { at: now });
        self.nodes.heartbeats_mut().restart_grace(now, &self.state);
        let held: Vec<JobId> = self.state.jobs_that_may_have_run().map(|job| job.id).collect();
        let held_for_operators = self.state.jobs_that_may_have_finished().count();
        if !confirmation.release_jobs {
            return ReviewConfirmed { released_jobs: 0, held_jobs: held.len(), held_for_operators };
        }
        for &job in &held {
            self.commit(now, Event::JobReleased { at: now, job });
        }
        ReviewConfirmed { released_jobs: held.len(), held_jobs: 0, held_for_operators }
    }

    /// Says whether a job's user may run jobs. While they may not, the job's running tasks go on,
    /// and no other task starts.
    pub fn set_owner_access(&mut self, now: Timestamp, job: JobId, has_access: bool) {
        let event = self.state.job(job).and_then(|job| change_owner_access(now, job, has_access));
        self.commit_all(now, event);
    }

    /// Stores an active job again with its variables encrypted. `sealed` must differ from the job
    /// in nothing else, since it passes no admission.
    pub fn seal_variables(&mut self, now: Timestamp, job: JobId, sealed: Accepted) {
        if let Ok(found) = self.state.find_active_job(job) {
            let predicted = found.predicted;
            self.commit(now, Event::JobAmended { job, accepted: Arc::new(sealed), predicted });
        }
    }

    /// Books whole nodes for a window of time.
    pub fn book(
        &mut self,
        now: Timestamp,
        user: UserName,
        request: BookingRequest,
        is_operator: bool,
    ) -> Result<Booking, UserError> {
        self.refresh_capacity(now);
        let booking = plan_booking(now, self.admission_view(), user, request, is_operator)?;
        let user = self.fair_share.register_user(&booking.user);
        let key = booking_charge_key(self.cluster(), user, &booking);
        check_booking_quota(self.shares(), key, &booking)?;
        self.commit(now, Event::Booked { booking: booking.clone() });
        Ok(booking)
    }

    /// Closes a booking that has no active jobs.
    pub fn cancel_booking(&mut self, now: Timestamp, id: BookingId) -> Result<(), UserError> {
        check_cancellation(&self.state, id)?;
        self.commit(now, Event::BookingClosed { at: now, booking: id });
        Ok(())
    }

    /// Drains a node or one of its cards, now or later. No job is stopped.
    pub fn drain(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        by: UserName,
        request: DrainRequest,
    ) -> Result<(), UserError> {
        self.commit_all(now, plan_drain(now, self.cluster().find_node(node)?, by, request)?);
        Ok(())
    }

    /// Ends drains and quarantines, and forgets missing GPUs. For a whole node, this also resets
    /// its score.
    pub fn resume(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        gpu: Option<&str>,
    ) -> Result<(), UserError> {
        self.commit_all(now, plan_resume(self.cluster().find_node(node)?, gpu)?);
        if gpu.is_none() {
            self.commit_all(now, score::reset(now, &self.state, node));
        }
        for quarantine in unenforced_quarantines(&self.state) {
            if may_quarantine(&self.state) {
                self.commit(now, quarantine);
            }
        }
        Ok(())
    }

    /// Overrides a node's own labels.
    pub fn label(
        &mut self,
        now: Timestamp,
        node: &NodeName,
        changes: LabelChanges,
    ) -> Result<(), UserError> {
        self.commit_all(now, plan_labels(self.cluster().find_node(node)?, changes)?);
        Ok(())
    }

    /// Takes an operator's word that a silent node is down. Even the jobs that wait for the node
    /// run again.
    pub fn declare_lost(&mut self, now: Timestamp, node: &NodeName) -> Result<(), UserError> {
        let liveness = self.cluster().find_node(node)?.record.liveness;
        if liveness == Liveness::Alive {
            return Err(UserError::new(format!("{node} is not silent"))
                .code(ErrorCode::Conflict)
                .hint("`remuda drain` empties a node that answers"));
        }
        self.give_up_attempts(now, node, |_, _| true);
        if liveness == Liveness::Suspect {
            self.lose_node(now, node);
        }
        Ok(())
    }

    /// Removes a node. Its attempts end as if it were lost. Returns false if there is no such node.
    pub fn remove_node(&mut self, now: Timestamp, node: &NodeName) -> bool {
        if self.cluster().node(node).is_none() {
            return false;
        }
        self.give_up_attempts(now, node, |_, _| true);
        while let Some(event) = drop_claim_on(&self.state, node) {
            self.commit(now, event);
        }
        self.commit(now, Event::NodeRemoved { node: node.clone() });
        true
    }

    /// Replaces the policy, if all of the new one is valid. For a dry run, call this on a clone.
    ///
    /// With `may_start`, the scheduler starts at once what the new policy allows, in order to
    /// report that.
    pub fn set_policy(
        &mut self,
        now: Timestamp,
        policy: Policy,
        may_start: bool,
    ) -> Result<PolicyEffect, PolicyError> {
        policy.check()?;
        let policy = Arc::new(policy);
        check_against_cluster(self.cluster(), &CompiledPolicy::new(policy.clone()))?;
        let changes = policy.changes_from(&self.rules.policy);
        let decisions_before = self.decisions.len();
        if policy != self.rules.policy {
            self.commit(now, Event::PolicySet { policy });
        }
        for _ in 0..MAX_PASSES_FOR_POLICY {
            if may_start && self.next_deadline(now).is_some_and(|at| at <= now) {
                self.schedule(now);
            }
        }
        let mut start = BTreeSet::new();
        let mut preempt = BTreeSet::new();
        for decision in &self.decisions[decisions_before..] {
            match decision.event {
                Event::JobPlaced { job, .. } | Event::RoomClaimed { job, .. } => {
                    start.insert(job);
                }
                Event::StopRequested { job, stop: Stop::Preempt(_), .. } => {
                    preempt.insert(job);
                }
                _ => {}
            }
        }
        let stuck = self.stuck_jobs();
        let stuck = self.or_report(stuck).unwrap_or_default();
        Ok(PolicyEffect {
            changes,
            start: start.into_iter().collect(),
            preempt: preempt.into_iter().collect(),
            notes: policy_notes(self.cluster(), stuck),
        })
    }

    /// The waiting jobs that fit no node or quota, however long they wait.
    fn stuck_jobs(&mut self) -> Checked<Vec<JobId>> {
        let entries: Vec<QueueEntry> = self.queue.entries().collect();
        let mut stuck = Vec::new();
        for entry in entries {
            let headroom = self.shares().headroom(entry.charge_key);
            let could_start = self.is_possible(&entry)?
                && (headroom.is_unlimited() || headroom.could_allow(self.min_charge(&entry)?));
            if !could_start {
                stuck.push(entry.job());
            }
        }
        Ok(stuck)
    }
}
