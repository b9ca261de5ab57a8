//! Submitting a job, and planning one.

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
        prediction::Prediction,
        submission::{DryRun, Submission, Submitted},
    },
    auth::users::AccessRole,
    base::{
        error::{ErrorCode, UserError},
        ids::{IdempotencyKey, JobId, UserName},
        limits,
        time::Timestamp,
        units::Bytes,
    },
    job::{
        dependencies::Dependencies,
        environment::Environment,
        spec::{Accepted, JobSpec},
    },
    protocol::enrollment::MachineKind,
};
use remuda_scheduler::{Outcome, SubmitOptions};

use super::{accepted_job, explain::on_a_copy};
use crate::{
    api::{
        ApiError, Services, Shared,
        routes::{
            cluster::require_disk_space,
            jobs::validate::{ValidatedJob, Validator, check_stored_size},
        },
        server::access::{Caller, identity_for_scheduling, require_role},
    },
    auth::variables,
    leader::{Cluster, CommandError, SubmitRequest},
};

/// Reads a submission. Only an admin may submit for another user, since the job could run anything
/// with that user's uid.
fn read_submission(
    caller: &Caller,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Submission, ApiError> {
    let Json(submission) = body?;
    if submission.user.as_ref().is_some_and(|user| user != caller.name()) {
        require_role(&caller.user, AccessRole::Admin, "submit as another user")?;
    }
    Ok(submission)
}

/// Makes the checks that come before the scheduler's admission.
async fn validate(
    services: &Services,
    caller: &Caller,
    submission: Submission,
) -> Result<ValidatedJob, ApiError> {
    let Submission { job, mut origin, user, mut process, .. } = submission;
    let user = identity_for_scheduling(services, user.as_ref().unwrap_or(caller.name())).await?;
    let mut from_cluster_machine = false;
    if let Some(origin) = &mut origin {
        // An admin's variables are not for another user's job to see, and their umask and limits
        // are not that user's.
        if user.name != *caller.name() {
            origin.env.clear();
            process.umask = None;
            process.soft_limits.clear();
        }
        from_cluster_machine = is_cluster_machine(services, origin.hostname.clone()).await?;
    }
    let max_size = max_job_size(services);
    let validator = Validator { config: &services.config, from_cluster_machine, max_size };
    let validated = validator.validate(user, job, origin, process)?;
    require_source_jobs(services, &validated.accepted).await?;
    Ok(validated)
}

/// A job must fit one record of the journal, with room to spare.
fn max_job_size(services: &Services) -> Bytes {
    limits::JOB.min(Bytes::of(services.bus.record_room()).share(4, 5))
}

/// Whether a host is a head, a login host or a node, and so has the nodes' directories and software.
async fn is_cluster_machine(services: &Services, hostname: String) -> Result<bool, ApiError> {
    let is_head = gethostname::gethostname() == *hostname
        || services.leader.roster().heads.iter().any(|head| head.hostname == hostname);
    let accounts = services.leader.accounts();
    let is_login_host = services.config.login_hosts.contains(&hostname)
        || accounts.machines(MachineKind::LoginHost).any(|machine| machine.hostname == hostname);
    if is_head || is_login_host {
        return Ok(true);
    }
    let is_node =
        services.leader.read(move |cluster| cluster.scheduler().state().has_hostname(&hostname));
    Ok(is_node.await?)
}

/// Fails if a job was submitted by someone who had this name before its present user.
fn require_current_owner(
    services: &Services,
    user: &UserName,
    job: JobId,
) -> Result<(), UserError> {
    if services.leader.accounts().is_current_owner(user, job) {
        return Ok(());
    }
    let message = format!("job {job} is of an earlier user named {user}");
    Err(UserError::new(message).code(ErrorCode::Forbidden))
}

/// Checks that each job whose outputs or checkpoint this job takes is the same user's.
async fn require_source_jobs(services: &Services, accepted: &Accepted) -> Result<(), ApiError> {
    if let Some(retried) = accepted.spec.retry_of {
        require_current_owner(services, &accepted.user.name, retried)?;
    }
    for source in accepted.spec.files.source_jobs() {
        let other = accepted_job(services, source).await?;
        if other.user.name != accepted.user.name {
            let message = format!("job {source} is {}'s, and so are its outputs", other.user.name);
            return Err(UserError::new(message).code(ErrorCode::Forbidden).into());
        }
        require_current_owner(services, &other.user.name, source)?;
        if !other.spec.files.collects_outputs(&other.spec.roles) {
            let error = UserError::new(format!("job {source} declares no outputs to take"));
            return Err(error.hint("give that job `--outputs PATH`").into());
        }
    }
    Ok(())
}

type Outcomes = BTreeMap<JobId, Outcome>;

/// The outcomes of the jobs that this job waits for, as far as those jobs are in history.
async fn past_outcomes(services: &Services, spec: &JobSpec) -> Result<Outcomes, ApiError> {
    let dependencies = spec.after.jobs.iter().map(|dependency| dependency.job);
    let mut outcomes = BTreeMap::new();
    for id in dependencies.chain(spec.files.source_jobs()) {
        if let Some(job) = services.history.job(id).await?
            && let Some(outcome) = job.outcome(spec.after.are_by_task())
        {
            outcomes.insert(id, outcome);
        }
    }
    Ok(outcomes)
}

/// Runs `admit` with the outcomes of a job's dependencies. A dependency may move from the leader to
/// history in between, so a refusal is final only if history has no more of them afterwards.
async fn with_past_outcomes<T, Reply>(
    services: &Services,
    spec: &JobSpec,
    admit: impl Fn(Outcomes) -> Reply,
) -> Result<T, ApiError>
where
    Reply: Future<Output = Result<T, CommandError>>,
{
    let mut outcomes = past_outcomes(services, spec).await?;
    loop {
        let known = outcomes.len();
        let refusal = match admit(outcomes).await {
            Err(CommandError::Invalid(refusal)) => refusal,
            other => return Ok(other?),
        };
        outcomes = past_outcomes(services, spec).await?;
        if outcomes.len() <= known {
            return Err(refusal.into());
        }
    }
}

/// Checks that the store has everything that the job uploads.
async fn require_uploads(
    services: &Services,
    Accepted { user, spec, .. }: &Accepted,
) -> Result<(), ApiError> {
    for upload in spec.files.uploads() {
        let is_stored = match upload.bundle {
            Some(bundle) => {
                services.store.has_bundle(&user.name, bundle).await.map_err(ApiError::outage)?
            }
            None => false,
        };
        if !is_stored {
            let message =
                format!("the store does not have the upload of {}", upload.path.display());
            return Err(UserError::new(message)
                .code(ErrorCode::NotFound)
                .hint("it may have expired or been deleted; `remuda submit` sends it again")
                .into());
        }
    }
    Ok(())
}

/// The request's idempotency key, if it has one, with the checksum of its job.
fn idempotency_key(
    headers: &HeaderMap,
    job: &JobSpec,
) -> Result<Option<(IdempotencyKey, u32)>, ApiError> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let key = String::from_utf8_lossy(key.as_bytes()).parse()?;
    let encoded = serde_json::to_vec(job).context("cannot encode a job")?;
    Ok(Some((key, crc32fast::hash(&encoded))))
}

