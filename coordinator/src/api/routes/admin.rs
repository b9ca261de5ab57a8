//! Looking after a cluster: drains, labels, log levels, the audit log and backups.

use anyhow::Context;
use axum::{
    Json,
    body::Body,
    extract::{
        Path, Query, State,
        rejection::{JsonRejection, PathRejection, QueryRejection},
    },
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use futures_util::stream;
use remuda_common::{
    api::{
        audit::{AuditEntry, AuditFilter, ENTRIES_PER_PAGE},
        nodes::NodeView,
    },
    base::{
        error::{UserError, excerpt},
        ids::NodeName,
        time::Timestamp,
    },
    node::{
        gpu_fault::ResumeRequest,
        maintenance::{DrainRequest, LabelChanges, LogLevelRequest},
    },
    protocol::{agent::AgentCommand, subjects},
};
use remuda_scheduler::Scheduler;
use serde::Serialize;

use super::cluster::node;
use crate::{
    Services,
    api::{ApiError, Shared, server::access::Caller},
    history::audit,
    recovery::backup::saving,
};

type NodePath = Result<Path<NodeName>, PathRejection>;

async fn change<T: Serialize + Send + 'static>(
    services: &Services,
    caller: &Caller,
    name: NodePath,
    body: Result<Json<T>, JsonRejection>,
    step: impl FnOnce(&mut Scheduler, Timestamp, &NodeName, T) -> Result<(), UserError> + Send + 'static,
) -> Result<Json<NodeView>, ApiError> {
    let Path(name) = name?;
    let Json(body) = body?;
    caller.remark.set_to(&body);
    let own = node(services, name.clone()).await?.name;
    services
        .leader
        .change(move |cluster, now| {
            cluster.decide(now, |scheduler| step(scheduler, now, &own, body))
        })
        .await??;
    Ok(Json(node(services, name).await?))
}

/// Drain a node or one of its GPUs
///
/// It stops no job. Before its time, only jobs whose time limit ends by then start there.
#[utoipa::path(
    post,
    path = "/nodes/{name}/drain",
    params(("name" = String, Path)),
    request_body = DrainRequest,
    responses((status = 200, body = NodeView), (status = 404, body = UserError))
)]
pub(crate) async fn drain(
    State(services): Shared,
    caller: Caller,
    name: NodePath,
    body: Result<Json<DrainRequest>, JsonRejection>,
) -> Result<Json<NodeView>, ApiError> {
    let by = caller.name().clone();
    change(&services, &caller, name, body, |scheduler, now, node, request| {
        scheduler.drain(now, node, by, request)
    })
    .await
}

/// Put a node or one of its GPUs back into service
///
/// It ends drains and quarantines, and forgets GPUs that are missing. A whole node also loses its back-off.
#[utoipa::path(
    post,
    path = "/nodes/{name}/resume",
    params(("name" = String, Path)),
    request_body = ResumeRequest,
    responses((status = 200, body = NodeView), (status = 404, body = UserError))
)]
pub(crate) async fn resume(
    State(services): Shared,
    caller: Caller,
    name: NodePath,
    body: Result<Json<ResumeRequest>, JsonRejection>,
) -> Result<Json<NodeView>, ApiError> {
    change(&services, &caller, name, body, |scheduler, now, node, ResumeRequest { gpu }| {
        scheduler.resume(now, node, gpu.as_deref())
    })
    .await
}

/// Declare a silent node lost
///
/// Its jobs fare as they have chosen, at once, and those that would wait for it are requeued.
#[utoipa::path(
    post,
    path = "/nodes/{name}/lost",
    params(("name" = String, Path)),
    responses((status = 200, body = NodeView), (status = 404, body = UserError))
)]
pub(crate) async fn lost(
    State(services): Shared,
    name: NodePath,
) -> Result<Json<NodeView>, ApiError> {
    let name = node(&services, name?.0).await?.name;
    let own = name.clone();
    services
        .leader
        .change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.declare_lost(now, &own))
        })
        .await??;
    Ok(Json(node(&services, name).await?))
}

/// Change a node's labels
///
/// Null takes a label away. The changes override the node's own file.
#[utoipa::path(
    post,
    path = "/nodes/{name}/labels",
    params(("name" = String, Path)),
    request_body = std::collections::BTreeMap<String, Option<String>>,
    responses((status = 200, body = NodeView), (status = 404, body = UserError))
)]
pub(crate) async fn label(
    State(services): Shared,
    caller: Caller,
    name: NodePath,
    body: Result<Json<LabelChanges>, JsonRejection>,
) -> Result<Json<NodeView>, ApiError> {
    let stated =
        body.as_ref().map(|changes| serde_json::json!(changes.0).to_string()).unwrap_or_default();
    let view = change(&services, &caller, name, body, Scheduler::label).await;
    caller.remark.set(stated);
    view
}

/// Set how much the coordinator or an agent logs, until it restarts
#[utoipa::path(post, path = "/log-level", request_body = LogLevelRequest, responses((status = 204), (status = 503, body = UserError)))]
pub(crate) async fn log_level(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<LogLevelRequest>, JsonRejection>,
) -> Result<StatusCode, ApiError> {
    let Json(request) = body?;
    caller.remark.set_to(&request);
    let Some(name) = request.node else {
        let set = services.config.set_log_level.context("the coordinator has no log of its own")?;
        return set(request.level).map(|()| StatusCode::NO_CONTENT).map_err(ApiError::unavailable);
    };
    let name = node(&services, name).await?.name;
    let errand = serde_json::to_vec(&AgentCommand::SetLogLevel(request.level))
        .context("cannot encode an errand")?;
    match services.bus.client.request(subjects::ERRAND.of(&name), errand.into()).await {
        Ok(answer) if answer.payload.is_empty() => Ok(StatusCode::NO_CONTENT),
        Ok(answer) => {
            Err(ApiError::unavailable(excerpt(&String::from_utf8_lossy(&answer.payload), 400)))
        }
        Err(_) => Err(ApiError::unavailable(format!("{name} is not answering"))),
    }
}

/// List changes and refusals, oldest first
#[utoipa::path(get, path = "/audit", params(AuditFilter), responses((status = 200, body = Vec<AuditEntry>)))]
pub(crate) async fn audit(
    State(services): Shared,
    filter: Result<Query<AuditFilter>, QueryRejection>,
) -> Result<Json<Vec<AuditEntry>>, ApiError> {
    let Query(filter) = filter?;
    let limit = filter.limit.unwrap_or(100);
    if limit > ENTRIES_PER_PAGE {
        let error = UserError::new(format!("a page holds at most {ENTRIES_PER_PAGE} entries"));
        return Err(error.hint("go further back with `until`").into());
    }
    audit::copy_submissions(&services).await.map_err(ApiError::away)?;
    services.audit.find(&services.history, filter, limit).await.map(Json).map_err(ApiError::away)
}

/// Take a backup
///
/// It holds the cluster's keys. One that breaks off lacks its checksum, and is refused.
#[utoipa::path(get, path = "/backup", responses((status = 200, content_type = "application/octet-stream")))]
pub(crate) async fn backup(State(services): Shared) -> Result<impl IntoResponse, ApiError> {
    let mut pieces = saving::start(services);
    let first = pieces.recv().await.transpose().map_err(ApiError::away)?;
    let all = futures_util::StreamExt::chain(
        stream::iter(first.map(Ok)),
        stream::poll_fn(move |context| pieces.poll_recv(context)),
    );
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(all)))
}
