//! One-time links, each of which becomes a token for one browser.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use axum::{
    Extension, Json,
    extract::{State, rejection::JsonRejection},
    http::StatusCode,
};
use remuda_client::lock;
use remuda_common::{
    auth::users::{NewToken, PortalLink},
    base::{error::UserError, secrets::Secret, time::Timestamp, units::Seconds},
};

use super::{for_portal::session_request, tokens};
use crate::{
    api::{
        ApiError, Shared,
        server::{
            access::{Caller, user_named},
            auth_middleware::Remark,
        },
    },
    auth::accounts::{TokenHash, random_secret},
};

const LIFE: Seconds = Seconds::minutes(15);
const MAX_PER_USER: usize = 20;

/// They do not outlast the leader.
#[derive(Default)]
pub(crate) struct Links(Mutex<BTreeMap<TokenHash, (Timestamp, Caller)>>);

impl Links {
    fn valid(&self, now: Timestamp) -> MutexGuard<'_, BTreeMap<TokenHash, (Timestamp, Caller)>> {
        let mut all = lock(&self.0);
        all.retain(|_, (expires_at, _)| now < *expires_at);
        all
    }
}

pub(crate) async fn create(State(services): Shared, caller: Caller) -> Json<PortalLink> {
    let code = random_secret();
    let now = services.clock.now();
    let mut all = services.links.valid(now);
    let own = all.iter().filter(|(_, (_, maker))| maker.name() == caller.name());
    if own.clone().count() >= MAX_PER_USER
        && let Some(oldest) = own.min_by_key(|(_, (at, _))| *at).map(|(hash, _)| hash.clone())
    {
        all.remove(&oldest);
    }
    all.insert(TokenHash::of(&code), (now + LIFE, caller));
    let portal = services.head.mint.url.clone();
    let path = format!("/login/{code}");
    Json(PortalLink { portal, path, expires_at: now + LIFE })
}

pub(crate) async fn redeem(
    State(services): Shared,
    Extension(remark): Extension<Remark>,
    code: Result<Json<Secret>, JsonRejection>,
) -> Result<Json<NewToken>, ApiError> {
    let hash = TokenHash::of(&code?.0.0);
    let now = services.clock.now();
    let found = services.links.valid(now).remove(&hash);
    let accounts = services.leader.accounts();
    let is_still_let_in = |(_, maker): &(_, Caller)| {
        let mut shown = maker.token.iter();
        shown.all(|token| accounts.token(token).is_some_and(|view| !view.has_expired(now)))
    };
    let (_, maker) = found.filter(is_still_let_in).ok_or_else(|| {
        let error = UserError::new("this link has been used, or has expired");
        ApiError(StatusCode::UNAUTHORIZED, error.hint("`remuda portal` makes another"))
    })?;
    remark.credit(maker.name().to_string());
    let caller = Caller { user: user_named(&services, maker.name())?, remark, ..maker };
    tokens::create(State(services), caller, Ok(Json(session_request()))).await
}
