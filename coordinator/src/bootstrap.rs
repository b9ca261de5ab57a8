//! What `remuda init` leaves for a coordinator that does not run yet.

use std::{fs, sync::Arc, time::SystemTime};

use anyhow::Context;
use remuda_client::files::{self, PRIVATE, if_present};
use remuda_common::{
    auth::users::{AccessRole, AccountKind, JOIN_TOKEN_TTL, TokenKind, TokenView, User},
    base::{error::UserError, ids::UserName, time::Timestamp},
    job::spec::Identity,
    policy::Policy,
};
use serde::{Deserialize, Serialize};

use crate::{
    Keys,
    auth::{
        accounts::{AccountChange, TokenIssuer, check_identity},
        credentials::ADMIN_TOKEN,
        nss::{self, Key},
        tls,
    },
    config::Config,
    error::RunError,
    history::audit::Audit,
    leader::{CommandError, Handle},
    util::clock::Clock,
};

const FILE: &str = "founding.json";

/// The policy and the accounts that the first leader is to start with.
#[derive(Default, Serialize, Deserialize)]
struct InitialSetup {
    policy: Option<Policy>,
    accounts: Vec<AccountChange>,
}

/// The admin of every cluster but a `remuda dev`.
pub fn root() -> Identity {
    Identity { name: UserName::root(), uid: 0, gid: 0, home: None }
}

/// Looks up the account that is to be the first admin. This blocks.
pub fn first_admin(name: &UserName) -> anyhow::Result<Identity> {
    let found = nss::look_up(&Key::Name(name.clone()))?;
    let person =
        found.ok_or_else(|| UserError::new(format!("this machine has no account named {name}")))?;
    check_identity(&person.identity, false)?;
    Ok(person.identity)
}

fn read(config: &Config) -> anyhow::Result<Option<InitialSetup>> {
    let Some(content) = if_present(fs::read(config.state_dir.join(FILE)))? else { return Ok(None) };
    Ok(Some(serde_json::from_slice(&content).with_context(|| format!("{FILE} is damaged"))?))
}

/// Whether a coordinator has ever run here. If so, `remuda init` no longer sets the policy.
pub fn is_done(config: &Config) -> bool {
    config.state_dir.join(ADMIN_TOKEN).exists()
}

/// Leaves a policy, an admin and a node token for the coordinator's next start. Returns that token.
/// This blocks.
pub fn leave(
    config: &Config,
    policy: Option<Policy>,
    admin: Option<Identity>,
) -> anyhow::Result<String> {
    let mut setup = read(config)?.unwrap_or_default();
    setup.policy = policy.or(setup.policy);
    if let Some(identity) = admin {
        let user = User::new(identity, AccessRole::Admin, AccountKind::Person);
        setup.accounts.push(AccountChange::UserSet(user));
    }
    let issuer = Keys::open(&config.state_dir)?.issuer();
    let url = config.public_url(config.listen);
    let mint = TokenIssuer { issuer, url, authority: tls::authority(config)? };
    let created_at = Timestamp::from(SystemTime::now());
    let kind = TokenKind::Node;
    let expires_at = Some(created_at + JOIN_TOKEN_TTL);
    let token = mint.token(kind, expires_at);
    let note = Some("from `remuda init`".to_owned());
    let mut view = TokenView {
        id: String::new(),
        kind,
        user: None,
        note,
        created_by: UserName::root(),
        created_at,
        expires_at,
        renewable_until: None,
    };
    setup.accounts.push(AccountChange::issue(&token, &mut view, None));
    files::replace(&config.state_dir.join(FILE), &serde_json::to_vec(&setup)?, PRIVATE)?;
    Ok(token)
}

/// Applies what `remuda init` has left, if there is anything, and deletes it.
pub(crate) async fn apply(
    config: &Arc<Config>,
    leader: &Handle,
    audit: &Audit,
    clock: Clock,
) -> Result<(), RunError> {
    let for_reader = config.clone();
    let Some(setup) = tokio::task::spawn_blocking(move || read(&for_reader)).await?? else {
        return Ok(());
    };
    let summary = setup.summary();
    leader.add_initial_accounts(setup.accounts).await?;
    if let Some(policy) = setup.policy {
        match leader.set_initial_policy(policy).await {
            Ok(()) => {}
            Err(CommandError::Unavailable(error)) => return Err(error.into()),
            Err(error) => tracing::error!(
                "the policy that `remuda init` was given does not suit the cluster: {error}"
            ),
        }
    }
    audit.add_from_the_head(clock.now(), "set up the cluster", "remuda init", summary).await;
    Ok(tokio::fs::remove_file(config.state_dir.join(FILE)).await?)
}

impl InitialSetup {
    /// A description for the audit log.
    fn summary(&self) -> String {
        let mut parts = Vec::new();
        for change in &self.accounts {
            match change {
                AccountChange::UserSet(user) => parts.push(format!("admin {}", user.identity.name)),
                AccountChange::TokenIssued(_, issued) => {
                    parts.push(format!("node token {}", issued.view.id))
                }
                _ => {}
            }
        }
        if self.policy.is_some() {
            parts.push("a policy".to_owned());
        }
        parts.join(", ")
    }
}
