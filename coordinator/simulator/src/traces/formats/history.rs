//! A cluster's own finished jobs, on its own nodes.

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

use crate::{
    Sizing, Skipped, Trace,
    traces::{
        model::{Machine, Part, TraceJob},
        table::some_rows,
    },
};

pub fn from_history(
    past: Vec<PastJob>,
    nodes: &[NodeView],
    gpus: &[GpuView],
    sizing: &Sizing,
) -> Result<Trace, UserError> {
    let mut jobs = Vec::new();
    let mut skipped = Skipped::default();
    for PastJob { user, spec, submitted_at, run_ms, .. } in past {
        let Some(run_ms) = run_ms else {
            skipped.add("it never started", None);
            continue;
        };
        let deadline_ms = spec.deadline.map(|at| at.millis());
        let class = spec.class.clone().unwrap_or_default();
        let part = Part {
            spec: JobSpec { grace: Seconds(0), booking: None, ..spec },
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
        let cpus = node.cpus_total;
        let memory = node.memory_total_bytes;
        let labels = node.labels.clone();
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
