//! Running a finished job again. The new job is the same experiment, or else it is refused.

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
    http::HeaderMap,
};
use remuda_common::{
    api::{
        job_updates::RetryRequest,
        submission::{Origin, Submission, Submitted},
    },
    base::{
        error::{ErrorCode, UserError, excerpt},
        ids::JobId,
        limits,
    },
    job::{
        dependencies::{Condition, Dependencies, Dependency},
        ending::Ending,
        environment::{self, Environment},
        process::{InputKind, ProcessSettings},
        spec::{Accepted, JobSpec},
        state::JobState,
    },
};
use remuda_scheduler::Job;

use super::{JobPath, find, require_own, submission::submit_job};
use crate::{
    api::{
        ApiError, Shared,
        server::access::{Caller, forbidden},
    },
    auth::variables::Variables,
};

/// The spec of a job that runs `job` again.
fn retry_spec(job: &Job, only_failed: bool) -> Result<JobSpec, UserError> {
    let id = job.id;
    let mut spec = job.accepted.spec.clone();
    let has_succeeded = job.state() == JobState::Succeeded;
    match job.finish.as_ref().map(|finish| &finish.ending) {
        None => {
            return Err(UserError::new(format!("job {id} has not ended yet"))
                .code(ErrorCode::Conflict)
                .hint(format!("`remuda wait {id}` waits for that")));
        }
        Some(Ending::DependencyFailed { dependency, .. }) => {
            return Err(UserError::new(format!("job {id} never ran: it waited for {dependency}"))
                .code(ErrorCode::Conflict)
                .hint("submit it again, after the job that takes the place of that one"));
        }
        Some(_) if only_failed && has_succeeded => {
            return Err(
                UserError::new(format!("nothing of job {id} has failed")).code(ErrorCode::Conflict)
            );
        }
        Some(_) => {}
    }
    if only_failed && job.is_array() {
        let unknown = || {
            UserError::new(format!(
                "no task of job {id} has failed, or over {} have, which it does not keep track of",
                limits::FAILED_TASKS
            ))
        };
        spec.array = Some(job.unsuccessful_tasks().ok_or_else(unknown)?);
    }
    // The first job has done the waiting. The jobs whose outputs it takes are listed with `Any`,
    // since they would otherwise have to have succeeded.
    let jobs =
        spec.files.source_jobs().map(|job| Dependency { job, condition: Condition::Any }).collect();
    let retry_of = if has_succeeded { None } else { spec.retry_of.or(Some(id)) };
    Ok(JobSpec { after: Dependencies { jobs, ..Dependencies::default() }, retry_of, ..spec })
}

fn conflict(message: String, hint: String) -> UserError {
    UserError::new(message).code(ErrorCode::Conflict).hint(hint)
}

/// Whether history has only the names of what a job inherited, as for a job that was never sealed.
fn has_lost_inherited_values(job: &Accepted) -> bool {
    !job.inherited_env.is_empty() && job.inherited_env.values().all(String::is_empty)
}

/// Refuses to run a job again if a part of it cannot be the same, unless the request allows that.
fn require_same_experiment(
    id: JobId,
    first: &Accepted,
    request: &RetryRequest,
) -> Result<(), UserError> {
    if has_lost_inherited_values(first) && !request.current_env {
        return Err(conflict(
            format!("job {id} ended before remuda kept the values of inherited variables"),
            format!("`remuda retry {id} --current-env` takes them from your shell"),
        ));
    }
    if first.process.stdin == Some(InputKind::Stream) && !request.no_stdin {
        return Err(conflict(
            format!("job {id} got its standard input from a pipe or a file, which is not kept"),
            format!(
                "repeat the `remuda run`; `remuda retry {id} --no-stdin` runs it with empty input"
            ),
        ));
    }
    if first.spec.files.git().is_some_and(|git| !git.is_pinned()) && !request.latest_commit {
        return Err(conflict(
            format!("job {id} was not pinned to a commit, and its repository may have changed"),
            format!("submit it with `--ref COMMIT`, or run `remuda retry {id} --latest-commit`"),
        ));
    }
    Ok(())
}

