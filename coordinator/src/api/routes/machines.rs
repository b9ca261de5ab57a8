//! Machines that join, renew their credentials, speak for their users, and are removed.

use std::time::SystemTime;

use axum::{
    Extension, Json,
    extract::{
        Path, Query, Request, State,
        rejection::{JsonRejection, PathRejection, QueryRejection},
    },
    http::StatusCode,
    response::Response,
};
use nkeys::{KeyPair, KeyPairType};
use remuda_common::{
    auth::users::{TokenKind, TokenView},
    base::{
        error::{UserError, excerpt},
        ids::NodeName,
        limits,
        time::Timestamp,
    },
    node::doctor::BusFacts,
    protocol::enrollment::{
        JoinRequest, JoinResponse, LocalUser, MachineKind, MachineView, Release, ServerInfo,
    },
};

use crate::{
    Services,
    api::{
        ApiError, Shared,
        server::{access::forbidden, auth_middleware::Remark, connections::Peer},
    },
    auth::accounts::{AccountChange, Machine, TokenHash},
    leader::state::Cluster,
    nats::system_account,
};

pub(crate) async fn enforce_revocations(services: &Services) -> Result<(), ApiError> {
    system_account::enforce_revocations(services).await.map_err(|error| {
        ApiError::unavailable(format!(
            "it is revoked, and NATS will be told as soon as it can be: {error:#}"
        ))
    })
}

pub(crate) async fn introduction(State(services): Shared) -> Json<ServerInfo> {
    let authority = services.head.mint.authority.clone();
    let issuer = services.head.keys.issuer_text();
    Json(ServerInfo { authority, issuer, time: SystemTime::now().into(), release: Release::own() })
}

pub(crate) async fn bus(State(services): Shared) -> Result<Json<Vec<BusFacts>>, ApiError> {
    services.system.facts().await.map(Json).map_err(ApiError::away)
}

pub(crate) async fn welcome(
    State(services): Shared,
    Extension(machine): Extension<Machine>,
) -> Result<Json<JoinResponse>, ApiError> {
    let life = services.config.limits.credential_life;
    let roster = services.leader.roster();
    let jwt = (machine.kind == MachineKind::Node).then(|| {
        services.head.keys.node_jwt(
            &machine.name,
            &machine.nats_key,
            services.clock.latest() + life,
        )
    });
    Ok(Json(JoinResponse {
        // Those to come as well: an agent cannot change its list while it has no connection.
        nats_urls: roster.nats_urls().unwrap_or_else(|| services.nats_urls()),
        nats_authority: services.head.login.authority.clone(),
        jwt: jwt.transpose()?,
        heads: if roster.is_shared() { roster.urls() } else { Vec::new() },
        roster: roster.revision,
        renew_every: life.share(1, 3),
        shared: services.config.shared.clone(),
    }))
}

/// Only an admin may take a name from the machine that has it.
fn enrol(
    cluster: &mut Cluster,
    now: Timestamp,
    new: Machine,
    may_replace: bool,
) -> Result<(), ApiError> {
    let accounts = cluster.registry.accounts.clone();
    let Machine { kind, name, .. } = &new;
    let conflict = |error| Err(ApiError(StatusCode::CONFLICT, error));
    match accounts.machine(*kind, name) {
        Some(old) if (&old.nats_key, &old.token) == (&new.nats_key, &new.token) => return Ok(()),
        Some(old) if !may_replace => {
            let fault = format!(
                "{} ({}) has joined as {name}, so {} ({}) cannot",
                old.hostname, old.address, new.hostname, new.address
            );
            return conflict(UserError::new(fault).hint(format!(
                "give this one another `--name`, or first run `remuda node remove {name}`"
            )));
        }
        _ if accounts.knows_key(&new.nats_key) => {
            return conflict(UserError::new("its key is another's, or has been revoked"));
        }
        Some(_) => cluster.change_accounts(AccountChange::MachineRemoved {
            at: now,
            kind: *kind,
            name: name.clone(),
        }),
        None if accounts.machines(*kind).count() >= 2 * limits::HOSTS => {
            return conflict(UserError::new(format!(
                "a cluster has at most {} machines",
                2 * limits::HOSTS
            )));
        }
        None => {}
    }
    cluster.change_accounts(AccountChange::MachineJoined(new));
    Ok(())
}

