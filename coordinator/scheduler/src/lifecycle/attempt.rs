//! Decisions about one live attempt: its start and end times, its time limit, and its withdrawal.

use remuda_common::{
    base::{ids::AttemptId, time::Timestamp},
    job::ending::{Ending, Exit},
    protocol::agent::Release,
};

use crate::{
    invariant::Checked,
    lifecycle::attempt_outcome::next_action,
    state::{
        State,
        event::{Event, NextAction},
        job::{Attempt, Job, Stop},
    },
};

/// When the attempt started. The node's clock is believed only where it could be right.
pub(crate) fn start_time(now: Timestamp, attempt: &Attempt, reported: Timestamp) -> Timestamp {
    if (attempt.placed_at..=now).contains(&reported) { reported } else { now }
}

/// When the attempt ended, given the start and end by its node's clock. The report of an exit can
/// be hours late, and the job is not charged for that.
pub(crate) fn end_time(
    now: Timestamp,
    attempt: &Attempt,
    ran: Option<(Timestamp, Timestamp)>,
) -> Timestamp {
    match (attempt.started_at, ran) {
        (Some(started_at), Some((from, to))) => now.min(started_at + to.since(from)),
        _ => now,
    }
}

/// Frees the resources of an attempt that only saves its files. `since` is its start by its node's
/// clock. If the rest of its gang has no more to do, that stops now, and not after the save.
pub(crate) fn release(
    now: Timestamp,
    job: &Job,
    attempt: &Attempt,
    since: Timestamp,
    release: &Release,
) -> Vec<Event> {
    if attempt.released.is_some() {
        return Vec::new();
    }
    let at = end_time(now, attempt, Some((since, release.at)));
    let mut events = vec![Event::AttemptReleased { at, attempt: attempt.id }];
    if matches!(release.exit, Exit::Finished { code: 1.., .. })
        && let NextAction::StopTheRest(stop @ (Stop::Retry { .. } | Stop::End(_))) =
            next_action(now, job, attempt, &release.exit)
        && stop != Stop::SUCCESS
    {
        events.push(Event::StopRequested { job: job.id, task: None, stop });
    }
    if release.exit == Exit::SUCCESS {
        events.extend(stop_auxiliary_tasks(job, attempt));
    }
    events
}

/// Stops the tasks that only serve the others, if `done` is the last of those others to finish its
/// command. The job itself is not told to end, since it must run again if a save is lost with its node.
fn stop_auxiliary_tasks(job: &Job, done: &Attempt) -> Vec<Event> {
    let is_working =
        |other: &Attempt| other.id != done.id && job.awaits(other) && other.released.is_none();
    if job.is_array() || !job.awaits(done) || job.live_attempts().any(is_working) {
        return Vec::new();
    }
    let auxiliary = job.live_attempts().filter(|other| other.is_staying() && !job.awaits(other));
    let stop = |task: &Attempt| Event::StopRequested {
        job: job.id,
        task: Some(task.id.task),
        stop: job.stop_after_success(),
    };
    auxiliary.map(stop).collect()
}

/// When the attempt is to get the signal that Slurm's `--signal` asks for.
pub(crate) fn time_limit_warning_at(job: &Job, attempt: &Attempt) -> Option<Timestamp> {
    if !attempt.is_staying() || attempt.is_warned {
        return None;
    }
    Some(attempt.limit_at? - job.accepted.spec.slurm.as_ref()?.warning?.before)
}

/// Stops the job or the array task whose time limit is the earliest, if that limit is reached.
pub(crate) fn enforce_time_limit(now: Timestamp, state: &State) -> Checked<Option<Event>> {
    let Some(&(_, id)) = state.index().time_limits.first().filter(|(at, _)| *at <= now) else {
        return Ok(None);
    };
    let job = state.require_job(id.job)?;
    let limit_s = job.accepted.spec.time_limit.unwrap_or_default();
    let task = job.is_array().then_some(id.task);
    Ok(Some(Event::StopRequested {
        job: id.job,
        task,
        stop: Stop::End(Ending::TimeLimit { limit_s }),
    }))
}

/// Sends an attempt back to the queue, with its gang, at no cost to the job.
pub(crate) fn withdraw(state: &State, id: AttemptId) -> Option<Event> {
    let (job, attempt) = state.live_attempt(id).filter(|(_, attempt)| attempt.is_staying())?;
    if job.speculative_copies.contains_key(&id.task) {
        return Some(Event::DuplicateDropped { attempt: id });
    }
    Some(Event::StopRequested { job: id.job, task: attempt.unit(), stop: Stop::Withdrawn })
}
