//! Why a job waits, and the history that a simulation replays.

use anyhow::Context;
use axum::{
    Json,
    extract::{Query, State, rejection::QueryRejection},
};
use remuda_common::{
    api::{
        explanation::Explanation,
        jobs::{HistoryQuery, JOBS_PER_PAGE, PastJob, TraceLine},
    },
    base::{error::UserError, ids::JobId, time::Timestamp},
};
use remuda_scheduler::{Job, Scheduler};
use tokio::sync::Semaphore;

use super::{JobPath, find, require_own};

use crate::{
    api::{ApiError, Services, Shared, server::access::Caller},
    util::low_priority,
};

/// Limits the forecasts that run at once, since each holds its own copy of the scheduler.
static FORECASTS: Semaphore = Semaphore::const_new(2);

/// Runs slow `work` on a copy of the scheduler, so that the leader does not wait for it.
pub(crate) async fn on_a_copy<T: Send + 'static>(
    services: &Services,
    work: impl FnOnce(Scheduler, Timestamp) -> T + Send + 'static,
) -> Result<T, ApiError> {
    let permit = FORECASTS.acquire().await.context("forecasts have stopped")?;
    let copy = services.leader.read(|cluster| cluster.scheduler().clone()).await?;
    let now = services.clock.now();
    let result = low_priority::run(move || {
        // The thread holds the permit, because it runs on even if the client hangs up.
        let _permit = permit;
        work(copy, now)
    });
    Ok(result.await.context("the forecast failed")?)
}

/// Explain why a job waits, and forecast its start
#[utoipa::path(
    get, path = "/jobs/{id}/why", params(("id" = u64, Path)),
    responses((status = 200, body = Explanation), (status = 404, body = UserError))
)]
pub(crate) async fn why(
    State(services): Shared,
    _: Caller,
    id: JobPath,
) -> Result<Json<Explanation>, ApiError> {
    let id = id?.0;
    loop {
        let found = find(&services, id, |job, renderer| {
            let is_waiting = job.is_waiting();
            let not_waiting =
                (!is_waiting).then(|| job.why_not_waiting(renderer.summary(job).reason));
            (not_waiting, renderer.is_costly_to_copy())
        });
        let (not_waiting, is_costly_to_copy) = found.await?;
        if let Some(explanation) = not_waiting {
            return Ok(Json(explanation));
        }
        let why = if is_costly_to_copy {
            // On a large cluster, all callers share one forecast of every job's start.
            let shared = services.clone();
            let starts = services
                .forecast
                .get((), async move { on_a_copy(&shared, Scheduler::starts).await });
            let starts = starts.await?;
            let now = services.clock.now();
            services.leader.explain_job(id, now, starts).await?
        } else {
            on_a_copy(&services, move |copy, now| copy.why(now, id)).await?
        };
        // With no answer, the job has just moved to history, so it is looked up again.
        if let Some(why) = why {
            return Ok(Json(why));
        }
    }
}

/// Read a job's trace
///
/// Only a job with `trace` records its steps. The calls of a webhook are in every job's trace.
#[utoipa::path(get, path = "/jobs/{id}/trace", params(("id" = u64, Path)), responses((status = 200, body = Vec<TraceLine>), (status = 404, body = UserError)))]
pub(crate) async fn trace(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<Json<Vec<TraceLine>>, ApiError> {
    let job = id?.0;
    require_own(&services, &caller, job, "read this job's trace").await?;
    Ok(Json(services.traces.read(job).await.map_err(ApiError::outage)?))
}

/// List everyone's finished jobs, with what a simulation needs
///
/// The jobs come in pages, by id. An empty page is the last.
#[utoipa::path(get, path = "/history", params(HistoryQuery), responses((status = 200, body = Vec<PastJob>)))]
pub(crate) async fn history(
    State(services): Shared,
    query: Result<Query<HistoryQuery>, QueryRejection>,
) -> Result<Json<Vec<PastJob>>, ApiError> {
    let Query(HistoryQuery { within_s, after }) = query?;
    let mut after = JobId(after.unwrap_or(0));
    let now = services.clock.now();
    loop {
        let mut page = services.history.jobs(None, after, JOBS_PER_PAGE, past_job).await?;
        let Some(last) = page.last() else { return Ok(Json(page)) };
        after = last.id;
        page.retain(|job| job.submitted_at + within_s >= now);
        if !page.is_empty() {
            return Ok(Json(page));
        }
    }
}

/// A finished job as a simulation needs it: at the size that it ran with, and with nothing private.
fn past_job(job: Job) -> PastJob {
    let mut spec = job.accepted.spec.clone();
    for (position, role) in spec.roles.iter_mut().enumerate() {
        let tasks = job.attempts().filter(|attempt| attempt.grant.role == position).count() as u32;
        role.replicas = tasks.max(role.replicas);
        role.max_replicas = None;
        role.elastic = false;
        role.env.clear();
        role.mounts.clear();
    }
    // A simulation has no use for these fields, and they point to the user's files and to other jobs.
    spec.files = Default::default();
    spec.secrets.clear();
    spec.after = Default::default();
    spec.webhook = None;
    if let Some((array, counts)) = spec.array.as_mut().zip(job.array_counts()) {
        array.truncate(counts.begun);
    }
    let ran = job.started_at.zip(job.finish.as_ref()).map(|(start, finish)| finish.at.since(start));
    let run_ms = if job.is_array() {
        job.mean_task_ms()
    } else {
        ran.map(|ran| ran.as_millis().try_into().unwrap_or(u64::MAX))
    };
    PastJob {
        id: job.id,
        user: job.accepted.user.name.clone(),
        spec,
        submitted_at: job.submitted_at,
        run_ms,
    }
}
