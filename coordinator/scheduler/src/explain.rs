//! Why a job waits.

use std::collections::BTreeSet;

use remuda_common::{
    api::{
        explanation::{Explanation, Reason, ReservationView},
        pending_reason::PendingReason,
        policy_reason::PolicyReason,
    },
    base::{ids::JobId, text::counted, time::Timestamp, units::Seconds},
    job::state::JobState,
    node::resources::Resources,
};

use crate::{
    Scheduler,
    answers::{Answers, NodeAnswer, Refuser},
    books,
    forecast::{Forecast, StartForecast},
    gang::{Gang, Shape},
    job::Job,
    occupants::Occupant,
    preemption::CLAIM_MARGIN,
    queue::Entry,
    rules::Kind,
};

pub(crate) const HOLDERS_SHOWN: usize = 10;

impl Scheduler {
    pub(crate) fn wait(
        &self,
        now: Timestamp,
        job: &Job,
        entry: &Entry,
        NodeAnswer { role, wait }: NodeAnswer,
        charge: impl FnOnce() -> Resources,
    ) -> PendingReason {
        let has_room = wait.room_for >= wait.tasks;
        let is_leaving = |id: &JobId| self.state.job(*id).is_some_and(|job| job.live.leaving > 0);
        let victims: BTreeSet<_> = job
            .claims
            .iter()
            .flat_map(|claim| claim.victims.iter().copied())
            .filter(is_leaving)
            .collect();
        let headroom = Some(self.headroom_of(entry, self.leave(now, entry)));
        let quota = headroom
            .filter(|it| !it.is_unlimited())
            .and_then(|it| self.restraint_of(&it, charge()));
        let blocker = self
            .verdicts
            .blockers
            .get(&self.tree_of(entry))
            .filter(|first| has_room && **first != job.id);
        let restraints = [
            self.rules.policy.paused.then_some(PolicyReason::Paused),
            (!job.claims.is_empty())
                .then(|| PolicyReason::Preempting { jobs: victims.into_iter().collect() }),
            self.allowance(now, job).restraint.filter(|_| !entry.is_listed),
            quota.filter(|quota| has_room || matches!(quota, PolicyReason::OverQuota { .. })),
            blocker.map(|&job| PolicyReason::Behind { job }),
        ];
        PendingReason {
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
    pub fn why(mut self, now: Timestamp, id: JobId) -> Option<Explanation> {
        self.verdicts.entitlements = self.entitlements();
        self.explain(now, id, &self.occupants(now), |this| this.forecast(now, id))
    }

    /// The same by an earlier forecast, which changes nothing.
    pub fn why_by(
        &mut self,
        now: Timestamp,
        id: JobId,
        starts: &StartForecast,
    ) -> Option<Explanation> {
        let current = self.entitlements();
        let of_the_pass = std::mem::replace(&mut self.verdicts.entitlements, current);
        let why = self.explain(now, id, &starts.occupants, |_| starts.of(now, id));
        self.verdicts.entitlements = of_the_pass;
        why
    }

    fn explain(
        &mut self,
        now: Timestamp,
        id: JobId,
        occupants: &[Occupant],
        forecast: impl FnOnce(&mut Self) -> Forecast,
    ) -> Option<Explanation> {
        let job = self.state.job(id)?.clone();
        let summary = self.viewer(now).summary(&job);
        let mut why = job.why_not_waiting(summary.reason);
        let Some(entry) = self.queue.entry(id) else { return Some(why) };
        let shape = self.queue.lane(entry.lane)?.shape.clone();
        let restraint = summary.waiting.and_then(|wait| wait.restraint);
        let is_of_its_making = restraint.as_ref().is_none_or(|it| {
            matches!(it, PolicyReason::OverQuota { .. } | PolicyReason::QuotaHeldFor { .. })
        });
        let over_quota = match restraint {
            Some(PolicyReason::OverQuota { wanted, .. }) => {
                Some((self.headroom(entry.payer), wanted))
            }
            _ => None,
        };
        let fills_quota = |holder| {
            over_quota.as_ref().zip(self.books.of(holder)).is_some_and(
                |((headroom, wanted), (payer, tally))| {
                    headroom.is_filled_by(payer, tally.charged, *wanted)
                },
            )
        };
        why.reasons = restraint.map(Reason::from).into_iter().collect::<Vec<_>>();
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
            why.class_share = Some(class);
            why.user_share = Some(user);
        }
        why.jobs_ahead = self.jobs_ahead(now, &entry);
        let unsuitable = self.nodes_that_do_not_suit(&shape);
        let in_the_way = occupants.iter().filter(|it| {
            it.job != id
                && match over_quota {
                    Some(_) => fills_quota(books::Holder::Job(it.job)),
                    None => it.nodes.iter().any(|node| !unsuitable.contains(node)),
                }
        });
        let in_the_way = Vec::from_iter(in_the_way);
        why.holder_count = in_the_way.len();
        why.is_guess = in_the_way.iter().any(|it| !it.has_time_limit);
        why.holders =
            in_the_way.iter().filter_map(|it| self.holder(now, it)).take(HOLDERS_SHOWN).collect();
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
            None => forecast(self),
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
                Seconds::from(end.since(deadline))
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
        let access = self.access(now, shape, self.leave(now, entry));
        let gang = Gang::new(shape, &self.fleet.kinds);
        let answers =
            gang.wants.iter().map(|want| self.answers(want, 0..self.fleet.machines.len(), access));
        let roles = shape.pick(&spec.roles).zip(&shape.roles).zip(answers);
        let short = roles.filter(|((_, demand), answers)| answers.room_for < demand.replicas);
        for ((role, demand), Answers { room_for, refusers }) in short {
            let of_role =
                |message| Reason { role: Some(role.name.clone()), ..Reason::plain(message) };
            if shape.roles.len() > 1 || demand.replicas > 1 {
                reasons.push(of_role(format!(
                    "there is room for {room_for} of its {}",
                    counted(demand.replicas, &format!("{} task", role.name))
                )));
            }
            for Refuser { node, refusal, alike: nodes, .. } in refusers {
                let others = (nodes > 1)
                    .then(|| format!(" (and {} likewise)", counted(nodes - 1, "other node")));
                let message = format!(
                    "{} {refusal}{}",
                    self.fleet.machines[node].name,
                    others.unwrap_or_default()
                );
                reasons.push(Reason { nodes, refusal: Some(refusal), ..of_role(message) });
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
                Seconds::from(at.since(now))
            )));
        }
        if entry.line.group.kind == Kind::Opportunistic {
            reasons.push(Reason::plain(
                "it is opportunistic, so it goes last and uses only what is idle".to_owned(),
            ));
        }
    }
}

impl Job {
    /// Whether any of its tasks is in the queue.
    pub fn is_waiting(&self) -> bool {
        self.waiting_units().is_some()
    }

    /// All that there is to say of a job that is not in the queue.
    pub fn why_not_waiting(&self, reason: Option<String>) -> Explanation {
        let end = self
            .finish
            .as_ref()
            .map(|finish| finish.at)
            .or(self.started_at.map(|at| at + self.predicted));
        Explanation {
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
