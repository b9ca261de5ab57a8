//! Jobs that wait for other jobs. A job can name only earlier jobs, so dependencies form no cycle.

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    api::policy_reason::PolicyReason,
    base::{ids::JobId, time::Timestamp},
    job::{
        array::Array,
        dependencies::{Condition, Dependency},
        ending::Ending,
        state::JobState,
    },
};
use serde::{Deserialize, Serialize};

use crate::state::{event::Event, job::Job};

/// How a job has ended, as a job that depends on it needs to know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    job: JobId,
    state: JobState,
    /// The tasks that did not succeed, for an array that follows this one task by task.
    unsuccessful: Option<Array>,
}

impl Job {
    /// How the job has ended, if it has. `by_task` asks for the unsuccessful tasks too.
    pub fn outcome(&self, by_task: bool) -> Option<Outcome> {
        self.finish.as_ref()?;
        let unsuccessful = if by_task { self.unsuccessful_tasks() } else { None };
        Some(Outcome { job: self.id, state: self.state(), unsuccessful })
    }

    pub(crate) fn add_outcome(&mut self, outcome: Outcome) {
        if let Some(outcomes) = &mut self.outcomes {
            outcomes.insert(outcome.job, outcome);
        }
    }

    /// The outcomes known so far, while the job still waits for its dependencies.
    fn pending_outcomes(&self) -> Option<&BTreeMap<JobId, Outcome>> {
        if self.finish.is_some() { None } else { self.outcomes.as_ref() }
    }

    fn open_dependencies(&self) -> impl Iterator<Item = Dependency> {
        self.pending_outcomes().into_iter().flat_map(|known| {
            let dependencies = self.accepted.spec.after.jobs.iter().copied();
            dependencies.filter(|dependency| !known.contains_key(&dependency.job))
        })
    }

    /// The jobs whose ends this job still waits for.
    pub(crate) fn unfinished_dependencies(&self) -> impl Iterator<Item = JobId> {
        self.open_dependencies().map(|dependency| dependency.job)
    }

    pub(crate) fn clear_to_start(&mut self, at: Timestamp, array: Option<Array>) {
        self.outcomes = None;
        self.eligible_at = at;
        if array.is_some() {
            Arc::make_mut(&mut self.accepted).spec.array = array;
        }
    }

    /// What keeps the whole job from starting, whatever the cluster has free.
    pub(crate) fn blocking_reason(&self) -> Option<PolicyReason> {
        if self.owner_lacks_access {
            return Some(PolicyReason::NoAccess { user: self.accepted.user.name.clone() });
        }
        if self.may_have_run() {
            return Some(PolicyReason::MayHaveRun);
        }
        if self.may_have_finished() {
            return Some(PolicyReason::MayHaveFinished);
        }
        if let Some(by) = &self.held_by {
            return Some(PolicyReason::Held { by: by.clone() });
        }
        if self.outcomes.is_some() {
            let jobs = self.open_dependencies().collect();
            return Some(PolicyReason::After { jobs, any_one: self.accepted.spec.after.any_one });
        }
        match self.backoffs.first() {
            Some(&(at, None)) if self.retries == 0 => Some(PolicyReason::NotBefore { at }),
            Some(&(until, None)) => Some(PolicyReason::BackOff { until }),
            _ => None,
        }
    }

    /// The event that follows from the outcomes known so far: the job may start, or never can.
    pub(crate) fn dependency_event(&self, at: Timestamp) -> Option<Event> {
        let known = self.pending_outcomes()?;
        let after = &self.accepted.spec.after;
        let mut array = None::<Array>;
        let mut met = 0;
        let mut failed = Vec::new();
        for (&dependency, outcome) in after
            .jobs
            .iter()
            .filter_map(|dependency| Some((dependency, known.get(&dependency.job)?)))
        {
            let is_met = match dependency.condition {
                Condition::SameIndexOk if outcome.state != JobState::Succeeded => {
                    let both = array
                        .as_ref()
                        .or(self.accepted.spec.array.as_ref())
                        .zip(outcome.unsuccessful.as_ref());
                    array = both.and_then(|(tasks, unsuccessful)| tasks.without(unsuccessful));
                    array.is_some()
                }
                _ => dependency.is_met_by(outcome.state),
            };
            if is_met {
                met += 1;
            } else {
                failed.push(Ending::DependencyFailed { dependency, state: outcome.state });
            }
        }
        let needed = if after.any_one { 1 } else { after.jobs.len() };
        if after.jobs.len() - failed.len() < needed {
            failed.into_iter().next().map(|ending| Event::JobEnded { at, job: self.id, ending })
        } else {
            (met >= needed).then_some(Event::DependenciesMet { at, job: self.id, array })
        }
    }
}
