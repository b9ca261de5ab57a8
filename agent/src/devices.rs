//! How a container gets its GPUs.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::stat::{major, minor};
use remuda_common::{ids::GpuUuid, telemetry::GpuReading, units::Cpus};

use crate::{failure::Failure, gpus::Probe, store::if_present};

pub(crate) enum GpuAccess {
    None,
    /// For a job without an image, which has the node's own driver libraries.
    DeviceFiles(Vec<String>),
    Cdi,
    /// With the device files too, or systemd would not know that the container may use them.
    NvidiaRuntime(Vec<String>),
}

pub(crate) fn cdi_name(gpu: &GpuUuid) -> String {
    format!("nvidia.com/gpu={gpu}")
}

/// Under WSL this one file stands for every GPU.
const WSL: &str = "/dev/dxg";
const CAPABILITIES: &str = "/proc/driver/nvidia/capabilities";
const UNIFIED_MEMORY: [&str; 2] = ["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

/// The device files of these GPUs. Minor numbers change at a reboot, so each is found by UUID.
/// This blocks.
pub(crate) fn device_files(gpus: &[GpuUuid], probe: &Probe) -> Result<Vec<String>, Failure> {
    if Path::new(WSL).exists() {
        return Ok(vec![WSL.to_owned()]);
    }
    let mut files = vec!["/dev/nvidiactl".to_owned()];
    for uuid in gpus {
        let reading = probe.reading(uuid);
        let minor = reading.and_then(|reading| reading.minor).ok_or_else(|| {
            Failure::Node(format!(
                "NVML gives no minor number for {uuid}, so it has no device file"
            ))
        })?;
        files.push(format!("/dev/nvidia{minor}"));
        if let Some([gpu, compute]) = reading.and_then(|reading| reading.instance) {
            let folder = format!("{CAPABILITIES}/gpu{minor}/mig/gi{gpu}");
            for access in [format!("{folder}/access"), format!("{folder}/ci{compute}/access")] {
                files.extend(capability_file(&access).map_err(|error| {
                    Failure::Node(format!("cannot give a MIG slice by {access}: {error}"))
                })?);
            }
        }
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

/// The device file that opens a MIG instance, unless the driver is one that has no such files.
fn capability_file(access: &str) -> io::Result<Option<String>> {
    let Some(text) = if_present(fs::read_to_string(access))? else { return Ok(None) };
    let minor = text
        .lines()
        .find_map(|line| line.strip_prefix("DeviceFileMinor:")?.trim().parse::<u32>().ok());
    let file = format!("/dev/nvidia-caps/nvidia-cap{}", minor.ok_or(io::ErrorKind::InvalidData)?);
    if !Path::new(&file).exists() {
        Command::new("nvidia-modprobe").args(["-f", access]).status()?;
    }
    Ok(Some(file))
}

/// The CPUs to keep a task on, as Docker wants them. A task that has more than its GPUs' part of those
/// near them is not kept anywhere, since it and its neighbours would not get what they were granted.
pub(crate) fn near_cpus(gpus: &[GpuUuid], probe: &Probe, granted: Cpus) -> Option<String> {
    let near = |reading: &GpuReading| {
        BTreeSet::from_iter(
            reading.gpu.topology.near_cpus.iter().flat_map(|[first, last]| *first..=*last),
        )
    };
    let own = gpus.iter().map(|gpu| probe.reading(gpu).map(near).filter(|cpus| !cpus.is_empty()));
    let own = BTreeSet::from_iter(own.collect::<Option<Vec<_>>>()?.into_iter().flatten());
    let rivals = probe.gpus.iter().filter(|reading| !near(reading).is_disjoint(&own)).count();
    let part = Cpus::whole(own.len() as u64).share(gpus.len() as u64, rivals.max(1) as u64);
    // Where all GPUs are equally near, there is nothing to gain.
    let is_worth_it = rivals < probe.gpus.len() && granted <= part;
    is_worth_it.then(|| Vec::from_iter(own.iter().map(u32::to_string)).join(","))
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
