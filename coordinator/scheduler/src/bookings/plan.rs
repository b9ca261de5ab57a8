//! Chooses the nodes for a new booking. A booking is a promise, so it is refused unless its nodes
//! are sure to be free.

use std::ops::Range;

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
    admission::{AdmissionView, class_limits::check_pool, feasibility::why_never_fits},
    fair_share::ShareView,
    nodes::{ClusterView, drain::JUST_NOW, index::IndexedNode},
    placement::fit::ResolvedRequest,
    policy::accounts::ChargeKey,
    text::listed,
};

/// What must leave a node for a booking. Less is better.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Evictions {
    tasks: usize,
    /// The longest of those tasks' grace periods.
    notice: Seconds,
}

/// Plans a booking. Its owner's quota is checked apart, by [`check_booking_quota`].
pub(crate) fn plan_booking(
    now: Timestamp,
    view: AdmissionView<'_>,
    user: UserName,
    request: BookingRequest,
    is_operator: bool,
) -> Result<Booking, UserError> {
    let cluster = view.cluster;
    let records = cluster.state.records();
    if records.bookings.len() >= limits::BOOKINGS
        || request.guests.len().max(request.hosts.len()) > limits::TASKS as usize
    {
        return Err(UserError::new(format!(
            "there are at most {} bookings, each of {} nodes and guests",
            limits::BOOKINGS,
            limits::TASKS
        )));
    }
    // No user can take the last bookings from the others.
    let own = records.bookings.values().filter(|booking| booking.user == user).count();
    if !is_operator && own >= limits::BOOKINGS - records.bookings.len() {
        return Err(UserError::new(format!(
            "{user} has {own} bookings, which is their share of the cluster's {}",
            limits::BOOKINGS
        ))
        .hint(
            "a user may have as many bookings as are still free; cancel some, or book longer ones",
        ));
    }
    check_labels(&request.labels)?;
    let class = booking_class(view, &user, request.class.as_ref(), is_operator)?;
    let wanted = window_of(cluster, now, &request, &class, is_operator)?;
    let guests = request.guests.clone();
    let node_request = resolve_request(cluster, request, &class)?;
    let priority = cluster.rules.class(&class).1.priority;
    let chosen = choose_nodes(now, cluster, &node_request, &wanted, priority)?;

    let notice = chosen.iter().map(|(evictions, _)| evictions.notice).max().unwrap_or_default();
    let start = wanted.start.max(now + notice);
    let end = start + wanted.end.since(wanted.start);
    for (_, node) in &chosen {
        if let Err(cause) = check_unbooked(node, start, end) {
            return Err(UserError::new(format!(
                "it could start only at {start:#}, and {} {cause}",
                node.name
            ))
            .hint("try a shorter `--time`"));
        }
    }
    let nodes = chosen.iter().map(|(_, node)| node.name.clone()).collect();
    let charge = chosen.iter().map(|(_, node)| node.size).sum();
    Ok(Booking {
        id: BookingId(records.last_booking + 1),
        user,
        guests,
        class,
        nodes,
        start,
        end,
        charge,
    })
}

pub(crate) fn check_booking_quota(
    shares: ShareView<'_>,
    key: ChargeKey,
    booking: &Booking,
) -> Result<(), UserError> {
    let headroom = shares.headroom(key).without_kept_room();
    match headroom.refusal(shares.rules, &booking.user, booking.charge) {
        Some(reason) => Err(UserError::new(format!("the booking would be {reason}"))),
        None => Ok(()),
    }
}

/// The class that the request names, or else the only one in which the user may book.
fn booking_class(
    view: AdmissionView<'_>,
    user: &UserName,
    named: Option<&ClassName>,
    is_operator: bool,
) -> Result<ClassName, UserError> {
    let classes =
        view.cluster.rules.classes.iter().filter(|(_, class)| class.policy == ClassPolicy::Reserve);
    let usable: Vec<_> = classes
        .filter(|(_, class)| is_operator || class.authorises(user, view.user_groups.of(user)))
        .map(|(name, _)| name)
        .collect();
    match (named, &usable[..]) {
        (Some(name), _) if usable.contains(&name) => Ok(name.clone()),
        (None, [only]) => Ok((*only).clone()),
        (_, []) => Err(UserError::new(format!("{user} has no class in which to book machines"))
            .hint("an admin adds one to the policy, with `policy = \"reserve\"`")),
        _ => Err(UserError::new(format!(
            "{user} may book machines in these classes: {}",
            listed(usable)
        ))
        .hint("pick one with `--class`")),
    }
}

/// The time that the request asks for.
fn window_of(
    cluster: ClusterView<'_>,
    now: Timestamp,
    request: &BookingRequest,
    class: &ClassName,
    is_operator: bool,
) -> Result<Range<Timestamp>, UserError> {
    let terms = cluster.rules.class(class).1;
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
    let length =
        length.ok_or_else(|| UserError::new("the booking has no length").hint("give `--time`"))?;
    let max_duration = terms.max_time.unwrap_or(limits::TIME);
    if !(Seconds(1)..=max_duration).contains(&length) {
        return Err(UserError::new(format!(
            "a booking in class {class} lasts from 1s to {max_duration}, not {length}"
        )));
    }
    Ok(start.max(now)..start.max(now) + length)
}

