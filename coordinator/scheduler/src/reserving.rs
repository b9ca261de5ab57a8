//! Who earns a reservation, and when it moves or lapses.

use std::{borrow::Cow, ops::Bound};

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    node::resources::Resources,
    policy::Order,
};

use crate::{
    Scheduler,
    access::Leave,
    pass::Pass,
    queue::{Entry, LaneId},
    reservation::{Plan, Reservation},
    rules::{Kind, Tier},
    scoring::Scorer,
};

const FIRST_REVIEW: Seconds = Seconds::minutes(10);
const LONG_OVERDUE: Seconds = Seconds::days(1);

/// A user has one, so that splitting work earns no more of them.
fn is_own(entry: &Entry, held: &Reservation) -> bool {
    held.entry.job() == entry.job() || (entry.line.user.is_some() && held.entry.line == entry.line)
}

impl Scheduler {
    pub(crate) fn retime_reservations(&mut self, now: Timestamp) {
        for position in 0..self.reservations.len() {
            let Reservation { entry, plan, .. } = &self.reservations[position];
            if !plan.is_current(&self.fleet)
                && let Some(gang) =
                    self.queue.current_lane(entry.lane, &self.fleet).map(|lane| lane.gang.clone())
            {
                self.reservations[position].plan = self.time_seats(now, &gang, plan.seats.clone());
            }
        }
    }

    /// Nodes are not drained for a job that could not have them. What its user's other jobs have
    /// backfilled since does not count against it.
    pub(crate) fn drop_lapsed_reservations(&mut self, now: Timestamp) {
        for held in std::mem::take(&mut self.reservations) {
            let entry = held.entry;
            let least = self.least_charge(held.entry.lane);
            let holds = self.books.held(entry.payer.account).combine(held.held_then, u64::min);
            let is_barred = self.queue.lane(entry.lane).is_none_or(|lane| {
                held.plan
                    .spare
                    .keys()
                    .any(|&node| !self.access(now, &lane.shape, Leave::default()).admits(node))
            });
            let is_over = !held.is_private && !held.follows_on && self.is_over_share(&entry, holds);
            if !is_barred && !is_over && self.headroom(entry.payer).allows(least) {
                self.reservations.push(held);
            }
        }
    }

    /// Or at it, while another user waits.
    pub(crate) fn is_over_share(&self, entry: &Entry, held: Resources) -> bool {
        let account = entry.payer.account;
        let tier = entry.line.group.tier();
        let entitled = self.verdicts.entitlements.of(account);
        let others_wait = || {
            let all: u64 = self
                .books
                .groups
                .iter()
                .filter(|(group, _)| group.tier() == tier)
                .map(|(_, tally)| tally.waiting_jobs)
                .sum();
            self.books.accounts.get(&account).is_some_and(|own| all > own.waiting_jobs)
        };
        let is_over = entitled.is_exceeded(held, entry.ask)
            || (!held.is_zero() && entitled.is_reached(held, entry.ask) && others_wait());
        entry.line.user.is_some() && is_over
    }

    /// Moves a reservation to nodes that have become a better bet. Reviews grow further apart, so a
    /// job whose nodes are only held ends up waiting for one set of them.
    pub(crate) fn review_reservation(&mut self, now: Timestamp, entry: &Entry) {
        let is_due = |own: &Reservation| own.entry.job() == entry.job() && own.review_at <= now;
        let Some(position) = self.reservations.iter().position(is_due) else { return };
        let found = self.find_plan(now, entry, self.reservations[position].is_private);
        let own = &mut self.reservations[position];
        own.review_at = now + now.since(own.earned_at).max(FIRST_REVIEW.duration());
        if let Some(plan) =
            found.filter(|plan| own.plan.at.is_none_or(|at| plan.at.is_some_and(|new| new < at)))
        {
            let moved = Reservation { plan, ..own.clone() };
            self.install(now, moved);
        }
    }

