//! Live and recent usage, events, and the page for Prometheus.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Query, State, rejection::QueryRejection},
    http::header::CONTENT_TYPE,
    response::IntoResponse,
};
use remuda_common::{
    api::{
        jobs::{TASKS_PER_PAGE, TaskPage},
        monitoring::{
            EVENTS_PER_PAGE, EventFilter, LoggedEvent, PoolFilter, PoolHistory, RunningTask,
            TaskFilter, TaskHistory,
        },
    },
    base::{
        error::UserError,
        ids::{JobId, NodeName},
        metrics_page,
        units::Seconds,
    },
};

use super::{
    jobs::{JobPath, find},
    nodes::find_node,
};
use crate::api::{ApiError, Services, Shared, server::access::Caller};

/// Fails with a 404 if a filter names a node or a job that does not exist.
async fn require_known(
    services: &Services,
    node: Option<NodeName>,
    job: Option<JobId>,
) -> Result<(), ApiError> {
    if let Some(name) = node {
        find_node(services, &name).await?;
    }
    if let Some(job) = job {
        find(services, job, |_, _| ()).await?;
    }
    Ok(())
}

/// List the running tasks, with what each holds and uses now
#[utoipa::path(get, path = "/tasks", params(TaskFilter), responses((status = 200, body = Vec<RunningTask>)))]
pub(crate) async fn tasks(
    State(services): Shared,
    _: Caller,
    filter: Result<Query<TaskFilter>, QueryRejection>,
) -> Result<Json<Vec<RunningTask>>, ApiError> {
    let Query(TaskFilter { job, user, node }) = filter?;
    require_known(&services, node.clone(), job).await?;
    let is_wanted = move |task: &RunningTask| {
        job.is_none_or(|job| job == task.job)
            && user.as_ref().is_none_or(|user| *user == task.user)
            && node.as_ref().is_none_or(|node| *node == task.node)
    };
    let mut tasks: Vec<_> = services
        .leader
        .read(|cluster| cluster.scheduler().running_tasks().filter(is_wanted).collect())
        .await?;
    tasks.sort_by_key(|task| (task.job, task.task));
    Ok(Json(tasks))
}

/// Show a job's usage over time
///
/// Up to 120 points for each attempt, and 1,024 attempts from the task `from` on.
#[utoipa::path(
    get, path = "/jobs/{id}/usage", params(("id" = u64, Path), TaskPage),
    responses((status = 200, body = Vec<TaskHistory>), (status = 404, body = UserError))
)]
pub(crate) async fn job_usage(
    State(services): Shared,
    _: Caller,
    id: JobPath,
    page: Result<Query<TaskPage>, QueryRejection>,
) -> Result<Json<Vec<TaskHistory>>, ApiError> {
    let job = id?.0;
    let from = page?.from;
    require_known(&services, None, Some(job)).await?;
    let usage = services
        .leader
        .read(move |cluster| cluster.usage_history().of_job(job, from..=u32::MAX, TASKS_PER_PAGE));
    Ok(Json(usage.await?))
}

/// Show the pools' usage over time
///
/// A point for every 15 seconds of the last day.
#[utoipa::path(get, path = "/pools/usage", params(PoolFilter), responses((status = 200, body = Vec<PoolHistory>), (status = 404, body = UserError)))]
pub(crate) async fn pool_usage(
    State(services): Shared,
    _: Caller,
    filter: Result<Query<PoolFilter>, QueryRejection>,
) -> Result<Json<Vec<PoolHistory>>, ApiError> {
    let Query(PoolFilter { pool, since }) = filter?;
    let since = since.unwrap_or(services.clock.now() - Seconds::minutes(60));
    let found = services.leader.read(move |cluster| match pool {
        Some(pool) if !cluster.scheduler().state().policy().pools.contains_key(&pool) => {
            Err(UserError::new(format!("there is no pool {pool}")))
        }
        _ => Ok(cluster.usage_history().of_pools(pool.as_ref(), since)),
    });
    Ok(Json(found.await?.map_err(ApiError::not_found)?))
}

/// List recent events of jobs and nodes, oldest first
#[utoipa::path(get, path = "/events", params(EventFilter), responses((status = 200, body = Vec<LoggedEvent>)))]
pub(crate) async fn events(
    State(services): Shared,
    _: Caller,
    filter: Result<Query<EventFilter>, QueryRejection>,
) -> Result<Json<Vec<Arc<LoggedEvent>>>, ApiError> {
    let Query(mut filter) = filter?;
    if *filter.limit.get_or_insert(EVENTS_PER_PAGE) > EVENTS_PER_PAGE {
        return Err(UserError::new(format!("a page holds at most {EVENTS_PER_PAGE} events")).into());
    }
    let found = services.events.find(&filter);
    if found.is_empty() && filter.after.is_none() {
        require_known(&services, filter.node, filter.job).await?;
    }
    Ok(Json(found))
}

pub(crate) async fn metrics(State(services): Shared) -> Result<impl IntoResponse, ApiError> {
    let silent_heads = services.peers.count_silent(&services.leader.roster());
    let text = services.metrics.text(silent_heads).await?;
    Ok(([(CONTENT_TYPE, metrics_page::CONTENT_TYPE)], text))
}
