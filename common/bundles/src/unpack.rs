//! Unpacks a tar archive that anyone may have made. Nothing is written outside the directory or
//! through a link, and no link is made that leads out. Everything here blocks.

use std::{
    cell::Cell,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use remuda_client::{files::if_present, root_cause};
use remuda_common::base::{error::UserError, limits};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry, EntryType};

use crate::{
    error::{Error, path_too_long, printable, with_path},
    hard_links::{Stash, has_links, link_or_copy},
    paths::inner_link,
    sparse::have_same_content,
    tree::{Cursor, READ, open_at, path_of},
};

/// The limit on one entry's headers, which are read into memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// Later times in an archive are cut to this one, which is about 2,000 years away.
const MAX_MODIFIED: u64 = 1 << 36;

/// A file's size and modification time, by which a change to the file is detected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    /// 0 for an upload, and for an output that its task was given and did not change.
    pub modified: i64,
}

impl Stamp {
    /// Whether a task wrote the file, as opposed to being given it.
    pub fn is_written(self) -> bool {
        self.modified != 0
    }
}

/// A reader that fails once more than `allowance` bytes have been read. The allowance can be changed
/// while the tar parser owns the reader.
struct LimitedReader<'a> {
    inner: &'a mut dyn Read,
    allowance: &'a Cell<u64>,
}

impl Read for LimitedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let Some(left) = self.allowance.get().checked_sub(length as u64) else {
            return Err(io::Error::other("an entry's header is too long"));
        };
        self.allowance.set(left);
        Ok(length)
    }
}

fn leads_outside(what: String) -> Error {
    UserError::new(format!("{what} leads outside its directory")).into()
}

/// The path without any `.`, or an error if it is absolute or has `..`.
fn inner_path(path: &Path) -> Result<PathBuf, Error> {
    // An input's name comes before the paths in its archive.
    if path.as_os_str().len() > 2 * limits::PATH_BYTES {
        return Err(path_too_long(path).into());
    }
    let parts = path.components().filter(|part| *part != Component::CurDir);
    if parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        Ok(parts.collect())
    } else {
        Err(leads_outside(format!("the path {}", printable(path))))
    }
}

/// Creates each directory of `path` under `root`, and gives the full path. It refuses to go through a link.
pub fn make_directories(root: &Path, path: &Path) -> Result<PathBuf, Error> {
    Cursor::new(root)?.create(&inner_path(path)?)?;
    Ok(root.iter().chain(path).collect())
}

/// A free temporary path in a directory.
fn temporary_in(directory: &Path) -> io::Result<PathBuf> {
    let path = directory.join(format!(".remuda-partial-{}", std::process::id()));
    if_present(fs::remove_file(&path))?;
    Ok(path)
}

/// Creates the directories above a file. Gives the file's full path, and a free temporary path beside it.
pub fn make_room(root: &Path, path: &Path) -> Result<(PathBuf, PathBuf), Error> {
    let directory = make_directories(root, path.parent().unwrap_or(path))?;
    Ok((root.join(path), temporary_in(&directory).map_err(with_path(path))?))
}

fn damaged(error: io::Error) -> UserError {
    let cause = printable(error.to_string().as_ref());
    UserError::new(format!("not a tar archive, or a damaged one: {cause}"))
}

/// What has become of a file or a link of an archive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Written,
    /// The same was there already, and is untouched.
    Identical,
    /// Something else was there, and is untouched.
    Kept,
}

/// Decides what becomes of each entry of an archive.
pub trait Placer {
    /// Gives an entry's path under the root, or `None` to skip the entry. Files and links have a stamp.
    /// It must not move an entry up, or a link that stayed inside the archive could lead out of the root.
    fn destination(&mut self, path: &Path, stamp: Option<Stamp>) -> Option<PathBuf>;

    /// Whether an entry may take the place of what is at its destination.
    fn may_replace(&self, _destination: &Path) -> bool {
        true
    }

    fn on_placed(&mut self, _destination: &Path, _outcome: Outcome) {}

    /// Is told that the archive's entry at `path` could not be unpacked. Unless this returns an error,
    /// the other entries are unpacked all the same.
    fn on_error(&mut self, _path: &Path, error: Error) -> Result<(), Error> {
        Err(error)
    }
}

struct ByFunction<F>(F);

