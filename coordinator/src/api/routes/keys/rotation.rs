//! Rotates the cluster's keys, and brings machines and clients over to the new authority.

use axum::{
    Extension, Json,
    extract::{Request, State, rejection::JsonRejection},
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use remuda_common::{
    api::keys::{Rotation, RotationState, UserSecret},
    auth::token::certificate_pin,
    base::{error::UserError, ids::NodeName},
    job::bundle::Digest,
    protocol::enrollment::{AUTHORITY_HEADER, MachineKind, TrustReport},
};

use crate::{
    api::{ApiError, Services, Shared},
    auth::{
        accounts::Machine,
        rotation::{Phase, RotationRecord},
    },
    leader::Cluster,
};

/// Show the latest rotation of the keys
#[utoipa::path(get, path = "/rotation", operation_id = "show_rotation", responses((status = 200, body = Rotation)))]
pub(crate) async fn show(State(services): Shared) -> Result<Json<Rotation>, ApiError> {
    let (record, secrets_to_replace, jobs) = services
        .leader
        .read(|cluster| {
            let record = cluster.registry().rotation.clone();
            (record, exposed_secrets(cluster), jobs_with_old_keys(cluster))
        })
        .await?;
    let last = record.last.as_ref();
    let state = match record.phase {
        Phase::Idle if last.is_none() => RotationState::Never,
        Phase::Idle => RotationState::Done,
        Phase::Preparing => RotationState::Preparing,
        Phase::Switching(_) => RotationState::Switching,
    };
    let mut not_changed = site_credentials(&services);
    not_changed.extend(credentials_on_former_heads(&services, &record));
    not_changed.extend(jobs);
    let is_preparing = state == RotationState::Preparing;
    Ok(Json(Rotation {
        state,
        waiting_for: if is_preparing { services.rotator.waiting_for() } else { None },
        finished_at: last.map(|last| last.at),
        heads: last.map(|last| last.heads.clone()).unwrap_or_default(),
        machines_behind: machines_behind(&services, &record),
        secrets_to_replace,
        revoked_tokens: last.map(|last| last.revoked_tokens.clone()).unwrap_or_default(),
        not_changed,
    }))
}

/// Replace the cluster's keys
///
/// The rotation goes on after the response, and the heads restart meanwhile. If one is under way, no
/// second one begins.
#[utoipa::path(
    post, path = "/rotation", operation_id = "rotate_keys",
    responses((status = 200, body = Rotation), (status = 409, body = UserError))
)]
pub(crate) async fn start(State(services): Shared) -> Result<Json<Rotation>, ApiError> {
    services.rotator.request().await?;
    show(State(services)).await
}

fn exposed_secrets(cluster: &Cluster) -> Vec<UserSecret> {
    let registry = cluster.registry();
    let mut exposed = Vec::new();
    for (user, secrets) in registry.secrets.iter() {
        for name in secrets.keys().filter(|name| registry.rotation.is_exposed(user, name)) {
            exposed.push(UserSecret { user: user.clone(), name: name.clone() });
        }
    }
    exposed
}

fn jobs_with_old_keys(cluster: &Cluster) -> Vec<String> {
    let record = &cluster.registry().rotation;
    let mut notes = Vec::new();
    for id in record.last.iter().flat_map(|last| last.old_step_keys.keys()) {
        if let Some(job) = cluster.scheduler().state().job(*id)
            && job.live_attempts().any(|attempt| record.old_step_key(attempt.id).is_some())
        {
            notes.push(format!(
                "the key with which job {id} starts its `srun` steps; it ends with the job"
            ));
        }
    }
    notes
}

/// The credentials on a head's disk that others have issued.
fn site_credentials(services: &Services) -> Vec<String> {
    let config = &services.config;
    let mut notes = Vec::new();
    if config.tls.is_some() {
        notes.push("your own certificate; replace it and its key, and revoke the old one");
    }
    if services.credentials.keys.uses_site_nats() {
        notes.push(
            "any key of your own NATS; the old keys still read and write the journal there, so keep a removed head from reaching it",
        );
    }
    if config.store.s3.is_some() {
        notes.push("the credentials for S3; replace them at your provider, and on every head");
    }
    notes.into_iter().map(str::to_owned).collect()
}

/// A head that was a node too has that node's credential on its disk.
fn credentials_on_former_heads(services: &Services, record: &RotationRecord) -> Vec<String> {
    let accounts = services.leader.accounts();
    let nodes = accounts.machines(MachineKind::Node);
    nodes
        .filter(|node| record.former_head_hosts.contains(&node.hostname))
        .map(|Machine { name, .. }| {
            format!(
                "the credential of node {name}, which was a head; if its disk has left your control, run `remuda node remove {name}`"
            )
        })
        .collect()
}

/// The machines that have not said that they trust the current authority, if it has replaced another.
pub(super) fn machines_behind(services: &Services, record: &RotationRecord) -> Vec<NodeName> {
    let credentials = &services.credentials;
    if credentials.former_authorities.is_empty() {
        return Vec::new();
    }
    let current = credentials.own_authority.as_deref().map(certificate_pin);
    let accounts = services.leader.accounts();
    let machines = MachineKind::ALL.iter().flat_map(|kind| accounts.machines(*kind));
    let behind = machines.filter(|machine| !record.trusts(machine, current));
    behind.map(|machine| machine.name.clone()).collect()
}

/// Takes a machine's word for which authority it trusts.
pub(crate) async fn report_trust(
    State(services): Shared,
    Extension(machine): Extension<Machine>,
    body: Result<Json<TrustReport>, JsonRejection>,
) -> Result<StatusCode, ApiError> {
    let Json(report) = body?;
    services.leader.set_trust(machine, report.authority).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Gives the current authority to a client that says it trusts a former one.
pub(crate) async fn name_new_authority(
    State(services): Shared,
    request: Request,
    next: Next,
) -> Response {
    let credentials = &services.credentials;
    let header = request.headers().get(AUTHORITY_HEADER);
    let pin: Option<Digest> = header.and_then(|header| header.to_str().ok()?.parse().ok());
    let is_behind = pin.is_some_and(|pin| {
        credentials.former_authorities.iter().any(|former| certificate_pin(former) == pin)
    });
    let mut response = next.run(request).await;
    if is_behind
        && let Some(pem) = &credentials.own_authority
        && let Ok(value) = serde_json::Value::from(pem.as_str()).to_string().try_into()
    {
        response.headers_mut().insert(AUTHORITY_HEADER, value);
    }
    response
}
