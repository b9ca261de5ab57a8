//! Speculative copies of the stragglers of an array. A copy runs only on resources that no waiting
//! job could use.

use std::{collections::BTreeMap, time::Duration};

use remuda_common::base::{
    ids::{AttemptId, JobId},
    time::Timestamp,
};

use crate::{
    allocation::{Candidate, PassView},
    invariant::Checked,
    nodes::{
        ClusterView,
        free_resources::{FreeResources, NodePosition},
    },
    placement::{gang::Gang, shape::Shape},
    queue::entry::{BypassMask, QueueEntry},
    scaling::Scaler,
    state::{
        event::Grant,
        job::{Attempt, Job},
    },
};

/// A straggler has run for this many times the median of its array.
const SLOWER_BY: u32 = 2;

/// Below this, starting a container takes much of what a duplicate could save.
const MIN_STRAGGLE: Duration = Duration::from_secs(10);

/// The result of looking for a straggler to copy.
pub(crate) enum CopyPlan {
    Ready { task: u32, grant: Grant },
    NotBefore(Timestamp),
    None,
}

/// How long a task must have run to be a straggler. `None` until half the tasks are done and none
/// waits.
fn straggles_after(job: &Job) -> Option<Duration> {
    let counts = job
        .array_counts()
        .filter(|counts| (counts.succeeded + counts.failed) * 2 >= counts.tasks)?;
    let limit = job.accepted.spec.array.as_ref()?.limit;
    if job.is_waiting()
        || job.stopping.is_some()
        || job.holder().is_some()
        || limit.is_some_and(|limit| counts.running >= limit)
    {
        return None;
    }
    let mut runs: Vec<_> = job.growth.as_ref()?.recent_ms.iter().copied().collect();
    runs.sort_unstable();
    Some((Duration::from_millis(*runs.get(runs.len() / 2)?) * SLOWER_BY).max(MIN_STRAGGLE))
}

/// The task that has run longest among those that may still get a copy, and when it started.
fn oldest_single(job: &Job, now: Timestamp) -> Option<(Timestamp, &Attempt)> {
    let duplicated = &job.growth.as_ref()?.duplicated;
    // A duplicate would not get the standard input.
    let reader = job.accepted.process.stdin.map(|_| job.accepted.spec.input_task());
    let single = job
        .attempts
        .values()
        .filter(|attempt| attempt.is_staying() && !duplicated.contains_key(&attempt.id.task))
        .filter(|attempt| Some(attempt.id.task) != reader);
    single
        .map(|attempt| (attempt.started_at.unwrap_or(now), attempt.as_ref()))
        .min_by_key(|(since, _)| *since)
}

/// Plans a copy of the job's worst straggler, on another node.
pub(crate) fn plan_copy(view: &PassView<'_>, id: JobId) -> Checked<CopyPlan> {
    let ClusterView { state, index, .. } = view.cluster;
    let job = state.require_job(id)?;
    let Some(threshold) = straggles_after(job) else { return Ok(CopyPlan::None) };
    let Some((since, straggler)) = oldest_single(job, view.now) else { return Ok(CopyPlan::None) };
    if since + threshold > view.now {
        return Ok(CopyPlan::NotBefore(since + threshold));
    }
    let shape = Shape::avoiding_unfit_nodes(job, true, view.cluster);
    let elsewhere =
        index.positions().filter(|node| index.nodes[*node].name != straggler.grant.node);
    let rooms = view.eligibility(&shape, BypassMask::NONE).rooms(elsewhere);
    let slots = Gang::new(&shape, &index.kinds).place(&mut view.scorer(), &rooms);
    let Some(slot) = slots.and_then(|mut slots| slots.pop()) else { return Ok(CopyPlan::None) };
    let grant = index.nodes[slot.node].grant(&slot, 0);
    let charge_key = view.shares.accounting.charge_of_job(id)?.key;
    if !view.shares.headroom(charge_key).allows(grant.resources()) {
        return Ok(CopyPlan::None);
    }
    Ok(CopyPlan::Ready { task: straggler.id.task, grant })
}

impl Scaler {
    /// If the job could start once some copies had left, those of them that have not been asked to
    /// stop yet.
    pub fn copies_in_the_way(
        &self,
        view: &PassView<'_>,
        entry: &QueueEntry,
    ) -> Checked<Option<Vec<AttemptId>>> {
        let ClusterView { state, index, .. } = view.cluster;
        let mut copies = Vec::new();
        for id in &self.speculators {
            for copy in state.require_job(*id)?.speculative_copies.values() {
                copies.push((copy, index.require_position(&copy.grant.node)?));
            }
        }
        if copies.is_empty() {
            return Ok(None);
        }
        let Candidate { class, bypass, eligibility, .. } = view.candidate(entry)?;
        let nodes = copies.iter().map(|(_, node)| *node).chain(class.promising_nodes());
        let mut rooms: BTreeMap<NodePosition, FreeResources> =
            nodes.filter_map(|node| Some((node, eligibility.room(node)?.clone()))).collect();
        let headroom = view.headroom(entry, bypass);
        let mut headroom_after = headroom.clone();
        for &(copy, node) in &copies {
            if let Some(room) = rooms.get_mut(&node)
                && eligibility.reservation_in_the_way(node).is_none()
            {
                room.give_back(&copy.grant, &index.nodes[node].inventory);
            }
            let charge_key = view.shares.accounting.charge_of_job(copy.id.job)?.key;
            headroom_after.release(charge_key, copy.grant.resources());
        }
        let rooms: Vec<_> = rooms.iter().map(|(node, room)| (*node, room)).collect();
        let Some(slots) = class.gang.min_size().place(&mut view.scorer(), &rooms) else {
            return Ok(None);
        };
        let charge = index.charge(&slots);
        if headroom.allows(charge) {
            // Only the copies on the chosen nodes are in the way. Otherwise their quota is needed
            // too.
            copies.retain(|(_, node)| slots.iter().any(|slot| slot.node == *node));
        }
        if copies.is_empty() || !headroom_after.allows(charge) {
            return Ok(None);
        }
        let staying = copies.into_iter().filter(|(copy, _)| copy.is_staying());
        Ok(Some(staying.map(|(copy, _)| copy.id).collect()))
    }
}
