//! Seats all of a job's tasks, or none. It works on copies, so a failure leaves nothing to undo.

use std::{borrow::Cow, collections::BTreeMap};

use remuda_common::{
    base::units::Seconds,
    job::spec::{Demand, JobSpec, Locality},
    node::{inventory::Gpu, resources::Resources},
};

use crate::{
    fleet::{Fleet, NodeIndex, Room, Seat},
    job::Job,
    rules::{Rules, Scope},
    scoring::{Cost, Scorer},
    want::Want,
};

/// Everything about a job that decides whether it can start. Jobs of one shape share their fate.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub roles: Vec<Demand>,
    pub locality: Locality,
    /// Their positions in the job.
    pub positions: Vec<usize>,
    pub scope: Scope,
    /// Its time limit and its grace period.
    pub longest: Option<Seconds>,
    /// For a job that a booking of a higher class priority may evict: its own class priority, and the
    /// least time for which it is worth starting.
    pub yields: Option<(i32, Seconds)>,
}

impl Shape {
    /// Of the job's gang, or else of one more task of its growing role.
    pub fn of(job: &Job, is_alone: bool, rules: &Rules) -> Self {
        let spec = &job.accepted.spec;
        match spec.growing_role().filter(|_| is_alone) {
            Some((position, role)) => Self::new(
                spec,
                vec![position],
                vec![Demand { replicas: 1, max_replicas: 1, ..role.demand() }],
                rules,
            ),
            None => Self::of_stage(spec, job.stage, rules),
        }
    }

    pub fn of_stage(spec: &JobSpec, stage: u32, rules: &Rules) -> Self {
        let positions = spec.roles_of_stage(stage);
        let roles = positions.iter().map(|position| spec.roles[*position].demand()).collect();
        Self::new(spec, positions, roles, rules)
    }

    /// Of all the job's roles, those that this is of.
    pub fn pick<'a, T>(&'a self, of_roles: &'a [T]) -> impl Iterator<Item = &'a T> {
        self.positions.iter().map(|position| &of_roles[*position])
    }

