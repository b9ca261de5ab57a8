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

fn remarks(tasks: &[(&TaskView, &ResourceUsage)]) -> Vec<String> {
    let held = tasks.iter().map(|(task, _)| task);
    let used = tasks.iter().map(|(_, used)| used);
    let gpus = held.clone().map(|task| task.gpus.len() as u32).sum::<u32>();
    let of_gpus = used.clone().map(|used| used.gpus_used).sum::<Option<u32>>();
    let of_gpus = if gpus > 0 { of_gpus } else { None };
    let is_whole = held.clone().all(|task| task.gpu_share.is_some_and(|share| share.is_whole()));
    let busy = used.clone().filter_map(|used| used.mean_gpu_percent).max();
    let busy = if is_whole { busy } else { None };
    let memory = held
        .clone()
        .filter_map(|task| task.memory_bytes)
        .max()
        .zip(used.clone().filter_map(|used| used.peak_memory_bytes).max());
    let cpus =
        held.filter_map(|task| task.cpus).max().zip(used.filter_map(|used| used.peak_cpus).max());
    let remarks = [
        match (of_gpus, busy) {
            (Some(0), _) => Some(format!("asked for {} and used none", counted(gpus, "GPU"))),
            (Some(count), _) if count < gpus => {
                Some(format!("asked for {gpus} GPUs and used {count}"))
            }
            (_, Some(busy)) if busy < POORLY_USED_BELOW_PERCENT => {
                Some(format!("kept its GPUs {busy}% busy"))
            }
            _ => None,
        },
        memory.and_then(|(had, peak)| {
            if peak >= had.share(19, 20) {
                Some(format!("nearly ran out of its {had} of memory"))
            } else if peak < had.share(1, 4) && had - peak >= SPARE_MEMORY {
                Some(format!("had {had} of memory and used {peak}"))
            } else {
                None
            }
        }),
        cpus.filter(|(had, peak)| *peak < had.share(1, 4) && *had - *peak >= SPARE_CPUS)
            .map(|(had, peak)| format!("had {} and used {:.1}", counted(had, "CPU"), peak.count())),
    ];
    let is_measured = memory.is_some() && (gpus == 0 || of_gpus.is_some());
    match remarks.into_iter().flatten().collect::<Vec<_>>() {
        none if none.is_empty() && is_measured => vec!["used what it asked for".to_owned()],
        remarks => remarks,
    }
}
