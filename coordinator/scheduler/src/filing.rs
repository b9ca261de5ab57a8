//! Keeps all that is derived from the state in step with it: the fleet, the books, the queue and
//! the agendas.

use remuda_common::{
    base::{
        ids::{AttemptId, BookingId, JobId, NodeName, UserName},
        time::Timestamp,
    },
    job::{ending::Ending, spec::JobSpec},
    node::resources::Resources,
    policy::Order,
};

use crate::{
    Scheduler,
    books::{Account, Holder, Meter, Payer, Tally},
    census::Census,
    event::Event,
    host::Host,
    job::Job,
    order,
    queue::{Entry, Line},
    rules::{Group, Rules},
};

/// More than any cluster has of anything. An array may ask for more than a sum can hold.
const MAX_WANTED: u64 = 1 << 54;

impl Scheduler {
    /// At a restart, and when the policy changes.
    pub(crate) fn file_everything(&mut self, now: Timestamp) {
        self.rules = Rules::new(self.state.records().policy.clone());
        let nodes: Vec<_> = self.state.records().nodes.keys().cloned().collect();
        for node in nodes.iter() {
            self.node_changed(node);
        }
        self.census = Census::take(&self.fleet, self.rules.pools.len());
        (self.books, self.queue, self.reservations, self.verdicts) = Default::default();
        self.file_holders(now);
        for node in nodes.iter() {
            self.file_attempts_on(now, node);
        }
    }

    fn file_holders(&mut self, now: Timestamp) {
        let records = self.state.records();
        let jobs: Vec<_> = records.jobs.keys().copied().collect();
        let bookings: Vec<_> = records.bookings.keys().copied().collect();
        for job in jobs {
            self.job_changed(now, job);
        }
        for booking in bookings {
            self.booking_changed(now, booking);
        }
        self.begin_pass();
    }

    pub(crate) fn retake_census(&mut self, now: Timestamp) {
        if self.census.layout != Some(self.fleet.layout) {
            let before = std::mem::replace(
                &mut self.census,
                Census::take(&self.fleet, self.rules.pools.len()),
            );
            if before.rates != self.census.rates {
                self.file_holders(now);
            }
        }
    }

    pub(crate) fn node_changed(&mut self, name: &NodeName) {
        let Some(host) = Host::find(name, &self.state, &self.hearing, &self.samples) else {
            return;
        };
        if let Some(node) =
            self.fleet.update(host, &self.state, &self.rules, self.settings.tasks_per_node)
        {
            // Seats on a node that has closed, been rebuilt or been booked mean nothing.
            self.reservations.retain(|held| !held.plan.spare.contains_key(&node));
            self.begin_pass();
        }
        self.flights.look_again(name);
        self.rescore(name);
    }

    pub(crate) fn file_attempts_on(&mut self, now: Timestamp, node: &NodeName) {
        for id in self.state.ledger(node).attempts.iter().copied().collect::<Vec<_>>() {
            self.attempt_changed(now, id);
        }
    }

    /// An attempt with a time limit is filed under that, and any other under a guess.
    pub(crate) fn attempt_changed(&mut self, now: Timestamp, id: AttemptId) {
        self.line_up(id);
        self.file_overlap(id);
        let live = self.state.live_attempt(id);
        self.ends.set(
            id,
            live.map(|(job, attempt)| {
                job.latest_end(attempt).unwrap_or_else(|| job.likely_end(attempt, now))
            }),
        );
        let warning = live
            .filter(|(_, attempt)| attempt.is_staying() && !attempt.is_warned)
            .and_then(|(job, attempt)| {
                Some(attempt.limit_at? - job.accepted.spec.slurm.as_ref()?.warning?.before)
            });
        self.warnings.set(id, warning);
        let eviction = live.and_then(|(job, attempt)| self.eviction_of(job, attempt));
        self.evictions.set(id, eviction.map(|(at, _)| at));
    }

