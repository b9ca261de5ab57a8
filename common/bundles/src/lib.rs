//! Packs directories for the store, moves them, and unpacks them. The CLI and the agent both do that.
//!
//! Internal to remuda.

mod listing;
mod pack;
mod paths;
mod remote;
#[cfg(test)]
mod tests;
mod transfer;
mod unpack;

use std::{io, path::Path};

use remuda_common::base::error::UserError;

pub use crate::{
    listing::{IGNORE_FILE, Listing},
    paths::{Reach, reach},
    remote::Remote,
    transfer::{Sent, consume},
    unpack::{Stamp, make_directories, make_room, unpack},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Trying again would not help.
    #[error("{0}")]
    Refused(#[from] UserError),
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Names the file in an error.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", shown(path)))
}

fn shown(path: &Path) -> String {
    remuda_common::base::error::excerpt(
        &path.strip_prefix(".").unwrap_or(path).to_string_lossy(),
        160,
    )
}
