//! What a job's record says by itself. This is all there is to show of a job in history.

use std::collections::BTreeSet;

use remuda_common::{
    api::jobs::{JobSummary, TASKS_PER_PAGE, TaskView},
    base::units::Gpus,
    job::{
        ending::{Ending, Exit},
        spec::RoleSpec,
        state::JobState,
    },
};

use crate::state::job::{Attempt, Job, Stop};

impl Attempt {
    fn notes(&self) -> Vec<String> {
        let of_gpus = self.gpu_faults.iter().map(|symptom| format!("on its GPU: {symptom}"));
        let of_files = self.saved.iter().flat_map(|saved| saved.notes.clone());
        of_gpus.chain(self.checkpoint_problem.clone()).chain(of_files).collect()
    }
}

impl Job {
    /// The job's summary. It is complete for a finished job. For others, `Viewer` adds what only a
    /// live scheduler knows.
    pub fn summary(&self) -> JobSummary {
        let spec = &self.accepted.spec;
        let state = self.state();
        let ending = self.finish.as_ref().map(|finish| finish.ending.clone());
        let attempts = self.attempts().filter(|attempt| match self.growth {
            Some(_) if !state.is_final() => attempt.exit.is_none(),
            _ => state != JobState::Pending,
        });
        let asked = |role: &RoleSpec| {
            (role.gpus.0 > 0 || role.gpu_memory.is_none())
                .then(|| role.gpus.share(role.replicas.into(), 1))
        };
        JobSummary {
            id: self.id,
            name: spec.name.clone(),
            user: self.accepted.user.name.clone(),
            class: self.class(),
            state,
            reason: ending.as_ref().map(Ending::to_string),
            exit_code: ending.as_ref().and_then(|ending| self.exit_code(ending)),
            waiting: None,
            ending_owner: ending.as_ref().map(Ending::owner),
            ending,
            gpu_count: match attempts.clone().next() {
                Some(_) => Some(attempts.clone().map(|attempt| attempt.grant.gpu_amount()).sum()),
                None => spec
                    .roles_of_stage(self.stage)
                    .into_iter()
                    .map(|role| asked(&spec.roles[role]))
                    .sum::<Option<Gpus>>(),
            },
            preemptions: self.preemptions,
            retries: self.retries,
            held_by: if state.is_final() { None } else { self.holder() },
            array: self.array_counts(),
            priority: spec.priority,
            deadline: spec.deadline,
            nodes: attempts
                .map(|attempt| &attempt.grant.node)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .cloned()
                .collect(),
            submitted_at: self.submitted_at,
            started_at: self.first_stage_started_at.or(self.started_at),
            finished_at: self.finish.as_ref().map(|finish| finish.at),
            has_outputs: self.results.has_outputs,
            has_checkpoint: self.results.has_checkpoint,
        }
    }

    /// The exit code of the task that decided the ending, or else the highest of any task.
    fn exit_code(&self, ending: &Ending) -> Option<i32> {
        match ending {
            Ending::Exited { code, .. } | Ending::OutOfMemory { code, .. } => Some(*code),
            Ending::TasksFailed { first, .. } => self.exit_code(first),
            Ending::TimeLimit { .. }
            | Ending::Cancelled { .. }
            | Ending::Interrupted { .. }
            | Ending::BookingEnded { .. } => {
                self.attempts().filter_map(|attempt| attempt.exit.as_ref()?.code()).max()
            }
            _ => None,
        }
    }

    /// The state of a task that has no current attempt.
    fn unplaced_task_state(&self) -> JobState {
        match self.state() {
            state if state.is_final() && self.growth.is_none() && self.round == 0 => state,
            state if state.is_final() => JobState::Cancelled,
            _ => JobState::Pending,
        }
    }

