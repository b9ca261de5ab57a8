//! The container in which one GPU is tested. It is a job's without an image, run as nobody.

use std::{
    collections::BTreeSet,
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use remuda_common::{
    base::{ids::GpuUuid, units::Seconds},
    job::directories::SYSTEM,
};

use crate::{
    Config,
    failure::Failure,
    gpu::{Probe, TEST_SUBCOMMAND, nvidia::devices::Devices},
    runtime::docker::{
        request::{bind, private},
        security::Security,
        trial::Trial,
    },
};

/// Without the persistence daemon, CUDA takes long to start on a large machine.
const TIMEOUT: Seconds = Seconds::minutes(2);
/// What Linux adds to the path of a program that an upgrade has replaced.
const REPLACED: &str = " (deleted)";

fn own_program() -> std::io::Result<PathBuf> {
    let path = env::current_exe()?;
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(REPLACED))
        .map_or(path.clone(), PathBuf::from))
}

/// The directories outside the system's from which this program has loaded libraries.
fn own_library_directories() -> std::io::Result<BTreeSet<PathBuf>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let libraries = files
        .filter(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains(".so")));
    let is_the_systems =
        |directory: &&Path| SYSTEM.iter().any(|system| directory.starts_with(system));
    let directories =
        libraries.filter_map(Path::parent).filter(|directory| !is_the_systems(directory));
    Ok(directories.map(Path::to_owned).collect())
}

/// Where the driver's libraries are, if that is not on the loader's usual path.
fn driver_directory(config: &Config) -> Option<PathBuf> {
    let beside_nvml = config.nvml_library.as_deref().and_then(Path::parent).map(Path::to_owned);
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut directories = beside_nvml.into_iter().chain(env::split_paths(&search_path));
    directories.find(|directory| directory.join("libcuda.so.1").exists())
}

/// This blocks.
pub(super) fn trial(
    config: &Config,
    security: Security,
    gpu: &GpuUuid,
    probe: &Probe,
) -> Result<Trial, Failure> {
    let devices = Devices::of_node(config)?.with_gpus(std::slice::from_ref(gpu), None, probe)?;
    let system = SYSTEM
        .iter()
        .map(PathBuf::from)
        .filter(|directory| directory.is_dir() && !directory.is_symlink());
    let directories = system.chain(own_library_directories()?);
    let mut mounts: Vec<_> =
        directories.map(|directory| bind(&directory, &directory, true)).collect();
    mounts.push(bind(&own_program()?, &private("remuda"), true));
    let mut env =
        vec![format!("CUDA_VISIBLE_DEVICES={gpu}"), "NVIDIA_VISIBLE_DEVICES=void".to_owned()];
    if let Some(directory) = driver_directory(config) {
        mounts.push(bind(&directory.canonicalize()?, &private("driver"), true));
        env.push(format!("LD_LIBRARY_PATH={}", private("driver").display()));
    }

    let mut host_config = devices.add_to(security.host_config());
    host_config.mounts = Some(mounts);
    host_config.network_mode = Some("none".to_owned());
    // Some sites open the GPUs only to a group that their users are in.
    let group =
        fs::metadata("/dev/nvidiactl").ok().map(|device| device.gid()).filter(|gid| *gid != 0);
    host_config.group_add = group.map(|gid| vec![gid.to_string()]);
    let command = vec![private("remuda").display().to_string(), TEST_SUBCOMMAND.to_owned()];
    Ok(Trial { command, env, host_config, timeout: TIMEOUT })
}
