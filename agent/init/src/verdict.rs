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
pub enum Verdict {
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

pub fn expect(folder: &Path) -> io::Result<()> {
    fs::File::create(folder.join(EXPECTED)).map(drop)
}

/// Works once, so a container that someone starts again by hand runs nothing.
pub fn claim(folder: &Path) -> io::Result<()> {
    fs::rename(folder.join(EXPECTED), folder.join(UNFINISHED))
}

/// Docker may still carry out a start whose answer was lost. After this, such a start runs nothing,
/// so [`Verdict::NeverStarted`] stays true.
pub fn call_off(folder: &Path) -> io::Result<Verdict> {
    match fs::remove_file(folder.join(EXPECTED)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => read(folder),
    }
}

pub fn record(folder: &Path, verdict: Verdict) -> io::Result<()> {
    let name = match verdict {
        Verdict::NeverStarted => EXPECTED.to_owned(),
        Verdict::Unfinished => UNFINISHED.to_owned(),
        Verdict::Unable => UNABLE.to_owned(),
        Verdict::Requeue => REQUEUE.to_owned(),
        Verdict::Finished(code) => format!("{FINISHED}{code}"),
        Verdict::Signalled(signal) => format!("{SIGNALLED}{signal}"),
    };
    fs::rename(folder.join(UNFINISHED), folder.join(name))
}

pub fn record_out_of_memory(folder: &Path) -> io::Result<()> {
    fs::File::create(folder.join(OUT_OF_MEMORY)).map(drop)
}

pub fn ran_out_of_memory(folder: &Path) -> bool {
    folder.join(OUT_OF_MEMORY).symlink_metadata().is_ok()
}

pub fn read(folder: &Path) -> io::Result<Verdict> {
    let names = match crate::reader::names(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    if let Some(signal) = names.iter().find_map(|name| name.strip_prefix(SIGNALLED)?.parse().ok()) {
        return Ok(Verdict::Signalled(signal));
    }
    Ok(match names.iter().find_map(|name| name.strip_prefix(FINISHED)?.parse().ok()) {
        Some(code) => Verdict::Finished(code),
        None if names.iter().all(|name| name == EXPECTED) => Verdict::NeverStarted,
        None if names.iter().any(|name| name == UNABLE) => Verdict::Unable,
        None if names.iter().any(|name| name == REQUEUE) => Verdict::Requeue,
        None => Verdict::Unfinished,
    })
}
