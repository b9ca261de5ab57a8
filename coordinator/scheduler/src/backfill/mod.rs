//! Reservations, which keep small jobs from starving a large one, and backfill around them.
//!
//! A reservation promises particular slots to a blocked job, for the time at which time limits will
//! free them. Another job may use a reserved node if its own time limit ends first, or if it fits
//! in what the reserved job will leave over. Where the slots depend on jobs with no time limit
//! there is no such time, and the nodes are simply held. A node serves one public reservation, so
//! those never interact.
//!
//! A reservation is the scheduler's own device. What users make with `remuda reserve` is a booking.

pub(crate) mod eligibility;
pub(crate) mod plan;
pub(crate) mod reserve;

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId},
        time::Timestamp,
        units::Seconds,
    },
    node::resources::Resources,
};

use crate::{
    backfill::plan::ReservationPlan,
    nodes::free_resources::NodePosition,
    policy::{accounts::Account, compiled::PoolIndex},
    queue::entry::QueueEntry,
    state::State,
    timers::deadline_queue::DeadlineQueue,
};

/// A reservation is first reviewed after this long.
const FIRST_REVIEW: Seconds = Seconds::minutes(10);
/// The longest that a user's turn lasts. See [`Backfill::on_placed`].
const MAX_TURN: Seconds = Seconds::days(1);

/// Nodes that are being emptied for a waiting job.
#[derive(Clone)]
pub(crate) struct Reservation {
    /// The job's entry when it earned the reservation. A change of shape drops the reservation.
    pub entry: QueueEntry,
    /// What the job's user held at that time.
    pub held_then: Resources,
    /// A private reservation binds only its user's own jobs of lower priority, and promises
    /// nothing.
    pub is_private: bool,
    /// Whether it was earned during a turn that the user's last reservation won. If so, it wins no
    /// further turn.
    pub is_chained: bool,
    pub earned_at: Timestamp,
    /// When to look for better nodes.
    pub review_at: Timestamp,
    pub plan: ReservationPlan,
}

impl Reservation {
    pub fn job(&self) -> JobId {
        self.entry.job()
    }

    pub fn has_node(&self, node: NodePosition) -> bool {
        self.plan.spare.contains_key(&node)
    }
}

/// The part that owns the reservations. Nothing here is stored: jobs earn them again after a
/// restart.
#[derive(Default, Clone)]
pub(crate) struct Backfill {
    reservations: Vec<Reservation>,
    /// When each live attempt is expected to free its resources.
    expected_ends: DeadlineQueue<AttemptId>,
    /// Until when a user may reserve again although they are over their share.
    turn_ends: BTreeMap<Account, Timestamp>,
    /// By root pool, the job that no other may pass in this pass. Only used while backfill is off.
    blockers: BTreeMap<PoolIndex, JobId>,
    /// The root pools in which some job needs nodes that are reserved, so that no later job may
    /// reserve in this pass.
    closed_pools: BTreeSet<PoolIndex>,
}

impl Backfill {
    pub fn reservations(&self) -> &[Reservation] {
        &self.reservations
    }

    pub fn reservation_of(&self, job: JobId) -> Option<&Reservation> {
        self.reservations.iter().find(|reservation| reservation.job() == job)
    }

    pub fn public_reservation_of(&self, job: JobId) -> Option<&Reservation> {
        self.reservation_of(job).filter(|reservation| !reservation.is_private)
    }

    pub fn expected_ends(&self) -> &DeadlineQueue<AttemptId> {
        &self.expected_ends
    }

    pub fn blocker_in(&self, root_pool: PoolIndex) -> Option<JobId> {
        self.blockers.get(&root_pool).copied()
    }

    pub fn next_review(&self) -> Option<Timestamp> {
        self.reservations.iter().map(|reservation| reservation.review_at).min()
    }

    /// Drops everything that refers to positions in the node index, the policy or the queue.
    pub fn on_indexes_rebuilt(&mut self) {
        self.reservations.clear();
        self.turn_ends.clear();
        self.blockers.clear();
    }

