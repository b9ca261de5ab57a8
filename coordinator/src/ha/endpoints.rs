//! The addresses at which clients and agents reach this cluster's REST.

use remuda_common::{base::secrets::Secret, protocol::agent::ApiEndpoint};

use super::MembershipStore;

/// This head's URL, and the other heads' as they are at each moment.
#[derive(Clone)]
pub(crate) struct Endpoints {
    pub url: String,
    /// The certificate authority that clients are to trust.
    pub authority: Option<String>,
    pub membership: MembershipStore,
}

impl Endpoints {
    /// An endpoint for the holder of `token`. It lists this head first.
    pub fn with_token(&self, token: Secret) -> ApiEndpoint {
        let mut endpoint = ApiEndpoint::new(self.url.clone(), self.authority.clone(), Some(token));
        let roster = &self.membership.get().roster;
        if roster.is_shared() {
            endpoint.heads = roster.urls();
            endpoint.heads.sort_by_key(|url| *url != self.url);
        }
        endpoint
    }
}
