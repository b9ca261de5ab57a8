//! Holds a new job to the terms of its class, and says what its submitter may not expect.

use std::fmt::Display;

use remuda_common::{
    base::{
        error::UserError,
        ids::{ClassName, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::spec::{Accepted, DEFAULT_GRACE, JobSpec},
    policy::{ClassPolicy, Groups, Order},
};

use crate::{
    Scheduler,
    gang::{Gang, Shape},
};

const MAX_LISTED: usize = 20;

pub(crate) fn listed(items: Vec<impl Display>) -> String {
    let first =
        items.iter().take(MAX_LISTED).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(MAX_LISTED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl Scheduler {
    pub(crate) fn groups_of(&self, user: &UserName) -> &Groups {
        static NONE: Groups = Groups::new();
        self.groups.get(user).unwrap_or(&NONE)
    }

    fn class_for(
        &self,
        user: &UserName,
        named: Option<&ClassName>,
    ) -> Result<ClassName, UserError> {
        let policy = &self.rules.policy;
        let groups = self.groups_of(user);
        let name = named.unwrap_or_else(|| policy.usual_class(user, groups));
        let fault = match (policy.classes.get(name), named) {
            (Some(class), _) if class.authorises(user, groups) => return Ok(name.clone()),
            (Some(_), Some(_)) => format!("{user} may not use class {name}"),
            (None, Some(_)) => format!("there is no class {name}"),
            (_, None) => "the job needs a `--class`".to_owned(),
        };
        let usable: Vec<_> = policy
            .classes
            .iter()
            .filter(|(_, class)| class.authorises(user, groups))
            .map(|(name, _)| name)
            .collect();
        Err(UserError::new(fault).hint(if usable.is_empty() {
            format!("no class has {user} among its users; ask an admin")
        } else {
            format!("{user} may use: {}", listed(usable))
        }))
    }

    pub(crate) fn check_pool(&self, spec: &JobSpec) -> Result<(), UserError> {
        let policy = &self.rules.policy;
        let (position, class) = self.rules.class_of(spec);
        let Some(pool) = spec.pool.as_ref().filter(|pool| !policy.permits(class, pool)) else {
            return Ok(());
        };
        let name = &self.rules.classes[position].0;
        let permitted = policy.pools.keys().filter(|pool| policy.permits(class, pool));
        Err(UserError::new(format!("class {name} has no pool {pool}"))
            .hint(format!("it may use: {}", listed(permitted.collect()))))
    }

    /// Fills in its class and the class's defaults. Doing this again changes nothing.
    pub(crate) fn apply_terms(
        &self,
        Accepted { user, spec, .. }: &mut Accepted,
    ) -> Result<(), UserError> {
        let user = &user.name;
        spec.check()?;
        self.map_slurm_names(user, spec)?;
        let booking = spec.booking.map(|id| self.booking(id)).transpose()?;
        let name = match booking {
            None => self.class_for(user, spec.class.as_ref())?,
            Some(booking) if booking.user != *user && !booking.guests.contains(user) => {
                return Err(UserError::new(format!(
                    "booking {} is {}'s, and {user} is not its guest",
                    booking.id, booking.user
                )));
            }
            Some(booking) if spec.class.as_ref().is_some_and(|class| *class != booking.class) => {
                return Err(UserError::new(format!(
                    "booking {} is of class {}",
                    booking.id, booking.class
                ))
                .hint("leave out `--class`"));
            }
            Some(booking) => booking.class.clone(),
        };
        spec.class = Some(name.clone());
        self.check_pool(spec)?;
        let class = self.rules.class(&name).1;
        self.divide_slurm_job(spec);
        let longest_shell =
            class.max_time.map_or(class.max_shell_time, |most| most.min(class.max_shell_time));
        if spec.shell {
            spec.time_limit = spec.time_limit.or(Some(class.default_shell_time.min(longest_shell)));
        }
        if spec.booking.is_none() {
            spec.time_limit = spec.time_limit.or(class.default_time).or(class.max_time);
        }
        let too_long = |what: &str, asked: Seconds, most: Seconds| {
            UserError::new(format!("class {name} allows {what} of at most {most}, not {asked}"))
                .hint("`remuda policy show` has each class's terms")
        };
        if let Some((asked, most)) = spec.time_limit.zip(class.max_time).filter(|(a, b)| a > b) {
            return Err(too_long("a time limit", asked, most));
        }
        if let Some(asked) = spec.time_limit.filter(|asked| spec.shell && *asked > longest_shell) {
            return Err(too_long("shells a time limit", asked, longest_shell));
        }
        let half_of_booking =
            booking.map(|booking| Seconds(booking.end.since(booking.start).as_secs() / 2));
        let graces = [
            class.max_grace.map(|most| (most, "a grace period")),
            spec.opportunistic
                .then_some((class.max_opportunistic_grace, "opportunistic jobs a grace period")),
            half_of_booking.map(|most| (most, "jobs in this booking a grace period")),
        ];
        if let Some((most, what)) = graces.into_iter().flatten().min()
            && spec.grace > most
        {
            if spec.grace != DEFAULT_GRACE {
                return Err(too_long(what, spec.grace, most));
            }
            spec.grace = most;
        }
        if spec.opportunistic && !class.allow_opportunistic {
            return Err(UserError::new(format!("class {name} allows no opportunistic jobs")));
        }
        if spec.no_preempt
            && class.policy == ClassPolicy::FairShare
            && !self.rules.policy.has_explicit_allotment(user, class)
        {
            return Err(UserError::new(format!(
                "{user} has no allotment, and so cannot opt out of preemption"
            ))
            .hint(format!(
                "an admin gives one with `remuda policy set 'users.\"{user}\".allotment.gpus' N`"
            )));
        }
        Ok(())
    }

    /// For a job whose terms have been applied.
    pub(crate) fn notes(&self, now: Timestamp, job: &Accepted) -> Vec<String> {
        let spec = &job.spec;
        let payer = self.peek_payer(&job.user.name, &job.spec);
        let policy = &self.rules.policy;
        let run = self.predict(job);
        let late = spec.deadline.and_then(|deadline| match spec.time_limit {
            _ if now + run > deadline => Some(format!(
                "it cannot make its deadline of {deadline:#} if it runs for {run}, as expected"
            )),
            Some(limit) if now + limit > deadline => Some(format!(
                "it will miss its deadline of {deadline:#} if it needs all of its {limit}"
            )),
            _ => None,
        });
        let is_unheeded = (spec.priority != 0 || spec.deadline.is_some())
            && matches!(policy.order, Order::FirstCome | Order::Shortest);
        let headroom = self.headroom_as(&job.user.name, payer);
        let too_large = (!headroom.is_unlimited())
            .then(|| {
                Gang::new(&Shape::of_stage(spec, 0, &self.rules), &self.fleet.kinds)
                    .least_charge(&self.fleet)
            })
            .and_then(|least| {
                self.restraint_as(|_| job.user.name.clone(), &headroom.emptied(), least)
            });
        let notes = [
            late,
            is_unheeded.then(|| {
                format!(
                    "the queue's order is {}, so a priority or deadline does not move it",
                    policy.order
                )
            }),
            too_large.map(|restraint| {
                format!("it waits until the policy changes, since by itself it is {restraint}")
            }),
            self.unmapped_slurm_names(spec),
            spec.slurm
                .as_ref()
                .and_then(|batch| batch.warning)
                .filter(|_| spec.time_limit.is_none())
                .map(|_| "it has no time limit, so --signal changes nothing".to_owned()),
            policy.paused.then(|| "the scheduler is paused, so it waits".to_owned()),
        ];
        notes.into_iter().flatten().collect()
    }
}
