//! What a Slurm script's partition, account and QOS mean here, and which nodes and network it gets.

use remuda_common::{
    base::{
        error::{UserError, quoted},
        ids::{ClassName, PoolName, UserName},
    },
    job::{
        slurm::Batch,
        spec::{JobSpec, NetworkMode},
    },
    policy::{Class, Policy},
};

use crate::{
    admission::{AdmissionView, feasibility::is_admissible},
    text::listed,
};

/// One of Slurm's ways of choosing a class.
#[derive(Clone, Copy)]
struct Directive<'a> {
    kind: &'static str,
    /// The names that the script gives.
    names: &'a [String],
    /// The names of this kind that a class answers to.
    aliases_of: fn(&Class) -> &[String],
}

/// The directives that the script uses, the most specific first.
fn directives(batch: &Batch) -> impl Iterator<Item = Directive<'_>> {
    let all = [
        Directive { kind: "QOS", names: batch.qos.as_slice(), aliases_of: |class| &class.qos },
        Directive {
            kind: "account",
            names: batch.account.as_slice(),
            aliases_of: |class| &class.accounts,
        },
        Directive {
            kind: "partition",
            names: &batch.partitions,
            aliases_of: |class| &class.partitions,
        },
    ];
    all.into_iter().filter(|directive| !directive.names.is_empty())
}

impl Directive<'_> {
    fn classes(self, policy: &Policy) -> Vec<(&ClassName, &Class)> {
        let mut classes = Vec::new();
        for name in self.names {
            classes.extend(policy.classes.iter().filter(|(class_name, class)| {
                class_name.as_str() == name || (self.aliases_of)(class).contains(name)
            }));
        }
        classes
    }

    /// A partition may name a pool in place of a class.
    fn pool(self, policy: &Policy) -> Option<&PoolName> {
        if self.kind != "partition" {
            return None;
        }
        policy.pools.keys().find(|pool| self.names.iter().any(|name| name == pool.as_str()))
    }

    fn describe(self) -> String {
        format!("{} {}", self.kind, quoted(&self.names.join(",")))
    }
}

/// Sets the job's class and pool from its directives. Where several directives map to classes, a
/// class that they all name wins, and else that of the most specific one.
pub(super) fn map_names(
    view: AdmissionView<'_>,
    user: &UserName,
    spec: &mut JobSpec,
) -> Result<(), UserError> {
    let Some(batch) = &spec.slurm else { return Ok(()) };
    if spec.class.is_some() || spec.booking.is_some() {
        return Ok(());
    }
    let policy = &view.cluster.rules.policy;
    let mut choices: Vec<(&ClassName, &Class)> = Vec::new();
    for directive in directives(batch) {
        let found = directive.classes(policy);
        if found.is_empty() {
            let known: Vec<_> = policy.classes.values().flat_map(directive.aliases_of).collect();
            if let Some(pool) = directive.pool(policy) {
                spec.pool.get_or_insert_with(|| pool.clone());
            } else if !known.is_empty() {
                return Err(UserError::new(format!("the policy has no {}", directive.describe()))
                    .hint(format!("it has: {}", listed(known))));
            }
        } else if choices.is_empty() {
            choices = found;
        } else if choices.iter().any(|class| found.contains(class)) {
            choices.retain(|class| found.contains(class));
        }
    }
    let groups = view.user_groups.of(user);
    let usual = policy.default_class_of(user, groups);
    let best = choices
        .into_iter()
        .min_by_key(|(name, class)| (!class.authorises(user, groups), *name != usual));
    spec.class = best.map(|(name, _)| name.clone());
    Ok(())
}

/// A script is on its node's network, as under Slurm, so that its workers and notebooks can be reached.
pub(super) fn choose_network(class: &Class, spec: &mut JobSpec) {
    if spec.slurm.is_some() && !spec.is_gang(0) {
        let of_class =
            if class.scripts_use_host_network { NetworkMode::Host } else { NetworkMode::Private };
        spec.network.get_or_insert(of_class);
    }
}

/// A note on the directives that have no effect.
pub(super) fn unmapped_names(policy: &Policy, spec: &JobSpec) -> Option<String> {
    let unmapped = directives(spec.slurm.as_ref()?).filter(|directive| {
        directive.classes(policy).is_empty() && directive.pool(policy).is_none()
    });
    let names = unmapped.map(Directive::describe).reduce(|all, name| format!("{all} or {name}"))?;
    Some(format!("the policy maps no {names} to a class, so that changes nothing here"))
}

/// Gives a script that states only totals the fewest nodes that could hold them.
pub(super) fn divide_among_nodes(view: AdmissionView<'_>, spec: &mut JobSpec) {
    let Some((division, whole)) =
        spec.slurm.as_mut().and_then(|batch| batch.divide.take()).zip(spec.roles.first().cloned())
    else {
        return;
    };
    let max_nodes = division.parts.min(view.cluster.index.nodes.len().min(1024) as u32);
    // Only a count that leaves each node with fewer parts can fit where the one before did not.
    let gains = |nodes: &u32| {
        *nodes == 1 || division.parts.div_ceil(*nodes) < division.parts.div_ceil(nodes - 1)
    };
    for nodes in (1..=max_nodes).filter(gains) {
        spec.roles[0] = division.among(nodes, &whole);
        if is_admissible(view, spec) {
            return;
        }
    }
    spec.roles[0] = whole;
}
