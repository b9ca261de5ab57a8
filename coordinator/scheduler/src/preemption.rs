//! Finds the least invested work whose going would let a job start, stops it, and claims its room.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    policy::Preempt,
};

use crate::{
    Scheduler,
    access::{Access, Leave},
    census::dominant,
    event::Event,
    fleet::{NodeIndex, Room, Seat, ungranted},
    gang::Gang,
    job::{Claim, Preemptor, Stop},
    pass::Pass,
    queue::{Entry, Lane},
    quota::Headroom,
    reservation::all_held,
    rules::Kind,
    victims::{Ground, Victims},
};

/// Beyond their grace period, for victims to be killed and reported.
pub(crate) const CLAIM_MARGIN: Seconds = Seconds::minutes(2);
const CLAIMS_PER_JOB: usize = 256;
/// A pass whose searches have looked at so many attempts makes no more, and nor does any for a while.
const MAX_EXAMINED: usize = 50_000;
const SEARCHES_REST: Seconds = Seconds(1);

/// The worst ground, and all that is invested.
type Cost = (Ground, u64);
type Taken = Vec<(usize, Ground)>;

struct Search<'a> {
    scheduler: &'a Scheduler,
    access: Access<'a>,
    gang: Gang,
    victims: Victims<'a>,
    taken: Taken,
    /// The nodes that it may use, as they would be with those gone.
    rooms: BTreeMap<NodeIndex, Room>,
    /// For each role, over all those rooms.
    slots: Vec<u64>,
    examined: usize,
}