    pub fn begin_pass(&mut self, now: Timestamp) {
        self.blockers.clear();
        self.closed_pools.clear();
        self.turn_ends.retain(|_, until| *until > now);
    }

    /// An attempt with a time limit is expected to end by that limit, and any other at a guessed
    /// time.
    pub fn on_attempt_changed(&mut self, now: Timestamp, state: &State, id: AttemptId) {
        let end = state.live_attempt(id).map(|(job, attempt)| {
            job.latest_end(attempt).unwrap_or_else(|| job.likely_end(attempt, now))
        });
        self.expected_ends.set(id, end);
    }

    /// Drops the reservations on a node that has closed, been rebuilt or been booked.
    pub fn on_node_layout_changed(&mut self, node: NodePosition) {
        self.reservations.retain(|reservation| !reservation.has_node(node));
    }

    /// Starts the user's turn, if this job has waited for a reservation. Returns when the turn
    /// ends.
    ///
    /// A job that is larger than its share would otherwise be preempted as soon as its long wait
    /// was over. The turn lasts as long as the nodes took to empty. If the job is expected to end
    /// sooner, the user's next job may reserve during the rest of the turn.
    pub fn on_placed(&mut self, now: Timestamp, entry: &QueueEntry) -> Option<Timestamp> {
        let reservation = self.public_reservation_of(entry.job())?;
        let turn_end = if reservation.is_chained {
            *self.turn_ends.get(&entry.account())?
        } else {
            now + now.since(reservation.earned_at).min(MAX_TURN.duration())
        };
        if turn_end > now + entry.priority.expected_run {
            self.turn_ends.insert(entry.account(), turn_end);
        }
        Some(turn_end)
    }

    /// Drops the job's reservation. Returns whether it had one.
    pub fn release(&mut self, job: JobId) -> bool {
        let before = self.reservations.len();
        self.reservations.retain(|reservation| reservation.job() != job);
        self.reservations.len() < before
    }

    /// Adds a reservation, and drops those in its way, whose jobs may earn another. Returns whether
    /// any was dropped.
    pub fn install(&mut self, now: Timestamp, new: Reservation) -> bool {
        let before = self.reservations.len();
        self.reservations.retain(|old| {
            let is_outranked = old.entry.queue == new.entry.queue
                && new.entry.outranks(&old.entry, now)
                && (old.is_private || !new.is_private);
            let overlaps = !new.is_private && old.plan.spare.keys().any(|node| new.has_node(*node));
            old.job() != new.job() && !is_outranked && !overlaps
        });
        let has_dropped = self.reservations.len() < before;
        self.reservations.push(new);
        has_dropped
    }

    pub fn set_plan(&mut self, position: usize, plan: ReservationPlan) {
        self.reservations[position].plan = plan;
    }

    /// Schedules the next review of a job's reservation. Returns the reservation moved to `found`,
    /// if that plan is better.
    ///
    /// Reviews grow further apart, so a job whose nodes are only held ends up waiting for one set
    /// of them.
    pub fn review(
        &mut self,
        now: Timestamp,
        job: JobId,
        found: Option<ReservationPlan>,
    ) -> Option<Reservation> {
        let reservation =
            self.reservations.iter_mut().find(|reservation| reservation.job() == job)?;
        reservation.review_at = now + now.since(reservation.earned_at).max(FIRST_REVIEW.duration());
        let plan = found?;
        let is_better = reservation.plan.at.is_none_or(|old| plan.at.is_some_and(|new| new < old));
        is_better.then(|| Reservation { plan, ..reservation.clone() })
    }

    /// Lets no other job in the pool start during this pass.
    pub fn block_pool(&mut self, root_pool: PoolIndex, job: JobId) {
        self.blockers.insert(root_pool, job);
    }

    /// Notes that a job has found no nodes to reserve. It may need nodes that are reserved, and if
    /// later jobs could go on reserving, it might never get them all.
    pub fn on_no_nodes_to_reserve(&mut self, root_pool: PoolIndex) {
        if !self.reservations.is_empty() {
            self.closed_pools.insert(root_pool);
        }
    }
}
