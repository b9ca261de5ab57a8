//! How an agent or a client reaches the REST API.

use serde::{Deserialize, Serialize};

use crate::base::secrets::Secret;

/// Where the coordinator's REST API is, and the credential to use there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiEndpoint {
    /// An `https://` URL, an `http://` URL on loopback, or `unix:` followed by a socket's path.
    pub url: String,
    /// The URLs of all the heads, in the order to try them. Empty if there is only one head.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub heads: Vec<String>,
    /// The PEM of the certificate authority to trust, in place of the system's root certificates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
    /// A Unix socket needs no token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
}

impl ApiEndpoint {
    pub fn new(url: String, authority: Option<String>, token: Option<Secret>) -> Self {
        Self { url, heads: Vec::new(), authority, token }
    }

    /// Replaces the list of heads. If `url` belongs to a head that was removed, it changes to the
    /// first of the new heads. A `url` that was never in the list is kept, because it may be the
    /// only address that this machine can reach.
    pub fn set_heads(&mut self, heads: Vec<String>) {
        let was_removed = self.heads.contains(&self.url) && !heads.contains(&self.url);
        if was_removed && let Some(first) = heads.first() {
            self.url.clone_from(first);
        }
        self.heads = heads;
    }
}
