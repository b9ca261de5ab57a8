//! Why an attempt could not be started, by whose fault it is.

use remuda_common::{ending::Exit, limits::DETAIL_CHARACTERS, mistake::excerpt};

#[derive(Debug)]
pub(crate) enum Failure {
    Job(String),
    Image(String),
    Staging(String),
    Node(String),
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
                Self::NodeFault { detail: brief(detail) }
            }
        }
    }
}
