//! Why a job waits, who holds what it needs, and what change would let it start now.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeSet, mem::discriminant};

use remuda_common::{
    api::JobState,
    ids::JobId,
    mistake::counted,
    refusal::{Refusal, Wait},
    spec::Demand,
    time::Timestamp,
    units::{Bytes, Cpus, Gpus, Span},
    why::{Holder, Reason, ReservationView, Why},
};

use crate::{
    Scheduler,
    admission::{gpus_flag, size_flag},
    fleet::{Machine, NodeIndex},
    gang::{Gang, Shape},
    job::Job,
    reservation::Access,
    scoring::Scorer,
    want::Want,
};

const HOLDERS_SHOWN: usize = 10;

/// What the nodes say to one role.
struct Answers<'a> {
    room_for: u32,
    /// The most promising first.
    refusals: Vec<(&'a Machine, Refusal)>,
}

impl Scheduler {
    /// The node's slots for the role, or the first thing in the way.
    fn ask(&self, want: &Want, node: NodeIndex, access: Access<'_>) -> Result<u32, Refusal> {
        let machine = &self.fleet.machines[node];
        want.could_hold(machine)?;
        if !machine.open {
            self.host(&machine.name).map_or(Ok(()), |host| host.is_open())?;
        }
        want.has_sound_gpus(machine)?;
        let slots = want
            .slots(machine, &machine.room)
            .map_err(|lack| want.refusal(lack, machine, &machine.room))?;
        let Some(held) = access.bound_by(node) else { return Ok(slots) };
        let spare = access.room(node).and_then(|room| want.slots(machine, room).ok());
        spare.ok_or(Refusal::HeldFor { job: held.job, until: held.plan.at })
    }

