//! Machines that join, renew their credentials, speak for their users, and are removed.

use std::time::SystemTime;

use axum::{
    Extension, Json,
    extract::{
        Path, Query, Request, State,
        rejection::{JsonRejection, PathRejection, QueryRejection},
    },
    response::Response,
};
use nkeys::{KeyPair, KeyPairType};
use remuda_common::{
    auth::users::{TokenKind, TokenView},
    base::{
        error::{UserError, excerpt},
        ids::NodeName,
    },
    node::doctor::NatsServerFacts,
    protocol::enrollment::{
        JoinRequest, JoinResponse, LocalUser, MachineKind, MachineView, Release, ServerInfo,
    },
};

use crate::{
    api::{
        ApiError, Services, Shared,
        server::{access::forbidden, auth_middleware::AuditNote, connections::Peer},
    },
    auth::accounts::{Accounts, Machine, TokenHash},
};

/// Waits until NATS has cut off every credential that the journal has revoked.
pub(crate) async fn enforce_revocations(services: &Services) -> Result<(), ApiError> {
    services.revocations.enforce().await.map_err(|error| {
        ApiError::unavailable(format!(
            "it is revoked, and NATS will be told as soon as it can be: {error:#}"
        ))
    })
}

/// Gives a machine what it needs in order to trust this cluster, before it shows any token.
pub(crate) async fn introduction(State(services): Shared) -> Json<ServerInfo> {
    let authority = services.credentials.token_issuer.authority.clone();
    let issuer = services.credentials.keys.issuer_text();
    Json(ServerInfo {
        authority,
        former_authorities: services.credentials.former_authorities.clone(),
        issuer,
        time: SystemTime::now().into(),
        release: Release::current(),
    })
}

/// Describes the nats-servers, for `remuda doctor`.
pub(crate) async fn bus(State(services): Shared) -> Result<Json<Vec<NatsServerFacts>>, ApiError> {
    services.system.facts().await.map(Json).map_err(ApiError::outage)
}

/// Gives a machine that has joined a fresh credential and the current addresses.
pub(crate) async fn welcome(
    State(services): Shared,
    Extension(machine): Extension<Machine>,
) -> Result<Json<JoinResponse>, ApiError> {
    let life = services.config.limits.credential_life;
    let roster = services.leader.roster();
    let jwt = if machine.kind == MachineKind::Node {
        let expires_at = services.clock.latest() + life;
        Some(services.credentials.keys.node_jwt(&machine.name, &machine.nats_key, expires_at)?)
    } else {
        None
    };
    Ok(Json(JoinResponse {
        // This includes servers that are still to join, because an agent cannot change its list
        // while it has no connection.
        nats_urls: roster.nats_urls().unwrap_or_else(|| services.nats_urls()),
        authority: services.credentials.own_authority.clone(),
        nats_authority: services.credentials.nats_authority(),
        jwt,
        heads: if roster.is_shared() { roster.urls() } else { Vec::new() },
        roster: roster.revision,
        renew_every: life.share(1, 3),
        shared: services.config.shared.clone(),
    }))
}

/// Registers a node or a login host.
pub(crate) async fn join(
    State(services): Shared,
    Extension(peer): Extension<Peer>,
    Extension(audit_note): Extension<AuditNote>,
    invitation: Option<Extension<TokenView>>,
    body: Result<Json<JoinRequest>, JsonRejection>,
) -> Result<Json<JoinResponse>, ApiError> {
    let Json(JoinRequest { kind, name, hostname, key, token }) = body?;
    let needed = if kind == MachineKind::Node { TokenKind::Node } else { TokenKind::LoginHost };
    if invitation.as_ref().is_some_and(|invitation| invitation.kind != needed) {
        return Err(forbidden(format!("only a {needed} token joins a {kind}")));
    }
    let is_user_key = KeyPair::from_public_key(&key)
        .is_ok_and(|pair| pair.key_pair_type() == KeyPairType::User && pair.public_key() == key);
    // Removing the machine revokes its key, so that must not be the coordinator's.
    let coordinator_key = services.credentials.keys.coordinator_key()?.public_key();
    if !is_user_key || key == coordinator_key {
        return Err(UserError::new("that is no public key of a NATS user's own").into());
    }
    let hostname = excerpt(&hostname, 255);
    let address = peer.to_string();
    let token = TokenHash::of(&token.0);
    audit_note.set_detail(format!("{hostname} joins as {kind} {name}"));
    let machine = Machine { kind, name, hostname, address, nats_key: key, token };
    let is_admin = invitation.is_none();
    services.leader.join_machine(machine.clone(), is_admin).await?;
    welcome(State(services), Extension(machine)).await
}

/// Takes a connection that a login host passes on. What follows the upgrade is HTTP again, as from
/// the user that the login host names.
pub(crate) async fn relay(
    State(services): Shared,
    Extension(machine): Extension<Machine>,
    user: Result<Query<LocalUser>, QueryRejection>,
    mut request: Request,
) -> Result<Response, ApiError> {
    if machine.kind != MachineKind::LoginHost {
        return Err(forbidden("only a login host may speak for its users".to_owned()));
    }
    let peer = Peer::Relayed { host: machine.name, credential: machine.token, user: user?.0 };
    services.relayed.admit(&mut request, peer).await
}

fn view(machine: &Machine) -> MachineView {
    let Machine { name, kind, hostname, address, .. } = machine.clone();
    MachineView { name, kind, hostname, address }
}

pub(super) fn views(accounts: &Accounts) -> Vec<MachineView> {
    MachineKind::ALL.iter().flat_map(|kind| accounts.machines(*kind)).map(view).collect()
}

/// List the nodes and login hosts that have a credential
#[utoipa::path(get, path = "/machines", operation_id = "list_machines", responses((status = 200, body = Vec<MachineView>)))]
pub(crate) async fn list(State(services): Shared) -> Json<Vec<MachineView>> {
    Json(views(&services.leader.accounts()))
}

/// Remove a node or a login host
///
/// The machine's credential stops working at once. A node's jobs are handled as if it were lost.
#[utoipa::path(
    delete,
    path = "/nodes/{name}",
    operation_id = "remove_node",
    params(("name" = String, Path)),
    responses((status = 200, body = Vec<MachineView>, description = "Empty if the machine was removed before."))
)]
pub(crate) async fn remove(
    State(services): Shared,
    name: Result<Path<NodeName>, PathRejection>,
) -> Result<Json<Vec<MachineView>>, ApiError> {
    let Path(name) = name?;
    let removed = services.leader.remove_machine(name).await?;
    // The agent's empty set must reach NATS before its credential is revoked there.
    services.bus.client.flush().await.map_err(ApiError::unavailable)?;
    enforce_revocations(&services).await?;
    Ok(Json(removed.iter().map(view).collect()))
}
