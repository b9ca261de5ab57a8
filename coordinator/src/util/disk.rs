//! Measures free disk space.

use std::path::Path;

use remuda_common::base::units::Bytes;

/// The space that an unprivileged user may still fill on the file system of `directory`.
pub(crate) async fn free_space(directory: &Path) -> anyhow::Result<Bytes> {
    let directory = directory.to_owned();
    let disk =
        tokio::task::spawn_blocking(move || nix::sys::statvfs::statvfs(&directory)).await??;
    Ok(Bytes(disk.blocks_available().saturating_mul(disk.fragment_size())))
}