    fn task_state(&self, attempt: &Attempt) -> JobState {
        match (&attempt.exit, &attempt.stop) {
            (None, _) if attempt.started_at.is_some() => JobState::Running,
            (None, _) => JobState::Starting,
            (Some(Exit::SUCCESS), _) => JobState::Succeeded,
            (_, Some(Stop::Retry { .. })) if self.is_array() => self.unplaced_task_state(),
            (
                Some(
                    Exit::Finished { .. }
                    | Exit::OutOfMemory { .. }
                    | Exit::OverGpuMemory { .. }
                    | Exit::OverScratch { .. },
                ),
                _,
            ) => JobState::Failed,
            (_, Some(Stop::NextStage | Stop::End(Ending::SUCCESS))) => {
                let spec = &self.accepted.spec;
                let has_served = spec.slurm.is_some() || spec.roles[attempt.grant.role].auxiliary;
                if has_served { JobState::Succeeded } else { JobState::Cancelled }
            }
            (_, Some(Stop::End(Ending::Cancelled { .. }))) => JobState::Cancelled,
            (_, Some(Stop::Preempt(_) | Stop::Requeue | Stop::Withdrawn)) => {
                self.unplaced_task_state()
            }
            _ => JobState::Failed,
        }
    }

    fn task_view(
        &self,
        id: u32,
        role: &RoleSpec,
        index: u32,
        latest: Option<&Attempt>,
    ) -> TaskView {
        let is_current = |attempt: &&Attempt| {
            let is_of_an_earlier_stage =
                || !self.accepted.spec.roles_of_stage(self.stage).contains(&attempt.grant.role);
            self.is_array()
                || (attempt.round == self.round && self.state() != JobState::Pending)
                || is_of_an_earlier_stage()
        };
        let placed = latest.filter(is_current);
        let grant = placed.map(|attempt| &attempt.grant);
        let exit = placed.and_then(|attempt| attempt.exit.as_ref());
        let exit = exit.filter(|exit| **exit != Exit::NodeLost);
        TaskView {
            id,
            role: role.name.clone(),
            index,
            state: match placed {
                Some(attempt) => self.task_state(attempt),
                None if self.was_cancelled_while_waiting(id) => JobState::Cancelled,
                None => self.unplaced_task_state(),
            },
            attempt: latest.map_or(0, |attempt| attempt.id.number),
            node: grant.map(|grant| grant.node.clone()),
            gpus: grant.map(|grant| grant.gpus.clone()).unwrap_or_default(),
            gpu_share: grant.filter(|grant| !grant.gpus.is_empty()).map(|grant| grant.gpu_share),
            cpus: grant.map(|grant| grant.cpus),
            memory_bytes: grant.map(|grant| grant.memory),
            exit_code: exit.and_then(Exit::code),
            used: placed.and_then(|attempt| attempt.used.as_deref().cloned()),
            score_parts: grant.map(|grant| grant.score),
            notes: latest.map(Attempt::notes).unwrap_or_default(),
            log_bytes: exit.and(placed).map(|attempt| attempt.log_bytes),
        }
    }

    /// The job's tasks. Of an array, one page, which begins at the index `from`.
    pub fn tasks(&self, from: u32) -> Vec<TaskView> {
        let spec = &self.accepted.spec;
        let tasks: Vec<_> = match spec.array.as_ref().zip(spec.roles.first()) {
            Some((array, role)) => array
                .indexes_from(from)
                .take(TASKS_PER_PAGE)
                .map(|index| (index, role, index))
                .collect(),
            None => spec
                .tasks()
                .filter(|(id, role, index)| {
                    *index < role.replicas || self.latest_attempt(*id).is_some()
                })
                .collect(),
        };
        let view = |(id, role, index)| self.task_view(id, role, index, self.latest_attempt(id));
        tasks.into_iter().map(view).collect()
    }

    /// Completes a page of an array's tasks with attempts from history, since the job's record
    /// drops tasks that are done.
    pub fn fill_in(&self, page: &mut [TaskView], ended: impl Iterator<Item = Attempt>) {
        for attempt in ended.filter(|attempt| attempt.stop != Some(Stop::Superseded)) {
            if let Ok(position) = page.binary_search_by_key(&attempt.id.task, |task| task.id)
                && page[position].attempt < attempt.id.number
                && let Some(role) = self.accepted.spec.roles.first()
            {
                let mut task = self.task_view(attempt.id.task, role, attempt.index, Some(&attempt));
                // The task was cancelled while it waited for another attempt.
                if page[position].state == JobState::Cancelled && task.state == JobState::Pending {
                    task.state = JobState::Cancelled;
                }
                page[position] = task;
            }
        }
    }
}
