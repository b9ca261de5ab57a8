//! A disk's free space and inodes, and what is kept of them for remuda. Everything here blocks.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use nix::sys::statvfs::statvfs;
use remuda_bundles::tree::DiskUsage;
use remuda_common::base::units::Bytes;
use rustix::fs::{FallocateFlags, fallocate};

const MAX_BALLAST: Bytes = Bytes::mib(64);
const MAX_RESERVED_INODES: u64 = 200_000;

/// A file system, by its device number.
pub type Device = u64;

/// The two things that a disk can run out of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DiskResource {
    Space,
    Inodes,
}

impl DiskResource {
    pub const ALL: [Self; 2] = [Self::Space, Self::Inodes];

    pub fn amount(self, usage: DiskUsage) -> u64 {
        match self {
            Self::Space => usage.bytes.0,
            Self::Inodes => usage.files,
        }
    }

    /// No task is stopped for using this little, however full the disk is.
    pub fn negligible(self) -> u64 {
        match self {
            Self::Space => Bytes::mib(1).0,
            Self::Inodes => 100,
        }
    }

    /// More than all tasks together can write in a second.
    pub fn max_rate(self) -> u64 {
        match self {
            Self::Space => Bytes::gib(16).0,
            Self::Inodes => 500_000,
        }
    }
}

/// How much a disk has of one resource.
#[derive(Debug, Clone, Copy)]
pub struct Level {
    pub total: u64,
    pub free: u64,
    /// What tasks must leave free.
    pub reserve: u64,
}

impl Level {
    pub fn is_low(self) -> bool {
        self.free < self.reserve
    }

    pub fn is_critical(self) -> bool {
        self.free < self.reserve / 2
    }
}

/// One reading of a disk.
#[derive(Clone, Copy)]
pub struct Levels {
    pub space: Level,
    /// A file system that makes inodes as it needs them reports none, and so is never low on them.
    pub inodes: Level,
}

impl Levels {
    pub fn read(directory: &Path, stated_reserve: Option<Bytes>) -> io::Result<Self> {
        let disk = statvfs(directory)?;
        let total = Bytes(disk.blocks().saturating_mul(disk.fragment_size()));
        Ok(Self {
            space: Level {
                total: total.0,
                free: disk.blocks_available().saturating_mul(disk.fragment_size()),
                reserve: stated_reserve.unwrap_or_else(|| default_reserve(total)).0,
            },
            inodes: Level {
                total: disk.files(),
                free: disk.files_available(),
                reserve: (disk.files() / 10).min(MAX_RESERVED_INODES),
            },
        })
    }

    pub fn of(self, resource: DiskResource) -> Level {
        match resource {
            DiskResource::Space => self.space,
            DiskResource::Inodes => self.inodes,
        }
    }
}

fn default_reserve(total: Bytes) -> Bytes {
    total.share(1, 20).clamp(Bytes::gib(1), Bytes::gib(8)).min(total.share(1, 5))
}

/// Space that the agent holds in a file with no name, to give it up when a disk has been filled faster
/// than any check can see. One call of `fallocate` can do that.
pub struct Ballast {
    directory: PathBuf,
    file: Option<File>,
    /// The file system has refused to allocate space ahead, and is not asked again.
    is_unsupported: bool,
}

impl Ballast {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, file: None, is_unsupported: false }
    }

    pub fn release(&mut self) {
        self.file = None;
    }

    /// Takes the space, unless it is held already or the disk has too little to spare.
    pub fn refill(&mut self, space: Level) {
        let size = (space.reserve / 4).min(MAX_BALLAST.0);
        if self.file.is_some() || self.is_unsupported || space.free < space.reserve + 2 * size {
            return;
        }
        let allocate = || {
            let file = tempfile::tempfile_in(&self.directory)?;
            fallocate(&file, FallocateFlags::empty(), 0, size.max(1))?;
            io::Result::Ok(file)
        };
        match allocate() {
            Ok(file) => self.file = Some(file),
            Err(error) => {
                self.is_unsupported = error.kind() != io::ErrorKind::StorageFull;
                tracing::debug!("cannot hold spare space on the disk: {error}");
            }
        }
    }
}
