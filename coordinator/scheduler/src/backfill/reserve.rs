//! Which job earns a reservation, and when a reservation lapses.

use std::borrow::Cow;

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    node::resources::Resources,
    policy::Order,
};

use crate::{
    backfill::{
        Backfill, Reservation,
        eligibility::Eligibility,
        plan::{ReservationPlan, ReservationPlanner},
    },
    fair_share::ShareView,
    policy::compiled::{CompiledPolicy, Tier, WorkKind},
    queue::{
        Queue,
        entry::{BypassMask, QueueEntry},
        shape_class::ShapeClass,
    },
};

/// A job that is this much overdue has first pick of the gap before another job's reservation.
const LONG_OVERDUE: Seconds = Seconds::days(1);

/// Whether a job has earned the right to hold up other jobs.
pub(crate) enum Earned {
    Yes,
    NotBefore(Timestamp),
    No,
}

/// When the job will have waited long enough for a reservation. `None` if it never gets one.
///
/// Emptying nodes leaves them idle, so a job first waits for luck: until no new job could go before
/// it, or for some typical run times. It does not wait if lower priorities would take its place.
pub(crate) fn reservation_due_at(
    shares: &ShareView<'_>,
    queue: &Queue,
    entry: &QueueEntry,
) -> Option<Timestamp> {
    let policy = &shares.rules.policy;
    if entry.queue.group.kind != WorkKind::Regular || !policy.backfill {
        return None;
    }
    let mut groups = shares.accounting.groups().iter().rev();
    let last_waiting =
        groups.find(|(group, usage)| group.kind == WorkKind::Regular && usage.waiting_jobs > 0);
    let outranks_a_class = last_waiting.is_some_and(|(group, _)| group.tier() > entry.tier());
    let jumps_the_queue = entry.priority.points > 0 && policy.order == Order::Fair;
    let outranks_a_job =
        entry.queue.user.is_none() && (jumps_the_queue || queue.has_lower_priority_behind(entry));
    let runs = if outranks_a_class || outranks_a_job { 0 } else { policy.patience };
    let wait = shares.state.predictor().typical().share(runs.into(), 1);
    Some(entry.priority.due_at.min(entry.priority.submitted_at + wait))
}

/// Each user's first job in this tier, if no new job could go before it. The longest overdue comes
/// first.
pub(crate) fn overdue_jobs(now: Timestamp, queue: &Queue, tier: Tier) -> Vec<QueueEntry> {
    let user_queues = queue
        .user_queues()
        .iter()
        .filter(|(key, _)| key.group.tier() == tier && key.user.is_some());
    let firsts = user_queues.filter_map(|(_, jobs)| queue.entry(jobs.first()?.0.job));
    let mut overdue: Vec<QueueEntry> = firsts
        .filter(|entry| !entry.priority.sort_key.is_for_growth() && entry.priority.due_at <= now)
        .collect();
    overdue.sort_unstable_by_key(|entry| (entry.priority.due_at, entry.job()));
    overdue
}

/// Whether the reservation is this job's or its user's. A user gets one, so splitting work earns no
/// more.
fn is_of_same_user(entry: &QueueEntry, reservation: &Reservation) -> bool {
    reservation.job() == entry.job()
        || (entry.queue.user.is_some() && reservation.entry.queue == entry.queue)
}

impl Backfill {
    /// Whether the job has waited long enough to hold up others, and its user has no more than
    /// their share.
    pub fn has_earned(
        &self,
        now: Timestamp,
        shares: &ShareView<'_>,
        queue: &Queue,
        entry: &QueueEntry,
    ) -> Earned {
        let Some(due_at) = reservation_due_at(shares, queue, entry) else { return Earned::No };
        let takes_over =
            |other: &Reservation| !other.is_private && entry.outranks(&other.entry, now);
        if due_at > now && !self.reservations.iter().any(takes_over) {
            return Earned::NotBefore(due_at);
        }
        if !shares.is_over_share(entry) || self.may_chain_reservation(now, shares, entry) {
            Earned::Yes
        } else {
            Earned::No
        }
    }

    /// Nodes that took long to empty may serve the same user's next wide job too, during the user's
    /// turn.
    fn may_chain_reservation(
        &self,
        now: Timestamp,
        shares: &ShareView<'_>,
        entry: &QueueEntry,
    ) -> bool {
        let account = entry.account();
        self.turn_ends.get(&account) > Some(&now)
            && shares.entitlements.of(account).is_exceeded(entry.ask, entry.ask)
    }

