//! Refuses the access that a restore or a repair has brought back, until an admin has reviewed it.

use axum::http::StatusCode;
use remuda_common::base::error::UserError;

use super::{
    connections::Peer,
    identity::Principal,
    permissions::{Effect, Rule},
};
use crate::{
    api::{ApiError, Services},
    auth::{accounts::TokenHash, suspension::Suspension},
};

const MESSAGE: &str = "the cluster has been restored or repaired, and access is suspended until root on a head confirms `remuda review`";

/// Nodes are not suspended here, so that running jobs go on. They get no new work until the review.
fn is_suspended(
    services: &Services,
    suspension: &Suspension,
    principal: &Principal,
    token: Option<&str>,
    peer: &Peer,
) -> bool {
    match (principal, token) {
        (Principal::Machine(_) | Principal::Attempt(_) | Principal::Head, _) => false,
        (_, Some(token)) => {
            let hash = TokenHash::of(token);
            let is_roots = hash == TokenHash::of(&services.credentials.admin_token.0);
            !is_roots && suspension.tokens.contains(&hash)
        }
        (Principal::User(user, _), None) => {
            let is_on_a_head = matches!(peer, Peer::Local { .. } | Peer::OnOtherHead { .. });
            !is_on_a_head || user.identity.name != services.founder.name
        }
        (Principal::JoinToken(_), None) => true,
    }
}

/// Fails if the caller's access is suspended.
pub(super) fn check(
    services: &Services,
    rule: &Rule,
    principal: &Principal,
    token: Option<&str>,
    peer: &Peer,
) -> Result<(), ApiError> {
    let accounts = services.leader.accounts();
    let Some(suspension) = accounts.suspension() else { return Ok(()) };
    if !is_suspended(services, suspension, principal, token, peer) {
        return Ok(());
    }
    // A command that follows a job waits out status 503, and so outlasts the review as its job does.
    let status = match rule.effect {
        Effect::Changes => StatusCode::FORBIDDEN,
        Effect::Reads | Effect::Streams | Effect::OpensSession => StatusCode::SERVICE_UNAVAILABLE,
    };
    Err(ApiError::new(status, UserError::new(MESSAGE)))
}
