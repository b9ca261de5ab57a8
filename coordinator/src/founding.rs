//! What `remuda init` leaves for a coordinator that does not run yet.

use std::{fs, time::SystemTime};

use anyhow::Context;
use remuda_common::{
    access::{AccessRole, AccountKind, JOIN_TOKEN_LIFE, TokenKind, TokenView, User},
    heads::{HeadId, Roster},
    ids::UserName,
    mistake::Mistake,
    policy::Policy,
    spec::Identity,
    time::Timestamp,
};
use remuda_link::files::{self, PRIVATE, if_present};
use serde::{Deserialize, Serialize};

use crate::{
    Config, Keys, Services,
    accounts::{AccountChange, Mint, TokenHash, check_identity},
    backup,
    directory::{self, Key},
    tls,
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
    let found = directory::look_up(&Key::Name(name.clone()))?;
    let person =
        found.ok_or_else(|| Mistake::new(format!("this machine has no account named {name}")))?;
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
    let (issuer, url) = (Keys::open(&config.state_dir)?.issuer(), config.public_url(config.listen));
    let (mint, created_at) = (
        Mint { issuer, url, authority: tls::authority(config)? },
        Timestamp::from(SystemTime::now()),
    );
    let (kind, expires_at) = (TokenKind::Node, Some(created_at + JOIN_TOKEN_LIFE));
    let (token, note) = (mint.token(kind, expires_at), Some("from `remuda init`".to_owned()));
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

/// Makes the founder an admin, with the state folder's token in place of any that it had before.
async fn admit_founder(services: &Services) -> anyhow::Result<()> {
    let (identity, token, seat) =
        (services.founder.clone(), &services.head.admin_token.0, services.head.seat());
    let (accounts, name) = (services.leader.accounts(), identity.name.clone());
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
    let mut changes =
        Vec::from_iter(old.map(|(hash, _)| AccountChange::TokenRevoked(hash.clone())));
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
        Vec::from_iter(made.chain(policy.as_ref().map(|_| "a policy".to_owned()))).join(", ");
    let founded = services.leader.change(|cluster, now| {
        accounts.into_iter().for_each(|change| cluster.change_accounts(change));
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
