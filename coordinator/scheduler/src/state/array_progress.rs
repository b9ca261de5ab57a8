//! How far an array or an elastic role has grown, and which of its tasks comes next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use remuda_common::{
    api::jobs::ArrayCounts,
    base::{ids::UserName, limits, time::Timestamp},
    job::{
        array::Array,
        ending::{Ending, Exit},
    },
};
use serde::{Deserialize, Serialize};

use crate::state::job::{Attempt, Job, Stop};

const RECENT_RUNS: usize = 101;

/// The progress of a job's growing role.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Growth {
    /// How many tasks the doubling brake allows. 0 until a task has proved itself.
    pub width: u32,
    /// How often `width` has risen. Only a task that was placed since the last rise can raise it
    /// again.
    pub wave: u32,
    /// The start times of the running tasks that were placed in the current wave.
    pub newest: BTreeSet<(Timestamp, u32)>,
    /// The largest number of tasks that have been live at once.
    pub peak: u32,
    pub starts: u32,
    /// The time from placement to start, summed over all starts.
    pub startup_ms: u64,
    /// The startup time of the latest task to start after a success, when the image and inputs are
    /// mostly cached.
    #[serde(default)]
    pub warm_startup_ms: u64,
    pub succeeded: u32,
    /// The run time, summed over all tasks that succeeded.
    pub run_ms: u64,
    pub last_success: Option<Timestamp>,

    // The remaining fields are for arrays only.
    /// How many of the array's tasks, counted from the first, have been placed.
    pub begun: u32,
    /// The begun tasks that are back in the queue.
    pub again: BTreeSet<u32>,
    pub failed: u32,
    pub first_failure: Option<(u32, Ending)>,
    /// Tasks that have ended for good without success, up to one past the limit.
    pub unsuccessful: BTreeSet<u32>,
    /// The tasks that have had their one speculative copy, each with the copy's attempt number.
    pub duplicated: BTreeMap<u32, u32>,
    /// The run times of the latest successes, if the job speculates.
    pub recent_ms: VecDeque<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancelled: Option<CancelledTasks>,
}

/// The tasks of an array that were cancelled one by one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CancelledTasks {
    /// How many of them have ended.
    pub count: u32,
    /// Those that were in the queue. The next task to begin is never one of these.
    pub while_waiting: BTreeSet<u32>,
    /// When the latest of them ended, and who had cancelled it.
    pub at: Timestamp,
    pub by: UserName,
}

impl Growth {
    fn count_cancelled(&mut self, at: Timestamp, by: &UserName) -> &mut CancelledTasks {
        let earlier = self.cancelled.take();
        let count = earlier.as_ref().map_or(0, |earlier| earlier.count) + 1;
        let while_waiting = earlier.map(|earlier| earlier.while_waiting).unwrap_or_default();
        self.cancelled.insert(CancelledTasks { count, while_waiting, at, by: by.clone() })
    }
}

fn millis(from: Timestamp, to: Timestamp) -> u64 {
    to.since(from).as_millis().try_into().unwrap_or(u64::MAX)
}

impl Job {
    pub(crate) fn is_growing(&self, attempt: &Attempt) -> bool {
        self.accepted.spec.growing_role().is_some_and(|(role, _)| role == attempt.grant.role)
    }

    /// How many tasks of the growing role hold resources.
    pub(crate) fn width(&self) -> u32 {
        if self.is_array() {
            self.live.tasks
        } else {
            self.live_attempts().filter(|attempt| self.is_growing(attempt)).count() as u32
        }
    }

