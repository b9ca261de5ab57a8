//! What one attempt's end means for its task, its gang and its job.

use remuda_common::{
    base::time::Timestamp,
    job::{
        ending::{Ending, Exit},
        retries::NodeLoss,
    },
};

use crate::{
    admission::auto_size::outgrown,
    lifecycle::failed_starts,
    state::{
        event::NextAction,
        job::{Attempt, Job, Stop, with_one_more_loss},
        unfit_nodes::MAX_ATTEMPTS,
    },
};

/// What an exit means for a job that nobody has asked to stop. `None` if the job simply goes on, as
/// after a success.
fn stop_for_exit(now: Timestamp, job: &Job, attempt: &Attempt, exit: &Exit) -> Option<Stop> {
    // The task was stopped because the work is done, while the tasks that did it save their files.
    if attempt.stop == Some(job.stop_after_success()) && !job.awaits(attempt) {
        return None;
    }
    let spec = &job.accepted.spec;
    let node = attempt.grant.node.clone();
    if let Some(after) = outgrown(job, attempt, exit) {
        return Some(Stop::Retry { after, at: now });
    }
    let ending = match exit.clone() {
        Exit::SUCCESS => return None,
        Exit::Finished { code, signal } => Ending::Exited { code, signal },
        Exit::OutOfMemory { code } => {
            Ending::OutOfMemory { limit_bytes: attempt.grant.memory, code }
        }
        Exit::OverGpuMemory { used, limit } => {
            Ending::OverGpuMemory { used_bytes: used, limit_bytes: limit }
        }
        Exit::OverScratch { excess } => Ending::OverScratch { node, excess },
        // An elastic role can do without a task that it has added.
        Exit::NodeLost
        | Exit::Interrupted { .. }
        | Exit::NodeFault { .. }
        | Exit::CannotStart { next_try: Some(_), .. }
            if attempt.is_alone && !job.is_array() =>
        {
            return None;
        }
        Exit::NodeLost => Ending::NodeLost { node },
        Exit::AskedToRequeue => Ending::AskedToRequeue,
        Exit::Interrupted { .. } => Ending::Interrupted { node },
        Exit::ImageMissing { detail } => {
            let image = spec.roles.get(attempt.grant.role).and_then(|role| role.image.clone());
            Ending::ImageMissing { image: image.unwrap_or_default(), detail }
        }
        Exit::CannotStart { detail, next_try } => {
            let again =
                next_try.and_then(|how| failed_starts::stop_for(now, attempt, how, &detail));
            if again.is_some() {
                return again;
            }
            Ending::CannotStart { detail }
        }
        Exit::StagingFailed { detail } => Ending::StagingFailed { detail },
        Exit::OutputsLost { detail } => Ending::OutputsLost { detail },
        Exit::NodeFault { .. }
            if attempt.failed_starts + 1 < MAX_ATTEMPTS && attempt.started_at.is_none() =>
        {
            return Some(Stop::Requeue);
        }
        Exit::NodeFault { detail, .. } => {
            Ending::NodeFault { node, attempts: attempt.failed_starts + 1, detail }
        }
    };
    let failures = if job.is_array() { attempt.failures } else { job.failures };
    let tries_again = match ending {
        Ending::NodeLost { .. } | Ending::Interrupted { .. } => {
            spec.on_node_loss() != NodeLoss::Fail
                && with_one_more_loss(attempt.quick_losses, attempt.started_at, now) < MAX_ATTEMPTS
        }
        Ending::CannotStart { .. } | Ending::OutputsLost { .. } | Ending::NodeFault { .. } => false,
        Ending::AskedToRequeue => spec.retries.requeue.unwrap_or(true),
        _ => failures < spec.retries.count,
    };
    if tries_again {
        Some(Stop::Retry { after: ending, at: now + spec.retries.delay_after(failures) })
    } else if job.defers_to_lead(attempt, exit) {
        None
    } else {
        Some(Stop::End(ending))
    }
}

/// Whether the exit is the task's own result, and not caused by a stop or by the node.
fn is_own_result(exit: &Exit) -> bool {
    matches!(
        exit,
        Exit::Finished { .. }
            | Exit::OutOfMemory { .. }
            | Exit::OverGpuMemory { .. }
            | Exit::OverScratch { .. }
            | Exit::OutputsLost { .. }
    )
}

impl Job {
    /// Whether the current stage ends only when this attempt's task has.
    pub(crate) fn awaits(&self, attempt: &Attempt) -> bool {
        self.accepted.spec.is_awaited(self.stage, attempt.grant.role, attempt.index)
    }

    /// What follows when the tasks that the current stage waits for have succeeded.
    pub(crate) fn stop_after_success(&self) -> Stop {
        if self.stage < self.accepted.spec.last_stage() { Stop::NextStage } else { Stop::SUCCESS }
    }

