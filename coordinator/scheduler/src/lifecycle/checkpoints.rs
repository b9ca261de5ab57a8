//! Decides which saves of a carried checkpoint count.
//!
//! An agent judges only whether its own task's files are complete. The tasks of a gang must also
//! resume from the same step, so their parts count all together or not at all.

use std::{collections::BTreeMap, time::Duration};

use remuda_common::{
    base::{ids::AttemptId, time::Timestamp},
    job::{
        bundle::{Bundle, CheckpointPart, Saved},
        ending::Ending,
    },
    protocol::agent::CHECKPOINT_SETTLE_TIME,
};

use crate::state::{
    event::{Event, NextAction},
    job::{Attempt, Job, Stop},
};

/// How long a gang's checkpoint must stay unchanged if some tasks have renewed their files and others
/// have not. After this long, the others are taken to have nothing to write.
const LAGGING_TASK_TIMEOUT: Duration = Duration::from_secs(300);

/// A task's user is told once its offers have not counted for this long.
const UNCOUNTED_WARNING_AFTER: Duration = Duration::from_secs(600);

const PARTS_NEVER_REST: &str = "its latest checkpoint is not saved: the files of the gang's tasks have not all been complete at the same time";
const PARTS_DO_NOT_MATCH: &str = "the checkpoint that the gang left at its end is not kept, since its tasks may have been at different steps; any earlier save still counts";

/// A running task's part of a checkpoint, which was on its disk unchanged from `since` to `until`.
#[derive(Clone, Copy)]
struct Offer {
    part: CheckpointPart,
    since: Timestamp,
    until: Timestamp,
    /// When the task first offered files that are newer than the checkpoint that counts.
    uncounted_since: Option<Timestamp>,
}

/// The part that holds the checkpoints that running tasks have stored. Agents repeat their offers
/// until they have a newer one, so none of this is journalled.
#[derive(Default, Clone)]
pub(crate) struct CheckpointOffers(BTreeMap<AttemptId, Offer>);

impl CheckpointOffers {
    pub fn bundle_of(&self, id: AttemptId) -> Option<Bundle> {
        self.0.get(&id).map(|offer| offer.part.bundle)
    }

    pub fn remove(&mut self, id: AttemptId) {
        self.0.remove(&id);
    }

    /// Takes an attempt's offer. Returns the event that makes a new checkpoint count, if one is whole,
    /// or one that says that none has been for long.
    pub fn offer(
        &mut self,
        now: Timestamp,
        job: &Job,
        attempt: &Attempt,
        part: CheckpointPart,
        unchanged_for: Duration,
    ) -> Option<Event> {
        // Of two speculative copies, only one has the task's checkpoint.
        if job.latest_attempt(attempt.id.task)?.id != attempt.id {
            return None;
        }
        let unchanged_ms = i64::try_from(unchanged_for.as_millis()).ok()?;
        let since = Timestamp::from_millis(now.millis().saturating_sub(unchanged_ms));
        let earlier = self.0.get(&attempt.id).filter(|old| is_renewed(job, attempt, old.part));
        let waiting_since = earlier.and_then(|old| old.uncounted_since).unwrap_or(now);
        let uncounted_since = is_renewed(job, attempt, part).then_some(waiting_since);
        self.0.insert(attempt.id, Offer { part, since, until: now, uncounted_since });

        self.whole_checkpoint(job, attempt).or_else(|| {
            let is_overdue = now.since(uncounted_since?) >= UNCOUNTED_WARNING_AFTER;
            (is_overdue && attempt.checkpoint_problem.is_none()).then(|| Event::CheckpointBlocked {
                attempt: attempt.id,
                reason: PARTS_NEVER_REST.to_owned(),
            })
        })
    }