    fn answers(&self, now: Timestamp, job: &Job) -> Vec<Answers<'_>> {
        let shape = Shape::from(&job.accepted.spec);
        let access = Access::new(&self.fleet, &self.reservations, job.id, &shape, now);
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
                    *refusal != Refusal::Excluded,
                    machine.room.free_gpus(),
                ))
            });
            answers
        };
        Gang::new(&shape, &self.fleet.kinds).wants.iter().map(of_role).collect()
    }

    pub(crate) fn wait(&self, now: Timestamp, job: &Job) -> Option<Wait> {
        let roles = job.accepted.spec.roles.iter().zip(self.answers(now, job));
        let (role, answers) = roles.min_by_key(|(role, answers)| {
            u64::from(answers.room_for) * 1000 / u64::from(role.replicas)
        })?;
        let nearest = answers
            .refusals
            .into_iter()
            .next()
            .map(|(machine, refusal)| (machine.name.clone(), refusal));
        let (node, refusal) = nearest.unzip();
        Some(Wait {
            role: role.name.clone(),
            tasks: role.replicas,
            room_for: answers.room_for,
            node,
            refusal,
        })
    }

    pub(crate) fn reservation_of(&self, job: JobId) -> Option<ReservationView> {
        let plan = &self.reservations.iter().find(|own| own.job == job)?.plan;
        let nodes = plan.spare.keys().map(|&node| self.fleet.machines[node].name.clone());
        Some(ReservationView { nodes: nodes.collect(), latest_start: plan.at })
    }

    /// This runs the scheduler forward, and so uses it up. Call it on a clone, away from the loop.
    pub fn why(self, now: Timestamp, id: JobId) -> Option<Why> {
        let job = self.state.job(id)?.clone();
        let mut why = job.why_not_waiting(self.viewer(now).summary(&job).reason);
        if job.state() != JobState::Pending {
            return Some(why);
        }
        why.reasons = self.reasons(now, &job);
        why.jobs_ahead =
            self.queue.entry(id).map_or(0, |(own, _)| self.queue.jobs_before(own.ticket));
        why.holders = self.holders(now, &job);
        why.holder_count = why.holders.len();
        why.is_guess = why.holders.iter().any(|holder| !holder.has_time_limit);
        why.holders.truncate(HOLDERS_SHOWN);
        why.would_start_with = self.changes_that_start(now, &job);
        why.reservation = self.reservation_of(id);
        why.expected_run = self.state.predictor().predict(&job.accepted);

        let forecast = self.forecast(now, id);
        why.expected_start = forecast.start;
        why.is_guess |= forecast.is_guess;
        if why.reservation.as_ref().is_some_and(|own| own.latest_start.is_some()) {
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

    fn reasons(&self, now: Timestamp, job: &Job) -> Vec<Reason> {
        let (spec, mut reasons) = (&job.accepted.spec, Vec::new());
        let short = spec
            .roles
            .iter()
            .zip(self.answers(now, job))
            .filter(|(role, answers)| answers.room_for < role.replicas);
        for (role, Answers { room_for, refusals }) in short {
            let of_role =
                |message| Reason { role: Some(role.name.clone()), ..Reason::plain(message) };
            if spec.most_tasks() > 1 {
                reasons.push(of_role(format!(
                    "there is room for {room_for} of its {}",
                    counted(role.replicas, &format!("{} task", role.name))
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
        if let Some(at) = self.earns_reservation_at(job.id).filter(|at| *at > now) {
            reasons.push(Reason::plain(format!(
                "later jobs may pass it until it earns a reservation, in {}",
                Span::from(at.since(now))
            )));
        }
        reasons
    }

    /// The first to end come first.
    fn holders(&self, now: Timestamp, job: &Job) -> Vec<Holder> {
        let gang = Gang::new(&Shape::from(&job.accepted.spec), &self.fleet.kinds);
        let suits =
            |machine: &&Machine| gang.wants.iter().any(|want| want.could_hold(machine).is_ok());
        let attempts = self
            .fleet
            .machines
            .iter()
            .filter(suits)
            .flat_map(|m| &self.state.ledger(&m.name).attempts);
        let jobs: BTreeSet<JobId> = attempts.map(|attempt| attempt.job).collect();
        let holders = jobs.into_iter().filter_map(|id| self.state.job(id)).map(|holder| {
            let grants = || holder.live_attempts().map(|attempt| &attempt.grant);
            Holder {
                job: holder.id,
                user: holder.accepted.user.name.clone(),
                nodes: BTreeSet::from_iter(grants().map(|grant| grant.node.clone()))
                    .into_iter()
                    .collect(),
                gpus: grants().map(|grant| grant.gpu_amount()).sum(),
                cpus: grants().map(|grant| grant.cpus).sum(),
                memory_bytes: grants().map(|grant| grant.memory).sum(),
                expected_end: holder.likely_end(now),
                has_time_limit: holder.accepted.spec.time_limit.is_some(),
            }
        });
        let mut holders: Vec<Holder> = holders.collect();
        holders.sort_by_key(|holder| holder.expected_end);
        holders
    }

    /// Each is tried against the same rooms and reservations as a real pass would meet.
    fn changes_that_start(&self, now: Timestamp, job: &Job) -> Vec<String> {
        let (spec, shape) = (&job.accepted.spec, Shape::from(&job.accepted.spec));
        let scorer = Scorer::new(None, &self.fleet, &self.mix.lessons);
        let starts = |shape: &Shape| {
            let rooms = Access::new(&self.fleet, &self.reservations, job.id, shape, now)
                .rooms(0..self.fleet.machines.len());
            Gang::new(shape, &self.fleet.kinds)
                .fits(&scorer, rooms.into_iter().map(|(node, room)| (node, Cow::Borrowed(room))))
        };
        let ends = self
            .reservations
            .iter()
            .filter_map(|held| held.plan.at)
            .map(|at| at.since(now).as_secs())
            .max();
        let with_limit =
            |limit: u64| Shape { longest: Some(Span(limit + spec.grace.0)), ..shape.clone() };
        // In whole minutes, so that it still holds by the time that someone has typed it.
        let minutes =
            largest(ends.unwrap_or(0) / 60, |minutes| starts(&with_limit(minutes * 60 + 60)));
        let mut changes =
            Vec::from_iter(minutes.map(|minutes| format!("--time {}", Span::minutes(minutes))));

        for (position, role) in spec.roles.iter().enumerate() {
            let with = |demand: &Demand| {
                let mut changed = shape.clone();
                changed.roles[position] = demand.clone();
                starts(&changed)
            };
            let place = if spec.roles.len() > 1 {
                format!(" for role {}", role.name)
            } else {
                String::new()
            };
            changes.extend(
                smaller_demands(&shape.roles[position], with).into_iter().map(|flag| flag + &place),
            );
        }
        changes
    }
}

/// The largest number from 1 to `most` that works, given that all below one that works do.
fn largest(most: u64, works: impl Fn(u64) -> bool) -> Option<u64> {
    let (mut good, mut bad) = (0, most + 1);
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        *(if works(middle) { &mut good } else { &mut bad }) = middle;
    }
    (good > 0).then_some(good)
}

fn smaller_demands(asked: &Demand, starts: impl Fn(&Demand) -> bool) -> Vec<String> {
    // Less of one thing, in round steps, with all else as it was.
    let less = |amount: u64, step: u64, set: &dyn Fn(&mut Demand, u64)| {
        let with = |steps: u64| {
            let mut demand = asked.clone();
            set(&mut demand, steps * step);
            demand
        };
        largest(amount.saturating_sub(1) / step, |steps| starts(&with(steps))).map(with)
    };
    let (gib, stated) = (Bytes::gib(1).0, |size: Option<Bytes>| size.unwrap_or_default());
    let tasks = less(asked.replicas.into(), 1, &|demand, count| {
        (demand.replicas, demand.max_replicas) = (count as u32, count as u32)
    });
    let gpus = [1000, 50].into_iter().find_map(|step| {
        less(
            if step == 1000 { asked.gpus.0 } else { asked.gpus.0.min(1000) },
            step,
            &|demand, gpus| demand.gpus = Gpus(gpus),
        )
    });
    let any_model = Demand { gpu_model: None, ..asked.clone() };
    let anywhere = Demand {
        labels: <_>::default(),
        hosts: <_>::default(),
        exclude: <_>::default(),
        ..asked.clone()
    };
    let changes = [
        tasks.map(|demand| {
            format!(
                "--{} {}",
                if asked.one_per_node { "nodes" } else { "replicas" },
                demand.replicas
            )
        }),
        gpus.map(|demand| gpus_flag(&demand)),
        (any_model != *asked && starts(&any_model)).then(|| gpus_flag(&any_model)),
        less(stated(asked.gpu_memory).0, gib, &|demand, size| {
            demand.gpu_memory = Some(Bytes(size))
        })
        .map(|demand| size_flag("gpu-memory", stated(demand.gpu_memory))),
        less(asked.cpus.unwrap_or(Cpus::whole(1024)).0, 1000, &|demand, cpus| {
            demand.cpus = Some(Cpus(cpus))
        })
        .map(|demand| format!("--cpus {}", demand.cpus.unwrap_or_default())),
        less(asked.memory.unwrap_or(Bytes::gib(65_536)).0, gib, &|demand, size| {
            demand.memory = Some(Bytes(size))
        })
        .map(|demand| size_flag("memory", stated(demand.memory))),
        (anywhere != *asked && starts(&anywhere))
            .then(|| "no --label, --hosts or --exclude".to_owned()),
    ];
    changes.into_iter().flatten().collect()
}

impl Job {
    /// All that there is to say of a job that is not in the queue.
    pub fn why_not_waiting(&self, reason: Option<String>) -> Why {
        let end = self
            .finish
            .as_ref()
            .map(|finish| finish.at)
            .or(self.started_at().map(|at| at + self.predicted));
        Why {
            job: self.id,
            state: self.state(),
            reasons: reason.into_iter().map(Reason::plain).collect(),
            jobs_ahead: 0,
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
