//! The fold of events, and the indexes that are derived from it.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::JobState,
    ending::Ending,
    ids::{AttemptId, JobId, NodeName},
    spec::Demand,
    time::Timestamp,
    units::Bytes,
};
use serde::{Deserialize, Serialize};

use crate::{
    event::Event,
    job::{Attempt, Finish, Job},
    node::{Ledger, Node},
};

/// An event that does not follow from the events before it.
#[derive(Debug, thiserror::Error)]
#[error("an event refers to {0}, which earlier events did not make")]
pub struct Corrupt(String);

/// All that a snapshot needs to hold.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    pub(crate) jobs: BTreeMap<JobId, Job>,
    pub(crate) nodes: BTreeMap<NodeName, Node>,
    last_job: u64,
    /// How many jobs have ever reached each final state.
    pub(crate) finished: BTreeMap<JobState, u64>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub(crate) struct Index {
    /// Waiting jobs by shape, so that a pass costs by shapes and not by jobs.
    pub queue: BTreeMap<Demand, BTreeSet<JobId>>,
    ledgers: BTreeMap<NodeName, Ledger>,
    pub time_limits: BTreeSet<(Timestamp, JobId)>,
    pub rests: BTreeSet<(Timestamp, NodeName)>,
    /// Finished jobs that are still here, by ordinal.
    finished: BTreeMap<u64, JobId>,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct State {
    records: Records,
    index: Index,
}

impl From<Records> for State {
    fn from(records: Records) -> Self {
        let mut index = Index::default();
        records.jobs.values().for_each(|job| index.add(job));
        for (name, node) in &records.nodes {
            index.rests.extend(node.strikes.rest.iter().map(|rest| (rest.until, name.clone())));
        }
        Self { records, index }
    }
}

impl Index {
    fn add(&mut self, job: &Job) {
        if job.state() == JobState::Pending {
            self.queue.entry(job.demand()).or_default().insert(job.id);
        }
        for attempt in job.live_attempts() {
            self.ledgers.entry(attempt.grant.node.clone()).or_insert_with(Ledger::new).add(attempt);
        }
        self.time_limits.extend(job.time_limit_at().map(|at| (at, job.id)));
        self.finished.extend(job.finish.iter().map(|finish| (finish.ordinal, job.id)));
    }

    fn remove(&mut self, job: &Job) {
        let demand = job.demand();
        if let Some(waiting) = self.queue.get_mut(&demand) {
            waiting.remove(&job.id);
            if waiting.is_empty() {
                self.queue.remove(&demand);
            }
        }
        for attempt in job.live_attempts() {
            if let Some(ledger) = self.ledgers.get_mut(&attempt.grant.node) {
                ledger.remove(attempt);
                if ledger.attempts.is_empty() {
                    self.ledgers.remove(&attempt.grant.node);
                }
            }
        }
        if let Some(at) = job.time_limit_at() {
            self.time_limits.remove(&(at, job.id));
        }
    }
}

impl State {
    pub fn records(&self) -> &Records {
        &self.records
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.records.jobs.get(&id)
    }

    /// Jobs with an id above `after`, in order. Finished ones stay until they are forgotten.
    pub fn jobs_after(&self, after: JobId) -> impl Iterator<Item = &Job> {
        self.records.jobs.range(JobId(after.0.saturating_add(1))..).map(|(_, job)| job)
    }

    /// Finished jobs that are not yet forgotten, in the order that they finished.
    pub fn finished_jobs(&self) -> impl Iterator<Item = &Job> {
        self.index.finished.values().filter_map(|id| self.job(*id))
    }

    pub fn has_hostname(&self, hostname: &str) -> bool {
        self.records.nodes.values().any(|node| node.inventory.hostname == hostname)
    }

    /// An attempt that holds resources, with its job.
    pub fn live_attempt(&self, id: AttemptId) -> Option<(&Job, &Attempt)> {
        let job = self.job(id.job)?;
        Some((job, job.attempt(id).filter(|attempt| attempt.exit.is_none())?))
    }

    pub(crate) fn index(&self) -> &Index {
        &self.index
    }

    pub(crate) fn next_job_id(&self) -> JobId {
        JobId(self.records.last_job + 1)
    }

    pub(crate) fn ledger(&self, node: &NodeName) -> &Ledger {
        static IDLE: Ledger = Ledger::new();
        self.index.ledgers.get(node).unwrap_or(&IDLE)
    }

    pub(crate) fn forget_finished(&mut self, count: u64) {
        while let Some(entry) = self.index.finished.first_entry().filter(|e| *e.key() <= count) {
            self.records.jobs.remove(&entry.remove());
        }
    }

    pub fn apply(&mut self, event: &Event) -> Result<(), Corrupt> {
        match event {
            Event::JobSubmitted { at, job, accepted } => {
                let record = Job {
                    id: *job,
                    accepted: accepted.clone(),
                    submitted_at: *at,
                    attempts: Vec::new(),
                    stopping: None,
                    finish: None,
                };
                self.index.add(&record);
                self.records.jobs.insert(*job, record);
                self.records.last_job = job.0;
            }
            Event::JobPlaced { at, job, grants } => self.change_job(*job, |job| {
                let number = job.attempts.first().map_or(1, |attempt| attempt.id.number + 1);
                let attempts = grants.iter().zip(0..).map(|(grant, task)| Attempt {
                    id: AttemptId { job: job.id, task, number },
                    grant: grant.clone(),
                    placed_at: *at,
                    started_at: None,
                    exit: None,
                    log_bytes: Bytes(0),
                });
                job.attempts = attempts.collect();
            })?,
            Event::AttemptStarted { at, attempt } => {
                self.change_attempt(*attempt, |attempt| attempt.started_at = Some(*at))?;
            }
            Event::StopRequested { job, ending } => {
                self.change_job(*job, |job| job.stopping = Some(ending.clone()))?;
            }
            Event::AttemptEnded { at, attempt, exit, log_bytes, ending } => {
                self.change_attempt(*attempt, |attempt| {
                    attempt.exit = Some(exit.clone());
                    attempt.log_bytes = *log_bytes;
                })?;
                if let Some(ending) = ending {
                    self.finish(*at, attempt.job, ending)?;
                }
            }
            Event::JobWithdrawn { at, job, ending } => self.finish(*at, *job, ending)?,
            Event::NodeDescribed { node, inventory } => {
                self.records.nodes.entry(node.clone()).or_default().inventory = inventory.clone();
            }
            Event::NodeLiveness { node, liveness } => self.node_mut(node)?.liveness = *liveness,
            Event::NodeStrikes { node, strikes } => {
                let before = std::mem::replace(&mut self.node_mut(node)?.strikes, strikes.clone());
                if let Some(rest) = before.rest {
                    self.index.rests.remove(&(rest.until, node.clone()));
                }
                self.index.rests.extend(strikes.rest.iter().map(|rest| (rest.until, node.clone())));
            }
        }
        Ok(())
    }

    /// The only way that a job changes, so no index can fall out of step with it.
    fn change_job<T>(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut Job) -> T,
    ) -> Result<T, Corrupt> {
        let job = self.records.jobs.get_mut(&id).ok_or_else(|| Corrupt(format!("job {id}")))?;
        self.index.remove(job);
        let result = change(job);
        self.index.add(job);
        Ok(result)
    }

    fn change_attempt(
        &mut self,
        id: AttemptId,
        change: impl FnOnce(&mut Attempt),
    ) -> Result<(), Corrupt> {
        self.change_job(id.job, |job| job.attempts.iter_mut().find(|a| a.id == id).map(change))?
            .ok_or_else(|| Corrupt(format!("attempt {id}")))
    }

    fn finish(&mut self, at: Timestamp, id: JobId, ending: &Ending) -> Result<(), Corrupt> {
        let ordinal = self.records.finished.values().sum::<u64>() + 1;
        let state = self.change_job(id, |job| {
            job.finish = Some(Finish { at, ending: ending.clone(), ordinal });
            job.state()
        })?;
        *self.records.finished.entry(state).or_default() += 1;
        Ok(())
    }

    fn node_mut(&mut self, name: &NodeName) -> Result<&mut Node, Corrupt> {
        self.records.nodes.get_mut(name).ok_or_else(|| Corrupt(format!("node {name}")))
    }
}