impl Search<'_> {
    fn room(&self, node: NodeIndex) -> Room {
        let state = &self.scheduler.state;
        let machine = &self.scheduler.fleet.machines[node];
        let mut room = self
            .scheduler
            .host(&machine.name)
            .map(|host| ungranted(host, &machine.idle))
            .unwrap_or_default();
        let freed =
            state.ledger(&machine.name).attempts.iter().filter(|id| self.victims.is_freed(**id));
        for (_, attempt) in freed.filter_map(|id| state.live_attempt(*id)) {
            room.give_back(&attempt.grant, &machine.inventory);
        }
        for (_, grant) in state.claims_on(&machine.name) {
            room.withhold(grant, &machine.inventory);
        }
        for closing in self.access.closings(node).iter() {
            room.gpus[closing.gpu].free = 0;
        }
        room
    }

    fn set_room(&mut self, node: NodeIndex, room: Room) {
        for (room, sign) in [(Some(&room), 1), (self.rooms.get(&node), -1)] {
            let slots = room
                .into_iter()
                .flat_map(|room| self.gang.slots(&self.scheduler.fleet, node, room));
            for (total, slots) in self.slots.iter_mut().zip(slots) {
                *total = total.saturating_add_signed(sign * i64::from(slots))
            }
        }
        self.rooms.insert(node, room);
    }

    /// Those that may be taken, the cheapest first.
    fn candidates(&mut self, nodes: impl Iterator<Item = NodeIndex>) -> Vec<usize> {
        let scheduler = self.scheduler;
        let attempts = nodes
            .flat_map(|node| scheduler.state.attempts_on(&scheduler.fleet.machines[node].name));
        let mut found = BTreeSet::new();
        for (job, attempt) in attempts {
            self.examined += 1;
            if let Some(victim) =
                self.victims.of(job, attempt).filter(|victim| !self.victims.is_taken(*victim))
            {
                found.extend(self.victims.ground(victim).map(|ground| {
                    (ground, self.victims.all[victim].invested, Reverse(attempt.id), victim)
                }));
            }
        }
        found.into_iter().map(|(.., victim)| victim).collect()
    }

    /// Takes candidates until it is content, then gives back each that it can do without.
    fn take_until(
        &mut self,
        candidates: Vec<usize>,
        is_content: impl Fn(&Self) -> bool,
        helps: impl Fn(&Self, usize, Ground) -> bool,
    ) -> Taken {
        let mut taken = Vec::new();
        for victim in candidates {
            if is_content(self) {
                break;
            }
            if let Some(ground) = self
                .victims
                .ground(victim)
                .filter(|ground| !self.victims.is_taken(victim) && helps(self, victim, *ground))
            {
                self.victims.set_taken(victim, true);
                taken.push((victim, ground));
            }
        }
        if is_content(self) { self.reprieve(taken, is_content) } else { taken }
    }

    fn reprieve(&mut self, mut taken: Taken, is_content: impl Fn(&Self) -> bool) -> Taken {
        taken.sort_by_key(|&(victim, ground)| Reverse((ground, self.victims.all[victim].invested)));
        taken.retain(|&(victim, _)| {
            self.victims.set_taken(victim, false);
            let is_needed = !is_content(self);
            if is_needed {
                self.victims.set_taken(victim, true);
            }
            is_needed
        });
        taken
    }

    /// The cheapest way to seat one more of the tasks that are short, on this node. It takes nothing.
    fn offer(&mut self, node: NodeIndex) -> Option<(Cost, Taken)> {
        let fleet = &self.scheduler.fleet;
        let has_enough = self.gang.has_enough(&self.slots);
        let is_short: Vec<_> = self
            .gang
            .wants
            .iter()
            .zip(&self.slots)
            .map(|(want, slots)| has_enough || *slots < want.demand.replicas.into())
            .collect();
        let before = Vec::from_iter(self.gang.slots(fleet, node, self.rooms.get(&node)?));
        let gains = |search: &Self| {
            let room = search.room(node);
            let mut slots = search.gang.slots(fleet, node, &room).enumerate();
            slots.any(|(role, slots)| is_short[role] && slots > before[role])
        };
        let candidates = Some(self.candidates([node].into_iter())).filter(|all| !all.is_empty())?;
        let taken = self.take_until(candidates, gains, |_, _, _| true);
        let has_gained = gains(self);
        for (victim, _) in taken.iter() {
            self.victims.set_taken(*victim, false);
        }
        let invested = taken
            .iter()
            .map(|(victim, _)| self.victims.all[*victim].invested)
            .fold(0, u64::saturating_add);
        has_gained.then_some(((taken.iter().map(|(_, ground)| *ground).max()?, invested), taken))
    }

    fn find_seats(&mut self) -> Option<Vec<Seat>> {
        let mut offers = BinaryHeap::new();
        let mut changed: BTreeSet<_> = self.rooms.keys().copied().collect();
        loop {
            if self.gang.has_enough(&self.slots) {
                let rooms: Vec<_> = self.rooms.iter().map(|(node, room)| (*node, room)).collect();
                if let Some(seats) = self.gang.seat(&mut self.scheduler.scorer(), &rooms) {
                    return Some(seats);
                }
            }
            offers.extend(
                changed.into_iter().filter_map(|node| Some(Reverse((self.offer(node)?.0, node)))),
            );
            let Reverse((promised, node)) = offers.pop()?;
            changed = BTreeSet::new();
            // What has been taken since may have used up the ground for this offer.
            let Some((cost, taken)) = self.offer(node) else { continue };
            if cost > promised {
                offers.push(Reverse((cost, node)));
                continue;
            }
            for &(victim, _) in &taken {
                self.victims.set_taken(victim, true);
                let nodes = self.victims.all[victim]
                    .attempts
                    .iter()
                    .filter_map(|(attempt, _)| self.scheduler.fleet.position(&attempt.grant.node));
                changed.extend(nodes.filter(|node| self.rooms.contains_key(node)));
            }
            self.taken.extend(taken);
            for &node in changed.iter() {
                self.set_room(node, self.room(node));
            }
        }
    }

    fn headroom_after(&self, before: &Headroom) -> Headroom {
        let mut headroom = before.clone();
        for (payer, attempt) in self.victims.freed() {
            headroom.release(payer, attempt.grant.resources());
        }
        headroom
    }

    fn run(&mut self, now: Timestamp, headroom: &Headroom) -> Option<Vec<Seat>> {
        let fleet = &self.scheduler.fleet;
        let seats = self.find_seats()?;
        let charge = fleet.charge(&seats);
        let is_in_quota = |search: &Self| {
            headroom.is_unlimited() || search.headroom_after(headroom).allows(charge)
        };
        if !is_in_quota(self) {
            let candidates = self.candidates(0..fleet.machines.len());
            let taken = self.take_until(candidates, is_in_quota, |search, victim, ground| {
                let victim = &search.victims.all[victim];
                let held =
                    victim.attempts.iter().map(|(attempt, _)| attempt.grant.resources()).sum();
                ground != Ground::Move
                    && search.headroom_after(headroom).is_filled_by(victim.payer, held, charge)
            });
            self.taken.extend(taken);
        }
        let is_content = |search: &Self| {
            let rooms: BTreeMap<_, _> =
                seats.iter().map(|seat| (seat.node, search.room(seat.node))).collect();
            all_held(&seats, |node| rooms.get(&node)) && is_in_quota(search)
        };
        let taken = std::mem::take(&mut self.taken);
        self.taken = self.reprieve(taken, is_content);
        (is_content(self) && !self.taken.is_empty() && self.can_move(now, &seats)).then_some(seats)
    }

    /// Whether all that are only moved find other room.
    fn can_move(&self, now: Timestamp, seats: &[Seat]) -> bool {
        let scheduler = self.scheduler;
        let mut used = BTreeMap::<NodeIndex, Room>::new();
        let mut moved = self
            .taken
            .iter()
            .filter(|(_, ground)| *ground == Ground::Move)
            .map(|(victim, _)| &self.victims.all[*victim]);
        moved.all(|victim| {
            let shape = scheduler.shape_of(victim.job, victim.unit.is_some());
            let access = scheduler.access(now, &shape, Leave::default());
            let elsewhere = (0..scheduler.fleet.machines.len())
                .filter(|node| seats.iter().all(|seat| seat.node != *node));
            let rooms: Vec<_> = access
                .rooms(elsewhere)
                .into_iter()
                .map(|(node, room)| (node, used.get(&node).unwrap_or(room)))
                .collect();
            let Some(found) = Gang::new(&shape, &scheduler.fleet.kinds)
                .least()
                .seat(&mut scheduler.scorer(), &rooms)
            else {
                return false;
            };
            for seat in found {
                used.entry(seat.node)
                    .or_insert_with(|| access.room(seat.node).cloned().unwrap_or_default())
                    .take(&seat);
            }
            true
        })
    }
}

