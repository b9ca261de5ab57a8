//! A cluster's own finished jobs, on its own nodes.

use remuda_common::{
    api::{GpuView, NodeState, NodeView, PastJob},
    inventory::{Gpu, Inventory},
    mistake::Mistake,
    spec::JobSpec,
    units::Span,
};

use crate::{
    Sizing, Skipped, Trace,
    table::some_rows,
    trace::{Machine, Part, TraceJob},
};

pub fn from_history(
    past: Vec<PastJob>,
    nodes: &[NodeView],
    gpus: &[GpuView],
    sizing: &Sizing,
) -> Result<Trace, Mistake> {
    let (mut jobs, mut skipped) = (Vec::new(), Skipped::default());
    for PastJob { user, spec, submitted_at, run_ms, .. } in past {
        let Some(run_ms) = run_ms else {
            skipped.add("it never started", None);
            continue;
        };
        let deadline_ms = spec.deadline.map(|at| at.millis());
        let class = spec.class.clone().unwrap_or_default();
        let part = Part {
            spec: JobSpec { grace: Span(0), booking: None, ..spec },
            run_ms,
            is_late: false,
        };
        jobs.push(TraceJob {
            deadline_ms,
            ..TraceJob::single(user.as_str(), class.as_str(), submitted_at.millis(), part)
        });
    }
    let mut jobs = some_rows("the history of that period", jobs, &skipped)?;
    jobs.sort_by_key(|job| job.submit_ms);

    let machine = |node: &NodeView| {
        let own = gpus
            .iter()
            .filter(|gpu| gpu.node == node.name)
            .map(|gpu| Gpu::new(gpu.uuid.clone(), gpu.index, gpu.model.clone(), gpu.memory_bytes));
        let (cpus, memory, labels) =
            (node.cpus_total, node.memory_total_bytes, node.labels.clone());
        (
            node.name.clone(),
            Inventory { cpus, memory, labels, gpus: own.collect(), ..Inventory::default() },
        )
    };
    let own: Vec<Machine> =
        nodes.iter().filter(|node| node.state != NodeState::Lost).map(machine).collect();
    let largest = own.iter().map(|(_, node)| node).max_by_key(|node| node.gpus.len()).cloned();
    let pools = sizing.pools(own, &largest.unwrap_or_default(), &mut skipped)?;
    Ok(Trace { jobs, pools, skipped, notes: Vec::new() })
}
