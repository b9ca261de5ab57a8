//! A checkpoint that the store carries. Only a complete one is saved.
//!
//! - This file reads the checkpoint's directory.
//! - `evidence` judges the files that a failed command has left.
//! - `completeness` has the rules that say whether a state of the directory is complete.
//! - `renames` learns which files the job has renamed into place.
//! - `writers` finds files that are open for writing.
//! - `watcher` saves the checkpoint while its attempt runs.

pub(super) mod completeness;
mod evidence;
pub(super) mod renames;
pub(super) mod watcher;
mod writers;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    os::unix::ffi::OsStrExt,
    path::Path,
    slice,
};

use remuda_bundles::{Error, Listing};
use remuda_common::{
    base::units::Bytes,
    job::files::{InnerPath, WORKSPACE},
};
use serde::{Deserialize, Serialize};

use self::{
    completeness::{Burst, WrittenFile},
    evidence::Entry,
};
use super::{
    PeerCheckpointFiles,
    snapshot::{Snapshot, Status, node_time, path_key},
};

/// A task's own entries in its checkpoint directory, apart from logs.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CheckpointState {
    pub files: Snapshot,
    directories: Snapshot,
    /// The size of each file, by the [`path_key`] of its path.
    #[serde(default)]
    sizes: BTreeMap<u64, u64>,
}

impl CheckpointState {
    fn insert(&mut self, path: &Path, status: &Status) {
        if status.is_directory {
            self.directories.insert(path, status);
        } else {
            self.files.insert(path, status);
            self.sizes.insert(path_key(path), status.size);
        }
    }
}

/// One look at a checkpoint directory.
pub(super) struct Scan {
    pub listing: Listing,
    pub state: CheckpointState,
    /// The entries in `state`, and the checkpoint's directory itself.
    pub entries: Vec<Entry>,
    /// The inodes of the files in `state`.
    inodes: BTreeSet<u64>,
    /// The latest writes, if the job has paused since.
    burst: Option<Burst>,
}

/// Training frameworks keep logs beside their checkpoints, which are always open and always grow. A log
/// is saved as far as it has been written, and has no say in whether the checkpoint is complete.
fn is_log(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.ends_with(b".log") || name.starts_with(b"events.out.tfevents.")
}

/// Lists the task's own entries: not those that it was given, or that other tasks of its gang have
/// saved. This blocks, and must run as the user in the workspace.
pub(super) fn scan(
    directory: &InnerPath,
    max_size: Bytes,
    given: &Snapshot,
    peer_files: &PeerCheckpointFiles,
) -> Result<Scan, Error> {
    let state = RefCell::new(CheckpointState::default());
    let entries = RefCell::new(Vec::new());
    let is_own = |path: &Path, stamp| {
        let is_the_directory = path == directory.path() && Option::is_none(&stamp);
        if is_the_directory || peer_files.get(path) == Some(&stamp) {
            return false;
        }
        let Some(status) = Status::of(path) else { return true };
        if given.contains(path, &status) {
            return false;
        }
        if status.is_directory || !is_log(path) {
            state.borrow_mut().insert(path, &status);
            entries.borrow_mut().push(Entry { path: path.to_owned(), status, renamed_at: None });
        }
        true
    };
    let patterns = slice::from_ref(directory);
    let listing = Listing::of_results(patterns, WORKSPACE.as_ref(), &[], max_size, None, is_own)?;
    let mut entries = entries.into_inner();
    if let Some(status) = Status::of(directory.path()).filter(|status| status.is_directory) {
        entries.push(Entry { path: directory.path().to_owned(), status, renamed_at: None });
    }
    let mut files = Vec::new();
    for entry in entries.iter().filter(|entry| !entry.status.is_directory) {
        let Status { size, changed, inode, .. } = entry.status;
        files.push(WrittenFile { path: entry.path.clone(), size, changed, inode });
    }
    Ok(Scan {
        listing,
        state: state.into_inner(),
        entries,
        inodes: files.iter().map(|file| file.inode).collect(),
        burst: Burst::before_pause(&files, node_time()),
    })
}
