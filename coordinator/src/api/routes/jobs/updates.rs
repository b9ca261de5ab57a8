//! Updating, holding and releasing a job.

use axum::{
    Json,
    extract::{Path, State, rejection::JsonRejection},
};
use remuda_common::{
    api::{job_updates::JobUpdate, jobs::JobView},
    base::{error::UserError, ids::JobId, time::Timestamp},
};
use remuda_scheduler::Scheduler;

use super::{JobPath, require_own, view};
use crate::{
    Services,
    api::{
        ApiError, Shared,
        server::access::{Caller, for_classes},
    },
};

async fn change(
    services: &Services,
    caller: &Caller,
    id: JobPath,
    step: impl FnOnce(&mut Scheduler, Timestamp, JobId) -> Result<(), UserError> + Send + 'static,
) -> Result<Json<JobView>, ApiError> {
    let job = id?.0;
    let owner = require_own(services, caller, job, "change this job").await?;
    if services.leader.accounts().user(&owner).is_some() {
        for_classes(services, &owner).await?;
    }
    services
        .leader
        .change(move |cluster, now| cluster.amend(now, job, |scheduler| step(scheduler, now, job)))
        .await??;
    Ok(Json(view(services, caller, job, None).await?.0))
}

/// Change a job's priority, time limit or class
///
/// Tasks that run keep their nodes and GPUs.
#[utoipa::path(
    post, path = "/jobs/{id}/update", params(("id" = u64, Path)), request_body = JobUpdate,
    responses((status = 200, body = JobView), (status = 400, body = UserError))
)]
pub(crate) async fn update(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    body: Result<Json<JobUpdate>, JsonRejection>,
) -> Result<Json<JobView>, ApiError> {
    let Json(update) = body?;
    let is_operator = caller.is_operator();
    caller.remark.set_to(&update);
    change(&services, &caller, id, move |scheduler, now, job| {
        scheduler.update(now, job, update, is_operator)
    })
    .await
}

/// Hold a job
///
/// Tasks that run go on, and no other starts.
#[utoipa::path(post, path = "/jobs/{id}/hold", params(("id" = u64, Path)), responses((status = 200, body = JobView), (status = 400, body = UserError)))]
pub(crate) async fn hold(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Json<JobView>, ApiError> {
    let by = caller.name().clone();
    change(&services, &caller, id, |scheduler, now, job| scheduler.hold(now, job, by)).await
}

/// Release a job that is held
#[utoipa::path(post, path = "/jobs/{id}/release", params(("id" = u64, Path)), responses((status = 200, body = JobView), (status = 400, body = UserError)))]
pub(crate) async fn release(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Json<JobView>, ApiError> {
    let is_operator = caller.is_operator();
    let Path(job) = id?;
    if let Some(node) =
        services.leader.read(move |cluster| cluster.agents.node_of_stray(job).cloned()).await?
    {
        let error = UserError::new(format!(
            "job {job} began after the backup that was restored, and still runs on {node}"
        ));
        return Err(error.hint("let that end, or cancel it").into());
    }
    let id = Ok(Path(job));
    change(&services, &caller, id, move |scheduler, now, job| {
        scheduler.release(now, job, is_operator)
    })
    .await
}
