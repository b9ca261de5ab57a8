//! The outputs that a job's tasks have left.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::Context;
use axum::{
    Json,
    body::Body,
    extract::{Path, State, rejection::PathRejection},
};
use futures_util::{StreamExt, stream};
use remuda_common::{
    base::{error::UserError, ids::JobId},
    job::{bundle::TaskOutputs, spec::JobSpec},
};
use remuda_scheduler::Stop;

use super::{JobPath, accepted_job, ended_attempts, require_own};
use crate::{
    api::{ApiError, Shared, server::access::Caller},
    artifacts::references::References,
    history::artifact_records::{BundleKind, Reference},
};

/// The outputs of a job's tasks, in order of precedence. Where tasks have left the same path, the
/// first in the list counts: the task of a later stage, then of the lead role, then with the lower id.
pub(crate) fn of_job(
    references: &References,
    job: JobId,
    spec: &JobSpec,
    mut notes: BTreeMap<u32, Vec<String>>,
) -> Result<Vec<TaskOutputs>, UserError> {
    if references.is_gone(job) {
        return Err(UserError::new(format!(
            "the files of job {job} have been deleted, or have expired"
        )));
    }
    let latest = |kind| -> BTreeMap<u32, &Reference> {
        let of_job = references.wanted(kind).filter(|reference| reference.from.job == job);
        of_job.map(|reference| (reference.from.task, reference)).collect()
    };
    let mut outputs = latest(BundleKind::Outputs);
    let mut checkpoints = latest(BundleKind::Checkpoint);
    checkpoints.retain(|_, reference| !reference.bundle.is_empty());
    // What an earlier attempt has stored must not pass for the outputs that are still on a node.
    let mut unstored = references.unstored_outputs(job);
    unstored.retain(|task, attempt| outputs.get(task).is_none_or(|stored| stored.from < *attempt));
    outputs.retain(|task, _| !unstored.contains_key(task));
    let mut listed: BTreeSet<u32> = outputs.keys().chain(checkpoints.keys()).copied().collect();
    listed.extend(notes.keys().chain(unstored.keys()));

    let stages: Vec<_> = (0..=spec.last_stage()).map(|stage| spec.roles_of_stage(stage)).collect();
    let mut tasks = Vec::new();
    for task in listed {
        let position = (0..spec.roles.len()).rfind(|role| spec.first_task_of(*role) <= task);
        let Some(position) = position else { continue };
        let role = &spec.roles[position];
        let index = task - spec.first_task_of(position);
        let last_stage = stages.iter().rposition(|roles| roles.contains(&position));
        let is_lead = spec.lead.as_ref() == Some(&role.name);
        let of_task = TaskOutputs {
            task,
            role: role.name.clone(),
            index,
            folder: spec.array.is_some().then(|| index.to_string()),
            bundle: outputs.get(&task).map(|reference| reference.bundle),
            checkpoint: checkpoints.get(&task).map(|reference| reference.bundle),
            has_unstored_outputs: unstored.contains_key(&task),
            notes: notes.remove(&task).unwrap_or_default(),
        };
        tasks.push((Reverse((last_stage, is_lead, !role.auxiliary)), of_task));
    }
    tasks.sort_by_key(|(rank, _)| *rank);
    Ok(tasks.into_iter().map(|(_, outputs)| outputs).collect())
}

/// List a job's outputs
///
/// A task's outputs are those of its latest attempt that left any. Where several tasks have the same
/// path, the first in this list counts. A bundle's chunks, joined in order, are a tar archive.
#[utoipa::path(
    get, path = "/jobs/{id}/outputs", operation_id = "list_outputs", params(("id" = u64, Path)),
    responses((status = 200, body = Vec<TaskOutputs>), (status = 404, body = UserError))
)]
pub(crate) async fn list(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Json<Vec<TaskOutputs>>, ApiError> {
    let job = id?.0;
    let accepted = accepted_job(&services, job).await?;
    caller.require_job_owner(job, &accepted.user.name, "fetch this job's outputs")?;
    let mut attempts = ended_attempts(&services, job, 0..=u32::MAX).await?;
    attempts.retain(|attempt| attempt.stop != Some(Stop::Superseded));
    attempts.sort_by_key(|attempt| attempt.id);
    let mut notes: BTreeMap<_, _> = attempts
        .into_iter()
        .filter_map(|attempt| Some((attempt.id.task, attempt.saved?.notes)))
        .collect();
    notes.retain(|_, notes| !notes.is_empty());
    let references =
        services.references.find(&accepted.user.name, Some(job)).await.map_err(ApiError::outage)?;
    of_job(&references, job, &accepted.spec, notes).map(Json).map_err(ApiError::not_found)
}

/// One task's outputs, as a tar archive.
pub(crate) async fn archive(
    State(services): Shared,
    caller: Caller,
    path: Result<Path<(JobId, u32)>, PathRejection>,
) -> Result<Body, ApiError> {
    let Path((job, task)) = path?;
    let owner = require_own(&services, &caller, job, "fetch this job's outputs").await?;
    let access_revoked = caller.access_revoked(&services);
    let Json(all) = list(State(services.clone()), caller, Ok(Path(job))).await?;
    let bundle =
        all.into_iter().find(|outputs| outputs.task == task).and_then(|outputs| outputs.bundle);
    let bundle = bundle.ok_or_else(|| {
        ApiError::not_found(UserError::new(format!("task {task} of job {job} has left no outputs")))
    })?;
    let read = move |digest| {
        let services = services.clone();
        let owner = owner.clone();
        async move {
            services.store.get(&owner, digest).await?.context("the store has lost a part of them")
        }
    };
    let manifest = bundle.read_manifest(&read(bundle.manifest).await.map_err(ApiError::outage)?)?;
    let chunks = stream::iter(manifest.0).then(move |(digest, _)| read(digest));
    Ok(Body::from_stream(chunks.take_until(access_revoked)))
}
