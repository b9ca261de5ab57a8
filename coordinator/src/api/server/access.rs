//! The caller of a route, and the checks of what the caller may do to other users' things.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, header::AUTHORIZATION, request::Parts},
};
use remuda_common::{
    auth::users::{AccessRole, AccountKind, User},
    base::{
        error::{ErrorCode, UserError},
        ids::{AttemptId, JobId, NodeName, UserName},
        time::Timestamp,
    },
    job::spec::{Accepted, Identity},
    policy::Groups,
    protocol::enrollment::{MachineKind, NODE_TOKEN_SEPARATOR},
};
use remuda_scheduler::Attempt;
use tokio::time::timeout;

use super::auth_middleware::AuditNote;
use crate::{
    api::{ApiError, Services},
    auth::{
        accounts::{Accounts, Tenure, TokenHash},
        token_life,
    },
};

/// The token in a request's `Authorization` header.
pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// The attempt that a request says it is made for.
pub(crate) struct AttemptClaim {
    pub id: AttemptId,
    /// If set, the claim holds only if the attempt is on this node.
    node: Option<NodeName>,
}

impl AttemptClaim {
    /// An agent sends its node's token after the attempt's. That is what lets an attempt outlast a
    /// rotation: the old key can make any attempt's token, but no node's.
    pub fn of(services: &Services, token: &str) -> Option<Self> {
        let (token, node_token) = token.split_once(NODE_TOKEN_SEPARATOR).unwrap_or((token, ""));
        if let Some(id) = services.vault.attempt_of(token) {
            return Some(Self { id, node: None });
        }
        let id = services.vault.former_attempt_of(token)?;
        let accounts = services.leader.accounts();
        let machine = accounts.machine_with(node_token)?;
        (machine.kind == MachineKind::Node).then(|| Self { id, node: Some(machine.name.clone()) })
    }

    /// Whether the caller may act for this attempt, whose id the claim has.
    pub fn holds_for(&self, attempt: &Attempt) -> bool {
        self.node.as_ref().is_none_or(|node| *node == attempt.grant.node)
    }
}

/// Extracts an agent that calls on behalf of a live attempt.
pub(crate) struct AttemptCaller {
    pub attempt: Attempt,
    pub job: Arc<Accepted>,
}

impl FromRequestParts<Arc<Services>> for AttemptCaller {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        services: &Arc<Services>,
    ) -> Result<Self, ApiError> {
        let unauthenticated = || {
            ApiError::new(
                StatusCode::UNAUTHORIZED,
                UserError::new("the coordinator no longer counts on this attempt"),
            )
        };
        let claim = bearer(&parts.headers)
            .and_then(|token| AttemptClaim::of(services, token))
            .ok_or_else(unauthenticated)?;
        let found = services.leader.read(move |cluster| {
            let (job, attempt) = cluster.scheduler().state().live_attempt(claim.id)?;
            if !claim.holds_for(attempt) {
                return None;
            }
            Some(Self { attempt: attempt.clone(), job: job.accepted.clone() })
        });
        found.await?.ok_or_else(unauthenticated)
    }
}

