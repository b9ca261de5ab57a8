//! Sets data aside and deletes directories, without ever entering a mount. Everything here blocks.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::Context;
use remuda_agent::node::uninstall::{MountTable, remove_tree};
use remuda_client::files::{directory_of, if_present, private_directory};

use super::plan::{Move, Plan};
use crate::output;

pub fn remove_files(plan: &Plan) -> anyhow::Result<()> {
    let mounts = MountTable::read()?;
    let mut left_in_place = Vec::new();
    for data in &plan.keep {
        let from = data.from.display();
        match set_aside(data, &plan.keep_in, &mounts) {
            Ok(()) => output::note(format_args!("kept {from} as {}", data.to.display())),
            Err(error) => {
                output::note(format_args!("kept {from} where it is: {error}"));
                left_in_place.push(data.from.clone());
                left_in_place.push(data.from.canonicalize()?);
            }
        }
    }
    for directory in &plan.delete {
        delete(directory, &left_in_place, &mounts)
            .with_context(|| format!("cannot delete {}", directory.display()))?;
    }
    Ok(())
}

/// Moves data without copying it, so this fails if the data is on another disk.
fn set_aside(data: &Move, keep_in: &Path, mounts: &MountTable) -> io::Result<()> {
    if mounts.below(&data.from).next().is_some() {
        return Err(io::Error::other("something is mounted in it"));
    }
    private_directory(keep_in)?;
    // A directory on the way stays private too, for when the admin puts the kept directory back.
    private_directory(directory_of(&data.to))?;
    fs::rename(&data.from, &data.to)
}

/// Deletes one of remuda's directories. It may be a disk of its own or a link, which is then emptied.
fn delete(directory: &Path, kept: &[PathBuf], mounts: &MountTable) -> io::Result<()> {
    let Some(real) = if_present(directory.canonicalize())? else { return Ok(()) };
    if kept.iter().any(|data| real.starts_with(data)) {
        return Ok(());
    }
    let mut spared = kept.to_vec();
    for mount in mounts.below(&real) {
        output::note(format_args!("left {}, which is a mount point", mount.point.display()));
        spared.push(mount.point.clone());
    }
    delete_entries(&real, &spared)?;
    let must_stay =
        [ErrorKind::DirectoryNotEmpty, ErrorKind::ResourceBusy, ErrorKind::NotADirectory];
    match fs::remove_dir(directory) {
        Err(error) if must_stay.contains(&error.kind()) => Ok(()),
        removed => removed,
    }
}

/// Empties a directory, apart from the spared paths and the directories that lead to them.
fn delete_entries(directory: &Path, spared: &[PathBuf]) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        if spared.contains(&path) {
            continue;
        }
        if !entry.file_type()?.is_dir() {
            fs::remove_file(path)?;
        } else if spared.iter().any(|inner| inner.starts_with(&path)) {
            delete_entries(&path, spared)?;
        } else {
            remove_tree(&path)?;
        }
    }
    Ok(())
}
