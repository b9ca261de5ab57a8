//! Updating, holding and releasing a job.

use axum::{
    Json,
    extract::{Path, State, rejection::JsonRejection},
};
use remuda_common::{
    api::{job_updates::JobUpdate, jobs::JobView},
    base::{
        error::{ErrorCode, UserError},
        ids::JobId,
    },
};

use super::{JobPath, require_own, view};
use crate::api::{
    ApiError, Services, Shared,
    server::access::{Caller, identity_for_scheduling},
};

/// Checks that the caller may change a job, and brings the groups of the job's user up to date,
/// since they decide which classes the job may be in.
async fn prepare_change(services: &Services, caller: &Caller, job: JobId) -> Result<(), ApiError> {
    let owner = require_own(services, caller, job, "change this job").await?;
    if services.leader.accounts().user(&owner).is_some() {
        identity_for_scheduling(services, &owner).await?;
    }
    Ok(())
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
    caller.audit_note.set_detail_from(&update);
    let Path(job) = id?;
    prepare_change(&services, &caller, job).await?;
    services.leader.update_job(job, update, caller.is_operator()).await?;
    Ok(Json(view(&services, &caller, job).await?))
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
    let Path(job) = id?;
    prepare_change(&services, &caller, job).await?;
    services.leader.hold_job(job, caller.name().clone()).await?;
    Ok(Json(view(&services, &caller, job).await?))
}

/// Release a job that is held
#[utoipa::path(post, path = "/jobs/{id}/release", params(("id" = u64, Path)), responses((status = 200, body = JobView), (status = 400, body = UserError)))]
pub(crate) async fn release(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Json<JobView>, ApiError> {
    let Path(job) = id?;
    let stray = services.leader.read(move |cluster| cluster.agents().node_of_stray(job).cloned());
    if let Some(node) = stray.await? {
        let error = UserError::new(format!(
            "job {job} began after the backup that was restored, and still runs on {node}"
        ))
        .code(ErrorCode::Conflict);
        return Err(error.hint("let that end, or cancel it").into());
    }
    prepare_change(&services, &caller, job).await?;
    services.leader.release_job(job, caller.is_operator()).await?;
    Ok(Json(view(&services, &caller, job).await?))
}
