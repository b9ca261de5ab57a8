//! How a container gets NVIDIA's GPUs: the request to the runtime, and the device files.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use nix::sys::stat::{major, minor};
use remuda_client::files::if_present;
use remuda_common::base::ids::GpuUuid;

use crate::{
    failure::Failure,
    gpu::Probe,
    runtime::{DeviceRequest, Devices, node_devices::entries_named},
};

pub const CONTROL_DEVICE: &str = "/dev/nvidiactl";
/// Under WSL this one file stands for every GPU.
const WSL_DEVICE: &str = "/dev/dxg";
const CAPABILITIES: &str = "/proc/driver/nvidia/capabilities";
const UNIFIED_MEMORY: [&str; 2] = ["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];

/// A way in which the container toolkit puts GPUs, and the driver's libraries, into an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Injector {
    /// CDI is preferred, because GPUs that the hook adds can vanish at a `systemctl daemon-reload`.
    Cdi,
    Hook,
}

impl Injector {
    /// The injectors that are worth a try for these GPUs, best first.
    pub fn candidates(cdi_devices: &[String], gpus: &[GpuUuid]) -> Vec<Self> {
        if gpus.iter().all(|gpu| cdi_devices.contains(&cdi_name(gpu))) {
            vec![Self::Cdi, Self::Hook]
        } else {
            vec![Self::Hook]
        }
    }

    /// The injector that a container uses, if any.
    pub fn of(devices: &Devices) -> Option<Self> {
        devices.request.as_ref().map(|request| match request {
            DeviceRequest::Cdi { .. } => Self::Cdi,
            DeviceRequest::Hook { .. } => Self::Hook,
        })
    }

    /// Asks for these GPUs through this injector. The result has no device files yet.
    pub fn devices(self, gpus: Vec<GpuUuid>) -> Devices {
        let request = match self {
            Self::Cdi => DeviceRequest::Cdi { names: gpus.iter().map(cdi_name).collect() },
            Self::Hook => DeviceRequest::Hook {
                driver: "nvidia".to_owned(),
                ids: gpus.iter().map(ToString::to_string).collect(),
            },
        };
        Devices { gpus, request: Some(request), files: Vec::new() }
    }
}

fn cdi_name(gpu: &GpuUuid) -> String {
    format!("nvidia.com/gpu={gpu}")
}

/// Whether a container keeps its GPUs when systemd reloads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Lasting,
    /// Only the hook has granted the GPUs, because their device files are not known.
    Revocable,
}

/// Adds the device files of a container's GPUs, and the files that go with them. This blocks.
pub fn add_gpu_files(devices: &mut Devices, probe: &Probe) -> Result<Access, Failure> {
    let injector = Injector::of(devices);
    let gpus = devices.gpus.clone();
    let mut access = Access::Lasting;
    match injector {
        None => devices.add_files(device_files(&gpus, probe)?),
        // The files are listed beside the hook, or systemd would not know that the container may use them.
        Some(Injector::Hook) => match device_files(&gpus, probe) {
            Ok(files) => devices.add_files(files),
            Err(_) => access = Access::Revocable,
        },
        Some(Injector::Cdi) => {}
    }
    let dev = Path::new("/dev");
    devices.add_files(interconnect_files(dev)?);
    if injector != Some(Injector::Cdi) {
        let readings = gpus.iter().filter_map(|gpu| probe.reading(gpu));
        let cards = readings.filter(|reading| reading.gpu.slice_of.is_none());
        let bus_ids = cards.filter_map(|reading| reading.extended.pci_bus_id.as_deref());
        devices.add_files(graphics_files(dev, bus_ids));
    }
    Ok(access)
}

/// The device files of these GPUs. Minor numbers change at a reboot, so each is found by UUID.
fn device_files(gpus: &[GpuUuid], probe: &Probe) -> Result<Vec<String>, Failure> {
    if Path::new(WSL_DEVICE).exists() {
        return Ok(vec![WSL_DEVICE.to_owned()]);
    }
    let mut files = vec![CONTROL_DEVICE.to_owned()];
    for uuid in gpus {
        let reading = probe.reading(uuid);
        let minor = reading.and_then(|reading| reading.minor).ok_or_else(|| {
            Failure::Node(format!(
                "NVML gives no minor number for {uuid}, so it has no device file"
            ))
        })?;
        files.push(format!("/dev/nvidia{minor}"));
        if let Some([gpu, compute]) = reading.and_then(|reading| reading.instance) {
            let directory = format!("{CAPABILITIES}/gpu{minor}/mig/gi{gpu}");
            for access in [format!("{directory}/access"), format!("{directory}/ci{compute}/access")]
            {
                files.extend(capability_file(&access).map_err(|error| {
                    Failure::Node(format!("cannot give a MIG slice by {access}: {error}"))
                })?);
            }
        }
    }
    files.extend(unified_memory_files());
    for file in files.iter().filter(|file| Path::new(file).exists()) {
        if let Err(error) = link_for_systemd(file) {
            tracing::warn!("a `systemctl daemon-reload` may cut jobs off from {file}: {error}");
        }
    }
    Ok(files)
}