    /// Guesses again for attempts that have outrun their guess.
    pub(crate) fn revise_ends(&mut self, now: Timestamp) {
        let overdue: Vec<_> = self.ends.in_order().take_while(|(at, _)| *at < now).collect();
        for (_, id) in overdue {
            self.attempt_changed(now, id);
        }
    }

    pub(crate) fn payer(&mut self, user: &UserName, group: Group, is_fixed: bool) -> Payer {
        let user = self.books.user(user);
        let apart = self.rules.classes[group.class].1.allotment.is_stated().then_some(group.class);
        Payer {
            account: Account { group, user },
            allotment: is_fixed.then_some(Meter::Allotment(user, apart)),
        }
    }

    pub(crate) fn payer_of(&mut self, user: &UserName, spec: &JobSpec) -> Payer {
        self.payer(user, self.rules.group_of(spec), !self.rules.is_preemptible(spec))
    }

    /// The payer of a job whose user may be new. A new user gets an index that holds nothing.
    pub(crate) fn peek_payer(&self, user: &UserName, spec: &JobSpec) -> Payer {
        let group = self.rules.group_of(spec);
        let user = self.books.peek_user(user);
        let apart = self.rules.classes[group.class].1.allotment.is_stated().then_some(group.class);
        let is_fixed = !self.rules.is_preemptible(spec);
        Payer {
            account: Account { group, user },
            allotment: is_fixed.then_some(Meter::Allotment(user, apart)),
        }
    }

    /// What one task of each role counts for in a share.
    pub(crate) fn task_shares(&self, spec: &JobSpec) -> Vec<Resources> {
        let whole = self.rules.scope_of(spec).whole_machines;
        spec.roles.iter().map(|role| self.census.rates.of_task(role, whole)).collect()
    }

    pub(crate) fn job_changed(&mut self, now: Timestamp, id: JobId) {
        let Some(accepted) = self.state.job(id).map(|job| job.accepted.clone()) else { return };
        let payer = self.payer_of(&accepted.user.name, &accepted.spec);
        let spec = &accepted.spec;
        let Some(job) = self.state.job(id) else { return };
        let allowance = self.allowance(now, job);
        let shares = self.task_shares(spec);
        let claims = job.claims.len() as u32;
        let next = job.waiting_units().map(|(unit, _)| self.shape_of(job, unit.is_some()));
        let ask: Resources = next
            .iter()
            .flat_map(|shape| shape.roles.iter().zip(shape.pick(&shares)))
            .map(|(role, share)| share.times(role.replicas))
            .sum();
        let [staying, leaving] = [true, false].map(|stays| {
            if job.is_array() {
                shares[0].times(if stays {
                    job.live.tasks - job.live.leaving
                } else {
                    job.live.leaving
                })
            } else {
                job.live_attempts()
                    .filter(|own| own.is_staying() == stays)
                    .map(|own| shares[own.grant.role])
                    .sum()
            }
        });
        let returning = leaving.times((!job.is_ending()).into());
        let held = staying + ask.times(claims);
        let unclaimed = allowance.units.saturating_sub(claims);
        let tally = Tally {
            held,
            fixed: held.times(payer.allotment.is_some().into()),
            waiting: returning + ask.times(unclaimed).combine(ask, |all, _| all.min(MAX_WANTED)),
            charged: job.live.granted + job.claimed(),
            granted: job.live.granted,
            running_jobs: (job.live.tasks > 0).into(),
            waiting_jobs: next.is_some().into(),
            elastic_jobs: (job.growth.is_some() && !job.is_array() && job.live.tasks > 0).into(),
        };
        let order = self.rules.policy.order;
        let may_jump = self.rules.class_of(spec).1.queue_jumping;
        let filed = next.map(|shape| {
            let standing = order::standing(job, order, self.census.total(), held, now);
            let is_shared = order != Order::Fair || (may_jump && standing.points > 0);
            let line = Line::new(payer.account, is_shared);
            (Entry { standing, line, lane: 0, payer, ask, is_listed: unclaimed > 0 }, shape)
        });
        let goes_on = job.finish.is_none() && !job.is_ending();
        let reviews = [
            filed.as_ref().and_then(|(entry, _)| entry.standing.changes_at),
            allowance.changes_at,
            self.proves_at(job),
            job.claims.iter().map(|claim| claim.until).min(),
            (claims > allowance.units).then_some(now),
            self.end_of_array(job).map(|_| now),
            job.dependency_verdict(now).map(|_| now),
            job.back_offs.first().filter(|_| goes_on).map(|(at, _)| *at),
            job.next_second_chance().filter(|_| goes_on),
            self.leaves_booking_at(now, job).filter(|_| goes_on).map(|(at, _)| at),
        ];
        self.reviews.set(id, reviews.into_iter().flatten().min());
        self.books.file(Holder::Job(id), job.finish.is_none().then_some((payer, tally)));
        if job.live.tasks == 0 {
            self.work.remove(&id);
        }
        if job.finish.is_some() {
            self.speculators.remove(&id);
            self.traces.jobs.remove(&id);
        } else if !self.is_forecast {
            self.speculators.extend(spec.speculate.then_some(id));
            if spec.trace {
                self.traces.jobs.entry(id).or_default();
            }
        }
        if filed.as_ref().is_none_or(|(entry, _)| !entry.is_listed) {
            self.reservations.retain(|held| held.entry.job() != id);
        }
        self.queue.file(id, filed, &self.fleet);
    }