    /// A job that only other hardware or a repair could start holds up nobody.
    pub(crate) fn is_possible(&mut self, lane: LaneId) -> bool {
        let fleet = &self.fleet;
        let Some(lane) = self.queue.current_lane(lane, fleet) else { return false };
        if lane.possible.is_none_or(|(layout, _)| layout != fleet.layout) {
            let open = fleet.machines.iter().enumerate().filter(|(_, machine)| machine.open);
            let rooms = open.map(|(node, machine)| (node, Cow::Borrowed(&machine.idle)));
            lane.possible = Some((
                fleet.layout,
                lane.gang.fits(&Scorer::new(None, fleet, &self.mix.lessons), rooms),
            ));
        }
        lane.possible.is_some_and(|(_, possible)| possible)
    }

    fn goes_before_others_in_line(&self, entry: &Entry) -> bool {
        self.queue
            .lines
            .get(&entry.line)
            .is_some_and(|line| line.lowest_priority() < Some(entry.standing.priority))
    }

    /// Draining nodes idles them, so a job first waits for luck: until no new job could go before
    /// it, or for some typical runs. It does not wait if lower priorities would take its place.
    pub(crate) fn earns_reservation_at(&self, entry: &Entry) -> Option<Timestamp> {
        let standing = entry.standing;
        let group = entry.line.group;
        let mut others = self
            .books
            .groups
            .iter()
            .rev()
            .filter(|(other, tally)| other.kind == Kind::Regular && tally.waiting_jobs > 0);
        let outranks = others.next().is_some_and(|(lowest, _)| lowest.tier() > group.tier())
            || (entry.line.user.is_none()
                && (standing.points > 0 && self.rules.policy.order == Order::Fair
                    || self.goes_before_others_in_line(entry)));
        let runs = if outranks { 0 } else { self.rules.policy.patience };
        let patience = self.state.predictor().typical().share(runs.into(), 1);
        (group.kind == Kind::Regular && self.rules.policy.backfill)
            .then(|| standing.due_at.min(standing.submitted_at + patience))
    }

    /// Whether it has waited for long enough to hold up others, and its user has no more than their share.
    pub(crate) fn has_earned(&self, now: Timestamp, entry: &Entry, pass: &mut Pass) -> bool {
        let Some(earned_at) = self.earns_reservation_at(entry) else { return false };
        let takes_over = |held: &Reservation| !held.is_private && entry.outranks(&held.entry, now);
        if earned_at > now && !self.reservations.iter().any(takes_over) {
            pass.wake_by(earned_at);
            return false;
        }
        !self.is_over_share(entry, self.books.held(entry.payer.account))
            || self.has_the_floor(now, entry)
    }

    /// Nodes that took long to drain may serve the same user's next wide job too, for as long again.
    fn has_the_floor(&self, now: Timestamp, entry: &Entry) -> bool {
        let account = entry.payer.account;
        self.verdicts.floors.get(&account) > Some(&now)
            && self.verdicts.entitlements.of(account).is_exceeded(entry.ask, entry.ask)
    }

    /// Each user's first job, if no new job could go before it. The longest overdue comes first.
    fn overdue(&self, now: Timestamp, tier: Tier) -> Vec<Entry> {
        let lines = self
            .queue
            .lines
            .iter()
            .filter(|(line, _)| line.group.tier() == tier && line.user.is_some());
        let heads = lines.filter_map(|(_, members)| {
            self.queue.entry(members.heads(Bound::Unbounded).next()?.0.job)
        });
        let is_due = |entry: &Entry| {
            self.rules.policy.backfill
                && !entry.standing.ticket.is_for_growth()
                && entry.standing.due_at <= now
        };
        let mut due: Vec<_> = heads.filter(is_due).collect();
        due.sort_unstable_by_key(|entry| (entry.standing.due_at, entry.job()));
        due
    }

    /// A wide job cannot reserve nodes that another has reserved. So one that is long overdue has first
    /// pick of the gap before that start, which narrow jobs would otherwise take piece by piece.
    fn has_first_pick(&self, now: Timestamp, entry: &Entry) -> bool {
        entry.standing.due_at + LONG_OVERDUE <= now
            && self.as_strong(now, entry).any(|held| !held.is_private)
            && !self.is_over_share(entry, self.books.held(entry.payer.account))
    }

