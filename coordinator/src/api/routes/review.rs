//! The review that follows a restore or a repair.

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
};
use remuda_common::{
    api::review::{GroupAccess, HeldJob, Review, ReviewConfirmation, ReviewConfirmed},
    base::{error::UserError, ids::UserName},
    node::state::NodeState,
};

use super::machines::{self, enforce_revocations};
use crate::{
    api::{ApiError, Shared, server::access::Caller},
    leader::{Cluster, nothing_to_review},
};

fn held_jobs(cluster: &Cluster) -> Vec<HeldJob> {
    let state = cluster.scheduler().state();
    let jobs = state.jobs_that_may_have_run().chain(state.jobs_that_may_have_finished());
    jobs.map(|job| HeldJob {
        id: job.id,
        user: job.accepted.user.name.clone(),
        submitted_at: job.submitted_at,
    })
    .collect()
}

/// Show what a restore or a repair has brought back
#[utoipa::path(
    get, path = "/review", operation_id = "show_review",
    responses((status = 200, body = Review), (status = 404, body = UserError, description = "Nothing is waiting for a review."))
)]
pub(crate) async fn show(State(services): Shared) -> Result<Json<Review>, ApiError> {
    let accounts = services.leader.accounts();
    let suspension =
        accounts.suspension().ok_or_else(|| ApiError::not_found(nothing_to_review()))?;

    let mut tokens = Vec::new();
    for (hash, view) in accounts.tokens() {
        // remuda's own token is root's on the head, and is never suspended.
        if suspension.tokens.contains(hash) && view.created_by != UserName::scheduler() {
            tokens.push(view.clone());
        }
    }
    let mut groups = Vec::new();
    for (role, of_role) in services.leader.policy().access.by_role() {
        groups.extend(of_role.iter().map(|group| GroupAccess { group: group.clone(), role }));
    }
    let silent_nodes = services.leader.read_nodes(|cluster, name| {
        let is_answering = cluster.agents().is_connected(name)
            && cluster
                .scheduler()
                .node(name)
                .is_some_and(|node| !matches!(node.state, NodeState::Suspect | NodeState::Lost));
        (!is_answering).then(|| name.clone())
    });
    Ok(Json(Review {
        as_of: suspension.as_of,
        users: accounts.users().cloned().collect(),
        groups,
        tokens,
        machines: machines::views(&accounts),
        silent_nodes: silent_nodes.await?.into_iter().flatten().collect(),
        held_jobs: services.leader.read(held_jobs).await?,
    }))
}

/// Confirm what a restore or a repair has brought back
///
/// The restored users and tokens get their access back, and jobs can start.
#[utoipa::path(
    post, path = "/review", operation_id = "confirm_review", request_body = ReviewConfirmation,
    responses((status = 200, body = ReviewConfirmed), (status = 404, body = UserError, description = "Nothing is waiting for a review."))
)]
pub(crate) async fn confirm(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<ReviewConfirmation>, JsonRejection>,
) -> Result<Json<ReviewConfirmed>, ApiError> {
    let Json(confirmation) = body?;
    caller.audit_note.set_detail_from(&confirmation);
    let confirmed = services.leader.confirm_review(confirmation).await?;
    // NATS is told within a second in any case, so a failure here only delays the monitors.
    if let Err(error) = enforce_revocations(&services).await {
        tracing::warn!("monitors are not let in yet: {error}");
    }
    Ok(Json(confirmed))
}
