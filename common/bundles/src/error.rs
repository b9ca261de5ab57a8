//! The errors of packing, moving and unpacking, and how they name files.

use std::{io, path::Path};

use remuda_common::base::{
    error::{UserError, excerpt},
    limits,
};

/// Why a bundle could not be packed, moved or unpacked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The files or the request break a rule, so trying again would not help.
    #[error("{0}")]
    Refused(#[from] UserError),
    /// The store did not answer before the retries ran out.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// For `map_err`: puts a file's path before an error's message.
pub(crate) fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", printable(path)))
}

/// A file that cannot be read, as an error of the user who named it.
pub(crate) fn unreadable(path: &Path, error: io::Error) -> UserError {
    UserError::new(with_path(path)(error).to_string())
}

pub(crate) fn path_too_long(path: &Path) -> UserError {
    let limit = limits::PATH_BYTES;
    UserError::new(format!("a path has {limit} bytes or more: {}", printable(path)))
}

/// A path that anyone may have chosen, made safe and short enough for a message.
pub(crate) fn printable(path: &Path) -> String {
    excerpt(&path.strip_prefix(".").unwrap_or(path).to_string_lossy(), 160)
}
