//! Who is calling, and what they may do.

use std::sync::Arc;

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
};
use remuda_common::{
    api::{AccessRole, User},
    ids::UserName,
    mistake::Mistake,
};

use super::ApiError;
use crate::{Services, accounts::TokenHash};

pub(super) struct Caller(pub User);

impl FromRequestParts<Arc<Services>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        services: &Arc<Services>,
    ) -> Result<Self, ApiError> {
        let header = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = header.and_then(|header| header.split_once(' '));
        let token = token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let accounts = services.leader.accounts.borrow();
        let user = token.and_then(|(_, token)| accounts.holder_of(&TokenHash::of(token.trim())));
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
        self.0.role == AccessRole::Admin || self.name() == user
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

fn forbidden(message: String) -> ApiError {
    ApiError(StatusCode::FORBIDDEN, Mistake::new(message))
}
