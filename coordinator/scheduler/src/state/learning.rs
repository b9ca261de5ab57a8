//! Which finished attempts the predictor learns from.

use remuda_common::{
    base::{time::Timestamp, units::Bytes},
    job::{ending::Ending, resource_usage::ResourceUsage},
};

use crate::{
    prediction::Predictor,
    state::{
        event::NextAction,
        job::{Attempt, Job, Stop},
    },
};

/// Adds a margin to a measured peak. Samples miss the very peak, and no run is quite like the last.
pub(crate) fn with_headroom(peak: Bytes) -> Bytes {
    const STEP: Bytes = Bytes::mib(64);
    let rounded = peak.share(5, 4).0.checked_next_multiple_of(STEP.0).unwrap_or(u64::MAX);
    Bytes(rounded).max(STEP)
}

fn without_headroom(size: Bytes) -> Bytes {
    size.share(4, 5)
}

/// Records a run if `last` has ended its job or its array task. A run that was cut short says
/// nothing about what the job needs, and is ignored.
pub(super) fn learn_from(
    predictor: &mut Predictor,
    job: &Job,
    last: &Attempt,
    then: &NextAction,
    at: Timestamp,
) {
    let (NextAction::Finish(ending) | NextAction::OfTask(Stop::End(ending))) = then else { return };
    if !matches!(*ending, Ending::SUCCESS | Ending::TimeLimit { .. }) {
        return;
    }
    let mut usages = Vec::new();
    // A run time counts only if the work was done in one piece.
    let started_at = if matches!(then, NextAction::Finish(_)) {
        usages.extend(job.attempts.values().filter_map(|attempt| usage_of(job, attempt)));
        if job.preemptions + job.retries == 0 { job.started_at } else { None }
    } else {
        usages.extend(usage_of(job, last));
        if last.id.number == 1 { last.started_at } else { None }
    };
    let total = started_at.map(|start| at.since(start).into());
    predictor.learn(&job.accepted, total, &usages);
}

/// The attempt's role, and what the attempt used.
fn usage_of(job: &Job, attempt: &Attempt) -> Option<(usize, ResourceUsage)> {
    let role = attempt.grant.role;
    let mut used = attempt.used.as_deref()?.clone();
    let has_grown = job.accepted.spec.roles[role].auto_memory
        && job.retries > job.failures
        && attempt.id.number > 1;
    // Samples can miss the spike that made a size grow, so the size that was enough is kept.
    if has_grown {
        used.peak_memory_bytes =
            used.peak_memory_bytes.max(Some(without_headroom(attempt.grant.memory)));
    }
    Some((role, used))
}
