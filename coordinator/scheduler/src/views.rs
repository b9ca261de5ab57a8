//! The state as people, programs and agents are shown it.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::{
        DEFAULT_CLASS, GpuState, GpuView, JobState, JobSummary, JobView, NodeState, NodeView,
        TaskView, Totals,
    },
    control::Assignment,
    ending::{Ending, Exit},
    ids::{AttemptId, JobId, NodeName},
    inventory::Gpu,
    refusal::Wait,
    spec::RoleSpec,
    time::Timestamp,
    units::Gpus,
};

use crate::{
    Scheduler,
    host::Host,
    job::{Attempt, Job, Stop},
    node::Liveness,
    queue::LaneId,
};

fn count<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

impl Job {
    /// Whole for a finished job. [`Viewer`] adds what only a live scheduler knows.
    pub fn summary(&self) -> JobSummary {
        let ending = self.finish.as_ref().map(|finish| finish.ending.clone());
        let pending = self.state() == JobState::Pending;
        let attempts = self.attempts.iter().filter(|_| !pending);
        JobSummary {
            id: self.id,
            name: self.accepted.spec.name.clone(),
            user: self.accepted.user.name.clone(),
            class: DEFAULT_CLASS.to_owned(),
            state: self.state(),
            reason: ending.as_ref().map(Ending::to_string),
            exit_code: ending.as_ref().and_then(|ending| self.exit_code(ending)),
            waiting: None,
            ending_owner: ending.as_ref().map(Ending::owner),
            ending,
            gpu_count: match attempts.clone().next() {
                Some(_) => attempts.clone().map(|attempt| attempt.grant.gpu_amount()).sum(),
                None => self
                    .accepted
                    .spec
                    .roles
                    .iter()
                    .map(|role| role.gpus.share(role.replicas.into(), 1))
                    .sum(),
            },
            priority: self.accepted.spec.priority,
            deadline: self.accepted.spec.deadline,
            nodes: BTreeSet::from_iter(attempts.map(|attempt| attempt.grant.node.clone()))
                .into_iter()
                .collect(),
            submitted_at: self.submitted_at,
            started_at: self.started_at(),
            finished_at: self.finish.as_ref().map(|finish| finish.at),
        }
    }

    /// That of the task which decided the ending, and else the worst.
    fn exit_code(&self, ending: &Ending) -> Option<i32> {
        match ending {
            Ending::Exited { code } | Ending::OutOfMemory { code, .. } => Some(*code),
            Ending::TimeLimit { .. } | Ending::Cancelled { .. } | Ending::Interrupted { .. } => {
                self.attempts.iter().filter_map(|attempt| attempt.exit.as_ref()?.code()).max()
            }
            _ => None,
        }
    }

    fn task_state(&self, attempt: &Attempt) -> JobState {
        match &attempt.exit {
            None if attempt.started_at.is_some() => JobState::Running,
            None => JobState::Starting,
            Some(Exit::Finished { code: 0 }) => JobState::Succeeded,
            Some(Exit::Finished { .. } | Exit::OutOfMemory { .. }) => JobState::Failed,
            Some(_) if matches!(self.stopping, Some(Stop::End(Ending::Cancelled { .. }))) => {
                JobState::Cancelled
            }
            Some(_) => JobState::Failed,
        }
    }

    fn unplaced_task(&self, role: &RoleSpec, index: u32) -> TaskView {
        TaskView {
            role: role.name.clone(),
            index,
            state: self.state(),
            attempt: self.attempts.first().map_or(0, |attempt| attempt.id.number),
            node: None,
            gpus: Vec::new(),
            gpu_share: None,
            cpus: None,
            memory_bytes: None,
            exit_code: None,
            log_bytes: None,
        }
    }

    fn placed_task(&self, attempt: &Attempt) -> Option<TaskView> {
        let (grant, exit) =
            (&attempt.grant, attempt.exit.as_ref().filter(|exit| **exit != Exit::NodeLost));
        Some(TaskView {
            role: self.accepted.spec.roles.get(grant.role)?.name.clone(),
            index: attempt.index,
            state: self.task_state(attempt),
            attempt: attempt.id.number,
            node: Some(grant.node.clone()),
            gpus: grant.gpus.clone(),
            gpu_share: grant.gpus.first().map(|_| grant.gpu_share),
            cpus: Some(grant.cpus),
            memory_bytes: Some(grant.memory),
            exit_code: exit.and_then(Exit::code),
            log_bytes: exit.map(|_| attempt.log_bytes),
        })
    }

