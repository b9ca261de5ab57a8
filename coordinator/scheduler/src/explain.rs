//! Why a job waits, and who holds what it needs.

use std::{cmp::Reverse, collections::BTreeSet, mem::discriminant};

use remuda_common::{
    api::JobState,
    ids::{JobId, RoleName},
    mistake::counted,
    refusal::{Refusal, Wait},
    resources::Resources,
    restraint::Restraint,
    time::Timestamp,
    units::Span,
    why::{Holder, Reason, ReservationView, Why},
};

use crate::{
    Scheduler,
    access::{Access, Leave},
    books,
    fleet::{Machine, NodeIndex, ungranted},
    forecast::Forecast,
    gang::{Gang, Shape},
    job::Job,
    preemption::CLAIM_MARGIN,
    queue::Entry,
    rules::Kind,
    want::Want,
};

pub(crate) const HOLDERS_SHOWN: usize = 10;

/// What the nodes say to one role.
struct Answers<'a> {
    room_for: u32,
    /// The most promising first.
    refusals: Vec<(&'a Machine, Refusal)>,
}

#[derive(Clone)]
pub(crate) struct NodeAnswer {
    /// The one that is furthest from having room.
    role: usize,
    wait: Wait,
    charge: Resources,
}

impl Scheduler {
    /// The node's slots for the role, or the first thing in the way.
    fn ask(&self, want: &Want, node: NodeIndex, access: Access<'_>) -> Result<u32, Refusal> {
        let machine = &self.fleet.machines[node];
        want.could_hold(machine)?;
        if !machine.open {
            self.host(&machine.name).map_or(Ok(()), |host| host.is_open())?;
        }
        want.has_enough_left(machine)?;
        if let Some(drain) = access.drained_by(node) {
            return Err(Refusal::Drained { drain: drain.clone() });
        }
        if let Some(window) = access.barred_by(node) {
            return Err(Refusal::Booked {
                booking: window.booking,
                start: window.start,
                end: window.end,
            });
        }
        let slots = want.slots(machine, &machine.room).map_err(|lack| {
            let is_free = || {
                self.host(&machine.name).is_some_and(|host| {
                    want.slots(machine, &ungranted(host, &machine.idle)).is_ok()
                })
            };
            match self.state.claims_on(&machine.name).next().filter(|_| is_free()) {
                Some((job, _)) => Refusal::HeldFor { job, until: None },
                None => want.refusal(lack, machine, &machine.room),
            }
        })?;
        let slots = match access.closings(node).last() {
            Some(closing) => {
                want.slots(machine, &closing.room).map_err(|_| Refusal::GpuDrained {
                    gpu: machine.inventory.gpus[closing.gpu].index,
                    drain: closing.drain.clone(),
                })?
            }
            None => slots,
        };
        let Some(held) = access.bound_by(node) else { return Ok(slots) };
        let spare = access.room(node).and_then(|room| want.slots(machine, room).ok());
        spare.ok_or(Refusal::HeldFor { job: held.entry.job(), until: held.plan.at })
    }

