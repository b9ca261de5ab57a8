//! How a command fails: with Slurm's words and exit code, and then with remuda's own reason.

use std::{
    fmt::Display,
    io::{self, Write},
};

use remuda_client::Error;
use remuda_common::base::error::ErrorCode;

/// Clients match these words to tell an outage from a job that has gone.
pub const NO_CONTROLLER: &str = "Unable to contact slurm controller (connect failure)";
pub const INVALID_JOB_ID: &str = "Invalid job id specified";
/// As if SIGPIPE had ended the process.
const BROKEN_PIPE: u8 = 141;

/// Why a command ends without success.
#[derive(Debug)]
pub struct Failure {
    /// What goes to standard error. It is empty if all has been said.
    pub message: String,
    pub code: u8,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { message: message.to_string(), code: 1 }
    }

    /// Has `COMMAND: error: ` before each line, as most of Slurm's errors do.
    pub fn error(command: &str, message: impl Display) -> Self {
        let message = message.to_string();
        let lines: Vec<_> =
            message.lines().map(|line| format!("{command}: error: {line}")).collect();
        Self::new(lines.join("\n"))
    }

    pub fn silent(code: u8) -> Self {
        Self { message: String::new(), code }
    }

    #[must_use]
    pub fn code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    /// Adds remuda's own reason, on a line of its own.
    #[must_use]
    pub fn because(self, reason: impl Display) -> Self {
        Self { message: format!("{}\nremuda: {reason:#}", self.message), ..self }
    }

    /// A query has failed. `prefix` is what Slurm writes before the cause.
    ///
    /// Nearly any cause is reported as an outage, even a token that has expired. A client would take
    /// other words to mean that its jobs have gone.
    pub fn of_query(prefix: &str, error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        let code = error.downcast_ref().and_then(Error::code);
        let cause = if code == Some(ErrorCode::TooLarge) {
            "Query result exceeds size limit"
        } else {
            NO_CONTROLLER
        };
        Self::new(format!("{prefix}{cause}")).because(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::silent(BROKEN_PIPE),
            _ => Self::new(format!("cannot write the output: {error}")),
        }
    }
}

/// Slurm's words for why a change to a job was not made.
pub fn words_for(error: &Error) -> &'static str {
    match (error, error.code()) {
        (Error::Refused(_), Some(ErrorCode::NotFound)) => INVALID_JOB_ID,
        (Error::Refused(_), Some(ErrorCode::Forbidden)) => "Access/permission denied",
        (Error::Refused(_), Some(ErrorCode::RateLimited)) => NO_CONTROLLER,
        (Error::Refused(_), _) => "Requested operation is presently disabled",
        _ => NO_CONTROLLER,
    }
}

pub fn print(text: impl Display) -> Outcome {
    Ok(writeln!(io::stdout().lock(), "{text}")?)
}

pub fn to_stderr(text: impl Display) {
    // If standard error is closed, there is nowhere to report that.
    drop(writeln!(io::stderr().lock(), "{text}"));
}
