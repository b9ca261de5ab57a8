//! What an agent requests and reports over HTTP, on behalf of one attempt.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
};
use remuda_common::{
    api::jobs::TraceLine,
    base::{error::UserError, ids::JobId},
    job::{
        bundle::TaskOutputs,
        files::{Checkpoint, InnerPath, Source},
    },
    protocol::agent::UpstreamArtifacts,
};

use super::jobs::{accepted_job, find};
use crate::api::{ApiError, Shared, routes::jobs::outputs, server::access::AttemptCaller};

/// Lists the outputs and checkpoints that an attempt starts with.
pub(crate) async fn inheritance(
    State(services): Shared,
    AttemptCaller { attempt, job }: AttemptCaller,
) -> Result<Json<UpstreamArtifacts>, ApiError> {
    let id = attempt.id;
    let spec = &job.spec;
    let references_of = async |only_job: Option<JobId>| {
        services.references.find(&job.user.name, only_job).await.map_err(ApiError::outage)
    };
    let mut upstream = UpstreamArtifacts::default();
    if id.number > 1 {
        let placed_at = find(&services, id.job, |job, _| job.first_placed_at).await?;
        upstream.job_age = placed_at.map(|at| services.clock.now().since(at));
    }

    for input in &spec.files.inputs {
        let Source::Job(source) = input.source else { continue };
        let other = accepted_job(&services, source).await?;
        let references = references_of(Some(source)).await?;
        let tasks = outputs::of_job(&references, source, &other.spec, BTreeMap::new())?;
        require_stored(source, &tasks)?;
        if tasks.iter().all(|task| task.bundle.is_none()) {
            return Err(UserError::new(format!("job {source} has left no outputs")).into());
        }
        add_outputs(&mut upstream, &input.to, tasks)?;
    }

    let role = spec.roles.get(attempt.grant.role);
    if !role.is_some_and(|role| spec.files.has_workspace(role)) {
        return Ok(Json(upstream));
    }
    // In a job with stages, a task gets the outputs of the roles that came before its own.
    if spec.last_stage() > 0 {
        let stage = find(&services, id.job, |job, _| job.stage).await?;
        let roles = spec.roles_of_stage(stage).into_iter().map(|role| &spec.roles[role]);
        let current: Vec<_> = roles.filter(|role| !role.auxiliary).map(|role| &role.name).collect();
        let references = references_of(Some(id.job)).await?;
        let mut tasks = outputs::of_job(&references, id.job, spec, BTreeMap::new())?;
        tasks.retain(|task| !current.contains(&&task.role));
        require_stored(id.job, &tasks)?;
        add_outputs(&mut upstream, &InnerPath::default(), tasks)?;
    }
    if matches!(spec.files.checkpoint, Some(Checkpoint::Relative(_))) {
        // A retry may go on from a checkpoint of any earlier job in its chain.
        let only_job = if spec.retry_of.is_some() { None } else { Some(id.job) };
        for (task, bundle) in references_of(only_job).await?.checkpoints(id.job, spec.retry_of) {
            let is_own = task == id.task;
            if is_own || spec.array.is_none() {
                upstream.checkpoints.push((bundle, is_own));
            }
        }
    }
    Ok(Json(upstream))
}

/// A task must not run on a part of another job's outputs, as if that were all.
fn require_stored(job: JobId, tasks: &[TaskOutputs]) -> Result<(), UserError> {
    let Some(TaskOutputs { role, index, .. }) = tasks.iter().find(|task| task.has_unstored_outputs)
    else {
        return Ok(());
    };
    Err(UserError::new(format!(
        "the outputs of {role}.{index} of job {job} are not in the store; `remuda show {job}` says why"
    )))
}

/// `tasks` are in order of precedence. They are added in reverse, because the agent lets each
/// bundle overwrite those before it.
fn add_outputs(
    upstream: &mut UpstreamArtifacts,
    target: &InnerPath,
    tasks: Vec<TaskOutputs>,
) -> Result<(), UserError> {
    for task in tasks.into_iter().rev() {
        let directory = target.join(&task.folder.unwrap_or_default().parse()?);
        if let Some(bundle) = task.bundle {
            upstream.outputs.push((directory, bundle));
        }
    }
    Ok(())
}

/// Adds one of an agent's steps to the trace of its job.
pub(crate) async fn trace(
    State(services): Shared,
    AttemptCaller { attempt, job }: AttemptCaller,
    body: Result<Json<String>, JsonRejection>,
) -> Result<(), ApiError> {
    let Json(step) = body?;
    let id = attempt.id;
    if !job.spec.trace {
        return Err(UserError::new(format!("job {} is not traced", id.job)).into());
    }
    let line = TraceLine {
        time: services.clock.now(),
        node: Some(attempt.grant.node),
        message: format!("attempt {id}: {step}"),
    };
    services.traces.sender.add(id.job, line);
    Ok(())
}
