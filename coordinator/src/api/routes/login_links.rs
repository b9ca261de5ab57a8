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
            access::{Caller, find_user},
            auth_middleware::AuditNote,
        },
    },
    auth::accounts::{TokenHash, random_secret},
};

const LIFE: Seconds = Seconds::minutes(15);
const MAX_PER_USER: usize = 20;

struct LoginLink {
    expires_at: Timestamp,
    maker: Caller,
}

/// The unused links, by the hash of their code. They are in memory alone, and end with the leader.
#[derive(Default)]
pub(crate) struct LoginLinks(Mutex<BTreeMap<TokenHash, LoginLink>>);

impl LoginLinks {
    fn valid(&self, now: Timestamp) -> MutexGuard<'_, BTreeMap<TokenHash, LoginLink>> {
        let mut all = lock(&self.0);
        all.retain(|_, link| now < link.expires_at);
        all
    }
}

/// Makes a link. If the user has too many, their oldest stops working.
pub(crate) async fn create(State(services): Shared, caller: Caller) -> Json<PortalLink> {
    let code = random_secret();
    let now = services.clock.now();
    let mut all = services.login_links.valid(now);
    let of_user = all.iter().filter(|(_, link)| link.maker.name() == caller.name());
    if of_user.clone().count() >= MAX_PER_USER
        && let Some((oldest, _)) = of_user.min_by_key(|(_, link)| link.expires_at)
    {
        let oldest = oldest.clone();
        all.remove(&oldest);
    }
    all.insert(TokenHash::of(&code), LoginLink { expires_at: now + LIFE, maker: caller });
    let portal = services.credentials.token_issuer.url.clone();
    let path = format!("/login/{code}");
    Json(PortalLink { portal, path, expires_at: now + LIFE })
}

/// Uses a link up, and gives a token for its maker.
pub(crate) async fn redeem(
    State(services): Shared,
    Extension(audit_note): Extension<AuditNote>,
    code: Result<Json<Secret>, JsonRejection>,
) -> Result<Json<NewToken>, ApiError> {
    let hash = TokenHash::of(&code?.0.0);
    let now = services.clock.now();
    let found = services.login_links.valid(now).remove(&hash);
    let accounts = services.leader.accounts();
    // A link must not outlive its maker's access, or the token that it was made with.
    let is_valid = |link: &LoginLink| link.maker.keeps_access(&accounts, now);
    let LoginLink { maker, .. } = found.filter(is_valid).ok_or_else(|| {
        let error = UserError::new("this link has been used, or has expired");
        ApiError::new(StatusCode::UNAUTHORIZED, error.hint("`remuda portal` makes another"))
    })?;
    audit_note.set_caller(maker.name().to_string());
    let caller = Caller { user: find_user(&services, maker.name())?, audit_note, ..maker };
    tokens::create(State(services), caller, Ok(Json(session_request()))).await
}