/// Gives the variables in `env` the values that they have in a shell, and removes those that the
/// shell lacks. Returns a note that names the removed ones.
fn take_current_values(env: &mut Environment, shell: &Origin) -> Result<Option<String>, UserError> {
    let mut lacking = Vec::new();
    for name in std::mem::take(env).into_keys() {
        match shell.env.get(&name) {
            Some(value) => {
                environment::check_variable(&name, value)?;
                env.insert(name, value.clone());
            }
            None => lacking.push(name),
        }
    }
    environment::check_size([&*env])?;
    let names = excerpt(&lacking.join(", "), 400);
    Ok((!lacking.is_empty())
        .then(|| format!("your shell lacks these, so it runs without: {names}")))
}

/// Run a finished job again, as a new job
///
/// The new job has the same command, variables, directory, files, umask and limits. If the old job did not
/// succeed, the new one starts from its checkpoint. A job that cannot be repeated exactly is refused with
/// the code `conflict`, unless the request allows the difference.
#[utoipa::path(
    post, path = "/jobs/{id}/retry", request_body = RetryRequest,
    params(("id" = u64, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = 200, body = Submitted), (status = 400, body = UserError))
)]
pub(crate) async fn retry(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    headers: HeaderMap,
    body: Result<Json<RetryRequest>, JsonRejection>,
) -> Result<Json<Submitted>, ApiError> {
    let id = id?.0;
    let Json(request) = body?;
    let owner = require_own(&services, &caller, id, "retry this job").await?;
    if !services.leader.accounts().is_current_owner(&owner, id) {
        return Err(forbidden(format!("job {id} is of an earlier user named {owner}")));
    }
    let only_failed = request.failed;
    let (spec, first) =
        find(&services, id, move |job, _| (retry_spec(job, only_failed), job.accepted.clone()))
            .await?;
    let mut spec = spec?;
    require_same_experiment(id, &first, &request)?;
    let variables = Variables::of(&services.vault, &first).ok_or_else(|| {
        let message = format!("the coordinator no longer has the key to the variables of job {id}");
        conflict(message, "submit the job again".to_owned())
    })?;
    variables.fill(&mut spec);
    spec.time_limit = request.time_limit.or(spec.time_limit);
    spec.deadline.take_if(|deadline| *deadline <= services.clock.now());

    let mut notes = Vec::new();
    let mut inherited = variables.inherited;
    if request.current_env {
        if owner != *caller.name() {
            return Err(forbidden(format!("only {owner} may give their job a shell's variables")));
        }
        let shell = request.origin.as_ref();
        let shell = shell.ok_or_else(|| UserError::new("`current_env` needs an `origin`"))?;
        notes.extend(take_current_values(&mut inherited, shell)?);
    }
    if first.process.stdin == Some(InputKind::Terminal) {
        notes.push(format!("job {id} could read your terminal, and the new job has no input"));
    }
    // Nobody sends the new job any input, or reads its output.
    let process = ProcessSettings { stdin: None, attached: false, ..first.process.clone() };
    let submission = Submission { user: Some(owner), process, ..Submission::new(spec) };
    let mut submitted = submit_job(&services, &caller, &headers, submission, inherited).await?;
    submitted.notes.extend(notes);
    Ok(submitted)
}

#[cfg(test)]
mod tests {
    use remuda_common::job::spec::Identity;

    use super::*;

    #[test]
    fn a_job_whose_values_were_not_kept_runs_again_only_with_the_shells() {
        let user = Identity { name: "ann".parse().unwrap(), uid: 1, gid: 1, home: None };
        let mut job = Accepted::new(user, JobSpec::default());
        job.inherited_env.insert("LR".to_owned(), String::new());
        let mut request = RetryRequest::default();
        let refusal = require_same_experiment(JobId(7), &job, &request).unwrap_err();
        assert!(refusal.to_string().contains("`remuda retry 7 --current-env`"), "{refusal}");
        request.current_env = true;
        assert_eq!(require_same_experiment(JobId(7), &job, &request), Ok(()));
    }
}
