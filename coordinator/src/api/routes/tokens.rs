//! Tokens: users' own, those that machines join with, and monitors'.

use std::collections::BTreeSet;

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
    auth::users::{AccessRole, AccountKind, NewToken, TokenKind, TokenRequest, TokenView},
    base::{
        error::{UserError, excerpt, quoted},
        ids::UserName,
        secrets::Secret,
        time::Timestamp,
    },
};

use super::machines::enforce_revocations;
use crate::{
    api::{
        ApiError, Services, Shared,
        server::access::{Caller, find_user, forbidden, require_role},
    },
    auth::{
        accounts::{Accounts, IssuedToken, TokenHash},
        credentials::ADMIN_TOKEN,
        token_life::{Expiry, renewed_expiry},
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
/// Only an admin may make any other token. That token, and any that is made with it, works only while
/// its maker is an admin.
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
    let accounts = services.leader.accounts();
    let created_at = services.clock.now();
    let owner = user.as_ref().and_then(|name| accounts.user(name));
    let mut expiry = if owner.is_some_and(|owner| owner.kind != AccountKind::Service) {
        Expiry::for_person(created_at, ttl, &services.config.limits)?
    } else {
        // After a restore, the cluster's time is the backup's until a node confirms the date. A join
        // token must be valid by the date, or no node could join to confirm it.
        let valid_from =
            if services.clock.is_held_back() { services.clock.latest() } else { created_at };
        Expiry::for_program(valid_from, ttl, kind)?
    };
    let mut inherited_sponsors = BTreeSet::new();
    if let Some(hash) = &caller.token {
        let revoked = || forbidden("the token has been revoked".to_owned());
        let parent = accounts.issued_token(hash).ok_or_else(revoked)?;
        inherited_sponsors.extend(parent.sponsors().cloned());
        if user.as_ref() == Some(caller.name()) {
            expiry = expiry.within(&parent.view);
        }
    }
    let Expiry { expires_at, renewable_until } = expiry;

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
        renewable_until,
    };
    let inherited_sponsors = Some(inherited_sponsors);
    let issued = IssuedToken { view: view.clone(), nats_key, inherited_sponsors };
    services.leader.issue_token(hash, issued).await?;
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

/// Finds a token by its id, among those that the caller may see.
fn find_token<'a>(
    accounts: &'a Accounts,
    caller: &Caller,
    id: &str,
) -> Result<(&'a TokenHash, &'a TokenView), ApiError> {
    let mut tokens = accounts.tokens();
    let found = tokens.find(|(_, view)| view.id.eq_ignore_ascii_case(id) && may_see(caller, view));
    found.ok_or_else(|| {
        let error = UserError::new(format!("there is no token {}", quoted(id)));
        ApiError::not_found(error.hint("`remuda token list` has the ids"))
    })
}

/// Renew a token
///
/// The token stays the same, and is valid for the default lifetime from now, but not past its
/// `renewable_until`.
#[utoipa::path(
    post,
    path = "/tokens/{id}/renew",
    operation_id = "renew_token",
    params(("id" = String, Path)),
    responses((status = 200, body = TokenView), (status = 400, body = UserError), (status = 404, body = UserError))
)]
pub(crate) async fn renew(
    State(services): Shared,
    caller: Caller,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<TokenView>, ApiError> {
    let Path(id) = id?;
    let accounts = services.leader.accounts();
    let (hash, view) = find_token(&accounts, &caller, &id)?;
    let now = services.clock.now();
    if view.has_expired(now) {
        let error = UserError::new(format!("token {} has expired", view.id));
        return Err(error.hint("`remuda token create` makes another").into());
    }
    let expires_at = renewed_expiry(view, now, &services.config.limits)?;
    services.leader.set_token_expiry(hash.clone(), expires_at).await?;
    caller.audit_note.set_detail(format!("until {expires_at:#}"));
    Ok(Json(TokenView { expires_at: Some(expires_at), ..view.clone() }))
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
    let (hash, view) = find_token(&accounts, &caller, &id)?;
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
