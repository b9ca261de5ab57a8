//! Jobs that wait for other jobs. A job can name only earlier ones, so they form no cycle.

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    api::policy_reason::PolicyReason,
    base::{error::UserError, ids::JobId, time::Timestamp},
    job::{
        array::Array,
        dependencies::{Condition, Dependency},
        ending::Ending,
        spec::Accepted,
        state::JobState,
    },
};
use serde::{Deserialize, Serialize};

use crate::{Scheduler, event::Event, job::Job};

/// How a job has ended, as one that depends on it needs to know.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    job: JobId,
    state: JobState,
    /// For one that follows it task by task.
    unsuccessful: Option<Array>,
}

impl Job {
    pub fn outcome(&self, by_task: bool) -> Option<Outcome> {
        let unsuccessful = || by_task.then(|| self.unsuccessful_tasks()).flatten();
        self.finish.as_ref().map(|_| Outcome {
            job: self.id,
            state: self.state(),
            unsuccessful: unsuccessful(),
        })
    }

    pub(crate) fn hear(&mut self, outcome: Outcome) {
        self.outcomes.as_mut().map(|known| known.insert(outcome.job, outcome));
    }

    fn open_dependencies(&self) -> impl Iterator<Item = Dependency> {
        let known = self.outcomes.iter().filter(|_| self.finish.is_none());
        known.flat_map(|known| {
            self.accepted.spec.after.jobs.iter().copied().filter(|it| !known.contains_key(&it.job))
        })
    }

    /// The jobs whose ends it has yet to hear of.
    pub(crate) fn unheard(&self) -> impl Iterator<Item = JobId> {
        self.open_dependencies().map(|dependency| dependency.job)
    }

    pub(crate) fn clear_to_start(&mut self, at: Timestamp, array: Option<Array>) {
        self.outcomes = None;
        self.eligible_at = at;
        if array.is_some() {
            Arc::make_mut(&mut self.accepted).spec.array = array;
        }
    }

    /// What keeps all of it from starting, whatever the cluster has free.
    pub(crate) fn gate(&self) -> Option<PolicyReason> {
        let after = || PolicyReason::After {
            jobs: self.open_dependencies().collect(),
            any_one: self.accepted.spec.after.any_one,
        };
        let back_off = self.back_offs.first().filter(|(_, unit)| unit.is_none());
        (self.held_by.clone().map(|by| PolicyReason::Held { by }))
            .or_else(|| self.outcomes.as_ref().map(|_| after()))
            .or(back_off.map(|&(until, _)| PolicyReason::BackOff { until }))
    }

    /// What follows from the ends that it has heard of, if anything does yet.
    pub(crate) fn dependency_verdict(&self, at: Timestamp) -> Option<Event> {
        let known = self.outcomes.as_ref().filter(|_| self.finish.is_none())?;
        let after = &self.accepted.spec.after;
        let mut array = None::<Array>;
        let mut met = 0;
        let mut failed = Vec::new();
        for (&dependency, outcome) in
            after.jobs.iter().filter_map(|it| Some((it, known.get(&it.job)?)))
        {
            let is_met = match dependency.condition {
                Condition::SameIndexOk if outcome.state != JobState::Succeeded => {
                    let both = array
                        .as_ref()
                        .or(self.accepted.spec.array.as_ref())
                        .zip(outcome.unsuccessful.as_ref());
                    array = both.and_then(|(own, theirs)| own.without(theirs));
                    array.is_some()
                }
                _ => dependency.is_met_by(outcome.state),
            };
            met += usize::from(is_met);
            failed.extend(
                (!is_met).then_some(Ending::DependencyFailed { dependency, state: outcome.state }),
            );
        }
        let needed = if after.any_one { 1 } else { after.jobs.len() };
        if after.jobs.len() - failed.len() < needed {
            failed.into_iter().next().map(|ending| Event::JobEnded { at, job: self.id, ending })
        } else {
            (met >= needed).then_some(Event::DependenciesMet { at, job: self.id, array })
        }
    }
}

impl Scheduler {
    /// Checks that each job is known, and adds the outcomes of those that have ended.
    pub(crate) fn settle_dependencies(
        &self,
        job: &mut Accepted,
        outcomes: &mut BTreeMap<JobId, Outcome>,
    ) -> Result<(), UserError> {
        let Accepted { user, spec, .. } = job;
        if spec.after.singleton {
            let namesakes = self
                .state
                .jobs_of(&user.name, JobId::NONE)
                .filter(|other| other.finish.is_none() && other.accepted.spec.name == spec.name);
            spec.after.jobs.extend(
                namesakes.map(|other| Dependency { job: other.id, condition: Condition::Any }),
            );
        }
        // Outputs are whole only when their job has succeeded.
        for source in Vec::from_iter(spec.files.source_jobs()) {
            if spec.after.jobs.iter().all(|dependency| dependency.job != source) {
                spec.after.jobs.push(Dependency { job: source, condition: Condition::Ok });
            }
        }
        spec.after.jobs.sort();
        spec.after.jobs.dedup();
        for Dependency { job: id, .. } in &spec.after.jobs {
            match self.state.job(*id) {
                Some(other) => outcomes
                    .extend(other.outcome(spec.after.are_by_task()).map(|outcome| (*id, outcome))),
                None if outcomes.contains_key(id) => {}
                None => {
                    return Err(UserError::new(format!("there is no job {id} to wait for")).hint(
                        "a job can wait only for earlier ones, since any other could close a cycle",
                    ));
                }
            }
        }
        Ok(())
    }
}
