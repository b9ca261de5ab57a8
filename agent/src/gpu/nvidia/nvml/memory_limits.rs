//! The driver's limits on the GPU memory of a cgroup. The wrapper lacks these calls, as do older drivers.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char, c_uint, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use libloading::Library;
use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};
use remuda_common::base::{ids::GpuUuid, units::Bytes};
use serde::{Deserialize, Serialize};

/// Carries a [`MemoryLimit`], as JSON, to the child process that sets it.
pub(crate) const LIMIT_VARIABLE: &str = "REMUDA_GPU_MEMORY_LIMIT";

const SET: &str = "nvmlDeviceSetMemoryLimits_v1";
const GET: &str = "nvmlDeviceGetMemoryLimits_v1";

#[derive(Serialize, Deserialize)]
pub(crate) struct MemoryLimit {
    pub gpu: GpuUuid,
    pub cgroup: PathBuf,
    pub bytes: Bytes,
}

/// `nvmlGetMemoryLimits_v1_t`. `nvmlSetMemoryLimits_v1_t` is its first three fields.
#[repr(C)]
struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
    used: u64,
}

/// Where cgroup v2 is mounted, alone or beside v1. This blocks.
pub(crate) fn cgroup_root() -> Option<PathBuf> {
    let places = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(PathBuf::from);
    places.into_iter().find(|place| place.join("cgroup.controllers").exists())
}

/// Makes one of the two calls, and gives the hard limit as the call has left it.
fn call(
    library: Option<&Path>,
    name: &str,
    device: &Device<'_>,
    cgroup: &Path,
    bytes: Bytes,
) -> anyhow::Result<Bytes> {
    type Call = unsafe extern "C" fn(*mut c_void, *mut Limits) -> c_uint;
    let cgroup = CString::new(cgroup.as_os_str().as_bytes())?;
    let mut limits = Limits { cgroup: cgroup.as_ptr(), soft: bytes.0, hard: bytes.0, used: 0 };
    // SAFETY: the wrapper has loaded this library already, so opening it runs no code. The handle is
    // live, and both calls have this type and take a structure that `Limits` begins with.
    let code = unsafe {
        let library = Library::new(super::library_name(library))?;
        library.get::<Call>(name)?(device.handle().cast(), &raw mut limits)
    };
    nvml_try(code)?;
    Ok(Bytes(limits.hard))
}

/// Whether this process could set a limit on the GPU.
pub(super) fn are_supported(library: Option<&Path>, device: &Device<'_>) -> bool {
    let Some(root) = cgroup_root() else { return false };
    let is_answered = match call(library, GET, device, &root, Bytes(0)) {
        Ok(_) => true,
        // That only says that no limit is recorded.
        Err(error) => matches!(error.downcast_ref(), Some(NvmlError::NotFound)),
    };
    is_answered && nix::unistd::geteuid().is_root()
}

/// Sets the limit that this process was started for, and reads it back. This can block for ever.
pub fn set_memory_limit(library: Option<&Path>) -> anyhow::Result<()> {
    let request = env::var(LIMIT_VARIABLE).context("this is only for remuda's agent to run")?;
    let MemoryLimit { gpu, cgroup, bytes } = serde_json::from_str(&request)?;
    let nvml = super::open(library).map_err(anyhow::Error::msg)?;
    let device = nvml.device_by_uuid(gpu.as_str())?;
    call(library, SET, &device, &cgroup, bytes)?;
    let in_force = call(library, GET, &device, &cgroup, Bytes(0))?;
    // The driver may round to its pages.
    ensure!(in_force <= bytes + Bytes::mib(2), "it has {in_force} in place of {bytes}");
    Ok(())
}