/// Queues a job. `kept_env` has the variables that a retry takes over from the original job.
pub(super) async fn submit_job(
    services: &Services,
    caller: &Caller,
    headers: &HeaderMap,
    submission: Submission,
    kept_env: Environment,
) -> Result<Json<Submitted>, ApiError> {
    let key = idempotency_key(headers, &submission.job)?;
    let wait_for_nodes = submission.wait_for_nodes;
    let held_by = submission.hold.then(|| caller.name().clone());
    let ValidatedJob { mut accepted, mut notes, .. } =
        validate(services, caller, submission).await?;
    accepted.inherited_env.extend(kept_env);
    variables::seal(&services.vault, &mut accepted)?;
    check_stored_size(&accepted, max_job_size(services))?;
    require_disk_space(services).await?;
    require_uploads(services, &accepted).await?;

    let submitted = with_past_outcomes(services, &accepted.spec, |outcomes| {
        let held_by = held_by.clone();
        services.leader.submit(SubmitRequest {
            accepted: accepted.clone(),
            options: SubmitOptions { wait_for_nodes, held_by, outcomes, known_run: None },
            key: key.clone(),
            audit: Some(caller.audit_note.entry()),
        })
    });
    let (id, scheduler_notes) = submitted.await?;
    caller.audit_note.mark_written();
    notes.extend(scheduler_notes);
    Ok(Json(Submitted { id, notes }))
}