impl<F: FnMut(&Path, Option<Stamp>) -> Option<PathBuf>> Placer for ByFunction<F> {
    fn destination(&mut self, path: &Path, stamp: Option<Stamp>) -> Option<PathBuf> {
        (self.0)(path, stamp)
    }
}

/// Unpacks an archive into `root`, replaces what is in the way, and stops at the first error.
/// `destination` is as for [`Placer::destination`].
pub fn unpack(
    from: &mut dyn Read,
    root: &Path,
    destination: impl FnMut(&Path, Option<Stamp>) -> Option<PathBuf>,
) -> Result<(), Error> {
    unpack_with(from, root, &mut ByFunction(destination))
}

/// Unpacks an archive into `root`, as `placer` decides. A damaged archive or a full disk always ends it.
pub fn unpack_with(from: &mut dyn Read, root: &Path, placer: &mut dyn Placer) -> Result<(), Error> {
    let mut unpacker = Unpacker { cursor: Cursor::new(root)?, stash: Stash::new(root), placer };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(LimitedReader { inner: from, allowance: &allowance });
    let mut total_size = 0u64;
    for (count, entry) in archive.entries().map_err(damaged)?.enumerate() {
        let mut entry = entry.map_err(damaged)?;
        let stored_size = stored_size(&entry).map_err(damaged)?;
        total_size = total_size.saturating_add(stored_size);
        if total_size > limits::BUNDLE.0 || count >= limits::FILES_PER_BUNDLE {
            return Err(UserError::new(format!(
                "it unpacks to over {} or {} files",
                limits::BUNDLE,
                limits::FILES_PER_BUNDLE
            ))
            .into());
        }
        allowance.set(stored_size);
        let path = entry.path()?.into_owned();
        match unpacker.unpack_entry(&mut entry, &path) {
            Ok(()) => {}
            Err(Error::Io(error)) if is_out_of_space(&error) => return Err(error.into()),
            Err(error) => unpacker.placer.on_error(&path, error)?,
        }
        // The parser skips the content that has not been read, on its way to the next entry's headers.
        allowance.set(allowance.get() + MAX_HEADER_BYTES);
    }
    Ok(())
}

fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// The size of an entry's content in the archive, which is without a file's holes.
fn stored_size(entry: &Entry<'_, impl Read>) -> io::Result<u64> {
    let header = entry.header();
    if header.entry_type().is_gnu_sparse() { header.entry_size() } else { Ok(entry.size()) }
}

fn is_file(kind: EntryType) -> bool {
    kind.is_file() || kind.is_gnu_sparse() || kind.is_contiguous()
}

/// A symbolic link's size is the length of its target.
fn stamp_of(entry: &Entry<'_, impl Read>) -> Stamp {
    let size = match entry.link_name_bytes() {
        Some(target) if entry.header().entry_type().is_symlink() => target.len() as u64,
        _ => entry.size(),
    };
    let modified = entry.header().mtime().unwrap_or(0).min(MAX_MODIFIED).cast_signed();
    Stamp { size, modified }
}

/// Unpacks the entries of one archive.
struct Unpacker<'a> {
    cursor: Cursor,
    stash: Stash<Stamp>,
    placer: &'a mut dyn Placer,
}

