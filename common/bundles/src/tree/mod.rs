//! Directory trees that anyone may have filled. They may be millions of entries wide or deep, have any
//! names and modes, and change while they are read. Everything here blocks.
//!
//! Nothing here recurses, follows a link, or gives the kernel more than one name to resolve.

mod cursor;
mod measure;
mod remove;
#[cfg(test)]
mod tests;
mod walk;

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    path::PathBuf,
};

use rustix::fs::{Mode, OFlags, openat};

pub(crate) use self::{
    cursor::Cursor,
    walk::{Step, Walk},
};
pub use self::{
    measure::{DiskUsage, measure},
    remove::remove,
};

/// Opens a handle that only names a file. That works on any kind of file, whatever its mode.
pub(crate) const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// Opens a file to read it, without following a link or waiting on a pipe.
pub(crate) const READ: OFlags =
    OFlags::RDONLY.union(OFlags::NOFOLLOW).union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

pub(crate) fn open_at(
    directory: impl AsFd,
    name: impl AsRef<OsStr>,
    flags: OFlags,
) -> io::Result<File> {
    Ok(openat(directory, name.as_ref(), flags, Mode::empty())?.into())
}

/// A path that leads to an open file, for the calls that take no descriptor.
pub(crate) fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Identifies a directory.
#[derive(Clone, Copy, PartialEq, Eq)]
struct DirectoryId {
    device: u64,
    inode: u64,
}

impl DirectoryId {
    fn of(directory: &File) -> io::Result<Self> {
        let metadata = directory.metadata()?;
        Ok(Self { device: metadata.dev(), inode: metadata.ino() })
    }

    /// Opens this directory again, as the parent of `child`. If the child has been moved, its parent
    /// may be outside the tree, so that is an error.
    fn reopen(self, child: impl AsFd, flags: OFlags) -> io::Result<File> {
        let parent = open_at(child, "..", flags | OFlags::DIRECTORY)?;
        if Self::of(&parent)? != self {
            return Err(io::Error::other("a directory was moved while it was read"));
        }
        Ok(parent)
    }
}