    /// Shares decide who may have a reservation, and age decides who gets it. In the order of turns, a
    /// heavy user's wide job would lose it to lighter users again and again. Says whether one started.
    pub(crate) fn serve_the_oldest(&mut self, now: Timestamp, tier: Tier, pass: &mut Pass) -> bool {
        let overdue = self.overdue(now, tier);
        if overdue.iter().any(|entry| {
            self.has_first_pick(now, entry) && self.try_to_start(now, entry, pass).is_ok()
        }) {
            return true;
        }
        for entry in overdue {
            if self.has_a_free_reservation(now, &entry, pass)
                && self.lacks_only_room(now, &entry, pass)
            {
                self.try_to_reserve(now, &entry, pass);
            }
        }
        false
    }

    fn as_strong<'a>(
        &'a self,
        now: Timestamp,
        entry: &'a Entry,
    ) -> impl Iterator<Item = &'a Reservation> {
        let in_its_tree = self
            .reservations
            .iter()
            .filter(move |held| self.tree_of(&held.entry) == self.tree_of(entry));
        in_its_tree.filter(move |held| !entry.outranks(&held.entry, now))
    }

    fn has_a_free_reservation(&self, now: Timestamp, entry: &Entry, pass: &Pass) -> bool {
        let public = || self.as_strong(now, entry).filter(|held| !held.is_private);
        public().count() < self.rules.policy.reservations as usize
            && !pass.awaits_nodes.contains(&self.tree_of(entry))
            && !public().any(|held| is_own(entry, held))
    }

    pub(crate) fn try_to_reserve(&mut self, now: Timestamp, entry: &Entry, pass: &mut Pass) {
        let is_public =
            self.has_a_free_reservation(now, entry, pass) && self.has_earned(now, entry, pass);
        let is_private = || {
            entry.line.user.is_some()
                && entry.line.group.kind == Kind::Regular
                && self.goes_before_others_in_line(entry)
                && !self.as_strong(now, entry).any(|held| is_own(entry, held))
        };
        if !(is_public || is_private())
            || self.reservations.len() >= Leave::MAX_RESERVATIONS
            || !self.is_possible(entry.lane)
        {
            return;
        }
        match self.find_plan(now, entry, !is_public) {
            Some(plan) => {
                let held_then = self.books.held(entry.payer.account);
                let review_at = now + FIRST_REVIEW;
                self.install(
                    now,
                    Reservation {
                        entry: *entry,
                        held_then,
                        is_private: !is_public,
                        follows_on: self.has_the_floor(now, entry),
                        earned_at: now,
                        review_at,
                        plan,
                    },
                );
            }
            // It needs nodes that are reserved. If later jobs could go on reserving, it might never get them all.
            None if is_public && !self.reservations.is_empty() => {
                pass.awaits_nodes.insert(self.tree_of(entry));
            }
            None => {}
        }
    }

    fn find_plan(&mut self, now: Timestamp, entry: &Entry, is_private: bool) -> Option<Plan> {
        self.revise_ends(now);
        self.queue.current_lane(entry.lane, &self.fleet);
        let lane = self.queue.lane(entry.lane)?;
        let stays = |held: &&Reservation| {
            !held.is_private
                && held.entry.job() != entry.job()
                && (is_private || !entry.outranks(&held.entry, now))
        };
        let taken: Vec<_> = self.reservations.iter().filter(stays).collect();
        let access = self.access(now, &lane.shape, Leave::default());
        let is_usable = |node| {
            access.admits(node) && !taken.iter().any(|held| held.plan.spare.contains_key(&node))
        };
        let idle = (0..self.fleet.machines.len())
            .filter(|node| is_usable(*node))
            .map(|node| (node, Cow::Borrowed(&self.fleet.machines[node].idle)));
        let has_nodes = lane.gang.fits(&Scorer::new(None, &self.fleet, &self.mix.lessons), idle);
        has_nodes.then(|| self.plan(now, &lane.gang, &lane.promising_nodes(), is_usable))?
    }

    /// Those in its way make way, and may earn another.
    fn install(&mut self, now: Timestamp, new: Reservation) {
        let before = self.reservations.len();
        self.reservations.retain(|held| {
            let overlaps = || held.plan.spare.keys().any(|node| new.plan.spare.contains_key(node));
            let is_replaced = held.entry.line == new.entry.line
                && new.entry.outranks(&held.entry, now)
                && (held.is_private || !new.is_private);
            held.entry.job() != new.entry.job() && !is_replaced && (new.is_private || !overlaps())
        });
        self.sweep += u64::from(self.reservations.len() < before);
        self.reservations.push(new);
    }
}