pub(crate) async fn join(
    State(services): Shared,
    Extension(peer): Extension<Peer>,
    Extension(remark): Extension<Remark>,
    invitation: Option<Extension<TokenView>>,
    body: Result<Json<JoinRequest>, JsonRejection>,
) -> Result<Json<JoinResponse>, ApiError> {
    let Json(JoinRequest { kind, name, hostname, key, token }) = body?;
    let needed = if kind == MachineKind::Node { TokenKind::Node } else { TokenKind::LoginHost };
    if invitation.as_ref().is_some_and(|invitation| invitation.kind != needed) {
        return Err(forbidden(format!("only a {needed} token joins a {kind}")));
    }
    // Removing the machine would revoke whatever key it names.
    let own = services.head.keys.coordinator_key()?.public_key();
    if !KeyPair::from_public_key(&key)
        .is_ok_and(|it| it.key_pair_type() == KeyPairType::User && it.public_key() == key)
        || key == own
    {
        return Err(UserError::new("that is no public key of a NATS user's own").into());
    }
    let hostname = excerpt(&hostname, 255);
    let address = peer.to_string();
    let token = TokenHash::of(&token.0);
    remark.set(format!("{hostname} joins as {kind} {name}"));
    let machine = Machine { kind, name, hostname, address, nats_key: key, token };
    let may_replace = invitation.is_none();
    let new = machine.clone();
    services.leader.change(move |cluster, now| enrol(cluster, now, new, may_replace)).await??;
    welcome(State(services), Extension(machine)).await
}

/// What follows the upgrade is HTTP again, as from that user.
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
    services.head.relayed.admit(&mut request, peer).await
}

fn view(machine: &Machine) -> MachineView {
    let Machine { name, kind, hostname, address, .. } = machine.clone();
    MachineView { name, kind, hostname, address }
}

/// List the nodes and login hosts that have a credential
#[utoipa::path(get, path = "/machines", operation_id = "list_machines", responses((status = 200, body = Vec<MachineView>)))]
pub(crate) async fn list(State(services): Shared) -> Json<Vec<MachineView>> {
    let accounts = services.leader.accounts();
    Json(MachineKind::ALL.iter().flat_map(|kind| accounts.machines(*kind)).map(view).collect())
}

/// Remove a node or a login host
///
/// Its credential stops working at once, and its jobs fare as if it were lost.
#[utoipa::path(
    delete,
    path = "/nodes/{name}",
    operation_id = "remove_node",
    params(("name" = String, Path)),
    responses((status = 200, body = Vec<MachineView>, description = "Empty if it was removed before."))
)]
pub(crate) async fn remove(
    State(services): Shared,
    name: Result<Path<NodeName>, PathRejection>,
) -> Result<Json<Vec<MachineView>>, ApiError> {
    let Path(name) = name?;
    if !services.leader.accounts().has_had_machine(&name) {
        return Err(ApiError::not_found(
            UserError::new(format!("no machine has joined as {name}"))
                .hint("`remuda node list` has them"),
        ));
    }
    let own = name.clone();
    let removed = services.leader.change(move |cluster, at| {
        cluster.decide(at, |scheduler| scheduler.remove_node(at, &own));
        let accounts = cluster.registry.accounts.clone();
        let removed: Vec<_> = MachineKind::ALL
            .iter()
            .filter_map(|kind| accounts.machine(*kind, &own))
            .map(view)
            .collect();
        for MachineView { kind, name, .. } in removed.clone() {
            cluster.change_accounts(AccountChange::MachineRemoved { at, kind, name });
        }
        removed
    });
    let removed = removed.await?;
    // By now its agent has been sent an empty set, and so stops its containers if it still listens.
    services.leader.tell(move |cluster, _| cluster.agents.forget(&name)).await?;
    services.bus.client.flush().await.map_err(ApiError::unavailable)?;
    enforce_revocations(&services).await?;
    Ok(Json(removed))
}
