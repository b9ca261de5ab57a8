//! Decisions about a whole job. Each function returns the event that follows, if any does.

use remuda_common::{
    base::{
        error::{ErrorCode, UserError},
        ids::UserName,
        time::Timestamp,
    },
    job::ending::Ending,
};

use crate::{
    state::{
        event::Event,
        job::{Job, Stop},
    },
    timers::earliest,
};

/// Ends an active job: at once if it holds nothing, and else once its tasks have stopped.
pub(crate) fn end_job(now: Timestamp, job: &Job, ending: Ending) -> Option<Event> {
    if !job.is_active() {
        return None;
    }
    if job.live.tasks == 0 {
        return Some(Event::JobEnded { at: now, job: job.id, ending });
    }
    Some(Event::StopRequested { job: job.id, task: None, stop: Stop::End(ending) })
}

/// Takes the rest of its grace period from a job that is stopping for good.
pub(crate) fn kill_job(job: &Job) -> Option<Event> {
    (job.live.tasks > 0 && !job.is_killed && job.is_ending())
        .then_some(Event::JobKilled { job: job.id })
}

/// An operator's hold replaces the user's own, and never the other way round.
pub(crate) fn hold_job(job: &Job, by: UserName) -> Option<Event> {
    (job.held_by.is_none() || by != job.accepted.user.name).then_some(Event::JobHeld {
        job: job.id,
        by,
        may_have_finished: false,
    })
}

pub(crate) fn release_job(
    now: Timestamp,
    job: &Job,
    is_operator: bool,
) -> Result<Option<Event>, UserError> {
    if job.owner_lacks_access {
        let user = &job.accepted.user.name;
        return Err(UserError::new(format!("job {} is held while {user} has no access", job.id))
            .code(ErrorCode::Conflict)
            .hint("give its user access again, or cancel the job"));
    }
    let Some(by) = &job.held_by else { return Ok(None) };
    if *by != job.accepted.user.name && !job.may_have_run() && !is_operator {
        return Err(UserError::new(format!(
            "{by} holds job {}, so only an operator may release it",
            job.id
        )));
    }
    Ok(Some(Event::JobReleased { at: now, job: job.id }))
}

/// Holds a job whose user has lost access, or lifts that hold.
pub(crate) fn change_owner_access(now: Timestamp, job: &Job, has_access: bool) -> Option<Event> {
    let is_change = job.is_active() && job.owner_lacks_access == has_access;
    is_change.then_some(Event::OwnerAccessChanged { at: now, job: job.id, has_access })
}

/// When one of the job's backoffs ends, or the job may next try a node that could not start it.
pub(crate) fn next_backoff_end(job: &Job) -> Option<Timestamp> {
    earliest(job.backoffs.first().map(|(at, _)| *at), job.next_unfit_expiry())
}

pub(crate) fn end_job_backoff(now: Timestamp, job: &Job) -> Option<Event> {
    (job.finish.is_none() && next_backoff_end(job)? <= now)
        .then_some(Event::BackoffEnded { at: now, job: job.id })
}
