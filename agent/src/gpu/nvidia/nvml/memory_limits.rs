//! The driver's limits on the GPU memory of a cgroup. The wrapper lacks these calls, as do older drivers.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_uint, c_void},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use libloading::Library;
use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};
use remuda_common::base::{ids::GpuUuid, units::Bytes};
use serde::{Deserialize, Serialize};

use crate::runtime::cgroup;

const SET: &str = "nvmlDeviceSetMemoryLimits_v1";
const GET: &str = "nvmlDeviceGetMemoryLimits_v1";

/// A limit on the memory that the processes of a cgroup can take on one GPU.
#[derive(Serialize, Deserialize)]
pub struct MemoryLimit {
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

/// Makes the call `SET` or `GET`, and returns the hard limit as the call has left it.
fn call(
    library: Option<&Path>,
    name: &str,
    device: &Device<'_>,
    cgroup: &Path,
    bytes: Bytes,
) -> Result<Bytes, NvmlError> {
    type Call = unsafe extern "C" fn(*mut c_void, *mut Limits) -> c_uint;
    let not_loaded = |error: libloading::Error| NvmlError::FailedToLoadSymbol(error.to_string());
    let cgroup = CString::new(cgroup.as_os_str().as_bytes())?;
    let mut limits = Limits { cgroup: cgroup.as_ptr(), soft: bytes.0, hard: bytes.0, used: 0 };
    // SAFETY: the wrapper has loaded this library already, so opening it runs no code. The handle is
    // live, and both calls have this type and take a structure that `Limits` begins with.
    let code = unsafe {
        let library = Library::new(super::library_name(library)).map_err(not_loaded)?;
        library.get::<Call>(name).map_err(not_loaded)?(device.handle().cast(), &raw mut limits)
    };
    nvml_try(code)?;
    Ok(Bytes(limits.hard))
}

/// Whether this process could set a limit on the GPU.
pub(super) fn are_supported(library: Option<&Path>, device: &Device<'_>) -> bool {
    let Some(root) = cgroup::v2_root() else { return false };
    // `NotFound` only means that no limit is recorded.
    let is_answered =
        matches!(call(library, GET, device, &root, Bytes(0)), Ok(_) | Err(NvmlError::NotFound));
    is_answered && nix::unistd::geteuid().is_root()
}

/// Sets a limit, and reads it back. This can block for ever.
pub fn set_memory_limit(library: Option<&Path>, limit: &MemoryLimit) -> anyhow::Result<()> {
    let MemoryLimit { gpu, cgroup, .. } = limit;
    let bytes = limit.bytes;
    let nvml = super::open(library).map_err(anyhow::Error::msg)?;
    let device = nvml.device_by_uuid(gpu.as_str())?;
    call(library, SET, &device, cgroup, bytes)?;
    let in_force = call(library, GET, &device, cgroup, Bytes(0))?;
    // The driver may round to its pages.
    ensure!(in_force <= bytes + Bytes::mib(2), "it has {in_force} in place of {bytes}");
    Ok(())
}
