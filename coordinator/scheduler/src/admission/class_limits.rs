//! Chooses a job's class, fills in the class's defaults, and holds the job to the class's limits.

use remuda_common::{
    api::booking::Booking,
    base::{
        error::{ErrorCode, UserError},
        ids::{ClassName, UserName},
        units::Seconds,
    },
    job::spec::{Accepted, DEFAULT_GRACE, JobSpec},
    policy::{Class, ClassPolicy},
};

use crate::{admission::AdmissionView, nodes::ClusterView, text::listed};

use super::slurm_mapping;

/// Completes the job for its class, or refuses it. Applying this twice changes nothing more.
pub(super) fn apply(view: AdmissionView<'_>, accepted: &mut Accepted) -> Result<(), UserError> {
    let ClusterView { state, rules, .. } = view.cluster;
    let user = &accepted.user.name;
    let spec = &mut accepted.spec;
    slurm_mapping::map_names(view, user, spec)?;
    let booking = spec.booking.map(|id| state.find_booking(id)).transpose()?;
    let name = match booking {
        Some(booking) => class_of_booking(booking, user, spec.class.as_ref())?,
        None => class_for(view, user, spec.class.as_ref())?,
    };
    spec.class = Some(name.clone());
    check_pool(view.cluster, spec)?;
    slurm_mapping::divide_among_nodes(view, spec);

    let class = rules.class(&name).1;
    slurm_mapping::choose_network(class, spec);
    apply_time_limit(&name, class, spec)?;
    apply_grace(&name, class, booking, spec)?;
    if spec.opportunistic && !class.allow_opportunistic {
        return Err(UserError::new(format!("class {name} allows no opportunistic jobs")));
    }
    if spec.no_preempt
        && class.policy == ClassPolicy::FairShare
        && !rules.policy.has_explicit_allotment(user, class)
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

/// The class that the job names, or else the user's usual one, if the user may use it.
fn class_for(
    view: AdmissionView<'_>,
    user: &UserName,
    named: Option<&ClassName>,
) -> Result<ClassName, UserError> {
    let policy = &view.cluster.rules.policy;
    let groups = view.user_groups.of(user);
    let name = named.unwrap_or_else(|| policy.default_class_of(user, groups));
    let message = match (policy.classes.get(name), named) {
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
    let is_unknown = named.is_some() && !policy.classes.contains_key(name);
    let code = if is_unknown { ErrorCode::NotFound } else { ErrorCode::ClassForbids };
    Err(UserError::new(message).code(code).hint(if usable.is_empty() {
        format!("no class has {user} among its users; ask an admin")
    } else {
        format!("{user} may use: {}", listed(usable))
    }))
}

/// Checks that the job's class may use the pool that the job names.
pub(crate) fn check_pool(cluster: ClusterView<'_>, spec: &JobSpec) -> Result<(), UserError> {
    let policy = &cluster.rules.policy;
    let (position, class) = cluster.rules.class_of(spec);
    let Some(pool) = spec.pool.as_ref().filter(|pool| !policy.permits(class, pool)) else {
        return Ok(());
    };
    let name = &cluster.rules.classes[position].0;
    let permitted = policy.pools.keys().filter(|pool| policy.permits(class, pool));
    Err(UserError::new(format!("class {name} has no pool {pool}"))
        .hint(format!("it may use: {}", listed(permitted.collect()))))
}

fn class_of_booking(
    booking: &Booking,
    user: &UserName,
    named: Option<&ClassName>,
) -> Result<ClassName, UserError> {
    if booking.user != *user && !booking.guests.contains(user) {
        return Err(UserError::new(format!(
            "booking {} is {}'s, and {user} is not its guest",
            booking.id, booking.user
        ))
        .code(ErrorCode::Forbidden));
    }
    if named.is_some_and(|class| *class != booking.class) {
        return Err(UserError::new(format!(
            "booking {} is of class {}",
            booking.id, booking.class
        ))
        .code(ErrorCode::InvalidInput)
        .hint("leave out `--class`"));
    }
    Ok(booking.class.clone())
}

fn apply_time_limit(name: &ClassName, class: &Class, spec: &mut JobSpec) -> Result<(), UserError> {
    let max_shell_time =
        class.max_time.map_or(class.max_shell_time, |max| max.min(class.max_shell_time));
    if spec.shell {
        spec.time_limit.get_or_insert(class.default_shell_time.min(max_shell_time));
    }
    if spec.booking.is_none() {
        spec.time_limit = spec.time_limit.or(class.default_time).or(class.max_time);
    }
    let Some(asked) = spec.time_limit else { return Ok(()) };
    if let Some(max) = class.max_time
        && asked > max
    {
        return Err(too_long(name, "a time limit", asked, max));
    }
    if spec.shell && asked > max_shell_time {
        return Err(too_long(name, "shells a time limit", asked, max_shell_time));
    }
    Ok(())
}

/// A grace period that is too long is refused, unless it is the default, which is shortened.
fn apply_grace(
    name: &ClassName,
    class: &Class,
    booking: Option<&Booking>,
    spec: &mut JobSpec,
) -> Result<(), UserError> {
    let half_of_booking =
        booking.map(|booking| Seconds(booking.end.since(booking.start).as_secs() / 2));
    let caps = [
        class.max_grace.map(|max| (max, "a grace period")),
        spec.opportunistic
            .then_some((class.max_opportunistic_grace, "opportunistic jobs a grace period")),
        half_of_booking.map(|max| (max, "jobs in this booking a grace period")),
    ];
    if let Some((max, what)) = caps.into_iter().flatten().min()
        && spec.grace > max
    {
        if spec.grace != DEFAULT_GRACE {
            return Err(too_long(name, what, spec.grace, max));
        }
        spec.grace = max;
    }
    Ok(())
}

fn too_long(class: &ClassName, what: &str, asked: Seconds, max: Seconds) -> UserError {
    UserError::new(format!("class {class} allows {what} of at most {max}, not {asked}"))
        .hint("`remuda policy show` has each class's terms")
}
