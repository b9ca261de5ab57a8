//! Tells what a job has written, by comparing files with how they were earlier. No clock is involved,
//! so that of a file server may be wrong. Everything here blocks, and runs as the user.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use remuda_bundles::{Error, Listing};
use remuda_common::{
    base::{limits, units::Bytes},
    job::files::InnerPath,
};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, StatxTimestamp, statx};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// What is known of a file, a link or a directory.
#[derive(Clone, Copy)]
pub(super) struct Status {
    pub is_directory: bool,
    pub size: u64,
    pub on_disk: Bytes,
    pub inode: u64,
    /// The modification time, since the epoch. A program can set it.
    pub modified: Duration,
    /// The time of the last change of any kind, by the file system's own clock.
    pub changed: Duration,
}

fn since_epoch(time: StatxTimestamp) -> Duration {
    Duration::new(time.tv_sec.max(0).unsigned_abs(), time.tv_nsec)
}

/// The node's date, as the times of a [`Status`] are given.
pub(super) fn node_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl Status {
    /// `None` if the path has gone, or cannot be looked at.
    pub fn of(path: &Path) -> Option<Self> {
        // An NFS client may otherwise answer from its cache, and miss another node's recent write.
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
        let found = statx(CWD, path, flags, StatxFlags::BASIC_STATS).ok()?;
        Some(Self {
            is_directory: FileType::from_raw_mode(found.stx_mode.into()) == FileType::Directory,
            size: found.stx_size,
            on_disk: Bytes(found.stx_blocks.saturating_mul(512)),
            inode: found.stx_ino,
            modified: since_epoch(found.stx_mtime),
            changed: since_epoch(found.stx_ctime),
        })
    }
}

/// A set of paths, each with a file's size and modification time. Only a hash of each is kept.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Snapshot(BTreeSet<u64>);

fn key(path: &Path, status: &Status) -> u64 {
    let mut hash = Sha256::new_with_prefix(path.as_os_str().as_bytes());
    // A directory's own time changes with its entries, which are compared by themselves.
    if !status.is_directory {
        hash.update(status.size.to_le_bytes());
        hash.update(status.modified.as_nanos().to_le_bytes());
    }
    first_bytes(hash)
}

/// A hash of a path alone. Unlike the path, it can always be written as JSON.
pub(super) fn path_key(path: &Path) -> u64 {
    first_bytes(Sha256::new_with_prefix(path.as_os_str().as_bytes()))
}

fn first_bytes(hash: Sha256) -> u64 {
    hash.finalize().iter().take(8).fold(0, |key, byte| key << 8 | u64::from(*byte))
}

impl Snapshot {
    pub fn insert(&mut self, path: &Path, status: &Status) {
        self.0.insert(key(path, status));
    }

    pub fn contains(&self, path: &Path, status: &Status) -> bool {
        self.0.contains(&key(path, status))
    }

    /// Whether a path has been created or changed since this snapshot was taken.
    pub fn is_new(&self, path: &Path) -> bool {
        Status::of(path).is_none_or(|status| !self.contains(path, &status))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether this has at least as many entries as `older`, and none of the same.
    pub fn replaces_all_of(&self, older: &Self) -> bool {
        self.0.len() >= older.0.len() && self.0.is_disjoint(&older.0)
    }
}

/// Visits all that matches `patterns` under the current directory, apart from what is `hidden`.
pub(super) fn visit(
    patterns: &[InnerPath],
    hidden: &[PathBuf],
    on_entry: impl FnMut(&Path, &Status),
) -> Result<(), Error> {
    let on_entry = RefCell::new(on_entry);
    let list_nothing = |path: &Path, _| {
        if let Some(status) = Status::of(path) {
            on_entry.borrow_mut()(path, &status);
        }
        false
    };
    Listing::of_results(patterns, "/".as_ref(), hidden, limits::BUNDLE, None, list_nothing)
        .map(drop)
}