    pub fn view(&self) -> JobView {
        let spec = &self.accepted.spec;
        let tasks = if self.attempts.is_empty() || self.state() == JobState::Pending {
            let tasks = spec
                .roles
                .iter()
                .flat_map(|role| (0..role.replicas).map(move |index| (role, index)));
            tasks.map(|(role, index)| self.unplaced_task(role, index)).collect()
        } else {
            self.attempts.iter().filter_map(|attempt| self.placed_task(attempt)).collect()
        };
        JobView { summary: self.summary(), tasks, spec: Some(spec.clone()) }
    }
}

/// Describes jobs at one moment. Jobs of one shape wait for one reason, so that is found once.
pub struct Viewer<'a> {
    scheduler: &'a Scheduler,
    now: Timestamp,
    waits: BTreeMap<(LaneId, Option<JobId>), Option<Wait>>,
}

impl Viewer<'_> {
    pub fn summary(&mut self, job: &Job) -> JobSummary {
        let (mut summary, scheduler, now) = (job.summary(), self.scheduler, self.now);
        if let Some((_, lane)) = scheduler.queue.entry(job.id) {
            let reservation = scheduler.reservation_of(job.id);
            let wait = self.waits.entry((lane, reservation.as_ref().map(|_| job.id)));
            summary.waiting = wait.or_insert_with(|| scheduler.wait(now, job)).clone();
            let parts = [
                summary.waiting.as_ref().map(Wait::to_string),
                reservation.map(|own| match own.latest_start {
                    Some(at) => format!("it starts by {at:#}"),
                    None => "nodes are held for it".to_owned(),
                }),
                summary
                    .deadline
                    .filter(|at| now + job.predicted > *at)
                    .map(|_| "it cannot make its deadline".to_owned()),
            ];
            summary.reason = Some(parts.into_iter().flatten().collect::<Vec<_>>().join("; "));
        } else if !summary.state.is_final() {
            summary.reason = self.activity(job);
        }
        summary
    }

    pub fn view(&mut self, job: &Job) -> JobView {
        JobView { summary: self.summary(job), ..job.view() }
    }

    fn activity(&self, job: &Job) -> Option<String> {
        let stop = job.stopping.as_ref().map(|stop| match stop {
            Stop::End(ending) => format!("stopping: {ending}"),
            Stop::Requeue => {
                "stopping, to be requeued: one of its tasks could not be started".to_owned()
            }
        });
        let mut nodes = job.live_attempts().map(|attempt| &attempt.grant.node);
        let silence = nodes
            .find(|node| !self.scheduler.hearing.is_answering(node))
            .map(|node| format!("{node} is not answering"));
        match (stop, silence) {
            (Some(stop), Some(silence)) => Some(format!("{stop}; {silence}")),
            (Some(only), None) | (None, Some(only)) => Some(only),
            (None, None) => {
                let attempt = job.live_attempts().find(|attempt| attempt.started_at.is_none())?;
                let progress = self.scheduler.progress.get(&attempt.id).cloned();
                Some(format!("{} on {}", progress.unwrap_or_default(), attempt.grant.node))
            }
        }
    }
}

