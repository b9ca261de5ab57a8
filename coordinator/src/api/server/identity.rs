//! Finds out who is calling: by a token, or by the uid at the other end of a socket.

use std::sync::Arc;

use axum::http::StatusCode;
use remuda_common::{
    api::audit::{AuditEntry, AuditOutcome},
    auth::{
        token::Token,
        users::{AccessLoss, AccountKind, TokenKind, TokenView, User},
    },
    base::{
        error::{UserError, quoted},
        ids::{AttemptId, UserName},
    },
    job::spec::Identity,
    protocol::enrollment::{LocalUser, MachineKind},
};

use super::{
    access::{AttemptClaim, forbidden},
    connections::Peer,
    leavers,
};
use crate::{
    api::{ApiError, Services},
    auth::{
        accounts::{Accounts, Machine, TokenHash, check_identity},
        listing::{Subject, this_head},
        nss::{Freshness, Key},
    },
    leader::AccountCheck,
};

/// Who has made a request.
pub(crate) enum Principal {
    /// A user, with the token that they sent, if any.
    User(User, Option<TokenHash>),
    /// A machine that has yet to join, with its join token.
    JoinToken(TokenView),
    Machine(Machine),
    /// An agent, on behalf of one attempt.
    Attempt(AttemptId),
    Head,
}

impl Principal {
    /// The name in messages and in the audit log.
    pub fn name(&self) -> String {
        match self {
            Self::User(user, _) => user.identity.name.to_string(),
            Self::JoinToken(token) => format!("{} token {}", token.kind, token.id),
            Self::Machine(machine) => format!("{} {}", machine.kind, machine.name),
            Self::Attempt(id) => format!("attempt {id}"),
            Self::Head => "another head".to_owned(),
        }
    }
}

fn unauthenticated(error: UserError) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, error)
}

fn machine_removed() -> UserError {
    UserError::new("this machine has been removed from the cluster")
        .hint("`remuda join TOKEN` adds it again")
}

fn no_known_token() -> UserError {
    UserError::new("the request has no token that this cluster knows")
        .hint("`remuda login` saves one")
}

/// Works out, from a token's own content, why the cluster does not accept it.
fn explain_invalid_token(services: &Services, text: &str) -> UserError {
    let token = match text.parse::<Token>() {
        Ok(token) => token,
        Err(_) if text.starts_with("machine.") => return machine_removed(),
        Err(malformed) if text.starts_with("remuda_") => return malformed,
        Err(_) => return no_known_token(),
    };
    if token.issuer != services.credentials.token_issuer.issuer {
        return UserError::new("the token is of another cluster");
    }
    // A renewal changes only the coordinator's record of the expiry.
    let accounts = services.leader.accounts();
    let on_record = accounts.token(&TokenHash::of(text));
    let message = match on_record.map_or(token.expires_at, |view| view.expires_at) {
        Some(at) if at <= services.clock.now() => format!("the token expired at {at:#}"),
        _ if token.kind == TokenKind::Node => "the token has been revoked, or the coordinator has \
            not been restarted since `remuda init` asked for that"
            .to_owned(),
        _ => "the token has been revoked".to_owned(),
    };
    UserError::new(message).hint("`remuda token create` makes another")
}

/// Checks that jobs may run as this identity. The coordinator's own user is refused, because its
/// jobs could read the cluster's keys.
pub(crate) fn check_account(services: &Services, identity: &Identity) -> Result<(), UserError> {
    check_identity(identity, services.config.allow_root)?;
    let is_coordinators_uid =
        identity.uid == nix::unistd::geteuid().as_raw() && identity.uid != services.founder.uid;
    if is_coordinators_uid || identity.name == UserName::scheduler() {
        Err(UserError::new(format!("{} has remuda's own name or uid", identity.name)))
    } else {
        Ok(())
    }
}

