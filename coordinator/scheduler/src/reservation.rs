//! Reservations: particular seats, promised to a blocked job for when time limits will free them.
//!
//! Another job may use a reserved node if its own time limit ends first, or if it fits in what the
//! reserved job will leave over. Where the seats depend on jobs with no time limit there is no such
//! time, and the nodes are simply held. A node serves one reservation, so they never interact.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{ids::AttemptId, time::Timestamp},
    node::resources::Resources,
    policy::Placement,
};

use crate::{
    Scheduler,
    fleet::{Fleet, NodeIndex, Room, Seat},
    gang::Gang,
    queue::Entry,
    scoring::Scorer,
};

#[derive(Clone)]
pub(crate) struct Reservation {
    /// As it was when it earned this, and what its user then held.
    pub entry: Entry,
    pub held_then: Resources,
    /// It binds only its user's own jobs of lower priority, and promises nothing.
    pub is_private: bool,
    /// It was earned in the turn that its user's last reservation won, and wins no further turn.
    pub follows_on: bool,
    pub earned_at: Timestamp,
    /// When to look for better nodes.
    pub review_at: Timestamp,
    pub plan: Plan,
}

#[derive(Clone)]
pub(crate) struct Plan {
    /// When the seats are sure to be free. Without it, the nodes are held.
    pub at: Option<Timestamp>,
    pub seats: Vec<Seat>,
    /// Each node, with what is free there both now and beside the reserved job.
    pub spare: BTreeMap<NodeIndex, Option<Room>>,
    /// The sum of those nodes' versions when this was worked out.
    version: u64,
}

impl Plan {
    pub fn is_current(&self, fleet: &Fleet) -> bool {
        self.version == self.spare.keys().map(|&node| fleet.machines[node].version).sum::<u64>()
    }
}

/// Whether the rooms hold all the seats at once.
pub(crate) fn all_held<'a>(
    seats: &[Seat],
    room_of: impl Fn(NodeIndex) -> Option<&'a Room>,
) -> bool {
    let mut rooms: BTreeMap<NodeIndex, Room> = BTreeMap::new();
    seats.iter().all(|seat| {
        let room = rooms
            .entry(seat.node)
            .or_insert_with(|| room_of(seat.node).cloned().unwrap_or_default());
        room.holds(seat).then(|| room.take(seat)).is_some()
    })
}

/// The rooms of some nodes as time passes and jobs end.
struct Future<'a> {
    fleet: &'a Fleet,
    gang: &'a Gang,
    rooms: BTreeMap<NodeIndex, Room>,
    /// For each role, over all those rooms.
    slots: Vec<u64>,
}

impl Future<'_> {
    fn change(&mut self, node: NodeIndex, change: impl FnOnce(&mut Room)) {
        let mut count = |room: &Room, sign: i64| {
            for (total, slots) in self.slots.iter_mut().zip(self.gang.slots(self.fleet, node, room))
            {
                *total = total.saturating_add_signed(sign * i64::from(slots));
            }
        };
        let mut room =
            self.rooms.remove(&node).inspect(|room| count(room, -1)).unwrap_or_else(|| {
                // GPUs that are free already are made to look busy, so that they are left for backfill.
                let mut room = self.fleet.machines[node].room.clone();
                for gpu in &mut room.gpus {
                    gpu.busy = if gpu.free > 0 { 100 } else { 0 };
                }
                room
            });
        change(&mut room);
        count(&room, 1);
        self.rooms.insert(node, room);
    }
}

