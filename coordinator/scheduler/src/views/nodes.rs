//! Nodes and their GPUs.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::nodes::{GpuView, NodeView},
    base::{
        ids::{AttemptId, JobId},
        units::Gpus,
    },
    node::{
        inventory::Gpu,
        state::{GpuState, NodeState},
    },
    protocol::telemetry::ProcessOwner,
};

use crate::{
    explain::StatusView,
    nodes::score::{score_parts, starts_allowed},
    nodes::snapshot::NodeSnapshot,
    state::{State, gpu_share::GpuShare, node::Liveness},
    text::listed,
};

fn count<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

pub(super) fn node_state(node: NodeSnapshot<'_>) -> NodeState {
    match node.record.liveness {
        Liveness::Lost => NodeState::Lost,
        _ if !node.answering => NodeState::Suspect,
        _ if node.record.is_drained() => {
            if node.ledger.attempts.is_empty() {
                NodeState::Drained
            } else {
                NodeState::Draining
            }
        }
        _ if node.is_open().is_err() => NodeState::Faulty,
        _ => NodeState::Ready,
    }
}

pub(super) fn gpu_state(node: NodeSnapshot<'_>, gpu: &Gpu) -> GpuState {
    if node.ledger.gpus.contains_key(&gpu.uuid) {
        GpuState::Allocated
    } else if gpu.unavailable_reason().is_some() || node.is_open().is_err() {
        GpuState::Unavailable
    } else {
        GpuState::Free
    }
}

/// Why the node takes no tasks, if it takes none.
fn why_closed(node: NodeSnapshot<'_>) -> Option<String> {
    node.is_open().err().map(|refusal| format!("{} {refusal}", node.name))
}

/// What is wrong with GPUs that still take jobs, or that a job still has.
fn gpu_warnings(node: NodeSnapshot<'_>) -> Vec<String> {
    let mut warnings = Vec::new();
    for gpu in &node.inventory().gpus {
        let mut warn = |remark: String| warnings.push(format!("GPU {}: {remark}", gpu.index));
        if let Some(drain) = node.record.drained_cards.get(gpu.card())
            && !drain.has_begun
        {
            warn(drain.to_string());
        }
        if let Some(cause) = &gpu.withheld
            && node.ledger.gpus.contains_key(&gpu.uuid)
        {
            warn(format!("a job has it, and it is also {cause}"));
        }
        let Some(reading) = node.reading(&gpu.uuid) else { continue };
        if let Some(cause) = reading.extended.throttled_by.first() {
            warn(format!("throttled ({cause})"));
        }
        if reading.extended.remapped_rows.is_some_and(|rows| rows.is_pending) {
            warn("a memory row is replaced at its next reset".to_owned());
        }
    }
    warnings.dedup();
    warnings
}

/// Why placement takes a working GPU last, if it does.
fn why_used_last(node: NodeSnapshot<'_>, gpu: &Gpu) -> Option<String> {
    let throttle =
        || Some(format!("throttled: {}", node.reading(&gpu.uuid)?.extended.throttled_by.first()?));
    node.record.quarantines.get(gpu.card()).map(ToString::to_string).or_else(throttle)
}

pub(crate) fn gpu_view(node: NodeSnapshot<'_>, gpu: &Gpu) -> GpuView {
    let reading = node.reading(&gpu.uuid);
    let processes = reading.into_iter().flat_map(|reading| reading.processes.iter().flatten());
    GpuView {
        uuid: gpu.uuid.clone(),
        node: node.name.clone(),
        index: gpu.index,
        model: gpu.model.clone(),
        memory_bytes: gpu.memory,
        state: gpu_state(node, gpu),
        reason: gpu
            .unavailable_reason()
            .cloned()
            .or_else(|| why_closed(node))
            .or_else(|| why_used_last(node, gpu)),
        jobs: jobs_of(node.ledger.gpus.get(&gpu.uuid).into_iter().flat_map(BTreeMap::keys)),
        share_free: if gpu.unavailable_reason().is_none() && node.is_open().is_ok() {
            (GpuShare::WHOLE - node.ledger.exact_share_of(gpu)).rounded_down()
        } else {
            Gpus(0)
        },
        has_hard_limit: gpu.has_hard_limit,
        fake: node.inventory().fake,
        memory_used_bytes: reading.and_then(|reading| reading.memory_used_bytes),
        utilization_percent: reading.and_then(|reading| reading.utilization_percent),
        slice_of: gpu.slice_of.clone(),
        is_faulty: gpu.fault.is_some() || node.record.quarantines.contains_key(gpu.card()),
        quarantine: node.record.quarantines.get(gpu.card()).cloned(),
        drain: node.record.drained_cards.get(gpu.card()).cloned(),
        outsiders: processes
            .filter(|process| process.owner != ProcessOwner::Task)
            .cloned()
            .collect(),
    }
}