/// Extracts the user whom the middleware has authenticated.
#[derive(Clone)]
pub(crate) struct Caller {
    pub user: User,
    /// `None` if the user was identified by their uid on a socket.
    pub token: Option<TokenHash>,
    pub tenure: Tenure,
    pub audit_note: AuditNote,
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

/// Fails unless the user has this access role or a higher one. `action` reads on from "may".
pub(crate) fn require_role(
    user: &User,
    min_role: AccessRole,
    action: &str,
) -> Result<(), ApiError> {
    if user.role >= min_role {
        return Ok(());
    }
    let who = match min_role {
        AccessRole::Admin => "an admin",
        AccessRole::Operator => "an operator or an admin",
        _ => "a user",
    };
    Err(forbidden(format!(
        "only {who} may {action}, and {}'s access role is {}",
        user.identity.name, user.role
    )))
}

fn no_user(name: &UserName) -> UserError {
    UserError::new(format!("there is no user {name}"))
        .hint("`remuda user list` has them")
        .code(ErrorCode::NotFound)
}

pub(crate) fn find_user(services: &Services, name: &UserName) -> Result<User, UserError> {
    services.leader.accounts().user(name).cloned().ok_or_else(|| no_user(name))
}

/// Returns a user's identity. If any class is open by group, this first gives the scheduler the
/// user's current groups.
pub(crate) async fn identity_for_scheduling(
    services: &Services,
    name: &UserName,
) -> Result<Identity, ApiError> {
    let User { identity, kind, .. } = find_user(services, name)?;
    if services.leader.policy().groups_of_classes().next().is_some() {
        let person = services.name_service.find_with_uid(name, identity.uid).await?;
        let groups = match person {
            // A service account is in no group, even if the head has an account of that name.
            Some(person) if kind != AccountKind::Service => person.groups.clone(),
            _ => Groups::new(),
        };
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

    /// Whether the caller may manage this user's files and bookings.
    fn acts_for(&self, user: &UserName) -> bool {
        self.is_operator() || self.name() == user
    }

    /// The user whose files a request is about: the one that an operator has `named`, or else the
    /// caller.
    pub fn target_user(
        &self,
        services: &Services,
        named: Option<UserName>,
        action: &str,
    ) -> Result<UserName, ApiError> {
        let name = named.unwrap_or_else(|| self.name().clone());
        let accounts = services.leader.accounts();
        self.require_owner(&name, action)?;
        if accounts.user(&name).is_some() || accounts.was_removed(&name) {
            Ok(name)
        } else {
            Err(no_user(&name).into())
        }
    }

    /// For a job, use [`Self::require_job_owner`].
    pub fn require_owner(&self, owner: &UserName, action: &str) -> Result<(), ApiError> {
        if self.acts_for(owner) {
            Ok(())
        } else {
            Err(forbidden(format!("only {owner} or an operator may {action}")))
        }
    }

    /// Whether a job of `owner` is the caller's own, and not that of an earlier user of their name.
    pub fn owns_job(&self, job: JobId, owner: &UserName) -> bool {
        self.name() == owner && job >= self.tenure.first_job
    }

    /// Whether the caller may read and change a job of `owner`.
    pub fn acts_for_job(&self, job: JobId, owner: &UserName) -> bool {
        self.is_operator() || self.owns_job(job, owner)
    }

    pub fn require_job_owner(
        &self,
        job: JobId,
        owner: &UserName,
        action: &str,
    ) -> Result<(), ApiError> {
        self.require_owner(owner, action)?;
        if self.acts_for_job(job, owner) {
            return Ok(());
        }
        Err(forbidden(format!(
            "job {job} is of an earlier user named {owner}, so only an operator may {action}"
        )))
    }

    /// What to tell the caller if their token will soon expire.
    pub fn expiry_warning(&self, services: &Services) -> Option<String> {
        let accounts = services.leader.accounts();
        token_life::expiry_warning(accounts.token(self.token.as_ref()?)?, services.clock.now())
    }

    fn token_expiry(&self, accounts: &Accounts) -> Option<Timestamp> {
        accounts.token(self.token.as_ref()?)?.expires_at
    }

    /// Whether the caller still has all the access that they had when they were authenticated.
    pub fn keeps_access(&self, accounts: &Accounts, now: Timestamp) -> bool {
        accounts.user(self.name()).is_some_and(|current| current.has_role(self.user.role))
            && accounts.tenure(self.name()) == self.tenure
            && self.token.as_ref().is_none_or(|token| accounts.honours(token))
            && self.token_expiry(accounts).is_none_or(|expiry| now < expiry)
    }

    /// Completes when the caller loses their access: their token stops working, or they leave, are
    /// removed or are given a lower access role. A long response uses this to end.
    pub fn access_revoked(&self, services: &Services) -> impl Future<Output = ()> + use<> {
        let caller = self.clone();
        let clock = services.clock;
        let mut changes = services.leader.watch_accounts();
        async move {
            loop {
                let accounts = changes.borrow_and_update().clone();
                let now = clock.now();
                if !caller.keeps_access(&accounts, now) {
                    return;
                }
                let expiry = caller.token_expiry(&accounts);
                let time_left = expiry.map_or(Duration::MAX, |at| at.since(now));
                // A stopping leader's streams must break. A client would take a clean end for the whole data.
                if let Ok(Err(_leader_has_stopped)) = timeout(time_left, changes.changed()).await {
                    return std::future::pending().await;
                }
            }
        }
    }
}

pub(crate) fn forbidden(message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, UserError::new(message))
}
