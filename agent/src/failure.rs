//! Why an attempt could not be started, by whose fault it is.

use std::fmt;

use remuda_common::{
    base::{error::excerpt, limits::DETAIL_CHARACTERS},
    job::ending::{Exit, NextTry, StartFailureKind},
};

use crate::{attempt::diagnosis::Unexplained, runtime::docker};

#[derive(Debug)]
pub(crate) enum Failure {
    Job(String),
    /// The node is sound, and the job may yet start.
    Retry(String, NextTry),
    /// [`crate::attempt::diagnosis::explain`] turns it into one of the others.
    Unexplained(Unexplained),
    Image(String),
    Staging(String),
    Node(String),
    /// Docker has refused the connection. Another try may well work.
    Unreachable(String),
    TimedOut(String),
    /// Another try on this node may well work.
    Passing(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(detail)
            | Self::Retry(detail, _)
            | Self::Unexplained(Unexplained { detail, .. })
            | Self::Image(detail)
            | Self::Staging(detail)
            | Self::Node(detail)
            | Self::Unreachable(detail)
            | Self::TimedOut(detail)
            | Self::Passing(detail) => f.write_str(detail),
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
            Failure::Unexplained(_) => Self::CannotStart { detail, next_try: Some(NextTry::Later) },
            Failure::Staging(_) => Self::StagingFailed { detail },
            Failure::Image(_) => Self::ImageMissing { detail },
            Failure::Node(_) | Failure::Passing(_) => {
                Self::NodeFault { detail, lapse: StartFailureKind::Fault }
            }
            Failure::Unreachable(_) => {
                Self::NodeFault { detail, lapse: StartFailureKind::RefusedConnection }
            }
            Failure::TimedOut(_) => Self::NodeFault { detail, lapse: StartFailureKind::TimedOut },
        }
    }
}

/// For a call whose failure is the node's doing.
impl From<docker::Error> for Failure {
    fn from(error: docker::Error) -> Self {
        match &error {
            docker::Error::Refused { .. } => Self::Node(error.to_string()),
            docker::Error::NoAnswer { is_late: true, .. } => Self::TimedOut(error.to_string()),
            docker::Error::NoAnswer { .. } => Self::Unreachable(error.to_string()),
        }
    }
}
