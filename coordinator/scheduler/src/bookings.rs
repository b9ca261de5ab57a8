//! Whole machines, booked for a window of time.

use remuda_common::{
    api::booking::{Booking, BookingRequest},
    base::{
        error::UserError,
        ids::{BookingId, ClassName, UserName},
        limits,
        text::counted,
        time::Timestamp,
        units::Seconds,
    },
    job::spec::{JobSpec, RoleSpec},
    node::inventory::check_labels,
    policy::ClassPolicy,
};

use crate::{
    Scheduler,
    books::Payer,
    event::Event,
    fleet::Machine,
    gang::{Gang, Shape},
    job::{Attempt, Job, Preemptor, Stop},
    rules::Kind,
    terms::listed,
};

/// A start that was typed as `now` has passed by the time that it arrives.
const JUST_NOW: Seconds = Seconds::minutes(5);

/// What must leave a node for a booking. Less is better.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Evictions {
    tasks: usize,
    /// The longest of their grace periods.
    notice: Seconds,
}

fn unbooked(machine: &Machine, start: Timestamp, end: Timestamp) -> Result<(), String> {
    let other = machine.windows.iter().find(|other| other.start < end && start < other.end);
    other.map_or(Ok(()), |other| {
        Err(format!("is in booking {} until {:#}", other.booking, other.end))
    })
}

impl Scheduler {
    pub(crate) fn booking_payer(&mut self, booking: &Booking) -> Payer {
        let first = booking.nodes.first().and_then(|node| self.fleet.position(node));
        let pool = first.map(|node| self.fleet.machines[node].pool);
        let group = self.rules.group(Kind::Regular, self.rules.class(&booking.class).0, pool);
        self.payer(&booking.user, group, true)
    }

    /// When an attempt must be told to stop, to be gone by the start of a booking.
    pub(crate) fn eviction_of(
        &self,
        job: &Job,
        attempt: &Attempt,
    ) -> Option<(Timestamp, BookingId)> {
        let windows = &self.fleet.machines[self.fleet.position(&attempt.grant.node)?].windows;
        let spec = &job.accepted.spec;
        let in_the_way = windows.iter().filter(|window| {
            attempt.is_staying()
                && job.latest_end(attempt).is_none_or(|end| end > window.start)
                && self.rules.yields_above(spec).is_some_and(|own| own < window.priority)
        });
        in_the_way.map(|window| (window.start - spec.grace, window.booking)).min()
    }

    /// When a job in a booking must be told to stop, to be gone by its end.
    pub(crate) fn leaves_booking_at(
        &self,
        now: Timestamp,
        job: &Job,
    ) -> Option<(Timestamp, BookingId)> {
        let id = job.accepted.spec.booking?;
        Some((self.state.booking_of(job).map_or(now, |booking| booking.end - job.grace()), id))
    }

    pub(crate) fn keep_bookings(&mut self, now: Timestamp) {
        while let Some(id) = self.windows.take_due(now) {
            match self.state.records().bookings.get(&id) {
                Some(booking) if booking.end <= now => {
                    self.decide(now, Event::BookingClosed { at: now, booking: id })
                }
                _ => self.booking_changed(now, id),
            }
        }
        while let Some(id) = self.evictions.take_due(now) {
            if let Some((job, attempt)) = self.state.live_attempt(id)
                && let Some((_, booking)) = self.eviction_of(job, attempt)
            {
                let stop = Stop::Preempt(Preemptor::Booking(booking));
                self.decide(now, Event::StopRequested { job: id.job, task: attempt.unit(), stop });
            }
        }
    }

    fn booking_class(
        &self,
        user: &UserName,
        named: Option<&ClassName>,
        is_operator: bool,
    ) -> Result<ClassName, UserError> {
        let classes =
            self.rules.classes.iter().filter(|(_, class)| class.policy == ClassPolicy::Reserve);
        let usable: Vec<_> = classes
            .filter(|(_, class)| is_operator || class.authorises(user, self.groups_of(user)))
            .map(|(name, _)| name)
            .collect();
        match (named, &usable[..]) {
            (Some(name), _) if usable.contains(&name) => Ok(name.clone()),
            (None, [only]) => Ok((*only).clone()),
            (_, []) => {
                Err(UserError::new(format!("{user} has no class in which to book machines"))
                    .hint("an admin adds one to the policy, with `policy = \"reserve\"`"))
            }
            _ => Err(UserError::new(format!(
                "{user} may book machines in these classes: {}",
                listed(usable)
            ))
            .hint("pick one with `--class`")),
        }
    }

