//! The cluster's keys, and the NATS credentials that are signed with them.
//!
//! nats-server runs in operator mode, so it checks a credential with no help from a coordinator.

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
    operator: KeyPair,
    account: KeyPair,
    site_system_user: Option<NatsCredentials>,
    pub(crate) site_authority: Option<String>,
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
    account: &KeyPair,
    key: &str,
    name: &str,
    mut permissions: Value,
    expires: Option<Timestamp>,
) -> anyhow::Result<String> {
    permissions["type"] = "user".into();
    for limit in ["subs", "data", "payload"] {
        permissions[limit] = UNLIMITED.into();
    }
    let exp = expires.map_or(0, unix_seconds);
    sign(
        account,
        json!({ "sub": key, "name": name, "iat": LONG_AGO, "exp": exp, "nats": permissions }),
    )
}

fn user_credentials(
    account: &KeyPair,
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

fn account_claims(key: &KeyPair, name: &str, issued: i64) -> Value {
    let limits = ["subs", "data", "payload", "imports", "exports", "conn", "leaf"]
        .map(|limit| (limit, UNLIMITED));
    let mut nats = json!({ "type": "account", "limits": BTreeMap::from(limits) });
    nats["limits"]["wildcards"] = true.into();
    json!({ "sub": key.public_key(), "name": name, "iat": issued, "nats": nats })
}

/// Reads an operator's seed, either bare or in a file as `nsc` saves it.
pub fn signing_key(text: &str) -> Option<KeyPair> {
    KeyPair::from_seed(text.split_whitespace().find(|word| word.starts_with("SO"))?).ok()
}

impl Keys {
    /// Reads the keys from a state directory, and creates them if there are none. This blocks.
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        files::private_directory(state_dir)?;
        let root = files::read_or_create(&state_dir.join(NATS_KEY), || Ok(random_secret()))?;
        let read = |name| if_present(fs::read_to_string(state_dir.join(name)));
        let damaged = |name| format!("{name} is damaged");
        let operator = match read(SITE_SIGNING_KEY)? {
            Some(text) => signing_key(&text).context(damaged(SITE_SIGNING_KEY))?,
            None => derive_key(&root, KeyPairType::Operator, "operator")?,
        };
        let system_user = read(SITE_SYSTEM_USER)?
            .map(|text| NatsCredentials::from_file(&text).context(damaged(SITE_SYSTEM_USER)));
        Ok(Self {
            operator,
            account: derive_key(&root, KeyPairType::Account, "account")?,
            site_system_user: system_user.transpose()?,
            site_authority: read(SITE_AUTHORITY)?,
            root,
        })
    }

    pub fn uses_site_nats(&self) -> bool {
        self.site_system_user.is_some()
    }

    /// An id that tells this cluster's tokens from those of another. It is not secret.
    pub(crate) fn issuer(&self) -> [u8; 6] {
        let digest = derive(&self.root, "issuer");
        std::array::from_fn(|index| digest[index])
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

    fn system_account(&self) -> anyhow::Result<KeyPair> {
        derive_key(&self.root, KeyPairType::Account, "system account")
    }

    /// The part of nats-server's configuration that makes it trust these keys.
    pub(crate) fn trust(&self) -> anyhow::Result<Value> {
        let system = self.system_account()?;
        let nats = json!({ "type": "operator", "system_account": system.public_key() });
        let operator = json!({ "sub": self.operator.public_key(), "name": "remuda", "iat": LONG_AGO, "nats": nats });
        // These are only first versions. If the server has stored a later version of an account, it
        // keeps that one, so a restart undoes no revocation.
        let accounts = [
            (
                system.public_key(),
                sign(&self.operator, account_claims(&system, "system", LONG_AGO))?,
            ),
            (self.account.public_key(), self.account_jwt(Timestamp::from_millis(0), [])?),
        ];
        Ok(json!({
            "operator": sign(&self.operator, operator)?,
            "system_account": system.public_key(),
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
        derive_key(&self.root, KeyPairType::User, "coordinator")
    }

    pub fn coordinator_credentials(&self) -> anyhow::Result<NatsCredentials> {
        user_credentials(&self.account, &self.coordinator_key()?, "coordinator", json!({}), None)
    }

    pub fn system_credentials(&self) -> anyhow::Result<NatsCredentials> {
        match &self.site_system_user {
            Some(credentials) => Ok(credentials.clone()),
            None => user_credentials(
                &self.system_account()?,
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
