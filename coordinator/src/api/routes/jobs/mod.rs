//! The routes about jobs. This file lists, shows, watches and cancels them.
//!
//! - `submission`, `validate`, `retry`: submitting a job, dry runs, and running a job again.
//! - `updates`: updating, holding and releasing.
//! - `explain`: why a job waits, its trace, and the history that a simulation replays.
//! - `logs`, `outputs`, `sessions`: a job's log, its files, and terminals in its tasks.
//! - `lookup`: finds a job with the leader or in history.

pub(crate) mod explain;
pub(crate) mod logs;
mod lookup;
pub(crate) mod outputs;
pub(crate) mod results;
pub(crate) mod retry;
pub(crate) mod sessions;
pub(crate) mod submission;
pub(crate) mod updates;
pub(crate) mod validate;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use axum::{
    Json,
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use remuda_common::{
    api::{
        job_updates::CancelQuery,
        jobs::{JOBS_PER_PAGE, JobFilter, JobSummary, JobView, TaskPage},
    },
    base::{error::UserError, ids::JobId},
};
use remuda_scheduler::Job;

pub(crate) use self::lookup::{accepted_job, ended_attempts, find, require_own};
use self::lookup::{view, view_and_watch};
use crate::{
    api::{ApiError, Shared, server::access::Caller},
    leader::JobChange,
};

/// A watched job is sent at least this often. Why a job waits can change with no event of its own,
/// and the repeat also shows the client that the stream is alive.
const REPEAT_AFTER: Duration = Duration::from_secs(2);
/// A watched array is sent at most this often, because a large array changes in every round.
const MIN_ARRAY_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) type JobPath = Result<Path<JobId>, PathRejection>;

/// List jobs, by id
#[utoipa::path(
    get, path = "/jobs", operation_id = "list_jobs", params(JobFilter),
    responses((status = 200, body = Vec<JobSummary>))
)]
pub(crate) async fn list(
    State(services): Shared,
    caller: Caller,
    filter: Result<Query<JobFilter>, QueryRejection>,
) -> Result<Json<Vec<JobSummary>>, ApiError> {
    let Query(JobFilter { all, finished, after, limit }) = filter?;
    // The jobs of an earlier user of the caller's name are not the caller's.
    let before_own = if all { 0 } else { caller.tenure.first_job.0.saturating_sub(1) };
    let after = JobId(after.unwrap_or(0).max(before_own));
    let limit = limit.unwrap_or(JOBS_PER_PAGE);
    if limit > JOBS_PER_PAGE {
        return Err(UserError::new(format!("a page holds at most {JOBS_PER_PAGE} jobs")).into());
    }
    let user = (!all).then(|| caller.name().clone());
    let owner = user.clone();
    let now = services.clock.now();
    let live = services.leader.read(move |cluster| {
        let mut viewer = cluster.scheduler().viewer(now);
        let state = cluster.scheduler().state();
        let is_wanted = |job: &&Job| finished || job.finish.is_none();
        let page: Vec<_> = match &owner {
            Some(owner) => state.jobs_of(owner, after).filter(is_wanted).take(limit).collect(),
            None => state.jobs_after(after).filter(is_wanted).take(limit).collect(),
        };
        page.into_iter().map(|job| (job.id, viewer.summary(job))).collect()
    });
    let mut jobs: BTreeMap<JobId, JobSummary> = live.await?;
    if finished {
        let past = services.history.jobs(user, after, limit, |job| (job.id, job.summary()));
        jobs.extend(past.await?);
    }
    Ok(Json(jobs.into_values().take(limit).collect()))
}

/// Show a job
#[utoipa::path(
    get, path = "/jobs/{id}", params(("id" = u64, Path), TaskPage),
    responses((status = 200, body = JobView), (status = 404, body = UserError))
)]
pub(crate) async fn show(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    page: Result<Query<TaskPage>, QueryRejection>,
) -> Result<Json<JobView>, ApiError> {
    let (job, _) = view_and_watch(&services, &caller, id?.0, Some(page?.from)).await?;
    Ok(Json(job))
}

/// What the stream of a watched job does next.
enum WatchStep {
    Send(Box<JobView>, JobChange),
    Wait { change: JobChange, min_delay: Duration },
    End,
}

/// Watch a job
///
/// The response has one line of JSON at once, then one at each change and at least every few seconds,
/// until the job ends. An array's tasks are left out.
#[utoipa::path(
    get, path = "/jobs/{id}/watch", params(("id" = u64, Path)),
    responses((status = 200, body = JobView, content_type = "application/x-ndjson"))
)]
pub(crate) async fn watch(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Response, ApiError> {
    let Path(id) = id?;
    let access_revoked = caller.access_revoked(&services);
    let (job, change) = view_and_watch(&services, &caller, id, None).await?;
    let lines = stream::try_unfold(WatchStep::Send(job.into(), change), move |step| {
        let services = services.clone();
        let caller = caller.clone();
        async move {
            let (job, change) = match step {
                WatchStep::Send(job, change) => (*job, change),
                WatchStep::Wait { mut change, min_delay } => {
                    if !min_delay.is_zero() {
                        tokio::time::sleep(min_delay).await;
                    }
                    tokio::select! {
                        () = change.wait() => {}
                        () = tokio::time::sleep(REPEAT_AFTER) => {}
                    }
                    view_and_watch(&services, &caller, id, None).await?
                }
                WatchStep::End => return Ok::<_, ApiError>(None),
            };
            let line = serde_json::to_string(&job).context("cannot encode a job")? + "\n";
            let next = if job.summary.state.is_final() {
                WatchStep::End
            } else if job.summary.array.is_some() {
                WatchStep::Wait { change, min_delay: MIN_ARRAY_INTERVAL }
            } else {
                WatchStep::Wait { change, min_delay: Duration::ZERO }
            };
            Ok(Some((line, next)))
        }
    });
    let body = Body::from_stream(lines.take_until(access_revoked));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

/// Cancel a job
///
/// The job's tasks get SIGTERM, then SIGKILL after its grace period. Cancelling again changes nothing.
#[utoipa::path(
    post, path = "/jobs/{id}/cancel", params(("id" = u64, Path), CancelQuery),
    responses(
        (status = 200, body = JobView),
        (status = 204, description = "The job began after the backup that was restored, and is being stopped."),
        (status = 403, body = UserError),
    )
)]
pub(crate) async fn cancel(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    query: Result<Query<CancelQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let job = id?.0;
    let kill = query?.kill;
    let ownership = require_own(&services, &caller, job, "cancel this job").await;
    // A job that began after the restored backup is unknown, and only an operator may stop it.
    if ownership.is_ok() || caller.is_operator() {
        let strays = services.leader.stop_strays(job).await?;
        if strays > 0 && ownership.is_err() {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
    }
    ownership?;
    services.leader.cancel_job(job, caller.name().clone(), kill).await?;
    Ok(Json(view(&services, &caller, job).await?).into_response())
}
