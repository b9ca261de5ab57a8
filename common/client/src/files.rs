//! Files that must never be seen half written. Everything here blocks.

use std::{
    fs::{DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
};

use tempfile::NamedTempFile;

/// The mode of a file that only its owner may read.
pub const PRIVATE: u32 = 0o600;
/// The mode of a file that everyone may read.
pub const PUBLIC: u32 = 0o644;

/// Treats a file that is not there as no value.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Creates a directory that only its owner may enter. Missing parents get the usual mode, because other
/// users' directories may go there too.
pub fn private_directory(path: &Path) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        std::fs::create_dir_all(parent)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The directory that a file is in, even if its path is only a name.
pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|directory| *directory != Path::new("")).unwrap_or(Path::new("."))
}

/// Replaces a file's content atomically and durably.
pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let write = || {
        let mut file = NamedTempFile::new_in(directory_of(path)).map_err(|error| error.kind())?;
        file.write_all(content)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(directory_of(path))?.sync_all()
    };
    write().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
    })
}

/// Reads a file's text, trimmed. A missing file is first created as a private one, with the text from `make`.
pub fn read_or_create(
    path: &Path,
    make: impl FnOnce() -> anyhow::Result<String>,
) -> anyhow::Result<String> {
    if !path.try_exists()? {
        replace(path, make()?.as_bytes(), PRIVATE)?;
    }
    Ok(std::fs::read_to_string(path)?.trim().to_owned())
}
