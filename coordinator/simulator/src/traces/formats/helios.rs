//! A job list with the columns of the Helios traces.

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{Cpus, Gpus},
    },
    job::spec::RoleSpec,
};

use crate::{
    Sizing, Skipped, Trace,
    traces::{
        model::{Part, TraceJob},
        nodes::gpu_box,
        table::{Table, Unusable, unusable},
    },
};

pub(super) fn read(table: &Table<'_>, sizing: &Sizing) -> Result<Trace, UserError> {
    table.require(&["gpu_num", "submit_time", "duration"])?;
    table.refuse_day_numbers("submit_time")?;
    let mut skipped = Skipped::default();
    let pools = sizing.pools(Vec::new(), &gpu_box(sizing.gpus_per_node()), &mut skipped)?;
    let sizes =
        pools.iter().flat_map(|pool| &pool.machines).map(|(_, node)| node.gpus.len() as u64);
    let per_node = sizes.max().unwrap_or(0);
    let counts_cpus = sizing.cpus_per_node.is_some();
    if per_node == 0 {
        return Err(UserError::new("this trace needs nodes with GPUs"));
    }
    if counts_cpus {
        table.require(&["cpu_num"])?;
    }
    let jobs = table.read(&mut skipped, |row| {
        let gpus = row.count("gpu_num")?;
        let cpus = counts_cpus.then(|| row.number("cpu_num").map(Cpus::from_count)).transpose()?;
        if gpus == 0 && !counts_cpus {
            return unusable("it asks for no GPU, and CPUs count only with --cpus-per-node");
        }
        // Whole nodes, and the rest on one more.
        let shares = [
            ("main", gpus / per_node, per_node),
            ("rest", u64::from(gpus % per_node > 0 || gpus == 0), gpus % per_node),
        ];
        let roles =
            shares.into_iter().filter(|(_, tasks, _)| *tasks > 0).map(|(name, tasks, each)| {
                Ok(RoleSpec {
                    name: name.parse().map_err(Unusable::File)?,
                    replicas: tasks.try_into().unwrap_or(u32::MAX),
                    gpus: Gpus::whole(each),
                    cpus: cpus.map(|all| all.share(each.max(1), gpus.max(1)).max(limits::MIN_CPUS)),
                    ..RoleSpec::default()
                })
            });
        let name = row.first_of(&["jobname", "name"]).map_or("", |column| row.text(column));
        let part = Part::new(
            name,
            roles.collect::<Result<_, _>>()?,
            None,
            (row.number("duration")? * 1000.0) as u64,
        );
        Ok(TraceJob::single(row.text("user"), row.text("vc"), row.moment("submit_time")?, part))
    })?;

    Ok(Trace { jobs, pools, skipped, notes: Vec::new() })
}
