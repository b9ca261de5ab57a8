//! What one attempt's end means for its task, its gang and its job.

use remuda_common::{
    base::time::Timestamp,
    job::{
        ending::{Ending, Exit},
        retries::NodeLoss,
    },
};

use crate::{
    event::NextAction,
    failed_starts::{self, MAX_ATTEMPTS},
    job::{Attempt, Job, Stop, with_one_more_loss},
    sizing::outgrown,
};

/// What an exit means for a job that nobody has asked to stop. A success means nothing yet.
fn verdict(now: Timestamp, job: &Job, attempt: &Attempt, exit: &Exit) -> Option<Stop> {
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
    match tries_again {
        true => Some(Stop::Retry { after: ending, at: now + spec.retries.delay_after(failures) }),
        false if job.leaves_it_to_the_lead(attempt, exit) => None,
        false => Some(Stop::End(ending)),
    }
}

fn is_its_own(exit: &Exit) -> bool {
    matches!(
        exit,
        Exit::Finished { .. }
            | Exit::OutOfMemory { .. }
            | Exit::OverGpuMemory { .. }
            | Exit::OutputsLost { .. }
    )
}

impl Job {
    fn awaits(&self, attempt: &Attempt) -> bool {
        self.accepted.spec.is_awaited(self.stage, attempt.grant.role, attempt.index)
    }

    /// Whether another role's failure, with no retry left, still lets the lead decide.
    pub(crate) fn leaves_it_to_the_lead(&self, attempt: &Attempt, exit: &Exit) -> bool {
        let spec = &self.accepted.spec;
        spec.lead.is_some()
            && self.stage == spec.last_stage()
            && !self.awaits(attempt)
            && is_its_own(exit)
    }

    /// Where nothing is to run again, what a stop comes to.
    fn final_word(&self, stop: Stop) -> Stop {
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
fn in_time(
    stop: Option<&Stop>,
    by_themselves: bool,
    has_succeeded: bool,
    exit: &Exit,
) -> Option<Stop> {
    stop.cloned().filter(|stop| match stop {
        Stop::End(Ending::Cancelled { .. } | Ending::BookingEnded { .. } | Ending::Idle { .. })
        | Stop::Preempt(_)
        | Stop::Withdrawn => !by_themselves,
        Stop::End(Ending::TimeLimit { .. }) => !by_themselves && *exit != Exit::NodeLost,
        Stop::End(why) | Stop::Retry { after: why, .. }
            if matches!(why, Ending::GpuFault { .. } | Ending::GpuError { .. }) =>
        {
            !has_succeeded
        }
        _ => true,
    })
}

/// Of two copies of a task, the first to succeed counts, and else the last to end.
fn of_task(now: Timestamp, job: &Job, attempt: &Attempt, exit: &Exit) -> NextAction {
    let is_superseded = |copy: &Attempt| copy.stop == Some(Stop::Superseded);
    let has_rival = job
        .attempts_of(attempt.unit())
        .any(|other| other.id != attempt.id && !is_superseded(other));
    if is_superseded(attempt) || (has_rival && *exit != Exit::SUCCESS) {
        return NextAction::Withdrawn;
    }
    let requested = in_time(attempt.stop.as_ref(), is_its_own(exit), *exit == Exit::SUCCESS, exit);
    let stop = requested.or_else(|| verdict(now, job, attempt, exit));
    NextAction::OfTask(job.final_word(stop.unwrap_or(Stop::SUCCESS)))
}

/// The first failure decides how a gang ends, and stops the rest of it. So does the success of all
/// the tasks that it waits for.
pub(crate) fn sequel(now: Timestamp, job: &Job, attempt: &Attempt, exit: &Exit) -> NextAction {
    if job.is_array() {
        return of_task(now, job, attempt, exit);
    }
    let exits = || {
        let earlier = job.attempts().filter_map(|other| Some((other, other.exit.as_ref()?)));
        earlier.chain([(attempt, exit)])
    };
    let is_done = job.live_attempts().all(|other| other.id == attempt.id || !job.awaits(other))
        && exits().all(|(other, exit)| {
            *exit == Exit::SUCCESS || !job.awaits(other) || (other.is_alone && !is_its_own(exit))
        });
    let success =
        if job.stage < job.accepted.spec.last_stage() { Stop::NextStage } else { Stop::SUCCESS };
    if job.live.tasks > 1 {
        let stop = verdict(now, job, attempt, exit).or(is_done.then_some(success));
        return stop
            .filter(|_| job.stopping.is_none())
            .map_or(NextAction::GoOn, NextAction::StopTheRest);
    }
    let was_shed = |other: &Attempt| other.is_alone && other.stop != job.stopping;
    let counted = || exits().filter(|(other, _)| !is_done || job.awaits(other));
    let by_themselves = counted().all(|(other, exit)| is_its_own(exit) || was_shed(other));
    let stop = in_time(job.stopping.as_ref(), by_themselves, is_done, exit)
        .or_else(|| counted().rev().find_map(|(attempt, exit)| verdict(now, job, attempt, exit)));
    match job.final_word(stop.unwrap_or(success)) {
        Stop::End(ending) => NextAction::Finish(ending),
        again => NextAction::Requeue(again),
    }
}
