//! The keys and tokens that a head keeps in its state directory.

use std::net::SocketAddr;

use remuda_client::files;
use remuda_common::base::secrets::Secret;

use super::{
    accounts::{TokenIssuer, random_secret},
    keys::Keys,
    tls, vault,
};
use crate::config::Config;

/// The file in the state directory that holds the founder's token.
pub(crate) const ADMIN_TOKEN: &str = "admin.token";

/// What a head proves itself with, and what it signs and encrypts with.
pub(crate) struct HeadCredentials {
    pub keys: Keys,
    pub token_issuer: TokenIssuer,
    pub admin_token: Secret,
    pub vault_key: String,
}

impl HeadCredentials {
    /// Reads the files, and makes those that are missing. `bound` is the address that the head
    /// listens on. This blocks.
    pub fn open(config: &Config, bound: SocketAddr) -> anyhow::Result<Self> {
        let keys = Keys::open(&config.state_dir)?;
        let secret =
            |name| files::read_or_create(&config.state_dir.join(name), || Ok(random_secret()));
        let token_issuer = TokenIssuer {
            issuer: keys.issuer(),
            url: config.public_url(bound),
            authority: tls::authority(config)?,
        };
        Ok(Self {
            keys,
            token_issuer,
            admin_token: Secret(secret(ADMIN_TOKEN)?),
            vault_key: secret(vault::KEY_FILE)?,
        })
    }

    /// The certificate authority that clients of NATS are to trust.
    pub fn nats_authority(&self) -> Option<String> {
        if self.keys.uses_site_nats() {
            self.keys.site_authority.clone()
        } else {
            self.token_issuer.authority.clone()
        }
    }
}
