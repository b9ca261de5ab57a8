//! Whether the files that a failed command has left show that its last save is whole. No I/O.
//!
//! An exit code cannot tell. A job may save and then exit with 1 on purpose, but a launcher exits with 1
//! too when one of its workers has died in the middle of a write.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::CheckpointState;
use crate::files::snapshot::{Status, path_key};

/// Programs buffer at least this much, so a smaller file is written by one call, or is still empty.
const WRITE_BUFFER_BYTES: u64 = 4096;

/// A file or a directory of a checkpoint.
pub(in crate::files) struct Entry {
    pub path: PathBuf,
    pub status: Status,
    /// Whether the job is known to have renamed it into place, and not to have written to it since.
    pub was_renamed: bool,
}

/// The directories that were renamed into place.
struct RenamedDirectories<'a>(BTreeMap<&'a Path, &'a Status>);

impl<'a> RenamedDirectories<'a> {
    fn among(entries: &'a [Entry]) -> Self {
        let renamed = entries.iter().filter(|entry| entry.status.is_directory && entry.was_renamed);
        Self(renamed.map(|entry| (entry.path.as_path(), &entry.status)).collect())
    }

    /// The outermost directory whose rename has brought this file, as the file is now.
    fn that_brought<'f>(&self, file: &'f Entry) -> Option<&'f Path> {
        let has_brought = |path: &&Path| {
            self.0.get(*path).is_some_and(|directory| directory.changed >= file.status.changed)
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
        file.was_renamed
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
        (is_short || is_emptied) && !file.was_renamed && directories.that_brought(file).is_none()
    })
}
