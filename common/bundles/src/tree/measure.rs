//! Measures how much of its disk a tree takes up.

use std::{fs::Metadata, io, ops::AddAssign, os::unix::fs::MetadataExt, path::Path, time::Instant};

use remuda_client::files::if_present;
use remuda_common::base::units::Bytes;
use rustix::fs::CWD;

use super::{
    HANDLE, open_at,
    walk::{Step, Walk, is_mount_point},
};
use crate::sparse::allocated;

/// The space and the inodes that some files take up.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct DiskUsage {
    pub bytes: Bytes,
    pub files: u64,
}

impl DiskUsage {
    /// A hole takes no space, and the names of one file share its space equally.
    pub fn of(metadata: &Metadata) -> Self {
        let names = if metadata.is_dir() { 1 } else { metadata.nlink().max(1) };
        Self { bytes: Bytes(allocated(metadata) / names), files: 1 }
    }
}

impl AddAssign for DiskUsage {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.files += other.files;
    }
}

/// Measures what is under a directory, apart from what is mounted there or cannot be read. If the
/// deadline passes, the result is what has been counted so far.
pub fn measure(directory: &Path, deadline: Instant) -> io::Result<DiskUsage> {
    let mut usage = DiskUsage::default();
    let Some(root) = if_present(open_at(CWD, directory, HANDLE))? else { return Ok(usage) };
    let mut walk = Walk::new(&root)?;
    // A walk that has lost its way, because a directory has moved, has counted real files until then.
    while Instant::now() < deadline
        && let Ok(Some(step)) = walk.advance()
    {
        if let Step::Found(_) = step {
            // Entries come and go while a job runs.
            let _may_be_gone = count_entry(&mut walk, &mut usage);
        }
    }
    Ok(usage)
}

fn count_entry(walk: &mut Walk, usage: &mut DiskUsage) -> io::Result<()> {
    let handle = walk.handle()?;
    if is_mount_point(&handle, walk.directory()?)? {
        return Ok(());
    }
    let metadata = handle.metadata()?;
    *usage += DiskUsage::of(&metadata);
    if metadata.is_dir() {
        walk.enter(&handle)?;
    }
    Ok(())
}
