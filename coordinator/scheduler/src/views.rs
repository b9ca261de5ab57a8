//! The state as people, programs and agents are shown it.

use std::{cell::OnceCell, collections::BTreeMap};

use remuda_common::{
    api::{
        DEFAULT_CLASS, GpuState, GpuView, JobState, JobSummary, JobView, NodeState, NodeView,
        TaskView, Totals,
    },
    control::Assignment,
    ending::{Ending, Exit},
    ids::NodeName,
    inventory::Gpu,
    refusal::Wait,
};

use crate::{
    Scheduler,
    job::Job,
    node::Liveness,
    placement::{Host, count},
    queue::Claims,
};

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
            exit_code: attempts.clone().find_map(|attempt| attempt.exit.as_ref()?.code()),
            waiting: None,
            ending_owner: ending.as_ref().map(Ending::owner),
            ending,
            gpu_count: self.accepted.spec.tasks().map(|(role, _)| role.gpus).sum(),
            nodes: attempts.map(|attempt| attempt.grant.node.clone()).collect(),
            submitted_at: self.submitted_at,
            started_at: self.started_at(),
            finished_at: self.finish.as_ref().map(|finish| finish.at),
        }
    }

    pub fn view(&self) -> JobView {
        let state = self.state();
        let tasks = self.accepted.spec.tasks().enumerate().map(|(position, (role, index))| {
            let latest = self.attempts.get(position);
            let placed = latest.filter(|_| state != JobState::Pending);
            let ended = placed.filter(|a| a.exit.as_ref().is_some_and(|e| *e != Exit::NodeLost));
            TaskView {
                role: role.name.clone(),
                index,
                state,
                attempt: latest.map_or(0, |attempt| attempt.id.number),
                node: placed.map(|attempt| attempt.grant.node.clone()),
                gpus: placed.map(|attempt| attempt.grant.gpus.clone()).unwrap_or_default(),
                cpus: placed.map(|attempt| attempt.grant.cpus),
                memory_bytes: placed.map(|attempt| attempt.grant.memory),
                exit_code: ended.and_then(|attempt| attempt.exit.as_ref()?.code()),
                log_bytes: ended.map(|attempt| attempt.log_bytes),
            }
        });
        let spec = Some(self.accepted.spec.clone());
        JobView { summary: self.summary(), tasks: tasks.collect(), spec }
    }
}

/// Describes jobs at one moment, working out the queue's claims once for all of them.
pub struct Viewer<'a> {
    scheduler: &'a Scheduler,
    claims: OnceCell<Claims>,
}

impl Viewer<'_> {
    pub fn summary(&self, job: &Job) -> JobSummary {
        let mut summary = job.summary();
        if summary.state == JobState::Pending {
            let claims = self.claims.get_or_init(|| self.scheduler.claims());
            summary.waiting = self.scheduler.wait(claims, job.id, &job.demand());
            let wait = summary.waiting.as_ref().map(Wait::to_string);
            summary.reason = Some(wait.unwrap_or_else(|| "waiting for a node".to_owned()));
        } else if !summary.state.is_final() {
            summary.reason = self.activity(job);
        }
        summary
    }

    pub fn view(&self, job: &Job) -> JobView {
        JobView { summary: self.summary(job), ..job.view() }
    }

    fn activity(&self, job: &Job) -> Option<String> {
        let attempt = job.live_attempts().next()?;
        let node = &attempt.grant.node;
        let silence = (!self.scheduler.hearing.is_answering(node))
            .then(|| format!("{node} is not answering"));
        let stop = job.stopping.as_ref().map(|ending| format!("stopping: {ending}"));
        match (stop, silence) {
            (Some(stop), Some(silence)) => Some(format!("{stop}; {silence}")),
            (Some(only), None) | (None, Some(only)) => Some(only),
            (None, None) if attempt.started_at.is_some() => None,
            (None, None) => {
                let progress = self.scheduler.progress.get(&attempt.id).cloned();
                Some(format!("{} on {node}", progress.unwrap_or_default()))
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
            score: self.score(),
            gpus_total: count(inventory.gpus.iter()),
            gpus_free: count(inventory.gpus.iter().filter(|g| self.gpu_state(g) == GpuState::Free)),
            cpus_total: inventory.cpus,
            cpus_free: inventory.cpus - self.ledger.cpus,
            memory_total_bytes: inventory.memory,
            memory_free_bytes: inventory.memory - self.ledger.memory,
            fake: inventory.fake,
            driver_version: inventory.driver_version.clone(),
            warnings: inventory.warnings.clone(),
            jobs: self.ledger.attempts.iter().map(|attempt| attempt.job).collect(),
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
            jobs: self.ledger.gpus.get(&gpu.uuid).map(|attempt| attempt.job).into_iter().collect(),
            fake: self.inventory().fake,
            memory_used_bytes: reading.and_then(|reading| reading.memory_used_bytes),
            utilization_percent: reading.and_then(|reading| reading.utilization_percent),
        }
    }
}

/// Counts by state, with a zero for each state that does not occur.
fn tally<S: Ord + Copy>(all: &[S], states: impl Iterator<Item = S>) -> BTreeMap<S, u64> {
    let mut counts: BTreeMap<S, u64> = all.iter().map(|state| (*state, 0)).collect();
    states.for_each(|state| *counts.entry(state).or_default() += 1);
    counts
}

impl Scheduler {
    pub fn viewer(&self) -> Viewer<'_> {
        Viewer { scheduler: self, claims: OnceCell::new() }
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
                started: attempt.started_at.is_some(),
                stop: job.stopping.is_some(),
                grace: job.accepted.spec.grace,
            })
            .collect()
    }
}
