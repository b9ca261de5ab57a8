//! Reconciles jobs with their nodes after the state has gone back to a backup, or to before the
//! damage in a journal.

use remuda_common::{
    base::{ids::AttemptId, time::Timestamp},
    job::ending::Exit,
    protocol::agent::Observed,
};

use crate::state::{State, event::Event, job::Job, salvage::hold_as_maybe_finished};

/// What to do about an attempt that runs on a node, although the state does not have it there.
pub(crate) struct StrayPlan {
    /// Whether the attempt began after the backup, and so is to run on.
    pub runs_on: bool,
    /// Holds the attempt's job, which must not start a second time beside it.
    pub hold: Option<Event>,
}

pub(crate) fn plan_stray(state: &State, stray: AttemptId) -> StrayPlan {
    let skipped = &state.records().skipped;
    let Some(latest_gap) = skipped.last() else { return StrayPlan { runs_on: false, hold: None } };
    let Some(job) =
        state.job(stray.job).filter(|job| job.id < *latest_gap.start() && job.is_active())
    else {
        return StrayPlan {
            runs_on: skipped.iter().any(|ids| ids.contains(&stray.job)),
            hold: None,
        };
    };
    let is_known = job.is_done_with(stray.task)
        || job.latest_attempt(stray.task).is_some_and(|known| known.id.number >= stray.number);
    if is_known {
        return StrayPlan { runs_on: false, hold: None };
    }
    StrayPlan { runs_on: true, hold: hold_unless_held(job) }
}

/// Holds the job of an attempt that was placed before the state went back, and that its node no
/// longer has. The attempt may well have finished in the lost time, so only a person may start it
/// again.
pub(crate) fn hold_vanished(
    state: &State,
    id: AttemptId,
    went_back_at: Timestamp,
) -> Option<Event> {
    let (job, _) =
        state.live_attempt(id).filter(|(_, attempt)| attempt.placed_at < went_back_at)?;
    hold_unless_held(job)
}

/// Releases a job that was held in case it had finished, once its node shows that it had not. One
/// task of an array shows nothing about the others.
pub(crate) fn release_on_evidence(now: Timestamp, job: &Job, observed: &Observed) -> Option<Event> {
    if !job.may_have_run() || job.is_array() {
        return None;
    }
    let node_has_the_attempt = match observed {
        Observed::Preparing(_) => false,
        Observed::Running { .. } | Observed::Saving { .. } => true,
        Observed::Ended(ended) => {
            ended.ran.is_some() && !matches!(ended.exit, Exit::Interrupted { .. })
        }
    };
    node_has_the_attempt.then_some(Event::JobReleased { at: now, job: job.id })
}

/// This hold replaces the hold of a job that only may have run.
fn hold_unless_held(job: &Job) -> Option<Event> {
    let is_free = job.held_by.is_none() || job.may_have_run();
    is_free.then(|| hold_as_maybe_finished(job.id))
}
