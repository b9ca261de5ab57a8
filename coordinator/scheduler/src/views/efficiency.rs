//! What a job has used, set against what it asked for.

use std::collections::BTreeMap;

use remuda_common::{
    api::jobs::TaskView,
    base::{
        text::counted,
        units::{Bytes, Cpus, Seconds},
    },
    job::resource_usage::ResourceUsage,
};

/// A task that was sampled for less than this may not have got going.
const MIN_SAMPLED: Seconds = Seconds(30);

const POORLY_USED_BELOW_PERCENT: u32 = 30;

/// Less unused memory than this is not worth a remark.
const SPARE_MEMORY: Bytes = Bytes::gib(2);

const SPARE_CPUS: Cpus = Cpus::whole(2);

/// Remarks on how well each role used its resources, going by its busiest task. Empty where too
/// little has been measured.
pub fn verdicts(tasks: &[TaskView]) -> Vec<String> {
    let mut roles: BTreeMap<_, Vec<(&TaskView, &ResourceUsage)>> = BTreeMap::new();
    for task in tasks {
        let used = task.used.as_ref().filter(|used| used.sampled_s >= MIN_SAMPLED);
        roles.entry(&task.role).or_default().extend(used.map(|used| (task, used)));
    }
    let of_roles = roles.iter().filter(|(_, tasks)| !tasks.is_empty()).flat_map(|(role, tasks)| {
        let whose = if roles.len() > 1 { format!("{role} ") } else { String::new() };
        remarks(tasks).into_iter().map(move |remark| format!("{whose}{remark}"))
    });
    of_roles.collect()
}

/// The remarks on the tasks of one role.
fn remarks(tasks: &[(&TaskView, &ResourceUsage)]) -> Vec<String> {
    let held = || tasks.iter().map(|(task, _)| task);
    let used = || tasks.iter().map(|(_, used)| used);
    let mut remarks = Vec::new();

    let gpus: u32 = held().map(|task| task.gpus.len() as u32).sum();
    let gpus_used: Option<u32> = used().map(|used| used.gpus_used).sum();
    let are_gpus_whole = held().all(|task| task.gpu_share.is_some_and(|share| share.is_whole()));
    let busy_percent = used().filter_map(|used| used.mean_gpu_percent).max();
    match (gpus_used, busy_percent) {
        (Some(0), _) if gpus > 0 => {
            remarks.push(format!("asked for {} and used none", counted(gpus, "GPU")))
        }
        (Some(count), _) if count < gpus => {
            remarks.push(format!("asked for {gpus} GPUs and used {count}"))
        }
        (_, Some(busy)) if are_gpus_whole && busy < POORLY_USED_BELOW_PERCENT => {
            remarks.push(format!("kept its GPUs {busy}% busy"))
        }
        _ => {}
    }

    let memory = held().filter_map(|task| task.memory_bytes).max();
    let peak_memory = used().filter_map(|used| used.peak_memory_bytes).max();
    if let Some((had, peak)) = memory.zip(peak_memory) {
        if peak >= had.share(19, 20) {
            remarks.push(format!("nearly ran out of its {had} of memory"));
        } else if peak < had.share(1, 4) && had - peak >= SPARE_MEMORY {
            remarks.push(format!("had {had} of memory and used {peak}"));
        }
    }

    let cpus = held().filter_map(|task| task.cpus).max();
    let peak_cpus = used().filter_map(|used| used.peak_cpus).max();
    if let Some((had, peak)) = cpus.zip(peak_cpus)
        && peak < had.share(1, 4)
        && had - peak >= SPARE_CPUS
    {
        remarks.push(format!("had {} and used {:.1}", counted(had, "CPU"), peak.count()));
    }

    let is_measured =
        memory.is_some() && peak_memory.is_some() && (gpus == 0 || gpus_used.is_some());
    if remarks.is_empty() && is_measured {
        remarks.push("used what it asked for".to_owned());
    }
    remarks
}