impl Scheduler {
    /// A cheap test that spares most jobs a search.
    fn may_find_victims(&self, entry: &Entry) -> bool {
        let account = entry.payer.account;
        let preempt = self.rules.policy.preempt;
        let displaces = self
            .books
            .groups
            .iter()
            .rev()
            .take_while(|(group, _)| group.tier() > account.group.tier())
            .any(|(group, tally)| {
                tally.running_jobs > 0
                    && (group.kind == Kind::Opportunistic || preempt >= Preempt::Priority)
            });
        let by_share = || {
            let own = self.books.accounts.get(&account).copied().unwrap_or_default();
            own.elastic_jobs > 0
                || !self.verdicts.entitlements.of(account).is_reached(own.held, entry.ask)
        };
        account.group.kind == Kind::Regular
            && (displaces || (preempt == Preempt::Share && by_share()))
    }

    fn search<'a>(
        &'a self,
        now: Timestamp,
        entry: &Entry,
        lane: &Lane,
        access: Access<'a>,
    ) -> Search<'a> {
        let gang = lane.gang.least();
        let machines = &self.fleet.machines;
        let suits = |node: &NodeIndex| {
            gang.slots(&self.fleet, *node, &machines[*node].idle).any(|slots| slots > 0)
        };
        let nodes: Vec<_> = (0..machines.len())
            .filter(|&node| access.enters(node) && access.bound_by(node).is_none())
            .filter(suits)
            .collect();
        // Moving work only helps where enough is free, and scattered.
        let free_gpus: i64 = machines
            .iter()
            .filter(|machine| machine.open)
            .map(|machine| machine.room.free_gpus())
            .sum();
        let may_move = free_gpus >= entry.ask.gpus.0.cast_signed() && self.is_within_share(entry);
        let tasks = self
            .state
            .job(entry.job())
            .filter(|_| may_move)
            .map(|job| self.task_shares(&job.accepted.spec));
        let largest = tasks
            .iter()
            .flat_map(|tasks| lane.shape.pick(tasks))
            .map(|task| dominant(*task, self.census.total()));
        let victims = Victims::new(self, now, *entry, largest.fold(0.0, f64::max));
        let slots = vec![0; gang.wants.len()];
        let mut search = Search {
            scheduler: self,
            access,
            gang,
            victims,
            taken: Vec::new(),
            rooms: BTreeMap::new(),
            slots,
            examined: nodes.len(),
        };
        for node in nodes {
            search.set_room(node, access.lasting_room(node).clone());
        }
        search
    }

    /// Whether it has claimed room. Nothing is stopped unless that lets the whole unit start.
    pub(crate) fn try_to_preempt(
        &mut self,
        now: Timestamp,
        entry: &Entry,
        pass: &mut Pass,
    ) -> bool {
        let id = entry.job();
        if !self.may_find_victims(entry) || !self.is_possible(entry.lane) {
            return false;
        }
        if pass.examined > MAX_EXAMINED {
            pass.examined = 0;
            self.searches_rest_until = now + SEARCHES_REST;
        }
        if self.searches_rest_until > now {
            pass.wake_by(self.searches_rest_until);
            return false;
        }
        let least = self.least_charge(entry.lane);
        let leave = self.leave(now, entry);
        let headroom = self.headroom_of(entry, leave);
        let has_few_claims =
            self.state.job(id).is_some_and(|job| job.claims.len() < CLAIMS_PER_JOB);
        let Some(lane) =
            self.queue.lane(entry.lane).filter(|_| has_few_claims && headroom.could_allow(least))
        else {
            return false;
        };
        let mut search = self.search(now, entry, lane, self.access(now, &lane.shape, leave));
        let seats = search.run(now, &headroom);
        pass.examined += search.examined;
        let Some(seats) = seats else {
            if let Some(at) = search.victims.wake_at {
                pass.wake_by(at);
            }
            return false;
        };
        let victims = search.taken.iter().map(|(victim, _)| &search.victims.all[*victim]);
        let grace = victims.clone().map(|victim| victim.job.grace()).max().unwrap_or_default();
        // Sorted, a gang comes before the tasks that go with it.
        let units: BTreeSet<_> = victims.map(|victim| (victim.job.id, victim.unit)).collect();
        let jobs = units.iter().map(|(job, _)| *job).collect::<BTreeSet<_>>().into_iter().collect();
        let claim = Claim {
            grants: self.grants(lane, &seats),
            victims: jobs,
            until: now + grace + CLAIM_MARGIN,
        };
        for (job, task) in units {
            if self.state.attempts_of(job, task).any(|attempt| attempt.is_staying()) {
                self.decide(
                    now,
                    Event::StopRequested { job, task, stop: Stop::Preempt(Preemptor::Job(id)) },
                );
            }
        }
        self.give_up_reservation(entry);
        self.decide(now, Event::RoomClaimed { job: id, claim });
        self.retime_reservations(now);
        true
    }
}
