//! The container in which one GPU is tested. It is like that of a job without an image, and runs this
//! program. Everything here blocks.

use std::{
    collections::BTreeSet,
    env, fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use remuda_common::{base::units::Seconds, job::directories::SYSTEM};

use crate::{
    failure::Failure,
    gpu::{
        Probe,
        nvidia::{
            devices::{CONTROL_DEVICE, add_gpu_files},
            environment::{self, CUDA_VISIBLE_DEVICES},
            helper::TEST_SUBCOMMAND,
        },
    },
    runtime::{
        Devices, Mount, comma_separated, private_path,
        trial::{Trial, TrialNetwork},
    },
};

/// Without the persistence daemon, CUDA takes long to start on a large machine.
const TIMEOUT: Seconds = Seconds::minutes(2);
/// Linux adds this to the path of a running program that an upgrade has replaced.
const REPLACED_SUFFIX: &str = " (deleted)";

fn this_program() -> io::Result<PathBuf> {
    let path = env::current_exe()?;
    match path.to_str().and_then(|path| path.strip_suffix(REPLACED_SUFFIX)) {
        Some(replacement) => Ok(replacement.into()),
        None => Ok(path),
    }
}

/// The directories, other than the system's, from which this program has loaded libraries.
fn library_directories() -> io::Result<BTreeSet<PathBuf>> {
    let mut directories = BTreeSet::new();
    for line in fs::read_to_string("/proc/self/maps")?.lines() {
        let Some(start) = line.find('/') else { continue };
        let file = Path::new(&line[start..]);
        let is_library =
            file.file_name().is_some_and(|name| name.to_string_lossy().contains(".so"));
        if is_library
            && let Some(directory) = file.parent()
            && !SYSTEM.iter().any(|system| directory.starts_with(system))
        {
            directories.insert(directory.to_owned());
        }
    }
    Ok(directories)
}

/// Where the driver's libraries are, if that is not on the loader's usual path.
fn driver_directory(nvml_library: Option<&Path>) -> Option<PathBuf> {
    let beside_nvml = nvml_library.and_then(Path::parent).map(Path::to_owned);
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut directories = beside_nvml.into_iter().chain(env::split_paths(&search_path));
    directories.find(|directory| directory.join("libcuda.so.1").exists())
}

/// Some sites open the GPUs only to a group that their users are in.
fn gpu_group() -> Option<u32> {
    fs::metadata(CONTROL_DEVICE).ok().map(|device| device.gid()).filter(|gid| *gid != 0)
}

pub fn trial(
    mut devices: Devices,
    probe: &Probe,
    nvml_library: Option<&Path>,
) -> Result<Trial, Failure> {
    add_gpu_files(&mut devices, probe)?;
    let system =
        SYSTEM.iter().map(PathBuf::from).filter(|path| path.is_dir() && !path.is_symlink());
    let mut mounts = Vec::new();
    for directory in system.chain(library_directories()?) {
        mounts.push(Mount::read_only(&directory, &directory));
    }
    mounts.push(Mount::read_only(this_program()?, private_path("remuda")));

    let mut env = environment::for_hook(&devices);
    env.insert(CUDA_VISIBLE_DEVICES.to_owned(), comma_separated(&devices.gpus));
    if let Some(directory) = driver_directory(nvml_library) {
        mounts.push(Mount::read_only(directory.canonicalize()?, private_path("driver")));
        env.insert("LD_LIBRARY_PATH".to_owned(), private_path("driver").display().to_string());
    }
    Ok(Trial {
        command: vec![private_path("remuda").display().to_string(), TEST_SUBCOMMAND.to_owned()],
        env,
        mounts,
        devices,
        memory_limit: None,
        network: TrialNetwork::None,
        extra_group: gpu_group(),
        timeout: TIMEOUT,
    })
}
