//! The ways in which reading or writing the journal can fail.

use remuda_common::base::error::UserError;

/// An error of the journal, of its snapshots, or of another append-only log. Recovery and failover
/// act on the variant, never on the message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum JournalError {
    /// Another coordinator has written where this one expected to.
    #[error("another coordinator has taken over this cluster, so this one stands down")]
    Superseded,
    /// What was stored is missing or has changed. A replica that lags behind looks like this too.
    #[error("{0}")]
    Corrupt(String),
    /// A newer release has written the data. Only an upgrade helps.
    #[error(transparent)]
    NewerFormat(UserError),
    /// The store did not answer or refused the request. A retry may succeed.
    #[error(transparent)]
    Unavailable(#[from] anyhow::Error),
}
