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
    base::{
        error::UserError,
        ids::{NodeName, UserName},
        secrets::Secret,
        url::WebUrl,
    },
    protocol::heads::{
        ConnectionSource, HEADS_HEADER, Head, HeadFiles, HeadReport, HeadView, LeaderReply,
        REPLICAS, Roster,
    },
};

use crate::{
    ADMIN_TOKEN, Services,
    api::{
        ApiError, Shared,
        server::{access::forbidden, auth_middleware::Remark},
    },
    auth::{accounts::AccountChange, key_files},
    bootstrap,
    nats::server_config::peer_id,
};

type Invitation = Option<Extension<TokenView>>;

fn conflict(error: UserError) -> ApiError {
    ApiError(StatusCode::CONFLICT, error)
}

/// So that clients know where else to go.
pub(crate) async fn name_them(State(services): Shared, mut response: Response) -> Response {
    let roster = services.leader.roster();
    let listed = roster.is_shared().then(|| roster.urls().join(",").try_into().ok()).flatten();
    if let Some(listed) = listed {
        response.headers_mut().insert(HEADS_HEADER, listed);
    }
    response
}

fn require_head_token(invitation: &Invitation) -> Result<(), ApiError> {
    if invitation.as_ref().is_none_or(|token| token.kind == TokenKind::Head) {
        Ok(())
    } else {
        Err(forbidden("only a token from `remuda token create --head` joins a head".to_owned()))
    }
}

fn require_room(roster: &Roster) -> Result<(), ApiError> {
    if roster.heads.len() < REPLICAS {
        Ok(())
    } else {
        Err(conflict(
            UserError::new("the cluster has its three heads")
                .hint("to replace one that is dead, first run `remuda head remove NAME`"),
        ))
    }
}

pub(crate) async fn files(
    State(services): Shared,
    invitation: Invitation,
) -> Result<Json<HeadFiles>, ApiError> {
    require_head_token(&invitation)?;
    let config = services.config.text.clone().filter(|_| services.config.is_encrypted());
    let config = config.ok_or_else(|| {
        conflict(UserError::new("only a cluster that `remuda init` has set up can have more heads"))
    })?;
    let mut keys = key_files::read(&services.config.state_dir).await?;
    keys.remove(ADMIN_TOKEN);
    let keys = keys.into_iter().map(|(name, key)| (name, Secret(key))).collect();
    Ok(Json(HeadFiles { config, keys }))
}

fn first_head(services: &Services) -> Result<Head, UserError> {
    let hostname = gethostname::gethostname().to_string_lossy().into_owned();
    Ok(Head {
        id: services.head.seat().id.clone(),
        name: hostname
            .split('.')
            .next()
            .unwrap_or_default()
            .parse()
            .or_else(|_| "first".parse())?,
        hostname,
        url: services.head.mint.url.clone(),
        nats: (!services.head.keys.uses_site_nats()).then(|| services.config.nats.clone()),
    })
}

/// None if it is there already.
fn with_one_more(roster: &Roster, first: Head, new: Head) -> Result<Option<Roster>, ApiError> {
    if roster.heads.contains(&new) {
        return Ok(None);
    }
    let mut roster = roster.clone();
    roster.heads.extend(roster.heads.is_empty().then_some(first));
    let is_alike = |old: &&Head| {
        old.id == new.id
            || old.name == new.name
            || old.url == new.url
            || (old.nats.is_some() && old.nats == new.nats)
    };
    if let Some(Head { name, url, .. }) = roster.heads.iter().find(is_alike) {
        let hint = format!(
            "give another `--name` and `--address`; if this machine takes its place, first run `remuda head remove {name}`"
        );
        return Err(conflict(
            UserError::new(format!("the cluster has a head {name} at {url}")).hint(hint),
        ));
    }
    require_room(&roster)?;
    let has_own_nats = new.nats.is_some();
    roster.heads.push(new);
    if has_own_nats && roster.heads.len() == REPLICAS {
        roster
            .group
            .get_or_insert_with(|| format!("heads-{:08x}", uuid::Uuid::new_v4().as_fields().0));
    }
    Ok(Some(roster))
}

