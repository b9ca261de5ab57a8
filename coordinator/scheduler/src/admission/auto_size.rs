//! Sizes that come from history: `auto`, packing by measured use, and more after running out.

use std::sync::Arc;

use remuda_common::{
    api::prediction::{Estimate, RolePrediction},
    base::{
        ids::AttemptId,
        units::{Bytes, Cpus, Gpus},
    },
    job::{
        ending::{Ending, Exit},
        spec::{Accepted, Demand, JobSpec, RoleSpec},
    },
    node::resources::Resource,
};

use crate::{
    admission::{AdmissionView, feasibility::is_admissible},
    allocation::gpu_handover::size_with_headroom,
    nodes::ClusterView,
    placement::fit::ResolvedRequest,
    state::{
        event::Event,
        job::{Attempt, Job},
        learning::with_headroom,
    },
};

/// The smallest share that packing gives a job, so that at most seven jobs share a GPU.
const MIN_SHARE: Gpus = Gpus(140);

/// The ending of an attempt that ran out of a size that remuda chose, if its role has since been
/// given more.
pub(crate) fn outgrown(job: &Job, attempt: &Attempt, exit: &Exit) -> Option<Ending> {
    let role = job.accepted.spec.roles.get(attempt.grant.role)?;
    let (resource, had_bytes, asks_bytes) = match *exit {
        Exit::OutOfMemory { .. } => (Resource::Memory, attempt.grant.memory, role.memory?),
        Exit::OverGpuMemory { limit, .. } if role.auto_gpu_memory => {
            (Resource::GpuMemory, limit, role.gpu_memory?)
        }
        _ => return None,
    };
    (asks_bytes > had_bytes).then_some(Ending::Outgrew { resource, had_bytes, asks_bytes })
}

/// The most that any node that suits a role could give one task.
struct MaxSizes {
    memory: Bytes,
    gpu_memory: Bytes,
}

fn max_sizes(cluster: ClusterView<'_>, spec: &JobSpec, role: &RoleSpec) -> MaxSizes {
    let demand = Demand { memory: None, gpu_memory: None, ..role.demand() };
    let request = ResolvedRequest {
        scope: cluster.rules.scope_of(spec),
        ..ResolvedRequest::new(demand, &cluster.index.kinds)
    };
    let nodes = cluster.index.nodes.iter().filter(|node| request.could_hold(node).is_ok());
    let gpus = nodes
        .clone()
        .flat_map(|node| &node.inventory.gpus)
        .filter(|gpu| gpu.is_model(role.gpu_model.as_deref()));
    MaxSizes {
        memory: nodes.map(|node| node.inventory.memory).max().unwrap_or_default(),
        gpu_memory: gpus.filter_map(|gpu| gpu.memory).max().unwrap_or_default(),
    }
}

/// Turns a whole GPU into a share, chosen so that shares fit together just when their utilisations
/// do.
fn pack(cluster: ClusterView<'_>, spec: &JobSpec, role: &mut RoleSpec, predicted: &RolePrediction) {
    let packing = cluster.rules.class_of(spec).1.packing;
    let is_plain = spec.max_tasks() == 1
        && !spec.shell
        && spec.slurm.is_none()
        && !cluster.rules.scope_of(spec).whole_nodes;
    if let Some((busy, _)) = predicted.gpu_percent.as_ref().zip(predicted.gpu_memory_bytes.as_ref())
        && packing.by_use
        && is_plain
        && role.gpus == Gpus::whole(1)
        && role.gpu_memory.is_none()
        && let share =
            Gpus::whole(1).share(busy.likely.round() as u64, (packing.under_percent - 1).into())
        && share < Gpus::whole(1)
    {
        role.gpus = share.max(MIN_SHARE);
        role.auto_gpu_memory = true;
        role.prefers_empty_gpu = true;
    }
    // The task's CPUs and memory would otherwise shrink with its share of the GPU.
    if role.auto_gpu_memory
        && role.gpu_memory.is_none()
        && role.gpus < Gpus::whole(1)
        && predicted.gpu_memory_bytes.is_some()
    {
        role.auto_memory |= role.memory.is_none();
        let cpus = predicted.cpus.as_ref().map_or(1.0, |cpus| cpus.high.ceil().max(1.0));
        role.cpus.get_or_insert(Cpus::whole(cpus as u64));
    }
}

