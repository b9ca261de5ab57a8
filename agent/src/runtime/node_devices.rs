//! The devices, other than GPUs, that every container on the node gets. Everything here blocks.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use remuda_client::files::if_present;

use super::{DeviceFile, Devices};

const INFINIBAND: &str = "/dev/infiniband";

/// The admin's choice of devices. They are looked for at each start, since they may come and go.
#[derive(Clone)]
pub struct NodeDevices {
    /// The directory of the InfiniBand devices, if it is not the usual one.
    pub infiniband: Option<PathBuf>,
    /// Further device files, or directories of them.
    pub extra: Vec<PathBuf>,
}

impl NodeDevices {
    /// The devices that exist.
    pub fn files(&self) -> io::Result<Vec<DeviceFile>> {
        let mut devices = Devices::default();
        let infiniband = self.infiniband.as_deref().unwrap_or(Path::new(INFINIBAND));
        // The other InfiniBand devices manage the fabric.
        let is_for_jobs = |name: &str| name.starts_with("uverbs") || name == "rdma_cm";
        for on_node in entries_named(infiniband, is_for_jobs)? {
            let in_container = Path::new(INFINIBAND).join(on_node.file_name().unwrap_or_default());
            devices.files.push(DeviceFile { on_node, in_container });
        }
        devices.add_files(self.extra.iter().filter(|path| path.exists()));
        Ok(devices.files)
    }

    /// The extra devices that the node lacks.
    pub fn missing(&self) -> impl Iterator<Item = &PathBuf> {
        self.extra.iter().filter(|path| !path.exists())
    }
}

/// The entries of a directory whose names are wanted, sorted. A missing directory has none.
pub fn entries_named(
    directory: &Path,
    is_wanted: impl Fn(&str) -> bool,
) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in if_present(fs::read_dir(directory))?.into_iter().flatten() {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(&is_wanted) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}
