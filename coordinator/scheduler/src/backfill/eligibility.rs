//! Which nodes one job may use now, given the bookings, the drains and the reservations.

use remuda_common::{
    base::{ids::BookingId, time::Timestamp, units::Seconds},
    node::maintenance::Drain,
    policy::Preempt,
};

use crate::{
    backfill::{Backfill, Reservation},
    fair_share::ShareView,
    nodes::{
        free_resources::{FreeResources, NodePosition},
        index::{BookingWindow, NodeIndex, PendingGpuDrain},
    },
    placement::shape::Shape,
    queue::entry::{BypassMask, QueueEntry},
};

/// For this long, a job that is within its share may ignore the reservation of a job that is larger
/// than its share. After that, the large job must have its turn.
const SHARES_GO_FIRST_FOR: Seconds = Seconds::days(1);

/// Says what one job may use of each node.
#[derive(Clone, Copy)]
pub(crate) struct Eligibility<'a> {
    index: &'a NodeIndex,
    reservations: &'a [Reservation],
    bypass: BypassMask,
    now: Timestamp,
    /// When the job would have ended at the latest, if it started now.
    latest_end: Option<Timestamp>,
    booking: Option<BookingId>,
    yields: Option<(i32, Seconds)>,
    /// Whether every task of the job uses a GPU.
    has_gpus: bool,
}

impl<'a> Eligibility<'a> {
    /// The booking that the job might run into.
    pub fn booking_in_the_way(self, node: NodePosition) -> Option<&'a BookingWindow> {
        if self.booking.is_some() {
            return None;
        }
        self.index.nodes[node].windows.iter().find(|window| {
            let can_be_evicted = |(priority, min_duration)| {
                priority < window.priority && self.now + min_duration < window.start
            };
            self.latest_end.is_none_or(|end| end > window.start)
                && !self.yields.is_some_and(can_be_evicted)
        })
    }

    /// The reservation that the job could delay on this node.
    pub fn reservation_in_the_way(self, node: NodePosition) -> Option<&'a Reservation> {
        binding_reservations(self.reservations, self.bypass).find(|reservation| {
            let is_over_in_time =
                self.latest_end.zip(reservation.plan.at).is_some_and(|(end, at)| end <= at);
            !is_over_in_time && reservation.plan.spare.contains_key(&node)
        })
    }

    fn outlasts(self, drain: &Drain) -> bool {
        self.latest_end.is_none_or(|end| end > drain.at)
    }

    /// The node's drain, if the job might still run by then.
    pub fn drain_in_the_way(self, node: NodePosition) -> Option<&'a Drain> {
        self.index.nodes[node].drain.as_ref().filter(|drain| self.outlasts(drain))
    }

    /// The drains of GPUs that begin while the job might still run.
    pub fn gpu_drains(self, node: NodePosition) -> &'a [PendingGpuDrain] {
        let all = &self.index.nodes[node].gpu_drains;
        &all[..all.partition_point(|gpu_drain| self.outlasts(&gpu_drain.drain))]
    }

    /// Whether the node is open, and no booking or drain of the whole node is in the way.
    pub fn may_enter(self, node: NodePosition) -> bool {
        self.index.nodes[node].open
            && self.booking_in_the_way(node).is_none()
            && self.drain_in_the_way(node).is_none()
    }

    /// Whether the job may enter the node, and no drain of a GPU is in the way either.
    pub fn may_use_all_gpus(self, node: NodePosition) -> bool {
        self.may_enter(node) && self.gpu_drains(node).is_empty()
    }

    /// What is free on the node, without the GPUs that are drained too soon.
    pub fn room_before_drains(self, node: NodePosition) -> &'a FreeResources {
        self.gpu_drains(node)
            .last()
            .map_or(&self.index.nodes[node].room, |gpu_drain| &gpu_drain.room)
    }

    /// What the job may take from the node now.
    pub fn room(self, node: NodePosition) -> Option<&'a FreeResources> {
        if !self.may_enter(node) {
            return None;
        }
        match self.reservation_in_the_way(node) {
            Some(reservation) if self.may_use_all_gpus(node) => {
                match reservation.plan.spare_for_gpus.get(&node) {
                    Some(room) if self.has_gpus => Some(room),
                    _ => reservation.plan.spare.get(&node)?.as_ref(),
                }
            }
            Some(_) => None,
            None => Some(self.room_before_drains(node)),
        }
    }

    pub fn rooms(
        self,
        nodes: impl IntoIterator<Item = NodePosition>,
    ) -> Vec<(NodePosition, &'a FreeResources)> {
        nodes.into_iter().filter_map(|node| Some((node, self.room(node)?))).collect()
    }
}

/// The reservations that a job with this mask must respect.
pub(crate) fn binding_reservations(
    all: &[Reservation],
    bypass: BypassMask,
) -> impl Iterator<Item = &Reservation> {
    let binding = all.iter().enumerate().filter(move |(position, _)| !bypass.contains(*position));
    binding.map(|(_, reservation)| reservation)
}

impl Backfill {
    pub fn eligibility<'a>(
        &'a self,
        now: Timestamp,
        index: &'a NodeIndex,
        shape: &Shape,
        bypass: BypassMask,
    ) -> Eligibility<'a> {
        Eligibility {
            index,
            reservations: &self.reservations,
            bypass,
            now,
            latest_end: shape.max_duration.map(|duration| now + duration),
            booking: shape.scope.booking,
            yields: shape.yields,
            has_gpus: shape.roles.iter().all(|role| role.devices() > 0),
        }
    }

    /// The reservations that the job may ignore.
    pub fn bypass_mask(
        &self,
        now: Timestamp,
        shares: &ShareView<'_>,
        entry: &QueueEntry,
    ) -> BypassMask {
        let mut mask = BypassMask::NONE;
        for (position, reservation) in self.reservations.iter().enumerate() {
            if may_bypass(now, shares, entry, reservation) {
                mask.insert(position);
            }
        }
        mask
    }
}

fn may_bypass(
    now: Timestamp,
    shares: &ShareView<'_>,
    entry: &QueueEntry,
    reservation: &Reservation,
) -> bool {
    let other = &reservation.entry;
    if other.job() == entry.job() || entry.outranks(other, now) {
        return true;
    }
    if reservation.is_private {
        return entry.queue != other.queue;
    }
    shares.rules.policy.preempt == Preempt::Share
        && entry.tier() == other.tier()
        && entry.account() != other.account()
        && now < reservation.earned_at + SHARES_GO_FIRST_FOR
        && shares.is_within_share(entry)
        && !shares.is_within_share(other)
}
