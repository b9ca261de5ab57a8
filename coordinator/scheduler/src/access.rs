//! What one job may use of the fleet, given the bookings and the reservations.

use remuda_common::{
    base::{ids::BookingId, time::Timestamp, units::Seconds},
    node::maintenance::Drain,
    policy::Preempt,
};

use crate::{
    Scheduler,
    fleet::{Closing, Fleet, NodeIndex, Room, Window},
    gang::Shape,
    queue::Entry,
    reservation::Reservation,
};

/// For so long, a job that is owed its share may pass the reservation of one that is larger than
/// its share. After that the large one must have its turn.
const SHARES_GO_FIRST_FOR: Seconds = Seconds::days(1);

/// The reservations that a job may pass, by position.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Leave(u128);

impl Leave {
    pub const MAX_RESERVATIONS: usize = u128::BITS as usize;

    pub fn is_within(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }

    /// Those that it may not pass.
    pub fn binding(self, all: &[Reservation]) -> impl Iterator<Item = &Reservation> {
        all.iter()
            .enumerate()
            .filter(move |(position, _)| self.0 >> position & 1 == 0)
            .map(|(_, held)| held)
    }
}

impl Entry {
    /// A job's own priority counts only against those in its line, or in its class if that is shared.
    /// A job that only wants to grow keeps no place in its line.
    pub fn outranks(&self, other: &Self, now: Timestamp) -> bool {
        let own = self.line;
        let theirs = other.line;
        let may_compare = match (own.user, theirs.user) {
            (None, None) => own.group.tier() == theirs.group.tier(),
            (None, _) => own.group == theirs.group,
            _ => own == theirs,
        };
        let ticket = self.standing.ticket;
        let other_ticket = other.standing.ticket;
        own.group.tier() < theirs.group.tier()
            || (own == theirs
                && other_ticket.is_for_growth()
                && ticket < other_ticket
                && ticket.job != other_ticket.job)
            || (may_compare
                && i64::from(self.standing.priority) > other.standing.aged_priority(now))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    fleet: &'a Fleet,
    reservations: &'a [Reservation],
    leave: Leave,
    now: Timestamp,
    latest_end: Option<Timestamp>,
    booking: Option<BookingId>,
    yields: Option<(i32, Seconds)>,
}

impl<'a> Access<'a> {
    pub fn new(
        fleet: &'a Fleet,
        reservations: &'a [Reservation],
        leave: Leave,
        shape: &Shape,
        now: Timestamp,
    ) -> Self {
        let latest_end = shape.longest.map(|longest| now + longest);
        Self {
            fleet,
            reservations,
            leave,
            now,
            latest_end,
            booking: shape.scope.booking,
            yields: shape.yields,
        }
    }

    /// The booking that the job might still be in the way of.
    pub fn barred_by(self, node: NodeIndex) -> Option<&'a Window> {
        self.fleet.machines[node].windows.iter().filter(|_| self.booking.is_none()).find(|window| {
            let can_be_evicted =
                |(priority, least)| priority < window.priority && self.now + least < window.start;
            self.latest_end.is_none_or(|end| end > window.start)
                && !self.yields.is_some_and(can_be_evicted)
        })
    }

    /// The reservation that the job could delay on this node.
    pub fn bound_by(self, node: NodeIndex) -> Option<&'a Reservation> {
        self.leave.binding(self.reservations).find(|reservation| {
            let is_over_in_time =
                self.latest_end.zip(reservation.plan.at).is_some_and(|(end, at)| end <= at);
            !is_over_in_time && reservation.plan.spare.contains_key(&node)
        })
    }

    fn outlasts(self, drain: &Drain) -> bool {
        self.latest_end.is_none_or(|end| end > drain.at)
    }

    /// The node's drain, if the job might still run by then.
    pub fn drained_by(self, node: NodeIndex) -> Option<&'a Drain> {
        self.fleet.machines[node].drain.as_ref().filter(|drain| self.outlasts(drain))
    }

    /// The GPUs that are drained while the job might still run.
    pub fn closings(self, node: NodeIndex) -> &'a [Closing] {
        let all = &self.fleet.machines[node].closings;
        &all[..all.partition_point(|closing| self.outlasts(&closing.drain))]
    }

    /// Open, and neither barred nor drained.
    pub fn enters(self, node: NodeIndex) -> bool {
        self.fleet.machines[node].open
            && self.barred_by(node).is_none()
            && self.drained_by(node).is_none()
    }

    /// The same, and it may have any of the GPUs.
    pub fn admits(self, node: NodeIndex) -> bool {
        self.enters(node) && self.closings(node).is_empty()
    }

    /// What is free there, less the GPUs that close too soon.
    pub fn lasting_room(self, node: NodeIndex) -> &'a Room {
        self.closings(node).last().map_or(&self.fleet.machines[node].room, |closing| &closing.room)
    }

    pub fn room(self, node: NodeIndex) -> Option<&'a Room> {
        self.fleet.machines.get(node).filter(|_| self.enters(node))?;
        match self.bound_by(node) {
            Some(reservation) => {
                reservation.plan.spare.get(&node).filter(|_| self.admits(node))?.as_ref()
            }
            None => Some(self.lasting_room(node)),
        }
    }

    pub fn rooms(self, nodes: impl IntoIterator<Item = NodeIndex>) -> Vec<(NodeIndex, &'a Room)> {
        nodes.into_iter().filter_map(|node| Some((node, self.room(node)?))).collect()
    }
}

impl Scheduler {
    pub(crate) fn access(&self, now: Timestamp, shape: &Shape, leave: Leave) -> Access<'_> {
        Access::new(&self.fleet, &self.reservations, leave, shape, now)
    }

    pub(crate) fn is_within_share(&self, entry: &Entry) -> bool {
        let account = entry.payer.account;
        self.verdicts.entitlements.of(account).covers(self.books.held(account), entry.ask)
    }

    pub(crate) fn leave(&self, now: Timestamp, entry: &Entry) -> Leave {
        let is_owed = |held: &Reservation| {
            self.rules.policy.preempt == Preempt::Share
                && entry.line.group.tier() == held.entry.line.group.tier()
                && entry.payer.account != held.entry.payer.account
                && now < held.earned_at + SHARES_GO_FIRST_FOR
                && self.is_within_share(entry)
                && !self.is_within_share(&held.entry)
        };
        let passes = |held: &Reservation| {
            (held.entry.job() == entry.job() || entry.outranks(&held.entry, now))
                || if held.is_private { entry.line != held.entry.line } else { is_owed(held) }
        };
        Leave(
            self.reservations
                .iter()
                .rev()
                .fold(0, |bits, held| bits << 1 | u128::from(passes(held))),
        )
    }
}
