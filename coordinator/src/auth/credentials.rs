//! The keys and tokens that a head keeps in its state directory.

use std::net::SocketAddr;

use remuda_client::files;
use remuda_common::base::secrets::Secret;

use super::{
    accounts::{TokenIssuer, random_secret},
    keys::Keys,
    next_keys, succession, tls, vault,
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
    /// The PEM of the cluster's own certificate authority, if it has one.
    pub own_authority: Option<String>,
    /// The PEMs of the authorities that it has replaced.
    pub former_authorities: Vec<String>,
}

impl HeadCredentials {
    /// Reads the files, and makes those that are missing. `bound` is the address that the head
    /// listens on. This blocks.
    pub fn open(config: &Config, bound: SocketAddr) -> anyhow::Result<Self> {
        next_keys::install_if_committed(config)?;
        let keys = Keys::open(&config.state_dir)?;
        let secret =
            |name| files::read_or_create(&config.state_dir.join(name), || Ok(random_secret()));
        let token_issuer = TokenIssuer {
            issuer: keys.issuer(),
            url: config.public_url(bound),
            authority: tls::authority(config)?,
        };
        let has_own_authority = config.tls.is_none();
        let former =
            if has_own_authority { succession::read(&config.state_dir)? } else { Vec::new() };
        Ok(Self {
            own_authority: if has_own_authority { token_issuer.authority.clone() } else { None },
            former_authorities: former.into_iter().map(|former| former.certificate).collect(),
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
