//! The cluster's keys, and the NATS credentials that are signed with them.
//!
//! nats-server runs in operator mode, so it checks a credential with no help from a coordinator.
//!
//! JetStream files its data under an account's public key, so that key has to outlast a rotation. From
//! the first rotation on it is only a name: the operator is strict, and NATS accepts nothing that the
//! key itself has signed.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::Context;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use nkeys::{KeyPair, KeyPairType};
use remuda_client::{
    bus::NatsCredentials,
    files::{self, if_present},
};
use remuda_common::{
    base::{ids::NodeName, secrets::Secret, time::Timestamp},
    job::bundle::Digest,
    protocol::subjects,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::auth::accounts::random_secret;

pub const NATS_KEY: &str = "nats.key";
// These three files exist only if the cluster uses the site's own NATS.
pub const SITE_SIGNING_KEY: &str = "site-nats.nk";
pub const SITE_SYSTEM_USER: &str = "site-nats.creds";
pub const SITE_AUTHORITY: &str = "site-nats.pem";

/// The issue time of credentials, in Unix seconds. NATS revokes by issue time, and this is before
/// any revocation, however wrong a clock is.
const LONG_AGO: i64 = 1;
/// The end of the year 9999, in Unix seconds. A key that is revoked until then is revoked for good.
const END_OF_TIME: i64 = 253_402_300_799;
const UNLIMITED: i32 = -1;

/// The cluster's NATS keys, and the other secrets that are derived from the same root.
pub struct Keys {
    /// The secret from which every key is derived, apart from those of a site's own NATS.
    root: String,
    /// The secret from which the keys of remuda's account in NATS are derived.
    nats_root: String,
    issuer: [u8; 6],
    /// Signs the definitions of the accounts.
    operator: KeyPair,
    account: Account,
    system_account: Account,
    site_system_user: Option<NatsCredentials>,
    pub(crate) site_authority: Option<String>,
}

/// An account in NATS.
struct Account {
    /// The public key that names the account.
    id: String,
    /// Signs the account's users. Until the first rotation, `id` is its public half.
    signer: KeyPair,
}

impl Account {
    fn derive(root: &str, purpose: &str, id: Option<String>) -> anyhow::Result<Self> {
        let signer = derive_key(root, KeyPairType::Account, purpose)?;
        Ok(Self { id: id.unwrap_or_else(|| signer.public_key()), signer })
    }

    fn has_signing_key(&self) -> bool {
        self.id != self.signer.public_key()
    }
}

/// The content of [`NATS_KEY`] after a rotation, as JSON. Before one, the file holds only the root.
#[derive(Serialize, Deserialize)]
struct KeyFile {
    root: String,
    issuer: [u8; 6],
    account: Option<String>,
    system_account: Option<String>,
    /// With a site's own NATS, which a rotation cannot change: the first root.
    nats_root: Option<String>,
}

impl KeyFile {
    fn parse(text: &str) -> anyhow::Result<Self> {
        if text.starts_with('{') {
            return serde_json::from_str(text).with_context(|| format!("{NATS_KEY} is damaged"));
        }
        let digest = derive(text, "issuer");
        let issuer = std::array::from_fn(|index| digest[index]);
        let root = text.to_owned();
        Ok(Self { root, issuer, account: None, system_account: None, nats_root: None })
    }
}

/// Tells one generation of a cluster's keys from another. It is not secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct KeysId(pub Digest);

impl KeysId {
    fn of_root(root: &str) -> Self {
        Self(Digest(derive(root, "id")))
    }

    /// The id of the keys whose [`NATS_KEY`] has this text.
    pub fn of_file(text: &str) -> anyhow::Result<Self> {
        Ok(Self::of_root(&KeyFile::parse(text)?.root))
    }
}

fn derive(root: &str, purpose: &str) -> [u8; 32] {
    Digest::of(format!("{purpose} {root}").as_bytes()).0
}

fn derive_key(root: &str, kind: KeyPairType, purpose: &str) -> anyhow::Result<KeyPair> {
    Ok(KeyPair::new_from_raw(kind, derive(root, purpose))?)
}

/// Makes a NATS JWT from its claims.
fn sign(issuer: &KeyPair, mut claims: Value) -> anyhow::Result<String> {
    claims["iss"] = issuer.public_key().into();
    claims["nats"]["version"] = 2.into();
    claims["jti"] = Digest::of(claims.to_string().as_bytes()).to_string().into();
    let header = json!({ "typ": "JWT", "alg": "ed25519-nkey" });
    let header = URL_SAFE_NO_PAD.encode(header.to_string());
    let claims = URL_SAFE_NO_PAD.encode(claims.to_string());
    let signed = format!("{header}.{claims}");
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes())?)))
}

