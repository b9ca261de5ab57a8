//! The error that decides whether a coordinator retries, restarts or stops.

use std::io;

use remuda_common::base::error::UserError;
use tokio::task::JoinError;

use crate::{journal::JournalError, util::unavailable::Unavailable};

/// An error while a coordinator starts, stands by or leads.
///
/// Code on those paths passes this type on, and never wraps it in an `anyhow::Error`, which would
/// lose the variant. There is no conversion from [`UserError`], so that code has to choose
/// [`Self::NeedsAdmin`] on purpose.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RunError {
    /// Another coordinator has taken over.
    #[error("{}", JournalError::Superseded)]
    Superseded,
    /// A leader among several heads cannot write. It may be the one head that is cut off, so it
    /// stops, and its clients go on to the other heads.
    #[error("this head stands down, since {0}")]
    CutOff(String),
    /// A task could not reach its own leader.
    #[error(transparent)]
    LeaderUnavailable(#[from] Unavailable),
    /// The store that the coordinator uses, or the state that it holds, is about to be replaced.
    #[error("{0}")]
    Restart(&'static str),
    /// The journal is damaged, and `remuda repair` may help.
    #[error("{0}")]
    Corrupt(String),
    /// No retry can help. An admin has to act first, as by upgrading remuda.
    #[error(transparent)]
    NeedsAdmin(UserError),
    /// Any other error. A standby retries these, and a leader stops.
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl From<JournalError> for RunError {
    fn from(error: JournalError) -> Self {
        match error {
            JournalError::Superseded => Self::Superseded,
            JournalError::Corrupt(finding) => Self::Corrupt(finding),
            JournalError::NewerFormat(error) => Self::NeedsAdmin(error),
            JournalError::Unavailable(error) => Self::Other(error),
        }
    }
}

impl From<io::Error> for RunError {
    fn from(error: io::Error) -> Self {
        Self::Other(error.into())
    }
}

impl From<JoinError> for RunError {
    fn from(error: JoinError) -> Self {
        Self::Other(error.into())
    }
}
