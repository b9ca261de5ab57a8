//! Keeps the parts in step with the state. Each `on_*_changed` function tells every part about one
//! record. For a job, an attempt or a booking, it also sets the record's timers.
//! Calling one again does no harm.

use remuda_common::base::{
    ids::{AttemptId, BookingId, JobId, NodeName},
    time::Timestamp,
};

use crate::{
    allocation::gpu_handover::handover_timeout_at,
    bookings::{booking_charge_key, eviction_of, leaves_booking_at},
    engine::Scheduler,
    fair_share::{
        FairShare,
        accounting::{Backlog, Charge, ChargeSource},
    },
    invariant::Checked,
    lifecycle::{attempt::time_limit_warning_at, job::next_backoff_end},
    nodes::ClusterView,
    placement::shape::Shape,
    policy::{accounts::ChargeKey, compiled::CompiledPolicy},
    queue::{
        Queue,
        entry::{QueueEntry, QueueKey},
        priority::queue_priority,
    },
    scaling::brakes::{Allowance, end_of_array, proves_at},
    state::job::Job,
    timers::{Timer, earliest},
};

impl Scheduler {
    /// Derives everything afresh: after a restart, a change of policy, or the removal of a node.
    pub(super) fn rebuild_indexes(&mut self, now: Timestamp) {
        self.rules = CompiledPolicy::new(self.state.shared_policy());
        let nodes: Vec<NodeName> = self.state.records().nodes.keys().cloned().collect();
        for node in &nodes {
            self.on_node_changed(node);
        }
        self.nodes.count_capacity(&self.rules);
        self.fair_share = FairShare::default();
        self.queue = Queue::default();
        self.backfill.on_indexes_rebuilt();
        self.reindex_jobs_and_bookings(now);
        for node in &nodes {
            self.reindex_attempts_on(now, node);
        }
    }

    /// Counts the cluster again if its layout has changed. That may change every job's share.
    pub(super) fn refresh_capacity(&mut self, now: Timestamp) {
        if !self.nodes.is_capacity_stale() {
            return;
        }
        let rates_before = self.nodes.capacity().rates;
        self.nodes.count_capacity(&self.rules);
        if self.nodes.capacity().rates != rates_before {
            self.reindex_jobs_and_bookings(now);
        }
    }

    fn reindex_jobs_and_bookings(&mut self, now: Timestamp) {
        let jobs: Vec<JobId> = self.state.records().jobs.keys().copied().collect();
        for job in jobs {
            self.on_job_changed(now, job);
        }
        let bookings: Vec<BookingId> = self.state.records().bookings.keys().copied().collect();
        for booking in bookings {
            self.on_booking_changed(now, booking);
        }
        self.request_pass();
    }

    pub(super) fn reindex_attempts_on(&mut self, now: Timestamp, node: &NodeName) {
        for id in self.state.ledger(node).attempts.clone() {
            self.on_attempt_changed(now, id);
        }
    }

    pub(super) fn on_node_changed(&mut self, name: &NodeName) {
        // The event may have removed the node.
        if !self.state.records().nodes.contains_key(name) {
            return;
        }
        if let Some(position) = self.nodes.reindex(&self.state, &self.rules, name) {
            self.backfill.on_node_layout_changed(position);
            self.request_pass();
        }
        self.start_throttle.on_node_changed(name);
        self.rescore(name);
    }

    pub(super) fn rescore(&mut self, name: &NodeName) {
        self.nodes.rescore(self.clock, &self.state, name, self.start_throttle.in_flight(name));
    }

    /// The attempt may have ended.
    pub(super) fn on_attempt_changed(&mut self, now: Timestamp, id: AttemptId) {
        let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
        let live = self.state.live_attempt(id);
        if let Some((job, attempt)) = live {
            self.start_throttle.enqueue_start(cluster, job, attempt);
        }
        self.backfill.on_attempt_changed(now, &self.state, id);

        let warning_at = live.and_then(|(job, attempt)| time_limit_warning_at(job, attempt));
        self.timers.set(Timer::TimeLimitWarning(id), warning_at);
        let timeout_at = live.and_then(|(_, attempt)| handover_timeout_at(&self.state, attempt));
        self.timers.set(Timer::HandoverTimeout(id), timeout_at);
        let eviction = live.and_then(|(job, attempt)| eviction_of(cluster, job, attempt));
        self.timers.set(Timer::Eviction(id), eviction.map(|(at, _)| at));

        let may_hand_over = self.handovers.on_attempt_changed(cluster, id);
        if may_hand_over {
            self.request_pass();
        }
    }

