//! The pod lists of Alibaba's GPU trace of 2023.

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{Bytes, Cpus, Gpus},
    },
    job::spec::RoleSpec,
};

use crate::traces::{
    model::{Part, Skipped, Trace, TraceJob},
    nodes::{Sizing, gpu_node},
    table::{Row, RowError, Table, skip_row},
};

pub(crate) const POD_COLUMNS: [&str; 4] = ["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"];

/// The resources that one pod asks for.
pub(crate) fn read_pod(row: &Row<'_>) -> Result<RoleSpec, RowError> {
    let gpus = match (row.whole_number("num_gpu")?, row.whole_number("gpu_milli")?) {
        (0, _) => Gpus(0),
        (1, thousandths @ 1..=1000) => Gpus(thousandths),
        (count, 1000) => Gpus::whole(count),
        _ => return skip_row("`gpu_milli` is neither 1000 nor a part of one GPU"),
    };
    let models = row.text("gpu_spec");
    Ok(RoleSpec {
        gpus,
        gpu_model: (gpus.0 > 0 && !models.is_empty()).then(|| models.to_lowercase()),
        cpus: Some(Cpus(row.whole_number("cpu_milli")?).max(limits::MIN_CPUS)),
        memory: Some(Bytes::mib(row.whole_number("memory_mib")?).max(limits::MIN_MEMORY)),
        ..RoleSpec::default()
    })
}

pub(super) fn read(table: &Table<'_>, sizing: &Sizing) -> Result<Trace, UserError> {
    table.require(&POD_COLUMNS)?;
    table
        .require(&["creation_time", "deletion_time"])
        .map_err(|error| error.hint("a list with no times can only be given to `simulate pack`"))?;
    table.refuse_day_numbers("creation_time")?;
    let start_column = if table.has("scheduled_time") { "scheduled_time" } else { "creation_time" };

    let mut skipped = Skipped::default();
    let jobs = table.read(&mut skipped, |row| {
        if table.has("scheduled_time") && row.text("scheduled_time").is_empty() {
            return skip_row("it never started");
        }
        let start_ms = row.time_ms(start_column)?;
        let Ok(run_ms) = u64::try_from(row.time_ms("deletion_time")? - start_ms) else {
            return skip_row("it ends before it starts");
        };
        let part = Part::new("pod", vec![read_pod(row)?], None, run_ms);
        Ok(TraceJob::single("", row.text("qos"), row.time_ms("creation_time")?, part))
    })?;
    let clusters = sizing.clusters(Vec::new(), &gpu_node(sizing.gpus_per_node()), &mut skipped)?;
    Ok(Trace { jobs, clusters, skipped, notes: Vec::new() })
}
