//! The devices that a container gets: its GPUs, what goes with them, and the node's others.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use bollard::models::{DeviceMapping, DeviceRequest, HostConfig};
use nix::sys::stat::{major, minor};
use remuda_common::base::ids::GpuUuid;

use crate::{
    Config,
    failure::Failure,
    gpu::{Probe, nvidia::toolkit::Injector},
    runtime::docker::request::comma_separated,
    state_dir::if_present,
};

pub(crate) const FUSE: &str = "/dev/fuse";

#[derive(Debug, Clone)]
struct DeviceFile {
    on_host: PathBuf,
    inside: PathBuf,
}

#[derive(Debug, Default, Clone)]
pub(crate) struct Devices {
    /// Those that the container may open.
    pub gpus: Vec<GpuUuid>,
    /// What puts the driver's libraries into an image. A job without one has the node's own.
    pub injector: Option<Injector>,
    files: Vec<DeviceFile>,
    /// The hook grants GPUs whose files are not known, and systemd can take those away.
    pub are_fragile: bool,
}

impl Devices {
    /// What every job on the node gets. This blocks.
    pub fn of_node(config: &Config) -> io::Result<Self> {
        let mut devices =
            Self { files: infiniband(config.infiniband.as_deref())?, ..Self::default() };
        devices.add_files(config.further_devices().filter(|path| path.exists()));
        Ok(devices)
    }

    fn add_files(&mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) {
        for path in paths.into_iter().map(Into::into) {
            if self.files.iter().all(|known| known.inside != path) {
                self.files.push(DeviceFile { on_host: path.clone(), inside: path });
            }
        }
    }

    /// This blocks.
    pub fn with_gpus(
        mut self,
        gpus: &[GpuUuid],
        injector: Option<Injector>,
        probe: &Probe,
    ) -> Result<Self, Failure> {
        self.gpus = gpus.to_vec();
        self.injector = injector;
        match injector {
            None => self.add_files(device_files(gpus, probe)?),
            // The files go with it, or systemd would not know that the container may use them.
            Some(Injector::Hook) => match device_files(gpus, probe) {
                Ok(files) => self.add_files(files),
                Err(_) => self.are_fragile = true,
            },
            Some(Injector::Cdi) => {}
        }
        let dev = Path::new("/dev");
        self.add_files(interconnect_files(dev)?);
        if injector != Some(Injector::Cdi) {
            let readings = gpus.iter().filter_map(|gpu| probe.reading(gpu));
            let cards = readings.filter(|reading| reading.gpu.slice_of.is_none());
            let bus_ids = cards.filter_map(|reading| reading.vitals.pci_bus_id.as_deref());
            self.add_files(graphics_files(dev, bus_ids));
        }
        Ok(self)
    }

    /// The value of `NVIDIA_VISIBLE_DEVICES`.
    pub fn visible_to_the_hook(&self) -> String {
        match self.injector {
            Some(Injector::Hook) => comma_separated(&self.gpus),
            _ => "void".to_owned(),
        }
    }

    pub fn add_to(&self, mut config: HostConfig) -> HostConfig {
        let mappings = self.files.iter().map(|file| DeviceMapping {
            path_on_host: Some(file.on_host.display().to_string()),
            path_in_container: Some(file.inside.display().to_string()),
            cgroup_permissions: Some("rw".to_owned()),
        });
        if !self.files.is_empty() {
            config.devices = Some(mappings.collect());
        }
        config.device_requests = self.injector.map(|injector| vec![self.request(injector)]);
        config
    }

    fn request(&self, injector: Injector) -> DeviceRequest {
        match injector {
            Injector::Cdi => DeviceRequest {
                driver: Some("cdi".to_owned()),
                device_ids: Some(self.gpus.iter().map(cdi_name).collect()),
                ..Default::default()
            },
            Injector::Hook => DeviceRequest {
                driver: Some("nvidia".to_owned()),
                device_ids: Some(self.gpus.iter().map(ToString::to_string).collect()),
                capabilities: Some(vec![vec!["gpu".to_owned()]]),
                ..Default::default()
            },
        }
    }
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
fn device_files(gpus: &[GpuUuid], probe: &Probe) -> Result<Vec<String>, Failure> {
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
            let directory = format!("{CAPABILITIES}/gpu{minor}/mig/gi{gpu}");
            for access in [format!("{directory}/access"), format!("{directory}/ci{compute}/access")]
            {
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

fn entries_named(directory: &Path, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<PathBuf>> {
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

/// GDRCopy, GPUDirect Storage, and the IMEX channels without which NCCL fails on multi-node NVLink.
fn interconnect_files(dev: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = entries_named(dev, |name| name == "gdrdrv" || name.starts_with("nvidia-fs"))?;
    let channels = dev.join("nvidia-caps-imex-channels");
    files.extend(entries_named(&channels, |name| name.starts_with("channel"))?);
    Ok(files)
}

/// What Vulkan and EGL open for the GPUs at these PCI addresses, as far as the node has it.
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

/// Older runc tells systemd of a device by its link under /dev/char, and the driver makes none.
fn link_for_systemd(file: &str) -> io::Result<()> {
    let device = fs::metadata(file)?.rdev();
    let link = format!("/dev/char/{}:{}", major(device), minor(device));
    if !Path::new("/dev/char").is_dir() || Path::new(&link).is_symlink() {
        return Ok(());
    }
    std::os::unix::fs::symlink(file, link)
}

fn infiniband(directory: Option<&Path>) -> io::Result<Vec<DeviceFile>> {
    let usual = Path::new("/dev/infiniband");
    // The others manage the fabric.
    let is_for_jobs = |name: &str| name.starts_with("uverbs") || name == "rdma_cm";
    let paths = entries_named(directory.unwrap_or(usual), is_for_jobs)?;
    let file = |on_host: PathBuf| {
        let inside = usual.join(on_host.file_name().unwrap_or_default());
        DeviceFile { on_host, inside }
    };
    Ok(paths.into_iter().map(file).collect())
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
