//! Jobs as people and programs are shown them.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::jobs::{JobSummary, JobView, TASKS_PER_PAGE, TaskView},
    base::{time::Timestamp, units::Gpus},
    job::{
        ending::{Ending, Exit},
        spec::RoleSpec,
        state::JobState,
    },
    node::resources::Resources,
    protocol::agent::Progress,
};

use crate::{
    Scheduler,
    access::Leave,
    answers::NodeAnswer,
    appraisal::verdicts,
    job::{Attempt, Job, Stop},
    queue::LaneId,
};

impl Attempt {
    fn notes(&self) -> Vec<String> {
        let of_gpus = self.symptoms.iter().map(|symptom| format!("on its GPU: {symptom}"));
        of_gpus.chain(self.saved.iter().flat_map(|saved| saved.notes.clone())).collect()
    }
}

impl Job {
    /// Whole for a finished job. [`Viewer`] adds what only a live scheduler knows.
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
            held_by: self.held_by.clone().filter(|_| !state.is_final()),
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
        }
    }

    /// That of the task which decided the ending, and else the worst.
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

    /// Of a task that is not placed.
    fn state_at_rest(&self) -> JobState {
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
            (_, Some(Stop::Retry { .. })) if self.is_array() => self.state_at_rest(),
            (
                Some(Exit::Finished { .. } | Exit::OutOfMemory { .. } | Exit::OverGpuMemory { .. }),
                _,
            ) => JobState::Failed,
            (_, Some(Stop::NextStage | Stop::End(Ending::SUCCESS))) => {
                let spec = &self.accepted.spec;
                let has_served = spec.slurm.is_some() || spec.roles[attempt.grant.role].auxiliary;
                if has_served { JobState::Succeeded } else { JobState::Cancelled }
            }
            (_, Some(Stop::End(Ending::Cancelled { .. }))) => JobState::Cancelled,
            (_, Some(Stop::Preempt(_) | Stop::Requeue | Stop::Withdrawn)) => self.state_at_rest(),
            _ => JobState::Failed,
        }
    }

    fn task_view(
        &self,
        (id, role, index): (u32, &RoleSpec, u32),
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
            state: placed.map_or_else(|| self.state_at_rest(), |attempt| self.task_state(attempt)),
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

    /// An array's page begins at the index `from`.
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
        tasks.into_iter().map(|task| self.task_view(task, self.latest_attempt(task.0))).collect()
    }

    /// Fills in a page with the tasks of an array that are done, and that its record has dropped.
    pub fn fill_in(&self, page: &mut [TaskView], ended: impl Iterator<Item = Attempt>) {
        for attempt in ended.filter(|attempt| attempt.stop != Some(Stop::Superseded)) {
            if let Ok(position) = page.binary_search_by_key(&attempt.id.task, |task| task.id)
                && page[position].attempt < attempt.id.number
                && let Some(role) = self.accepted.spec.roles.first()
            {
                page[position] =
                    self.task_view((attempt.id.task, role, attempt.index), Some(&attempt));
            }
        }
    }
}

/// Describes jobs at one moment. The nodes say the same to jobs of one shape, so that is found once.
pub struct Viewer<'a> {
    scheduler: &'a Scheduler,
    now: Timestamp,
    answers: BTreeMap<(LaneId, Leave), Option<NodeAnswer>>,
    charges: BTreeMap<(LaneId, Leave), Resources>,
}

impl Scheduler {
    pub fn viewer(&self, now: Timestamp) -> Viewer<'_> {
        Viewer { scheduler: self, now, answers: BTreeMap::new(), charges: BTreeMap::new() }
    }
}

