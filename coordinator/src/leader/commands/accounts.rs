//! Commands that set up the first accounts, and that change tokens and secrets.

use remuda_common::{
    auth::users::{AccessRole, AccountKind, TokenKind, TokenView, User},
    base::{
        error::{ErrorCode, UserError},
        ids::{SecretName, UserName},
        limits,
        time::Timestamp,
    },
    job::spec::Identity,
    policy::Groups,
    protocol::heads::HeadId,
};
use remuda_scheduler::Input;

use super::CommandError;
use crate::{
    auth::{
        accounts::{AccountChange, IssuedToken, TokenHash},
        vault::SealedSecret,
    },
    journal::record::Change,
    leader::{Cluster, Handle},
    util::unavailable::Unavailable,
};

const MAX_TOKENS_PER_USER: usize = 100;
/// The limit for each kind of token that belongs to no user.
const MAX_TOKENS_OF_A_KIND: usize = 1000;
const ADMIN_TOKEN_NOTE: &str = "kept in the coordinator's state folder";

impl Handle {
    /// Gives the scheduler a user's groups. It does not wait for the round.
    pub async fn set_groups(&self, user: UserName, groups: Groups) -> Result<(), Unavailable> {
        self.enqueue(|cluster, now| cluster.handle(now, Input::Groups { user, groups })).await
    }

    /// Makes the founder an admin, with `token` in place of any token that this head had before.
    /// It writes nothing if all of that is so already.
    pub async fn admit_founder(
        &self,
        founder: Identity,
        head: HeadId,
        token: String,
    ) -> Result<(), Unavailable> {
        let user = User::new(founder, AccessRole::Admin, AccountKind::Person);
        let name = &user.identity.name;
        let accounts = self.accounts();
        let known_token = accounts.token(&TokenHash::of(&token));
        if known_token.is_none_or(|view| view.user.as_ref() != Some(name)) {
            let replace = move |cluster: &mut Cluster, now| {
                replace_admin_token(cluster, now, user, &head, &token);
            };
            self.change(replace).await
        } else if accounts.user(name) != Some(&user) {
            self.change(|cluster, _| cluster.change_accounts(AccountChange::UserSet(user))).await
        } else {
            Ok(())
        }
    }

    /// Applies the account changes that `remuda init` has prepared.
    pub async fn add_initial_accounts(
        &self,
        changes: Vec<AccountChange>,
    ) -> Result<(), Unavailable> {
        self.change(|cluster, _| {
            for change in changes {
                cluster.change_accounts(change);
            }
        })
        .await
    }

    pub async fn issue_token(
        &self,
        hash: TokenHash,
        issued: IssuedToken,
    ) -> Result<(), CommandError> {
        Ok(self.change(|cluster, now| issue_token(cluster, now, hash, issued)).await??)
    }

    /// Moves a token's expiry. It does nothing if the token has been revoked meanwhile.
    pub async fn set_token_expiry(
        &self,
        hash: TokenHash,
        at: Timestamp,
    ) -> Result<(), Unavailable> {
        self.change(move |cluster, _| {
            if let Some(mut token) = cluster.registry().accounts.issued_token(&hash).cloned() {
                token.view.expires_at = Some(at);
                cluster.change_accounts(AccountChange::TokenChanged(hash, token));
            }
        })
        .await
    }

    pub async fn revoke_token(&self, hash: TokenHash) -> Result<(), Unavailable> {
        self.change(|cluster, _| cluster.change_accounts(AccountChange::TokenRevoked(hash))).await
    }

    pub async fn set_secret(
        &self,
        user: UserName,
        name: SecretName,
        value: SealedSecret,
    ) -> Result<(), CommandError> {
        self.change(move |cluster, _| {
            let max = limits::SECRETS_PER_USER;
            if let Some(secrets) = cluster.registry().secrets.get(&user)
                && secrets.len() >= max
                && !secrets.contains_key(&name)
            {
                return Err(UserError::new(format!("a user has at most {max} secrets"))
                    .code(ErrorCode::StoreFull)
                    .into());
            }
            cluster.record(Change::SecretSet { user, name, value: Some(value) });
            Ok(())
        })
        .await?
    }

    pub async fn remove_secret(
        &self,
        user: UserName,
        name: SecretName,
    ) -> Result<(), CommandError> {
        self.change(move |cluster, _| {
            if cluster.registry().secret(&user, &name).is_none() {
                let error = UserError::new(format!("{user} has no secret {name}"));
                return Err(CommandError::NotFound(error.hint("`remuda secret list` has them")));
            }
            cluster.record(Change::SecretSet { user, name, value: None });
            Ok(())
        })
        .await?
    }
}

fn issue_token(
    cluster: &mut Cluster,
    now: Timestamp,
    hash: TokenHash,
    issued: IssuedToken,
) -> Result<(), UserError> {
    let accounts = &cluster.registry().accounts;
    let new = &issued.view;
    let max = if new.user.is_some() { MAX_TOKENS_PER_USER } else { MAX_TOKENS_OF_A_KIND };
    let is_similar = |other: &TokenView| {
        other.kind == new.kind && other.user == new.user && !other.has_expired(now)
    };
    if accounts.tokens().filter(|(_, other)| is_similar(other)).count() >= max {
        return Err(UserError::new(format!("there are {max} such tokens already"))
            .code(ErrorCode::StoreFull)
            .hint("`remuda token revoke ID` frees a place"));
    }
    if let Some(user) = &new.user
        && accounts.user(user).is_none()
    {
        return Err(UserError::new(format!("{user} has been removed from the cluster")));
    }
    if let Some(sponsor) = accounts.lapsed_sponsor(&issued) {
        return Err(UserError::new(format!("{sponsor} is no longer an admin")));
    }
    cluster.change_accounts(AccountChange::TokenIssued(hash, issued));
    Ok(())
}

/// The note that marks the admin token in a head's state directory. The first head's note names no
/// head, because that head has had its token since before it had an id.
fn admin_token_note(head: &HeadId) -> String {
    if head.is_first_head() {
        ADMIN_TOKEN_NOTE.to_owned()
    } else {
        format!("{ADMIN_TOKEN_NOTE} on {}", head.0)
    }
}

/// Revokes the admin tokens that `head` has kept or, with `None`, that any head has kept.
pub(super) fn revoke_admin_tokens(cluster: &mut Cluster, head: Option<&HeadId>) {
    let note = head.map(admin_token_note);
    let accounts = cluster.registry().accounts.clone();
    for (hash, view) in accounts.tokens() {
        if view.created_by == UserName::scheduler() && (note.is_none() || view.note == note) {
            cluster.change_accounts(AccountChange::TokenRevoked(hash.clone()));
        }
    }
}

fn replace_admin_token(
    cluster: &mut Cluster,
    now: Timestamp,
    founder: User,
    head: &HeadId,
    token: &str,
) {
    // A lone head also revokes the tokens of heads that the cluster no longer has.
    let has_other_heads = cluster.registry().roster.is_shared();
    revoke_admin_tokens(cluster, has_other_heads.then_some(head));
    let mut view = TokenView {
        id: String::new(),
        kind: TokenKind::User,
        user: Some(founder.identity.name.clone()),
        note: Some(admin_token_note(head)),
        created_by: UserName::scheduler(),
        created_at: now,
        expires_at: None,
        renewable_until: None,
    };
    cluster.change_accounts(AccountChange::UserSet(founder));
    cluster.change_accounts(AccountChange::issue(token, &mut view, None));
}
