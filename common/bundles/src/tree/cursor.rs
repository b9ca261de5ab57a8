//! Moves between the directories under a root. A move costs only the steps by which two paths differ.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    path::{Path, PathBuf},
};

use remuda_common::base::error::UserError;
use rustix::{
    fs::{CWD, Mode, OFlags, mkdirat},
    io::Errno,
};

use super::{DirectoryId, HANDLE, open_at};
use crate::error::{Error, printable, with_path};

/// One step down from the root.
struct Descent {
    name: OsString,
    /// The directory that has the name.
    from: DirectoryId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum IfMissing {
    Fail,
    Create,
}

/// An open directory under a root. It never goes through a link.
pub(crate) struct Cursor {
    root: File,
    current: File,
    descents: Vec<Descent>,
}

impl Cursor {
    /// The path of the root itself may go through links.
    pub fn new(root: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = open_at(CWD, root, flags).map_err(with_path(root))?;
        Ok(Self { current: root.try_clone()?, root, descents: Vec::new() })
    }

    /// Gives a handle to a directory, whose path has nothing but names.
    pub fn open(&mut self, path: &Path) -> Result<&File, Error> {
        self.move_to(path, IfMissing::Fail)
    }

    /// Like [`Self::open`], and creates the directories that are missing.
    pub fn create(&mut self, path: &Path) -> Result<&File, Error> {
        self.move_to(path, IfMissing::Create)
    }

    fn move_to(&mut self, path: &Path, if_missing: IfMissing) -> Result<&File, Error> {
        let pairs = self.descents.iter().zip(path);
        let shared_depth = pairs.take_while(|(descent, name)| descent.name == *name).count();
        // The root is a safe place to start again, if a directory has been moved meanwhile.
        if shared_depth == 0 || self.climb_to(shared_depth).is_err() {
            self.current = self.root.try_clone()?;
            self.descents.clear();
        }
        for name in path.iter().skip(self.descents.len()) {
            if let Err(error) = self.descend(name, if_missing) {
                return Err(self.explain(path, name, error));
            }
        }
        Ok(&self.current)
    }

    fn climb_to(&mut self, depth: usize) -> io::Result<()> {
        while self.descents.len() > depth
            && let Some(descent) = self.descents.pop()
        {
            self.current = descent.from.reopen(&self.current, HANDLE)?;
        }
        Ok(())
    }

    fn descend(&mut self, name: &OsStr, if_missing: IfMissing) -> io::Result<()> {
        let open = || open_at(&self.current, name, HANDLE | OFlags::DIRECTORY);
        let directory = match open() {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && if_missing == IfMissing::Create =>
            {
                match mkdirat(&self.current, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => open()?,
                    Err(error) => return Err(error.into()),
                }
            }
            opened => opened?,
        };
        self.descents.push(Descent { name: name.into(), from: DirectoryId::of(&self.current)? });
        self.current = directory;
        Ok(())
    }

    /// The error for a failed step into `name`, on the way to `path`.
    fn explain(&self, path: &Path, name: &OsStr, error: io::Error) -> Error {
        let reached: PathBuf = path.iter().take(self.descents.len() + 1).collect();
        let found = open_at(&self.current, name, HANDLE).and_then(|handle| handle.metadata());
        match found {
            Ok(metadata) if !metadata.is_dir() => {
                let kind = if metadata.is_symlink() { "link" } else { "file" };
                let reached = printable(&reached);
                UserError::new(format!("{reached} is a {kind}, where a directory is needed")).into()
            }
            _ => with_path(&reached)(error).into(),
        }
    }
}
