//! Tokens: users' own, those that machines join with, and monitors'.

use anyhow::Context;
use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
};
use nkeys::KeyPair;
use remuda_common::{
    auth::users::{AccessRole, NewToken, TokenKind, TokenRequest, TokenView},
    base::{
        error::{UserError, excerpt, quoted},
        ids::UserName,
        limits,
        secrets::Secret,
        time::Timestamp,
        units::Seconds,
    },
};

use super::machines::enforce_revocations;
use crate::{
    api::{
        ApiError, Services, Shared,
        server::access::{Caller, find_user, forbidden, require_role},
    },
    auth::{
        accounts::{IssuedToken, TokenHash},
        credentials::ADMIN_TOKEN,
    },
};

fn may_see(caller: &Caller, token: &TokenView) -> bool {
    caller.user.role == AccessRole::Admin || token.user.as_ref() == Some(caller.name())
}

/// List your tokens or, for an admin, all
#[utoipa::path(get, path = "/tokens", operation_id = "list_tokens", responses((status = 200, body = Vec<TokenView>)))]
pub(crate) async fn list(State(services): Shared, caller: Caller) -> Json<Vec<TokenView>> {
    let accounts = services.leader.accounts();
    let now = services.clock.now();
    let tokens = accounts
        .tokens()
        .map(|(_, view)| view)
        .filter(|view| may_see(&caller, view) && !view.has_expired(now));
    let mut tokens: Vec<_> = tokens.cloned().collect();
    tokens.sort_by_key(|view| view.created_at);
    Json(tokens)
}

/// Create a token
///
/// Users may make a token for themselves, which expires no later than the token that they call with.
/// Only an admin may make any other token.
#[utoipa::path(
    post,
    path = "/tokens",
    operation_id = "create_token",
    request_body = TokenRequest,
    responses((status = 200, body = NewToken), (status = 403, body = UserError))
)]
pub(crate) async fn create(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<TokenRequest>, JsonRejection>,
) -> Result<Json<NewToken>, ApiError> {
    let Json(TokenRequest { kind, user, ttl, note }) = body?;
    let user = token_user(&services, &caller, kind, user)?;
    let ttl = ttl.or(kind.default_ttl());
    if ttl.is_some_and(|ttl| !(Seconds(1)..=limits::TIME).contains(&ttl)) {
        return Err(UserError::new(format!("a token lives from 1s to {}", limits::TIME)).into());
    }
    let created_at = services.clock.now();
    let mut expires_at = ttl.map(|ttl| created_at + ttl);
    // Users must not be able to prolong their access by making a token with a token.
    if user.as_ref() == Some(caller.name())
        && let Some(shown) = &caller.token
        && let Some(limit) =
            services.leader.accounts().token(shown).and_then(|view| view.expires_at)
    {
        expires_at = Some(expires_at.map_or(limit, |at| at.min(limit)));
    }

    let Credential { token, nats_key, url, authority } =
        make_credential(&services, kind, expires_at)?;
    let hash = TokenHash::of(&token);
    let view = TokenView {
        id: hash.id(),
        kind,
        user,
        note: note.map(|note| excerpt(&note, 200)),
        created_by: caller.name().clone(),
        created_at,
        expires_at,
    };
    services.leader.issue_token(hash, IssuedToken { view: view.clone(), nats_key }).await?;
    let for_user = view.user.as_ref().map(|user| format!(" for {user}")).unwrap_or_default();
    caller.audit_note.set_detail(format!("{kind} token {}{for_user}", view.id));
    Ok(Json(NewToken { view, token: Secret(token), url, authority }))
}

/// Checks that the caller may make this token, and returns its user, if its kind has one.
fn token_user(
    services: &Services,
    caller: &Caller,
    kind: TokenKind,
    named: Option<UserName>,
) -> Result<Option<UserName>, ApiError> {
    let user = match kind {
        TokenKind::User => Some(named.unwrap_or_else(|| caller.name().clone())),
        _ if named.is_some() => {
            return Err(UserError::new(format!("a {kind} token is no user's")).into());
        }
        _ => None,
    };
    if user.as_ref() != Some(caller.name()) {
        require_role(&caller.user, AccessRole::Admin, "create a token that is not their own")?;
        // The founder is never removed, so such a token would outlast the removal of its maker.
        let founder = &services.founder.name;
        if user.as_ref() == Some(founder) {
            return Err(forbidden(format!("only {founder} may create a token of their own")));
        }
    }
    if let Some(name) = &user {
        find_user(services, name)?;
    }
    Ok(user)
}

/// A new token, and the server that it is for.
struct Credential {
    token: String,
    /// The public key of a monitor, whose token is a NATS credential.
    nats_key: Option<String>,
    url: String,
    authority: Option<String>,
}

fn make_credential(
    services: &Services,
    kind: TokenKind,
    expires_at: Option<Timestamp>,
) -> anyhow::Result<Credential> {
    if kind == TokenKind::Monitor {
        let key = KeyPair::new_user();
        let credentials = services.credentials.keys.monitor_credentials(&key, expires_at);
        return Ok(Credential {
            token: credentials.context("cannot sign a credential")?.to_file(),
            nats_key: Some(key.public_key()),
            url: services.nats_urls(),
            authority: services.credentials.nats_authority(),
        });
    }
    let issuer = &services.credentials.token_issuer;
    Ok(Credential {
        token: issuer.token(kind, expires_at),
        nats_key: None,
        url: issuer.url.clone(),
        authority: issuer.authority.clone(),
    })
}

/// Revoke a token
#[utoipa::path(
    delete,
    path = "/tokens/{id}",
    operation_id = "revoke_token",
    params(("id" = String, Path)),
    responses((status = 200, body = TokenView), (status = 404, body = UserError))
)]
pub(crate) async fn revoke(
    State(services): Shared,
    caller: Caller,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<TokenView>, ApiError> {
    let Path(id) = id?;
    let accounts = services.leader.accounts();
    let found = accounts
        .tokens()
        .find(|(_, view)| view.id.eq_ignore_ascii_case(&id) && may_see(&caller, view));
    let (hash, view) = found.ok_or_else(|| {
        ApiError::not_found(
            UserError::new(format!("there is no token {}", quoted(&id)))
                .hint("`remuda token list` has the ids"),
        )
    })?;
    if view.created_by == UserName::scheduler() {
        let file = services.config.state_dir.join(ADMIN_TOKEN);
        let hint = format!("delete {} and restart the coordinator", file.display());
        return Err(UserError::new("the coordinator keeps this token itself").hint(hint).into());
    }
    services.leader.revoke_token(hash.clone()).await?;
    if view.kind == TokenKind::Monitor {
        enforce_revocations(&services).await?;
    }
    Ok(Json(view.clone()))
}
