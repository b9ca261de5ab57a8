//! Why a waiting job does not fit on each node.

use std::{cmp::Reverse, collections::BTreeSet, mem::discriminant};

use remuda_common::{
    api::{
        fit_error::{FitError, Remedy},
        pending_reason::PendingReason,
    },
    base::{
        ids::{NodeName, RoleName},
        units::{Bytes, Cpus},
    },
    job::spec::JobSpec,
    node::resources::Resources,
};

use crate::{
    allocation::{Candidate, PassView},
    backfill::eligibility::Eligibility,
    nodes::{ClusterView, free_resources::NodePosition, index::BookingWindow},
    placement::{fit::ResolvedRequest, gang::Gang, shape::Shape},
    queue::entry::BypassMask,
};

/// How well one role fits on the nodes.
pub(crate) struct RoleFit {
    /// How many of the role's tasks would fit now.
    pub room_for: u32,
    /// One group for each kind of refusal, the most promising first.
    pub refusals: Vec<RefusalGroup>,
}

/// The nodes that refuse for one kind of reason, represented by the most promising of them.
pub(crate) struct RefusalGroup {
    pub node: NodePosition,
    pub refusal: FitError,
    pub node_count: usize,
    promise: Promise,
}

/// How near a node is to taking the job. Greater is nearer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Promise {
    remedy: Remedy,
    is_held: bool,
    is_suitable: bool,
    free_gpus: i64,
    node: Reverse<NodePosition>,
}

/// How well a unit fits on the nodes. It is the same for all jobs of one shape and bypass mask.
#[derive(Clone)]
pub(crate) struct NodeFit {
    /// The role that is furthest from having room.
    pub role: usize,
    pub reason: PendingReason,
}

/// How many of the role's tasks the node would take now, or the first thing in the way.
fn check_node(
    cluster: ClusterView<'_>,
    request: &ResolvedRequest,
    position: NodePosition,
    eligibility: Eligibility<'_>,
) -> Result<u32, FitError> {
    let node = &cluster.index.nodes[position];
    request.could_hold(node)?;
    if !node.open
        && let Some(snapshot) = cluster.node(&node.name)
    {
        snapshot.is_open()?;
    }
    request.has_enough_left(node)?;
    if let Some(drain) = eligibility.drain_in_the_way(position) {
        return Err(FitError::Drained { drain: drain.clone() });
    }
    if let Some(&BookingWindow { booking, start, end, .. }) =
        eligibility.booking_in_the_way(position)
    {
        return Err(FitError::Booked { booking, start, end });
    }
    let mut count = request.slot_count(node, &node.room).map_err(|shortage| {
        match cluster.state.claims_on(&node.name).next() {
            Some((job, _)) if request.slot_count(node, &node.ungranted(cluster.state)).is_ok() => {
                FitError::HeldFor { job, until: None }
            }
            _ => request.refusal(shortage, node, &node.room),
        }
    })?;
    if let Some(pending) = eligibility.gpu_drains(position).last() {
        count = request.slot_count(node, &pending.room).map_err(|_| FitError::GpuDrained {
            gpu: node.inventory.gpus[pending.gpu].index,
            drain: pending.drain.clone(),
        })?;
    }
    let Some(reservation) = eligibility.reservation_in_the_way(position) else { return Ok(count) };
    let spare = eligibility.room(position).and_then(|room| request.slot_count(node, room).ok());
    spare.ok_or(FitError::HeldFor { job: reservation.job(), until: reservation.plan.at })
}

pub(crate) fn role_fit(
    cluster: ClusterView<'_>,
    request: &ResolvedRequest,
    nodes: impl IntoIterator<Item = NodePosition>,
    eligibility: Eligibility<'_>,
) -> RoleFit {
    let mut room_for = 0;
    let mut refusals = Vec::<RefusalGroup>::new();
    for node in nodes {
        let refusal = match check_node(cluster, request, node, eligibility) {
            Ok(count) => {
                room_for += count;
                continue;
            }
            Err(refusal) => refusal,
        };
        let promise = Promise {
            remedy: refusal.remedy(),
            is_held: matches!(refusal, FitError::HeldFor { .. }),
            is_suitable: !refusal.rules_out_node(),
            free_gpus: cluster.index.nodes[node].room.free_gpus(),
            node: Reverse(node),
        };
        match refusals
            .iter_mut()
            .find(|group| discriminant(&group.refusal) == discriminant(&refusal))
        {
            Some(group) if group.promise > promise => group.node_count += 1,
            Some(group) => {
                *group = RefusalGroup { node, refusal, node_count: group.node_count + 1, promise }
            }
            None => refusals.push(RefusalGroup { node, refusal, node_count: 1, promise }),
        }
    }
    refusals.sort_by_key(|group| Reverse(group.promise));
    RoleFit { room_for, refusals }
}

