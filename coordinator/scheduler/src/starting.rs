//! Starts one unit of a job, if its quotas and the nodes allow.

use std::collections::{BTreeMap, VecDeque};

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    node::resources::Resources,
    policy::Choice,
};

use crate::{
    Scheduler, State,
    access::{Access, Leave},
    event::{Event, Grant},
    fleet::{NodeIndex, Room, Seat, ungranted},
    pass::Pass,
    queue::{Entry, Lane, LaneId},
    quota::{Headroom, Hold},
    reservation::all_held,
    scoring::{Scorer, Taste},
};

const MAX_TURN: Seconds = Seconds::days(1);
const LIKENESSES_KEPT: usize = 8;

pub(crate) enum Block {
    Quota,
    Room,
}

pub(crate) fn taste_of(state: &State, entry: &Entry, placements: u64) -> Taste {
    let policy = &state.policy().scores;
    Taste {
        cacheable: state.job(entry.job()).map(|job| job.accepted.cacheable()).unwrap_or_default(),
        for_each_cached: policy.cached,
        lot: (policy.choice == Choice::WeightedRandom).then_some(placements),
    }
}

/// Of nodes that are alike, a single task would take the first. On a large cluster that leaves few.
fn rooms_to_compare<'a>(
    lane: &Lane,
    access: Access<'a>,
    Scorer { fleet, taste, .. }: &Scorer<'_>,
) -> Vec<(NodeIndex, &'a Room)> {
    let want = match &lane.gang.wants[..] {
        [want] if want.demand.max_replicas == 1 && taste.lot.is_none() => want,
        _ => return access.rooms(lane.promising_nodes()),
    };
    let mut seen = VecDeque::with_capacity(LIKENESSES_KEPT);
    let is_new = |&node: &NodeIndex| {
        let machine = &fleet.machines[node];
        if access.bound_by(node).is_some() || !machine.closings.is_empty() {
            return true;
        }
        let likeness = (machine.likeness, machine.score, machine.has_of(&taste.cacheable));
        if seen.contains(&likeness) {
            return false;
        }
        let has_slot = access.enters(node) && want.slots(machine, &machine.room).is_ok();
        if has_slot {
            seen.truncate(LIKENESSES_KEPT - 1);
            seen.push_front(likeness);
        }
        has_slot
    };
    access.rooms(lane.promising_nodes().into_iter().filter(is_new))
}

impl Scheduler {
    pub(crate) fn least_charge(&mut self, lane: LaneId) -> Resources {
        let fleet = &self.fleet;
        let Some(lane) = self.queue.current_lane(lane, fleet) else { return Resources::default() };
        lane.least.take_if(|(layout, _)| *layout != fleet.layout);
        lane.least.get_or_insert_with(|| (fleet.layout, lane.gang.least_charge(fleet))).1
    }

    /// Less what is held for other jobs that have waited.
    pub(crate) fn headroom_of(&self, entry: &Entry, leave: Leave) -> Headroom {
        let mut headroom = self.headroom(entry.payer);
        if headroom.is_unlimited() {
            return headroom;
        }
        if let Some(job) = self.state.job(entry.job()).filter(|_| !entry.is_listed) {
            headroom.release(entry.payer, job.claimed());
        }
        // Reservations were made within the quotas, and so need not heed each other or a later hold.
        if self.reservations.iter().any(|held| held.entry.job() == entry.job() && !held.is_private)
        {
            return headroom;
        }
        let reserved = leave.binding(&self.reservations).map(|held| Hold {
            job: held.entry.job(),
            payer: held.entry.payer,
            amount: self.fleet.charge(&held.plan.seats),
            only: None,
        });
        // A job heeds no hold that is later than its own, or two could wait for each other.
        let earlier =
            self.verdicts.holds.iter().copied().take_while(|hold| hold.job != entry.job());
        for hold in reserved.chain(
            earlier.filter(|hold| hold.payer.account.group.tier() <= entry.line.group.tier()),
        ) {
            headroom.promise(hold);
        }
        headroom
    }

    pub(crate) fn try_to_start(
        &mut self,
        now: Timestamp,
        entry: &Entry,
        pass: &mut Pass,
    ) -> Result<(), Block> {
        let grants = self.grants_now(now, entry, pass)?;
        self.place(now, entry, grants);
        Ok(())
    }

    pub(crate) fn lacks_only_room(
        &mut self,
        now: Timestamp,
        entry: &Entry,
        pass: &mut Pass,
    ) -> bool {
        matches!(self.grants_now(now, entry, pass), Err(Block::Room))
    }