/// Fills in the sizes that a new job leaves to history. Returns notes for the job's submitter.
pub(super) fn size_by_history(view: AdmissionView<'_>, job: &mut Accepted) -> Vec<String> {
    let cluster = view.cluster;
    let has_open_size = |role: &RoleSpec| {
        (role.auto_memory && role.memory.is_none())
            || (role.auto_gpu_memory && role.gpu_memory.is_none())
    };
    if !job.spec.roles.iter().any(has_open_size)
        && !cluster.rules.class_of(&job.spec).1.packing.by_use
    {
        return Vec::new();
    }
    let mut sized = job.spec.clone();
    let mut notes = Vec::new();
    for (role, predicted) in
        sized.roles.iter_mut().zip(cluster.state.predictor().prediction(job).roles)
    {
        size_role(cluster, &job.spec, role, &predicted, &mut notes);
    }
    // A guess must never be why a job is refused.
    if sized == job.spec || is_admissible(view, &sized) {
        job.spec = sized;
    } else {
        notes = vec!["the predicted sizes fit no node, so it gets the usual ones".to_owned()];
    }
    for role in &mut job.spec.roles {
        if role.auto_gpu_memory && role.demand().devices() == 0 {
            role.gpus = Gpus::whole(1);
        }
    }
    notes
}

fn size_role(
    cluster: ClusterView<'_>,
    spec: &JobSpec,
    role: &mut RoleSpec,
    predicted: &RolePrediction,
    notes: &mut Vec<String>,
) {
    let subject =
        if spec.roles.len() > 1 { format!("role {}", role.name) } else { "it".to_owned() };
    let max = max_sizes(cluster, spec, role);
    let gpus_asked = role.gpus;
    pack(cluster, spec, role, predicted);
    if role.gpus != gpus_asked {
        notes.push(format!(
            "by its measured use, {subject} counts as {} of a GPU, and may share one",
            role.gpus
        ));
    }
    let note = |size: Option<Bytes>, what: &str, fallback: &str| match size {
        Some(size) => format!("by earlier runs, {subject} gets {size} of {what}"),
        None => {
            format!("no earlier run tells how much {what} {subject} needs, so it gets {fallback}")
        }
    };
    if role.auto_memory && role.memory.is_none() {
        role.memory = predicted_size(predicted.memory_bytes.as_ref(), max.memory);
        notes.push(note(role.memory, "memory", "its part of the node"));
    }
    if role.auto_gpu_memory && role.gpu_memory.is_none() {
        role.gpu_memory = predicted_size(predicted.gpu_memory_bytes.as_ref(), max.gpu_memory);
        notes.push(note(role.gpu_memory, "GPU memory", "a whole GPU"));
    }
}

fn predicted_size(estimate: Option<&Estimate>, max: Bytes) -> Option<Bytes> {
    let size = size_with_headroom(estimate)?.min(max);
    (size.0 > 0).then_some(size)
}

/// The usual memory of an attempt that got less so that it could start, if its job may run again.
fn usual_memory(cluster: ClusterView<'_>, spec: &JobSpec, attempt: &Attempt) -> Option<Bytes> {
    if spec.shell || spec.retries.requeue == Some(false) {
        return None;
    }
    let index = cluster.index;
    let node = &index.nodes[index.position(&attempt.grant.node)?];
    let request = ResolvedRequest::new(spec.roles[attempt.grant.role].demand(), &index.kinds);
    let (_, usual) = request.usual_size(node);
    (usual > attempt.grant.memory).then_some(usual)
}

/// Raises a size that remuda chose and an attempt has run out of. A predicted size doubles, as far
/// as any node has room. A default that had shrunk becomes the usual size.
pub(crate) fn size_up(view: AdmissionView<'_>, id: AttemptId, exit: &Exit) -> Option<Event> {
    if !matches!(exit, Exit::OutOfMemory { .. } | Exit::OverGpuMemory { .. }) {
        return None;
    }
    let (job, attempt) = view.cluster.state.live_attempt(id)?;
    if job.is_ending() || outgrown(job, attempt, exit).is_some() {
        return None;
    }
    let mut accepted = Accepted::clone(&job.accepted);
    let role = &mut accepted.spec.roles[attempt.grant.role];
    let max = max_sizes(view.cluster, &job.accepted.spec, role);
    let larger = |had: Bytes, needs: Bytes, max: Bytes| {
        Some(had.share(2, 1).max(needs).min(max)).filter(|size| *size > had)
    };
    match *exit {
        Exit::OutOfMemory { .. } if role.auto_memory => {
            role.memory = Some(larger(attempt.grant.memory, Bytes(0), max.memory)?)
        }
        Exit::OutOfMemory { .. } if role.memory.is_none() => {
            role.memory = Some(usual_memory(view.cluster, &job.accepted.spec, attempt)?)
        }
        Exit::OverGpuMemory { used, limit } if role.auto_gpu_memory => {
            role.gpu_memory = Some(larger(limit, with_headroom(used), max.gpu_memory)?)
        }
        _ => return None,
    }
    if accepted.spec == job.accepted.spec || !is_admissible(view, &accepted.spec) {
        return None;
    }
    Some(Event::JobAmended { job: id.job, accepted: Arc::new(accepted), predicted: job.predicted })
}
