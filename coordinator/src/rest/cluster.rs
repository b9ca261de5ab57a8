//! Nodes, GPUs and the cluster as a whole.

use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
    http::StatusCode,
};
use remuda_common::{
    VERSION,
    api::{GpuView, NodeState, NodeView, Status},
    health::Resumption,
    ids::NodeName,
    mistake::Mistake,
};

use super::{ApiError, Shared, access::Caller};
use crate::Services;

/// List the nodes
#[utoipa::path(get, path = "/nodes", responses((status = 200, body = Vec<NodeView>)))]
pub(super) async fn nodes(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<NodeView>>, ApiError> {
    Ok(Json(services.leader.read(|cluster| cluster.scheduler.nodes()).await?))
}

pub(super) async fn node(services: &Services, name: NodeName) -> Result<NodeView, ApiError> {
    let unknown =
        Mistake::new(format!("there is no node {name}")).hint("`remuda nodes` lists them");
    services
        .leader
        .read(move |cluster| cluster.scheduler.node(&name))
        .await?
        .ok_or(ApiError::not_found(unknown))
}

/// Put a node's GPUs back into service
///
/// It ends their quarantines and forgets those that are missing. A whole node also loses its back-off.
#[utoipa::path(
    post, path = "/nodes/{name}/resume", params(("name" = String, Path)), request_body = Resumption,
    responses((status = 200, body = NodeView), (status = 404, body = Mistake))
)]
pub(super) async fn resume(
    State(services): Shared,
    caller: Caller,
    name: Result<Path<NodeName>, PathRejection>,
    body: Result<Json<Resumption>, JsonRejection>,
) -> Result<Json<NodeView>, ApiError> {
    caller.require_admin("resume a node")?;
    let (Path(name), Json(Resumption { gpu })) = (name?, body?);
    let own = name.clone();
    let resumed = services.leader.change(move |cluster, now| {
        cluster.decide(now, |scheduler| scheduler.resume(now, &own, gpu.as_deref()))
    });
    resumed.await?.map_err(ApiError::not_found)?;
    Ok(Json(node(&services, name).await?))
}

/// List the GPUs
#[utoipa::path(get, path = "/gpus", responses((status = 200, body = Vec<GpuView>)))]
pub(super) async fn gpus(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<GpuView>>, ApiError> {
    Ok(Json(services.leader.read(|cluster| cluster.scheduler.gpus()).await?))
}

/// Sum up the cluster
#[utoipa::path(get, path = "/status", responses((status = 200, body = Status)))]
pub(super) async fn status(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<Status>, ApiError> {
    let look = services.leader.read(|cluster| {
        (
            cluster.scheduler.totals(),
            cluster.scheduler.nodes(),
            cluster.scheduler.state().policy().paused,
        )
    });
    let (totals, nodes, is_paused) = look.await?;
    let paused = is_paused.then(|| "the scheduler is paused, so nothing starts".to_owned());
    let of_nodes = nodes.into_iter().filter_map(|node| match node.state {
        // A machine that never had a GPU is no problem.
        NodeState::Ready if node.gpus_total == 0 => None,
        NodeState::Ready => Some(format!("{}: {}", node.name, node.reason?)),
        _ => node.reason,
    });
    let full_disk = require_disk_space(&services).await.err().map(|error| error.1.message);
    Ok(Json(Status {
        cluster: services.cluster.clone(),
        version: VERSION.to_owned(),
        user: caller.name().clone(),
        totals,
        problems: services
            .leader
            .trouble()
            .into_iter()
            .chain(full_disk)
            .chain(paused)
            .chain(of_nodes)
            .collect(),
    }))
}

/// A full disk disables JetStream, so the last of the space is kept for work already accepted.
pub(super) async fn require_disk_space(services: &Services) -> Result<(), ApiError> {
    let least = services.config.limits.least_free_disk;
    if crate::free_space(&services.config.state_dir).await? >= least {
        return Ok(());
    }
    let folder = services.config.state_dir.display();
    let mistake =
        Mistake::new(format!("the coordinator's disk is full: {folder} has under {least} free"))
            .hint("free some space; running jobs go on meanwhile");
    Err(ApiError(StatusCode::INSUFFICIENT_STORAGE, mistake))
}
