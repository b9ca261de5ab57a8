//! What `remuda init` leaves for a coordinator that does not run yet.

use std::{fs, time::SystemTime};

use anyhow::Context;
use remuda_client::files::{self, PRIVATE, if_present};
use remuda_common::{
    auth::users::{AccessRole, AccountKind, JOIN_TOKEN_LIFE, TokenKind, TokenView, User},
    base::{error::UserError, ids::UserName, time::Timestamp},
    job::spec::Identity,
    policy::Policy,
    protocol::heads::{HeadId, Roster},
};
use serde::{Deserialize, Serialize};

use crate::{
    Config, Keys, Services,
    auth::{
        accounts::{AccountChange, Mint, TokenHash, check_identity},
        nss::{self, Key},
        tls,
    },
    recovery::backup,
};

const FILE: &str = "founding.json";
const FOUNDERS_TOKEN: &str = "kept in the coordinator's state folder";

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
    admit_founder(services).await?;
    take_up(services).await?;
    if let Some(what) = restored {
        // The site's NATS may still have had the cluster, with heads that are gone.
        if services.leader.roster().is_shared() {
            services.leader.change(|cluster, _| cluster.set_roster(Roster::default())).await?;
        }
        services
            .audit
            .add_from_the_head(services.clock.now(), "restore a backup", "remuda restore", what)
            .await;
        tokio::fs::remove_file(services.config.state_dir.join(backup::PENDING)).await?;
    }
    Ok(())
}

/// Each head has a token of its own. The first has had one since before it had an id.
pub(crate) fn note_of_token(head: &HeadId) -> String {
    if head.is_founders() {
        FOUNDERS_TOKEN.to_owned()
    } else {
        format!("{FOUNDERS_TOKEN} on {}", head.0)
    }
}

/// Makes the founder an admin, with the state directory's token in place of any that it had before.
async fn admit_founder(services: &Services) -> anyhow::Result<()> {
    let identity = services.founder.clone();
    let token = &services.head.admin_token.0;
    let seat = services.head.seat();
    let accounts = services.leader.accounts();
    let name = identity.name.clone();
    let note = Some(note_of_token(&seat.id));
    let user = User { identity, role: AccessRole::Admin, kind: AccountKind::Person };
    if accounts.token(&TokenHash::of(token)).is_some_and(|it| it.user.as_ref() == Some(&name)) {
        if accounts.user(&name) != Some(&user) {
            let change = AccountChange::UserSet(user);
            services.leader.change(|cluster, _| cluster.change_accounts(change)).await?;
        }
        return Ok(());
    }
    let old = accounts.tokens().filter(|(_, view)| {
        view.created_by == UserName::scheduler() && (view.note == note || !seat.roster.is_shared())
    });
    let mut changes: Vec<_> =
        old.map(|(hash, _)| AccountChange::TokenRevoked(hash.clone())).collect();
    let mut view = TokenView {
        id: String::new(),
        kind: TokenKind::User,
        user: Some(name),
        note: note.clone(),
        created_by: UserName::scheduler(),
        created_at: services.clock.now(),
        expires_at: None,
    };
    changes.extend([AccountChange::UserSet(user), AccountChange::issue(token, &mut view, None)]);
    Ok(services
        .leader
        .change(|cluster, _| changes.into_iter().for_each(|change| cluster.change_accounts(change)))
        .await?)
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
    let founded = services.leader.change(|cluster, now| {
        for change in accounts {
            cluster.change_accounts(change);
        }
        policy
            .map(|policy| cluster.decide(now, |scheduler| scheduler.set_policy(now, policy, false)))
            .transpose()
    });
    if let Err(fault) = founded.await? {
        tracing::error!(
            "the policy that `remuda init` was given does not suit the cluster: {}",
            fault.mistake
        );
    }
    services
        .audit
        .add_from_the_head(services.clock.now(), "set up the cluster", "remuda init", detail)
        .await;
    Ok(tokio::fs::remove_file(services.config.state_dir.join(FILE)).await?)
}
