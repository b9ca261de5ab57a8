//! The fold of events, and the indexes that are derived from it.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    api::JobState,
    ending::{Ending, Owner},
    ids::{AttemptId, JobId, NodeName},
    time::Timestamp,
    units::Bytes,
};
use serde::{Deserialize, Serialize};

use crate::{
    event::{Event, Sequel},
    job::{Attempt, Finish, Job, Stop},
    node::{Ledger, Node},
    prediction::Predictor,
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
    predictor: Predictor,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub(crate) struct Index {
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
        for job in records.jobs.values() {
            index.add(job);
            job.live_attempts().for_each(|attempt| index.hold(attempt));
        }
        for (name, node) in &records.nodes {
            index.rests.extend(node.strikes.rest.iter().map(|rest| (rest.until, name.clone())));
        }
        Self { records, index }
    }
}

impl Index {
    fn add(&mut self, job: &Job) {
        self.time_limits.extend(job.time_limit_at().map(|at| (at, job.id)));
        self.finished.extend(job.finish.iter().map(|finish| (finish.ordinal, job.id)));
    }

    fn remove(&mut self, job: &Job) {
        if let Some(at) = job.time_limit_at() {
            self.time_limits.remove(&(at, job.id));
        }
    }

    fn hold(&mut self, attempt: &Attempt) {
        self.ledgers.entry(attempt.grant.node.clone()).or_insert_with(Ledger::new).add(attempt);
    }

    fn release(&mut self, attempt: &Attempt) {
        if let Some(ledger) = self.ledgers.get_mut(&attempt.grant.node) {
            ledger.remove(attempt);
            if ledger.attempts.is_empty() {
                self.ledgers.remove(&attempt.grant.node);
            }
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

    pub(crate) fn predictor(&self) -> &Predictor {
        &self.records.predictor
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
            Event::JobSubmitted { at, job, accepted, predicted } => {
                let record = Job {
                    id: *job,
                    accepted: accepted.clone(),
                    submitted_at: *at,
                    predicted: *predicted,
                    attempts: Vec::new(),
                    stopping: None,
                    finish: None,
                };
                self.index.add(&record);
                self.records.jobs.insert(*job, record);
                self.records.last_job = job.0;
            }
            Event::JobPlaced { at, job, grants } => self.change_job(*job, |job, index| {
                let number = job.attempts.first().map_or(1, |attempt| attempt.id.number + 1);
                let of_roles =
                    grants.chunk_by(|a, b| a.role == b.role).flat_map(|role| role.iter().zip(0..));
                let attempts = of_roles.zip(0..).map(|((grant, index), task)| Attempt {
                    id: AttemptId { job: job.id, task, number },
                    grant: grant.clone(),
                    index,
                    placed_at: *at,
                    started_at: None,
                    exit: None,
                    log_bytes: Bytes(0),
                });
                job.attempts = attempts.inspect(|attempt| index.hold(attempt)).collect();
            })?,
            Event::AttemptStarted { at, attempt } => {
                self.change_attempt(*attempt, |attempt, _| attempt.started_at = Some(*at))?;
            }
            Event::StopRequested { job, ending } => {
                self.change_job(*job, |job, _| job.stopping = Some(Stop::End(ending.clone())))?;
            }
            Event::AttemptEnded { at, attempt, exit, log_bytes, then } => {
                self.change_attempt(*attempt, |attempt, index| {
                    index.release(attempt);
                    attempt.exit = Some(exit.clone());
                    attempt.log_bytes = *log_bytes;
                })?;
                match then {
                    Sequel::GoOn => {}
                    Sequel::StopTheRest(stop) => {
                        self.change_job(attempt.job, |job, _| job.stopping = Some(stop.clone()))?
                    }
                    Sequel::Requeue => {
                        self.change_job(attempt.job, |job, _| job.stopping = None)?
                    }
                    Sequel::Finish(ending) => self.finish(*at, attempt.job, ending)?,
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
        change: impl FnOnce(&mut Job, &mut Index) -> T,
    ) -> Result<T, Corrupt> {
        let job = self.records.jobs.get_mut(&id).ok_or_else(|| Corrupt(format!("job {id}")))?;
        self.index.remove(job);
        let result = change(job, &mut self.index);
        self.index.add(job);
        Ok(result)
    }

    fn change_attempt(
        &mut self,
        id: AttemptId,
        change: impl FnOnce(&mut Attempt, &mut Index),
    ) -> Result<(), Corrupt> {
        self.change_job(id.job, |job, index| {
            job.attempts.get_mut(id.task as usize).filter(|a| a.id == id).map(|a| change(a, index))
        })?
        .ok_or_else(|| Corrupt(format!("attempt {id}")))
    }

    fn finish(&mut self, at: Timestamp, id: JobId, ending: &Ending) -> Result<(), Corrupt> {
        let ordinal = self.records.finished.values().sum::<u64>() + 1;
        let (state, started_at, accepted) = self.change_job(id, |job, _| {
            job.finish = Some(Finish { at, ending: ending.clone(), ordinal });
            (job.state(), job.started_at(), job.accepted.clone())
        })?;
        // A run that its node cut short says nothing about the job.
        if let Some(started_at) = started_at.filter(|_| ending.owner() != Owner::Node) {
            self.records.predictor.learn(&accepted, at.since(started_at).into());
        }
        *self.records.finished.entry(state).or_default() += 1;
        Ok(())
    }

    fn node_mut(&mut self, name: &NodeName) -> Result<&mut Node, Corrupt> {
        self.records.nodes.get_mut(name).ok_or_else(|| Corrupt(format!("node {name}")))
    }
}
