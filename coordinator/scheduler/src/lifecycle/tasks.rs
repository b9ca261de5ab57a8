//! What a user may ask of single tasks of an array, or of a job that is running.

use remuda_common::{
    base::{
        error::{ErrorCode, UserError},
        ids::UserName,
        limits,
        time::Timestamp,
    },
    job::{array::Array, ending::Ending},
};

use crate::state::{
    event::Event,
    job::{Job, Stop},
};

fn conflict(message: String) -> UserError {
    UserError::new(message).code(ErrorCode::Conflict)
}

fn require_array(job: &Job) -> Result<&Array, UserError> {
    let array = job.accepted.spec.array.as_ref();
    array.ok_or_else(|| {
        UserError::new(format!("job {} is no array", job.id)).code(ErrorCode::NotFound)
    })
}

/// Cancels some of an array's tasks. A task that has ended, or that the array lacks, is passed over.
pub(crate) fn cancel_tasks(
    now: Timestamp,
    job: &Job,
    tasks: &Array,
    by: &UserName,
) -> Result<Vec<Event>, UserError> {
    let array = require_array(job)?;
    let mut room = limits::FAILED_TASKS.saturating_sub(job.tasks_cancelled_while_waiting().count());
    let (lowest, highest) = array.bounds();
    let candidates = tasks.indexes_from(lowest).take_while(|task| *task <= highest);
    let mut events = Vec::new();
    for task in candidates.filter(|task| array.contains(*task) && !job.is_done_with(*task)) {
        match job.latest_attempt(task).filter(|attempt| attempt.exit.is_none()) {
            Some(attempt) if matches!(attempt.stop, Some(Stop::End(_))) => {}
            Some(_) => {
                let stop = Stop::End(Ending::Cancelled { by: by.clone() });
                events.push(Event::StopRequested { job: job.id, task: Some(task), stop });
            }
            None => {
                room = room.checked_sub(1).ok_or_else(|| {
                    let limit = limits::FAILED_TASKS;
                    UserError::new(format!(
                        "at most {limit} waiting tasks of an array can be cancelled one by one"
                    ))
                    .hint("cancel the whole array, and submit the tasks that you still want")
                })?;
                events.push(Event::TaskCancelled { at: now, job: job.id, task, by: by.clone() });
            }
        }
    }
    Ok(events)
}

/// Stops a job, or those of an array's `tasks` that are placed, to run again. This uses no retry.
pub(crate) fn requeue(
    now: Timestamp,
    job: &Job,
    tasks: Option<&Array>,
) -> Result<Vec<Event>, UserError> {
    if job.accepted.spec.retries.requeue == Some(false) || job.accepted.spec.shell {
        return Err(UserError::new(format!("job {} may not be requeued", job.id)));
    }
    if tasks.is_some() {
        require_array(job)?;
    }
    let mut staying = job.live_attempts().filter(|attempt| attempt.is_staying());
    let mut units = Vec::new();
    if job.is_array() {
        units.extend(staying.map(|attempt| Some(attempt.id.task)));
        units.retain(|unit| tasks.zip(*unit).is_none_or(|(tasks, task)| tasks.contains(task)));
        units.sort_unstable();
        units.dedup();
    } else if job.stopping.is_none() && staying.next().is_some() {
        units.push(None);
    }
    if units.is_empty() {
        return Err(conflict(format!("job {} is not running", job.id)));
    }
    let stop = Stop::Retry { after: Ending::AskedToRequeue, at: now };
    let stop_unit = |task| Event::StopRequested { job: job.id, task, stop: stop.clone() };
    Ok(units.into_iter().map(stop_unit).collect())
}
