//! Resolves the jobs that a new job waits for.

use std::collections::BTreeMap;

use remuda_common::{
    base::{error::UserError, ids::JobId},
    job::{
        dependencies::{Condition, Dependency},
        spec::Accepted,
    },
};

use crate::state::{State, dependencies::Outcome};

/// Adds the dependencies that the job implies, checks that each is known, and adds the outcomes of
/// those that have ended.
pub(super) fn resolve(
    state: &State,
    job: &mut Accepted,
    outcomes: &mut BTreeMap<JobId, Outcome>,
) -> Result<(), UserError> {
    let Accepted { user, spec, .. } = job;
    if spec.after.singleton {
        let namesakes = state
            .jobs_of(&user.name, JobId::NONE)
            .filter(|other| other.finish.is_none() && other.accepted.spec.name == spec.name);
        spec.after
            .jobs
            .extend(namesakes.map(|other| Dependency { job: other.id, condition: Condition::Any }));
    }
    // Outputs are whole only when their job has succeeded.
    for source in spec.files.source_jobs() {
        if spec.after.jobs.iter().all(|dependency| dependency.job != source) {
            spec.after.jobs.push(Dependency { job: source, condition: Condition::Ok });
        }
    }
    spec.after.jobs.sort();
    spec.after.jobs.dedup();
    for Dependency { job: id, .. } in &spec.after.jobs {
        match state.job(*id) {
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