fn unix_seconds(time: Timestamp) -> i64 {
    time.millis() / 1000
}

fn user_jwt(
    account: &Account,
    key: &str,
    name: &str,
    mut permissions: Value,
    expires: Option<Timestamp>,
) -> anyhow::Result<String> {
    permissions["type"] = "user".into();
    for limit in ["subs", "data", "payload"] {
        permissions[limit] = UNLIMITED.into();
    }
    if account.has_signing_key() {
        permissions["issuer_account"] = account.id.as_str().into();
    }
    let exp = expires.map_or(0, unix_seconds);
    sign(
        &account.signer,
        json!({ "sub": key, "name": name, "iat": LONG_AGO, "exp": exp, "nats": permissions }),
    )
}

fn user_credentials(
    account: &Account,
    key: &KeyPair,
    name: &str,
    permissions: Value,
    expires: Option<Timestamp>,
) -> anyhow::Result<NatsCredentials> {
    Ok(NatsCredentials {
        jwt: user_jwt(account, &key.public_key(), name, permissions, expires)?,
        seed: key.seed()?,
    })
}

fn account_claims(account: &Account, name: &str, issued: i64) -> Value {
    let limits = ["subs", "data", "payload", "imports", "exports", "conn", "leaf"]
        .map(|limit| (limit, UNLIMITED));
    let mut nats = json!({ "type": "account", "limits": BTreeMap::from(limits) });
    nats["limits"]["wildcards"] = true.into();
    if account.has_signing_key() {
        nats["signing_keys"] = json!([account.signer.public_key()]);
    }
    json!({ "sub": account.id, "name": name, "iat": issued, "nats": nats })
}

/// Reads an operator's seed, either bare or in a file as `nsc` saves it.
pub fn signing_key(text: &str) -> Option<KeyPair> {
    KeyPair::from_seed(text.split_whitespace().find(|word| word.starts_with("SO"))?).ok()
}

