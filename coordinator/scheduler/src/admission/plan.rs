//! The admission path: every check that a new job must pass, in order.

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{
    base::{
        error::UserError,
        ids::{JobId, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::spec::Accepted,
};

use crate::{
    admission::{AdmissionView, Rejection, auto_size, class_limits, feasibility, shared_outputs},
    prediction::Predictor,
    state::{State, dependencies::Outcome, event::Event},
};

/// Tracing a job asks every node about it, so a user may have only this many traced jobs.
const MAX_TRACED_PER_USER: usize = 8;

/// What comes with a job when it is submitted.
#[derive(Debug, Default, Clone)]
pub struct SubmitOptions {
    /// Queue the job even if no known node could hold it.
    pub wait_for_nodes: bool,
    pub held_by: Option<UserName>,
    /// The outcomes of the job's dependencies that the scheduler has forgotten, from history.
    pub outcomes: BTreeMap<JobId, Outcome>,
    /// The true run time, for a simulation that lets the scheduler know it.
    pub known_run: Option<Seconds>,
}

/// A job that has passed admission, with its class's defaults and its predicted sizes filled in.
#[derive(Debug, Clone)]
pub struct AdmittedJob {
    accepted: Accepted,
    options: SubmitOptions,
    sizing_notes: Vec<String>,
}

impl AdmittedJob {
    /// The job as it would be queued.
    pub fn accepted(&self) -> &Accepted {
        &self.accepted
    }

    pub(crate) fn sizing_notes(&self) -> &[String] {
        &self.sizing_notes
    }

    /// The event that queues the job under the id `job`.
    pub(crate) fn into_event(self, now: Timestamp, job: JobId, predictor: &Predictor) -> Event {
        let SubmitOptions { held_by, outcomes, known_run, .. } = self.options;
        let predicted = known_run.unwrap_or_else(|| predictor.predict(&self.accepted));
        Event::JobSubmitted {
            at: now,
            job,
            accepted: Arc::new(self.accepted),
            predicted,
            held_by,
            outcomes: outcomes.into_values().collect(),
        }
    }
}

/// Admits a job, or says why not. A new check on submissions goes here.
pub(crate) fn plan_submission(
    view: AdmissionView<'_>,
    mut accepted: Accepted,
    mut options: SubmitOptions,
) -> Result<AdmittedJob, Rejection> {
    let state = view.cluster.state;
    check_and_complete(view, &mut accepted)?;
    let sizing_notes = auto_size::size_by_history(view, &mut accepted);
    super::dependencies::resolve(state, &mut accepted, &mut options.outcomes)
        .map_err(Rejection::UnknownDependency)?;
    // The steps above have changed the spec, and may have taken it over a limit.
    accepted.spec.check().map_err(Rejection::Invalid)?;
    shared_outputs::check_array(&accepted.spec).map_err(Rejection::Invalid)?;
    shared_outputs::check_other_jobs(state, &accepted).map_err(Rejection::Conflict)?;
    if !options.wait_for_nodes {
        feasibility::check_fit(view, &accepted.spec).map_err(Rejection::NeverFits)?;
    }
    if accepted.spec.trace {
        check_trace_limit(state, &accepted.user.name).map_err(Rejection::TraceLimit)?;
    }
    Ok(AdmittedJob { accepted, options, sizing_notes })
}

/// The steps that a new job and an updated one share: checks the spec, and applies the class's
/// limits and defaults.
pub(super) fn check_and_complete(
    view: AdmissionView<'_>,
    accepted: &mut Accepted,
) -> Result<(), Rejection> {
    accepted.spec.check().map_err(Rejection::Invalid)?;
    class_limits::apply(view, accepted).map_err(Rejection::ClassLimit)
}

fn check_trace_limit(state: &State, user: &UserName) -> Result<(), UserError> {
    let traced = state
        .jobs_of(user, JobId::NONE)
        .filter(|job| job.finish.is_none() && job.accepted.spec.trace);
    if traced.count() < MAX_TRACED_PER_USER {
        return Ok(());
    }
    Err(UserError::new(format!(
        "a user has at most {MAX_TRACED_PER_USER} unfinished jobs with `--trace`"
    )))
}
