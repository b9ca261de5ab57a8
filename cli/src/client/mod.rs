//! The connection to the user's cluster: the login, sessions in running tasks, and finding those tasks.

pub mod login;
pub mod session;
pub mod tasks;

use std::{io, time::Duration};

use remuda_bundles::StoreClient;
use remuda_client::{Client, Error};
use remuda_common::base::{error::UserError, ids::UserName};

use crate::output;

/// Long enough for a transfer to outlast a restart of the coordinator, or a change of leader.
const STORE_RETRY_TIMEOUT: Duration = Duration::from_secs(45);

/// A client of the cluster that this user is logged in to. It keeps the login's heads and authority up to date.
pub fn from_login() -> anyhow::Result<Client> {
    let login::Login { endpoint, file } = login::find()?;
    let client = Client::new(endpoint)?.with_expiry_warning(|warning| output::note(warning));
    if let Some(file) = file {
        client.on_heads_changed(move |endpoint| {
            // A login that is read-only, or another user's, still works with the heads that it lists.
            // A warning would be repeated by every command.
            drop(login::save_heads(&file, endpoint));
        });
    }
    Ok(client)
}

/// A client of the store, for the caller's own files or those of the user whom an operator names.
pub fn store(client: &Client, user: Option<&UserName>) -> anyhow::Result<StoreClient> {
    Ok(StoreClient::new(client.current_endpoint(), STORE_RETRY_TIMEOUT)?.for_user(user.cloned()))
}

/// An error while data is copied between the cluster and this process. Only the cluster's side is
/// ever worth a retry.
///
/// This is not a `std::error::Error`, so that `?` hands `main` the inner error, whose type decides the
/// exit code.
#[derive(Debug)]
pub enum CopyError {
    Cluster(Error),
    Local(io::Error),
}

impl CopyError {
    /// Whether the reader of this process's output has gone.
    pub fn is_broken_pipe(&self) -> bool {
        matches!(self, Self::Local(error) if error.kind() == io::ErrorKind::BrokenPipe)
    }
}

impl From<Error> for CopyError {
    fn from(error: Error) -> Self {
        Self::Cluster(error)
    }
}

impl From<UserError> for CopyError {
    fn from(error: UserError) -> Self {
        Self::Cluster(Error::Refused(error))
    }
}

impl From<io::Error> for CopyError {
    fn from(error: io::Error) -> Self {
        Self::Local(error)
    }
}

impl From<CopyError> for anyhow::Error {
    fn from(error: CopyError) -> Self {
        match error {
            CopyError::Cluster(error) => error.into(),
            CopyError::Local(error) => error.into(),
        }
    }
}