    /// The unit that the job would place next, and how many units wait in all. Brakes are ignored.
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
            let cancelled_ahead = self.cancelled_tasks_ahead().count() as u32;
            let unbegun = array.count() - growth.begun - cancelled_ahead;
            return Some((Some(next), unbegun + growth.again.len() as u32));
        }
        if !spec.roles_of_stage(self.stage).contains(&position) {
            return None;
        }
        // A worker that has finished has found no more work.
        let first = spec.first_task_of(position);
        let mut absent = (first + role.replicas..first + role.replica_limit())
            .filter(|task| growth.succeeded == 0 && self.attempts_of(Some(*task)).next().is_none());
        Some((Some(absent.next()?), 1 + absent.count() as u32))
    }

    /// Whether a task will have no more attempts, and this record holds none of its earlier ones.
    pub fn is_done_with(&self, task: u32) -> bool {
        let begun = self.accepted.spec.array.as_ref().zip(self.growth.as_ref());
        let has_begun = begun.is_some_and(|(array, growth)| array.before(task) < growth.begun);
        (has_begun && self.latest_attempt(task).is_none()) || self.was_cancelled_while_waiting(task)
    }

    fn cancelled_tasks(&self) -> Option<&CancelledTasks> {
        self.growth.as_ref()?.cancelled.as_ref()
    }

    pub(crate) fn was_cancelled_while_waiting(&self, task: u32) -> bool {
        self.cancelled_tasks().is_some_and(|cancelled| cancelled.while_waiting.contains(&task))
    }

    pub(crate) fn tasks_cancelled_while_waiting(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.cancelled_tasks().into_iter().flat_map(|cancelled| &cancelled.while_waiting).copied()
    }

    /// The first task of an array that has never been placed, and has not been cancelled.
    fn next_unbegun_task(&self) -> Option<u32> {
        self.accepted.spec.array.as_ref()?.nth(self.growth.as_ref()?.begun)
    }

    /// The cancelled tasks that come after the next one to begin, from the highest down.
    fn cancelled_tasks_ahead(&self) -> impl Iterator<Item = u32> {
        let is_ahead = |task: &u32| self.next_unbegun_task().is_some_and(|next| *task > next);
        self.tasks_cancelled_while_waiting().rev().take_while(is_ahead)
    }

    /// The tasks of an array that have never been placed, and have not been cancelled by themselves.
    pub(crate) fn unbegun_tasks(&self) -> Option<Array> {
        let rest = self.accepted.spec.array.as_ref()?.tail_from(self.next_unbegun_task()?)?;
        let ahead: BTreeSet<_> = self.cancelled_tasks_ahead().collect();
        let without_cancelled =
            Array::of(ahead, None).and_then(|cancelled| rest.without(&cancelled));
        Some(without_cancelled.unwrap_or(rest))
    }

    fn pass_over_cancelled_tasks(&mut self) {
        while self.next_unbegun_task().is_some_and(|next| self.was_cancelled_while_waiting(next))
            && let Some(growth) = &mut self.growth
        {
            growth.begun += 1;
        }
    }

    /// Takes a task that has no live attempt out of the queue, for good.
    pub(crate) fn cancel_waiting_task(&mut self, at: Timestamp, task: u32, by: &UserName) {
        let Some(growth) = &mut self.growth else { return };
        growth.count_cancelled(at, by).while_waiting.insert(task);
        growth.again.remove(&task);
        self.backoffs.retain(|(_, unit)| *unit != Some(task));
        self.attempts.remove(&task);
        // A claim may be for this task. The job claims again if it still has a use for one.
        self.claims.clear();
        self.pass_over_cancelled_tasks();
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

    /// The tasks of a finished array that did not succeed. `None` if there are none, or too many to
    /// track.
    pub fn unsuccessful_tasks(&self) -> Option<Array> {
        let (array, growth) = self.accepted.spec.array.as_ref().zip(self.growth.as_ref())?;
        let mut begun = &growth.unsuccessful | &growth.again;
        begun.extend(self.backoffs.iter().filter_map(|(_, task)| *task));
        let next = self.next_unbegun_task();
        let cancelled = self.tasks_cancelled_while_waiting();
        begun.extend(cancelled.take_while(|task| next.is_none_or(|next| *task < next)));
        let rest = next.into_iter().flat_map(|next| array.indexes_from(next));
        if growth.unsuccessful.len() > limits::FAILED_TASKS {
            return None;
        }
        Array::of(begun.into_iter().chain(rest), array.limit)
    }

    /// The mean run time of an array's successful tasks.
    pub fn mean_task_ms(&self) -> Option<u64> {
        if !self.is_array() {
            return None;
        }
        let growth = self.growth.as_ref()?;
        growth.run_ms.checked_div(growth.succeeded.into())
    }

    pub(crate) fn widen(&mut self, width: u32) {
        if let Some(growth) = &mut self.growth {
            growth.width = width;
            growth.wave += 1;
            growth.newest.clear();
        }
    }

    pub(crate) fn on_task_placed(&mut self, task: u32) {
        let is_array = self.is_array();
        let Some(growth) = &mut self.growth else { return };
        growth.begun += u32::from(is_array && !growth.again.remove(&task));
        if self.live.tasks > growth.peak {
            // Older tasks say nothing of whether it works at this size.
            growth.newest.clear();
            growth.peak = self.live.tasks;
        }
        self.pass_over_cancelled_tasks();
    }

    pub(crate) fn on_task_started(&mut self, task: u32) {
        let Some(attempt) = self.latest_attempt(task).filter(|attempt| self.is_growing(attempt))
        else {
            return;
        };
        let started_at = attempt.began_at();
        let startup_ms = millis(attempt.placed_at, started_at);
        let wave = attempt.wave;
        let Some(growth) = &mut self.growth else { return };
        growth.starts += 1;
        growth.startup_ms += startup_ms;
        if growth.succeeded > 0 {
            growth.warm_startup_ms = startup_ms;
        }
        if wave == growth.wave {
            growth.newest.insert((started_at, task));
        }
    }

    pub(crate) fn on_task_ended(&mut self, at: Timestamp, attempt: &Attempt) {
        let is_array = self.is_array();
        let is_growing = self.is_growing(attempt);
        let task = attempt.id.task;
        if !is_growing {
            return;
        }
        let Some(growth) = &mut self.growth else { return };
        growth.newest.remove(&(attempt.began_at(), task));
        match &attempt.stop {
            Some(Stop::Superseded) => {}
            _ if attempt.exit == Some(Exit::SUCCESS) => {
                let ran = millis(attempt.began_at(), at);
                growth.succeeded += 1;
                growth.run_ms += ran;
                growth.last_success = Some(at);
                growth.duplicated.remove(&task);
                if self.accepted.spec.speculate {
                    growth.recent_ms.push_back(ran);
                }
                growth.recent_ms.drain(..growth.recent_ms.len().saturating_sub(RECENT_RUNS));
            }
            _ if !is_array => {}
            Some(Stop::End(ending)) => {
                growth.duplicated.remove(&task);
                if growth.unsuccessful.len() <= limits::FAILED_TASKS {
                    growth.unsuccessful.insert(task);
                }
                match ending {
                    Ending::Cancelled { by } if self.stopping.is_none() => {
                        growth.count_cancelled(at, by);
                    }
                    Ending::Cancelled { .. } => {}
                    _ => {
                        growth.failed += 1;
                        growth.first_failure.get_or_insert_with(|| (task, ending.clone()));
                    }
                }
            }
            Some(Stop::Requeue | Stop::Withdrawn | Stop::Preempt(_)) => {
                growth.again.insert(task);
            }
            None | Some(Stop::Retry { .. } | Stop::NextStage) => {}
        }
    }
}
