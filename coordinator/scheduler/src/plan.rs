//! The admission path: every check that a new job must pass, in order.

use std::collections::BTreeMap;

use remuda_common::{
    base::{
        error::{ErrorCode, UserError},
        ids::{JobId, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::spec::Accepted,
};

use crate::{Event, Outcome, Scheduler, SubmitOptions};

/// Why a job is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error(transparent)]
    ClassLimit(UserError),
    #[error(transparent)]
    UnknownDependency(UserError),
    #[error(transparent)]
    NeverFits(UserError),
    #[error(transparent)]
    TraceLimit(UserError),
}

/// Gives the error the REST code of its kind of rejection, unless it has a more exact one.
impl From<Rejection> for UserError {
    fn from(rejection: Rejection) -> Self {
        let (mut error, code) = match rejection {
            Rejection::ClassLimit(error) => (error, ErrorCode::ClassForbids),
            Rejection::UnknownDependency(error) => (error, ErrorCode::NotFound),
            Rejection::NeverFits(error) => (error, ErrorCode::NeverFits),
            Rejection::TraceLimit(error) => (error, ErrorCode::QueueFull),
        };
        error.code.get_or_insert(code);
        error
    }
}

/// A job that has passed admission, with its class's defaults and its predicted sizes filled in.
#[derive(Debug, Clone)]
pub struct AdmittedJob {
    accepted: Accepted,
    held_by: Option<UserName>,
    outcomes: BTreeMap<JobId, Outcome>,
    known_run: Option<Seconds>,
    sizing_notes: Vec<String>,
}

impl AdmittedJob {
    pub fn accepted(&self) -> &Accepted {
        &self.accepted
    }
}

impl Scheduler {
    pub fn plan_submission(
        &self,
        mut accepted: Accepted,
        options: SubmitOptions,
    ) -> Result<AdmittedJob, Rejection> {
        let SubmitOptions { wait_for_nodes, held_by, mut outcomes, known_run } = options;
        self.apply_terms(&mut accepted).map_err(Rejection::ClassLimit)?;
        let sizing_notes = self.size_by_history(&mut accepted);
        self.settle_dependencies(&mut accepted, &mut outcomes)
            .map_err(Rejection::UnknownDependency)?;
        self.admit(&accepted.spec, wait_for_nodes).map_err(Rejection::NeverFits)?;
        if accepted.spec.trace {
            self.check_trace_room(&accepted.user.name).map_err(Rejection::TraceLimit)?;
        }
        Ok(AdmittedJob { accepted, held_by, outcomes, known_run, sizing_notes })
    }

    pub fn submission_notes(&self, now: Timestamp, job: &AdmittedJob) -> Vec<String> {
        let mut notes = job.sizing_notes.clone();
        notes.extend(self.notes(now, &job.accepted));
        notes
    }

    pub fn commit_submission(&mut self, now: Timestamp, admitted: AdmittedJob) -> JobId {
        self.retake_census(now);
        let AdmittedJob { accepted, held_by, outcomes, known_run, .. } = admitted;
        let job = self.state.next_job_id();
        let predicted = known_run.unwrap_or_else(|| self.predict(&accepted));
        let accepted = accepted.into();
        let outcomes = outcomes.into_values().collect();
        self.decide(
            now,
            Event::JobSubmitted { at: now, job, accepted, predicted, held_by, outcomes },
        );
        self.add_to_mix(job);
        job
    }
}