    fn answers(&self, now: Timestamp, shape: &Shape, leave: Leave) -> Vec<Answers<'_>> {
        let access = self.access(now, shape, leave);
        let of_role = |want: &Want| {
            let mut answers = Answers { room_for: 0, refusals: Vec::new() };
            for (node, machine) in self.fleet.machines.iter().enumerate() {
                match self.ask(want, node, access) {
                    Ok(slots) => answers.room_for += slots,
                    Err(refusal) => answers.refusals.push((machine, refusal)),
                }
            }
            answers.refusals.sort_by_key(|(machine, refusal)| {
                let is_held = matches!(refusal, Refusal::HeldFor { .. });
                Reverse((
                    refusal.remedy(),
                    is_held,
                    !refusal.rules_it_out(),
                    machine.room.free_gpus(),
                ))
            });
            answers
        };
        Gang::new(shape, &self.fleet.kinds).wants.iter().map(of_role).collect()
    }

    /// What the nodes say, which is the same for all jobs of one shape and leave.
    pub(crate) fn node_answer(
        &self,
        now: Timestamp,
        shape: &Shape,
        leave: Leave,
    ) -> Option<NodeAnswer> {
        let roles = shape.roles.iter().zip(self.answers(now, shape, leave)).enumerate();
        let (position, (role, answers)) = roles.min_by_key(|(_, (role, answers))| {
            u64::from(answers.room_for) * 1000 / u64::from(role.replicas)
        })?;
        let nearest = answers
            .refusals
            .into_iter()
            .next()
            .map(|(machine, refusal)| (machine.name.clone(), refusal));
        let ((node, refusal), gang) =
            (nearest.unzip(), Gang::new(shape, &self.fleet.kinds).least());
        let has_room = answers.room_for >= role.replicas;
        let seats = has_room.then(|| {
            gang.seat(
                &mut self.scorer(),
                &self.access(now, shape, leave).rooms(0..self.fleet.machines.len()),
            )
        });
        let charge = seats
            .flatten()
            .map_or_else(|| gang.least_charge(&self.fleet), |seats| self.fleet.charge(&seats));
        let wait = Wait {
            role: RoleName::main(),
            tasks: role.replicas,
            room_for: answers.room_for,
            node,
            refusal,
            restraint: None,
        };
        Some(NodeAnswer { role: shape.positions[position], wait, charge })
    }

    pub(crate) fn wait(
        &self,
        now: Timestamp,
        job: &Job,
        entry: &Entry,
        answer: NodeAnswer,
    ) -> Wait {
        let NodeAnswer { role, wait, charge } = answer;
        let (has_room, is_leaving) = (wait.room_for >= wait.tasks, |id: &JobId| {
            self.state.job(*id).is_some_and(|job| job.live.leaving > 0)
        });
        let victims = BTreeSet::from_iter(
            job.claims.iter().flat_map(|claim| claim.victims.iter().copied()).filter(is_leaving),
        );
        let quota = self.restraint_of(&self.headroom_of(entry, self.leave(now, entry)), charge);
        let blocker = self
            .verdicts
            .blockers
            .get(&self.tree_of(entry))
            .filter(|first| has_room && **first != job.id);
        let restraints = [
            self.rules.policy.paused.then_some(Restraint::Paused),
            (!job.claims.is_empty())
                .then(|| Restraint::Preempting { jobs: victims.into_iter().collect() }),
            self.allowance(now, job).restraint.filter(|_| !entry.is_listed),
            quota.filter(|quota| has_room || matches!(quota, Restraint::OverQuota { .. })),
            blocker.map(|&job| Restraint::Behind { job }),
        ];
        Wait {
            role: job.accepted.spec.roles[role].name.clone(),
            restraint: restraints.into_iter().flatten().next(),
            ..wait
        }
    }

    pub(crate) fn reservation_of(&self, job: JobId) -> Option<ReservationView> {
        let plan =
            &self.reservations.iter().find(|own| own.entry.job() == job && !own.is_private)?.plan;
        let nodes = plan.spare.keys().map(|&node| self.fleet.machines[node].name.clone());
        Some(ReservationView { nodes: nodes.collect(), latest_start: plan.at })
    }

    /// This runs the scheduler forward, and so uses it up. Call it on a clone, away from the loop.
    pub fn why(mut self, now: Timestamp, id: JobId) -> Option<Why> {
        self.verdicts.entitlements = self.entitlements();
        let job = self.state.job(id)?.clone();
        let summary = self.viewer(now).summary(&job);
        let mut why = job.why_not_waiting(summary.reason);
        let Some(entry) = self.queue.entry(id) else { return Some(why) };
        let (shape, restraint) = (
            self.queue.lane(entry.lane)?.shape.clone(),
            summary.waiting.and_then(|wait| wait.restraint),
        );
        let is_of_its_making = restraint.as_ref().is_none_or(|it| {
            matches!(it, Restraint::OverQuota { .. } | Restraint::QuotaHeldFor { .. })
        });
        let over_quota = match restraint {
            Some(Restraint::OverQuota { wanted, .. }) => Some((self.headroom(entry.payer), wanted)),
            _ => None,
        };
        let fills_quota = |holder| {
            over_quota.as_ref().zip(self.books.of(holder)).is_some_and(
                |((headroom, wanted), (payer, tally))| {
                    headroom.is_filled_by(payer, tally.charged, *wanted)
                },
            )
        };
        why.reasons = Vec::from_iter(restraint.map(Reason::from));
        why.reasons.extend(job.harm_done().map(Reason::plain));
        why.reasons.extend(self.booking_reasons(now, fills_quota));
        if entry.is_listed {
            self.add_reasons(now, &job, &entry, &shape, &mut why.reasons);
        }
        if entry.line.group.kind == Kind::Regular {
            let (class, user) = self.shares_of(entry.payer.account);
            if is_of_its_making {
                why.reasons.extend(self.priority_reasons(&entry));
                why.reasons.extend(self.share_reason(&entry, user));
            }
            (why.class_share, why.user_share) = (Some(class), Some(user));
        }
        why.jobs_ahead = self.jobs_ahead(now, &entry);
        let holders = match over_quota {
            Some(_) => {
                let running = self.ends.in_order().map(|(_, attempt)| attempt.job);
                running.filter(|job| fills_quota(books::Holder::Job(*job))).collect()
            }
            None => self.jobs_in_the_way(&shape),
        };
        why.holders = self.holders(now, id, holders);
        why.holder_count = why.holders.len();
        why.is_guess = why.holders.iter().any(|holder| !holder.has_time_limit);
        why.holders.truncate(HOLDERS_SHOWN);
        why.reservation = self.reservation_of(id);
        if job.state() != JobState::Pending {
            return Some(why);
        }
        if is_of_its_making {
            why.would_start_with = self.changes_that_start(now, &job, &entry, &shape);
        }
        why.expected_run = self.state.predictor().predict(&job.accepted);

        let forecast = match job.claims.first() {
            // Victims may use all of their grace, however soon they were expected to end.
            Some(claim) => {
                Forecast { start: Some(now.max(claim.until - CLAIM_MARGIN)), is_guess: false }
            }
            None if job.held_by.is_some() => Forecast::default(),
            None => self.forecast(now, id),
        };
        why.expected_start = forecast.start;
        why.is_guess |= forecast.is_guess;
        if !job.claims.is_empty()
            || why.reservation.as_ref().is_some_and(|own| own.latest_start.is_some())
        {
            why.is_guess = false;
        }
        if let Some(deadline) = job.accepted.spec.deadline {
            let end = forecast.start.unwrap_or(now) + why.expected_run;
            why.meets_deadline =
                (end > deadline || forecast.start.is_some()).then_some(end <= deadline);
            let late = Reason::plain(format!(
                "it will miss its deadline of {deadline:#} by {}",
                Span::from(end.since(deadline))
            ));
            why.reasons.extend((end > deadline).then_some(late));
        }
        Some(why)
    }

    pub(crate) fn add_reasons(
        &self,
        now: Timestamp,
        job: &Job,
        entry: &Entry,
        shape: &Shape,
        reasons: &mut Vec<Reason>,
    ) {
        let spec = &job.accepted.spec;
        let roles = shape.pick(&spec.roles).zip(&shape.roles).zip(self.answers(
            now,
            shape,
            self.leave(now, entry),
        ));
        let short = roles.filter(|((_, demand), answers)| answers.room_for < demand.replicas);
        for ((role, demand), Answers { room_for, refusals }) in short {
            let of_role =
                |message| Reason { role: Some(role.name.clone()), ..Reason::plain(message) };
            if shape.roles.len() > 1 || demand.replicas > 1 {
                reasons.push(of_role(format!(
                    "there is room for {room_for} of its {}",
                    counted(demand.replicas, &format!("{} task", role.name))
                )));
            }
            let mut told = Vec::new();
            for (machine, refusal) in &refusals {
                if !told.contains(&discriminant(refusal)) {
                    told.push(discriminant(refusal));
                    let nodes = refusals
                        .iter()
                        .filter(|(_, other)| discriminant(other) == discriminant(refusal))
                        .count();
                    let others = if nodes > 1 {
                        format!(" (and {} likewise)", counted(nodes - 1, "other node"))
                    } else {
                        String::new()
                    };
                    let message = format!("{} {refusal}{others}", machine.name);
                    reasons.push(Reason {
                        nodes,
                        refusal: Some(refusal.clone()),
                        ..of_role(message)
                    });
                }
            }
        }
        if reasons.is_empty() {
            let cause = if self.fleet.machines.is_empty() {
                "no node has joined"
            } else {
                "its roles do not all fit at once"
            };
            reasons.push(Reason::plain(cause.to_owned()));
        }
        if let Some(at) = self.earns_reservation_at(entry).filter(|at| *at > now) {
            reasons.push(Reason::plain(format!(
                "later jobs may pass it until it earns a reservation, in {}",
                Span::from(at.since(now))
            )));
        }
        if entry.line.group.kind == Kind::Opportunistic {
            reasons.push(Reason::plain(
                "it is opportunistic, so it goes last and uses only what is idle".to_owned(),
            ));
        }
    }

    fn jobs_in_the_way(&self, shape: &Shape) -> BTreeSet<JobId> {
        let gang = Gang::new(shape, &self.fleet.kinds);
        let suits =
            |machine: &&Machine| gang.wants.iter().any(|want| want.could_hold(machine).is_ok());
        let attempts = self
            .fleet
            .machines
            .iter()
            .filter(suits)
            .flat_map(|m| &self.state.ledger(&m.name).attempts);
        attempts.map(|attempt| attempt.job).collect()
    }

    /// The first to end come first.
    fn holders(&self, now: Timestamp, but_for: JobId, mut jobs: BTreeSet<JobId>) -> Vec<Holder> {
        jobs.remove(&but_for);
        let holders = jobs.into_iter().filter_map(|id| self.state.job(id)).map(|holder| {
            let grants = || holder.live_attempts().map(|attempt| &attempt.grant);
            let booked_until = self.state.booking_of(holder).map(|it| it.end);
            Holder {
                job: holder.id,
                user: holder.accepted.user.name.clone(),
                nodes: BTreeSet::from_iter(grants().map(|grant| grant.node.clone()))
                    .into_iter()
                    .collect(),
                gpus: grants().map(|grant| grant.gpu_amount()).sum(),
                cpus: grants().map(|grant| grant.cpus).sum(),
                memory_bytes: grants().map(|grant| grant.memory).sum(),
                expected_end: holder
                    .live_attempts()
                    .map(|attempt| holder.likely_end(attempt, now))
                    .chain(booked_until)
                    .min()
                    .unwrap_or(now),
                has_time_limit: holder.accepted.spec.time_limit.is_some() || booked_until.is_some(),
            }
        });
        let mut holders: Vec<Holder> = holders.collect();
        holders.sort_by_key(|holder| holder.expected_end);
        holders
    }
}

impl Job {
    /// Whether any of its tasks is in the queue.
    pub fn is_waiting(&self) -> bool {
        self.waiting_units().is_some()
    }

    /// All that there is to say of a job that is not in the queue.
    pub fn why_not_waiting(&self, reason: Option<String>) -> Why {
        let end = self
            .finish
            .as_ref()
            .map(|finish| finish.at)
            .or(self.started_at.map(|at| at + self.predicted));
        Why {
            job: self.id,
            state: self.state(),
            reasons: reason.into_iter().map(Reason::plain).collect(),
            jobs_ahead: 0,
            class_share: None,
            user_share: None,
            holders: Vec::new(),
            holder_count: 0,
            would_start_with: Vec::new(),
            reservation: None,
            expected_start: None,
            is_guess: false,
            expected_run: self.predicted,
            meets_deadline: self
                .accepted
                .spec
                .deadline
                .zip(end)
                .map(|(deadline, end)| end <= deadline),
        }
    }
}
