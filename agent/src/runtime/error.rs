//! The errors of a container runtime. Each implementation sorts its own errors into these.

use remuda_common::job::ending::NextTry;

use crate::failure::Failure;

/// Why a call to the runtime has failed. The texts are for people, and no code may inspect them.
#[derive(Debug, Clone, thiserror::Error)]
pub enum RuntimeError {
    /// The connection failed. The call may or may not have taken effect.
    #[error("{0}")]
    Unreachable(String),
    /// No answer came in time. The call may have taken effect, or may do so later.
    #[error("{0}")]
    TimedOut(String),
    /// The container or image is in a state that rules the call out, such as a name that is taken.
    #[error("{0}")]
    Conflict(String),
    /// The job asks for something impossible, such as a file mounted on a directory.
    #[error("{0}")]
    BadJob(String),
    /// The image does not exist, or access to it is denied.
    #[error("{0}")]
    BadImage(String),
    /// A pull has failed for a reason that may pass, such as a busy registry or a full disk.
    #[error("{0}")]
    PullInterrupted(String),
    /// The runtime cannot give this feature to any container.
    #[error("{message}")]
    Unsupported { feature: Feature, message: String },
    /// The hook that adds GPUs has found that the node does not meet a condition of the image.
    #[error("{message}")]
    UnmetCondition {
        /// The condition, in the GPU vendor's syntax.
        condition: String,
        message: String,
    },
    /// The call has failed for some other reason.
    #[error("{0}")]
    Other(String),
}

/// Something that a container can do without.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Cpuset,
    UnlimitedMemlock,
}

/// The node is blamed for every error that does not point to the job or its image.
impl From<RuntimeError> for Failure {
    fn from(error: RuntimeError) -> Self {
        match error {
            RuntimeError::Unreachable(message) => Self::Unreachable(message),
            RuntimeError::TimedOut(message) => Self::TimedOut(message),
            RuntimeError::BadJob(message) => Self::Job(message),
            RuntimeError::BadImage(message) => Self::Image(message),
            RuntimeError::PullInterrupted(message) => Self::Retry(message, NextTry::Later),
            RuntimeError::Conflict(message)
            | RuntimeError::Unsupported { message, .. }
            | RuntimeError::UnmetCondition { message, .. }
            | RuntimeError::Other(message) => Self::Node(message),
        }
    }
}
