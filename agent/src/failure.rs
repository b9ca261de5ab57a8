//! Why an attempt could not be started, by whose fault it is.

use remuda_common::{
    ending::{Exit, Lapse},
    limits::DETAIL_CHARACTERS,
    mistake::excerpt,
};

use crate::docker;

#[derive(Debug)]
pub(crate) enum Failure {
    Job(String),
    Image(String),
    Staging(String),
    Node(String),
    /// Docker has refused the connection. Another try may well work.
    Unreachable(String),
    TimedOut(String),
    /// Another try on this node may well work.
    Passing(String),
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Node(format!("cannot prepare the task's files: {error}"))
    }
}

impl From<Failure> for Exit {
    fn from(failure: Failure) -> Self {
        let brief = |detail: String| excerpt(&detail, DETAIL_CHARACTERS);
        match failure {
            Failure::Job(detail) => Self::CannotStart { detail: brief(detail) },
            Failure::Staging(detail) => Self::StagingFailed { detail: brief(detail) },
            Failure::Image(detail) => Self::ImageMissing { detail: brief(detail) },
            Failure::Node(detail) | Failure::Passing(detail) => {
                Self::NodeFault { detail: brief(detail), lapse: Lapse::Fault }
            }
            Failure::Unreachable(detail) => {
                Self::NodeFault { detail: brief(detail), lapse: Lapse::RefusedConnection }
            }
            Failure::TimedOut(detail) => {
                Self::NodeFault { detail: brief(detail), lapse: Lapse::TimedOut }
            }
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
