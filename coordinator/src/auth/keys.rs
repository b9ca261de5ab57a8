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
/// These are there only for a NATS that is the site's own.
pub const SITE_SIGNING_KEY: &str = "site-nats.nk";
pub const SITE_SYSTEM_USER: &str = "site-nats.creds";
pub const SITE_AUTHORITY: &str = "site-nats.pem";

/// Before any revocation, whatever the date is said to be.
const LONG_AGO: i64 = 1;
const END_OF_TIME: i64 = 253_402_300_799;
const UNLIMITED: i32 = -1;

pub struct Keys {
    /// Every key but the site's is derived from this.
    root: String,
    operator: KeyPair,
    account: KeyPair,
    site_system_user: Option<NatsCredentials>,
    pub(crate) site_authority: Option<String>,
}

fn derive(root: &str, purpose: &str) -> [u8; 32] {
    Digest::of(format!("{purpose} {root}").as_bytes()).0
}

fn key(root: &str, kind: KeyPairType, purpose: &str) -> anyhow::Result<KeyPair> {
    Ok(KeyPair::new_from_raw(kind, derive(root, purpose))?)
}

fn sign(issuer: &KeyPair, mut claims: Value) -> anyhow::Result<String> {
    claims["iss"] = issuer.public_key().into();
    claims["nats"]["version"] = 2.into();
    claims["jti"] = Digest::of(claims.to_string().as_bytes()).to_string().into();
    let [header, claims] = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let signed = format!("{header}.{claims}");
    Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes())?)))
}

fn seconds(time: Timestamp) -> i64 {
    time.millis() / 1000
}

fn user_jwt(
    account: &KeyPair,
    key: &str,
    name: &str,
    mut rights: Value,
    expires: Option<Timestamp>,
) -> anyhow::Result<String> {
    rights["type"] = "user".into();
    for limit in ["subs", "data", "payload"] {
        rights[limit] = UNLIMITED.into();
    }
    let exp = expires.map_or(0, seconds);
    sign(account, json!({ "sub": key, "name": name, "iat": LONG_AGO, "exp": exp, "nats": rights }))
}

