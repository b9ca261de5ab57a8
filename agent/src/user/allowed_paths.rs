//! Opens paths as a job's user, and only where the admin's allow-list permits.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use nix::fcntl::OFlag;
use remuda_common::job::directories::AllowList;

use super::Account;

/// A directory of the allow-list.
pub struct Root {
    /// The path as the allow-list gives it.
    pub path: PathBuf,
    /// The path with its links resolved.
    pub real: PathBuf,
}

/// A file or directory that the user has opened. It stays the same one whatever happens to its path.
pub struct OpenPath {
    pub handle: File,
    /// The path with its links resolved.
    pub real: PathBuf,
}

/// An allow-list, resolved on this node.
pub struct AllowedPaths {
    pub roots: Vec<Root>,
    /// The real paths that no job may see, even inside a root.
    pub hidden: Vec<PathBuf>,
}

impl AllowedPaths {
    /// Leaves out any root that this node lacks. A job that needs such a root fails when it opens it.
    pub fn new(allowed: &AllowList, hidden: &[PathBuf], account: &Account<'_>) -> Self {
        let hidden = hidden.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let mut paths = Self { roots: Vec::new(), hidden };
        for root in allowed.roots() {
            // On a file server that squashes root, only the user may be able to reach the directory.
            let handle = open_handle(root).or_else(|_| account.run(|| open_handle(root))?);
            let real = handle.and_then(|handle| fs::read_link(path_of(&handle)));
            if let Ok(real) = real
                && !paths.is_hidden(&real)
            {
                paths.roots.push(Root { path: root.clone(), real });
            }
        }
        paths
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    /// Opens a path as the user. The outer error is the node's, and the inner error is the job's.
    pub fn open(&self, account: &Account<'_>, path: &Path) -> io::Result<io::Result<OpenPath>> {
        let handle = match account.run(|| open_handle(path))? {
            Ok(handle) => handle,
            Err(error) => return Ok(Err(error)),
        };
        let real = fs::read_link(path_of(&handle))?;
        let is_under_a_root = self.roots.iter().any(|root| real.starts_with(&root.real));
        if !is_under_a_root || self.is_hidden(&real) {
            let message = format!("{} is not on the allow-list", real.display());
            return Ok(Err(io::Error::other(message)));
        }
        Ok(Ok(OpenPath { handle, real }))
    }
}

/// Opens a handle on whatever a path leads to. The handle gives no access to the content.
pub fn open_handle(path: &Path) -> io::Result<File> {
    let open = |flags: OFlag| File::options().read(true).custom_flags(flags.bits()).open(path);
    // An automounter acts only if the open asks for a directory.
    match open(OFlag::O_PATH | OFlag::O_DIRECTORY) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => open(OFlag::O_PATH),
        other => other,
    }
}

/// A path that leads to an open file, for calls that take no handle.
pub fn path_of(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}
