//! Whether a command began, and whether it ended of its own accord, which an exit code cannot
//! say: a job that saves a checkpoint on SIGTERM exits with 0 too.
//!
//! The agent makes one empty file before the start, and the init renames it at each step. A rename
//! needs no disk space, and the verdict outlives a container that someone prunes.

use std::{fs, io, path::Path};

const EXPECTED: &str = "expected";
const UNFINISHED: &str = "unfinished";
const UNABLE: &str = "unable";
const REQUEUE: &str = "requeue";
const FINISHED: &str = "finished-with-";
const SIGNALLED: &str = "killed-by-";
/// A second file, made only if the kernel has killed a process for lack of memory.
const OUT_OF_MEMORY: &str = "out-of-memory";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitMarker {
    NeverStarted,
    /// It may be running. If its container has exited, something outside ended it.
    Unfinished,
    /// The init could not get as far as the command. The log says why.
    Unable,
    /// It has asked to be queued again.
    Requeue,
    Finished(i32),
    /// This signal killed the command, and nothing outside the container had asked it to stop.
    Signalled(u8),
}

pub fn expect(directory: &Path) -> io::Result<()> {
    fs::File::create(directory.join(EXPECTED)).map(drop)
}

/// Works once, so a container that someone starts again by hand runs nothing.
pub fn claim(directory: &Path) -> io::Result<()> {
    fs::rename(directory.join(EXPECTED), directory.join(UNFINISHED))
}

/// Docker may still carry out a start whose answer was lost. After this, such a start runs nothing,
/// so [`ExitMarker::NeverStarted`] stays true.
pub fn call_off(directory: &Path) -> io::Result<ExitMarker> {
    match fs::remove_file(directory.join(EXPECTED)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => read(directory),
    }
}

pub fn record(directory: &Path, verdict: ExitMarker) -> io::Result<()> {
    let name = match verdict {
        ExitMarker::NeverStarted => EXPECTED.to_owned(),
        ExitMarker::Unfinished => UNFINISHED.to_owned(),
        ExitMarker::Unable => UNABLE.to_owned(),
        ExitMarker::Requeue => REQUEUE.to_owned(),
        ExitMarker::Finished(code) => format!("{FINISHED}{code}"),
        ExitMarker::Signalled(signal) => format!("{SIGNALLED}{signal}"),
    };
    fs::rename(directory.join(UNFINISHED), directory.join(name))
}

pub fn record_out_of_memory(directory: &Path) -> io::Result<()> {
    fs::File::create(directory.join(OUT_OF_MEMORY)).map(drop)
}

pub fn ran_out_of_memory(directory: &Path) -> bool {
    directory.join(OUT_OF_MEMORY).symlink_metadata().is_ok()
}

pub fn read(directory: &Path) -> io::Result<ExitMarker> {
    let names = match crate::reader::names(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    if let Some(signal) = names.iter().find_map(|name| name.strip_prefix(SIGNALLED)?.parse().ok()) {
        return Ok(ExitMarker::Signalled(signal));
    }
    Ok(match names.iter().find_map(|name| name.strip_prefix(FINISHED)?.parse().ok()) {
        Some(code) => ExitMarker::Finished(code),
        None if names.iter().all(|name| name == EXPECTED) => ExitMarker::NeverStarted,
        None if names.iter().any(|name| name == UNABLE) => ExitMarker::Unable,
        None if names.iter().any(|name| name == REQUEUE) => ExitMarker::Requeue,
        None => ExitMarker::Unfinished,
    })
}
