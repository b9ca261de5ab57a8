//! Nodes, GPUs and the cluster as a whole.

use std::time::{Duration, Instant, SystemTime};

use axum::{Json, extract::State, http::StatusCode};
use remuda_common::{
    VERSION,
    api::{
        nodes::{GpuView, NodeView},
        status::Status,
    },
    auth::users::User,
    base::{error::UserError, ids::NodeName, text::counted},
    node::state::NodeState,
    protocol::enrollment::skew,
};

use crate::{
    Services,
    api::{ApiError, Shared, server::access::Caller},
    leader::state::Cluster,
};

/// Each look costs a change of thread, which a flood of submissions would feel.
const DISK_LOOK_LASTS: Duration = Duration::from_millis(10);

const SETTLING: &str = "after the restore or repair, nothing starts until each node has said what it runs, is removed, or is lost";
const AFTER_SILENCE: &str =
    "mend the network, or give up those that are down with `remuda node lost`";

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

pub(crate) async fn node(services: &Services, name: NodeName) -> Result<NodeView, ApiError> {
    let unknown =
        UserError::new(format!("there is no node {name}")).hint("`remuda nodes` lists them");
    let now = services.clock.now();
    services
        .leader
        .read(move |cluster| cluster.node(now, &name))
        .await?
        .ok_or(ApiError::not_found(unknown))
}

/// List the GPUs
#[utoipa::path(get, path = "/gpus", responses((status = 200, body = Vec<GpuView>)))]
pub(crate) async fn gpus(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<GpuView>>, ApiError> {
    let gpus = services.leader.read_nodes(|cluster, name| cluster.scheduler.gpus_of(name)).await?;
    Ok(Json(gpus.into_iter().flatten().collect()))
}

/// Sum up the cluster
#[utoipa::path(get, path = "/status", responses((status = 200, body = Status)))]
pub(crate) async fn status(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<Status>, ApiError> {
    status_for(&services, &caller.user).await.map(Json)
}

pub(crate) async fn status_for(services: &Services, user: &User) -> Result<Status, ApiError> {
    let now = services.clock.now();
    let look = services.leader.read(move |cluster| {
        let settling = cluster.is_settling(now).then(|| SETTLING.to_owned());
        let silence = cluster.scheduler.mass_silence().map(|(silent, all)| {
            format!("{silent} of {all} nodes are silent, so requeueing is paused; {AFTER_SILENCE}")
        });
        let warnings: Vec<_> = settling.into_iter().chain(silence).collect();
        (cluster.scheduler.totals(), warnings, cluster.scheduler.state().policy().paused)
    });
    let (totals, mut warnings, is_paused) = look.await?;
    let look = move |cluster: &Cluster, name: &NodeName| {
        let of_agent = cluster.agents.warnings(now, name).into_iter();
        (
            cluster.scheduler.node(name),
            of_agent.map(|it| format!("{name}: {it}")).collect::<Vec<_>>(),
        )
    };
    let (nodes, of_agents): (Vec<_>, Vec<_>) =
        services.leader.read_nodes(look).await?.into_iter().unzip();
    warnings.extend(of_agents.into_iter().flatten());
    let jump = skew(SystemTime::now().into(), now).map(|skew| {
        format!("the head's date has jumped, and is {skew} the coordinator's own count; if it is right now, restart the coordinator")
    });
    let certificate =
        services.head.certificate.as_ref().and_then(|served| served.borrow().trouble.clone());
    let paused = is_paused.then(|| "the scheduler is paused, so nothing starts".to_owned());
    let of_nodes = nodes.into_iter().flatten().filter_map(|node| match node.state {
        // A machine that never had a GPU is no problem.
        NodeState::Ready if node.gpus_total == 0 => None,
        NodeState::Ready => Some(format!("{}: {}", node.name, node.reason?)),
        _ => node.reason,
    });
    let full_disk = require_disk_space(services).await.err().map(|error| error.1.message);
    let heads = services.others.views(services).await;
    let of_heads = services.others.problems(&services.leader.roster(), &heads);
    let history = match services.history.progress().await {
        Ok(progress) => (progress.lost > 0).then(|| {
            format!(
                "history has {} that cannot be read, so some finished jobs are missing",
                counted(progress.lost, "record")
            )
        }),
        Err(error) => Some(format!("{error:#}")),
    };
    Ok(Status {
        heads,
        cluster: services.cluster.clone(),
        version: VERSION.to_owned(),
        user: user.identity.name.clone(),
        role: user.role,
        totals,
        problems: services
            .leader
            .trouble()
            .into_iter()
            .chain(full_disk)
            .chain(of_heads)
            .chain(history)
            .chain(paused)
            .chain(jump)
            .chain(certificate)
            .chain(of_nodes)
            .chain(warnings)
            .collect(),
    })
}

/// A full disk disables JetStream, so the last of the space is kept for work already accepted.
pub(crate) async fn require_disk_space(services: &Services) -> Result<(), ApiError> {
    let least = services.config.limits.least_free_disk;
    if services.had_disk_space_at.borrow().is_some_and(|at| at.elapsed() < DISK_LOOK_LASTS) {
        return Ok(());
    }
    if crate::free_space(&services.config.state_dir).await? >= least {
        services.had_disk_space_at.send_replace(Some(Instant::now()));
        return Ok(());
    }
    let directory = services.config.state_dir.display();
    let error = UserError::new(format!(
        "the coordinator's disk is full: {directory} has under {least} free"
    ))
    .hint("free some space; running jobs go on meanwhile");
    Err(ApiError(StatusCode::INSUFFICIENT_STORAGE, error))
}
