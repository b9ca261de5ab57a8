//! Listing nodes and GPUs, and draining, resuming and labelling them.

use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
};
use remuda_common::{
    api::nodes::{GpuView, NodeView},
    base::{error::UserError, ids::NodeName},
    node::{
        gpu_fault::ResumeRequest,
        maintenance::{DrainRequest, LabelChanges},
    },
};

use crate::api::{ApiError, Services, Shared, server::access::Caller};

type NodePath = Result<Path<NodeName>, PathRejection>;

/// A node's view, or a 404.
pub(crate) async fn find_node(services: &Services, name: &NodeName) -> Result<NodeView, ApiError> {
    let now = services.clock.now();
    let wanted = name.clone();
    let node = services.leader.read(move |cluster| cluster.node(now, &wanted)).await?;
    node.ok_or_else(|| {
        let error = UserError::new(format!("there is no node {name}"));
        ApiError::not_found(error.hint("`remuda nodes` lists them"))
    })
}

/// List the nodes
#[utoipa::path(get, path = "/nodes", responses((status = 200, body = Vec<NodeView>)))]
pub(crate) async fn nodes(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<NodeView>>, ApiError> {
    let now = services.clock.now();
    let nodes = services.leader.read_nodes(move |cluster, name| cluster.node(now, name)).await?;
    Ok(Json(nodes.into_iter().flatten().collect()))
}

/// List the GPUs
#[utoipa::path(get, path = "/gpus", responses((status = 200, body = Vec<GpuView>)))]
pub(crate) async fn gpus(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<GpuView>>, ApiError> {
    let gpus =
        services.leader.read_nodes(|cluster, name| cluster.scheduler().gpus_of(name)).await?;
    Ok(Json(gpus.into_iter().flatten().collect()))
}

/// Drain a node or one of its GPUs
///
/// A drain stops no job. Before a scheduled drain begins, a job starts there only if its time limit
/// ends by then.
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
    let Path(name) = name?;
    let Json(request) = body?;
    caller.audit_note.set_detail_from(&request);
    find_node(&services, &name).await?;
    services.leader.drain_node(name.clone(), caller.name().clone(), request).await?;
    Ok(Json(find_node(&services, &name).await?))
}

/// Put a node or one of its GPUs back into service
///
/// This ends drains and quarantines, and forgets GPUs that are missing. For a whole node, it also
/// ends the node's backoff.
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
    let Path(name) = name?;
    let Json(request) = body?;
    caller.audit_note.set_detail_from(&request);
    find_node(&services, &name).await?;
    services.leader.resume_node(name.clone(), request.gpu).await?;
    Ok(Json(find_node(&services, &name).await?))
}

/// Declare a silent node lost
///
/// Each job on the node is handled at once as its `on_node_loss` says. A job that would wait for
/// the node is requeued.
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
    let Path(name) = name?;
    find_node(&services, &name).await?;
    services.leader.declare_node_lost(name.clone()).await?;
    Ok(Json(find_node(&services, &name).await?))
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
    let Path(name) = name?;
    let Json(changes) = body?;
    // `set_detail_from` would leave out the nulls, which here remove labels.
    caller.audit_note.set_detail(serde_json::json!(changes).to_string());
    find_node(&services, &name).await?;
    services.leader.label_node(name.clone(), changes).await?;
    Ok(Json(find_node(&services, &name).await?))
}
