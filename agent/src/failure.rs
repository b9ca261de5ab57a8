//! Why an attempt could not be started, and who is to blame.

use std::fmt;

use remuda_common::{
    base::{error::excerpt, limits::DETAIL_CHARACTERS},
    job::ending::{Exit, NextTry, StartFailureKind},
};

/// A failed start. Each variant carries the text that the job's user sees.
#[derive(Debug)]
pub enum Failure {
    /// The job itself is wrong, and would fail on any node.
    Job(String),
    /// The node is healthy, and the job may still start later or elsewhere.
    Retry(String, NextTry),
    /// The job's image does not exist, or its user may not pull it.
    Image(String),
    /// The job's files could not be fetched.
    Staging(String),
    /// The node is at fault.
    Node(String),
    /// The connection to the container runtime failed. The supervisor tries again.
    Unreachable(String),
    /// The container runtime did not answer in time.
    TimedOut(String),
    /// The cause has probably gone, so the supervisor tries again on this node.
    Transient(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(detail)
            | Self::Retry(detail, _)
            | Self::Image(detail)
            | Self::Staging(detail)
            | Self::Node(detail)
            | Self::Unreachable(detail)
            | Self::TimedOut(detail)
            | Self::Transient(detail) => f.write_str(detail),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Node(format!("cannot prepare the task's files: {error}"))
    }
}

impl From<Failure> for Exit {
    fn from(failure: Failure) -> Self {
        let detail = excerpt(&failure.to_string(), DETAIL_CHARACTERS);
        match failure {
            Failure::Job(_) => Self::CannotStart { detail, next_try: None },
            Failure::Retry(_, next_try) => Self::CannotStart { detail, next_try: Some(next_try) },
            Failure::Staging(_) => Self::StagingFailed { detail },
            Failure::Image(_) => Self::ImageMissing { detail },
            Failure::Node(_) | Failure::Transient(_) => {
                Self::NodeFault { detail, lapse: StartFailureKind::Fault }
            }
            Failure::Unreachable(_) => {
                Self::NodeFault { detail, lapse: StartFailureKind::RefusedConnection }
            }
            Failure::TimedOut(_) => Self::NodeFault { detail, lapse: StartFailureKind::TimedOut },
        }
    }
}
