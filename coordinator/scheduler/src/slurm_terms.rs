//! What a Slurm script's partition, account and QOS mean here, and how many nodes it gets.

use remuda_common::{
    base::{
        error::{UserError, quoted},
        ids::{ClassName, PoolName, UserName},
    },
    job::{slurm::Batch, spec::JobSpec},
    policy::Class,
};

use crate::{Scheduler, terms::listed};

/// One way of asking: what it is called, the names given, and those that a class answers to.
type Naming<'a> = (&'static str, &'a [String], fn(&Class) -> &[String]);

/// The most telling first.
fn namings(batch: &Batch) -> impl Iterator<Item = Naming<'_>> {
    let all: [Naming<'_>; 3] = [
        ("QOS", batch.qos.as_slice(), |class| &class.qos),
        ("account", batch.account.as_slice(), |class| &class.accounts),
        ("partition", &batch.partitions, |class| &class.partitions),
    ];
    all.into_iter().filter(|(_, names, _)| !names.is_empty())
}

impl Scheduler {
    fn classes_for(&self, (_, names, of_class): Naming<'_>) -> Vec<(&ClassName, &Class)> {
        let classes = &self.rules.policy.classes;
        let answers = |name: &String| {
            let name = name.clone();
            classes
                .iter()
                .filter(move |(own, class)| own.as_str() == name || of_class(class).contains(&name))
        };
        names.iter().flat_map(answers).collect()
    }

    fn pool_for(&self, (what, names, _): Naming<'_>) -> Option<&PoolName> {
        self.rules
            .policy
            .pools
            .keys()
            .find(|pool| what == "partition" && names.iter().any(|name| name == pool.as_str()))
    }

    /// Where several names map, a class that has them all wins, and else that of the most telling.
    pub(crate) fn map_slurm_names(
        &self,
        user: &UserName,
        spec: &mut JobSpec,
    ) -> Result<(), UserError> {
        let Some(batch) =
            spec.slurm.as_ref().filter(|_| spec.class.is_none() && spec.booking.is_none())
        else {
            return Ok(());
        };
        let mut choices: Vec<(&ClassName, &Class)> = Vec::new();
        for naming @ (what, names, of_class) in namings(batch) {
            let found = self.classes_for(naming);
            let known: Vec<_> = self.rules.policy.classes.values().flat_map(of_class).collect();
            match self.pool_for(naming) {
                _ if choices.is_empty() && !found.is_empty() => choices = found,
                _ if choices.iter().any(|class| found.contains(class)) => {
                    choices.retain(|class| found.contains(class))
                }
                _ if !found.is_empty() => {}
                Some(pool) => spec.pool = spec.pool.take().or(Some(pool.clone())),
                None if known.is_empty() => {}
                None => {
                    return Err(UserError::new(format!(
                        "the policy has no {what} {}",
                        quoted(&names.join(","))
                    ))
                    .hint(format!("it has: {}", listed(known))));
                }
            }
        }
        let usual = self.rules.policy.usual_class(user, self.groups_of(user));
        let best = choices.into_iter().min_by_key(|(name, class)| {
            (!class.authorises(user, self.groups_of(user)), *name != usual)
        });
        spec.class = best.map(|(name, _)| name.clone());
        Ok(())
    }

    pub(crate) fn unmapped_slurm_names(&self, spec: &JobSpec) -> Option<String> {
        let unmapped = namings(spec.slurm.as_ref()?)
            .filter(|it| self.classes_for(*it).is_empty() && self.pool_for(*it).is_none());
        let names = unmapped.map(|(what, names, _)| format!("{what} {}", quoted(&names.join(","))));
        let names = names.reduce(|all, name| format!("{all} or {name}"))?;
        Some(format!("the policy maps no {names} to a class, so that changes nothing here"))
    }

    /// A script that gives only totals gets the fewest nodes that could hold them.
    pub(crate) fn divide_slurm_job(&self, spec: &mut JobSpec) {
        let Some((division, whole)) = spec
            .slurm
            .as_mut()
            .and_then(|batch| batch.divide.take())
            .zip(spec.roles.first().cloned())
        else {
            return;
        };
        let most = division.parts.min(self.fleet.machines.len().min(1024) as u32);
        // Only a count that leaves each node with fewer parts can fit where the one before did not.
        let gains = |nodes: &u32| {
            *nodes == 1 || division.parts.div_ceil(*nodes) < division.parts.div_ceil(nodes - 1)
        };
        for nodes in (1..=most).filter(gains) {
            spec.roles[0] = division.among(nodes, &whole);
            if self.admit(spec, false).is_ok() {
                return;
            }
        }
        spec.roles[0] = whole;
    }
}