impl Viewer<'_> {
    /// With no reason for a job in the queue, since that takes an answer from every node.
    pub fn brief(&mut self, job: &Job) -> JobSummary {
        if self.scheduler.is_queued(job.id) && job.state() == JobState::Pending {
            job.summary()
        } else {
            self.summary(job)
        }
    }

    pub fn summary(&mut self, job: &Job) -> JobSummary {
        let mut summary = job.summary();
        let scheduler = self.scheduler;
        let now = self.now;
        if summary.state.is_final() {
            return summary;
        }
        summary.waiting = scheduler.queue.entry(job.id).and_then(|entry| {
            let leave = scheduler.leave(now, &entry);
            let lane = scheduler.queue.lane(entry.lane)?;
            let answer = self.answers.entry((entry.lane, leave));
            let charge = self.charges.entry((entry.lane, leave));
            let answer = answer.or_insert_with(|| scheduler.node_answer(now, lane, leave));
            let charge = || *charge.or_insert_with(|| scheduler.likely_charge(now, lane, leave));
            Some(scheduler.wait(now, job, &entry, answer.clone()?, charge))
        });
        let is_pending = summary.state == JobState::Pending;
        let requeued = job
            .attempts()
            .find_map(|attempt| attempt.stop.as_ref())
            .filter(|stop| is_pending && matches!(stop, Stop::Preempt(_) | Stop::Retry { .. }));
        let progress = summary.array.filter(|counts| counts.begun > 0).map(|counts| {
            let failed = if counts.failed > 0 {
                format!(", {} failed", counts.failed)
            } else {
                String::new()
            };
            format!(
                "{} of {} done{failed}, {} running",
                counts.succeeded + counts.failed,
                counts.tasks,
                counts.running
            )
        });
        let parts = [
            progress,
            self.activity(job),
            scheduler.idle_warning(job).filter(|_| job.stopping.is_none()),
            job.harm_done(),
            requeued.map(Stop::to_string),
            job.back_offs.first().and_then(|(at, task)| {
                task.map(|task| format!("task {task} tries again at {at:#}"))
            }),
            summary.waiting.as_ref().map(|wait| match wait.restraint {
                None if !is_pending => format!("more tasks are {wait}"),
                _ => wait.to_string(),
            }),
            scheduler.reservation_of(job.id).filter(|_| is_pending).map(|own| {
                match own.latest_start {
                    Some(at) => format!("it starts by {at:#}"),
                    None => "nodes are held for it".to_owned(),
                }
            }),
            summary
                .deadline
                .filter(|at| is_pending && now + job.predicted > *at)
                .map(|_| "it cannot make its deadline".to_owned()),
        ];
        summary.reason = parts.into_iter().flatten().reduce(|all, part| format!("{all}; {part}"));
        summary
    }

    pub fn view(&mut self, job: &Job) -> JobView {
        let tasks = self.tasks(job, 0);
        JobView {
            commands: None,
            summary: self.summary(job),
            verdicts: verdicts(&tasks),
            tasks,
            spec: Some(job.accepted.spec.clone()),
        }
    }

    /// With what the running ones have used so far, and who else is on their GPUs.
    pub fn tasks(&self, job: &Job, from: u32) -> Vec<TaskView> {
        let mut tasks = job.tasks(from);
        for task in &mut tasks {
            let attempt = job.latest_attempt(task.id).filter(|attempt| attempt.exit.is_none());
            let Some((attempt, host)) =
                attempt.and_then(|own| Some((own, self.scheduler.host(&own.grant.node)?)))
            else {
                continue;
            };
            task.used = host.usage_of(attempt.id).map(|usage| usage.so_far.clone());
            let own =
                host.inventory().gpus.iter().filter(|gpu| attempt.grant.gpus.contains(&gpu.uuid));
            task.notes.extend(own.filter_map(|gpu| {
                Some(format!("its GPU {} is also {}", gpu.index, gpu.withheld.as_ref()?))
            }));
        }
        tasks
    }

    fn activity(&self, job: &Job) -> Option<String> {
        let stop = job.stopping.as_ref().map(|stop| match stop {
            Stop::End(_) | Stop::NextStage | Stop::Superseded => format!("stopping: {stop}"),
            Stop::Requeue | Stop::Withdrawn | Stop::Preempt(_) | Stop::Retry { .. } => {
                format!("stopping, to be requeued: {stop}")
            }
        });
        let mut nodes = job.live_attempts().map(|attempt| &attempt.grant.node);
        let silence = nodes
            .find(|node| !self.scheduler.hearing.is_answering(node))
            .map(|node| self.scheduler.describe_silence(node));
        match (stop, silence) {
            (Some(stop), Some(silence)) => Some(format!("{stop}; {silence}")),
            (Some(only), None) | (None, Some(only)) => Some(only),
            (None, None) => self.progress(job).or_else(|| {
                let is_failure = |attempt: &&Attempt| {
                    attempt.exit.as_ref().is_some_and(|exit| {
                        exit.code() != Some(0) && job.leaves_it_to_the_lead(attempt, exit)
                    })
                };
                let failed = job
                    .attempts()
                    .take_while(|_| job.live.tasks > 0 && !job.is_array())
                    .find(is_failure)?;
                Some(format!(
                    "{}.{} has failed, and the lead goes on",
                    job.accepted.spec.roles[failed.grant.role].name, failed.index
                ))
            }),
        }
    }

    /// Of a task that is not up yet, or that is saving its files.
    fn progress(&self, job: &Job) -> Option<String> {
        let is_starting = job.state() == JobState::Starting;
        job.live_attempts().find_map(|attempt| {
            let progress = self.scheduler.flights.progress(&attempt.grant.node, attempt.id);
            let is_shown = (is_starting && attempt.started_at.is_none())
                || matches!(progress, Progress::Saving { .. });
            is_shown.then(|| format!("{progress} on {}", attempt.grant.node))
        })
    }
}