impl Keys {
    /// Reads the keys from a state directory, and creates them if there are none. This blocks.
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        files::private_directory(state_dir)?;
        let text = files::read_or_create(&state_dir.join(NATS_KEY), || Ok(random_secret()))?;
        let KeyFile { root, issuer, account, system_account, nats_root } = KeyFile::parse(&text)?;
        let nats_root = nats_root.unwrap_or_else(|| root.clone());
        let read = |name| if_present(fs::read_to_string(state_dir.join(name)));
        let damaged = |name| format!("{name} is damaged");
        let operator = match read(SITE_SIGNING_KEY)? {
            Some(text) => signing_key(&text).context(damaged(SITE_SIGNING_KEY))?,
            None => derive_key(&nats_root, KeyPairType::Operator, "operator")?,
        };
        let system_user = read(SITE_SYSTEM_USER)?
            .map(|text| NatsCredentials::from_file(&text).context(damaged(SITE_SYSTEM_USER)));
        Ok(Self {
            operator,
            account: Account::derive(&nats_root, "account", account)?,
            system_account: Account::derive(&nats_root, "system account", system_account)?,
            site_system_user: system_user.transpose()?,
            site_authority: read(SITE_AUTHORITY)?,
            root,
            nats_root,
            issuer,
        })
    }

    /// The content of [`NATS_KEY`] for the keys that are to replace these.
    pub(crate) fn next_file(&self) -> anyhow::Result<String> {
        let is_own = !self.uses_site_nats();
        Ok(serde_json::to_string(&KeyFile {
            root: random_secret(),
            issuer: self.issuer,
            account: is_own.then(|| self.account.id.clone()),
            system_account: is_own.then(|| self.system_account.id.clone()),
            nats_root: (!is_own).then(|| self.nats_root.clone()),
        })?)
    }

    pub(crate) fn id(&self) -> KeysId {
        KeysId::of_root(&self.root)
    }

    /// Whether the heads' nats-servers have had other keys than these.
    pub(crate) fn has_rotated_nats_keys(&self) -> bool {
        self.account.has_signing_key()
    }

    pub fn uses_site_nats(&self) -> bool {
        self.site_system_user.is_some()
    }

    /// An id that tells this cluster's tokens from those of another. It is not secret.
    pub(crate) fn issuer(&self) -> [u8; 6] {
        self.issuer
    }

    pub fn issuer_text(&self) -> String {
        hex::encode(self.issuer())
    }

    /// The token with which one head calls another head's REST.
    pub fn head_token(&self) -> Secret {
        Secret(format!("head.{}", hex::encode(derive(&self.root, "head"))))
    }

    /// The seed of the certificate authority by which the heads' nats-servers authenticate each
    /// other.
    pub(crate) fn routes_seed(&self) -> [u8; 32] {
        derive(&self.root, "routes")
    }

    fn operator_jwt(&self) -> anyhow::Result<String> {
        let mut nats = json!({ "type": "operator", "system_account": self.system_account.id });
        let strict_identity;
        let identity = if self.has_rotated_nats_keys() {
            nats["signing_keys"] = json!([self.operator.public_key()]);
            nats["strict_signing_key_usage"] = true.into();
            strict_identity = derive_key(&self.root, KeyPairType::Operator, "operator identity")?;
            &strict_identity
        } else {
            &self.operator
        };
        let id = identity.public_key();
        sign(identity, json!({ "sub": id, "name": "remuda", "iat": LONG_AGO, "nats": nats }))
    }

    /// The part of nats-server's configuration that makes it trust these keys.
    pub(crate) fn trust(&self) -> anyhow::Result<Value> {
        let system = &self.system_account;
        // These are only first versions. If the server has stored a later version of an account, it
        // keeps that one, so a restart undoes no revocation.
        let accounts = [
            (&system.id, sign(&self.operator, account_claims(system, "system", LONG_AGO))?),
            (&self.account.id, self.account_jwt(Timestamp::from_millis(0), [])?),
        ];
        Ok(json!({
            "operator": self.operator_jwt()?,
            "system_account": system.id,
            "resolver_preload": BTreeMap::from(accounts),
        }))
    }

    /// The definition of remuda's account in NATS, with the keys that NATS must refuse.
    pub(crate) fn account_jwt<'a>(
        &self,
        now: Timestamp,
        revoked: impl IntoIterator<Item = &'a String>,
    ) -> anyhow::Result<String> {
        let mut claims = account_claims(&self.account, "remuda", unix_seconds(now).max(LONG_AGO));
        for limit in ["mem_storage", "disk_storage", "streams", "consumer"] {
            claims["nats"]["limits"][limit] = UNLIMITED.into();
        }
        claims["nats"]["revocations"] = revoked.into_iter().map(|key| (key, END_OF_TIME)).collect();
        sign(&self.operator, claims)
    }

    pub(crate) fn coordinator_key(&self) -> anyhow::Result<KeyPair> {
        derive_key(&self.nats_root, KeyPairType::User, "coordinator")
    }

    pub fn coordinator_credentials(&self) -> anyhow::Result<NatsCredentials> {
        user_credentials(&self.account, &self.coordinator_key()?, "coordinator", json!({}), None)
    }

    pub fn system_credentials(&self) -> anyhow::Result<NatsCredentials> {
        match &self.site_system_user {
            Some(credentials) => Ok(credentials.clone()),
            None => user_credentials(
                &self.system_account,
                &self.coordinator_key()?,
                "coordinator",
                json!({}),
                None,
            ),
        }
    }

    /// A credential that allows one node's subjects, and no others.
    pub(crate) fn node_jwt(
        &self,
        node: &NodeName,
        key: &str,
        expires: Timestamp,
    ) -> anyhow::Result<String> {
        let publishes =
            [subjects::HEARTBEAT, subjects::NODE_USAGE, subjects::REPORT, subjects::LAUNCH];
        let subscribes = [subjects::DESIRED, subjects::LOG, subjects::SESSION, subjects::COMMAND];
        let mut subscribes = subscribes.map(|family| family.of(node)).to_vec();
        subscribes.extend([
            subjects::ROLL_CALL.to_owned(),
            subjects::LEADER_HEARTBEAT.to_owned(),
            format!("{}.>", subjects::NODE_INBOX.of(node)),
        ]);
        let permissions = json!({
            "pub": { "allow": publishes.map(|family| family.of(node)) },
            "sub": { "allow": subscribes },
            // The node may answer each request once, within two minutes.
            "resp": { "max": 1, "ttl": 120_000_000_000u64 },
        });
        user_jwt(&self.account, key, &format!("node {node}"), permissions, Some(expires))
    }

    /// A credential that may subscribe to the monitoring subjects, and publish nothing.
    pub fn monitor_credentials(
        &self,
        key: &KeyPair,
        expires: Option<Timestamp>,
    ) -> anyhow::Result<NatsCredentials> {
        let permissions =
            json!({ "pub": { "deny": [">"] }, "sub": { "allow": subjects::MONITORED } });
        user_credentials(&self.account, key, "monitor", permissions, expires)
    }

    /// The monitoring credential of `remuda dev`, which is the same on every run.
    pub fn dev_monitor_credentials(&self) -> anyhow::Result<NatsCredentials> {
        self.monitor_credentials(&derive_key(&self.root, KeyPairType::User, "monitor")?, None)
    }
}
