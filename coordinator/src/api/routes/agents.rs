//! What an agent asks and tells over HTTP, on behalf of one attempt.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
};
use remuda_common::{
    api::jobs::TraceLine,
    base::error::UserError,
    job::{
        bundle::TaskOutputs,
        files::{Checkpoint, InnerPath, Source},
    },
    protocol::agent::UpstreamArtifacts,
};

use super::jobs::find;
use crate::{
    api::{ApiError, Shared, routes::jobs::outputs, server::access::Runner},
    artifacts::references::Holdings,
};

pub(crate) async fn inheritance(
    State(services): Shared,
    Runner { attempt, job }: Runner,
) -> Result<Json<UpstreamArtifacts>, ApiError> {
    let id = attempt.id;
    let spec = &job.spec;
    let mut inheritance = UpstreamArtifacts::default();
    let of =
        async |only| Holdings::of(&services, &job.user.name, only).await.map_err(ApiError::away);
    // Later ones replace what earlier ones have put in place.
    let mut add = |to: &InnerPath, tasks: Vec<TaskOutputs>| {
        for TaskOutputs { folder, bundle, .. } in tasks.into_iter().rev() {
            let folder = to.join(&folder.unwrap_or_default().parse()?);
            inheritance.outputs.extend(bundle.map(|bundle| (folder, bundle)));
        }
        Ok::<_, UserError>(())
    };
    for input in &spec.files.inputs {
        let Source::Job(source) = input.source else { continue };
        let (other, _) = find(&services, source, |job, _| job.accepted.clone()).await?;
        let tasks =
            outputs::of_job(&of(Some(source)).await?, source, &other.spec, BTreeMap::new())?;
        if tasks.is_empty() {
            return Err(UserError::new(format!("job {source} has left no outputs")).into());
        }
        add(&input.to, tasks)?;
    }

    let is_in_workspace =
        spec.roles.get(attempt.grant.role).is_some_and(|role| spec.files.has_workspace(role));
    if is_in_workspace && spec.last_stage() > 0 {
        let (stage, _) = find(&services, id.job, |job, _| job.stage).await?;
        let current: Vec<_> = spec
            .roles_of_stage(stage)
            .into_iter()
            .map(|role| &spec.roles[role])
            .filter(|role| !role.auxiliary)
            .map(|role| &role.name)
            .collect();
        let mut tasks = outputs::of_job(&of(Some(id.job)).await?, id.job, spec, BTreeMap::new())?;
        tasks.retain(|task| !current.contains(&&task.role));
        add(&InnerPath::default(), tasks)?;
    }
    if is_in_workspace && matches!(spec.files.checkpoint, Some(Checkpoint::Relative(_))) {
        let checkpoints = of(Some(id.job).filter(|_| spec.retry_of.is_none()))
            .await?
            .checkpoints(id.job, spec.retry_of);
        let usable =
            checkpoints.into_iter().filter(|(task, _)| *task == id.task || spec.array.is_none());
        inheritance.checkpoints = usable.map(|(task, bundle)| (bundle, task == id.task)).collect();
    }
    Ok(Json(inheritance))
}

pub(crate) async fn trace(
    State(services): Shared,
    Runner { attempt, job }: Runner,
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