/// Enough nodes to find all the room and the most promising refusal. Among the nodes with no GPU
/// free or claimed, none is more promising than the first that only needs waiting for.
fn nodes_to_check(
    cluster: ClusterView<'_>,
    request: &ResolvedRequest,
    eligibility: Eligibility<'_>,
) -> Vec<NodePosition> {
    let index = cluster.index;
    let is_merely_full = |node: &NodePosition| {
        !index.with_free_gpus.contains(node)
            && check_node(cluster, request, *node, eligibility)
                .is_err_and(|refusal| refusal.remedy() == Remedy::Waiting)
    };
    if request.devices > 0
        && let Some(full) = index.positions().find(is_merely_full)
    {
        let claimed =
            cluster.state.index().claimants_on.keys().filter_map(|name| index.position(name));
        let others: BTreeSet<NodePosition> = claimed.chain([full]).collect();
        return others.union(&index.with_free_gpus).copied().collect();
    }
    index.positions().collect()
}

pub(crate) fn node_fit(view: &PassView<'_>, candidate: &Candidate<'_>) -> Option<NodeFit> {
    let cluster = view.cluster;
    let Candidate { class, eligibility, .. } = *candidate;
    let gang = Gang::new(&class.shape, &cluster.index.kinds);
    let fits = gang.requests.iter().zip(&class.shape.positions).map(|(request, role)| {
        let nodes = nodes_to_check(cluster, request, eligibility);
        (*role, request.demand.replicas, role_fit(cluster, request, nodes, eligibility))
    });
    let (role, tasks, fit) =
        fits.min_by_key(|(_, tasks, fit)| u64::from(fit.room_for) * 1000 / u64::from(*tasks))?;
    let nearest = fit.refusals.into_iter().next();
    let node = nearest.as_ref().map(|group| cluster.index.nodes[group.node].name.clone());
    let refusal = nearest.map(|group| group.refusal);
    let reason = PendingReason {
        role: RoleName::main(),
        tasks,
        room_for: fit.room_for,
        node,
        refusal,
        restraint: None,
    };
    Some(NodeFit { role, reason })
}

/// What the job would be charged on the nodes that it would get now, or else its smallest charge.
pub(crate) fn likely_charge(view: &PassView<'_>, candidate: &Candidate<'_>) -> Resources {
    let index = view.cluster.index;
    let gang = Gang::new(&candidate.class.shape, &index.kinds).min_size();
    let rooms = candidate.eligibility.rooms(gang.candidates(index));
    match gang.place(&mut view.scorer(), &rooms) {
        Some(slots) => index.charge(&slots),
        None => candidate.class.min_charge(index, &gang),
    }
}

/// The node where a task of this role would most likely start, and the CPUs and memory that it
/// would get there.
pub(crate) fn likely_size(
    view: &PassView<'_>,
    spec: &JobSpec,
    role: usize,
) -> Option<(NodeName, Cpus, Bytes)> {
    let ClusterView { rules, index, .. } = view.cluster;
    let stage =
        (0..=spec.last_stage()).find(|stage| spec.roles_of_stage(*stage).contains(&role))?;
    let shape = Shape::of_stage(spec, stage, rules);
    let role = shape.positions.iter().position(|position| *position == role)?;
    let gang = Gang::new(&shape, &index.kinds);
    let request = gang.requests.get(role)?;
    let rooms = view.eligibility(&shape, BypassMask::NONE).rooms(index.positions());
    let slots = gang.place(&mut view.scorer(), &rooms).unwrap_or_default();
    if let Some(slot) = slots.iter().find(|slot| slot.role == role) {
        return Some((index.nodes[slot.node].name.clone(), slot.cpus, slot.memory));
    }
    let node = index.nodes.iter().find(|node| request.could_hold(node).is_ok())?;
    let (cpus, memory) = request.usual_size(node);
    Some((node.name.clone(), cpus, memory))
}
