//! Files that have several names. An archive holds such a file's content once, under its first name.
//! Everything here blocks.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, OFlags};
use tar::Entry;

use crate::tree::{self, HANDLE, open_at, path_of};

/// The pax keyword, as star and libarchive write it, that marks a file to which links follow.
pub(crate) const LINK_COUNT: &str = "SCHILY.nlink";

/// Identifies a file. An inode's number alone may pass to a new file while a directory is packed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
    changed_at: (i64, i64),
}

impl FileId {
    /// Returns `None` for a file that has only one name.
    pub fn if_linked(metadata: &Metadata) -> Option<Self> {
        (metadata.nlink() > 1).then(|| Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            changed_at: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}

/// Whether the archive says that links to this entry follow.
pub(crate) fn has_links(entry: &mut Entry<'_, impl Read>) -> bool {
    let Ok(Some(mut extensions)) = entry.pax_extensions() else { return false };
    extensions.any(|extension| {
        extension.is_ok_and(|one| one.key() == Ok(LINK_COUNT) && one.value() != Ok("1"))
    })
}

/// Holds such files while an archive is unpacked, because a later name may be wanted although the
/// first is not. Its directory is removed when it is dropped.
pub(crate) struct Stash<T> {
    path: PathBuf,
    /// The directory is made for the first file.
    directory: Option<File>,
    /// For each file's name in the archive: its name here, and what the caller has noted about it.
    files: BTreeMap<PathBuf, (u64, T)>,
    count: u64,
}

impl<T: Copy> Stash<T> {
    pub fn new(root: &Path) -> Self {
        let path = root.join(format!(".remuda-links-{}", std::process::id()));
        Self { path, directory: None, files: BTreeMap::new(), count: 0 }
    }

    /// Adds the file that `write` creates at the path that it is given.
    pub fn add(
        &mut self,
        name: &Path,
        note: T,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let directory = match self.directory.take() {
            Some(directory) => directory,
            None => {
                tree::remove(&self.path)?;
                fs::create_dir(&self.path)?;
                open_at(CWD, &self.path, HANDLE | OFlags::DIRECTORY)?
            }
        };
        let directory = self.directory.insert(directory);
        self.count += 1;
        write(&path_of(directory).join(self.count.to_string()))?;
        self.files.insert(name.to_owned(), (self.count, note));
        Ok(())
    }

    /// The path at which a file is held, and its note.
    pub fn find(&self, name: &Path) -> Option<(PathBuf, T)> {
        let (number, note) = self.files.get(name)?;
        Some((path_of(self.directory.as_ref()?).join(number.to_string()), *note))
    }
}

impl<T> Drop for Stash<T> {
    fn drop(&mut self) {
        if self.directory.is_some() {
            // It holds only spare names of files, and the result of unpacking does not depend on it.
            let _may_stay = tree::remove(&self.path);
        }
    }
}

/// Gives a file another name. Where the file system cannot do that, the file is copied.
pub(crate) fn link_or_copy(original: &Path, new: &Path) -> io::Result<()> {
    if fs::hard_link(original, new).is_ok() {
        return Ok(());
    }
    let mut from = open_at(CWD, original, tree::READ)?;
    let metadata = from.metadata()?;
    let mut copy = File::create_new(new)?;
    io::copy(&mut from, &mut copy)?;
    copy.set_permissions(metadata.permissions())?;
    copy.set_modified(metadata.modified()?)
}
