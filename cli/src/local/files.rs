//! Reads the small files that people write, and writes files that hold secrets. Everything here blocks.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    os::fd::AsFd,
    path::Path,
};

use remuda_client::files::{PRIVATE, replace};
use remuda_common::{
    base::{error::UserError, limits, units::Bytes},
    policy::Policy,
};
use remuda_coordinator::auth::age_keys::PrivateKey;
use serde::de::DeserializeOwned;

use crate::output;

pub const STDIN: &str = "/dev/stdin";
/// The size limit of a configuration file.
pub const MAX_CONFIG: Bytes = Bytes::mib(1);

/// Reads a file up to one byte past the limit, so that the caller can tell if the file is too large.
pub fn read_up_to(path: &Path, limit: Bytes) -> Result<Vec<u8>, UserError> {
    let mut bytes = Vec::new();
    // Under sudo or su, standard input is often another user's, and cannot be opened again.
    let file = if path == Path::new(STDIN) {
        io::stdin().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    let read = file.and_then(|file| file.take(limit.0 + 1).read_to_end(&mut bytes));
    read.map_err(|error| UserError::new(format!("cannot read {}: {error}", path.display())))?;
    Ok(bytes)
}

/// Turns the argument `-` into the path of standard input.
pub fn or_stdin(path: &Path) -> &Path {
    if path == Path::new("-") { Path::new(STDIN) } else { path }
}

/// Reads a UTF-8 file, without any byte order mark.
pub fn read_text(path: &Path, limit: Bytes) -> Result<String, UserError> {
    let bytes = read_up_to(path, limit)?;
    if Bytes::of(bytes.len()) > limit {
        return Err(UserError::new(format!("larger than {limit}")).at(path.display()));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err(UserError::new("not UTF-8 text").hint("save it as UTF-8").at(path.display()));
    }
    Ok(text.into_owned())
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T, UserError> {
    parse_toml(&read_text(path, MAX_CONFIG)?, path)
}

/// Parses a file's text. `path` is only for the error.
pub fn parse_toml<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T, UserError> {
    // The parser's own message would quote the line, which may hold a password.
    toml::from_str(text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        UserError::new(error.message()).at(format_args!("{}: line {line}", path.display()))
    })
}

/// Replaces a file atomically, with one that only its owner can read.
pub fn write_private(path: &Path, content: &str) -> anyhow::Result<()> {
    Ok(replace(path, content.as_bytes(), PRIVATE)?)
}

pub fn read_policy(path: &Path) -> Result<Policy, UserError> {
    let text = read_text(path, limits::POLICY)?;
    let (policy, _) = Policy::read(&text).map_err(|error| error.at(path.display()))?;
    Ok(policy)
}

/// Reads the recovery keys in a file, or in standard input for `-`.
pub fn read_private_keys(path: &Path) -> Result<Vec<PrivateKey>, UserError> {
    let path = or_stdin(path);
    if path == Path::new(STDIN) && io::stdin().is_terminal() {
        output::note("paste the recovery key, and press Enter and Ctrl-D");
    }
    PrivateKey::parse_file(&read_text(path, MAX_CONFIG)?).map_err(|error| error.at(path.display()))
}
