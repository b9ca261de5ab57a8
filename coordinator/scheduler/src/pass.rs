//! One pass over the queue: reserved jobs first, then the head of each lane in order.

use std::borrow::Cow;

use remuda_common::{ids::JobId, time::Timestamp, units::Span};

use crate::{
    Scheduler,
    event::Event,
    fleet::Seat,
    order::Ticket,
    policy::Queueing,
    queue::LaneId,
    reservation::{Access, Reservation, all_held},
    scoring::Scorer,
};

/// Steps in one go, so that heartbeats and requests are not held up. Looking at a lane is one step.
const BUDGET: usize = 4096;
const STEPS_PER_START: usize = 16;
const NODES_PER_STEP: usize = 64;
/// Where jobs are short, waiting hours for a reservation would be absurd.
const MOST_RUNS_TO_EARN: u64 = 10;
const FIRST_REVIEW: Span = Span::minutes(10);

/// How far the current pass has come.
#[derive(Default, Clone, Copy)]
pub(crate) struct Pass {
    after: Option<Ticket>,
    /// A job of this priority needs nodes that are reserved. If later jobs could go on reserving,
    /// it might never get them all.
    next_to_reserve: Option<i32>,
    /// When a job that it has seen will have earned a reservation.
    earned_at: Option<Timestamp>,
}

impl Scheduler {
    /// Goes on with the current pass, as far as its budget allows.
    pub(crate) fn run_pass(&mut self, now: Timestamp) {
        let Some(mut pass) = self.pass.take() else { return };
        self.mix.learn(&self.fleet.kinds);
        if pass.after.is_none() {
            self.serve_reservations(now);
        }
        let mut steps = 0;
        while let Some((ticket, lane)) = self.queue.head_after(pass.after) {
            if steps >= BUDGET {
                self.pass = Some(pass);
                return;
            }
            pass.after = Some(ticket);
            steps += 1 + self.queue.lane(lane).map_or(0, |lane| lane.nodes_behind(&self.fleet))
                / NODES_PER_STEP;
            if self.try_to_start(now, ticket.job, lane) {
                steps += STEPS_PER_START;
            } else if self.settings.queueing.reservations() > 0 {
                self.try_to_reserve(now, ticket.job, lane, &mut pass);
            } else if self.is_possible(lane) {
                break;
            }
        }
        self.pass_due_at =
            self.reservations.iter().map(|held| held.review_at).chain(pass.earned_at).min();
    }

    fn try_to_start(&mut self, now: Timestamp, job: JobId, lane: LaneId) -> bool {
        let Some(seats) = self.seats_now(now, job, lane) else { return false };
        let grants = seats.iter().map(|seat| self.fleet.machines[seat.node].grant(seat)).collect();
        self.decide(now, Event::JobPlaced { at: now, job, grants });
        self.retime_reservations(now);
        true
    }

    fn seats_now(&mut self, now: Timestamp, job: JobId, lane: LaneId) -> Option<Vec<Seat>> {
        let lane = self.queue.current_lane(lane, &self.fleet)?;
        let access = Access::new(&self.fleet, &self.reservations, job, &lane.shape, now);
        if !lane.has_slots(&self.fleet, |node| access.room(node)) {
            return None;
        }
        let mut scorer = Scorer::new(Some(self.settings.placement), &self.fleet, &self.mix.lessons);
        // Seating is greedy, and may miss an arrangement that the job's reservation has found.
        let reserved = || {
            let seats = &self.reservations.iter().find(|own| own.job == job)?.plan.seats;
            all_held(seats, |node| access.room(node)).then(|| seats.clone())
        };
        lane.gang.seat(&mut scorer, &access.rooms(lane.promising_nodes())).or_else(reserved)
    }

    fn serve_reservations(&mut self, now: Timestamp) {
        self.retime_reservations(now);
        for job in self.reservations.iter().map(|reservation| reservation.job).collect::<Vec<_>>() {
            if let Some((_, lane)) = self.queue.entry(job)
                && !self.try_to_start(now, job, lane)
            {
                self.review(now, job, lane);
            }
        }
    }