/// The refusal of an account that the name service gives no access.
fn access_lost(services: &Services, user: &User, loss: AccessLoss) -> ApiError {
    if user.lost_access.is_none()
        && let Some(trouble) = services.name_service.trouble()
    {
        return ApiError::unavailable(trouble);
    }
    let error = UserError::new(loss.describe(&user.identity.name));
    unauthenticated(error.hint("if that is a mistake, ask an admin"))
}

/// An account as the name service has it now. This records an account that has got its access back.
/// A loss is left for `leavers` to record, which can tell it from an outage.
async fn as_listed_now(
    services: &Services,
    accounts: &Accounts,
    user: &User,
) -> Result<User, ApiError> {
    let name = &user.identity.name;
    let head = this_head();
    let subject = Subject { user, listing: accounts.listing(name), head: &head };
    if *name == services.founder.name || (user.lost_access.is_none() && !subject.is_listed()) {
        return Ok(user.clone());
    }
    let Ok(sighting) = services.name_service.sight(&user.identity, Freshness::Cached).await else {
        // While the name service does not answer, the account stays as it was.
        return match user.lost_access {
            Some(loss) => Err(access_lost(services, user, loss)),
            None => Ok(user.clone()),
        };
    };
    let verdict = subject.judge(&sighting, &services.leader.policy().access);
    let current = verdict.user.clone();
    if let Some(loss) = current.lost_access {
        return Err(access_lost(services, user, loss));
    }
    check_account(services, &current.identity).map_err(unauthenticated)?;
    if current != *user && (user.lost_access.is_some() || current.role >= user.role) {
        let check = AccountCheck { before: user.clone(), verdict, is_doubtful: true };
        leavers::apply(services, vec![check]).await?;
    }
    Ok(current)
}

/// Creates the account of a user whose groups give them one.
async fn as_new_member(
    services: &Services,
    name: &UserName,
    uid: u32,
    peer: &Peer,
) -> Result<User, ApiError> {
    let person = services.name_service.find_with_uid(name, uid).await?;
    let role =
        person.as_ref().and_then(|person| services.leader.policy().access.role_of(&person.groups));
    let (person, role) = person.zip(role).ok_or_else(|| {
        let error =
            UserError::new(format!("{name} has no account, and is in no group that gives one"));
        unauthenticated(error.hint(format!("an admin adds one with `remuda user add {name}`")))
    })?;
    let identity = Identity { name: name.clone(), ..person.identity.clone() };
    let user = User::new(identity, role, AccountKind::Member);
    check_account(services, &user.identity).map_err(unauthenticated)?;
    if services.leader.add_member(user.clone()).await? {
        let entry = AuditEntry {
            time: services.clock.now(),
            who: Some(name.to_string()),
            from: peer.to_string(),
            action: "get an account from a group".to_owned(),
            request: String::new(),
            outcome: AuditOutcome::Done,
            detail: Some(format!("{name} is {role}, with uid {uid}")),
        };
        services.audit.add(entry).await;
    }
    Ok(user)
}

/// Finds the account of a local user. Its uid must match as well as its name.
async fn by_name(
    services: &Services,
    accounts: &Accounts,
    name: &UserName,
    uid: u32,
    peer: &Peer,
) -> Result<User, ApiError> {
    match accounts.user(name) {
        None if accounts.was_removed(name) => Err(unauthenticated(UserError::new(format!(
            "{name} has been removed from the cluster"
        )))),
        Some(user) if user.identity.uid != uid => {
            let known_uid = user.identity.uid;
            let message = format!("{name} has uid {uid} here, and uid {known_uid} in the cluster");
            let hint =
                "if the name was someone else's before, an admin removes that user and adds you";
            Err(unauthenticated(UserError::new(message).hint(hint)))
        }
        Some(user) if user.kind == AccountKind::Service => Err(unauthenticated(UserError::new(
            format!("{name} is a service account, and needs its token"),
        ))),
        Some(user) => as_listed_now(services, accounts, user).await,
        None => as_new_member(services, name, uid, peer).await,
    }
}

