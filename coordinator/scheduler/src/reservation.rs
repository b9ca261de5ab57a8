//! Reservations: particular seats, promised to a blocked job for when time limits will free them.
//!
//! Another job may use a reserved node if its own time limit ends first, or if it fits in what the
//! reserved job will leave over. Where the seats depend on jobs with no time limit there is no such
//! time, and the nodes are simply held. A node serves one reservation, so they never interact.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{ids::JobId, time::Timestamp};

use crate::{
    Scheduler,
    fleet::{Fleet, NodeIndex, Room, Seat},
    gang::{Gang, Shape},
    policy::Placement,
    scoring::Scorer,
};

#[derive(Clone)]
pub(crate) struct Reservation {
    pub job: JobId,
    pub priority: i32,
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

/// What one job may use of the fleet, given the reservations.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    fleet: &'a Fleet,
    reservations: &'a [Reservation],
    job: JobId,
    priority: i32,
    latest_end: Option<Timestamp>,
}

impl<'a> Access<'a> {
    pub fn new(
        fleet: &'a Fleet,
        reservations: &'a [Reservation],
        job: JobId,
        shape: &Shape,
        now: Timestamp,
    ) -> Self {
        let latest_end = shape.longest.map(|longest| now + longest);
        Self { fleet, reservations, job, priority: shape.priority, latest_end }
    }

    /// The reservation that the job could delay on this node. Only a higher priority may do that.
    pub fn bound_by(self, node: NodeIndex) -> Option<&'a Reservation> {
        self.reservations.iter().find(|reservation| {
            let is_over_in_time =
                self.latest_end.zip(reservation.plan.at).is_some_and(|(end, at)| end <= at);
            (reservation.job != self.job
                && reservation.priority >= self.priority
                && !is_over_in_time)
                && reservation.plan.spare.contains_key(&node)
        })
    }

    pub fn room(self, node: NodeIndex) -> Option<&'a Room> {
        let machine = self.fleet.machines.get(node).filter(|machine| machine.open)?;
        match self.bound_by(node) {
            Some(reservation) => reservation.plan.spare.get(&node)?.as_ref(),
            None => Some(&machine.room),
        }
    }

    pub fn rooms(self, nodes: impl IntoIterator<Item = NodeIndex>) -> Vec<(NodeIndex, &'a Room)> {
        nodes.into_iter().filter_map(|node| Some((node, self.room(node)?))).collect()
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
                room.gpus.iter_mut().for_each(|gpu| gpu.busy = if gpu.free > 0 { 100 } else { 0 });
                room
            });
        change(&mut room);
        count(&room, 1);
        self.rooms.insert(node, room);
    }
}

impl Scheduler {
    /// The first time at which the gang fits, as the given jobs end in turn, with the rooms then.
    /// `known` seats win a tie, and so a plan that is worked out again is never later.
    fn first_fit_in_time(
        &self,
        gang: &Gang,
        (nodes, is_usable): (&[NodeIndex], impl Fn(NodeIndex) -> bool),
        ends: impl Iterator<Item = (Timestamp, JobId)>,
        known: Option<&[Seat]>,
    ) -> Option<(Timestamp, Vec<Seat>, BTreeMap<NodeIndex, Room>)> {
        let fleet = &self.fleet;
        let mut future =
            Future { fleet, gang, rooms: BTreeMap::new(), slots: vec![0; gang.wants.len()] };
        nodes.iter().filter(|node| is_usable(**node)).for_each(|&node| future.change(node, |_| {}));
        let mut scorer = Scorer::new(Some(Placement::BestFit), fleet, &self.mix.lessons);
        let mut ends = ends.peekable();
        while let Some((at, job)) = ends.next() {
            for attempt in self.state.job(job).into_iter().flat_map(|job| job.live_attempts()) {
                if let Some(node) =
                    fleet.position(&attempt.grant.node).filter(|node| is_usable(*node))
                {
                    future.change(node, |room| {
                        room.give_back(&attempt.grant, &fleet.machines[node].inventory)
                    });
                }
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

    /// A plan on the nodes that will be ready first, among those that no other job has reserved.
    pub(crate) fn plan(
        &self,
        now: Timestamp,
        job: JobId,
        gang: &Gang,
        promising: &[NodeIndex],
    ) -> Option<Plan> {
        let is_usable = |node| self.is_unreserved(node, job);
        // A range is promised only its least size.
        let mut least = gang.clone();
        least.wants.iter_mut().for_each(|want| want.demand.max_replicas = want.demand.replicas);
        let (_, seats, _) =
            self.first_fit_in_time(&least, (promising, is_usable), self.ends.in_order(), None)?;
        Some(self.time_seats(now, gang, seats))
    }

    pub(crate) fn is_unreserved(&self, node: NodeIndex, but_for: JobId) -> bool {
        let has_it =
            |other: &Reservation| other.job != but_for && other.plan.spare.contains_key(&node);
        self.fleet.machines[node].open && !self.reservations.iter().any(has_it)
    }

    /// Works out, from time limits alone, when the gang can have these seats or others on their nodes.
    pub(crate) fn time_seats(&self, now: Timestamp, gang: &Gang, seats: Vec<Seat>) -> Plan {
        let machines = &self.fleet.machines;
        let nodes: Vec<NodeIndex> =
            BTreeSet::from_iter(seats.iter().map(|seat| seat.node)).into_iter().collect();
        let attempts =
            nodes.iter().flat_map(|&node| &self.state.ledger(&machines[node].name).attempts);
        let jobs: BTreeSet<JobId> = attempts.map(|attempt| attempt.job).collect();
        let ends: BTreeSet<_> = jobs
            .into_iter()
            .filter_map(|id| Some((self.state.job(id)?.latest_end()?, id)))
            .collect();
        let is_usable = |node| nodes.binary_search(&node).is_ok();

        // The seats may be free already, and another reserved job may be served first.
        let ends = [(now, JobId::NONE)].into_iter().chain(ends);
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
