//! Finds out who is calling: by a token, or by the uid at the other end of a socket.

use std::sync::Arc;

use axum::http::StatusCode;
use remuda_common::{
    api::audit::{AuditEntry, Outcome},
    auth::{
        token::Token,
        users::{AccountKind, TokenKind, TokenView, User},
    },
    base::{
        error::{UserError, quoted},
        ids::{AttemptId, UserName},
    },
    job::spec::Identity,
    protocol::enrollment::{LocalUser, MachineKind},
};

use super::{access::forbidden, connections::Peer};
use crate::{
    api::{ApiError, Services},
    auth::{
        accounts::{Accounts, Machine, TokenHash, check_identity},
        nss::Key,
    },
};

pub(crate) enum Party {
    /// With the token that they have shown, if any.
    User(User, Option<TokenHash>),
    Invitation(TokenView),
    Machine(Machine),
    Attempt(AttemptId),
    Head,
}

impl Party {
    pub fn name(&self) -> String {
        match self {
            Self::User(user, _) => user.identity.name.to_string(),
            Self::Invitation(token) => format!("{} token {}", token.kind, token.id),
            Self::Machine(machine) => format!("{} {}", machine.kind, machine.name),
            Self::Attempt(id) => format!("attempt {id}"),
            Self::Head => "another head".to_owned(),
        }
    }
}

fn unknown(error: UserError) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, error)
}

fn why_unknown(services: &Services, token: &str) -> UserError {
    const ANOTHER: &str = "`remuda token create` makes another";
    match token.parse::<Token>() {
        Ok(token) if token.issuer != services.credentials.token_issuer.issuer => {
            UserError::new("the token is of another cluster")
        }
        Ok(Token { expires_at: Some(at), .. }) if at <= services.clock.now() => {
            UserError::new(format!("the token expired at {at:#}")).hint(ANOTHER)
        }
        Ok(Token { kind: TokenKind::Node, .. }) => UserError::new("the token has been revoked, or the coordinator has not been restarted since `remuda init` asked for that").hint(ANOTHER),
        Ok(_) => UserError::new("the token has been revoked").hint(ANOTHER),
        Err(_) if token.starts_with("machine.") => {
            UserError::new("this machine has been removed from the cluster")
                .hint("`remuda join TOKEN` adds it again")
        }
        Err(mangled) if token.starts_with("remuda_") => mangled,
        Err(_) => UserError::new("the request has no token that this cluster knows")
            .hint("`remuda login` saves one"),
    }
}

/// Whatever runs as the coordinator's own user could read its keys.
pub(crate) fn check_account(services: &Services, identity: &Identity) -> Result<(), UserError> {
    check_identity(identity, services.config.allow_root)?;
    let is_own =
        identity.uid == nix::unistd::geteuid().as_raw() && identity.uid != services.founder.uid;
    if is_own || identity.name == UserName::scheduler() {
        Err(UserError::new(format!("{} has remuda's own name or uid", identity.name)))
    } else {
        Ok(())
    }
}

/// A member's account is made at first use, and follows the name service from then on.
async fn as_member(
    services: &Services,
    name: &UserName,
    uid: u32,
    peer: &Peer,
) -> Result<User, ApiError> {
    let person = services.directory.same_as(name, uid).await?;
    let role =
        person.as_ref().and_then(|person| services.leader.policy().access.role_of(&person.groups));
    let (person, role) = person.zip(role).ok_or_else(|| {
        let error =
            UserError::new(format!("{name} has no account, and is in no group that gives one"));
        unknown(error.hint(format!("an admin adds one with `remuda user add {name}`")))
    })?;
    let user = User {
        identity: Identity { name: name.clone(), ..person.identity.clone() },
        role,
        kind: AccountKind::Member,
    };
    check_account(services, &user.identity).map_err(unknown)?;
    if services.leader.accounts().user(name) == Some(&user) {
        return Ok(user);
    }
    if services.leader.set_member(user.clone()).await? {
        let entry = AuditEntry {
            time: services.clock.now(),
            who: Some(name.to_string()),
            from: peer.to_string(),
            action: "get an account from a group".to_owned(),
            request: String::new(),
            outcome: Outcome::Done,
            detail: Some(format!("{name} is {role}, with uid {uid}")),
        };
        services.audit.add(entry).await;
    }
    Ok(user)
}