    /// The event for the offers of an attempt's unit, if they make a new checkpoint.
    fn whole_checkpoint(&self, job: &Job, attempt: &Attempt) -> Option<Event> {
        let tasks: Vec<_> = if attempt.is_alone { vec![attempt] } else { job.gang().collect() };
        let mut parts = Vec::new();
        let mut offers = Vec::new();
        for task in tasks {
            if task.exit.is_some() {
                parts.push((task, last_part(job, task, task.saved.as_deref())?));
            } else {
                let offer = *self.0.get(&task.id)?;
                parts.push((task, offer.part));
                offers.push(offer);
            }
        }
        if !parts.iter().any(|(task, part)| is_renewed(job, task, *part)) {
            return None;
        }

        // The parts belong together if all were unchanged for a while after the last was written.
        let written_at = offers.iter().map(|offer| offer.since).max()?;
        let wait =
            if are_in_step(job, &parts) { CHECKPOINT_SETTLE_TIME } else { LAGGING_TASK_TIMEOUT };
        let writers = parts.iter().filter(|(_, part)| !part.bundle.is_empty()).count();
        let has_settled = |offer: &Offer| {
            // If one task writes the whole checkpoint, its agent's word for it is enough.
            let is_only_writer = writers == 1 && !offer.part.bundle.is_empty();
            if is_only_writer {
                offer.until >= written_at
            } else {
                offer.until.since(written_at) >= wait
            }
        };
        offers.iter().all(has_settled).then(|| saved_event(job, &parts))
    }
}

fn saved_event(job: &Job, parts: &[(&Attempt, CheckpointPart)]) -> Event {
    let parts = parts.iter().map(|(task, part)| (task.id, part.bundle)).collect();
    Event::CheckpointSaved { job: job.id, parts }
}

fn counted_bundle(job: &Job, task: &Attempt) -> Option<Bundle> {
    job.results.checkpoints.get(&task.id.task).map(|(_, bundle)| *bundle)
}

/// Whether a task has written files since the checkpoint that counts now.
fn is_renewed(job: &Job, task: &Attempt, part: CheckpointPart) -> bool {
    !part.bundle.is_empty()
        && !part.is_as_restored
        && counted_bundle(job, task) != Some(part.bundle)
}

/// Whether, in each role, either all the tasks that have files have renewed them, or none has.
fn are_in_step(job: &Job, parts: &[(&Attempt, CheckpointPart)]) -> bool {
    let mut renewed_by_role = BTreeMap::new();
    let mut with_files = parts.iter().filter(|(_, part)| !part.bundle.is_empty());
    with_files.all(|(task, part)| {
        let is_renewed = is_renewed(job, task, *part);
        *renewed_by_role.entry(task.grant.role).or_insert(is_renewed) == is_renewed
    })
}

/// The part that a task had when it ended. `None` if that is not known, as after the loss of its node.
fn last_part(job: &Job, task: &Attempt, saved: Option<&Saved>) -> Option<CheckpointPart> {
    let stored = saved.and_then(|saved| {
        let whole = saved.checkpoint.map(|bundle| CheckpointPart { bundle, is_as_restored: false });
        saved.checkpoint_part.or(whole)
    });
    // A task that had no files in the gang's last checkpoint leaves the writing to others.
    let of_non_writer = counted_bundle(job, task).filter(|bundle| bundle.is_empty());
    stored.or(of_non_writer.map(|bundle| CheckpointPart { bundle, is_as_restored: true }))
}

/// Decides whether the parts that a gang's tasks have left count, when `last` ends as the last of
/// them. If they do not, this says so in the notes of `saved`, which is what `last` has left.
pub(crate) fn at_end_of_gang(
    job: &Job,
    last: &Attempt,
    saved: &mut Option<Box<Saved>>,
    then: &NextAction,
) -> Option<Event> {
    let is_last = || job.gang().all(|task| task.exit.is_some() || task.id == last.id);
    if job.accepted.spec.files.checkpoint.is_none() || !job.is_in_gang(last) || !is_last() {
        return None;
    }
    let mut parts = Vec::new();
    let mut lacks_a_part = false;
    for task in job.gang() {
        let left = if task.id == last.id { saved.as_deref() } else { task.saved.as_deref() };
        match last_part(job, task, left) {
            Some(part) => parts.push((task, part)),
            None => lacks_a_part |= task.started_at.is_some(),
        }
    }
    let is_changed = |(task, part): &(&Attempt, CheckpointPart)| {
        !part.is_as_restored && counted_bundle(job, task) != Some(part.bundle)
    };
    // A job that has finished keeps its checkpoint under its own id, even if it was given all of it.
    let has_finished =
        matches!(then, NextAction::Finish(Ending::SUCCESS) | NextAction::Requeue(Stop::NextStage));
    if parts.is_empty() || !(has_finished || parts.iter().any(is_changed)) {
        return None;
    }
    if has_finished || (!lacks_a_part && are_in_step(job, &parts)) {
        return Some(saved_event(job, &parts));
    }
    saved.get_or_insert_default().notes.push(PARTS_DO_NOT_MATCH.to_owned());
    None
}
