//! Writes the command's output to the log, and copies it to the files that the job has named.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
    time::Duration,
};

use remuda_wire::{
    frame::{self, Stream},
    setup::{FOLLOWED, RUN, Setup},
    writer::{Fill, Refusal, Writer},
};

use crate::system;

/// How long a process's output is still read after the process has ended. A background process,
/// such as the `tee` of `exec > >(tee log)`, has this long to finish.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a task that nobody follows waits for room in its log's buffer. If none is made, the
/// heads or the agent are down, which must stop no job.
const ROOM_TIMEOUT: Duration = Duration::from_secs(20);
/// Logs leave a twentieth of their disk free, but need not leave more than this.
const MAX_DISK_RESERVE: u64 = 2 << 30;

pub struct Output {
    log: Writer,
    /// No file, one file for both streams, or a file for stdout followed by a file for stderr.
    copies: Vec<File>,
}

/// Opens an output file in append mode, because other tasks may write to the same file.
pub fn open_copy(path: &Path, keeps_content: bool) -> Result<File, String> {
    let open = || {
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        if !keeps_content {
            File::create(path)?;
        }
        File::options().create(true).append(true).open(path)
    };
    open().map_err(|error| format!("cannot write {}: {error}", path.display()))
}

/// How much of its disk a log may take: an eighth of what is free beyond the reserve. So any number
/// of logs together stay out of the reserve.
fn disk_share(directory: &Path) -> u64 {
    let Ok(disk) = system::disk_space(directory) else { return u64::MAX };
    disk.free.saturating_sub((disk.size / 20).min(MAX_DISK_RESERVE)) / 8
}

/// Whether the task should wait and write again. The alternative is a gap in its log.
fn is_worth_waiting(refusal: &Refusal, fill: Fill) -> bool {
    let is_followed = || Path::new(RUN).join(FOLLOWED).exists();
    match refusal {
        Refusal::Full(waited) => *waited < ROOM_TIMEOUT || is_followed(),
        Refusal::Failed(error) => {
            error.kind() == ErrorKind::StorageFull && fill == Fill::ToLimit && is_followed()
        }
    }
}

impl Output {
    pub fn new(setup: &Setup) -> Self {
        Self {
            log: Writer::new((&setup.log).into(), setup.log_limit, disk_share),
            copies: Vec::new(),
        }
    }

    pub fn open_copies(&mut self, setup: &Setup) -> Result<(), String> {
        let paths = setup
            .output
            .iter()
            .chain(&setup.errors)
            .map(|path| Path::new(&setup.workdir).join(path));
        self.copies =
            paths.map(|path| open_copy(&path, setup.appends)).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Writes at most [`frame::MAX_LENGTH`] bytes. Returns false, and writes nothing, if the caller
    /// should wait for room in the log. It must not hold the output's lock while it waits.
    #[must_use]
    pub fn try_write(&mut self, stream: Stream, bytes: &[u8], fill: Fill) -> bool {
        match self.log.try_write(stream, bytes, fill) {
            Ok(()) => {}
            Err(refusal) if is_worth_waiting(&refusal, fill) => return false,
            Err(_) => self.log.write(stream, bytes),
        }
        self.copy(stream, bytes);
        true
    }

    fn copy(&mut self, stream: Stream, bytes: &[u8]) {
        let copy =
            if stream == Stream::Stdout { self.copies.first_mut() } else { self.copies.last_mut() };
        if let Some(Err(error)) = copy.map(|file| file.write_all(bytes)) {
            self.copies.clear();
            self.write_error(&format!("stopped writing the output file: {error}"));
        }
    }

    /// Adds a message of the init's own to the task's stderr. This never waits for room in the log.
    pub fn write_error(&mut self, message: &str) {
        let line = format!("remuda: {message}\n");
        for chunk in line.as_bytes().chunks(frame::MAX_LENGTH) {
            if self.log.try_write(Stream::Stderr, chunk, Fill::PastLimit).is_err() {
                self.log.write(Stream::Stderr, chunk);
            }
        }
        self.copy(Stream::Stderr, line.as_bytes());
    }
}
