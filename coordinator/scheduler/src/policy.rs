//! Changes the policy while jobs run.

use std::{collections::BTreeSet, sync::Arc};

use remuda_common::{
    base::{error::UserError, time::Timestamp},
    job::spec::JobSpec,
    policy::{Class, ClassPolicy, Policy, PolicyEffect, PolicyError},
};

use crate::{Scheduler, event::Event, job::Stop, rules::Rules, terms::listed};

/// What a change starts at once is reported up to about so many passes' worth.
const MAX_PASSES: usize = 64;

impl Scheduler {
    fn check_against_cluster(&self, rules: &Rules) -> Result<(), PolicyError> {
        let policy = &rules.policy;
        let jobs = || self.state.records().jobs.values().filter(|job| job.finish.is_none());
        let in_use = |what: String, jobs: Vec<_>, bookings: Vec<_>| {
            let lists = [("jobs", jobs), ("bookings", bookings)]
                .into_iter()
                .filter(|(_, ids): &(_, Vec<u64>)| !ids.is_empty());
            let users = lists
                .map(|(noun, ids)| format!("{noun} {}", listed(ids)))
                .collect::<Vec<_>>()
                .join(", and ");
            let mistake = UserError::new(format!("{what} cannot be removed: it has {users}"))
                .hint("keep it until they have ended; `users = []` closes a class to new jobs");
            if users.is_empty() { Ok(()) } else { Err(PolicyError { key: String::new(), mistake }) }
        };
        for class in
            self.rules.policy.classes.keys().filter(|class| !policy.classes.contains_key(class))
        {
            let own = jobs()
                .filter(|job| job.accepted.spec.class.as_ref() == Some(class))
                .map(|job| job.id.0);
            let bookings = self
                .state
                .bookings()
                .filter(|booking| booking.class == *class)
                .map(|booking| booking.id.0);
            in_use(format!("class {class}"), own.collect(), bookings.collect())?;
        }
        for pool in self.rules.policy.pools.keys().filter(|pool| !policy.pools.contains_key(pool)) {
            let own = jobs()
                .filter(|job| job.accepted.spec.pool.as_ref() == Some(pool))
                .map(|job| job.id.0);
            in_use(format!("pool {pool}"), own.collect(), Vec::new())?;
        }
        for machine in &self.fleet.machines {
            if let [first, second, ..] =
                Vec::from_iter(rules.pools_that_take(&machine.name, &machine.inventory.labels))[..]
            {
                return Err(PolicyError::in_two_pools(
                    &machine.name,
                    &rules.pools[first].name,
                    &rules.pools[second].name,
                ));
            }
        }
        Ok(())
    }

    /// A job that has no end, and cannot be preempted for a booking, keeps off its nodes.
    fn classes_that_bookings_bar(&self) -> impl Iterator<Item = String> {
        let rules = &self.rules;
        let classes = &self.rules.classes;
        classes.iter().filter_map(move |(name, class)| {
            let job = JobSpec { class: Some(name.clone()), ..JobSpec::default() };
            let pools = self.reach_of(rules.group_of(&job));
            let yields_above = rules.yields_above(&job);
            let bars = |other: &Class| {
                other.policy == ClassPolicy::Reserve
                    && pools.contains(&rules.pool(&other.pool))
                    && yields_above.is_none_or(|own| own >= other.priority)
            };
            let (booked, _) = classes.iter().find(|(other, terms)| other != name && bars(terms))?;
            class.default_time.or(class.max_time).is_none().then(|| {
                format!(
                    "class {name} has no time limit and is not preempted for class {booked}, so \
                     its jobs without `--time` keep off a node from the moment that it is booked"
                )
            })
        })
    }

    fn policy_notes(&mut self) -> Vec<String> {
        let policy = self.rules.policy.clone();
        let mut notes = Vec::new();
        for pool in
            self.rules.pools.iter().filter(|pool| self.census.size_of(pool.reach.clone()).is_zero())
        {
            let is_used = policy.classes.values().any(|class| policy.permits(class, &pool.name));
            notes.extend(is_used.then(|| format!("pool {} has no nodes yet", pool.name)));
        }
        if !policy.classes.contains_key(&policy.default_class) {
            notes.push(
                "there is no default class, so a user who is not in exactly one needs `--class`"
                    .to_owned(),
            );
        }
        notes.extend(self.classes_that_bookings_bar());
        let waiting: Vec<_> =
            self.state.records().jobs.keys().filter_map(|job| self.queue.entry(*job)).collect();
        let stuck = waiting.into_iter().filter(|entry| {
            let headroom = self.headroom(entry.payer);
            !self.is_possible(entry.lane)
                || !(headroom.is_unlimited() || headroom.could_allow(self.least_charge(entry.lane)))
        });
        let stuck: Vec<_> = stuck.map(|entry| entry.job()).collect();
        notes.extend((!stuck.is_empty()).then(|| {
            format!("these jobs stay queued, and fit no node or quota: {}", listed(stuck))
        }));
        notes
    }

    /// Nothing changes unless all of it is sound. For a dry run, call this on a clone. With `may_start`, it
    /// starts at once what the policy allows, so as to report that.
    pub fn set_policy(
        &mut self,
        now: Timestamp,
        policy: Policy,
        may_start: bool,
    ) -> Result<PolicyEffect, PolicyError> {
        policy.check()?;
        let policy = Arc::new(policy);
        self.check_against_cluster(&Rules::new(policy.clone()))?;
        let changes = policy.changes_from(&self.rules.policy);
        let before = self.decided.len();
        if policy != self.rules.policy {
            self.decide(now, Event::PolicySet { policy });
        }
        for _ in 0..MAX_PASSES {
            if may_start && self.next_deadline(now).is_some_and(|at| at <= now) {
                self.schedule(now);
            }
        }
        let mut start = BTreeSet::new();
        let mut preempt = BTreeSet::new();
        for decision in &self.decided[before..] {
            match decision.event {
                Event::JobPlaced { job, .. } | Event::RoomClaimed { job, .. } => start.insert(job),
                Event::StopRequested { job, stop: Stop::Preempt(_), .. } => preempt.insert(job),
                _ => false,
            };
        }
        Ok(PolicyEffect {
            changes,
            start: Vec::from_iter(start),
            preempt: Vec::from_iter(preempt),
            notes: self.policy_notes(),
        })
    }
}