/// Submit a job
///
/// The job is on disk before the response is sent. Repeating a request with its key makes no second job.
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
    let submission = read_submission(&caller, body)?;
    submit_job(&services, &caller, &headers, submission, Environment::new()).await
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
    let submission = read_submission(&caller, body)?;
    let wait_for_nodes = submission.wait_for_nodes;
    let validated = validate(&services, &caller, submission).await?;
    let leader = &services.leader;
    let now = services.clock.now();
    let plan = with_past_outcomes(&services, &validated.accepted.spec, |outcomes| {
        let job = validated.clone();
        let options = SubmitOptions { wait_for_nodes, outcomes, ..SubmitOptions::default() };
        async move { Ok(leader.read(move |cluster| dry_run(cluster, now, job, options)).await??) }
    });
    Ok(Json(plan.await?))
}

fn dry_run(
    cluster: &Cluster,
    now: Timestamp,
    validated: ValidatedJob,
    options: SubmitOptions,
) -> Result<DryRun, UserError> {
    let ValidatedJob { accepted, mut notes, shares_folder } = validated;
    let scheduler = cluster.scheduler();
    let admitted = cluster.plan_submission(accepted, options)?;
    notes.extend(scheduler.submission_notes(now, &admitted));
    let Accepted { user, spec, inherited_env, .. } = admitted.accepted().clone();
    // A role that states no CPUs or memory is shown with what its likeliest node would give it.
    let mut job = spec.clone();
    let mut sized_for = None;
    for (position, role) in job.roles.iter_mut().enumerate() {
        if (role.cpus.is_none() || role.memory.is_none())
            && let Some((node, cpus, memory)) = scheduler.likely_size(now, &spec, position)
        {
            sized_for = Some(node);
            role.cpus = Some(cpus);
            role.memory = Some(memory);
        }
    }
    let inherited_env = inherited_env.into_keys().collect();
    Ok(DryRun { job, user: user.name, sized_for, inherited_env, notes, shares_folder })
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
    let mut accepted =
        validate(&services, &caller, read_submission(&caller, body)?).await?.accepted;
    // A prediction is of use even for a job that could not be queued yet. So it does not depend on the
    // job's dependencies, on room for another trace, or on a node that could hold the job.
    accepted.spec.after = Dependencies::default();
    accepted.spec.trace = false;
    let options = SubmitOptions { wait_for_nodes: true, ..SubmitOptions::default() };
    let prediction = services.leader.read(move |cluster| {
        let admitted = cluster.scheduler().plan_submission(accepted, options)?;
        Ok::<_, UserError>(cluster.scheduler().prediction(admitted.accepted()))
    });
    Ok(Json(prediction.await??))
}

/// Why a job would wait if it were submitted now, and until when. Null on a large cluster.
pub(crate) async fn forecast(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<Submission>, JsonRejection>,
) -> Result<Json<Option<Explanation>>, ApiError> {
    let submission = read_submission(&caller, body)?;
    let wait_for_nodes = submission.wait_for_nodes;
    let held_by = submission.hold.then(|| caller.name().clone());
    let accepted = validate(&services, &caller, submission).await?.accepted;
    let outcomes = past_outcomes(&services, &accepted.spec).await?;
    // The portal asks this at each pause in someone's typing, so it has to be cheap.
    if services.leader.read(|cluster| cluster.scheduler().is_costly_to_copy()).await? {
        return Ok(Json(None));
    }
    let why = on_a_copy(&services, move |mut copy, now| {
        let options = SubmitOptions { wait_for_nodes, held_by, outcomes, known_run: None };
        copy.submit_with(now, accepted, options).map(|job| copy.why(now, job))
    });
    Ok(Json(why.await??))
}
