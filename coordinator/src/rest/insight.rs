//! Why a job waits, and the history that a simulation replays.

use anyhow::Context;
use axum::{
    Json,
    extract::{Query, State, rejection::QueryRejection},
};
use remuda_common::{
    api::{HistoryQuery, JOBS_PER_PAGE, JobState, PastJob},
    ids::JobId,
    mistake::Mistake,
    why::Why,
};
use remuda_scheduler::Job;
use tokio::sync::Semaphore;

use super::{
    ApiError, Shared,
    access::Caller,
    jobs::{JobPath, find},
};

/// Each forecast has its own copy of the scheduler.
static FORECASTS: Semaphore = Semaphore::const_new(2);

/// Explain why a job waits, and forecast its start
#[utoipa::path(
    get, path = "/jobs/{id}/why", params(("id" = u64, Path)),
    responses((status = 200, body = Why), (status = 404, body = Mistake))
)]
pub(super) async fn why(
    State(services): Shared,
    _: Caller,
    id: JobPath,
) -> Result<Json<Why>, ApiError> {
    let id = id?.0;
    loop {
        let (plain, _) =
            find(&services, id, |job, summary| job.why_not_waiting(summary(job).reason)).await?;
        if plain.state != JobState::Pending {
            return Ok(Json(plain));
        }
        let turn = FORECASTS.acquire().await.context("forecasts have stopped")?;
        let (copy, now) = (
            services.leader.read(|cluster| cluster.scheduler.clone()).await?,
            services.clock.now(),
        );
        let work = tokio::task::spawn_blocking(move || (copy.why(now, id), turn).0);
        // Without an answer, it has just gone into history.
        if let Some(why) = work.await.context("the forecast failed")? {
            return Ok(Json(why));
        }
    }
}

/// List everyone's finished jobs, with what a simulation needs
///
/// In pages, by id. An empty page is the last.
#[utoipa::path(get, path = "/history", params(HistoryQuery), responses((status = 200, body = Vec<PastJob>)))]
pub(super) async fn history(
    State(services): Shared,
    caller: Caller,
    query: Result<Query<HistoryQuery>, QueryRejection>,
) -> Result<Json<Vec<PastJob>>, ApiError> {
    caller.require_admin("read everyone's history")?;
    let Query(HistoryQuery { within_s, after }) = query?;
    let (mut after, now) = (JobId(after.unwrap_or(0)), services.clock.now());
    loop {
        let mut page = services.history.jobs(None, after, JOBS_PER_PAGE, past).await?;
        let Some(last) = page.last() else { return Ok(Json(page)) };
        after = last.id;
        page.retain(|job| job.submitted_at + within_s >= now);
        if !page.is_empty() {
            return Ok(Json(page));
        }
    }
}

fn past(job: Job) -> PastJob {
    let mut spec = job.accepted.spec.clone();
    for (position, role) in spec.roles.iter_mut().enumerate() {
        let tasks =
            job.attempts.iter().filter(|attempt| attempt.grant.role == position).count() as u32;
        (role.replicas, role.max_replicas) = (tasks.max(role.replicas), None);
        (role.env, role.mounts) = Default::default();
    }
    let ran =
        job.started_at().zip(job.finish.as_ref()).map(|(start, finish)| finish.at.since(start));
    let run_ms = ran.map(|ran| ran.as_millis().try_into().unwrap_or(u64::MAX));
    PastJob {
        id: job.id,
        user: job.accepted.user.name.clone(),
        spec,
        submitted_at: job.submitted_at,
        run_ms,
    }
}