    fn window_of(
        &self,
        now: Timestamp,
        request: &BookingRequest,
        class: &ClassName,
        is_operator: bool,
    ) -> Result<(Timestamp, Timestamp), UserError> {
        let terms = self.rules.class(class).1;
        let start = request.start.unwrap_or(now);
        if start + JUST_NOW < now {
            return Err(UserError::new(format!("its start, {start:#}, is past")));
        }
        let ahead = if is_operator { limits::TIME } else { terms.max_ahead };
        if start > now + ahead {
            return Err(UserError::new(format!(
                "a booking in class {class} starts at most {ahead} from now, not at {start:#}"
            )));
        }
        let length = request.length.or(terms.default_time).or(terms.max_time);
        let length = length
            .ok_or_else(|| UserError::new("the booking has no length").hint("give `--time`"))?;
        let longest = terms.max_time.unwrap_or(limits::TIME);
        if !(Seconds(1)..=longest).contains(&length) {
            return Err(UserError::new(format!(
                "a booking in class {class} lasts from 1s to {longest}, not {length}"
            )));
        }
        Ok((start.max(now), start.max(now) + length))
    }

    /// Why a node is not sure to be free for the window, or else what must leave it. A window that
    /// starts now may move by the notice.
    fn evictions_for(
        &self,
        now: Timestamp,
        machine: &Machine,
        (start, end): (Timestamp, Timestamp),
        priority: i32,
    ) -> Result<Evictions, String> {
        unbooked(machine, start, end)?;
        if let Some(drain) = machine.drain.as_ref().filter(|drain| drain.at < end) {
            return Err(format!("is {drain}"));
        }
        if let Some(refusal) = self
            .host(&machine.name)
            .and_then(|host| host.is_open().err())
            .filter(|_| machine.is_lost || start <= now)
        {
            return Err(refusal.to_string());
        }
        if let Some((job, _)) = self.state.claims_on(&machine.name).next() {
            return Err(format!("is held for job {job}"));
        }
        let mut evictions = Evictions::default();
        for (job, attempt) in self.state.attempts_on(&machine.name) {
            let spec = &job.accepted.spec;
            let booked_until = self.state.booking_of(job).map(|own| own.end);
            let ends = job.latest_end(attempt).into_iter().chain(booked_until);
            if ends.min().is_some_and(|end| end <= start) {
                continue;
            }
            let is_young =
                !spec.opportunistic && attempt.began_at() + self.rules.policy.min_run > start;
            let must_stay =
                is_young || self.rules.yields_above(spec).is_none_or(|own| own >= priority);
            if must_stay && attempt.is_staying() {
                return Err(format!(
                    "runs job {}, which may not have ended or be preempted by then",
                    job.id
                ));
            }
            if start > now && now + job.grace() > start {
                return Err(format!("runs job {}, which may take {} to stop", job.id, job.grace()));
            }
            evictions.tasks += usize::from(attempt.is_staying());
            evictions.notice = evictions.notice.max(job.grace());
        }
        Ok(evictions)
    }

