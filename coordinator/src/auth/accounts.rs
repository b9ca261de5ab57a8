//! Users, machines and their tokens. Only a token's hash is kept. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    auth::{
        token::{ID_LENGTH, Token, certificate_pin},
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

use super::suspension::Suspension;

/// How long a removed machine's NATS key stays revoked: longer than any node's credential lives.
const NODE_KEY_REVOKED_FOR: Seconds = Seconds::days(365);

/// A secret of 244 random bits. With that many, a fast hash is enough to protect it.
pub(crate) fn random_secret() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

/// A token's SHA-256, in hexadecimal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TokenHash(String);

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(hex::encode(Sha256::digest(token)))
    }

    /// The start of the hash, by which people list and revoke the token.
    pub fn id(&self) -> String {
        self.0.chars().take(ID_LENGTH).collect()
    }
}

/// A token as the journal stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct IssuedToken {
    pub view: TokenView,
    /// The public NATS key, if this is a monitor's credential.
    pub nats_key: Option<String>,
}

/// Makes tokens. Each one carries these facts, so that a client needs nothing else to connect.
pub(crate) struct TokenIssuer {
    /// Tells this cluster's tokens from those of another.
    pub issuer: [u8; 6],
    pub url: String,
    /// The certificate authority that clients must trust, in PEM.
    pub authority: Option<String>,
}

impl TokenIssuer {
    pub fn token(&self, kind: TokenKind, expires_at: Option<Timestamp>) -> String {
        let mut secret = [0; 24];
        secret.copy_from_slice(&Sha256::digest(random_secret())[..24]);
        let issuer = self.issuer;
        let pin = self.authority.as_deref().map(certificate_pin);
        let url = self.url.clone();
        Token { kind, secret, issuer, expires_at, pin, url }.to_string()
    }
}

/// A node or a login host that has joined the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub kind: MachineKind,
    pub name: NodeName,
    pub hostname: String,
    /// The address that the machine joined from.
    pub address: String,
    pub nats_key: String,
    pub token: TokenHash,
}

/// A change to [`Accounts`], as the journal stores it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AccountChange {
    UserSet(User),
    /// Also revokes the user's tokens.
    UserRemoved(UserName),
    TokenIssued(TokenHash, IssuedToken),
    TokenRevoked(TokenHash),
    MachineJoined(Machine),
    MachineRemoved {
        at: Timestamp,
        kind: MachineKind,
        name: NodeName,
    },
    /// An admin has confirmed the access that a restore or a repair brought back.
    SuspensionLifted,
}

impl AccountChange {
    /// The change that records a new token. Also fills in the id in `view`.
    pub fn issue(token: &str, view: &mut TokenView, nats_key: Option<String>) -> Self {
        let hash = TokenHash::of(token);
        view.id = hash.id();
        Self::TokenIssued(hash, IssuedToken { view: view.clone(), nats_key })
    }
}

/// Everyone and everything that may call the cluster.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Accounts {
    users: BTreeMap<UserName, User>,
    /// Users whom an admin has removed. Membership of a group gives them no new account.
    removed: BTreeSet<UserName>,
    tokens: BTreeMap<TokenHash, IssuedToken>,
    machines: BTreeMap<MachineKind, BTreeMap<NodeName, Machine>>,
    /// Machines that have been removed. Removing one again succeeds, while a misspelt name fails.
    former_machines: BTreeSet<NodeName>,
    /// The keys that NATS must refuse, each with the time when its last credential expires, if any.
    revoked: BTreeMap<String, Option<Timestamp>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    suspension: Option<Suspension>,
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
            || self.machines.values().any(|of_kind| of_kind.contains_key(name))
    }

    /// The machine that a token belongs to. Such a token is `machine.KIND.NAME.SECRET`.
    pub fn machine_with(&self, token: &str) -> Option<&Machine> {
        let (kind, rest) = token.strip_prefix("machine.")?.split_once('.')?;
        let (name, _secret) = rest.split_once('.')?;
        let machine = self.machine(kind.parse().ok()?, &name.parse().ok()?)?;
        (machine.token == TokenHash::of(token)).then_some(machine)
    }

    /// The keys that NATS must refuse: the revoked ones, and those of suspended monitors.
    pub fn refused_keys(&self) -> impl Iterator<Item = &String> {
        let suspended = self.suspension.iter().flat_map(|suspension| &suspension.tokens);
        let suspended_keys = suspended.filter_map(|hash| self.tokens.get(hash)?.nats_key.as_ref());
        self.revoked.keys().chain(suspended_keys)
    }

    pub fn suspension(&self) -> Option<&Suspension> {
        self.suspension.as_ref()
    }

    /// Suspends all access, because the accounts have gone back to how they were at `as_of`.
    pub fn suspend(&mut self, as_of: Option<Timestamp>) {
        let tokens = self.tokens.keys().cloned().collect();
        self.suspension = Some(Suspension { as_of, tokens });
    }

    /// Whether a NATS key is in use or has been revoked.
    pub fn knows_key(&self, key: &str) -> bool {
        let machine_keys =
            self.machines.values().flat_map(BTreeMap::values).map(|machine| &machine.nats_key);
        let monitor_keys = self.tokens.values().filter_map(|issued| issued.nats_key.as_ref());
        self.revoked.contains_key(key) || machine_keys.chain(monitor_keys).any(|known| known == key)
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
                let tokens: Vec<_> = self
                    .tokens()
                    .filter(|(_, view)| view.is_revoked_with(name))
                    .map(|(hash, _)| hash.clone())
                    .collect();
                for hash in &tokens {
                    self.revoke(hash);
                }
            }
            AccountChange::TokenIssued(hash, issued) => {
                self.tokens.retain(|_, old| !old.view.has_expired(issued.view.created_at));
                self.tokens.insert(hash.clone(), issued.clone());
            }
            AccountChange::TokenRevoked(hash) => self.revoke(hash),
            AccountChange::SuspensionLifted => self.suspension = None,
            AccountChange::MachineJoined(machine) => {
                self.machines
                    .entry(machine.kind)
                    .or_default()
                    .insert(machine.name.clone(), machine.clone());
            }
            AccountChange::MachineRemoved { at, kind, name } => {
                self.revoked.retain(|_, until| until.is_none_or(|until| until > *at));
                self.former_machines.insert(name.clone());
                let removed = self.machines.get_mut(kind).and_then(|of_kind| of_kind.remove(name));
                if let Some(machine) = removed {
                    self.revoked.insert(machine.nats_key, Some(*at + NODE_KEY_REVOKED_FOR));
                }
            }
        }
    }

    fn revoke(&mut self, hash: &TokenHash) {
        if let Some(IssuedToken { view, nats_key: Some(key) }) = self.tokens.remove(hash) {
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
        // The home goes into the container's /etc/passwd, where a colon separates fields.
        Some(home) if home.to_string_lossy().contains(':') => {
            Err(UserError::new("a home directory cannot have `:` in its path"))
        }
        Some(home) => check_shareable(home),
        None => Ok(()),
    }
}
