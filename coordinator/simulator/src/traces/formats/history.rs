//! A live cluster's finished jobs, on that cluster's nodes.

use remuda_common::{
    api::{
        jobs::PastJob,
        nodes::{GpuView, NodeView},
    },
    base::{error::UserError, units::Seconds},
    job::spec::JobSpec,
    node::{
        inventory::{Gpu, Inventory},
        state::NodeState,
    },
};

use crate::traces::{
    model::{Node, Part, Skipped, Stage, Trace, TraceJob, require_rows},
    nodes::Sizing,
};

/// Makes a trace from what a coordinator's REST API returns. Lost nodes are left out.
pub fn from_history(
    past_jobs: Vec<PastJob>,
    nodes: &[NodeView],
    gpus: &[GpuView],
    sizing: &Sizing,
) -> Result<Trace, UserError> {
    let mut jobs = Vec::new();
    let mut skipped = Skipped::default();
    for PastJob { user, spec, submitted_at, run_ms, .. } in past_jobs {
        let Some(run_ms) = run_ms else {
            skipped.add("it never started", None);
            continue;
        };
        let deadline_ms = spec.deadline.map(|deadline| deadline.millis());
        let class = spec.class.clone().unwrap_or_default();
        let spec = JobSpec { grace: Seconds(0), booking: None, ..spec };
        let part = Part { spec, run_ms, stage: Stage::First };
        let job = TraceJob::single(user.as_str(), class.as_str(), submitted_at.millis(), part);
        jobs.push(TraceJob { deadline_ms, ..job });
    }
    require_rows("the history of that period", &jobs, &skipped)?;
    jobs.sort_by_key(|job| job.submit_ms);

    let nodes: Vec<Node> = nodes
        .iter()
        .filter(|node| node.state != NodeState::Lost)
        .map(|node| simulated_node(node, gpus))
        .collect();
    let largest = nodes.iter().max_by_key(|node| node.inventory.gpus.len());
    let default_node = largest.map(|node| node.inventory.clone()).unwrap_or_default();
    let clusters = sizing.clusters(nodes, &default_node, &mut skipped)?;
    Ok(Trace { jobs, clusters, skipped, notes: Vec::new() })
}

fn simulated_node(node: &NodeView, all_gpus: &[GpuView]) -> Node {
    let gpus = all_gpus
        .iter()
        .filter(|gpu| gpu.node == node.name)
        .map(|gpu| Gpu::new(gpu.uuid.clone(), gpu.index, gpu.model.clone(), gpu.memory_bytes))
        .collect();
    let inventory = Inventory {
        cpus: node.cpus_total,
        memory: node.memory_total_bytes,
        scratch: node.scratch_total_bytes,
        labels: node.labels.clone(),
        gpus,
        ..Inventory::default()
    };
    Node { name: node.name.clone(), inventory }
}
