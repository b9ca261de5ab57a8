//! Lets a job prepare on a GPU whose last job is predicted to be winding down. The agent starts the
//! new container only when the GPU has gone quiet and has room, or when the other job has left.

use remuda_common::{
    api::prediction::Estimate,
    base::{
        ids::AttemptId,
        time::Timestamp,
        units::{Bytes, Gpus, Seconds},
    },
    job::spec::JobSpec,
    protocol::agent::Handover,
};

use crate::{
    allocation::{Candidate, PassView},
    invariant::Checked,
    nodes::ClusterView,
    policy::compiled::CompiledPolicy,
    state::{
        State,
        event::Grant,
        gpu_share::GpuShare,
        job::{Attempt, Job},
        learning::with_headroom,
    },
    timers::deadline_queue::DeadlineQueue,
};

/// The time allowed for creating the new job's container.
const LEAD: Seconds = Seconds(15);
/// If the old job runs this long past its predicted end, the new job goes back to the queue.
const HANDOVER_TIMEOUT: Seconds = Seconds::minutes(2);

/// The result of looking for a GPU to take over.
pub(crate) enum HandoverPlan {
    Ready(Grant),
    NotBefore(Timestamp),
    None,
}

/// The part that knows which attempts are about to be done with their GPUs.
#[derive(Default, Clone)]
pub(crate) struct Handovers {
    wind_downs: DeadlineQueue<AttemptId>,
}

impl Handovers {
    /// Notes when the attempt should be done with its GPU. Returns whether it may hand the GPU
    /// over.
    pub fn on_attempt_changed(&mut self, cluster: ClusterView<'_>, id: AttemptId) -> bool {
        let at = winds_down_at(cluster, id);
        self.wind_downs.set(id, at);
        at.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.wind_downs.next().is_none()
    }

    pub fn plan(&self, view: &PassView<'_>, candidate: &Candidate<'_>) -> Checked<HandoverPlan> {
        let ClusterView { state, rules, .. } = view.cluster;
        let spec = &candidate.job.accepted.spec;
        // The job may have to give the GPU back.
        if !may_overlap(rules, spec) || spec.no_preempt || spec.retries.requeue == Some(false) {
            return Ok(HandoverPlan::None);
        }
        let prediction = state.predictor().prediction(&candidate.job.accepted);
        let Some(needs) = prediction.roles.first() else { return Ok(HandoverPlan::None) };
        let lead = Seconds(seconds(needs.before_busy_s.as_ref()).0 + LEAD.0);
        for (winds_down_at, from) in self.wind_downs.in_order() {
            if winds_down_at - lead > view.now {
                return Ok(HandoverPlan::NotBefore(winds_down_at - lead));
            }
            if let Some(grant) = take_over(view, candidate, from)? {
                let gpu_memory = size_with_headroom(needs.gpu_memory_bytes.as_ref());
                return Ok(HandoverPlan::Ready(Grant {
                    follows: Some(Handover { from, gpu_memory }),
                    ..grant
                }));
            }
        }
        Ok(HandoverPlan::None)
    }
}

/// The resources that the candidate would get in place of the attempt `from`, if it may have them.
fn take_over(
    view: &PassView<'_>,
    candidate: &Candidate<'_>,
    from: AttemptId,
) -> Checked<Option<Grant>> {
    let ClusterView { state, index, .. } = view.cluster;
    let (old_job, old) = state.require_attempt(from)?;
    let position = index.require_position(&old.grant.node)?;
    let node = &index.nodes[position];
    let is_reserved = view
        .backfill
        .reservations()
        .iter()
        .any(|other| other.job() != candidate.job.id && other.has_node(position));
    let is_claimed = state.claims_on(&node.name).next().is_some();
    let is_overdue = view.now > predicted_end(old_job, old);
    if is_overdue
        || is_reserved
        || is_claimed
        || state.overlaps(old)
        || !candidate.eligibility.may_use_all_gpus(position)
    {
        return Ok(None);
    }
    let mut room = node.room.clone();
    for gpu in &mut room.gpus {
        gpu.free = GpuShare::NONE;
    }
    room.give_back(&old.grant, &node.inventory);
    let slots = candidate.class.gang.place(&mut view.scorer(), &[(position, &room)]);
    let Some(slot) = slots.and_then(|mut slots| slots.pop()) else { return Ok(None) };

    // Beside another handover, the node's ledger overstates what this one would get back.
    let needs_more = slot.cpus > old.grant.cpus
        || slot.memory > old.grant.memory
        || slot.scratch > old.grant.scratch;
    if needs_more && state.attempts_on(&node.name).any(|(_, other)| state.overlaps(other)) {
        return Ok(None);
    }
    let is_in_quota = view.headroom(&candidate.entry, candidate.bypass).allows(node.charge(&slot));
    Ok(is_in_quota.then(|| node.grant(&slot, 0)))
}

/// When an attempt that waits to take over a GPU gives up.
pub(crate) fn handover_timeout_at(state: &State, attempt: &Attempt) -> Option<Timestamp> {
    if !attempt.is_staying() {
        return None;
    }
    let (old_job, old) = state.live_attempt(attempt.grant.follows?.from)?;
    Some(predicted_end(old_job, old) + HANDOVER_TIMEOUT)
}

fn winds_down_at(cluster: ClusterView<'_>, id: AttemptId) -> Option<Timestamp> {
    let (job, attempt) = cluster.state.live_attempt(id)?;
    let is_running = attempt.is_staying() && attempt.started_at.is_some();
    if !is_running || !may_overlap(cluster.rules, &job.accepted.spec) {
        return None;
    }
    let prediction = cluster.state.predictor().prediction(&job.accepted);
    let after_busy = prediction.roles.first()?.after_busy_s.as_ref()?;
    Some(predicted_end(job, attempt) - seconds(Some(after_busy)))
}

/// Only plain jobs of one task and one whole GPU hand over or take over.
fn may_overlap(rules: &CompiledPolicy, spec: &JobSpec) -> bool {
    rules.class_of(spec).1.packing.overlap
        && spec.max_tasks() == 1
        && spec.roles[0].gpus == Gpus::whole(1)
        && !(spec.shell || spec.speculate || rules.scope_of(spec).whole_nodes)
}

fn seconds(estimate: Option<&Estimate>) -> Seconds {
    Seconds(estimate.map_or(0, |estimate| estimate.likely as u64))
}

fn predicted_end(job: &Job, attempt: &Attempt) -> Timestamp {
    attempt.began_at() + job.predicted
}

/// The size that covers every earlier run, with a margin.
pub(crate) fn size_with_headroom(estimate: Option<&Estimate>) -> Option<Bytes> {
    estimate.map(|estimate| with_headroom(Bytes(estimate.high as u64)))
}