/// Turns the request into that of a job with one task on each node, and checks that enough nodes
/// suit it.
fn resolve_request(
    cluster: ClusterView<'_>,
    request: BookingRequest,
    class: &ClassName,
) -> Result<ResolvedRequest, UserError> {
    let BookingRequest { pool, nodes, hosts, labels, gpus, gpu_model, .. } = request;
    let count = nodes.unwrap_or(hosts.len().max(1) as u32);
    if !(1..=limits::TASKS).contains(&count.into()) {
        return Err(UserError::new(format!(
            "a booking has from 1 to {} nodes, not {count}",
            limits::TASKS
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
    let spec = JobSpec {
        name: "booking".to_owned(),
        class: Some(class.clone()),
        pool,
        roles: vec![role],
        ..JobSpec::default()
    };
    check_pool(cluster, &spec)?;
    spec.check()?;

    let role = &spec.roles[0];
    let resolved = ResolvedRequest {
        scope: cluster.rules.scope_of(&spec),
        ..ResolvedRequest::new(role.demand(), &cluster.index.kinds)
    };
    let suitable =
        cluster.index.nodes.iter().filter(|node| resolved.could_hold(node).is_ok()).count();
    if (1..count as usize).contains(&suitable) {
        let suitable = counted(suitable, "node");
        return Err(UserError::new(format!(
            "only {suitable} could be booked so, of {count} wanted"
        )));
    }
    match why_never_fits(cluster, role, &resolved) {
        // A hint about tasks means nothing here.
        Some(error) if role.hosts.is_empty() => Err(error.hint("`remuda nodes` lists the nodes")),
        Some(error) => Err(error),
        None => Ok(resolved),
    }
}

/// Picks the smallest nodes that are sure to be free, and of those the ones with the least to
/// evict.
fn choose_nodes<'a>(
    now: Timestamp,
    cluster: ClusterView<'a>,
    request: &ResolvedRequest,
    window: &Range<Timestamp>,
    priority: i32,
) -> Result<Vec<(Evictions, &'a IndexedNode)>, UserError> {
    let count = request.demand.replicas as usize;
    let mut free = Vec::new();
    let mut last_refusal = String::new();
    for node in
        cluster.index.nodes.iter().filter(|node| request.slot_count(node, &node.idle).is_ok())
    {
        match evictions_for(cluster, now, node, window, priority) {
            Ok(evictions) => free.push((evictions, node)),
            Err(cause) => last_refusal = format!(": {} {cause}", node.name),
        }
    }
    if free.len() < count {
        let free = counted(free.len(), "node");
        return Err(UserError::new(format!(
            "only {free} of {count} would surely be free from {:#}{last_refusal}",
            window.start
        ))
        .hint("try a later `--start`, or fewer nodes"));
    }
    free.sort_by_key(|(evictions, node)| (node.size.gpus, *evictions, &node.name));
    free.truncate(count);
    Ok(free)
}

/// What must leave a node for the window, or else why the node is not sure to be free. A window
/// that starts now may be moved by the notice.
fn evictions_for(
    cluster: ClusterView<'_>,
    now: Timestamp,
    node: &IndexedNode,
    &Range { start, end }: &Range<Timestamp>,
    priority: i32,
) -> Result<Evictions, String> {
    check_unbooked(node, start, end)?;
    if let Some(drain) = node.drain.as_ref().filter(|drain| drain.at < end) {
        return Err(format!("is {drain}"));
    }
    if let Some(refusal) = cluster.node(&node.name).and_then(|snapshot| snapshot.is_open().err())
        && (node.is_lost || start <= now)
    {
        return Err(refusal.to_string());
    }
    if let Some((job, _)) = cluster.state.claims_on(&node.name).next() {
        return Err(format!("is held for job {job}"));
    }
    let mut evictions = Evictions::default();
    for (job, attempt) in cluster.state.attempts_on(&node.name) {
        let spec = &job.accepted.spec;
        let booked_until = cluster.state.booking_of(job).map(|booking| booking.end);
        let ends = job.latest_end(attempt).into_iter().chain(booked_until);
        if ends.min().is_some_and(|end| end <= start) {
            continue;
        }
        let is_young =
            !spec.opportunistic && attempt.began_at() + cluster.rules.policy.min_run > start;
        let must_stay = is_young
            || cluster.rules.yields_above(spec).is_none_or(|yields_above| yields_above >= priority);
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

fn check_unbooked(node: &IndexedNode, start: Timestamp, end: Timestamp) -> Result<(), String> {
    let other = node.windows.iter().find(|other| other.start < end && start < other.end);
    other.map_or(Ok(()), |other| {
        Err(format!("is in booking {} until {:#}", other.booking, other.end))
    })
}
