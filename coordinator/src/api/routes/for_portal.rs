//! The read-only routes that only the portal uses. Each returns no more than one page shows.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
};
use remuda_common::{
    api::{
        jobs::{JobSummary, TASKS_PER_PAGE},
        monitoring::TaskHistory,
        portal::{AttemptView, JobSearch, NodeDetail, TaskQuery},
    },
    auth::users::{TokenKind, TokenRequest, User},
    base::{ids::NodeName, units::Seconds},
    job::ending::{Ending, Exit},
};
use remuda_scheduler::{Attempt, Stop};

use super::{
    jobs::{JobPath, ended_attempts, find},
    nodes::find_node,
};
use crate::{
    api::{ApiError, Shared, server::access::Caller},
    history::search,
};

const SESSION_NOTE: &str = "the portal";
pub const SESSION_LIFETIME: Seconds = Seconds::days(7);

/// The request for the token of one browser session.
pub fn session_request() -> TokenRequest {
    let ttl = Some(SESSION_LIFETIME);
    let note = Some(SESSION_NOTE.to_owned());
    TokenRequest { kind: TokenKind::User, user: None, ttl, note }
}

pub(crate) async fn me(caller: Caller) -> Json<User> {
    Json(caller.user)
}

/// Finds jobs, unfinished or archived, with the newest first.
pub(crate) async fn search(
    State(services): Shared,
    search: Result<Query<JobSearch>, QueryRejection>,
) -> Result<Json<Vec<JobSummary>>, ApiError> {
    let Query(search) = search?;
    let now = services.clock.now();
    let filter = search.clone();
    let limit = search.limit.into();
    let live = services.leader.read(move |cluster| {
        let mut viewer = cluster.scheduler().viewer(now);
        let jobs = cluster.scheduler().state().jobs_before(filter.end());
        jobs.filter(|job| search::matches(&filter, job))
            .take(limit)
            .map(|job| viewer.brief(job))
            .collect::<Vec<_>>()
    });
    let live = live.await?;
    // The leader is asked first, because a job leaves the leader only once the history has it.
    let archived = services.history.search(search).await?;
    let all: BTreeMap<_, _> = live.into_iter().chain(archived).map(|job| (job.id, job)).collect();
    Ok(Json(all.into_values().rev().take(limit).collect()))
}

/// How an attempt has ended, and why it was stopped, in words.
fn outcome(attempt: &Attempt) -> String {
    let exit = match &attempt.exit {
        None if attempt.started_at.is_some() => "running".to_owned(),
        None => "starting".to_owned(),
        &Some(Exit::Finished { code, signal }) => Ending::Exited { code, signal }.to_string(),
        Some(Exit::OutOfMemory { .. }) => "ran out of memory".to_owned(),
        Some(Exit::OverGpuMemory { .. }) => "took more than its part of a GPU".to_owned(),
        Some(Exit::OverScratch { excess }) => format!("stopped for {excess}"),
        Some(Exit::Interrupted { .. }) => "stopped".to_owned(),
        Some(Exit::AskedToRequeue) => "asked to be requeued".to_owned(),
        Some(Exit::NodeLost) => "lost with its node".to_owned(),
        Some(Exit::OutputsLost { detail }) => format!("could not save its outputs: {detail}"),
        Some(
            Exit::ImageMissing { detail }
            | Exit::CannotStart { detail, .. }
            | Exit::StagingFailed { detail }
            | Exit::NodeFault { detail, .. },
        ) => format!("could not start: {detail}"),
    };
    match (&attempt.exit, &attempt.stop) {
        (Some(Exit::Finished { .. }), Some(Stop::End(_))) | (_, None) => exit,
        (Some(Exit::Interrupted { .. }), Some(stop @ Stop::End(_))) => {
            format!("stopped, as its job has ended: {stop}")
        }
        (_, Some(stop)) => format!("{exit}; {stop}"),
    }
}

/// Every attempt of one task.
pub(crate) async fn attempts(
    State(services): Shared,
    id: JobPath,
    query: Result<Query<TaskQuery>, QueryRejection>,
) -> Result<Json<Vec<AttemptView>>, ApiError> {
    let Path(job) = id?;
    let task = query?.task;
    let latest = find(&services, job, move |job, _| job.latest_attempt(task).cloned()).await?;
    let ended = ended_attempts(&services, job, task..=task).await?;
    // An attempt may be in both, or be listed twice.
    let all: BTreeMap<_, _> =
        latest.into_iter().chain(ended).map(|attempt| (attempt.id.number, attempt)).collect();
    let view = |attempt: Attempt| AttemptView {
        number: attempt.id.number,
        started_at: attempt.started_at,
        outcome: outcome(&attempt),
        node: attempt.grant.node,
    };
    Ok(Json(all.into_values().map(view).collect()))
}

/// The recent samples of one task's resource usage.
pub(crate) async fn usage(
    State(services): Shared,
    id: JobPath,
    query: Result<Query<TaskQuery>, QueryRejection>,
) -> Result<Json<Vec<TaskHistory>>, ApiError> {
    let Path(job) = id?;
    let task = query?.task;
    let read = services
        .leader
        .read(move |cluster| cluster.usage_history().of_job(job, task..=task, TASKS_PER_PAGE));
    Ok(Json(read.await?))
}

/// One node, with its GPUs, its jobs and its latest readings.
pub(crate) async fn node(
    State(services): Shared,
    name: Result<Path<NodeName>, PathRejection>,
) -> Result<Json<NodeDetail>, ApiError> {
    let Path(name) = name?;
    let node = find_node(&services, &name).await?;
    let detail = services.leader.read(move |cluster| {
        let scheduler = cluster.scheduler();
        let jobs = node.jobs.iter().filter_map(|job| Some(scheduler.state().job(*job)?.summary()));
        NodeDetail {
            gpus: scheduler.gpus_of(&node.name),
            jobs: jobs.collect(),
            readings: scheduler.readings(&node.name),
            node,
        }
    });
    Ok(Json(detail.await?))
}
