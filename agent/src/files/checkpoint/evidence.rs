//! Whether the files that a failed command has left show that its last save is whole. No I/O.
//!
//! An exit code cannot tell. A job may save and then exit with 1 on purpose, but a launcher exits with 1
//! too when one of its workers has died in the middle of a write.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use super::CheckpointState;
use crate::files::snapshot::{Status, path_key};

/// Programs buffer at least this much, so a smaller file is written by one call, or is still empty.
const WRITE_BUFFER_BYTES: u64 = 4096;

/// A file or a directory of a checkpoint.
pub(in crate::files) struct Entry {
    pub path: PathBuf,
    pub status: Status,
    /// When the job was seen to rename it into place, unless the job has written to it since.
    pub renamed_at: Option<Duration>,
}

impl Entry {
    /// Whether the file was renamed into place as it is now.
    fn was_renamed(&self) -> bool {
        self.renamed_at.is_some_and(|at| self.status.changed <= at)
    }
}

/// The directories that were renamed into place, each with the latest time at which that can have been.
struct RenamedDirectories<'a>(BTreeMap<&'a Path, Duration>);

impl<'a> RenamedDirectories<'a> {
    fn among(entries: &'a [Entry]) -> Self {
        let mut directories = BTreeMap::new();
        for entry in entries.iter().filter(|entry| entry.status.is_directory) {
            // The rename is seen a moment late. The directory's own time is exact, but moves on with
            // each name that is made or removed in it.
            if let Some(seen_at) = entry.renamed_at {
                directories.insert(entry.path.as_path(), seen_at.min(entry.status.changed));
            }
        }
        Self(directories)
    }

    /// The outermost directory whose rename has brought this file, as the file is now.
    fn that_brought<'f>(&self, file: &'f Entry) -> Option<&'f Path> {
        let has_brought = |path: &&Path| {
            self.0.get(*path).is_some_and(|renamed_at| file.status.changed <= *renamed_at)
        };
        file.path.ancestors().filter(has_brought).last()
    }
}

fn files(entries: &[Entry]) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(|entry| !entry.status.is_directory)
}

/// Whether the state `left`, which consists of `entries`, is a whole save.
pub(super) fn is_whole(
    last_complete: &CheckpointState,
    left: &CheckpointState,
    entries: &[Entry],
) -> bool {
    let directories = RenamedDirectories::among(entries);
    let mut written: Vec<_> = files(entries)
        .filter(|file| !last_complete.files.contains(&file.path, &file.status))
        .collect();
    if let Some(directory) = written.first().and_then(|file| directories.that_brought(file))
        && written.iter().all(|file| directories.that_brought(file) == Some(directory))
    {
        return true;
    }
    if !left.files.replaces_all_of(&last_complete.files) {
        return false;
    }

    // Names often have the step's number in them, so files are paired by their rank in size.
    written.sort_by_key(|file| Reverse(file.status.size));
    let mut earlier_sizes: Vec<_> = last_complete.sizes.values().copied().collect();
    earlier_sizes.sort_by_key(|size| Reverse(*size));
    written.iter().enumerate().all(|(rank, file)| {
        file.was_renamed()
            || directories.that_brought(file).is_some()
            || is_whole_size(file.status.size, earlier_sizes.get(rank).copied())
    })
}

/// Whether its size shows that a file which was written in place is whole.
fn is_whole_size(size: u64, earlier_size: Option<u64>) -> bool {
    Some(size) == earlier_size || (size < WRITE_BUFFER_BYTES && size > earlier_size.unwrap_or(0))
}

/// Whether a file was rewritten in place, and has ended well short of its earlier size.
pub(super) fn has_truncated_file(last_complete: &CheckpointState, entries: &[Entry]) -> bool {
    let directories = RenamedDirectories::among(entries);
    files(entries).any(|file| {
        let earlier_size = last_complete.sizes.get(&path_key(&file.path)).copied().unwrap_or(0);
        // The size of a compressed file varies a little from one save to the next.
        let tolerance = WRITE_BUFFER_BYTES.max(earlier_size / 100);
        let is_short = earlier_size.saturating_sub(file.status.size) > tolerance;
        let is_emptied = file.status.size == 0 && earlier_size > 0;
        (is_short || is_emptied) && !file.was_renamed() && directories.that_brought(file).is_none()
    })
}
