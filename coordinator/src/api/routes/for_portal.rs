//! Reads that only the portal needs, each no larger than a page.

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

pub(crate) async fn search(
    State(services): Shared,
    search: Result<Query<JobSearch>, QueryRejection>,
) -> Result<Json<Vec<JobSummary>>, ApiError> {
    let Query(search) = search?;
    let now = services.clock.now();
    let wanted = search.clone();
    let limit = search.limit.into();
    let live = services.leader.read(move |cluster| {
        let mut viewer = cluster.scheduler().viewer(now);
        let jobs = cluster.scheduler().state().jobs_before(wanted.end());
        jobs.filter(|job| search::matches(&wanted, job))
            .take(limit)
            .map(|job| viewer.brief(job))
            .collect::<Vec<_>>()
    });
    let live = live.await?;
    let past = services.history.search(search).await?;
    let all: BTreeMap<_, _> = live.into_iter().chain(past).map(|job| (job.id, job)).collect();
    Ok(Json(all.into_values().rev().take(limit).collect()))
}

fn outcome(attempt: &Attempt) -> String {
    let how = match &attempt.exit {
        None if attempt.started_at.is_some() => "running".to_owned(),
        None => "starting".to_owned(),
        &Some(Exit::Finished { code, signal }) => Ending::Exited { code, signal }.to_string(),
        Some(Exit::OutOfMemory { .. }) => "ran out of memory".to_owned(),
        Some(Exit::OverGpuMemory { .. }) => "took more than its part of a GPU".to_owned(),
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
        (Some(Exit::Finished { .. }), Some(Stop::End(_))) | (_, None) => how,
        (Some(Exit::Interrupted { .. }), Some(stop @ Stop::End(_))) => {
            format!("stopped, as its job has ended: {stop}")
        }
        (_, Some(stop)) => format!("{how}; {stop}"),
    }
}

pub(crate) async fn attempts(
    State(services): Shared,
    id: JobPath,
    query: Result<Query<TaskQuery>, QueryRejection>,
) -> Result<Json<Vec<AttemptView>>, ApiError> {
    let job = id?.0;
    let task = query?.task;
    let latest = find(&services, job, move |job, _| job.latest_attempt(task).cloned()).await?;
    let all = latest.into_iter().chain(ended_attempts(&services, job, task..=task).await?);
    let all: BTreeMap<_, _> = all.map(|attempt| (attempt.id.number, attempt)).collect();
    let view = |attempt: Attempt| AttemptView {
        number: attempt.id.number,
        started_at: attempt.started_at,
        outcome: outcome(&attempt),
        node: attempt.grant.node,
    };
    Ok(Json(all.into_values().map(view).collect()))
}

pub(crate) async fn usage(
    State(services): Shared,
    id: JobPath,
    query: Result<Query<TaskQuery>, QueryRejection>,
) -> Result<Json<Vec<TaskHistory>>, ApiError> {
    let job = id?.0;
    let task = query?.task;
    let read = services
        .leader
        .read(move |cluster| cluster.usage_history().of_job(job, task..=task, TASKS_PER_PAGE));
    Ok(Json(read.await?))
}

pub(crate) async fn node(
    State(services): Shared,
    name: Result<Path<NodeName>, PathRejection>,
) -> Result<Json<NodeDetail>, ApiError> {
    let node = find_node(&services, &name?.0).await?;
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