    /// A wide job cannot reserve nodes that another job has reserved. So one that is long overdue
    /// has first pick of the gap before that job starts, which narrow jobs would otherwise take
    /// piece by piece.
    pub fn has_first_pick(
        &self,
        now: Timestamp,
        shares: &ShareView<'_>,
        entry: &QueueEntry,
    ) -> bool {
        entry.priority.due_at + LONG_OVERDUE <= now
            && self.not_outranked(now, shares.rules, entry).any(|other| !other.is_private)
            && !shares.is_over_share(entry)
    }

    /// The reservations under the job's root pool that the job does not outrank.
    fn not_outranked(
        &self,
        now: Timestamp,
        rules: &CompiledPolicy,
        entry: &QueueEntry,
    ) -> impl Iterator<Item = &Reservation> {
        let root_pool = rules.root_pool_of(entry.queue.group);
        self.reservations.iter().filter(move |other| {
            rules.root_pool_of(other.entry.queue.group) == root_pool
                && !entry.outranks(&other.entry, now)
        })
    }

    /// Whether the policy's number of reservations leaves one for this job.
    pub fn has_free_reservation(
        &self,
        now: Timestamp,
        rules: &CompiledPolicy,
        entry: &QueueEntry,
    ) -> bool {
        let public = || self.not_outranked(now, rules, entry).filter(|other| !other.is_private);
        public().count() < rules.policy.reservations as usize
            && !self.closed_pools.contains(&rules.root_pool_of(entry.queue.group))
            && !public().any(|other| is_of_same_user(entry, other))
    }

    /// Whether the job may hold nodes against its user's own jobs of lower priority.
    pub fn may_reserve_privately(
        &self,
        now: Timestamp,
        rules: &CompiledPolicy,
        queue: &Queue,
        entry: &QueueEntry,
    ) -> bool {
        entry.queue.user.is_some()
            && entry.queue.group.kind == WorkKind::Regular
            && queue.has_lower_priority_behind(entry)
            && !self.not_outranked(now, rules, entry).any(|other| is_of_same_user(entry, other))
    }

    pub fn is_full(&self) -> bool {
        self.reservations.len() >= BypassMask::MAX_RESERVATIONS
    }

    /// Looks for nodes to reserve, among those that no stronger reservation has.
    pub fn find_plan(
        &self,
        planner: &ReservationPlanner<'_>,
        entry: &QueueEntry,
        class: &ShapeClass,
        is_private: bool,
    ) -> Option<ReservationPlan> {
        let now = planner.now;
        let index = planner.cluster.index;
        let must_respect = |other: &&Reservation| {
            !other.is_private
                && other.job() != entry.job()
                && (is_private || !entry.outranks(&other.entry, now))
        };
        let stronger: Vec<&Reservation> = self.reservations.iter().filter(must_respect).collect();
        let eligibility = self.eligibility(now, index, &class.shape, BypassMask::NONE);
        let is_usable = |node| {
            eligibility.may_use_all_gpus(node) && !stronger.iter().any(|other| other.has_node(node))
        };
        let idle_rooms = index
            .positions()
            .filter(|node| is_usable(*node))
            .map(|node| (node, Cow::Borrowed(&index.nodes[node].idle)));
        if !class.gang.fits(&planner.placer.first_fit(index), idle_rooms) {
            return None;
        }
        planner.plan(&self.expected_ends, &class.promising_nodes(), is_usable)
    }

    pub fn new_reservation(
        &self,
        now: Timestamp,
        shares: &ShareView<'_>,
        entry: &QueueEntry,
        plan: ReservationPlan,
        is_private: bool,
    ) -> Reservation {
        Reservation {
            entry: *entry,
            held_then: shares.accounting.held(entry.account()),
            is_private,
            is_chained: self.may_chain_reservation(now, shares, entry),
            earned_at: now,
            review_at: now + super::FIRST_REVIEW,
            plan,
        }
    }
}

impl Reservation {
    /// Whether the job could no longer have its nodes, so that they must not be emptied for it.
    /// What the user's other jobs have backfilled since does not count against the job.
    pub fn has_lapsed(
        &self,
        shares: &ShareView<'_>,
        eligibility: Eligibility<'_>,
        min_charge: Resources,
    ) -> bool {
        let entry = &self.entry;
        let has_lost_a_node =
            self.plan.spare.keys().any(|&node| !eligibility.may_use_all_gpus(node));
        let held = shares.accounting.held(entry.account()).combine(self.held_then, u64::min);
        let is_over_share =
            !self.is_private && !self.is_chained && shares.is_over_share_holding(entry, held);
        has_lost_a_node || is_over_share || !shares.headroom(entry.charge_key).allows(min_charge)
    }
}
