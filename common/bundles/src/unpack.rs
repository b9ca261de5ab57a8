//! Unpacks a tar archive that anyone may have made. Nothing is written outside the directory or
//! through a link, and no link is made that leads out. Everything here blocks.

use std::{
    cell::Cell,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use nix::{
    fcntl::AT_FDCWD,
    sys::{
        stat::{UtimensatFlags, utimensat},
        time::TimeSpec,
    },
};
use remuda_client::files::if_present;
use remuda_common::base::{error::UserError, limits};
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry, EntryType};

use crate::{
    error::{Error, printable, with_path},
    paths::inner_link,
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
    let parts = path.components().filter(|part| *part != Component::CurDir);
    if parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        Ok(parts.collect())
    } else {
        Err(leads_outside(format!("the path {}", printable(path))))
    }
}

/// Creates each directory of `path` under `root`, and gives the full path. It refuses to go through a link.
pub fn make_directories(root: &Path, path: &Path) -> Result<PathBuf, Error> {
    let mut current = root.to_owned();
    for name in path {
        current.push(name);
        match fs::symlink_metadata(&current) {
            Ok(metadata) if metadata.is_dir() => {}
            Ok(metadata) => {
                let kind = if metadata.is_symlink() { "link" } else { "file" };
                return Err(UserError::new(format!(
                    "{} is a {kind}, where a directory is needed",
                    printable(&current)
                ))
                .into());
            }
            Err(_) => fs::create_dir(&current).map_err(with_path(&current))?,
        }
    }
    Ok(current)
}

/// Creates the directories above a file. Gives the file's full path, and a free temporary path beside it.
pub fn make_room(root: &Path, path: &Path) -> Result<(PathBuf, PathBuf), Error> {
    let partial = make_directories(root, path.parent().unwrap_or(path))?
        .join(format!(".remuda-partial-{}", std::process::id()));
    if_present(fs::remove_file(&partial)).map_err(with_path(&partial))?;
    Ok((root.join(path), partial))
}

fn damaged(error: io::Error) -> UserError {
    let cause = printable(error.to_string().as_ref());
    UserError::new(format!("not a tar archive, or a damaged one: {cause}"))
}

/// Unpacks an archive into `root`.
///
/// `destination` gives each entry's path under `root`, or `None` to skip the entry. It gets a stamp
/// for files and symbolic links. It must not move an entry up, or a link that stayed inside the archive
/// could lead out of `root`.
pub fn unpack(
    from: &mut dyn Read,
    root: &Path,
    mut destination: impl FnMut(&Path, Option<Stamp>) -> Option<PathBuf>,
) -> Result<(), Error> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(LimitedReader { inner: from, allowance: &allowance });
    let mut total_size = 0u64;
    for (count, entry) in archive.entries().map_err(damaged)?.enumerate() {
        let mut entry = entry.map_err(damaged)?;
        total_size = total_size.saturating_add(entry.size());
        if total_size > limits::BUNDLE.0 || count >= limits::FILES_PER_BUNDLE {
            return Err(UserError::new(format!(
                "it unpacks to over {} or {} files",
                limits::BUNDLE,
                limits::FILES_PER_BUNDLE
            ))
            .into());
        }
        allowance.set(entry.size());
        unpack_entry(&mut entry, root, &mut destination)?;
        // Content that was skipped must not count against the next entry's headers.
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

fn is_file(kind: EntryType) -> bool {
    kind.is_file() || kind.is_gnu_sparse() || kind.is_contiguous()
}

/// Only files and symbolic links have a stamp. A link's size is the length of its target.
fn stamp_of(entry: &Entry<'_, impl Read>) -> Option<Stamp> {
    let kind = entry.header().entry_type();
    let size = if is_file(kind) {
        entry.size()
    } else if kind.is_symlink() {
        entry.link_name_bytes().map_or(entry.size(), |target| target.len() as u64)
    } else {
        return None;
    };
    let modified = entry.header().mtime().unwrap_or(0).min(MAX_MODIFIED).cast_signed();
    Some(Stamp { size, modified })
}

fn unpack_entry(
    entry: &mut Entry<'_, impl Read>,
    root: &Path,
    destination: &mut impl FnMut(&Path, Option<Stamp>) -> Option<PathBuf>,
) -> Result<(), Error> {
    let kind = entry.header().entry_type();
    let name = inner_path(&entry.path()?)?;
    if kind.is_pax_global_extensions() {
        return Ok(());
    }
    let stamp = stamp_of(entry);
    let Some(path) = destination(&name, stamp) else { return Ok(()) };
    if kind.is_dir() {
        make_directories(root, &path)?;
        return Ok(());
    }

    let (full_path, temporary) = make_room(root, &path)?;
    if is_file(kind) {
        write_file(entry, &temporary).map_err(with_path(&full_path))?;
    } else {
        make_link(entry, &name, &temporary, root, |target| destination(target, None))?;
    }
    if let Some(stamp) = stamp
        && stamp.is_written()
    {
        let time = TimeSpec::new(stamp.modified, 0);
        utimensat(AT_FDCWD, &temporary, &time, &time, UtimensatFlags::NoFollowSymlink)
            .map_err(|error| with_path(&full_path)(error.into()))?;
    }
    fs::rename(&temporary, &full_path).map_err(with_path(&full_path))?;
    Ok(())
}

fn write_file(entry: &mut Entry<'_, impl Read>, path: &Path) -> io::Result<()> {
    let mode = entry.header().mode().unwrap_or(0o644) & 0o777 | 0o600;
    let file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    let mut writer = io::BufWriter::with_capacity(256 << 10, file);
    if io::copy(entry, &mut writer)? != entry.size() {
        return Err(io::Error::other("the archive ends in the middle of it"));
    }
    writer.flush()
}

/// Creates the symbolic or hard link that the archive calls `name`, at `path`.
fn make_link(
    entry: &Entry<'_, impl Read>,
    name: &Path,
    path: &Path,
    root: &Path,
    destination: impl FnOnce(&Path) -> Option<PathBuf>,
) -> Result<(), Error> {
    let target = entry.link_name()?.unwrap_or_default();
    let outside =
        || leads_outside(format!("the link {}, to {},", printable(name), printable(&target)));
    match entry.header().entry_type() {
        EntryType::Symlink => {
            let inner_target = inner_link(name, &target, &[]).ok_or_else(outside)?;
            Ok(symlink(inner_target, path).map_err(with_path(name))?)
        }
        EntryType::Link => {
            let inner_target = inner_path(&target).map_err(|_| outside())?;
            let original = destination(&inner_target).ok_or_else(outside)?;
            let directory = make_directories(root, original.parent().unwrap_or(&original))?;
            let original = directory.join(original.file_name().unwrap_or_default());
            // A hard link to a symbolic link would lead somewhere else from its own directory.
            if !fs::symlink_metadata(&original).map_err(with_path(&original))?.is_file() {
                return Err(outside());
            }
            Ok(fs::hard_link(original, path).map_err(with_path(name))?)
        }
        _ => {
            Err(UserError::new(format!("{} is not a file, a directory or a link", printable(name)))
                .into())
        }
    }
}
