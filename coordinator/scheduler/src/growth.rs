//! How an array or an elastic role has grown, and which of its tasks comes next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use remuda_common::{
    api::jobs::ArrayCounts,
    base::{limits, time::Timestamp},
    job::{
        array::Array,
        ending::{Ending, Exit},
    },
};
use serde::{Deserialize, Serialize};

use crate::job::{Attempt, Job, Stop};

const RECENT_RUNS: usize = 101;

#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Growth {
    /// What doubling allows. 0 until a task has proved itself.
    pub width: u32,
    /// How often it has widened. Only a task that was placed since can widen it again.
    pub wave: u32,
    /// The starts of those tasks, while they run.
    pub newest: BTreeSet<(Timestamp, u32)>,
    /// The most tasks that it has had at once.
    pub peak: u32,
    pub starts: u32,
    /// From placement to start, over all of those.
    pub startup_ms: u64,
    /// That of the latest to start after a success, when the image and inputs are mostly at hand.
    #[serde(default)]
    pub warm_startup_ms: u64,
    pub succeeded: u32,
    /// Over all of those.
    pub run_ms: u64,
    pub last_success: Option<Timestamp>,

    // Of an array.
    /// The first so many tasks have been placed.
    pub begun: u32,
    /// Those of them that are back in the queue.
    pub again: BTreeSet<u32>,
    pub failed: u32,
    pub first_failure: Option<(u32, Ending)>,
    /// Tasks that have ended for good without success, up to one past the limit.
    pub unsuccessful: BTreeSet<u32>,
    /// Tasks that have had their one duplicate, with its number.
    pub duplicated: BTreeMap<u32, u32>,
    /// If it speculates, how long its latest successes took.
    pub recent_ms: VecDeque<u64>,
}

fn millis(from: Timestamp, to: Timestamp) -> u64 {
    to.since(from).as_millis().try_into().unwrap_or(u64::MAX)
}

impl Job {
    pub(crate) fn is_growing(&self, attempt: &Attempt) -> bool {
        self.accepted.spec.growing_role().is_some_and(|(role, _)| role == attempt.grant.role)
    }

    /// The tasks of the growing role that hold resources.
    pub(crate) fn width(&self) -> u32 {
        if self.is_array() {
            self.live.tasks
        } else {
            self.live_attempts().filter(|attempt| self.is_growing(attempt)).count() as u32
        }
    }

    /// The unit that it would place next, and how many wait in all. Brakes are no part of this.
    pub(crate) fn waiting_units(&self) -> Option<(Option<u32>, u32)> {
        let spec = &self.accepted.spec;
        if self.finish.is_some() || self.stopping.is_some() {
            return None;
        }
        if !self.is_array() && self.live.tasks == 0 {
            return Some((None, 1));
        }
        let (growth, (position, role)) = self.growth.as_ref().zip(spec.growing_role())?;
        if let Some(array) = &spec.array {
            let next = growth.again.first().copied().or_else(|| array.nth(growth.begun))?;
            return Some((Some(next), array.count() - growth.begun + growth.again.len() as u32));
        }
        if !spec.roles_of_stage(self.stage).contains(&position) {
            return None;
        }
        // A worker that has finished has found no more work.
        let first = spec.first_task_of(position);
        let mut absent = (first + role.replicas..first + role.most_replicas())
            .filter(|task| growth.succeeded == 0 && self.attempts_of(Some(*task)).next().is_none());
        Some((Some(absent.next()?), 1 + absent.count() as u32))
    }

    /// Whether a task has had an attempt that this record no longer holds.
    pub fn is_done_with(&self, task: u32) -> bool {
        let begun = self.accepted.spec.array.as_ref().zip(self.growth.as_ref());
        begun.is_some_and(|(array, growth)| array.before(task) < growth.begun)
            && self.latest_attempt(task).is_none()
    }

