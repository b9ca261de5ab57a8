//! Users, machines and their tokens. Only a token's hash is kept. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    auth::{
        token::{ID_LENGTH, Token, pin_of},
        users::{TokenKind, TokenView, User},
    },
    base::{
        error::UserError,
        ids::{NodeName, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::{directories::check_shareable, spec::Identity},
    protocol::enrollment::MachineKind,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

/// Longer than any node's credential lives.
const NODE_KEY_REVOKED_FOR: Seconds = Seconds::days(365);

/// 244 random bits, so a fast hash protects it well enough.
pub(crate) fn random_secret() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TokenHash(String);

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(hex::encode(Sha256::digest(token)))
    }

    pub fn id(&self) -> String {
        self.0.chars().take(ID_LENGTH).collect()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Issued {
    pub view: TokenView,
    /// Of a monitor.
    pub nats_key: Option<String>,
}

/// What every token of one cluster says of it.
pub(crate) struct Mint {
    pub issuer: [u8; 6],
    pub url: String,
    pub authority: Option<String>,
}

impl Mint {
    pub fn token(&self, kind: TokenKind, expires_at: Option<Timestamp>) -> String {
        let mut secret = [0; 24];
        secret.copy_from_slice(&Sha256::digest(random_secret())[..24]);
        let issuer = self.issuer;
        let pin = self.authority.as_deref().map(pin_of);
        let url = self.url.clone();
        Token { kind, secret, issuer, expires_at, pin, url }.to_string()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub kind: MachineKind,
    pub name: NodeName,
    pub hostname: String,
    /// Where it joined from.
    pub address: String,
    pub nats_key: String,
    pub token: TokenHash,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AccountChange {
    UserSet(User),
    /// With their tokens.
    UserRemoved(UserName),
    TokenIssued(TokenHash, Issued),
    TokenRevoked(TokenHash),
    MachineJoined(Machine),
    MachineRemoved {
        at: Timestamp,
        kind: MachineKind,
        name: NodeName,
    },
}

impl AccountChange {
    /// Fills in the view's id.
    pub fn issue(token: &str, view: &mut TokenView, nats_key: Option<String>) -> Self {
        let hash = TokenHash::of(token);
        view.id = hash.id();
        Self::TokenIssued(hash, Issued { view: view.clone(), nats_key })
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Accounts {
    users: BTreeMap<UserName, User>,
    /// No group gives these a new account.
    removed: BTreeSet<UserName>,
    tokens: BTreeMap<TokenHash, Issued>,
    machines: BTreeMap<MachineKind, BTreeMap<NodeName, Machine>>,
    /// So that removing one twice can be told from a slip in its name.
    former_machines: BTreeSet<NodeName>,
    /// Keys that NATS must refuse, each until its last credential has expired, if it ever does.
    revoked: BTreeMap<String, Option<Timestamp>>,
}

impl Accounts {
    pub fn user(&self, name: &UserName) -> Option<&User> {
        self.users.get(name)
    }

    pub fn users(&self) -> impl Iterator<Item = &User> {
        self.users.values()
    }

    pub fn was_removed(&self, name: &UserName) -> bool {
        self.removed.contains(name)
    }

    pub fn token(&self, hash: &TokenHash) -> Option<&TokenView> {
        self.tokens.get(hash).map(|issued| &issued.view)
    }

    pub fn tokens(&self) -> impl Iterator<Item = (&TokenHash, &TokenView)> {
        self.tokens.iter().map(|(hash, issued)| (hash, &issued.view))
    }

    pub fn machine(&self, kind: MachineKind, name: &NodeName) -> Option<&Machine> {
        self.machines.get(&kind)?.get(name)
    }

    pub fn machines(&self, kind: MachineKind) -> impl Iterator<Item = &Machine> {
        self.machines.get(&kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn has_had_machine(&self, name: &NodeName) -> bool {
        self.former_machines.contains(name)
            || self.machines.values().any(|all| all.contains_key(name))
    }

    /// The token is `machine.KIND.NAME.SECRET`.
    pub fn machine_with(&self, token: &str) -> Option<&Machine> {
        let (kind, rest) = token.strip_prefix("machine.")?.split_once('.')?;
        let machine = self.machine(kind.parse().ok()?, &rest.split_once('.')?.0.parse().ok()?);
        machine.filter(|machine| machine.token == TokenHash::of(token))
    }

    pub fn revoked_keys(&self) -> impl Iterator<Item = &String> {
        self.revoked.keys()
    }

    /// Whether a NATS key is anyone's, or has been.
    pub fn knows_key(&self, key: &str) -> bool {
        let of_machines =
            self.machines.values().flat_map(BTreeMap::values).map(|machine| &machine.nats_key);
        let of_monitors = self.tokens.values().filter_map(|issued| issued.nats_key.as_ref());
        self.revoked.contains_key(key) || of_machines.chain(of_monitors).any(|known| known == key)
    }

    pub fn apply(&mut self, change: &AccountChange) {
        match change {
            AccountChange::UserSet(user) => {
                self.removed.remove(&user.identity.name);
                self.users.insert(user.identity.name.clone(), user.clone());
            }
            AccountChange::UserRemoved(name) => {
                self.users.remove(name);
                self.removed.insert(name.clone());
                let theirs = self
                    .tokens()
                    .filter(|(_, view)| view.goes_with(name))
                    .map(|(hash, _)| hash.clone());
                for hash in Vec::from_iter(theirs).iter() {
                    self.revoke(hash);
                }
            }
            AccountChange::TokenIssued(hash, issued) => {
                self.tokens.retain(|_, old| !old.view.has_expired(issued.view.created_at));
                self.tokens.insert(hash.clone(), issued.clone());
            }
            AccountChange::TokenRevoked(hash) => self.revoke(hash),
            AccountChange::MachineJoined(machine) => {
                self.machines
                    .entry(machine.kind)
                    .or_default()
                    .insert(machine.name.clone(), machine.clone());
            }
            AccountChange::MachineRemoved { at, kind, name } => {
                self.revoked.retain(|_, until| until.is_none_or(|until| until > *at));
                self.former_machines.insert(name.clone());
                let removed = self.machines.get_mut(kind).and_then(|all| all.remove(name));
                self.revoked.extend(
                    removed.map(|machine| (machine.nats_key, Some(*at + NODE_KEY_REVOKED_FOR))),
                );
            }
        }
    }

    fn revoke(&mut self, hash: &TokenHash) {
        if let Some(Issued { view, nats_key: Some(key) }) = self.tokens.remove(hash) {
            self.revoked.insert(key, view.expires_at);
        }
    }
}

/// Checks that jobs may run as this identity.
pub(crate) fn check_identity(identity: &Identity, allow_root: bool) -> Result<(), UserError> {
    let Identity { name, uid, gid, home } = identity;
    if (*uid == 0 || *gid == 0) && !allow_root {
        return Err(UserError::new(format!("{name} has uid or gid 0, and no job runs as root"))
            .hint("run it as an ordinary user, whom `remuda user add NAME` lets in"));
    }
    if i32::try_from(*uid.max(gid)).is_err() {
        return Err(UserError::new(format!("Docker takes no uid or gid above {}", i32::MAX)));
    }
    match home {
        // It goes into the container's /etc/passwd.
        Some(home) if home.to_string_lossy().contains(':') => {
            Err(UserError::new("a home folder cannot have `:` in its path"))
        }
        Some(home) => check_shareable(home),
        None => Ok(()),
    }
}
