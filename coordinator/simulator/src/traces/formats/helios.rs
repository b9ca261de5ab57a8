//! A job list with the columns of the Helios traces.

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{Cpus, Gpus},
    },
    job::spec::RoleSpec,
};

use crate::traces::{
    model::{Part, Skipped, Trace, TraceJob},
    nodes::{Sizing, gpu_node},
    table::{RowError, Table, skip_row},
};

pub(super) fn read(table: &Table<'_>, sizing: &Sizing) -> Result<Trace, UserError> {
    table.require(&["gpu_num", "submit_time", "duration"])?;
    table.refuse_day_numbers("submit_time")?;
    let mut skipped = Skipped::default();
    let clusters = sizing.clusters(Vec::new(), &gpu_node(sizing.gpus_per_node()), &mut skipped)?;
    let nodes = clusters.iter().flat_map(|cluster| &cluster.nodes);
    let gpus_per_node = nodes.map(|node| node.inventory.gpus.len() as u64).max().unwrap_or(0);
    if gpus_per_node == 0 {
        return Err(UserError::new("this trace needs nodes with GPUs"));
    }
    let counts_cpus = sizing.cpus_per_node.is_some();
    if counts_cpus {
        table.require(&["cpu_num"])?;
    }

    let jobs = table.read(&mut skipped, |row| {
        let gpus = row.whole_number("gpu_num")?;
        let cpus = if counts_cpus { Some(Cpus::from_count(row.number("cpu_num")?)) } else { None };
        if gpus == 0 && !counts_cpus {
            return skip_row("it asks for no GPU, and CPUs count only with --cpus-per-node");
        }
        let roles = split_into_roles(gpus, cpus, gpus_per_node).map_err(RowError::Fatal)?;
        let run_ms = (row.number("duration")? * 1000.0) as u64;
        let part = Part::new(row.first_text(&["jobname", "name"]), roles, None, run_ms);
        Ok(TraceJob::single(row.text("user"), row.text("vc"), row.time_ms("submit_time")?, part))
    })?;
    Ok(Trace { jobs, clusters, skipped, notes: Vec::new() })
}

/// Splits a job into tasks that fill whole nodes, and one more task for the GPUs that are left.
/// The CPUs are shared out in proportion to the GPUs.
fn split_into_roles(
    gpus: u64,
    cpus: Option<Cpus>,
    gpus_per_node: u64,
) -> Result<Vec<RoleSpec>, UserError> {
    let role = |name: &str, tasks: u64, gpus_per_task: u64| {
        let share = |all: Cpus| all.share(gpus_per_task.max(1), gpus.max(1)).max(limits::MIN_CPUS);
        Ok::<_, UserError>(RoleSpec {
            name: name.parse()?,
            replicas: tasks.try_into().unwrap_or(u32::MAX),
            gpus: Gpus::whole(gpus_per_task),
            cpus: cpus.map(share),
            ..RoleSpec::default()
        })
    };
    let whole_nodes = gpus / gpus_per_node;
    let remainder = gpus % gpus_per_node;
    let mut roles = Vec::new();
    if whole_nodes > 0 {
        roles.push(role("main", whole_nodes, gpus_per_node)?);
    }
    if remainder > 0 || gpus == 0 {
        roles.push(role("rest", 1, remainder)?);
    }
    Ok(roles)
}