    pub(super) fn on_job_changed(&mut self, now: Timestamp, id: JobId) {
        let result = self.reindex_job(now, id);
        self.or_report(result);
    }

    fn reindex_job(&mut self, now: Timestamp, id: JobId) -> Checked<()> {
        let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
        let job = self.state.require_job(id)?;
        let spec = &job.accepted.spec;
        let allowance = self.scaler.allowance(now, cluster, job);
        let unclaimed_units = allowance.units.saturating_sub(job.claims.len() as u32);
        let shape = job
            .waiting_units()
            .map(|(unit, _)| Shape::avoiding_unfit_nodes(job, unit.is_some(), cluster));

        let user = self.fair_share.register_user(&job.accepted.user.name);
        let charge_key = ChargeKey::of_job(&self.rules, user, spec);
        let task_shares = self.nodes.capacity().task_shares(&self.rules, spec);
        let next_unit = shape.as_ref().map(|shape| shape.total(&task_shares));
        let charge =
            Charge::of_job(charge_key, job, &task_shares, Backlog { next_unit, unclaimed_units });
        self.fair_share.set_charge(ChargeSource::Job(id), job.finish.is_none().then_some(charge));

        let mut review_at = next_review(now, cluster, job, &allowance);
        let is_listed = shape.is_some() && unclaimed_units > 0;
        if let Some((shape, ask)) = shape.zip(next_unit) {
            let priority = queue_priority(
                job,
                self.rules.policy.order,
                self.nodes.capacity().total(),
                charge.usage.held,
                now,
            );
            let queue = QueueKey::of_job(&self.rules, spec, charge_key.account, &priority);
            self.queue.insert(
                QueueEntry { priority, queue, shape_class: 0, charge_key, ask, is_listed },
                shape,
                cluster.index,
            );
            review_at = earliest(review_at, priority.changes_at);
        } else {
            self.queue.remove(id);
        }
        // A reservation's slots suit only the shape that they were planned for.
        let reserved_class = self.backfill.reservation_of(id).map(|held| held.entry.shape_class);
        let has_new_shape = reserved_class.is_some_and(|reserved| {
            self.queue.entry(id).is_none_or(|entry| entry.shape_class != reserved)
        });
        if !is_listed || has_new_shape {
            self.backfill.release(id);
        }
        self.timers.set(Timer::JobReview(id), review_at);
        self.scaler.on_job_changed(job);
        self.trace.on_job_changed(job);
        Ok(())
    }

    /// The booking may have closed.
    pub(super) fn on_booking_changed(&mut self, now: Timestamp, id: BookingId) {
        let booking = self.state.records().bookings.get(&id);
        let charge = booking.map(|booking| {
            let user = self.fair_share.register_user(&booking.user);
            let cluster = ClusterView::new(&self.state, &self.rules, &self.nodes);
            Charge::of_booking(now, booking_charge_key(cluster, user, booking), booking)
        });
        self.fair_share.set_charge(ChargeSource::Booking(id), charge);
        let next_change =
            booking.map(|booking| if booking.start > now { booking.start } else { booking.end });
        self.timers.set(Timer::Booking(id), next_change);
    }
}

/// When `Scheduler::review_job` next has something to do for the job.
fn next_review(
    now: Timestamp,
    cluster: ClusterView<'_>,
    job: &Job,
    allowance: &Allowance,
) -> Option<Timestamp> {
    let has_work_now = job.claims.len() > allowance.units as usize
        || end_of_array(job).is_some()
        || job.dependency_event(now).is_some();
    let mut at = earliest(has_work_now.then_some(now), allowance.changes_at);
    at = earliest(at, proves_at(cluster.rules, job));
    at = earliest(at, job.claims.iter().map(|claim| claim.until).min());
    if job.is_active() {
        at = earliest(at, next_backoff_end(job));
        at = earliest(at, leaves_booking_at(cluster.state, now, job).map(|(at, _)| at));
    }
    at
}
