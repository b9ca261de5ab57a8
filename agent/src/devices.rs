//! How a container gets its GPUs.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::stat::{major, minor};
use remuda_common::ids::GpuUuid;

use crate::{failure::Failure, gpus::Probe, store::if_present};

pub(crate) enum GpuAccess {
    None,
    /// For a job without an image, which has the node's own driver libraries.
    DeviceFiles(Vec<String>),
    Cdi,
    NvidiaRuntime,
}

pub(crate) fn cdi_name(gpu: &GpuUuid) -> String {
    format!("nvidia.com/gpu={gpu}")
}

/// Under WSL this one file stands for every GPU.
const WSL: &str = "/dev/dxg";
const UNIFIED_MEMORY: [&str; 2] = ["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

/// The device files of these GPUs. Minor numbers change at a reboot, so each is found by UUID.
/// This blocks.
pub(crate) fn device_files(gpus: &[GpuUuid], probe: &Probe) -> Result<Vec<String>, Failure> {
    if Path::new(WSL).exists() {
        return Ok(vec![WSL.to_owned()]);
    }
    let mut files = vec!["/dev/nvidiactl".to_owned()];
    for uuid in gpus {
        let reading = probe.gpus.iter().find(|reading| reading.gpu.uuid == *uuid);
        let minor = reading.and_then(|reading| reading.minor).ok_or_else(|| {
            Failure::Node(format!(
                "NVML gives no minor number for {uuid}, so it has no device file"
            ))
        })?;
        files.push(format!("/dev/nvidia{minor}"));
    }
    // After a boot these are missing until something has used CUDA.
    if Path::new(&files[0]).exists() && !Path::new(UNIFIED_MEMORY[0]).exists() {
        match Command::new("nvidia-modprobe").args(["-u", "-c=0"]).status() {
            Ok(status) if status.success() => {}
            failure => {
                tracing::warn!("`nvidia-modprobe -u -c=0` failed, so CUDA may too: {failure:?}")
            }
        }
    }
    files.extend(UNIFIED_MEMORY.iter().filter(|f| Path::new(f).exists()).map(ToString::to_string));
    for file in files.iter().filter(|file| Path::new(file).exists()) {
        if let Err(error) = link_for_systemd(file) {
            tracing::warn!("a `systemctl daemon-reload` may cut jobs off from {file}: {error}");
        }
    }
    Ok(files)
}

/// Older runc tells systemd of a device by its link under /dev/char, and the driver makes none.
fn link_for_systemd(file: &str) -> io::Result<()> {
    let device = fs::metadata(file)?.rdev();
    let link = format!("/dev/char/{}:{}", major(device), minor(device));
    if !Path::new("/dev/char").is_dir() || Path::new(&link).is_symlink() {
        return Ok(());
    }
    std::os::unix::fs::symlink(file, link)
}

/// Each with its path in a container. This blocks.
pub(crate) fn infiniband(folder: Option<&Path>) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let usual = Path::new("/dev/infiniband");
    let mut devices = Vec::new();
    for entry in if_present(fs::read_dir(folder.unwrap_or(usual)))?.into_iter().flatten() {
        let entry = entry?;
        // The others manage the fabric.
        if entry
            .file_name()
            .to_str()
            .is_some_and(|name| name.starts_with("uverbs") || name == "rdma_cm")
        {
            devices.push((entry.path(), usual.join(entry.file_name())));
        }
    }
    Ok(devices)
}