    fn grants_now(
        &mut self,
        now: Timestamp,
        entry: &Entry,
        pass: &mut Pass,
    ) -> Result<Vec<Grant>, Block> {
        let leave = self.leave(now, entry);
        let headroom = self.headroom_of(entry, leave);
        if !headroom.is_unlimited() && !headroom.allows(self.least_charge(entry.lane)) {
            return Err(Block::Quota);
        }
        let seats = self.seats_now(now, entry, leave, pass).ok_or(Block::Room)?;
        let lane = self.queue.lane(entry.lane).ok_or(Block::Room)?;
        let seats = self
            .fit_quota(lane, self.access(now, &lane.shape, leave), seats, &headroom)
            .ok_or(Block::Room)?;
        Ok(self.grants(lane, &seats))
    }

    pub(crate) fn grants(&self, lane: &Lane, seats: &[Seat]) -> Vec<Grant> {
        seats
            .iter()
            .map(|seat| self.fleet.machines[seat.node].grant(seat, lane.shape.positions[seat.role]))
            .collect()
    }

    pub(crate) fn scorer(&self) -> Scorer<'_> {
        Scorer::new(Some(self.rules.policy.placement), &self.fleet, &self.mix.lessons)
    }

    pub(crate) fn place(&mut self, now: Timestamp, entry: &Entry, mut grants: Vec<Grant>) {
        let job = entry.job();
        let Some((task, _)) = self.state.job(job).and_then(|job| job.waiting_units()) else {
            self.invariant_errors.push(crate::InvariantError::NothingToPlace(job));
            return;
        };
        // A job that is larger than its share would be preempted as soon as its long wait was over.
        let own = self.reservations.iter().find(|held| held.entry.job() == job && !held.is_private);
        let account = entry.payer.account;
        let floors = &self.verdicts.floors;
        let turn_ends_at = own.and_then(|own| {
            if own.follows_on {
                floors.get(&account).copied()
            } else {
                Some(now + now.since(own.earned_at).min(MAX_TURN.duration()))
            }
        });
        let sheltered_until = turn_ends_at.filter(|_| !self.is_within_share(entry));
        let outlasts_the_job = |until: &Timestamp| *until > now + entry.standing.expected_run;
        self.verdicts
            .floors
            .extend(turn_ends_at.filter(outlasts_the_job).map(|until| (account, until)));
        self.trace_choice(now, entry);
        let taste = taste_of(&self.state, entry, self.placements);
        for grant in grants.iter_mut().filter(|_| !taste.cacheable.is_empty()) {
            let has = self
                .fleet
                .position(&grant.node)
                .map_or(0, |node| self.fleet.machines[node].has_of(&taste.cacheable));
            grant.score.cached = taste.for_each_cached.times(has.into());
        }
        self.placements = self.placements.wrapping_add(1);
        self.give_up_reservation(entry);
        // A gang that has found other room must not leave its claim to one task that it grows by.
        while task.is_none() && self.state.job(job).is_some_and(|job| !job.claims.is_empty()) {
            self.decide(now, Event::ClaimDropped { job, position: 0 });
        }
        let ports = self.ports_for(job, &grants);
        self.decide(now, Event::JobPlaced { at: now, job, task, grants, ports, sheltered_until });
        self.retime_reservations(now);
    }

    pub(crate) fn give_up_reservation(&mut self, entry: &Entry) {
        let before = self.reservations.len();
        self.reservations.retain(|held| held.entry.job() != entry.job());
        self.verdicts.holds.retain(|hold| hold.job != entry.job());
        self.sweep += u64::from(self.reservations.len() < before);
    }

    fn seats_now(
        &mut self,
        now: Timestamp,
        entry: &Entry,
        leave: Leave,
        pass: &mut Pass,
    ) -> Option<Vec<Seat>> {
        let lane = self.queue.current_lane(entry.lane, &self.fleet)?;
        let failed_with =
            lane.failed.filter(|(sweep, _)| *sweep == self.sweep).map(|(_, leave)| leave);
        if failed_with.is_some_and(|failed| leave.is_within(failed)) {
            return None;
        }
        let access = Access::new(&self.fleet, &self.reservations, leave, &lane.shape, now);
        // Seating is greedy, and may miss an arrangement that the job's reservation has found.
        let reserved = || {
            let seats =
                &self.reservations.iter().find(|own| own.entry.job() == entry.job())?.plan.seats;
            all_held(seats, |node| access.room(node)).then(|| seats.clone())
        };
        let seats = lane.has_slots(&self.fleet, |node| access.room(node)).then(|| {
            let mut scorer =
                Scorer::new(Some(self.rules.policy.placement), &self.fleet, &self.mix.lessons);
            scorer.taste = taste_of(&self.state, entry, self.placements);
            let rooms = rooms_to_compare(lane, access, &scorer);
            lane.gang.seat(&mut scorer, &rooms).or_else(reserved)
        });
        if !matches!(seats, Some(Some(_))) {
            lane.failed = Some((self.sweep, leave));
            let so_far = if pass.failed_lanes.0 == self.sweep { pass.failed_lanes.1 } else { 0 };
            pass.failed_lanes =
                (self.sweep, so_far + usize::from(failed_with.is_none() && entry.is_listed));
        }
        seats.flatten()
    }

    /// Cuts a range down to its quota, or else tries the nodes on which it is charged less.
    fn fit_quota(
        &self,
        lane: &Lane,
        access: Access<'_>,
        mut seats: Vec<Seat>,
        headroom: &Headroom,
    ) -> Option<Vec<Seat>> {
        let wants = &lane.gang.wants;
        let mut charge = self.fleet.charge(&seats);
        while !headroom.allows(charge) {
            let is_extra = |at: &usize| {
                let first = at.checked_sub(wants[seats[*at].role].demand.replicas as usize);
                first.is_some_and(|first| seats[first].role == seats[*at].role)
            };
            let Some(extra) = (0..seats.len()).rev().find(is_extra) else {
                let is_cheap = |node: &NodeIndex| {
                    headroom.allows(
                        wants
                            .iter()
                            .map(|want| {
                                want.charge(&self.fleet.machines[*node]).times(want.demand.replicas)
                            })
                            .sum(),
                    )
                };
                let rooms = access.rooms(lane.promising_nodes().into_iter().filter(is_cheap));
                return lane
                    .gang
                    .least()
                    .seat(&mut self.scorer(), &rooms)
                    .filter(|seats| headroom.allows(self.fleet.charge(seats)));
            };
            charge -= self.fleet.charge(&[seats.remove(extra)]);
        }
        Some(seats)
    }

    /// Starts the jobs whose victims have left, or that have found other room meanwhile.
    pub(crate) fn serve_claims(&mut self, now: Timestamp, pass: &mut Pass) {
        for job in self.state.index().claimants.clone() {
            while let Some(entry) = self.queue.entry(job)
                && let Some((position, grants)) = self.ready_claim(now, &entry)
            {
                self.decide(now, Event::ClaimDropped { job, position });
                self.place(now, &entry, grants);
            }
            let is_claimant = self.state.index().claimants.contains(&job);
            if let Some(entry) =
                self.queue.entry(job).filter(|entry| is_claimant && !entry.is_listed)
                && self.try_to_start(now, &entry, pass).is_ok()
            {
                self.review_job(now, job);
            }
        }
    }

    fn ready_claim(&self, now: Timestamp, entry: &Entry) -> Option<(usize, Vec<Grant>)> {
        let job = self.state.job(entry.job())?;
        let lane = self.queue.lane(entry.lane)?;
        let access = self.access(now, &lane.shape, Leave::default());
        let headroom = self.headroom(entry.payer);
        let is_free = |grants: &[Grant]| {
            let seats: Vec<Seat> =
                grants.iter().map(|grant| self.fleet.seat_of(grant)).collect::<Option<_>>()?;
            let rooms = seats.iter().map(|seat| {
                let machine = Some(&self.fleet.machines[seat.node]).filter(|_| {
                    access.enters(seat.node)
                        && access
                            .closings(seat.node)
                            .iter()
                            .all(|closing| !seat.gpus.contains(&closing.gpu))
                })?;
                Some((seat.node, ungranted(self.host(&machine.name)?, &machine.idle)))
            });
            let rooms: BTreeMap<_, _> = rooms.collect::<Option<_>>()?;
            let mut headroom = headroom.clone();
            headroom.release(entry.payer, self.fleet.charge(&seats));
            Some(
                all_held(&seats, |node| rooms.get(&node))
                    && headroom.allows(self.fleet.charge(&seats)),
            )
        };
        let position = job.claims.iter().position(|claim| is_free(&claim.grants) == Some(true))?;
        Some((position, job.claims[position].grants.clone()))
    }
}