impl Unpacker<'_> {
    fn unpack_entry(&mut self, entry: &mut Entry<'_, impl Read>, path: &Path) -> Result<(), Error> {
        let kind = entry.header().entry_type();
        let name = inner_path(path)?;
        let stamp = stamp_of(entry);
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let outside =
            || leads_outside(format!("the link {}, to {},", printable(&name), printable(&target)));
        match kind {
            EntryType::XGlobalHeader => Ok(()),
            EntryType::Directory => {
                if let Some(destination) = self.placer.destination(&name, None) {
                    self.cursor.create(&destination)?;
                }
                Ok(())
            }
            EntryType::Symlink => {
                let inner_target = inner_link(&name, &target, &[]).ok_or_else(outside)?;
                self.place(&name, Some(stamp), |path| {
                    symlink(inner_target, path)?;
                    set_time(path, stamp)
                })
            }
            EntryType::Link => {
                let original = inner_path(&target).map_err(|_| outside())?;
                self.place_hard_link(&name, &original, outside)
            }
            _ if is_file(kind) && has_links(entry) => {
                let stashed = self.stash.add(&name, stamp, |path| write_file(entry, path, stamp));
                stashed.map_err(with_path(&name))?;
                self.place_hard_link(&name, &name, outside)
            }
            _ if is_file(kind) => {
                self.place(&name, Some(stamp), |path| write_file(entry, path, stamp))
            }
            _ => {
                let name = printable(&name);
                Err(UserError::new(format!("{name} is not a file, a directory or a link")).into())
            }
        }
    }

    /// Gives the file that the archive calls `original` another name.
    fn place_hard_link(
        &mut self,
        name: &Path,
        original: &Path,
        outside: impl Fn() -> Error,
    ) -> Result<(), Error> {
        if let Some((stashed, stamp)) = self.stash.find(original) {
            return self.place(name, Some(stamp), |path| link_or_copy(&stashed, path));
        }
        // Other programs do not mark the files that have links, so the file is where it was unpacked.
        let original = self.placer.destination(original, None).ok_or_else(&outside)?;
        let directory = self.cursor.open(original.parent().ok_or_else(&outside)?)?.try_clone()?;
        let source = path_of(&directory).join(original.file_name().ok_or_else(&outside)?);
        // A hard link to a symbolic link would lead somewhere else from its own directory.
        if !fs::symlink_metadata(&source).map_err(with_path(&original))?.is_file() {
            return Err(outside());
        }
        self.place(name, None, |path| link_or_copy(&source, path))
    }

    /// Has `create` make a file or a link at a temporary path, and moves that to the entry's destination.
    fn place(
        &mut self,
        name: &Path,
        stamp: Option<Stamp>,
        create: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<(), Error> {
        let Some(destination) = self.placer.destination(name, stamp) else { return Ok(()) };
        let Some((parent, file_name)) = destination.parent().zip(destination.file_name()) else {
            return Err(UserError::new("a file in the archive has no name").into());
        };
        let may_replace = self.placer.may_replace(&destination);
        let directory = path_of(self.cursor.create(parent)?);
        let temporary = temporary_in(&directory).map_err(with_path(&destination))?;
        let placed = create(&temporary)
            .and_then(|()| move_into_place(&temporary, &directory.join(file_name), may_replace));
        let removed = if_present(fs::remove_file(&temporary));
        let outcome = placed.map_err(with_path(&destination))?;
        removed.map_err(with_path(&destination))?;
        self.placer.on_placed(&destination, outcome);
        Ok(())
    }
}

fn move_into_place(new: &Path, place: &Path, may_replace: bool) -> io::Result<Outcome> {
    if !may_replace && let Some(existing) = if_present(fs::symlink_metadata(place))? {
        let is_same = if existing.file_type() != fs::symlink_metadata(new)?.file_type() {
            false
        } else if existing.is_symlink() {
            fs::read_link(place)? == fs::read_link(new)?
        } else {
            have_same_content(&open_at(CWD, place, READ)?, &open_at(CWD, new, READ)?)?
        };
        return Ok(if is_same { Outcome::Identical } else { Outcome::Kept });
    }
    fs::rename(new, place)?;
    Ok(Outcome::Written)
}

fn set_time(path: &Path, stamp: Stamp) -> io::Result<()> {
    if !stamp.is_written() {
        return Ok(());
    }
    let time = Timespec { tv_sec: stamp.modified, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn write_file(entry: &mut Entry<'_, impl Read>, path: &Path, stamp: Stamp) -> io::Result<()> {
    let mode = entry.header().mode().unwrap_or(0o644) & 0o777 | 0o600;
    let file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    if entry.header().entry_type().is_gnu_sparse() {
        // Only the tar crate's own way to write a file skips the holes. It ignores the umask, which
        // shows in the mode of the empty file.
        entry.set_mask(!file.metadata()?.mode() & 0o777);
        entry.set_preserve_mtime(false);
        drop(file);
        entry.unpack(path).map_err(|error| io::Error::new(error.kind(), root_cause(&error)))?;
    } else {
        let mut writer = io::BufWriter::with_capacity(256 << 10, file);
        if io::copy(entry, &mut writer)? != entry.size() {
            return Err(io::Error::other("the archive ends in the middle of it"));
        }
        writer.flush()?;
    }
    set_time(path, stamp)
}
