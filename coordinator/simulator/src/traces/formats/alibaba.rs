//! The pod lists of Alibaba's GPU trace of 2023.

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{Bytes, Cpus, Gpus},
    },
    job::spec::RoleSpec,
};

use crate::{
    Sizing, Skipped, Trace,
    traces::{
        model::{Part, TraceJob},
        nodes::gpu_box,
        table::{Row, Table, Unusable, unusable},
    },
};

pub(crate) const POD_COLUMNS: [&str; 4] = ["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"];

pub(crate) fn pod(row: &Row<'_>) -> Result<RoleSpec, Unusable> {
    let gpus = match (row.count("num_gpu")?, row.count("gpu_milli")?) {
        (0, _) => Gpus(0),
        (1, share @ 1..=1000) => Gpus(share),
        (count, 1000) => Gpus::whole(count),
        _ => return unusable("`gpu_milli` is neither 1000 nor a part of one GPU"),
    };
    Ok(RoleSpec {
        gpus,
        gpu_model: Some(row.text("gpu_spec").to_lowercase())
            .filter(|models| !models.is_empty() && gpus.0 > 0),
        cpus: Some(Cpus(row.count("cpu_milli")?).max(limits::MIN_CPUS)),
        memory: Some(Bytes::mib(row.count("memory_mib")?).max(limits::MIN_MEMORY)),
        ..RoleSpec::default()
    })
}

pub(super) fn read(table: &Table<'_>, sizing: &Sizing) -> Result<Trace, UserError> {
    table.require(&POD_COLUMNS)?;
    let no_times =
        |error: UserError| error.hint("a list with no times can only be given to `simulate pack`");
    table.require(&["creation_time", "deletion_time"]).map_err(no_times)?;
    table.refuse_day_numbers("creation_time")?;
    let mut skipped = Skipped::default();
    let jobs = table.read(&mut skipped, |row| {
        if table.has("scheduled_time") && row.text("scheduled_time").is_empty() {
            return unusable("it never started");
        }
        let started = row.moment(row.first_of(&["scheduled_time"]).unwrap_or("creation_time"))?;
        let Ok(run_ms) = u64::try_from(row.moment("deletion_time")? - started) else {
            return unusable("it ends before it starts");
        };
        let part = Part::new("pod", vec![pod(row)?], None, run_ms);
        Ok(TraceJob::single("", row.text("qos"), row.moment("creation_time")?, part))
    })?;
    let pools = sizing.pools(Vec::new(), &gpu_box(sizing.gpus_per_node()), &mut skipped)?;
    Ok(Trace { jobs, pools, skipped, notes: Vec::new() })
}