pub(crate) fn node_view(view: &StatusView<'_>, node: NodeSnapshot<'_>) -> NodeView {
    let inventory = node.inventory();
    let rules = view.pass.cluster.rules;
    let in_flight = view.start_throttle.in_flight(node.name);
    let parts = score_parts(view.pass.now, &rules.policy.scores, node, in_flight);
    let (cpus, memory) = inventory.usable();
    let pool = rules.pools[rules.pool_of(node.name, &inventory.labels)].name.clone();

    let mut warnings = inventory.warnings.clone();
    for other in rules.pools_that_take(node.name, &inventory.labels).skip(1) {
        let other = &rules.pools[other].name;
        warnings.push(format!("the policy puts it in pool {other} too; it counts as in {pool}"));
    }
    warnings.extend(drain_warnings(node, view.pass.cluster.state));
    warnings.extend(gpu_warnings(node));
    for (user, cause) in &inventory.failed_homes {
        warnings.push(format!("no job of {user} starts here: {cause}"));
    }

    NodeView {
        name: node.name.clone(),
        state: node_state(node),
        reason: why_closed(node).or_else(|| gpu_faults(node)),
        score: parts.learnt,
        score_parts: parts,
        starts_in_flight: in_flight.starts,
        starts_allowed: starts_allowed(view.pass.now, &rules.policy.scores, node),
        back_off_until: node.record.reputation.backoff.as_ref().map(|backoff| backoff.until),
        drain: node.record.drain.clone(),
        labels: inventory.labels.clone(),
        gpus_total: count(inventory.gpus.iter()),
        gpus_free: count(
            inventory.gpus.iter().filter(|gpu| gpu_state(node, gpu) == GpuState::Free),
        ),
        cpus_total: inventory.cpus,
        cpus_free: cpus - node.ledger.cpus,
        memory_total_bytes: inventory.memory,
        memory_free_bytes: memory - node.ledger.memory,
        scratch_total_bytes: inventory.scratch,
        scratch_free_bytes: inventory.scratch - node.ledger.scratch,
        outside_cpus: inventory.outside_cpus,
        outside_memory_bytes: inventory.outside_memory_bytes,
        fake: inventory.fake,
        driver_version: inventory.driver_version.clone(),
        cuda_version: inventory.cuda_version,
        has_toolkit: inventory.has_toolkit,
        warnings,
        pool,
        jobs: jobs_of(&node.ledger.attempts),
    }
}

/// Why some of the node's GPUs are out of use or quarantined, if any is.
fn gpu_faults(node: NodeSnapshot<'_>) -> Option<String> {
    let inventory = node.inventory();
    if let Some(fault) = &inventory.gpu_fault {
        return Some(fault.clone());
    }
    let mut faults = Vec::new();
    for gpu in &inventory.gpus {
        if let Some(fault) = &gpu.fault {
            faults.push(format!("GPU {}: {fault}", gpu.index));
        } else if let Some(unenforced) = node.record.quarantines.get(gpu.card()) {
            faults.push(format!("GPU {}: {unenforced}", gpu.index));
        } else if let Some(cause) = &gpu.withheld {
            faults.push(format!("GPU {} is {cause}", gpu.index));
        }
    }
    // The MIG slices of a card have the same index and the same fault.
    faults.dedup();
    (!faults.is_empty()).then(|| faults.join("; "))
}

fn jobs_of<'a>(attempts: impl IntoIterator<Item = &'a AttemptId>) -> Vec<JobId> {
    attempts.into_iter().map(|attempt| attempt.job).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Says that a drain is planned, and which jobs and bookings it runs into.
fn drain_warnings(node: NodeSnapshot<'_>, state: &State) -> Vec<String> {
    let Some(drain) = &node.record.drain else { return Vec::new() };
    let mut warnings = Vec::new();
    if !drain.has_begun {
        warnings.push(drain.to_string());
        let late = state
            .attempts_on(node.name)
            .filter(|(job, attempt)| job.latest_end(attempt).is_none_or(|end| end > drain.at));
        let late = jobs_of(late.map(|(_, attempt)| &attempt.id));
        if !late.is_empty() {
            warnings.push(format!("these jobs may still run by then: {}", listed(late)));
        }
    }
    for booking in state.bookings_on(node.name).filter(|booking| booking.end > drain.at) {
        warnings.push(format!("booking {} has it until {:#}", booking.id, booking.end));
    }
    warnings
}