    /// A booking is a promise, so it is refused unless its nodes are sure to be free.
    pub fn book(
        &mut self,
        now: Timestamp,
        user: UserName,
        request: BookingRequest,
        is_operator: bool,
    ) -> Result<Booking, UserError> {
        self.retake_census(now);
        if self.state.records().bookings.len() >= limits::BOOKINGS
            || request.guests.len().max(request.hosts.len()) > limits::TASKS as usize
        {
            let bookings = limits::BOOKINGS;
            let each = limits::TASKS;
            return Err(UserError::new(format!(
                "there are at most {bookings} bookings, each of {each} nodes and guests"
            )));
        }
        check_labels(&request.labels)?;
        let class = self.booking_class(&user, request.class.as_ref(), is_operator)?;
        let window = self.window_of(now, &request, &class, is_operator)?;
        let BookingRequest { guests, pool, nodes, hosts, labels, gpus, gpu_model, .. } = request;
        let count = nodes.unwrap_or(hosts.len().max(1) as u32);
        if !(1..=limits::TASKS).contains(&count.into()) {
            let most = limits::TASKS;
            return Err(UserError::new(format!(
                "a booking has from 1 to {most} nodes, not {count}"
            )));
        }
        let command = vec!["booking".to_owned()];
        let role = RoleSpec {
            replicas: count,
            one_per_node: true,
            gpus,
            gpu_model,
            hosts,
            labels,
            command,
            ..RoleSpec::default()
        };
        let like_a_job = JobSpec {
            name: "booking".to_owned(),
            class: Some(class.clone()),
            pool,
            roles: vec![role],
            ..JobSpec::default()
        };
        self.check_pool(&like_a_job)?;
        like_a_job.check()?;
        let gang = Gang::new(&Shape::of_stage(&like_a_job, 0, &self.rules), &self.fleet.kinds);
        let suitable = self
            .fleet
            .machines
            .iter()
            .filter(|node| gang.wants[0].could_hold(node).is_ok())
            .count();
        if (1..count as usize).contains(&suitable) {
            let suitable = counted(suitable, "node");
            return Err(UserError::new(format!(
                "only {suitable} could be booked so, of {count} wanted"
            )));
        }
        if let Some(error) = self.impossibility(&like_a_job.roles[0], &gang.wants[0]) {
            // A hint about tasks means nothing here.
            let has_hosts = !like_a_job.roles[0].hosts.is_empty();
            return Err(if has_hosts {
                error
            } else {
                error.hint("`remuda nodes` lists the nodes")
            });
        }

        let priority = self.rules.class(&class).1.priority;
        let mut free = Vec::new();
        let mut refusal = String::new();
        for machine in self
            .fleet
            .machines
            .iter()
            .filter(|machine| gang.wants[0].slots(machine, &machine.idle).is_ok())
        {
            match self.evictions_for(now, machine, window, priority) {
                Ok(evictions) => free.push((evictions, machine)),
                Err(cause) => refusal = format!(": {} {cause}", machine.name),
            }
        }
        if free.len() < count as usize {
            let free = counted(free.len(), "node");
            let start = window.0;
            return Err(UserError::new(format!(
                "only {free} of {count} would surely be free from {start:#}{refusal}"
            ))
            .hint("try a later `--start`, or fewer nodes"));
        }
        free.sort_by_key(|(evictions, machine)| (machine.size.gpus, *evictions, &machine.name));
        free.truncate(count as usize);
        let notice = free.iter().map(|(evictions, _)| evictions.notice).max().unwrap_or_default();
        let start = window.0.max(now + notice);
        let end = start + window.1.since(window.0);
        for (_, machine) in &free {
            unbooked(machine, start, end).map_err(|cause| {
                let name = &machine.name;
                UserError::new(format!("it could start only at {start:#}, and {name} {cause}"))
                    .hint("try a shorter `--time`")
            })?;
        }
        let nodes = free.iter().map(|(_, machine)| machine.name.clone()).collect();
        let charge = free.iter().map(|(_, machine)| machine.size).sum();
        let id = BookingId(self.state.records().last_booking + 1);
        let booking = Booking { id, user, guests, class, nodes, start, end, charge };
        let payer = self.booking_payer(&booking);
        if let Some(restraint) = self.restraint_of(&self.headroom(payer).of_its_own(), charge) {
            return Err(UserError::new(format!("the booking would be {restraint}")));
        }
        self.decide(now, Event::Booked { booking: booking.clone() });
        Ok(booking)
    }

    pub fn booking(&self, id: BookingId) -> Result<&Booking, UserError> {
        let missing = || {
            UserError::new(format!("there is no booking {id}"))
                .hint("`remuda reserve list` has those that have not ended")
        };
        self.state.records().bookings.get(&id).ok_or_else(missing)
    }

    pub fn cancel_booking(&mut self, now: Timestamp, id: BookingId) -> Result<(), UserError> {
        self.booking(id)?;
        let jobs = self
            .state
            .records()
            .jobs
            .values()
            .filter(|job| job.finish.is_none() && job.accepted.spec.booking == Some(id));
        let jobs: Vec<_> = jobs.filter(|job| !job.is_ending()).map(|job| job.id).collect();
        if !jobs.is_empty() {
            return Err(UserError::new(format!("booking {id} still has jobs: {}", listed(jobs)))
                .hint("cancel them first"));
        }
        self.decide(now, Event::BookingClosed { at: now, booking: id });
        Ok(())
    }
}
