//! Users, machines and their tokens. Only a token's hash is kept. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    auth::{
        token::{ID_LENGTH, Token, certificate_pin},
        users::{AccessRole, TokenKind, TokenView, User},
    },
    base::{
        error::UserError,
        ids::{JobId, NodeName, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::{directories::check_shareable, spec::Identity},
    protocol::enrollment::MachineKind,
};
use remuda_scheduler::ClockStep;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{listing::Listing, suspension::Suspension};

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
    /// The sponsors of the token that this one was made with. `None` if the token was stored before
    /// those were recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inherited_sponsors: Option<BTreeSet<UserName>>,
}

impl IssuedToken {
    /// The admins who may have seen this token: whoever made it for someone else, and the sponsors
    /// of the token that it was made with. The token works only while they all are admins.
    pub fn sponsors(&self) -> impl Iterator<Item = &UserName> {
        let maker = &self.view.created_by;
        let is_for_another = self.view.user.as_ref() != Some(maker);
        is_for_another.then_some(maker).into_iter().chain(self.inherited_sponsors.iter().flatten())
    }
}

/// One person's time with a user name, which may pass from one person to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tenure {
    /// How many people have had the name before.
    number: u32,
    /// The name's jobs with a lower id are those of the people before.
    pub first_job: JobId,
}

impl Tenure {
    const FIRST: Self = Self { number: 0, first_job: JobId::NONE };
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
    /// Also revokes the user's own tokens, and those that they sponsor.
    UserRemoved(UserName),
    ListingSet(UserName, Listing),
    /// The name of a removed user passes to another person, whose jobs start at `first_job`.
    NameReused {
        name: UserName,
        first_job: JobId,
    },
    TokenIssued(TokenHash, IssuedToken),
    /// Replaces the record of a token, unless the token has been revoked.
    TokenChanged(TokenHash, IssuedToken),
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
        let inherited_sponsors = Some(BTreeSet::new());
        Self::TokenIssued(hash, IssuedToken { view: view.clone(), nats_key, inherited_sponsors })
    }
}

/// Everyone and everything that may call the cluster.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Accounts {
    users: BTreeMap<UserName, User>,
    /// Users whom an admin has removed. Membership of a group gives them no new account.
    removed: BTreeSet<UserName>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    listings: BTreeMap<UserName, Listing>,
    /// The current tenure of each name that has passed from one person to another.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    tenures: BTreeMap<UserName, Tenure>,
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

    pub fn listing(&self, name: &UserName) -> Option<&Listing> {
        self.listings.get(name)
    }

    pub fn tenure(&self, name: &UserName) -> Tenure {
        self.tenures.get(name).copied().unwrap_or(Tenure::FIRST)
    }

    /// Whether a job of this name's belongs to the person who has the name now.
    pub fn is_current_owner(&self, name: &UserName, job: JobId) -> bool {
        job >= self.tenure(name).first_job
    }

    /// Whether a user has been removed, has lost access, or has a lower access role than this.
    pub fn lacks_role(&self, name: &UserName, min_role: AccessRole) -> bool {
        self.was_removed(name) || self.user(name).is_some_and(|user| !user.has_role(min_role))
    }

    /// Whether tasks of this user's job may start.
    pub fn may_run(&self, name: &UserName, job: JobId) -> bool {
        !self.lacks_role(name, AccessRole::User) && self.is_current_owner(name, job)
    }

    /// A sponsor of the token who is not an admin at present, and so keeps the token from working.
    pub fn lapsed_sponsor<'a>(&self, token: &'a IssuedToken) -> Option<&'a UserName> {
        token.sponsors().find(|sponsor| self.lacks_role(sponsor, AccessRole::Admin))
    }

    /// Whether a token has not been revoked, and has all its sponsors. Its expiry is not checked.
    pub fn honours(&self, hash: &TokenHash) -> bool {
        self.issued_token(hash).is_some_and(|token| self.lapsed_sponsor(token).is_none())
    }

    pub fn issued_token(&self, hash: &TokenHash) -> Option<&IssuedToken> {
        self.tokens.get(hash)
    }

    pub fn issued_tokens(&self) -> impl Iterator<Item = (&TokenHash, &IssuedToken)> {
        self.tokens.iter()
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
                self.listings.remove(name);
                let tokens: Vec<_> = self
                    .issued_tokens()
                    .filter(|(_, token)| {
                        token.view.user.as_ref() == Some(name)
                            || token.sponsors().any(|sponsor| sponsor == name)
                    })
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
            AccountChange::ListingSet(name, listing) => {
                self.listings.insert(name.clone(), listing.clone());
            }
            AccountChange::NameReused { name, first_job } => {
                let number = self.tenure(name).number + 1;
                self.tenures.insert(name.clone(), Tenure { number, first_job: *first_job });
            }
            AccountChange::TokenChanged(hash, changed) => {
                if let Some(token) = self.tokens.get_mut(hash) {
                    token.clone_from(changed);
                }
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

    /// A token that was made by the wrong clock keeps the life that it had left. A revoked key stays
    /// revoked for as long too.
    pub fn on_clock_step(&mut self, step: ClockStep) {
        for IssuedToken { view, .. } in self.tokens.values_mut() {
            if step.moves(view.created_at) {
                step.shift(&mut view.created_at);
                if let Some(expires_at) = &mut view.expires_at {
                    step.shift(expires_at);
                }
            }
        }
        for until in self.revoked.values_mut().flatten() {
            *until = *until + step.to.since(step.from);
        }
    }

    fn revoke(&mut self, hash: &TokenHash) {
        if let Some(IssuedToken { view, nats_key: Some(key), .. }) = self.tokens.remove(hash) {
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