fn unified_memory_files() -> impl Iterator<Item = String> {
    // After a boot these files are missing until something has used CUDA.
    if Path::new(CONTROL_DEVICE).exists() && !Path::new(UNIFIED_MEMORY[0]).exists() {
        match Command::new("nvidia-modprobe").args(["-u", "-c=0"]).status() {
            Ok(status) if status.success() => {}
            failure => {
                tracing::warn!("`nvidia-modprobe -u -c=0` failed, so CUDA may too: {failure:?}")
            }
        }
    }
    UNIFIED_MEMORY.into_iter().filter(|file| Path::new(file).exists()).map(str::to_owned)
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

/// The devices of GDRCopy and GPUDirect Storage, and the IMEX channels, without which NCCL fails on
/// multi-node NVLink.
fn interconnect_files(dev: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = entries_named(dev, |name| name == "gdrdrv" || name.starts_with("nvidia-fs"))?;
    let channels = dev.join("nvidia-caps-imex-channels");
    files.extend(entries_named(&channels, |name| name.starts_with("channel"))?);
    Ok(files)
}

/// The files that Vulkan and EGL open for the GPUs at these PCI addresses, where they exist.
fn graphics_files<'a>(dev: &Path, bus_ids: impl Iterator<Item = &'a str>) -> Vec<PathBuf> {
    let mut wanted = vec![dev.join("nvidia-modeset")];
    for bus_id in bus_ids {
        // NVML has eight digits for the domain, and udev four.
        let address =
            bus_id.get(bus_id.len().saturating_sub(12)..).unwrap_or(bus_id).to_lowercase();
        wanted.extend(
            ["card", "render"].map(|kind| dev.join(format!("dri/by-path/pci-{address}-{kind}"))),
        );
    }
    wanted.into_iter().filter_map(|path| path.canonicalize().ok()).collect()
}

/// Makes a link under /dev/char. Older runc names a device to systemd by that link, and the driver
/// makes none.
fn link_for_systemd(file: &str) -> io::Result<()> {
    let device = fs::metadata(file)?.rdev();
    let link = format!("/dev/char/{}:{}", major(device), minor(device));
    if !Path::new("/dev/char").is_dir() || Path::new(&link).is_symlink() {
        return Ok(());
    }
    std::os::unix::fs::symlink(file, link)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_gpu_comes_with_the_imex_channels_and_only_its_own_graphics_devices() {
        let directory = tempfile::tempdir().unwrap();
        let dev = directory.path().canonicalize().unwrap();
        let names = |files: Vec<PathBuf>| {
            files
                .iter()
                .map(|file| file.strip_prefix(&dev).unwrap().display().to_string())
                .collect::<Vec<_>>()
        };
        assert_eq!(names(interconnect_files(&dev).unwrap()), [""; 0]);

        fs::create_dir_all(dev.join("dri/by-path")).unwrap();
        fs::create_dir(dev.join("nvidia-caps-imex-channels")).unwrap();
        let interconnect = ["gdrdrv", "nvidia-fs0", "nvidia-caps-imex-channels/channel0"];
        let others = ["nvidia-modeset", "dri/renderD128", "dri/renderD129", "nvidia-nvswitch0"];
        for name in interconnect.into_iter().chain(others) {
            fs::write(dev.join(name), "").unwrap();
        }
        symlink("../renderD128", dev.join("dri/by-path/pci-0000:18:00.0-render")).unwrap();
        symlink("../renderD129", dev.join("dri/by-path/pci-0000:2a:00.0-render")).unwrap();
        assert_eq!(names(interconnect_files(&dev).unwrap()), interconnect);
        let graphics = graphics_files(&dev, ["00000000:2A:00.0"].into_iter());
        assert_eq!(names(graphics), ["nvidia-modeset", "dri/renderD129"]);
    }
}
