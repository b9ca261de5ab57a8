//! The ways in which a REST request fails.

use remuda_common::base::error::{ErrorCode, UserError};
use reqwest::StatusCode;

/// Why a request failed. Callers choose what to do next by the variant, or by [`Error::code`].
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request is invalid or not allowed, so repeating it would not help.
    #[error("{0}")]
    Refused(UserError),
    /// The cluster does not know the token or the credential.
    #[error("{0}")]
    Unauthenticated(UserError),
    /// The data that the request asked for was lost with a node.
    #[error("{0}")]
    Gone(UserError),
    /// The coordinator or a node failed, or its answer cannot be read.
    #[error("{0}")]
    Failed(UserError),
    /// The request was never sent.
    #[error("{0}")]
    Unreachable(UserError),
    /// The request may or may not have had its effect.
    #[error("{0}")]
    Interrupted(UserError),
}

impl Error {
    /// Classifies an error response by its status.
    pub(crate) fn from_response(status: StatusCode, error: UserError) -> Self {
        match status {
            // Callers go on after this error, with words such as "; trying again", so it has no hint.
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::BAD_GATEWAY => {
                Self::Interrupted(UserError { hint: None, ..error })
            }
            StatusCode::UNAUTHORIZED => Self::Unauthenticated(error),
            StatusCode::GONE => Self::Gone(error),
            _ if status.is_client_error() => Self::Refused(error),
            _ => Self::Failed(error),
        }
    }

    /// Whether the same request may succeed later, as after a restart or a change of leader.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Interrupted(_))
    }

    /// Whether the cause is in the request or its token, and not in the cluster or the network.
    pub fn is_user_error(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::Unauthenticated(_))
    }

    /// The message, the hint and the code.
    pub fn detail(&self) -> &UserError {
        let (Self::Refused(detail)
        | Self::Unauthenticated(detail)
        | Self::Gone(detail)
        | Self::Failed(detail)
        | Self::Unreachable(detail)
        | Self::Interrupted(detail)) = self;
        detail
    }

    /// The code that the coordinator gave. `None` if the error arose on this side, or if the
    /// coordinator's release has other codes than this one.
    pub fn code(&self) -> Option<ErrorCode> {
        self.detail().code
    }
}

/// The message of the innermost cause. The outer errors of an HTTP library say little.
pub fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}