fn pass(
    account: &KeyPair,
    key: &KeyPair,
    name: &str,
    rights: Value,
    expires: Option<Timestamp>,
) -> anyhow::Result<NatsCredentials> {
    Ok(NatsCredentials {
        jwt: user_jwt(account, &key.public_key(), name, rights, expires)?,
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

/// An operator's seed, alone or as `nsc` saves it.
pub fn signing_key(text: &str) -> Option<KeyPair> {
    KeyPair::from_seed(text.split_whitespace().find(|word| word.starts_with("SO"))?).ok()
}

impl Keys {
    /// They are made if they are not there. This blocks.
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        files::private_directory(state_dir)?;
        let root = files::kept(&state_dir.join(NATS_KEY), || Ok(random_secret()))?;
        let read = |name| if_present(fs::read_to_string(state_dir.join(name)));
        let damaged = |name| format!("{name} is damaged");
        let operator = match read(SITE_SIGNING_KEY)? {
            Some(text) => signing_key(&text).context(damaged(SITE_SIGNING_KEY))?,
            None => key(&root, KeyPairType::Operator, "operator")?,
        };
        let system_user = read(SITE_SYSTEM_USER)?
            .map(|text| NatsCredentials::from_file(&text).context(damaged(SITE_SYSTEM_USER)));
        Ok(Self {
            operator,
            account: key(&root, KeyPairType::Account, "account")?,
            site_system_user: system_user.transpose()?,
            site_authority: read(SITE_AUTHORITY)?,
            root,
        })
    }

    pub fn uses_site_nats(&self) -> bool {
        self.site_system_user.is_some()
    }

    /// No secret. It tells this cluster's tokens from another's.
    pub(crate) fn issuer(&self) -> [u8; 6] {
        let [a, b, c, d, e, f, ..] = derive(&self.root, "issuer");
        [a, b, c, d, e, f]
    }

    pub fn issuer_text(&self) -> String {
        hex::encode(self.issuer())
    }

    /// What one head shows to another's REST.
    pub fn head_token(&self) -> Secret {
        Secret(format!("head.{}", hex::encode(derive(&self.root, "head"))))
    }

    /// Of the authority by which the heads' nats-servers know each other.
    pub(crate) fn routes_seed(&self) -> [u8; 32] {
        derive(&self.root, "routes")
    }

    fn system_account(&self) -> anyhow::Result<KeyPair> {
        key(&self.root, KeyPairType::Account, "system account")
    }

    /// The part of nats-server's configuration that has it trust these keys.
    pub(crate) fn trust(&self) -> anyhow::Result<Value> {
        let system = self.system_account()?;
        let nats = json!({ "type": "operator", "system_account": system.public_key() });
        let operator = json!({ "sub": self.operator.public_key(), "name": "remuda", "iat": LONG_AGO, "nats": nats });
        // The server keeps a later version of an account in place of the one that it starts with.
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

    pub(crate) fn account_jwt<'a>(
        &self,
        now: Timestamp,
        revoked: impl IntoIterator<Item = &'a String>,
    ) -> anyhow::Result<String> {
        let mut claims = account_claims(&self.account, "remuda", seconds(now).max(LONG_AGO));
        for limit in ["mem_storage", "disk_storage", "streams", "consumer"] {
            claims["nats"]["limits"][limit] = UNLIMITED.into();
        }
        claims["nats"]["revocations"] = revoked.into_iter().map(|key| (key, END_OF_TIME)).collect();
        sign(&self.operator, claims)
    }

    pub(crate) fn coordinator_key(&self) -> anyhow::Result<KeyPair> {
        key(&self.root, KeyPairType::User, "coordinator")
    }

    pub fn coordinator_pass(&self) -> anyhow::Result<NatsCredentials> {
        pass(&self.account, &self.coordinator_key()?, "coordinator", json!({}), None)
    }

    pub fn system_pass(&self) -> anyhow::Result<NatsCredentials> {
        match &self.site_system_user {
            Some(theirs) => Ok(theirs.clone()),
            None => pass(
                &self.system_account()?,
                &self.coordinator_key()?,
                "coordinator",
                json!({}),
                None,
            ),
        }
    }

    pub(crate) fn node_jwt(
        &self,
        node: &NodeName,
        key: &str,
        expires: Timestamp,
    ) -> anyhow::Result<String> {
        let says = [subjects::HEARTBEAT, subjects::NODE_USAGE, subjects::REPORT, subjects::LAUNCH];
        let hears = [subjects::DESIRED, subjects::LOG, subjects::DIAL, subjects::ERRAND];
        let mut hears = hears.map(|family| family.of(node)).to_vec();
        hears.extend([
            subjects::ROLL_CALL.to_owned(),
            subjects::PULSE.to_owned(),
            format!("{}.>", subjects::NODE_INBOX.of(node)),
        ]);
        let rights = json!({
            "pub": { "allow": says.map(|family| family.of(node)) },
            "sub": { "allow": hears },
            // It may answer each request once, within two minutes.
            "resp": { "max": 1, "ttl": 120_000_000_000u64 },
        });
        user_jwt(&self.account, key, &format!("node {node}"), rights, Some(expires))
    }

    pub fn monitor_pass(
        &self,
        key: &KeyPair,
        expires: Option<Timestamp>,
    ) -> anyhow::Result<NatsCredentials> {
        let rights = json!({ "pub": { "deny": [">"] }, "sub": { "allow": subjects::MONITORED } });
        pass(&self.account, key, "monitor", rights, expires)
    }

    /// The same each time, for a `remuda dev`.
    pub fn own_monitor_pass(&self) -> anyhow::Result<NatsCredentials> {
        self.monitor_pass(&key(&self.root, KeyPairType::User, "monitor")?, None)
    }
}
