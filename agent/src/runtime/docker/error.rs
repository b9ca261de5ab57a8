//! Sorts Docker's errors into [`RuntimeError`]s. Docker gives most causes only as English text, so
//! this file matches on words. The result decides whether the job or the node is blamed.

use std::path::{Path, PathBuf};

use crate::runtime::{Feature, Resources, RuntimeError};

const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;
const INTERNAL_ERROR: u16 = 500;

/// Docker's words, in lower case, for a full disk or a registry that is busy or out of reach. With
/// containerd's store, a registry's message comes without its code.
const TRANSIENT_PULL_ERRORS: [&str; 19] = [
    "no space left on device",
    "disk quota exceeded",
    "toomanyrequests",
    "too many requests",
    "rate limit",
    "timeout",
    "deadline exceeded",
    "connection refused",
    "connection reset",
    "network is unreachable",
    "no route to host",
    "server misbehaving",
    "temporary failure",
    "unexpected eof",
    ": eof",
    "500 internal server error",
    "502 bad gateway",
    "service unavailable",
    "504 gateway",
];

/// Docker's words, in lower case, for a mount that does not suit its target, or a memory limit that
/// is too small to start under.
const JOB_ERRORS: [&str; 5] =
    ["not a directory", "is a directory", "duplicate mount point", "oom-killed", "memory limit"];

/// Docker's words for a cpuset that it cannot use. It may be confined to other CPUs than the agent is.
const CPUSET_ERRORS: [&str; 2] = ["CPUs are not available", "cpuset"];

/// A failed call, before its cause is classified.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Docker refused: {message}")]
    Refused { status: u16, message: String },
    #[error("Docker does not answer at {socket}: {cause}")]
    Unreachable { socket: PathBuf, cause: String },
    #[error("Docker does not answer at {socket}: {cause}")]
    TimedOut { socket: PathBuf, cause: String },
}

/// Treats Docker's "not found" as no value.
pub fn if_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.has_status(NOT_FOUND) => Ok(None),
        other => other.map(Some),
    }
}

/// The condition that a GPU hook names when it refuses an image.
fn unmet_condition(message: &str) -> Option<&str> {
    let (_, rest) = message.split_once("unsatisfied condition: ")?;
    rest.split([',', ' ']).next()
}

impl Error {
    pub fn new(socket: &Path, error: bollard::errors::Error) -> Self {
        use bollard::errors::Error::{
            DockerResponseServerError, DockerStreamError, RequestTimeoutError,
        };
        match error {
            DockerResponseServerError { status_code, message } => {
                Self::Refused { status: status_code, message }
            }
            DockerStreamError { error } => Self::Refused { status: INTERNAL_ERROR, message: error },
            RequestTimeoutError => {
                Self::TimedOut { socket: socket.to_owned(), cause: error.to_string() }
            }
            other => Self::unreachable(socket, anyhow::Error::from(other).root_cause()),
        }
    }

    pub fn unreachable(socket: &Path, cause: impl ToString) -> Self {
        Self::Unreachable { socket: socket.to_owned(), cause: cause.to_string() }
    }

    pub fn has_status(&self, wanted: u16) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }

    /// Classifies a failure to find or pull an image.
    pub fn classify_pull(self, image: &str) -> RuntimeError {
        let Self::Refused { message, .. } = self else { return self.into() };
        // The image's own name may contain any of the words that are looked for.
        let repository = image.split(['@', ':']).next().unwrap_or(image);
        let cause = message.replace(image, "").replace(repository, "").to_lowercase();
        if TRANSIENT_PULL_ERRORS.iter().any(|words| cause.contains(words)) {
            RuntimeError::PullInterrupted(format!("cannot pull {image}: {message}"))
        } else {
            RuntimeError::BadImage(message)
        }
    }

    /// Classifies a failure to create or start an attempt's container, which asked for these resources.
    pub fn classify_start(self, asked: &Resources) -> RuntimeError {
        let Self::Refused { status, .. } = self else { return self.into() };
        let message = self.to_string();
        if asked.cpuset.is_some() && CPUSET_ERRORS.iter().any(|words| message.contains(words)) {
            return RuntimeError::Unsupported { feature: Feature::Cpuset, message };
        }
        if asked.has_unlimited_memlock && message.contains("rlimit") {
            return RuntimeError::Unsupported { feature: Feature::UnlimitedMemlock, message };
        }
        if status == CONFLICT {
            return RuntimeError::Conflict(message);
        }
        if let Some(condition) = unmet_condition(&message) {
            return RuntimeError::UnmetCondition { condition: condition.to_owned(), message };
        }
        let lower_case = message.to_lowercase();
        if !JOB_ERRORS.iter().any(|words| lower_case.contains(words)) {
            return RuntimeError::Other(message);
        }
        // The cause of a failed mount comes last, after the name of every layer that passed it on.
        match message.split_once("to rootfs at ") {
            Some((_, cause)) => RuntimeError::BadJob(format!("cannot mount at {cause}")),
            None => RuntimeError::BadJob(message),
        }
    }
}

/// The classification for calls in which no job can be at fault.
impl From<Error> for RuntimeError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Refused { status: CONFLICT, .. } => Self::Conflict(message),
            Error::Refused { .. } => Self::Other(message),
            Error::Unreachable { .. } => Self::Unreachable(message),
            Error::TimedOut { .. } => Self::TimedOut(message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(message: &str) -> Error {
        Error::Refused { status: INTERNAL_ERROR, message: message.to_owned() }
    }

    #[test]
    fn a_registry_that_is_busy_or_down_does_not_fail_the_job() {
        let may_pass = |image: &str, message: &str| {
            matches!(refusal(message).classify_pull(image), RuntimeError::PullInterrupted(_))
        };
        for message in [
            "toomanyrequests: You have reached your pull rate limit",
            "error from registry: You have reached your unauthenticated pull rate limit",
            r#"Get "https://hub.example/v2/": dial tcp 192.0.2.1:443: connect: connection refused"#,
            "dial tcp: lookup hub.example on 127.0.0.53:53: server misbehaving",
        ] {
            assert!(may_pass("app", message), "{message}");
        }
        assert!(!may_pass("app", "manifest unknown"));
        assert!(!may_pass("hub.exmple/app", "dial tcp: lookup hub.exmple: no such host"));
        assert!(!may_pass("lab/timeout:2", "pull access denied for lab/timeout"));
    }

    #[test]
    fn a_feature_is_unsupported_only_if_the_container_asked_for_it() {
        let classify = |has_unlimited_memlock| {
            let asked = Resources { has_unlimited_memlock, ..Resources::default() };
            refusal("error setting rlimit type 8: operation not permitted").classify_start(&asked)
        };
        assert!(matches!(
            classify(true),
            RuntimeError::Unsupported { feature: Feature::UnlimitedMemlock, .. }
        ));
        assert!(matches!(classify(false), RuntimeError::Other(_)));
    }

    #[test]
    fn a_hooks_refusal_gives_its_condition() {
        let message = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8, please update";
        let error = refusal(message).classify_start(&Resources::default());
        assert!(
            matches!(&error, RuntimeError::UnmetCondition { condition, .. } if condition == "cuda>=12.8"),
            "{error:?}"
        );
    }
}
