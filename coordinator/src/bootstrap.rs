//! What `remuda init` leaves for a coordinator that does not run yet.

use std::{fs, time::SystemTime};

use anyhow::Context;
use remuda_client::files::{self, PRIVATE, if_present};
use remuda_common::{
    auth::users::{AccessRole, AccountKind, JOIN_TOKEN_LIFE, TokenKind, TokenView, User},
    base::{error::UserError, ids::UserName, time::Timestamp},
    job::spec::Identity,
    policy::Policy,
};
use serde::{Deserialize, Serialize};

use crate::{
    Config, Keys, Services,
    auth::{
        accounts::{AccountChange, Mint, check_identity},
        nss::{self, Key},
        tls,
    },
    leader::CommandError,
    recovery::backup,
};

const FILE: &str = "founding.json";

#[derive(Default, Serialize, Deserialize)]
struct Founding {
    policy: Option<Policy>,
    accounts: Vec<AccountChange>,
}

/// The admin of every cluster but a `remuda dev`.
pub fn root() -> Identity {
    Identity { name: UserName::root(), uid: 0, gid: 0, home: None }
}

/// This blocks, as does all else here that is not async.
pub fn first_admin(name: &UserName) -> anyhow::Result<Identity> {
    let found = nss::look_up(&Key::Name(name.clone()))?;
    let person =
        found.ok_or_else(|| UserError::new(format!("this machine has no account named {name}")))?;
    check_identity(&person.identity, false)?;
    Ok(person.identity)
}

fn read(config: &Config) -> anyhow::Result<Option<Founding>> {
    let content = if_present(fs::read(config.state_dir.join(FILE)))?;
    content
        .map(|content| serde_json::from_slice(&content))
        .transpose()
        .with_context(|| format!("{FILE} is damaged"))
}

/// Whether a coordinator has ever run here. The policy is then the cluster's own.
pub fn is_done(config: &Config) -> bool {
    config.state_dir.join(crate::ADMIN_TOKEN).exists()
}

/// Gives a token for nodes to join with.
pub fn leave(
    config: &Config,
    policy: Option<Policy>,
    admin: Option<Identity>,
) -> anyhow::Result<String> {
    let mut founding = read(config)?.unwrap_or_default();
    founding.policy = policy.or(founding.policy);
    let admin =
        admin.map(|identity| User { identity, role: AccessRole::Admin, kind: AccountKind::Person });
    founding.accounts.extend(admin.map(AccountChange::UserSet));
    let issuer = Keys::open(&config.state_dir)?.issuer();
    let url = config.public_url(config.listen);
    let mint = Mint { issuer, url, authority: tls::authority(config)? };
    let created_at = Timestamp::from(SystemTime::now());
    let kind = TokenKind::Node;
    let expires_at = Some(created_at + JOIN_TOKEN_LIFE);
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
    };
    founding.accounts.push(AccountChange::issue(&token, &mut view, None));
    files::replace(&config.state_dir.join(FILE), &serde_json::to_vec(&founding)?, PRIVATE)?;
    Ok(token)
}

/// What a leader does before it serves. The text says what has just been restored.
pub(crate) async fn begin(services: &Services, restored: Option<String>) -> anyhow::Result<()> {
    let token = services.head.admin_token.0.clone();
    services
        .leader
        .admit_founder(services.founder.clone(), services.head.seat().id.clone(), token)
        .await?;
    take_up(services).await?;
    if let Some(what) = restored {
        // The site's NATS may still have had the cluster, with heads that are gone.
        if services.leader.roster().is_shared() {
            services.leader.forget_other_heads().await?;
        }
        services
            .audit
            .add_from_the_head(services.clock.now(), "restore a backup", "remuda restore", what)
            .await;
        tokio::fs::remove_file(services.config.state_dir.join(backup::PENDING)).await?;
    }
    Ok(())
}

async fn take_up(services: &Services) -> anyhow::Result<()> {
    let config = services.config.clone();
    let Some(Founding { policy, accounts }) =
        tokio::task::spawn_blocking(move || read(&config)).await??
    else {
        return Ok(());
    };
    let made = accounts.iter().filter_map(|change| match change {
        AccountChange::UserSet(user) => Some(format!("admin {}", user.identity.name)),
        AccountChange::TokenIssued(_, issued) => Some(format!("node token {}", issued.view.id)),
        _ => None,
    });
    let detail =
        made.chain(policy.as_ref().map(|_| "a policy".to_owned())).collect::<Vec<_>>().join(", ");
    services.leader.add_initial_accounts(accounts).await?;
    if let Some(policy) = policy {
        match services.leader.set_initial_policy(policy).await {
            Ok(()) => {}
            Err(CommandError::Unavailable(error)) => return Err(error.into()),
            Err(error) => tracing::error!(
                "the policy that `remuda init` was given does not suit the cluster: {error}"
            ),
        }
    }
    services
        .audit
        .add_from_the_head(services.clock.now(), "set up the cluster", "remuda init", detail)
        .await;
    Ok(tokio::fs::remove_file(services.config.state_dir.join(FILE)).await?)
}