    /// Whether the lead still decides the job's outcome, although this other task has failed with
    /// no retry left.
    pub(crate) fn defers_to_lead(&self, attempt: &Attempt, exit: &Exit) -> bool {
        let spec = &self.accepted.spec;
        spec.lead.is_some()
            && self.stage == spec.last_stage()
            && !self.awaits(attempt)
            && is_own_result(exit)
    }

    /// Turns a stop that would requeue the unit into an ending, if the job must not run again.
    fn final_stop(&self, stop: Stop) -> Stop {
        match (stop, &self.stopping) {
            (end @ Stop::End(_), _) => end,
            (_, Some(end @ Stop::End(_))) if !self.is_array() => end.clone(),
            (Stop::Preempt(_), _) if self.accepted.spec.retries.requeue == Some(false) => {
                Stop::End(Ending::Preempted)
            }
            (again, _) => again,
        }
    }
}

/// The stop that was asked for, unless the request came too late to be the cause.
fn requested_stop(
    stop: Option<&Stop>,
    ended_unprompted: bool,
    has_succeeded: bool,
    exit: &Exit,
) -> Option<Stop> {
    stop.cloned().filter(|stop| match stop {
        Stop::End(Ending::Cancelled { .. } | Ending::BookingEnded { .. } | Ending::Idle { .. })
        | Stop::Preempt(_)
        | Stop::Withdrawn => !ended_unprompted,
        Stop::End(Ending::TimeLimit { .. }) => !ended_unprompted && *exit != Exit::NodeLost,
        Stop::End(why) | Stop::Retry { after: why, .. }
            if matches!(why, Ending::GpuFault { .. } | Ending::GpuError { .. }) =>
        {
            !has_succeeded
        }
        _ => true,
    })
}

/// Decides for one task of an array. Of two copies, the first to succeed counts, or else the last
/// to end.
fn of_task(now: Timestamp, job: &Job, attempt: &Attempt, exit: &Exit) -> NextAction {
    let is_superseded = |copy: &Attempt| copy.stop == Some(Stop::Superseded);
    let has_other_copy = job
        .attempts_of(attempt.unit())
        .any(|other| other.id != attempt.id && !is_superseded(other));
    if is_superseded(attempt) || (has_other_copy && *exit != Exit::SUCCESS) {
        return NextAction::Withdrawn;
    }
    let requested =
        requested_stop(attempt.stop.as_ref(), is_own_result(exit), *exit == Exit::SUCCESS, exit);
    let mut stop = requested.or_else(|| stop_for_exit(now, job, attempt, exit));
    // A task that has failed just as it was cancelled by itself must not be tried again.
    let is_cancelled = matches!(attempt.stop, Some(Stop::End(Ending::Cancelled { .. })));
    if is_cancelled && job.stopping.is_none() && matches!(stop, Some(Stop::Retry { .. })) {
        stop.clone_from(&attempt.stop);
    }
    NextAction::OfTask(job.final_stop(stop.unwrap_or(Stop::SUCCESS)))
}

/// Decides what follows an attempt's end. The first failure decides how a gang ends, and stops the
/// rest of the gang. The success of every task that the gang waits for stops the rest too.
pub(crate) fn next_action(now: Timestamp, job: &Job, attempt: &Attempt, exit: &Exit) -> NextAction {
    if job.is_array() {
        return of_task(now, job, attempt, exit);
    }
    let exits = || {
        let earlier = job.attempts().filter_map(|other| Some((other, other.exit.as_ref()?)));
        earlier.chain([(attempt, exit)])
    };
    let is_last_awaited =
        job.live_attempts().all(|other| other.id == attempt.id || !job.awaits(other));
    // A task that an elastic role has added may be stopped or lost with no harm to the job.
    let is_harmless = |(other, exit): (&Attempt, &Exit)| {
        *exit == Exit::SUCCESS || !job.awaits(other) || (other.is_alone && !is_own_result(exit))
    };
    let is_done = is_last_awaited && exits().all(is_harmless);
    let success = job.stop_after_success();
    if job.live.tasks > 1 {
        let stop = stop_for_exit(now, job, attempt, exit).or(is_done.then_some(success));
        return match stop {
            Some(stop) if job.stopping.is_none() => NextAction::StopTheRest(stop),
            _ => NextAction::GoOn,
        };
    }

    // This was the gang's last live attempt, so all the exits together decide how the gang has
    // ended.
    let was_shed = |other: &Attempt| other.is_alone && other.stop != job.stopping;
    let counted = || exits().filter(|(other, _)| !is_done || job.awaits(other));
    let ended_unprompted = counted().all(|(other, exit)| is_own_result(exit) || was_shed(other));
    let stop =
        requested_stop(job.stopping.as_ref(), ended_unprompted, is_done, exit).or_else(|| {
            counted().rev().find_map(|(attempt, exit)| stop_for_exit(now, job, attempt, exit))
        });
    match job.final_stop(stop.unwrap_or(success)) {
        Stop::End(ending) => NextAction::Finish(ending),
        again => NextAction::Requeue(again),
    }
}
