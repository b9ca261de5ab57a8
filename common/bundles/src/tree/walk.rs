//! A depth-first walk. It holds a few descriptors, and its memory grows only with the depth.

use std::{
    collections::VecDeque,
    ffi::OsStr,
    fs::File,
    io, mem,
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, Dir, FileType, OFlags, StatxAttributes, StatxFlags, statx};

use super::{DirectoryId, HANDLE, READ, open_at};

/// Directories further up are closed, and are opened again when the walk returns to them.
const MAX_OPEN_DIRECTORIES: usize = 16;

/// Where a walk has arrived. [`Walk::path`] says what the step is about.
pub(crate) enum Step {
    /// An entry, whose type may be unknown. The walk goes into it only after [`Walk::enter`].
    Found(FileType),
    /// The walk has come back out of this directory.
    Left,
    /// The rest of this directory cannot be read.
    Unreadable(io::Error),
}

/// A directory that the walk is in.
struct Level {
    id: DirectoryId,
    /// The position after the last entry that was read.
    position: i64,
}

/// Visits the entries under a directory, in no particular order.
pub(crate) struct Walk {
    /// From the root down.
    levels: Vec<Level>,
    /// The directory of the last level.
    current: Dir,
    /// The directories of the few levels before it, outermost first.
    above: VecDeque<Dir>,
    path: PathBuf,
    /// The path ends with an entry of the current directory, and not with that directory.
    is_at_entry: bool,
}

/// Whether something is mounted on `directory`, which is an entry of `parent`.
pub(super) fn is_mount_point(directory: &File, parent: BorrowedFd<'_>) -> io::Result<bool> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let own = statx(directory, "", flags, StatxFlags::empty())?;
    if own.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(own.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    }
    // Before Linux 5.8, only another device shows a mount.
    let parents = statx(parent, "", flags, StatxFlags::empty())?;
    Ok((own.stx_dev_major, own.stx_dev_minor) != (parents.stx_dev_major, parents.stx_dev_minor))
}

fn open_level(directory: &File) -> io::Result<(Level, Dir)> {
    let readable = open_at(directory, ".", READ | OFlags::DIRECTORY)?;
    let level = Level { id: DirectoryId::of(&readable)?, position: 0 };
    Ok((level, Dir::new(readable)?))
}

impl Walk {
    pub fn new(root: &File) -> io::Result<Self> {
        let (level, current) = open_level(root)?;
        Ok(Self {
            levels: vec![level],
            current,
            above: VecDeque::new(),
            path: PathBuf::new(),
            is_at_entry: false,
        })
    }

    /// The path from the root. It may be too long for any system call.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The name of the entry that has been found or left.
    pub fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// The directory that has the entry.
    pub fn directory(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.current.fd()?)
    }

    /// Opens a handle to the entry.
    pub fn handle(&self) -> io::Result<File> {
        open_at(self.directory()?, self.name(), HANDLE)
    }

    /// Goes into the entry, which is given by its handle.
    pub fn enter(&mut self, handle: &File) -> io::Result<()> {
        let (level, directory) = open_level(handle)?;
        self.levels.push(level);
        self.above.push_back(mem::replace(&mut self.current, directory));
        if self.above.len() == MAX_OPEN_DIRECTORIES {
            self.above.pop_front();
        }
        self.is_at_entry = false;
        Ok(())
    }

    /// Takes one step. Returns `None` at the end, and an error if the walk cannot go on.
    pub fn advance(&mut self) -> io::Result<Option<Step>> {
        if mem::take(&mut self.is_at_entry) {
            self.path.pop();
        }
        while let Some(entry) = self.current.read() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => return Ok(Some(Step::Unreadable(error.into()))),
            };
            if let Some(level) = self.levels.last_mut() {
                level.position = entry.offset();
            }
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." {
                self.path.push(OsStr::from_bytes(name));
                self.is_at_entry = true;
                return Ok(Some(Step::Found(entry.file_type())));
            }
        }
        self.leave()
    }

    fn leave(&mut self) -> io::Result<Option<Step>> {
        self.levels.pop();
        let Some(level) = self.levels.last() else { return Ok(None) };
        self.current = match self.above.pop_back() {
            Some(parent) => parent,
            None => {
                let mut parent = Dir::new(level.id.reopen(self.current.fd()?, READ)?)?;
                parent.seek(level.position)?;
                parent
            }
        };
        self.is_at_entry = true;
        Ok(Some(Step::Left))
    }
}
