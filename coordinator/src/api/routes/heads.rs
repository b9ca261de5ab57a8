//! Heads that join, report, pass connections on, and are removed.

use axum::{
    Extension, Json,
    extract::{
        Path, Query, Request, State,
        rejection::{JsonRejection, PathRejection, QueryRejection},
    },
    http::StatusCode,
    response::Response,
};
use remuda_common::{
    auth::users::{TokenKind, TokenView},
    base::{error::UserError, ids::NodeName, secrets::Secret, url::WebUrl},
    protocol::heads::{
        ConnectionSource, HEADS_HEADER, Head, HeadFiles, HeadReport, HeadView, LeaderReply,
        REPLICAS, Roster,
    },
};

use crate::{
    api::{
        ApiError, Services, Shared,
        server::{access::forbidden, auth_middleware::AuditNote},
    },
    auth::{credentials::ADMIN_TOKEN, key_files},
    nats::server_config::peer_id,
};

/// The join token that the caller has shown. An admin shows none.
type JoinToken = Option<Extension<TokenView>>;

fn conflict(error: UserError) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, error)
}

/// Lists the heads in each response, so that clients know where else to go.
pub(crate) async fn add_heads_header(State(services): Shared, mut response: Response) -> Response {
    let roster = services.leader.roster();
    if roster.is_shared()
        && let Ok(listed) = roster.urls().join(",").try_into()
    {
        response.headers_mut().insert(HEADS_HEADER, listed);
    }
    response
}

fn require_head_token(invitation: &JoinToken) -> Result<(), ApiError> {
    if invitation.as_ref().is_none_or(|token| token.kind == TokenKind::Head) {
        Ok(())
    } else {
        Err(forbidden("only a token from `remuda token create --head` joins a head".to_owned()))
    }
}

/// Gives a joining head the cluster's configuration and keys.
pub(crate) async fn files(
    State(services): Shared,
    invitation: JoinToken,
) -> Result<Json<HeadFiles>, ApiError> {
    require_head_token(&invitation)?;
    let config = match &services.config.text {
        Some(text) if services.config.is_encrypted() => text.clone(),
        _ => {
            let message = "only a cluster that `remuda init` has set up can have more heads";
            return Err(conflict(UserError::new(message)));
        }
    };
    let mut keys = key_files::read(&services.config.state_dir).await?;
    keys.remove(ADMIN_TOKEN);
    let keys = keys.into_iter().map(|(name, key)| (name, Secret(key))).collect();
    Ok(Json(HeadFiles { config, keys }))
}

/// This head's entry, for a roster that does not list it yet.
fn this_head(services: &Services) -> Result<Head, UserError> {
    let hostname = gethostname::gethostname().to_string_lossy().into_owned();
    let short_name = hostname.split('.').next().unwrap_or_default();
    let name = short_name.parse().or_else(|_| "first".parse())?;
    let has_own_nats = !services.credentials.keys.uses_site_nats();
    Ok(Head {
        id: services.membership.get().id.clone(),
        name,
        hostname,
        url: services.credentials.token_issuer.url.clone(),
        nats: has_own_nats.then(|| services.config.nats.clone()),
    })
}

/// Adds a head to the roster.
pub(crate) async fn join(
    State(services): Shared,
    Extension(audit_note): Extension<AuditNote>,
    invitation: JoinToken,
    body: Result<Json<Head>, JsonRejection>,
) -> Result<Json<Roster>, ApiError> {
    require_head_token(&invitation)?;
    let Json(new) = body?;
    let first = this_head(&services)?;
    // These texts go into headers, and into lists with commas.
    let is_plain =
        |text: &str| text.len() <= 300 && text.chars().all(|c| c.is_ascii_graphic() && c != ',');
    let texts = [&new.id.0, &new.hostname, &new.url].into_iter().chain(&new.nats);
    if !texts.map(String::as_str).all(is_plain)
        || !new.url.parse::<WebUrl>()?.is_encrypted()
        || new.nats.is_some() != first.nats.is_some()
    {
        return Err(UserError::new("that describes no head of this cluster").into());
    }
    if let Some(url) = &new.nats {
        remuda_client::bus::servers(url)?;
    }
    audit_note.set_detail(format!("{} joins as head {} at {}", new.hostname, new.name, new.url));
    // A lone head has never saved its id, and must do so before the journal names it.
    services.membership.save().await?;
    Ok(Json(services.leader.join_head(first, new).await?))
}

/// Takes the periodic report of a head that does not lead.
pub(crate) async fn report(
    State(services): Shared,
    body: Result<Json<HeadReport>, JsonRejection>,
) -> Result<Json<LeaderReply>, ApiError> {
    // A leader that cannot write may have been superseded, so it must not claim to lead.
    if let Some(trouble) = services.leader.trouble() {
        return Err(ApiError::unavailable(trouble));
    }
    let roster = Roster::clone(&services.leader.roster());
    let Json(report) = body?;
    let next_keys = services.rotator.keys_for(&report.id);
    if services.peers.on_report(&roster, report) {
        services.leader.request_snapshot().await?;
    }
    Ok(Json(LeaderReply { leader: services.membership.get().id.clone(), roster, next_keys }))
}

pub(crate) async fn roster(State(services): Shared) -> Json<Roster> {
    Json(Roster::clone(&services.leader.roster()))
}

/// Takes a client's connection that another head passes on.
pub(crate) async fn forward(
    State(services): Shared,
    source: Result<Query<ConnectionSource>, QueryRejection>,
    mut request: Request,
) -> Result<Response, ApiError> {
    services.relayed.admit(&mut request, source?.0.into()).await
}

/// List the heads
///
/// The list is empty for a cluster that has only one head.
#[utoipa::path(get, path = "/heads", operation_id = "list_heads", responses((status = 200, body = Vec<HeadView>)))]
pub(crate) async fn list(State(services): Shared) -> Json<Vec<HeadView>> {
    Json(services.peers.views(&services.leader.roster()).await)
}

/// Remove a head that is down, so that another can take its place
#[utoipa::path(
    delete,
    path = "/heads/{name}",
    operation_id = "remove_head",
    params(("name" = String, Path)),
    responses((status = 204), (status = 404, body = UserError), (status = 409, body = UserError))
)]
pub(crate) async fn remove(
    State(services): Shared,
    name: Result<Path<NodeName>, PathRejection>,
) -> Result<StatusCode, ApiError> {
    let Path(name) = name?;
    let before = services.leader.roster();
    let unknown = || {
        ApiError::not_found(
            UserError::new(format!("there is no head {name}")).hint("`remuda head list` has them"),
        )
    };
    let id = before.heads.iter().find(|head| head.name == name).ok_or_else(unknown)?.id.clone();
    if id == services.membership.get().id || !services.peers.is_silent(&id) {
        let hint = "stop remuda-coordinator and remuda-nats there, and wait until `remuda head list` has it as silent";
        return Err(conflict(UserError::new(format!("{name} still runs")).hint(hint)));
    }
    if before.is_replicated && before.heads.len() < REPLICAS {
        return Err(conflict(
            UserError::new("the store needs two of its three heads")
                .hint("first join one in the place of the last that was removed"),
        ));
    }
    if before.is_replicated {
        services.system.remove_server(&peer_id(&id)).await.map_err(ApiError::outage)?;
    }
    services.leader.remove_head(id, before).await?;
    Ok(StatusCode::NO_CONTENT)
}
