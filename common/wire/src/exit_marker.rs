//! Records whether a command started, and whether it ended by itself. An exit code cannot show
//! that, because a job that saves a checkpoint on SIGTERM also exits with 0.
//!
//! The agent creates an empty file before the start, and the init renames it at each step. A rename
//! needs no disk space, and the file survives if someone prunes the container.

use std::{fs, io, path::Path};

const EXPECTED: &str = "expected";
const UNFINISHED: &str = "unfinished";
const INIT_FAILED: &str = "unable";
const REQUEUE: &str = "requeue";
const FINISHED: &str = "finished-with-";
const SIGNALLED: &str = "killed-by-";
/// A second file, made only if the kernel has killed a process for lack of memory.
const OUT_OF_MEMORY: &str = "out-of-memory";

/// How far an attempt's command has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitMarker {
    NeverStarted,
    /// The command may be running. If its container has exited, the command was stopped from outside.
    Unfinished,
    /// The init failed before it could start the command. The log says why.
    InitFailed,
    /// The script has called `scontrol requeue`.
    Requeue,
    /// The command has exited by itself, with this code.
    Finished(i32),
    /// This signal killed the command, and nothing outside the container had asked it to stop.
    Signalled(u8),
}

/// Creates the marker. The agent calls this before it starts the container.
pub fn expect(directory: &Path) -> io::Result<()> {
    fs::File::create(directory.join(EXPECTED)).map(drop)
}

/// Marks the command as started. This succeeds only once, so a container that someone restarts by
/// hand runs nothing.
pub fn claim(directory: &Path) -> io::Result<()> {
    fs::rename(directory.join(EXPECTED), directory.join(UNFINISHED))
}

/// Prevents any later start, and returns the marker. Docker may still carry out a start whose
/// answer was lost, but the init then runs nothing, so [`ExitMarker::NeverStarted`] stays true.
pub fn cancel_start(directory: &Path) -> io::Result<ExitMarker> {
    match fs::remove_file(directory.join(EXPECTED)) {
        // A command that has run may have made a directory of that name.
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => Ok(ExitMarker::Unfinished),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => read(directory),
    }
}

/// Records how the command has ended. The marker must have been claimed.
pub fn record(directory: &Path, marker: ExitMarker) -> io::Result<()> {
    let name = match marker {
        ExitMarker::NeverStarted => EXPECTED.to_owned(),
        ExitMarker::Unfinished => UNFINISHED.to_owned(),
        ExitMarker::InitFailed => INIT_FAILED.to_owned(),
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
    let names = match crate::reader::file_names(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    if let Some(signal) = names.iter().find_map(|name| name.strip_prefix(SIGNALLED)?.parse().ok()) {
        return Ok(ExitMarker::Signalled(signal));
    }
    Ok(match names.iter().find_map(|name| name.strip_prefix(FINISHED)?.parse().ok()) {
        Some(code) => ExitMarker::Finished(code),
        None if names.iter().all(|name| name == EXPECTED) => ExitMarker::NeverStarted,
        None if names.iter().any(|name| name == INIT_FAILED) => ExitMarker::InitFailed,
        None if names.iter().any(|name| name == REQUEUE) => ExitMarker::Requeue,
        None => ExitMarker::Unfinished,
    })
}