    pub fn array_counts(&self) -> Option<ArrayCounts> {
        let (array, growth) = self.accepted.spec.array.as_ref().zip(self.growth.as_ref())?;
        let Growth { begun, succeeded, failed, .. } = **growth;
        Some(ArrayCounts {
            tasks: array.count(),
            begun,
            running: self.live.tasks,
            succeeded,
            failed,
        })
    }

    /// Of an array that has ended. None if there are none, or too many to know.
    pub fn unsuccessful_tasks(&self) -> Option<Array> {
        let (array, growth) = self.accepted.spec.array.as_ref().zip(self.growth.as_ref())?;
        let mut begun = &growth.unsuccessful | &growth.again;
        begun.extend(self.back_offs.iter().filter_map(|(_, task)| *task));
        let rest = array.nth(growth.begun).into_iter().flat_map(|next| array.indexes_from(next));
        (growth.unsuccessful.len() <= limits::FAILED_TASKS)
            .then(|| Array::of(begun.into_iter().chain(rest), array.limit))?
    }

    /// Of the tasks of an array that have succeeded.
    pub fn mean_task_ms(&self) -> Option<u64> {
        let growth = self.growth.as_ref().filter(|_| self.is_array())?;
        growth.run_ms.checked_div(growth.succeeded.into())
    }

    pub(crate) fn widen(&mut self, width: u32) {
        if let Some(growth) = &mut self.growth {
            growth.width = width;
            growth.wave = growth.wave + 1;
            growth.newest.clear();
        }
    }

    pub(crate) fn note_placed(&mut self, task: u32) {
        let is_array = self.is_array();
        let Some(growth) = &mut self.growth else { return };
        growth.begun += u32::from(is_array && !growth.again.remove(&task));
        if self.live.tasks > growth.peak {
            // Older tasks say nothing of whether it works at this size.
            growth.newest.clear();
            growth.peak = self.live.tasks;
        }
    }

    pub(crate) fn note_started(&mut self, task: u32) {
        let attempt = self.latest_attempt(task).filter(|attempt| self.is_growing(attempt));
        let facts = attempt.map(|attempt| (attempt.placed_at, attempt.began_at(), attempt.wave));
        if let Some(((placed_at, started_at, wave), growth)) = facts.zip(self.growth.as_mut()) {
            growth.starts += 1;
            let startup_ms = millis(placed_at, started_at);
            growth.startup_ms += startup_ms;
            if growth.succeeded > 0 {
                growth.warm_startup_ms = startup_ms;
            }
            growth.newest.extend((wave == growth.wave).then_some((started_at, task)));
        }
    }

    pub(crate) fn note_ended(&mut self, at: Timestamp, attempt: &Attempt) {
        let is_array = self.is_array();
        let is_growing = self.is_growing(attempt);
        let task = attempt.id.task;
        let Some(growth) = self.growth.as_mut().filter(|_| is_growing) else { return };
        growth.newest.remove(&(attempt.began_at(), task));
        match &attempt.stop {
            Some(Stop::Superseded) => {}
            _ if attempt.exit == Some(Exit::SUCCESS) => {
                let ran = millis(attempt.began_at(), at);
                growth.succeeded += 1;
                growth.run_ms += ran;
                growth.last_success = Some(at);
                growth.duplicated.remove(&task);
                growth.recent_ms.extend(self.accepted.spec.speculate.then_some(ran));
                growth.recent_ms.drain(..growth.recent_ms.len().saturating_sub(RECENT_RUNS));
            }
            _ if !is_array => {}
            Some(Stop::End(ending)) => {
                growth.duplicated.remove(&task);
                growth
                    .unsuccessful
                    .extend((growth.unsuccessful.len() <= limits::FAILED_TASKS).then_some(task));
                if !matches!(ending, Ending::Cancelled { .. }) {
                    growth.failed += 1;
                    growth.first_failure.get_or_insert_with(|| (task, ending.clone()));
                }
            }
            Some(Stop::Requeue | Stop::Withdrawn | Stop::Preempt(_)) => {
                growth.again.insert(task);
            }
            None | Some(Stop::Retry { .. } | Stop::NextStage) => {}
        }
    }
}
