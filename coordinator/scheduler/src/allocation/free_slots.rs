//! Chooses slots for a job from the resources that are free now.

use std::collections::VecDeque;

use remuda_common::{
    base::units::{Bytes, Cpus},
    node::resources::Resources,
};

use crate::{
    allocation::{Candidate, PassView},
    fair_share::quota::Headroom,
    nodes::{
        free_resources::{FreeResources, NodePosition, Slot, all_slots_fit},
        index::NodeIndex,
    },
    placement::{gang::Gang, score::Affinity},
};

/// How many different kinds of node are remembered while skipping nodes that are alike.
const RECENT_KINDS: usize = 8;

/// The best slots that the job may use now, whatever its quotas say.
pub(crate) fn choose_slots(view: &PassView<'_>, candidate: &Candidate<'_>) -> Option<Vec<Slot>> {
    let mut scorer = view.placer.scorer_for(view.cluster, candidate.job);
    let rooms = rooms_to_compare(view.cluster.index, candidate, &scorer.affinity);
    if let Some(slots) = candidate.class.gang.place(&mut scorer, &rooms) {
        return Some(slots);
    }
    // Placement is greedy, and may miss an arrangement that the job's reservation has found.
    let reserved = &view.backfill.reservation_of(candidate.job.id)?.plan.slots;
    all_slots_fit(reserved, |node| candidate.eligibility.room(node)).then(|| reserved.clone())
}

/// Of nodes that are alike, a single task would take the first, so the others are left out. On a
/// large cluster that leaves few to compare.
fn rooms_to_compare<'a>(
    index: &NodeIndex,
    candidate: &Candidate<'a>,
    affinity: &Affinity,
) -> Vec<(NodePosition, &'a FreeResources)> {
    let Candidate { class, eligibility, .. } = candidate;
    let request = match &class.gang.requests[..] {
        [request] if request.demand.max_replicas == 1 && affinity.random_seed.is_none() => request,
        _ => return eligibility.rooms(class.promising_nodes()),
    };
    let mut seen = VecDeque::with_capacity(RECENT_KINDS);
    let is_worth_comparing = |&position: &NodePosition| {
        let node = &index.nodes[position];
        if eligibility.reservation_in_the_way(position).is_some() || !node.gpu_drains.is_empty() {
            return true;
        }
        let kind = (node.placement_hash, node.score, node.cached_count(&affinity.cacheable));
        if seen.contains(&kind) {
            return false;
        }
        let has_slot =
            eligibility.may_enter(position) && request.slot_count(node, &node.room).is_ok();
        if has_slot {
            seen.truncate(RECENT_KINDS - 1);
            seen.push_front(kind);
        }
        has_slot
    };
    eligibility.rooms(class.promising_nodes().into_iter().filter(is_worth_comparing))
}

/// Cuts default sizes and then a range of replicas down to the job's quota, or else tries the nodes
/// on which the job is charged less.
pub(crate) fn fit_to_quota(
    view: &PassView<'_>,
    candidate: &Candidate<'_>,
    mut slots: Vec<Slot>,
    headroom: &Headroom,
) -> Option<Vec<Slot>> {
    let index = view.cluster.index;
    let mut charge = index.charge(&slots);
    while !headroom.allows(charge) {
        let allows_gpus = headroom.allows(Resources { cpus: Cpus(0), memory: Bytes(0), ..charge });
        if allows_gpus && shrink_to_quota(index, &candidate.class.gang, &mut slots, headroom) {
            break;
        }
        let Some(extra) = last_optional_slot(&candidate.class.gang, &slots) else {
            return cheaper_slots(view, candidate, headroom);
        };
        charge -= index.charge(&[slots.remove(extra)]);
    }
    Some(slots)
}

/// Takes from the slots as much of their unstated CPUs and memory as is over the quota. Returns
/// false, and changes nothing, if that cannot bring them within the quota.
pub(crate) fn shrink_to_quota(
    index: &NodeIndex,
    gang: &Gang,
    slots: &mut [Slot],
    headroom: &Headroom,
) -> bool {
    let spare_of = |slot: &Slot| {
        let (cpus, memory) = gang.requests[slot.role].needed_size(&index.nodes[slot.node]);
        Resources { cpus: slot.cpus - cpus, memory: slot.memory - memory, ..Resources::default() }
    };
    let all_spare: Resources = slots.iter().map(spare_of).sum();
    let needed = index.charge(slots) - all_spare;
    if !headroom.allows(needed) {
        return false;
    }
    let allowed = (headroom.left() - needed).combine(all_spare, u64::min);
    for slot in slots {
        let spare = spare_of(slot);
        slot.cpus -= spare.cpus - spare.cpus.share(allowed.cpus.0, all_spare.cpus.0);
        slot.memory -= spare.memory - spare.memory.share(allowed.memory.0, all_spare.memory.0);
    }
    true
}

/// The position of the last slot that is beyond its role's minimum number of replicas.
fn last_optional_slot(gang: &Gang, slots: &[Slot]) -> Option<usize> {
    (0..slots.len()).rev().find(|&position| {
        let role = slots[position].role;
        let replicas = gang.requests[role].demand.replicas as usize;
        position >= replicas && slots[position - replicas].role == role
    })
}

fn cheaper_slots(
    view: &PassView<'_>,
    candidate: &Candidate<'_>,
    headroom: &Headroom,
) -> Option<Vec<Slot>> {
    let index = view.cluster.index;
    let gang = &candidate.class.gang;
    let is_cheap = |&node: &NodePosition| {
        let charges = gang
            .requests
            .iter()
            .map(|request| request.charge(&index.nodes[node]).times(request.demand.replicas));
        headroom.allows(charges.sum())
    };
    let rooms =
        candidate.eligibility.rooms(candidate.class.promising_nodes().into_iter().filter(is_cheap));
    let mut slots = gang.min_size().place(&mut view.scorer(), &rooms)?;
    shrink_to_quota(index, gang, &mut slots, headroom).then_some(slots)
}
