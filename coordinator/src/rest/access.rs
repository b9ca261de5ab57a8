//! Who is calling, and what they may do.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, header::AUTHORIZATION, request::Parts},
};
use remuda_common::{
    api::{AccessRole, User},
    ids::UserName,
    mistake::Mistake,
    spec::{Accepted, Identity},
};
use remuda_scheduler::Attempt;

use super::ApiError;
use crate::{Services, accounts::TokenHash};

pub(super) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// An agent, on behalf of an attempt that is live.
pub(super) struct Runner {
    pub attempt: Attempt,
    pub job: Arc<Accepted>,
}

impl FromRequestParts<Arc<Services>> for Runner {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        services: &Arc<Services>,
    ) -> Result<Self, ApiError> {
        let refusal = || {
            ApiError(
                StatusCode::UNAUTHORIZED,
                Mistake::new("the coordinator no longer counts on this attempt"),
            )
        };
        let id = bearer(&parts.headers)
            .and_then(|token| services.vault.attempt_of(token))
            .ok_or_else(refusal)?;
        let found = services.leader.read(move |cluster| {
            let (job, attempt) = cluster.scheduler.state().live_attempt(id)?;
            Some(Self { attempt: attempt.clone(), job: job.accepted.clone() })
        });
        found.await?.ok_or_else(refusal)
    }
}

pub(super) struct Caller(pub User);

impl FromRequestParts<Arc<Services>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        services: &Arc<Services>,
    ) -> Result<Self, ApiError> {
        let accounts = services.leader.accounts.borrow();
        let user =
            bearer(&parts.headers).and_then(|token| accounts.holder_of(&TokenHash::of(token)));
        user.cloned().map(Self).ok_or_else(|| {
            let mistake = Mistake::new("the request has no token that this cluster knows")
                .hint("an admin makes one with `remuda user add NAME` or `remuda user token NAME`");
            ApiError(StatusCode::UNAUTHORIZED, mistake)
        })
    }
}

impl Caller {
    pub fn name(&self) -> &UserName {
        &self.0.identity.name
    }

    pub fn acts_for(&self, user: &UserName) -> bool {
        self.is_admin() || self.name() == user
    }

    pub fn is_admin(&self) -> bool {
        self.0.role == AccessRole::Admin
    }

    /// The caller, or the user that an admin has named.
    pub fn or_named(
        &self,
        services: &Services,
        named: Option<&UserName>,
        to: &str,
    ) -> Result<Identity, ApiError> {
        let name = named.unwrap_or(self.name());
        self.require_owner(name, to)?;
        let found = services.leader.accounts.borrow().user(name).map(|user| user.identity.clone());
        Ok(found.ok_or_else(|| {
            Mistake::new(format!("there is no user {name}")).hint("`remuda user list` has them")
        })?)
    }

    pub fn require_admin(&self, to: &str) -> Result<(), ApiError> {
        match self.0.role {
            AccessRole::Admin => Ok(()),
            AccessRole::User => Err(forbidden(format!("only an admin may {to}"))),
        }
    }

    pub fn require_owner(&self, owner: &UserName, to: &str) -> Result<(), ApiError> {
        match self.acts_for(owner) {
            true => Ok(()),
            false => Err(forbidden(format!("only {owner} or an admin may {to}"))),
        }
    }
}

pub(super) fn forbidden(message: String) -> ApiError {
    ApiError(StatusCode::FORBIDDEN, Mistake::new(message))
}
