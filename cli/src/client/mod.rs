//! The coordinator, as this user reaches it.

pub(crate) mod login;
pub(crate) mod session;
pub(crate) mod tasks;

use std::{ops::Deref, time::Duration};

use remuda_bundles::Remote;
use remuda_client::Endpoint;
pub use remuda_client::Error;
use remuda_common::{
    base::{error::UserError, ids::UserName},
    protocol::agent::ApiEndpoint,
};

/// A transfer outlasts a restart of the coordinator, or a change of leader.
const STORE_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Clone)]
pub struct Client(Endpoint);

impl Deref for Client {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.0
    }
}

impl Client {
    pub fn from_login() -> anyhow::Result<Self> {
        let (link, file) = login::find()?;
        let client = Self::new(link)?;
        if let Some(file) = file {
            client.remember_with(move |link| {
                // A login that is read-only still works, only with the heads that it has.
                if let Err(error) = login::remember_heads(&file, link) {
                    tracing::debug!("{} keeps its list of heads: {error:#}", file.display());
                }
            });
        }
        Ok(client)
    }

    pub fn new(link: ApiEndpoint) -> anyhow::Result<Self> {
        Ok(Self(Endpoint::new(link)?))
    }

    /// The store, for this user or for the one that an operator names.
    pub fn store(&self, user: Option<&UserName>) -> anyhow::Result<Remote> {
        let mut remote = Remote::new(self.current_link(), STORE_TIMEOUT)?;
        remote.query.extend(user.map(|user| ("user", user.to_string())));
        Ok(remote)
    }
}

pub fn is_user_error(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        cause.is::<UserError>()
            || matches!(cause.downcast_ref(), Some(Error::UserError(_) | Error::Unknown(_)))
    })
}
