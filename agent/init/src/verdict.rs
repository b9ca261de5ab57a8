//! Whether a command ended of its own accord, which an exit code cannot say: a job that saves a
//! checkpoint on SIGTERM exits with 0 too.
//!
//! The agent makes one empty file before the start, and the init renames it. A rename needs no
//! disk space, and the verdict outlives a container that someone prunes.

use std::{fs, io, path::Path};

const UNFINISHED: &str = "unfinished";
const FINISHED: &str = "finished-with-";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    NeverStarted,
    /// It may be running. If its container has exited, something outside ended it.
    Unfinished,
    Finished(i32),
}

/// Called just before a container starts.
pub fn expect(folder: &Path) -> io::Result<()> {
    fs::File::create_new(folder.join(UNFINISHED)).map(drop)
}

/// Called when Docker has said that the container never ran.
pub fn withdraw(folder: &Path) -> io::Result<()> {
    fs::remove_file(folder.join(UNFINISHED))
}

pub fn record(folder: &Path, code: i32) -> io::Result<()> {
    fs::rename(folder.join(UNFINISHED), folder.join(format!("{FINISHED}{code}")))
}

pub fn read(folder: &Path) -> io::Result<Verdict> {
    let names = match crate::reader::names(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    Ok(match names.iter().find_map(|name| name.strip_prefix(FINISHED)?.parse().ok()) {
        Some(code) => Verdict::Finished(code),
        None if names.is_empty() => Verdict::NeverStarted,
        None => Verdict::Unfinished,
    })
}
