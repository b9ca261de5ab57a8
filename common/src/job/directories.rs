//! Which directories of a node a job may see, and where.

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::{
    error::{UserError, quoted},
    limits,
};

/// The node's own software, which a job without an image sees read-only.
pub const SYSTEM: [&str; 11] = [
    "/bin", "/etc", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/opt", "/sbin", "/snap", "/usr",
];

/// Where remuda keeps its own files inside a container.
pub const PRIVATE: &str = "/.remuda";

/// Kernel interfaces, and the sockets of Docker and systemd.
const NEVER_SHARED: [&str; 5] = ["/dev", "/proc", "/run", "/sys", "/var/run"];

/// A path must be absolute and hold no `..`, so that comparing paths as text is sound.
pub fn check_path(path: &Path) -> Result<(), UserError> {
    let text = path.to_string_lossy();
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(UserError::new(format!("{} is not an absolute path", quoted(&text)))
            .hint("start it with `/`, and leave out `..`"));
    }
    if text.len() > limits::PATH_BYTES || text.contains(char::is_control) {
        return Err(UserError::new(format!("{} is not a usable path", quoted(&text)))
            .hint(format!("use at most {} bytes, on one line", limits::PATH_BYTES)));
    }
    Ok(())
}

/// Whether either path contains the other.
fn overlaps(path: &Path, other: &str) -> bool {
    path.starts_with(other) || Path::new(other).starts_with(path)
}

/// Checks the path inside a container at which a job wants something mounted.
pub fn check_target(target: &Path, has_image: bool) -> Result<(), UserError> {
    check_path(target)?;
    let is_reserved =
        [PRIVATE, "/dev", "/proc", "/sys"].iter().any(|reserved| overlaps(target, reserved))
            || (!has_image && SYSTEM.iter().any(|system| target == Path::new(system)));
    if is_reserved {
        return Err(UserError::new(format!("nothing can be mounted at {}", target.display()))
            .hint("choose a directory of its own, such as /data"));
    }
    Ok(())
}

/// Checks a directory that an admin wants on the allow-list.
pub fn check_shareable(directory: &Path) -> Result<(), UserError> {
    check_path(directory)?;
    let is_system = SYSTEM.iter().any(|system| directory == Path::new(system));
    if is_system || NEVER_SHARED.iter().any(|never| overlaps(directory, never)) {
        return Err(UserError::new(format!("{} cannot be shared with jobs", directory.display()))
            .hint("it holds the node's system files or control sockets; share a data directory"));
    }
    Ok(())
}

/// The directories that one user's jobs may see and mount from.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllowList(Vec<PathBuf>);

impl AllowList {
    /// Keeps the outermost directories only: a user may be able to replace an inner one with a link.
    pub fn new(directories: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut roots: Vec<PathBuf> = directories.into_iter().collect();
        roots.sort();
        roots.dedup_by(|inner, outer| inner.starts_with(outer));
        Self(roots)
    }

    pub fn roots(&self) -> &[PathBuf] {
        &self.0
    }

    pub fn allows(&self, path: &Path) -> bool {
        self.0.iter().any(|root| path.starts_with(root))
    }

    pub fn require(&self, path: &Path) -> Result<(), UserError> {
        if self.allows(path) {
            return Ok(());
        }
        let roots: Vec<_> = self.0.iter().map(|root| root.display().to_string()).collect();
        let hint = if roots.is_empty() {
            "no directory is shared with your jobs; ask an admin to share one".to_owned()
        } else {
            format!("jobs may use {}", roots.join(", "))
        };
        Err(UserError::new(format!("{} is not on the allow-list", path.display())).hint(hint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_allow_list_keeps_outer_directories_and_compares_whole_names() {
        let list = AllowList::new(["/data/a", "/data-2", "/data", "/data"].map(PathBuf::from));
        assert_eq!(list.roots(), ["/data", "/data-2"].map(PathBuf::from));
        assert!(list.allows(Path::new("/data/a/b")));
        assert!(!list.allows(Path::new("/database")));
    }

    #[test]
    fn sockets_and_system_directories_cannot_be_shared() {
        for directory in ["/", "/var", "/run/user", "/etc", "/proc", "data", "/data/../run"] {
            assert!(check_shareable(Path::new(directory)).is_err(), "{directory}");
        }
        for directory in ["/home", "/opt/data", "/var/tmp"] {
            assert_eq!(check_shareable(Path::new(directory)), Ok(()));
        }
    }
}
