//! The caller of a route, and what they may do to what is another's.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, header::AUTHORIZATION, request::Parts},
};
use remuda_common::{
    auth::users::{AccessRole, AccountKind, User},
    base::{
        error::{ErrorCode, UserError},
        ids::UserName,
    },
    job::spec::{Accepted, Identity},
};
use remuda_scheduler::Attempt;

use super::auth_middleware::Remark;
use crate::{
    api::{ApiError, Services},
    auth::accounts::TokenHash,
};

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// An agent, on behalf of an attempt that is live.
pub(crate) struct Runner {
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
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                UserError::new("the coordinator no longer counts on this attempt"),
            )
        };
        let id = bearer(&parts.headers)
            .and_then(|token| services.vault.attempt_of(token))
            .ok_or_else(refusal)?;
        let found = services.leader.read(move |cluster| {
            let (job, attempt) = cluster.scheduler().state().live_attempt(id)?;
            Some(Self { attempt: attempt.clone(), job: job.accepted.clone() })
        });
        found.await?.ok_or_else(refusal)
    }
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub user: User,
    pub token: Option<TokenHash>,
    pub remark: Remark,
}

impl FromRequestParts<Arc<Services>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Services>) -> Result<Self, ApiError> {
        parts
            .extensions
            .get()
            .cloned()
            .ok_or_else(|| forbidden("only a user may do this".to_owned()))
    }
}

pub(crate) fn at_least(user: &User, least: AccessRole, to: &str) -> Result<(), ApiError> {
    let who = match least {
        _ if user.role >= least => return Ok(()),
        AccessRole::Admin => "an admin",
        AccessRole::Operator => "an operator or an admin",
        _ => "a user",
    };
    Err(forbidden(format!(
        "only {who} may {to}, and {}'s access role is {}",
        user.identity.name, user.role
    )))
}

fn no_user(name: &UserName) -> UserError {
    UserError::new(format!("there is no user {name}"))
        .hint("`remuda user list` has them")
        .code(ErrorCode::NotFound)
}

pub(crate) fn user_named(services: &Services, name: &UserName) -> Result<User, UserError> {
    services.leader.accounts().user(name).cloned().ok_or_else(|| no_user(name))
}

/// Tells the scheduler their groups, if a class goes by any.
pub(crate) async fn for_classes(
    services: &Services,
    name: &UserName,
) -> Result<Identity, ApiError> {
    let User { identity, kind, .. } = user_named(services, name)?;
    if services.leader.policy().groups_of_classes().next().is_some() {
        let person = services
            .directory
            .same_as(name, identity.uid)
            .await?
            .filter(|_| kind != AccountKind::Service);
        let groups = person.map(|person| person.groups.clone()).unwrap_or_default();
        services.leader.set_groups(name.clone(), groups).await?;
    }
    Ok(identity)
}

impl Caller {
    pub fn name(&self) -> &UserName {
        &self.user.identity.name
    }

    pub fn is_operator(&self) -> bool {
        self.user.role >= AccessRole::Operator
    }

    pub fn acts_for(&self, user: &UserName) -> bool {
        self.is_operator() || self.name() == user
    }

    /// Whose files are meant: the caller's, or those of the user that an operator has named.
    pub fn or_named(
        &self,
        services: &Services,
        named: Option<UserName>,
        to: &str,
    ) -> Result<UserName, ApiError> {
        let name = named.unwrap_or_else(|| self.name().clone());
        let accounts = services.leader.accounts();
        self.require_owner(&name, to)?;
        if accounts.user(&name).is_some() || accounts.was_removed(&name) {
            Ok(name)
        } else {
            Err(no_user(&name).into())
        }
    }

    pub fn require_owner(&self, owner: &UserName, to: &str) -> Result<(), ApiError> {
        if self.acts_for(owner) {
            Ok(())
        } else {
            Err(forbidden(format!("only {owner} or an operator may {to}")))
        }
    }

    /// Ends when their token expires or is revoked, or they are removed or given a lesser access role.
    pub fn dismissal(&self, services: &Services) -> impl Future<Output = ()> + use<> {
        let Self { user, token, .. } = self.clone();
        let mut accounts = services.leader.watch_accounts();
        let expires_at =
            token.as_ref().and_then(|token| accounts.borrow().token(token)?.expires_at);
        let left = expires_at.map_or(Duration::MAX, |at| at.since(services.clock.now()));
        async move {
            let dismissed = accounts.wait_for(|accounts| {
                accounts.user(&user.identity.name).is_none_or(|now| now.role < user.role)
                    || token.as_ref().is_some_and(|token| accounts.token(token).is_none())
            });
            // When the leader stops, its streams must break. One that ended would be taken for whole.
            if tokio::time::timeout(left, dismissed).await.is_ok_and(|it| it.is_err()) {
                std::future::pending().await
            }
        }
    }
}

pub(crate) fn forbidden(message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, UserError::new(message))
}