pub(crate) async fn join(
    State(services): Shared,
    Extension(remark): Extension<Remark>,
    invitation: Invitation,
    body: Result<Json<Head>, JsonRejection>,
) -> Result<Json<Roster>, ApiError> {
    require_head_token(&invitation)?;
    let Json(new) = body?;
    let first = first_head(&services)?;
    let is_plain =
        |text: &str| text.len() <= 300 && text.chars().all(|c| c.is_ascii_graphic() && c != ',');
    let texts = [&new.id.0, &new.hostname, &new.url].into_iter().chain(&new.nats);
    if !texts.map(String::as_str).all(is_plain)
        || !new.url.parse::<WebUrl>()?.is_encrypted()
        || new.nats.is_some() != first.nats.is_some()
    {
        return Err(UserError::new("that describes no head of this cluster").into());
    }
    new.nats.iter().try_for_each(|url| remuda_client::bus::servers(url).map(drop))?;
    remark.set(format!("{} joins as head {} at {}", new.hostname, new.name, new.url));
    // The first head's id must outlast it before the journal names it.
    services.head.change_seat(|_| ()).await?;
    let joined = services.leader.change(move |cluster, _| {
        if let Some(roster) = with_one_more(&cluster.registry.roster, first, new)? {
            cluster.set_roster(roster);
        }
        Ok::<_, ApiError>(Roster::clone(&cluster.registry.roster))
    });
    Ok(Json(joined.await??))
}

pub(crate) async fn report(
    State(services): Shared,
    body: Result<Json<HeadReport>, JsonRejection>,
) -> Result<Json<LeaderReply>, ApiError> {
    // One that cannot write may have been superseded.
    if let Some(trouble) = services.leader.trouble() {
        return Err(ApiError::unavailable(trouble));
    }
    let roster = Roster::clone(&services.leader.roster());
    if services.others.hear(&roster, body?.0) {
        services.leader.tell(|cluster, _| cluster.wants_snapshot = true).await?;
    }
    Ok(Json(LeaderReply { leader: services.head.seat().id.clone(), roster }))
}

pub(crate) async fn roster(State(services): Shared) -> Json<Roster> {
    Json(Roster::clone(&services.leader.roster()))
}

pub(crate) async fn forward(
    State(services): Shared,
    source: Result<Query<ConnectionSource>, QueryRejection>,
    mut request: Request,
) -> Result<Response, ApiError> {
    services.head.relayed.admit(&mut request, source?.0.into()).await
}

/// List the heads
///
/// It is empty for a cluster that has only one.
#[utoipa::path(get, path = "/heads", operation_id = "list_heads", responses((status = 200, body = Vec<HeadView>)))]
pub(crate) async fn list(State(services): Shared) -> Json<Vec<HeadView>> {
    Json(services.others.views(&services).await)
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
    if id == services.head.seat().id || !services.others.is_silent(&id) {
        return Err(conflict(UserError::new(format!("{name} still runs")).hint("stop remuda-coordinator and remuda-nats there, and wait until `remuda head list` has it as silent")));
    }
    if before.is_replicated && before.heads.len() < REPLICAS {
        return Err(conflict(
            UserError::new("the store needs two of its three heads")
                .hint("first join one in the place of the last that was removed"),
        ));
    }
    if before.is_replicated {
        services.system.remove_server(&peer_id(&id)).await.map_err(ApiError::away)?;
    }
    let removed = services.leader.change(move |cluster, _| {
        if cluster.registry.roster != before {
            return Err(ApiError::unavailable("the heads have just changed"));
        }
        let mut roster = Roster::clone(&before);
        roster.heads.retain(|head| head.id != id);
        roster.group.take_if(|_| !before.is_replicated);
        cluster.set_roster(roster);
        let accounts = cluster.registry.accounts.clone();
        let note = Some(bootstrap::note_of_token(&id));
        for (hash, _) in accounts
            .tokens()
            .filter(|(_, token)| token.created_by == UserName::scheduler() && token.note == note)
        {
            cluster.change_accounts(AccountChange::TokenRevoked(hash.clone()));
        }
        Ok(StatusCode::NO_CONTENT)
    });
    removed.await?
}
