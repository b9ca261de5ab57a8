//! Finds out whether a job has a file of its workspace open for writing. Everything here blocks.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use remuda_common::job::files::WORKSPACE;

/// Whether a process of this user can write to a file with one of these inodes in its workspace.
pub(super) fn has_writer(uid: u32, inodes: &BTreeSet<u64>) -> io::Result<bool> {
    if inodes.is_empty() {
        return Ok(false);
    }
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let is_process = entry.file_name().to_string_lossy().parse::<u32>().is_ok();
        // A process may end at any point in this, and then has nothing open.
        if is_process && entry.metadata().is_ok_and(|process| process.uid() == uid) {
            let process = entry.path();
            if has_descriptor(&process, inodes) || has_mapping(&process, inodes) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn has_descriptor(process: &Path, inodes: &BTreeSet<u64>) -> bool {
    const OWNER_MAY_WRITE: u32 = 0o200;
    let Ok(descriptors) = fs::read_dir(process.join("fd")) else { return false };
    descriptors.flatten().any(|descriptor| {
        let link = descriptor.path();
        // The path is checked first, since a look at a file on a dead file server would hang. The
        // link's own permissions say how the file was opened.
        fs::read_link(&link).is_ok_and(|target| target.starts_with(WORKSPACE))
            && descriptor
                .metadata()
                .is_ok_and(|link| link.permissions().mode() & OWNER_MAY_WRITE != 0)
            && inode_of(process, &descriptor).is_some_and(|inode| inodes.contains(&inode))
    })
}

/// Reads the inode from `fdinfo`, or on a kernel before 5.14 from the file itself.
fn inode_of(process: &Path, descriptor: &fs::DirEntry) -> Option<u64> {
    let info = fs::read_to_string(process.join("fdinfo").join(descriptor.file_name())).ok()?;
    match info.lines().find_map(|line| line.strip_prefix("ino:")) {
        Some(inode) => inode.trim().parse().ok(),
        None => Some(fs::metadata(descriptor.path()).ok()?.ino()),
    }
}

/// A shared mapping can be written to after its file has been closed.
fn has_mapping(process: &Path, inodes: &BTreeSet<u64>) -> bool {
    let Ok(maps) = File::open(process.join("maps")) else { return false };
    BufReader::new(maps).split(b'\n').map_while(Result::ok).any(|line| {
        let line = String::from_utf8_lossy(&line);
        let fields: Vec<_> = line.split_whitespace().take(6).collect();
        let [_, permissions, _, _, inode, path] = fields[..] else { return false };
        permissions.contains('w')
            && permissions.contains('s')
            && Path::new(path).starts_with(WORKSPACE)
            && inode.parse().is_ok_and(|inode| inodes.contains(&inode))
    })
}