    fn new(spec: &JobSpec, positions: Vec<usize>, roles: Vec<Demand>, rules: &Rules) -> Self {
        let min_run = if spec.opportunistic { Seconds(0) } else { rules.policy.min_run };
        Self {
            roles,
            locality: spec.locality,
            positions,
            scope: rules.scope_of(spec),
            longest: spec.time_limit.map(|limit| Seconds(limit.0 + spec.grace.0)),
            yields: rules
                .yields_above(spec)
                .map(|priority| (priority, Seconds(min_run.0 + spec.grace.0))),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Gang {
    pub wants: Vec<Want>,
    locality: Locality,
}

impl Gang {
    pub fn new(shape: &Shape, kinds: &[Gpu]) -> Self {
        let wants = shape
            .roles
            .iter()
            .map(|demand| Want { scope: shape.scope.clone(), ..Want::new(demand.clone(), kinds) });
        Self { wants: wants.collect(), locality: shape.locality }
    }

    /// For each role, how many of its tasks this room would hold if it had it to itself.
    pub fn slots<'a>(
        &'a self,
        fleet: &'a Fleet,
        node: NodeIndex,
        room: &'a Room,
    ) -> impl Iterator<Item = u32> + 'a {
        self.wants.iter().map(move |want| want.slots(&fleet.machines[node], room).unwrap_or(0))
    }

    /// All the nodes that have room for one of its tasks now, and maybe more, in order.
    pub fn candidates(&self, fleet: &Fleet) -> Vec<NodeIndex> {
        if self.wants.iter().all(|want| want.devices > 0) {
            fleet.with_free_gpus.iter().copied().collect()
        } else {
            (0..fleet.machines.len()).collect()
        }
    }

    pub fn has_enough(&self, slots: &[u64]) -> bool {
        self.wants.iter().zip(slots).all(|(want, slots)| *slots >= want.demand.replicas.into())
    }

    /// The least that its tasks could be charged, on the nodes that could hold them.
    pub fn least_charge(&self, fleet: &Fleet) -> Resources {
        let of_role = |want: &Want| {
            let suitable =
                fleet.machines.iter().filter(|machine| want.slots(machine, &machine.idle).is_ok());
            let least =
                suitable.map(|machine| want.charge(machine)).reduce(|a, b| a.combine(b, u64::min));
            least.unwrap_or_default().times(want.demand.replicas)
        };
        self.wants.iter().map(of_role).sum()
    }

    /// The same, with each range fixed at its least size.
    #[must_use]
    pub fn least(&self) -> Self {
        let mut least = self.clone();
        for want in &mut least.wants {
            want.demand.max_replicas = want.demand.replicas;
        }
        least
    }

    /// Seats in the order of the roles.
    pub fn seat(&self, scorer: &mut Scorer<'_>, rooms: &[(NodeIndex, &Room)]) -> Option<Vec<Seat>> {
        let found = self.seat_with(scorer, rooms, self.locality);
        // One role can take what only another could have used. The second try is the one that
        // admission makes, so a job that was admitted always starts on an idle cluster.
        let again = || self.seat_with(&mut scorer.first_fit(), rooms, Locality::Any);
        found.or_else(|| (self.wants.len() > 1).then(again)?)
    }

    /// Whether it could be seated at all. For one role this stops at the first rooms that will do.
    pub fn fits<'a>(
        &self,
        scorer: &Scorer<'_>,
        rooms: impl Iterator<Item = (NodeIndex, Cow<'a, Room>)>,
    ) -> bool {
        if let [want] = &self.wants[..] {
            let slots = rooms
                .filter_map(|(node, room)| want.slots(&scorer.fleet.machines[node], &room).ok());
            let mut sums = slots.scan(0, |sum, slots| {
                *sum += slots;
                Some(*sum)
            });
            return sums.any(|sum| sum >= want.demand.replicas);
        }
        let rooms: Vec<_> = rooms.collect();
        let rooms: Vec<_> = rooms.iter().map(|(node, room)| (*node, room.as_ref())).collect();
        self.seat_with(&mut scorer.first_fit(), &rooms, Locality::Any).is_some()
    }

    fn seat_with(
        &self,
        scorer: &mut Scorer<'_>,
        rooms: &[(NodeIndex, &Room)],
        locality: Locality,
    ) -> Option<Vec<Seat>> {
        let fleet = scorer.fleet;
        let mut seating = Seating {
            rooms: rooms.iter().map(|&(node, room)| (node, Cow::Borrowed(room))).collect(),
            on_node: vec![0; rooms.len()],
            in_rack: vec![0; fleet.racks()],
            seats: Vec::new(),
            locality,
        };
        // The role with the least choice goes first.
        let mut roles: Vec<usize> = (0..self.wants.len()).collect();
        if roles.len() > 1 {
            roles.sort_by_cached_key(|&role| {
                let want = &self.wants[role];
                let slots = rooms
                    .iter()
                    .filter_map(|(node, room)| want.slots(&fleet.machines[*node], room).ok());
                slots.map(u64::from).sum::<u64>() * 1000 / u64::from(want.demand.replicas)
            });
        }
        for &role in &roles {
            let want = &self.wants[role];
            if seating.add(scorer, role, want, want.demand.replicas) < want.demand.replicas {
                return None;
            }
        }
        for &role in &roles {
            let want = &self.wants[role];
            seating.add(scorer, role, want, want.demand.max_replicas - want.demand.replicas);
        }
        seating.seats.sort_by_key(|seat| (seat.role, seat.node));
        Some(seating.seats)
    }
}

struct Seating<'a> {
    rooms: Vec<(NodeIndex, Cow<'a, Room>)>,
    /// The job's tasks so far, by position in `rooms` and by rack.
    on_node: Vec<u32>,
    in_rack: Vec<u32>,
    seats: Vec<Seat>,
    locality: Locality,
}

struct Offer {
    position: usize,
    rack: usize,
    slots: u32,
    cost: Cost,
}

impl Seating<'_> {
    /// Seats up to `count` more tasks of a role, and says how many it did.
    fn add(&mut self, scorer: &mut Scorer<'_>, role: usize, want: &Want, count: u32) -> u32 {
        if count == 0 {
            return 0;
        }
        let mut offers: Vec<Offer> = (0..self.rooms.len())
            .filter_map(|position| self.offer(scorer, role, want, position))
            .collect();
        let mut rack_slots: BTreeMap<usize, u32> = BTreeMap::new();
        for offer in offers.iter().filter(|_| count > 1 && self.locality == Locality::Pack) {
            *rack_slots.entry(offer.rack).or_default() += offer.slots;
        }
        for left in (1..=count).rev() {
            let nearness = |offer: &Offer| {
                let on_node = self.on_node[offer.position];
                let in_rack = self.in_rack[offer.rack];
                let rack_short =
                    rack_slots.get(&offer.rack).map_or(0, |slots| left.saturating_sub(*slots));
                match self.locality {
                    Locality::Pack => [
                        (on_node == 0).into(),
                        (in_rack == 0).into(),
                        rack_short,
                        left.saturating_sub(offer.slots),
                    ],
                    Locality::Spread => [in_rack, on_node, 0, 0],
                    Locality::Any => [0; 4],
                }
            };
            let best = (0..offers.len()).min_by_key(|&at| (nearness(&offers[at]), offers[at].cost));
            let Some(best) = best else { return count - left };
            let Offer { position, rack, .. } = offers[best];
            let (node, room) = &mut self.rooms[position];
            let seat = scorer.seat(role, want, *node, room);
            room.to_mut().take(&seat);
            self.seats.push(seat);
            self.on_node[position] += 1;
            self.in_rack[rack] += 1;
            rack_slots.entry(rack).and_modify(|slots| *slots = slots.saturating_sub(1));
            match self.offer(scorer, role, want, position) {
                Some(offer) => offers[best] = offer,
                None => drop(offers.remove(best)),
            }
        }
        count
    }

    fn offer(
        &self,
        scorer: &mut Scorer<'_>,
        role: usize,
        want: &Want,
        position: usize,
    ) -> Option<Offer> {
        let (node, room) = &self.rooms[position];
        let machine = &scorer.fleet.machines[*node];
        let has_one = || self.seats.iter().any(|seat| seat.role == role && seat.node == *node);
        if want.demand.one_per_node && self.on_node[position] > 0 && has_one() {
            return None;
        }
        let slots = want.slots(machine, room).ok()?;
        Some(Offer { position, rack: machine.rack, slots, cost: scorer.cost(want, machine, room) })
    }
}