async fn by_name(
    services: &Services,
    accounts: &Accounts,
    name: &UserName,
    uid: u32,
    peer: &Peer,
) -> Result<User, ApiError> {
    match accounts.user(name) {
        None if accounts.was_removed(name) => {
            Err(unknown(UserError::new(format!("{name} has been removed from the cluster"))))
        }
        Some(user) if user.identity.uid != uid => Err(unknown(UserError::new(format!(
            "{name} has uid {uid} here, and uid {} in the cluster",
            user.identity.uid
        )))),
        Some(user) if user.kind == AccountKind::Service => Err(unknown(UserError::new(format!(
            "{name} is a service account, and needs its token"
        )))),
        Some(user) if user.kind == AccountKind::Person => Ok(user.clone()),
        _ => as_member(services, name, uid, peer).await,
    }
}

async fn by_peer(services: &Services, accounts: &Accounts, peer: &Peer) -> Result<User, ApiError> {
    let nameless = |uid| {
        unknown(
            UserError::new(format!("uid {uid} has no name that remuda can use"))
                .hint("`remuda login` takes a token"),
        )
    };
    let (name, uid) = match peer {
        Peer::Remote(_) => return Err(unknown(why_unknown(services, ""))),
        Peer::OnOtherHead { user: LocalUser { uid: uid @ 1.., name }, .. } => {
            (name.as_ref().and_then(|name| name.parse().ok()).ok_or_else(|| nameless(uid))?, *uid)
        }
        Peer::Local { uid: 0 } | Peer::OnOtherHead { .. } => {
            (services.founder.name.clone(), services.founder.uid)
        }
        Peer::Local { uid } => (
            services
                .directory
                .find(Key::Uid(*uid))
                .await?
                .ok_or_else(|| nameless(uid))?
                .identity
                .name
                .clone(),
            *uid,
        ),
        Peer::Relayed { host, credential, user: LocalUser { uid, name } } => {
            if accounts
                .machine(MachineKind::LoginHost, host)
                .is_none_or(|known| known.token != *credential)
            {
                return Err(unknown(why_unknown(services, "machine.")));
            }
            if *uid == 0 {
                let fault = format!(
                    "root on {} is nobody to the cluster; use your own account",
                    quoted(host.as_str())
                );
                return Err(forbidden(fault));
            }
            (name.as_ref().and_then(|name| name.parse().ok()).ok_or_else(|| nameless(uid))?, *uid)
        }
    };
    by_name(services, accounts, &name, uid, peer).await
}

pub(crate) async fn identify(
    services: &Arc<Services>,
    token: Option<&str>,
    peer: &Peer,
) -> Result<Party, ApiError> {
    let accounts = services.leader.accounts();
    let Some(token) = token else {
        return Ok(Party::User(by_peer(services, &accounts, peer).await?, None));
    };
    if let Some(id) = services.vault.attempt_of(token) {
        return Ok(Party::Attempt(id));
    }
    if let Some(machine) = accounts.machine_with(token) {
        return Ok(Party::Machine(machine.clone()));
    }
    let hash = TokenHash::of(token);
    let refusal = || unknown(why_unknown(services, token));
    if hash == TokenHash::of(&services.credentials.keys.head_token().0) {
        return Ok(Party::Head);
    }
    let view = accounts
        .token(&hash)
        .filter(|view| !view.has_expired(services.clock.now()))
        .ok_or_else(refusal)?;
    match (view.kind, view.user.as_ref().and_then(|name| accounts.user(name))) {
        (TokenKind::Node | TokenKind::LoginHost | TokenKind::Head, _) => {
            Ok(Party::Invitation(view.clone()))
        }
        (TokenKind::User, Some(User { identity, kind: AccountKind::Member, .. })) => Ok(
            Party::User(as_member(services, &identity.name, identity.uid, peer).await?, Some(hash)),
        ),
        (TokenKind::User, Some(user)) => Ok(Party::User(user.clone(), Some(hash))),
        _ => Err(refusal()),
    }
}