fn no_usable_name(uid: u32) -> ApiError {
    let error = UserError::new(format!("uid {uid} has no name that remuda can use"));
    unauthenticated(error.hint("`remuda login` takes a token"))
}

/// The name of a user whom a login host or another head vouches for.
fn name_of(user: &LocalUser) -> Result<UserName, ApiError> {
    let name = user.name.as_ref().and_then(|name| name.parse().ok());
    name.ok_or_else(|| no_usable_name(user.uid))
}

/// Identifies a request that has no token, by the uid that its connection comes from.
async fn by_peer(services: &Services, accounts: &Accounts, peer: &Peer) -> Result<User, ApiError> {
    let (name, uid) = match peer {
        Peer::Remote(_) => return Err(unauthenticated(no_known_token())),
        // Root on a head acts as the cluster's founder.
        Peer::Local { uid: 0 } | Peer::OnOtherHead { user: LocalUser { uid: 0, .. }, .. } => {
            (services.founder.name.clone(), services.founder.uid)
        }
        Peer::Local { uid } => {
            let person = services.name_service.find(Key::Uid(*uid)).await?;
            let person = person.ok_or_else(|| no_usable_name(*uid))?;
            (person.identity.name.clone(), *uid)
        }
        Peer::OnOtherHead { user, .. } => (name_of(user)?, user.uid),
        Peer::Relayed { host, credential, user } => {
            // The login host may have been removed since it opened this connection.
            let login_host = accounts.machine(MachineKind::LoginHost, host);
            if login_host.is_none_or(|known| known.token != *credential) {
                return Err(unauthenticated(machine_removed()));
            }
            if user.uid == 0 {
                return Err(forbidden(format!(
                    "root on {} is nobody to the cluster; use your own account",
                    quoted(host.as_str())
                )));
            }
            (name_of(user)?, user.uid)
        }
    };
    by_name(services, accounts, &name, uid, peer).await
}

/// Identifies a request by its token or, if it has none, by its connection.
pub(crate) async fn identify(
    services: &Arc<Services>,
    token: Option<&str>,
    peer: &Peer,
) -> Result<Principal, ApiError> {
    let accounts = services.leader.accounts();
    let Some(token) = token else {
        return Ok(Principal::User(by_peer(services, &accounts, peer).await?, None));
    };
    if let Some(claim) = AttemptClaim::of(services, token) {
        return Ok(Principal::Attempt(claim.id));
    }
    if let Some(machine) = accounts.machine_with(token) {
        return Ok(Principal::Machine(machine.clone()));
    }
    let hash = TokenHash::of(token);
    if hash == TokenHash::of(&services.credentials.keys.head_token().0) {
        return Ok(Principal::Head);
    }
    let invalid_token = || unauthenticated(explain_invalid_token(services, token));
    let now = services.clock.now();
    let view =
        accounts.token(&hash).filter(|view| !view.has_expired(now)).ok_or_else(invalid_token)?;
    if let Some(sponsor) =
        accounts.issued_token(&hash).and_then(|token| accounts.lapsed_sponsor(token))
    {
        let error =
            UserError::new(format!("the token comes from {sponsor}, who is no longer an admin"));
        return Err(unauthenticated(error.hint("`remuda token create` makes another")));
    }
    match view.kind {
        TokenKind::Node | TokenKind::LoginHost | TokenKind::Head => {
            Ok(Principal::JoinToken(view.clone()))
        }
        TokenKind::Monitor => Err(invalid_token()),
        TokenKind::User => {
            let user = view.user.as_ref().and_then(|name| accounts.user(name));
            let user = as_listed_now(services, &accounts, user.ok_or_else(invalid_token)?).await?;
            Ok(Principal::User(user, Some(hash)))
        }
    }
}
