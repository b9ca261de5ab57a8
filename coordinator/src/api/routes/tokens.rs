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
        units::Seconds,
    },
};

use super::machines::enforce_revocations;
use crate::{
    api::{
        ApiError, Shared,
        server::access::{Caller, at_least, forbidden, user_named},
    },
    auth::accounts::AccountChange,
};

const MAX_PER_USER: usize = 100;
const MAX_OF_A_KIND: usize = 1000;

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
/// Anyone may make one for themselves, which expires no later than the one that they show. Only an
/// admin may make others.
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
    let user = match kind {
        TokenKind::User => Some(user.unwrap_or_else(|| caller.name().clone())),
        _ if user.is_some() => {
            return Err(UserError::new(format!("a {kind} token is no user's")).into());
        }
        _ => None,
    };
    let is_own = user.as_ref() == Some(caller.name());
    if !is_own {
        at_least(&caller.user, AccessRole::Admin, "create a token that is not their own")?;
    }
    // It would outlast the removal of whoever made it.
    if !is_own && user.as_ref() == Some(&services.founder.name) {
        return Err(forbidden(format!(
            "only {} may create a token of their own",
            services.founder.name
        )));
    }
    user.iter().try_for_each(|name| user_named(&services, name).map(drop))?;
    let ttl = ttl.or(kind.life());
    if ttl.is_some_and(|ttl| !(Seconds(1)..=limits::TIME).contains(&ttl)) {
        return Err(UserError::new(format!("a token lives from 1s to {}", limits::TIME)).into());
    }
    let accounts = services.leader.accounts();
    let created_at = services.clock.now();
    let shown =
        caller.token.as_ref().filter(|_| is_own).and_then(|hash| accounts.token(hash)?.expires_at);
    let expires_at = ttl.map(|ttl| created_at + ttl).into_iter().chain(shown).min();
    let (token, nats_key, url, authority) = match kind {
        TokenKind::Monitor => {
            let key = KeyPair::new_user();
            let pass = services
                .head
                .keys
                .monitor_pass(&key, expires_at)
                .context("cannot sign a credential")?;
            (
                pass.to_file(),
                Some(key.public_key()),
                services.nats_urls(),
                &services.head.login.authority,
            )
        }
        _ => (
            services.head.mint.token(kind, expires_at),
            None,
            services.head.mint.url.clone(),
            &services.head.mint.authority,
        ),
    };
    let note = note.map(|note| excerpt(&note, 200));
    let created_by = caller.name().clone();
    let mut view = TokenView {
        id: String::new(),
        kind,
        user: user.clone(),
        note,
        created_by,
        created_at,
        expires_at,
    };
    let change = AccountChange::issue(&token, &mut view, nats_key);
    let issued = services.leader.change(move |cluster, now| {
        let most = if user.is_some() { MAX_PER_USER } else { MAX_OF_A_KIND };
        let accounts = &cluster.registry.accounts;
        let alike = accounts.tokens().filter(|(_, other)| {
            (other.kind, &other.user) == (kind, &user) && !other.has_expired(now)
        });
        if alike.count() >= most {
            return Err(UserError::new(format!("there are {most} such tokens already"))
                .hint("`remuda token revoke ID` frees a place"));
        }
        if let Some(user) = user.filter(|user| accounts.user(user).is_none()) {
            return Err(UserError::new(format!("{user} has been removed from the cluster")));
        }
        cluster.change_accounts(change);
        Ok(())
    });
    issued.await??;
    let whose = view.user.as_ref().map(|user| format!(" for {user}")).unwrap_or_default();
    caller.remark.set(format!("{kind} token {}{whose}", view.id));
    Ok(Json(NewToken { view, token: Secret(token), url, authority: authority.clone() }))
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
        let file = services.config.state_dir.join(crate::ADMIN_TOKEN);
        let hint = format!("delete {} and restart the coordinator", file.display());
        return Err(UserError::new("the coordinator keeps this token itself").hint(hint).into());
    }
    let change = AccountChange::TokenRevoked(hash.clone());
    services.leader.change(|cluster, _| cluster.change_accounts(change)).await?;
    if view.kind == TokenKind::Monitor {
        enforce_revocations(&services).await?;
    }
    Ok(Json(view.clone()))
}
