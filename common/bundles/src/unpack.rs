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

use crate::{Error, at, paths::inner_link, shown};

/// For one entry's headers, which are read into memory.
const MAX_HEADERS: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    /// 0 for an upload, and for an output that its task was given and did not change.
    pub modified: i64,
}

impl Stamp {
    pub fn is_written(self) -> bool {
        self.modified != 0
    }
}

struct Metered<'a>(&'a mut dyn Read, &'a Cell<u64>);

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's header is too long"))?);
        Ok(length)
    }
}

fn leads_outside(what: String) -> Error {
    UserError::new(format!("{what} leads outside its folder")).into()
}

fn inner(path: &Path) -> Result<PathBuf, Error> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    if parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        Ok(parts.collect())
    } else {
        Err(leads_outside(format!("the path {}", shown(path))))
    }
}

/// Makes each directory of an inner path, and gives the whole path.
pub fn make_directories(root: &Path, path: &Path) -> Result<PathBuf, Error> {
    let mut place = root.to_owned();
    for name in path {
        place.push(name);
        match fs::symlink_metadata(&place) {
            Ok(facts) if facts.is_dir() => {}
            Ok(facts) => {
                let kind = if facts.is_symlink() { "link" } else { "file" };
                return Err(UserError::new(format!(
                    "{} is a {kind}, where a folder is needed",
                    shown(&place)
                ))
                .into());
            }
            Err(_) => fs::create_dir(&place).map_err(at(&place))?,
        }
    }
    Ok(place)
}

/// The whole path of a file, and a free name beside it to write it under first.
pub fn make_room(root: &Path, path: &Path) -> Result<(PathBuf, PathBuf), Error> {
    let partial = make_directories(root, path.parent().unwrap_or(path))?
        .join(format!(".remuda-partial-{}", std::process::id()));
    if_present(fs::remove_file(&partial)).map_err(at(&partial))?;
    Ok((root.join(path), partial))
}

/// `place` gives each entry's path under `root`, or none to pass it over. Files and symbolic links come with their stamps.
/// It must not move an entry up, or a link that stayed inside the archive could lead out.
pub fn unpack(
    from: &mut dyn Read,
    root: &Path,
    mut place: impl FnMut(&Path, Option<Stamp>) -> Option<PathBuf>,
) -> Result<(), Error> {
    let allowance = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Metered(from, &allowance));
    let mut total = 0u64;
    let damaged = |error: io::Error| {
        UserError::new(format!(
            "not a tar archive, or a damaged one: {}",
            shown(error.to_string().as_ref())
        ))
    };
    for (count, entry) in archive.entries().map_err(damaged)?.enumerate() {
        let mut entry = entry.map_err(damaged)?;
        total = total.saturating_add(entry.size());
        if total > limits::BUNDLE.0 || count >= limits::FILES_PER_BUNDLE {
            return Err(UserError::new(format!(
                "it unpacks to over {} or {} files",
                limits::BUNDLE,
                limits::FILES_PER_BUNDLE
            ))
            .into());
        }
        allowance.set(entry.size());
        let kind = entry.header().entry_type();
        let name = inner(&entry.path()?)?;
        let modified = entry.header().mtime().unwrap_or(0).min(1 << 36).cast_signed();
        let is_file = kind.is_file() || kind.is_gnu_sparse() || kind.is_contiguous();
        let size = entry
            .link_name_bytes()
            .filter(|_| kind.is_symlink())
            .map_or(entry.size(), |target| target.len() as u64);
        let stamp = (is_file || kind.is_symlink()).then_some(Stamp { size, modified });
        let path = (!kind.is_pax_global_extensions()).then(|| place(&name, stamp)).flatten();
        match path {
            Some(path) if kind.is_dir() => drop(make_directories(root, &path)?),
            Some(path) => {
                let (whole, partial) = make_room(root, &path)?;
                if is_file {
                    write_file(&mut entry, &partial).map_err(at(&whole))?
                } else {
                    make_link(&entry, &name, &partial, |target| {
                        place(target, None).map(|path| (root, path))
                    })?
                }
                if stamp.is_some_and(Stamp::is_written) {
                    let time = TimeSpec::new(modified, 0);
                    utimensat(AT_FDCWD, &partial, &time, &time, UtimensatFlags::NoFollowSymlink)
                        .map_err(|error| at(&whole)(error.into()))?;
                }
                fs::rename(&partial, &whole).map_err(at(&whole))?;
            }
            None => {}
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADERS);
    }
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

fn make_link<'a>(
    entry: &Entry<'_, impl Read>,
    name: &Path,
    path: &Path,
    place: impl FnOnce(&Path) -> Option<(&'a Path, PathBuf)>,
) -> Result<(), Error> {
    let target = entry.link_name()?.unwrap_or_default();
    let outside = || leads_outside(format!("the link {}, to {},", shown(name), shown(&target)));
    match entry.header().entry_type() {
        EntryType::Symlink => {
            Ok(symlink(inner_link(name, &target, &[]).ok_or_else(outside)?, path)
                .map_err(at(name))?)
        }
        EntryType::Link => {
            let (root, first) =
                place(&inner(&target).map_err(|_| outside())?).ok_or_else(outside)?;
            let first = make_directories(root, first.parent().unwrap_or(&first))?
                .join(first.file_name().unwrap_or_default());
            // A symbolic link would mean something else in another directory.
            if fs::symlink_metadata(&first).map_err(at(&first))?.is_file() {
                Ok(fs::hard_link(first, path).map_err(at(name))?)
            } else {
                Err(outside())
            }
        }
        _ => {
            Err(UserError::new(format!("{} is not a file, a folder or a link", shown(name))).into())
        }
    }
}
