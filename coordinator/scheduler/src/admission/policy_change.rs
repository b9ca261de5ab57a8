//! Checks a new policy against the jobs, bookings and nodes that the cluster has.

use remuda_common::{
    base::{
        error::{ErrorCode, UserError},
        ids::JobId,
    },
    job::spec::JobSpec,
    policy::{Class, ClassPolicy, PolicyError},
};

use crate::{nodes::ClusterView, policy::compiled::CompiledPolicy, text::listed};

/// Refuses a policy that removes a class or a pool that is in use, or that puts a node in two
/// pools.
pub(crate) fn check_against_cluster(
    cluster: ClusterView<'_>,
    rules: &CompiledPolicy,
) -> Result<(), PolicyError> {
    let policy = &rules.policy;
    let current = &cluster.rules.policy;
    let jobs_with = |is_user: &dyn Fn(&JobSpec) -> bool| -> Vec<JobId> {
        let unfinished = cluster.state.jobs_after(JobId::NONE).filter(|job| job.finish.is_none());
        unfinished.filter(|job| is_user(&job.accepted.spec)).map(|job| job.id).collect()
    };
    for class in current.classes.keys().filter(|class| !policy.classes.contains_key(class)) {
        let jobs = jobs_with(&|spec| spec.class.as_ref() == Some(class));
        let bookings = cluster.state.bookings().filter(|booking| booking.class == *class);
        check_unused(
            &format!("class {class}"),
            jobs,
            bookings.map(|booking| booking.id.0).collect(),
        )?;
    }
    for pool in current.pools.keys().filter(|pool| !policy.pools.contains_key(pool)) {
        let jobs = jobs_with(&|spec| spec.pool.as_ref() == Some(pool));
        check_unused(&format!("pool {pool}"), jobs, Vec::new())?;
    }
    for node in &cluster.index.nodes {
        let mut pools = rules.pools_that_take(&node.name, &node.inventory.labels);
        if let Some(first) = pools.next()
            && let Some(second) = pools.next()
        {
            return Err(PolicyError::in_two_pools(
                &node.name,
                &rules.pools[first].name,
                &rules.pools[second].name,
            ));
        }
    }
    Ok(())
}

fn check_unused(what: &str, jobs: Vec<JobId>, bookings: Vec<u64>) -> Result<(), PolicyError> {
    let mut users = Vec::new();
    if !jobs.is_empty() {
        users.push(format!("jobs {}", listed(jobs)));
    }
    if !bookings.is_empty() {
        users.push(format!("bookings {}", listed(bookings)));
    }
    if users.is_empty() {
        return Ok(());
    }
    let error =
        UserError::new(format!("{what} cannot be removed: it has {}", users.join(", and ")))
            .code(ErrorCode::Conflict)
            .hint("keep it until they have ended; `users = []` closes a class to new jobs");
    Err(PolicyError { key: String::new(), error })
}

/// Notes on the policy in force. `stuck` are the waiting jobs that fit no node or quota.
pub(crate) fn policy_notes(cluster: ClusterView<'_>, stuck: Vec<JobId>) -> Vec<String> {
    let policy = &cluster.rules.policy;
    let mut notes = Vec::new();
    for pool in &cluster.rules.pools {
        let is_empty = cluster.nodes.capacity().size_of(pool.reach.clone()).is_zero();
        if is_empty && policy.classes.values().any(|class| policy.permits(class, &pool.name)) {
            notes.push(format!("pool {} has no nodes yet", pool.name));
        }
    }
    if !policy.classes.contains_key(&policy.default_class) {
        notes.push(
            "there is no default class, so a user who is not in exactly one needs `--class`"
                .to_owned(),
        );
    }
    notes.extend(classes_that_bookings_bar(cluster));
    if !stuck.is_empty() {
        notes.push(format!("these jobs stay queued, and fit no node or quota: {}", listed(stuck)));
    }
    notes
}

/// A note for each class whose jobs must keep off booked nodes, since they have no time limit and
/// cannot be preempted for a booking.
fn classes_that_bookings_bar(cluster: ClusterView<'_>) -> impl Iterator<Item = String> {
    let rules = cluster.rules;
    let classes = &cluster.rules.classes;
    classes.iter().filter_map(move |(name, class)| {
        let job = JobSpec { class: Some(name.clone()), ..JobSpec::default() };
        let pools = rules.reach_of(rules.group_of(&job));
        let yields_above = rules.yields_above(&job);
        let bars = |other: &Class| {
            other.policy == ClassPolicy::Reserve
                && pools.contains(&rules.pool(&other.pool))
                && yields_above.is_none_or(|priority| priority >= other.priority)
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