    pub(crate) fn booking_changed(&mut self, now: Timestamp, id: BookingId) {
        let booking = self.state.records().bookings.get(&id).cloned();
        let entry = booking.as_ref().map(|booking| {
            let held = booking.charge.times((booking.start <= now).into());
            (
                self.booking_payer(booking),
                Tally {
                    held,
                    fixed: held,
                    charged: booking.charge,
                    granted: held,
                    ..Tally::default()
                },
            )
        });
        self.books.file(Holder::Booking(id), entry);
        self.windows.set(
            id,
            booking.map(|booking| if booking.start > now { booking.start } else { booking.end }),
        );
    }

    /// Does all that has fallen due for one job.
    pub(crate) fn review_job(&mut self, now: Timestamp, id: JobId) {
        if let Some((at, booking)) =
            self.state.job(id).and_then(|job| self.leaves_booking_at(now, job))
            && at <= now
        {
            self.end_job(now, id, Ending::BookingEnded { booking });
        }
        if let Some(verdict) = self.state.job(id).and_then(|job| job.dependency_verdict(now)) {
            self.decide(now, verdict);
        }
        let unfinished = self.state.job(id).filter(|job| job.finish.is_none());
        let back_off = unfinished.and_then(|job| job.back_offs.first()).map(|(at, _)| *at);
        let second_chance = unfinished.and_then(Job::next_second_chance);
        if back_off.into_iter().chain(second_chance).any(|at| at <= now) {
            self.decide(now, Event::BackOffEnded { at: now, job: id });
        }
        if self.state.job(id).and_then(|job| self.proves_at(job)).is_some_and(|at| at <= now) {
            self.widen(now, id);
        }
        while let Some(position) = self.state.job(id).and_then(|job| self.needless_claim(now, job))
        {
            self.decide(now, Event::ClaimDropped { job: id, position });
        }
        if let Some(ending) = self.state.job(id).and_then(|job| self.end_of_array(job)) {
            self.decide(now, Event::JobEnded { at: now, job: id, ending });
        }
        self.job_changed(now, id);
        self.begin_pass();
    }

    fn needless_claim(&self, now: Timestamp, job: &Job) -> Option<usize> {
        let last = job.claims.len().checked_sub(1)?;
        let expired = job.claims.iter().position(|claim| claim.until <= now);
        expired.or((last >= self.allowance(now, job).units as usize).then_some(last))
    }
}