    fn retime_reservations(&mut self, now: Timestamp) {
        for position in 0..self.reservations.len() {
            let Reservation { job, plan, .. } = &self.reservations[position];
            if !plan.is_current(&self.fleet)
                && let Some((_, lane)) = self.queue.entry(*job)
                && let Some(gang) =
                    self.queue.current_lane(lane, &self.fleet).map(|lane| lane.gang.clone())
            {
                self.reservations[position].plan = self.time_seats(now, &gang, plan.seats.clone());
            }
        }
    }

    /// Moves a reservation to nodes that have become a better bet. Reviews grow further apart, so a
    /// job whose nodes are only held ends up waiting for one set of them.
    fn review(&mut self, now: Timestamp, job: JobId, lane: LaneId) {
        let is_due = |own: &Reservation| own.job == job && own.review_at <= now;
        let Some(position) = self.reservations.iter().position(is_due) else { return };
        self.ends.revise(&self.state, now);
        let found = self
            .queue
            .lane(lane)
            .and_then(|lane| self.plan(now, job, &lane.gang, &lane.promising_nodes()));
        let own = &mut self.reservations[position];
        own.review_at = now + now.since(own.earned_at).max(FIRST_REVIEW.duration());
        if let Some(plan) =
            found.filter(|plan| own.plan.at.is_none_or(|at| plan.at.is_some_and(|new| new < at)))
        {
            own.plan = plan;
        }
    }

    /// A job that only other hardware or a repair could start holds up nobody.
    fn is_possible(&mut self, lane: LaneId) -> bool {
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

    /// Draining nodes idles them, so a job first waits for luck: until no new job could go before
    /// it, or for some typical runs. It does not wait if lower priorities would take its place.
    pub(crate) fn earns_reservation_at(&self, job: JobId) -> Option<Timestamp> {
        let (record, (standing, _)) = (self.state.job(job)?, self.queue.entry(job)?);
        let outranks = self.queue.lowest_priority() < Some(record.accepted.spec.priority);
        let at_once = outranks || self.settings.queueing == Queueing::Easy;
        let patience = if at_once {
            Span(0)
        } else {
            self.state.predictor().typical().share(MOST_RUNS_TO_EARN, 1)
        };
        Some(standing.due_at.min(record.submitted_at + patience))
    }

    fn try_to_reserve(&mut self, now: Timestamp, job: JobId, lane: LaneId, pass: &mut Pass) {
        let Some(priority) = self.queue.lane(lane).map(|lane| lane.shape.priority) else { return };
        let as_strong = self.reservations.iter().filter(|other| other.priority >= priority);
        if as_strong.count() >= self.settings.queueing.reservations()
            || pass.next_to_reserve >= Some(priority)
            || self.reservations.iter().any(|own| own.job == job)
        {
            return;
        }
        if let Some(earned_at) = self.earns_reservation_at(job).filter(|at| *at > now) {
            pass.earned_at = Some(pass.earned_at.map_or(earned_at, |known| known.min(earned_at)));
            return;
        }
        if !self.is_possible(lane) {
            return;
        }
        // Those that it outranks make way, and may earn another later in this pass.
        self.reservations.retain(|other| other.priority >= priority);
        self.ends.revise(&self.state, now);
        let Some(lane) = self.queue.lane(lane) else { return };
        let unreserved =
            (0..self.fleet.machines.len()).filter(|node| self.is_unreserved(*node, job));
        let idle = unreserved.map(|node| (node, Cow::Borrowed(&self.fleet.machines[node].idle)));
        let has_nodes = lane.gang.fits(&Scorer::new(None, &self.fleet, &self.mix.lessons), idle);
        match has_nodes.then(|| self.plan(now, job, &lane.gang, &lane.promising_nodes())).flatten()
        {
            Some(plan) => {
                let review_at = now + FIRST_REVIEW;
                self.reservations.push(Reservation {
                    job,
                    priority,
                    earned_at: now,
                    review_at,
                    plan,
                });
            }
            None => pass.next_to_reserve = Some(priority),
        }
    }
}