impl Host<'_> {
    fn state(self) -> NodeState {
        match self.node.liveness {
            Liveness::Lost => NodeState::Lost,
            _ if !self.answering => NodeState::Suspect,
            _ if self.is_open().is_err() => NodeState::Faulty,
            _ => NodeState::Ready,
        }
    }

    fn gpu_state(self, gpu: &Gpu) -> GpuState {
        if self.ledger.gpus.contains_key(&gpu.uuid) {
            GpuState::Allocated
        } else if gpu.fault.is_some() || self.is_open().is_err() {
            GpuState::Unavailable
        } else {
            GpuState::Free
        }
    }

    fn trouble(self) -> Option<String> {
        self.is_open().err().map(|refusal| format!("{} {refusal}", self.name))
    }

    fn view(self) -> NodeView {
        let inventory = self.inventory();
        let gpu_fault = || {
            let of_one = |gpu: &Gpu| Some(format!("GPU {}: {}", gpu.index, gpu.fault.as_ref()?));
            inventory.gpu_fault.clone().or_else(|| inventory.gpus.iter().find_map(of_one))
        };
        NodeView {
            name: self.name.clone(),
            state: self.state(),
            reason: self.trouble().or_else(gpu_fault),
            score: self.score().into(),
            labels: inventory.labels.clone(),
            gpus_total: count(inventory.gpus.iter()),
            gpus_free: count(inventory.gpus.iter().filter(|g| self.gpu_state(g) == GpuState::Free)),
            cpus_total: inventory.cpus,
            cpus_free: inventory.cpus - self.ledger.cpus,
            memory_total_bytes: inventory.memory,
            memory_free_bytes: inventory.memory - self.ledger.memory,
            fake: inventory.fake,
            driver_version: inventory.driver_version.clone(),
            warnings: inventory.warnings.clone(),
            jobs: jobs_of(&self.ledger.attempts),
        }
    }

    fn gpu_view(self, gpu: &Gpu) -> GpuView {
        let reading = self.reading(&gpu.uuid);
        GpuView {
            uuid: gpu.uuid.clone(),
            node: self.name.clone(),
            index: gpu.index,
            model: gpu.model.clone(),
            memory_bytes: gpu.memory,
            state: self.gpu_state(gpu),
            reason: gpu.fault.clone().or_else(|| self.trouble()),
            jobs: jobs_of(self.ledger.gpus.get(&gpu.uuid).into_iter().flat_map(BTreeMap::keys)),
            share_free: match gpu.fault.is_none() && self.is_open().is_ok() {
                true => Gpus::whole(1) - self.ledger.share_of(&gpu.uuid),
                false => Gpus(0),
            },
            fake: self.inventory().fake,
            memory_used_bytes: reading.and_then(|reading| reading.memory_used_bytes),
            utilization_percent: reading.and_then(|reading| reading.utilization_percent),
        }
    }
}

fn jobs_of<'a>(attempts: impl IntoIterator<Item = &'a AttemptId>) -> Vec<JobId> {
    BTreeSet::from_iter(attempts.into_iter().map(|attempt| attempt.job)).into_iter().collect()
}

/// Counts by state, with a zero for each state that does not occur.
fn tally<S: Ord + Copy>(all: &[S], states: impl Iterator<Item = S>) -> BTreeMap<S, u64> {
    let mut counts: BTreeMap<S, u64> = all.iter().map(|state| (*state, 0)).collect();
    states.for_each(|state| *counts.entry(state).or_default() += 1);
    counts
}

impl Scheduler {
    pub fn viewer(&self, now: Timestamp) -> Viewer<'_> {
        Viewer { scheduler: self, now, waits: BTreeMap::new() }
    }

    pub fn node(&self, name: &NodeName) -> Option<NodeView> {
        self.host(name).map(Host::view)
    }

    pub fn nodes(&self) -> Vec<NodeView> {
        self.hosts().map(Host::view).collect()
    }

    pub fn gpus(&self) -> Vec<GpuView> {
        self.each_gpu().map(|(host, gpu)| host.gpu_view(gpu)).collect()
    }

    fn each_gpu(&self) -> impl Iterator<Item = (Host<'_>, &Gpu)> {
        self.hosts().flat_map(|host| host.inventory().gpus.iter().map(move |gpu| (host, gpu)))
    }

    pub fn totals(&self) -> Totals {
        let records = self.state.records();
        let unfinished = records.jobs.values().map(Job::state).filter(|state| !state.is_final());
        let mut jobs = tally(JobState::ALL, unfinished);
        jobs.extend(&records.finished);
        Totals {
            jobs,
            nodes: tally(NodeState::ALL, self.hosts().map(Host::state)),
            gpus: tally(GpuState::ALL, self.each_gpu().map(|(host, gpu)| host.gpu_state(gpu))),
        }
    }

    /// Everything that should be on a node.
    pub fn assignments(&self, node: &NodeName) -> Vec<Assignment> {
        let attempts = self.state.ledger(node).attempts.iter();
        let assignments = attempts.filter_map(|id| self.state.live_attempt(*id));
        assignments
            .map(|(job, attempt)| Assignment {
                id: attempt.id,
                gpus: attempt.grant.gpus.clone(),
                gpu_share: attempt.grant.gpu_share,
                started: attempt.started_at.is_some(),
                stop: job.stopping.is_some(),
                grace: job.accepted.spec.grace,
            })
            .collect()
    }
}