impl Scheduler {
    /// The first time at which the gang fits, as the given attempts end in turn, with the rooms then.
    /// `known` seats win a tie, and so a plan that is worked out again is never later.
    fn first_fit_in_time(
        &self,
        gang: &Gang,
        (nodes, is_usable): (&[NodeIndex], impl Fn(NodeIndex) -> bool),
        ends: impl Iterator<Item = (Timestamp, Option<AttemptId>)>,
        known: Option<&[Seat]>,
    ) -> Option<(Timestamp, Vec<Seat>, BTreeMap<NodeIndex, Room>)> {
        let fleet = &self.fleet;
        let mut future =
            Future { fleet, gang, rooms: BTreeMap::new(), slots: vec![0; gang.wants.len()] };
        for &node in nodes.iter().filter(|node| is_usable(**node)) {
            future.change(node, |_| {});
        }
        let mut scorer = Scorer::new(Some(Placement::BestFit), fleet, &self.mix.lessons);
        let mut ends = ends.peekable();
        while let Some((at, id)) = ends.next() {
            if let Some((_, attempt)) = id.and_then(|id| self.state.live_attempt(id))
                && !self.state.overlaps(attempt)
                && let Some(node) =
                    fleet.position(&attempt.grant.node).filter(|node| is_usable(*node))
            {
                future.change(node, |room| {
                    room.give_back(&attempt.grant, &fleet.machines[node].inventory)
                });
            }
            // Jobs that end together all add to what is spare. That matters only once nodes are chosen.
            let has_company = known.is_some() && ends.peek().is_some_and(|(next, _)| *next == at);
            if has_company || !gang.has_enough(&future.slots) {
                continue;
            }
            let known = known.filter(|seats| all_held(seats, |node| future.rooms.get(&node)));
            let rooms =
                || future.rooms.iter().map(|(node, room)| (*node, room)).collect::<Vec<_>>();
            if let Some(seats) =
                known.map(<[Seat]>::to_vec).or_else(|| gang.seat(&mut scorer, &rooms()))
            {
                return Some((at, seats, future.rooms));
            }
        }
        None
    }

    /// A plan on the usable nodes that will be ready first. A range is promised only its least size.
    pub(crate) fn plan(
        &self,
        now: Timestamp,
        gang: &Gang,
        promising: &[NodeIndex],
        is_usable: impl Fn(NodeIndex) -> bool,
    ) -> Option<Plan> {
        let ends = self.ends.in_order().map(|(at, id)| (at, Some(id)));
        let (_, seats, _) =
            self.first_fit_in_time(&gang.least(), (promising, is_usable), ends, None)?;
        Some(self.time_seats(now, gang, seats))
    }

    /// Works out, from time limits alone, when the gang can have these seats or others on their nodes.
    pub(crate) fn time_seats(&self, now: Timestamp, gang: &Gang, seats: Vec<Seat>) -> Plan {
        let machines = &self.fleet.machines;
        let nodes: Vec<NodeIndex> =
            seats.iter().map(|seat| seat.node).collect::<BTreeSet<_>>().into_iter().collect();
        let attempts = nodes.iter().flat_map(|&node| self.state.attempts_on(&machines[node].name));
        let ends: BTreeSet<_> = attempts
            .filter_map(|(job, attempt)| Some((job.latest_end(attempt)?, Some(attempt.id))))
            .collect();
        let is_usable = |node| nodes.binary_search(&node).is_ok();

        // The seats may be free already, and another reserved job may be served first.
        let ends = [(now, None)].into_iter().chain(ends);
        let timed = self.first_fit_in_time(gang, (&nodes, is_usable), ends, Some(&seats));
        let (at, seats, spare): (_, _, BTreeMap<_, _>) = match timed {
            Some((at, seats, mut rooms)) => {
                for seat in &seats {
                    rooms.entry(seat.node).and_modify(|room| room.take(seat));
                }
                let spare = seats.iter().map(|seat| {
                    (seat.node, Some(machines[seat.node].room.and(&rooms[&seat.node])))
                });
                let spare = spare.collect();
                (Some(at), seats, spare)
            }
            None => (None, seats, nodes.iter().map(|&node| (node, None)).collect()),
        };
        Plan { at, seats, version: spare.keys().map(|&node| machines[node].version).sum(), spare }
    }
}
