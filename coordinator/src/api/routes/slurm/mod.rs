//! The routes that only Slurm's commands use. This file changes jobs.
//!
//! - `listing`: jobs, for `squeue`, `sacct` and `scontrol`.
//! - `cluster`: partitions, nodes and accounts.

pub(crate) mod cluster;
pub(crate) mod listing;

use axum::{
    Json,
    extract::{Path, State, rejection::JsonRejection},
    http::StatusCode,
};
use remuda_common::{api::slurm::TaskSelection, job::array::Array};

use super::jobs::{JobPath, require_own};
use crate::api::{ApiError, Shared, server::access::Caller};

pub(crate) async fn cancel_tasks(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    body: Result<Json<Array>, JsonRejection>,
) -> Result<StatusCode, ApiError> {
    let Path(job) = id?;
    let Json(tasks) = body?;
    caller.audit_note.set_detail_from(&tasks);
    require_own(&services, &caller, job, "cancel this job").await?;
    services.leader.cancel_tasks(job, tasks, caller.name().clone()).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn requeue(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    body: Result<Json<TaskSelection>, JsonRejection>,
) -> Result<StatusCode, ApiError> {
    let Path(job) = id?;
    let Json(selection) = body?;
    caller.audit_note.set_detail_from(&selection);
    require_own(&services, &caller, job, "change this job").await?;
    services.leader.requeue_job(job, selection.tasks).await?;
    Ok(StatusCode::NO_CONTENT)
}
