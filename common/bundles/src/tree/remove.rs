//! Removes a tree.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::Path,
};

use remuda_client::files::{directory_of, if_present};
use rustix::{
    fs::{AtFlags, CWD, FileType, unlinkat},
    io::Errno,
};

use super::{
    HANDLE, open_at, path_of,
    walk::{Step, Walk, is_mount_point},
};
use crate::error::with_path;

/// On some file systems, removing entries shifts the others, so that a pass misses a part of them.
const MAX_PASSES: usize = 64;
const OWNER_MAY_DO_ALL: u32 = 0o700;

/// What one walk over the tree has achieved.
#[derive(Default)]
struct Pass {
    has_removed_any: bool,
    first_error: Option<io::Error>,
}

/// Removes a file or a whole directory, if it exists. Whatever is mounted in it stays untouched, and is
/// an error. All else that can be removed is removed even then.
pub fn remove(path: &Path) -> io::Result<()> {
    let Some(root) = if_present(open_at(CWD, path, HANDLE))? else { return Ok(()) };
    if !root.metadata()?.is_dir() {
        return if_present(fs::remove_file(path)).map(drop);
    }
    let parent = open_at(CWD, directory_of(path).join("."), HANDLE)?;
    prepare_to_empty(&root, parent).map_err(with_path(path))?;
    let mut passes = 0;
    loop {
        let pass = empty(&root)?;
        passes += 1;
        let Err(error) = if_present(fs::remove_dir(path)) else { return Ok(()) };
        if !pass.has_removed_any || passes == MAX_PASSES {
            return Err(pass.first_error.unwrap_or(error));
        }
    }
}

fn empty(root: &File) -> io::Result<Pass> {
    let mut pass = Pass::default();
    let mut walk = Walk::new(root)?;
    while let Some(step) = walk.advance()? {
        let removed = match step {
            Step::Found(kind) => unlink_or_enter(&mut walk, kind),
            Step::Left => remove_empty_directory(&walk).map(|()| true),
            Step::Unreadable(error) => Err(error),
        };
        match if_present(removed) {
            Ok(removed) => pass.has_removed_any |= removed == Some(true),
            Err(error) => {
                pass.first_error.get_or_insert_with(|| with_path(walk.path())(error));
            }
        }
    }
    Ok(pass)
}

/// Returns whether the entry is gone.
fn unlink_or_enter(walk: &mut Walk, kind: FileType) -> io::Result<bool> {
    if kind != FileType::Directory {
        match unlinkat(walk.directory()?, walk.name(), AtFlags::empty()) {
            Ok(()) => return Ok(true),
            // The file system has not said that it is a directory.
            Err(Errno::ISDIR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let handle = walk.handle()?;
    prepare_to_empty(&handle, walk.directory()?)?;
    walk.enter(&handle)?;
    Ok(false)
}

fn remove_empty_directory(walk: &Walk) -> io::Result<()> {
    Ok(unlinkat(walk.directory()?, walk.name(), AtFlags::REMOVEDIR)?)
}

fn prepare_to_empty(directory: &File, parent: impl AsFd) -> io::Result<()> {
    if is_mount_point(directory, parent.as_fd())? {
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, "something is mounted there"));
    }
    // Go and other tools leave read-only directories, which only root can empty as they are.
    let metadata = directory.metadata()?;
    if metadata.is_dir() && metadata.permissions().mode() & OWNER_MAY_DO_ALL != OWNER_MAY_DO_ALL {
        fs::set_permissions(path_of(directory), Permissions::from_mode(OWNER_MAY_DO_ALL))?;
    }
    Ok(())
}
