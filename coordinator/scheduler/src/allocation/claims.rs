//! Claims: the resources that are held for a job while the jobs that it has preempted stop.

use std::collections::BTreeMap;

use remuda_common::base::{ids::NodeName, time::Timestamp};

use crate::{
    allocation::{Candidate, PassView},
    nodes::{
        ClusterView,
        free_resources::{Slot, all_slots_fit},
    },
    queue::entry::BypassMask,
    state::{
        State,
        event::Event,
        job::{Claim, Job},
    },
};

/// The position of a claim of this job whose resources are all free now.
pub(crate) fn ready_claim(view: &PassView<'_>, candidate: &Candidate<'_>) -> Option<usize> {
    candidate.job.claims.iter().position(|claim| is_ready(view, candidate, claim))
}

fn is_ready(view: &PassView<'_>, candidate: &Candidate<'_>, claim: &Claim) -> bool {
    let ClusterView { state, index, .. } = view.cluster;
    let slots: Option<Vec<Slot>> = claim.grants.iter().map(|grant| index.slot_of(grant)).collect();
    // A claimed GPU may have left its node since.
    let Some(slots) = slots else { return false };
    let eligibility = view.eligibility(&candidate.class.shape, BypassMask::NONE);
    let mut rooms = BTreeMap::new();
    for slot in &slots {
        let is_drained =
            eligibility.gpu_drains(slot.node).iter().any(|drain| slot.gpus.contains(&drain.gpu));
        if is_drained || !eligibility.may_enter(slot.node) {
            return false;
        }
        rooms.insert(slot.node, index.nodes[slot.node].ungranted(state));
    }
    let charge = index.charge(&slots);
    let mut headroom = view.shares.headroom(candidate.entry.charge_key);
    headroom.release(candidate.entry.charge_key, charge);
    all_slots_fit(&slots, |node| rooms.get(&node)) && headroom.allows(charge)
}

/// The position of a claim that has expired, or that is beyond the number of units that may start.
pub(crate) fn needless_claim(
    now: Timestamp,
    job: &Job,
    allowed_units: impl FnOnce() -> u32,
) -> Option<usize> {
    let last = job.claims.len().checked_sub(1)?;
    let expired = job.claims.iter().position(|claim| claim.until <= now);
    expired.or_else(|| (last >= allowed_units() as usize).then_some(last))
}

/// Drops one of the claims that hold resources on a node.
pub(crate) fn drop_claim_on(state: &State, node: &NodeName) -> Option<Event> {
    let (job, _) = state.claims_on(node).next()?;
    let is_on_node = |claim: &Claim| claim.grants.iter().any(|grant| grant.node == *node);
    let position = state.job(job)?.claims.iter().position(is_on_node)?;
    Some(Event::ClaimDropped { job, position })
}
