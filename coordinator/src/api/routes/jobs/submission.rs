//! Submitting a job, planning one, and running one again.

use std::collections::BTreeMap;

use anyhow::Context;
use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
    http::HeaderMap,
};
use remuda_common::{
    api::{
        explanation::Explanation,
        job_updates::RetryRequest,
        prediction::Prediction,
        submission::{DryRun, Origin, Submission, Submitted},
    },
    auth::users::AccessRole,
    base::{
        error::{UserError, excerpt},
        ids::JobId,
        limits,
        units::Bytes,
    },
    job::{
        dependencies::{Condition, Dependencies, Dependency},
        ending::Ending,
        process::ProcessSettings,
        spec::{Accepted, JobSpec},
        state::JobState,
    },
    protocol::enrollment::MachineKind,
};
use remuda_scheduler::{Job, Outcome, SubmitOptions};

use super::{JobPath, explain::on_a_copy, find, require_own};
use crate::{
    Services,
    api::{
        ApiError, Shared,
        routes::{
            cluster::require_disk_space,
            jobs::validate::{Intake, Taken},
        },
        server::access::{Caller, at_least, for_classes},
    },
    leader::state::Ticket,
};

/// It would run whatever it likes with that user's uid.
fn from_body(
    caller: &Caller,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Submission, ApiError> {
    let Json(submission) = body?;
    if submission.user.as_ref().is_some_and(|user| user != caller.name()) {
        at_least(&caller.user, AccessRole::Admin, "submit as another user")?;
    }
    Ok(submission)
}

async fn accept(
    services: &Services,
    caller: &Caller,
    submission: Submission,
) -> Result<Taken, ApiError> {
    let config = &services.config;
    let Submission { job, mut origin, user, process, .. } = submission;
    let user = for_classes(services, user.as_ref().unwrap_or(caller.name())).await?;
    // An admin's variables are not for another user's job to see.
    for origin in origin.iter_mut().filter(|_| user.name != *caller.name()) {
        origin.env.clear();
    }
    let from_cluster_machine = match origin.as_ref().map(|origin| origin.hostname.clone()) {
        None => false,
        Some(host)
            if gethostname::gethostname() == *host
                || config.login_hosts.contains(&host)
                || services.leader.roster().heads.iter().any(|head| head.hostname == host)
                || services
                    .leader
                    .accounts()
                    .machines(MachineKind::LoginHost)
                    .any(|it| it.hostname == host) =>
        {
            true
        }
        Some(host) => {
            services.leader.read(move |c| c.scheduler.state().has_hostname(&host)).await?
        }
    };
    let largest = limits::JOB.min(Bytes::of(services.bus.record_room()).share(4, 5));
    let taken =
        Intake { config, from_cluster_machine, largest }.accept(user, job, origin, process)?;
    for source in taken.accepted.spec.files.source_jobs() {
        let (other, _) = find(services, source, |job, _| job.accepted.clone()).await?;
        if other.user.name != taken.accepted.user.name {
            return Err(UserError::new(format!(
                "job {source} is {}'s, and so are its outputs",
                other.user.name
            ))
            .into());
        }
        if other.spec.files.outputs.is_empty() {
            return Err(UserError::new(format!("job {source} declares no outputs to take"))
                .hint("give that job `--outputs PATH`")
                .into());
        }
    }
    Ok(taken)
}

/// Of the jobs that it waits for, those that history has.
async fn past_outcomes(
    services: &Services,
    spec: &JobSpec,
) -> Result<BTreeMap<JobId, Outcome>, ApiError> {
    let mut outcomes = BTreeMap::new();
    for id in
        spec.after.jobs.iter().map(|dependency| dependency.job).chain(spec.files.source_jobs())
    {
        let outcome =
            services.history.job(id).await?.and_then(|job| job.outcome(spec.after.are_by_task()));
        outcomes.extend(outcome.map(|outcome| (id, outcome)));
    }
    Ok(outcomes)
}

async fn require_uploads(
    services: &Services,
    Accepted { user, spec, .. }: &Accepted,
) -> Result<(), ApiError> {
    for upload in spec.files.uploads() {
        let is_stored = match upload.bundle {
            Some(bundle) => {
                services.store.has_whole(&user.name, bundle).await.map_err(ApiError::away)?
            }
            None => false,
        };
        if !is_stored {
            let fault = format!("the store does not have the upload of {}", upload.path.display());
            return Err(UserError::new(fault)
                .hint("it may have expired or been deleted; `remuda submit` sends it again")
                .into());
        }
    }
    Ok(())
}

async fn enter(
    services: &Services,
    caller: &Caller,
    headers: &HeaderMap,
    submission: Submission,
) -> Result<Json<Submitted>, ApiError> {
    let key =
        headers.get("idempotency-key").map(|key| String::from_utf8_lossy(key.as_bytes()).parse());
    let checksum =
        crc32fast::hash(&serde_json::to_vec(&submission.job).context("cannot encode a job")?);
    let key = key.transpose()?.map(|key| (key, checksum));
    let wait_for_nodes = submission.wait_for_nodes;
    let held_by = submission.hold.then(|| caller.name().clone());
    let Taken { accepted, mut notes, .. } = accept(services, caller, submission).await?;
    require_disk_space(services).await?;
    require_uploads(services, &accepted).await?;

    let mut outcomes = past_outcomes(services, &accepted.spec).await?;
    loop {
        let options = SubmitOptions {
            wait_for_nodes,
            held_by: held_by.clone(),
            outcomes: outcomes.clone(),
            known_run: None,
        };
        let audit = Some(caller.remark.entry());
        let ticket = Ticket { accepted: accepted.clone(), options, key: key.clone(), audit };
        match services.leader.change(|cluster, now| cluster.submit(now, ticket)).await? {
            Ok((id, more_notes)) => {
                notes.extend(more_notes);
                caller.remark.is_in_the_journal();
                return Ok(Json(Submitted { id, notes }));
            }
            // A job that it waits for may have moved to history in between.
            Err(error) => match past_outcomes(services, &accepted.spec).await? {
                more if more.len() > outcomes.len() => outcomes = more,
                _ => return Err(error.into()),
            },
        }
    }
}

/// Submit a job
///
/// It is on disk when the answer comes. Repeating a request with its key makes no second job.
#[utoipa::path(
    post, path = "/jobs", request_body = Submission,
    params(("Idempotency-Key" = Option<String>, Header)),
    responses(
        (status = 200, body = Submitted),
        (status = 400, body = UserError),
        (status = 503, body = UserError, description = "The outcome is unknown. Repeat the request."),
    )
)]
pub(crate) async fn submit(
    State(services): Shared,
    caller: Caller,
    headers: HeaderMap,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<Submitted>, ApiError> {
    enter(&services, &caller, &headers, from_body(&caller, body)?).await
}

/// Show how a job would be understood, and submit nothing
#[utoipa::path(
    post, path = "/jobs/plan", request_body = Submission,
    responses((status = 200, body = DryRun), (status = 400, body = UserError))
)]
pub(crate) async fn plan(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<DryRun>, ApiError> {
    let submission = from_body(&caller, body)?;
    let wait_for_nodes = submission.wait_for_nodes;
    let taken = accept(&services, &caller, submission).await?;
    let mut outcomes = past_outcomes(&services, &taken.accepted.spec).await?;
    loop {
        let Taken { accepted, mut notes, shares_folder } = taken.clone();
        let options = SubmitOptions {
            wait_for_nodes,
            outcomes: outcomes.clone(),
            ..SubmitOptions::default()
        };
        let now = services.clock.now();
        let plan = services.leader.read(move |cluster| {
            let admitted = cluster.plan_submission(accepted, options)?;
            notes.extend(cluster.scheduler.submission_notes(now, &admitted));
            let Accepted { user, spec, inherited_env, .. } = admitted.accepted().clone();
            let mut job = spec.clone();
            let mut sized_for = None;
            for (position, role) in job.roles.iter_mut().enumerate() {
                if role.cpus.zip(role.memory).is_none()
                    && let Some((node, cpus, memory)) =
                        cluster.scheduler.likely_size(now, &spec, position)
                {
                    sized_for = Some(node);
                    role.cpus = Some(cpus);
                    role.memory = Some(memory);
                }
            }
            let inherited_env = inherited_env.into_keys().collect();
            Ok::<_, UserError>(DryRun {
                job,
                user: user.name,
                sized_for,
                inherited_env,
                notes,
                shares_folder,
            })
        });
        match plan.await? {
            Ok(plan) => return Ok(Json(plan)),
            Err(error) => match past_outcomes(&services, &taken.accepted.spec).await? {
                more if more.len() > outcomes.len() => outcomes = more,
                _ => return Err(error.into()),
            },
        }
    }
}

/// Predict what a job would use, and for how long, and submit nothing
#[utoipa::path(
    post, path = "/jobs/predict", request_body = Submission,
    responses((status = 200, body = Prediction), (status = 400, body = UserError))
)]
pub(crate) async fn predict(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<Prediction>, ApiError> {
    let accepted = accept(&services, &caller, from_body(&caller, body)?).await?.accepted;
    let outcomes = past_outcomes(&services, &accepted.spec).await?;
    // A prediction is of use even for a job that no node could hold yet.
    let options = SubmitOptions { wait_for_nodes: true, outcomes, ..SubmitOptions::default() };
    let prediction = services.leader.read(move |cluster| {
        let admitted = cluster.scheduler.plan_submission(accepted, options)?;
        Ok::<_, UserError>(cluster.scheduler.prediction(admitted.accepted()))
    });
    Ok(Json(prediction.await??))
}

/// Why a job would wait if it were submitted now, and until when. Null on a large cluster.
pub(crate) async fn forecast(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<Option<Explanation>>, ApiError> {
    let submission = from_body(&caller, body)?;
    let wait_for_nodes = submission.wait_for_nodes;
    let held_by = submission.hold.then(|| caller.name().clone());
    let accepted = accept(&services, &caller, submission).await?.accepted;
    let outcomes = past_outcomes(&services, &accepted.spec).await?;
    // This is asked at each pause in someone's typing.
    if services.leader.read(|cluster| cluster.scheduler.is_costly_to_copy()).await? {
        return Ok(Json(None));
    }
    let why = on_a_copy(&services, move |mut copy, now| {
        let options = SubmitOptions { wait_for_nodes, held_by, outcomes, known_run: None };
        copy.submit_with(now, accepted, options).map(|job| copy.why(now, job))
    });
    Ok(Json(why.await??))
}

fn again(job: &Job, only_failed: bool) -> Result<JobSpec, UserError> {
    let id = job.id;
    let mut spec = job.accepted.spec.clone();
    let has_succeeded = job.state() == JobState::Succeeded;
    match job.finish.as_ref().map(|finish| &finish.ending) {
        None => {
            return Err(UserError::new(format!("job {id} has not ended yet"))
                .hint(format!("`remuda wait {id}` waits for that")));
        }
        Some(Ending::DependencyFailed { dependency, .. }) => {
            return Err(UserError::new(format!("job {id} never ran: it waited for {dependency}"))
                .hint("submit it again, after the job that takes the place of that one"));
        }
        Some(_) if only_failed && has_succeeded => {
            return Err(UserError::new(format!("nothing of job {id} has failed")));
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
    // It has waited once. The jobs whose outputs it takes would otherwise have to have succeeded.
    let jobs =
        spec.files.source_jobs().map(|job| Dependency { job, condition: Condition::Any }).collect();
    let retry_of = spec.retry_of.or(Some(id)).filter(|_| !has_succeeded);
    Ok(JobSpec { after: Dependencies { jobs, ..Dependencies::default() }, retry_of, ..spec })
}

/// The variables that the first job inherited, with the values that they have in `origin` now.
fn inherited_again(
    first: &Accepted,
    origin: Option<Origin>,
    is_own: bool,
) -> (Option<Origin>, Option<String>) {
    let names = &first.inherited_env;
    // It starts where the first one did.
    let mut origin = origin
        .filter(|_| is_own && !names.is_empty())
        .map(|origin| Origin { folder: None, ..origin });
    for origin in origin.iter_mut() {
        origin.env.retain(|name, _| names.contains_key(name));
    }
    let lacking = names
        .keys()
        .filter(|name| origin.as_ref().is_none_or(|origin| !origin.env.contains_key(*name)));
    let lacking = lacking.map(String::as_str).collect::<Vec<_>>().join(", ");
    let note = (!lacking.is_empty()).then(|| {
        format!("a shell's variables are not kept, so it runs without: {}", excerpt(&lacking, 400))
    });
    (origin, note)
}

/// Run a finished job again, as a new job
///
/// It has the same files, and goes on from the checkpoint of one that did not succeed.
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
    let Json(RetryRequest { failed, time_limit, origin }) = body?;
    let owner = require_own(&services, &caller, id, "retry this job").await?;
    let ((job, first), _) =
        find(&services, id, move |job, _| (again(job, failed), job.accepted.clone())).await?;
    let mut job = job?;
    let (origin, note) = inherited_again(&first, origin, owner == *caller.name());
    job.time_limit = time_limit.or(job.time_limit);
    job.deadline.take_if(|deadline| *deadline <= services.clock.now());
    // Nobody sends the new job any input.
    let process = ProcessSettings { stdin: None, ..first.process.clone() };
    let submission = Submission { origin, user: Some(owner), process, ..Submission::of(job) };
    let mut submitted = enter(&services, &caller, &headers, submission).await?;
    submitted.notes.extend(note);
    Ok(submitted)
}
