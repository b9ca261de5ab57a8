//! Writes the command's output to the log, and copies it to the files that the job has named.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use remuda_wire::{
    frame::{self, Stream},
    setup::{FOLLOWED, FOLLOWED_LEASE, RUN, Setup},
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
    follower: FollowerLease,
}

/// Decides whether `remuda run` still reads the log. The lease counts from when the init has seen the
/// time of [`FOLLOWED`] change, so a step of the date does not move it.
#[derive(Default)]
struct FollowerLease {
    /// The file's latest modification time, and when that was first seen.
    renewal: Option<(SystemTime, Instant)>,
}

impl FollowerLease {
    /// `modified` is the file's modification time, or `None` if there is no file.
    fn is_valid(&mut self, modified: Option<SystemTime>, now: Instant) -> bool {
        let Some(modified) = modified else { return false };
        let renewed_at = match self.renewal {
            Some((known, seen_at)) if known == modified => seen_at,
            _ => now,
        };
        self.renewal = Some((modified, renewed_at));
        now.saturating_duration_since(renewed_at) < FOLLOWED_LEASE
    }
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

impl Output {
    pub fn new(setup: &Setup) -> Self {
        Self {
            log: Writer::new((&setup.log).into(), setup.log_limit, disk_share),
            copies: Vec::new(),
            follower: FollowerLease::default(),
        }
    }

    /// Whether the task should wait and write again. The alternative is a gap in its log.
    fn is_worth_waiting(&mut self, refusal: &Refusal, fill: Fill) -> bool {
        let file = Path::new(RUN).join(FOLLOWED).symlink_metadata();
        let modified = file.and_then(|file| file.modified()).ok();
        let is_followed = self.follower.is_valid(modified, Instant::now());
        match refusal {
            Refusal::Full(waited) => *waited < ROOM_TIMEOUT || is_followed,
            Refusal::Failed(error) => {
                error.kind() == ErrorKind::StorageFull && fill == Fill::ToLimit && is_followed
            }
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
            Err(refusal) if self.is_worth_waiting(&refusal, fill) => return false,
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

#[cfg(test)]
#[test]
fn a_task_waits_for_its_reader_only_while_the_heads_renew_the_lease() {
    let began = Instant::now();
    let after = |seconds| began + Duration::from_secs(seconds);
    let date = |seconds| Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
    let mut lease = FollowerLease::default();
    assert!(!lease.is_valid(None, after(0)));
    assert!(lease.is_valid(date(500), after(0)));
    assert!(lease.is_valid(date(510), after(10)));
    assert!(lease.is_valid(date(510), after(39)));
    assert!(!lease.is_valid(date(510), after(40)));
    assert!(lease.is_valid(date(7), after(600)), "a renewal counts even if the date has gone back");
}
