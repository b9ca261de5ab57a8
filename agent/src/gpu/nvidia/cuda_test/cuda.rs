//! The work that tests one GPU. It runs inside a container, as a hidden subcommand of this program.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use cudarc::driver::{
    result::{self, DriverError},
    sys::{self, CUresult},
};
use remuda_common::{base::units::Bytes, node::gpu_test::TestOutcome};

use crate::gpu::testing::TestReport;

const KERNEL: &str = concat!(include_str!("kernel.ptx"), "\0");
/// The factor by which kernel.ptx multiplies.
const FACTOR: u32 = 2_654_435_761;
const THREADS_PER_BLOCK: u32 = 256;
const BLOCKS: u32 = 16_384;
const WORDS: usize = (THREADS_PER_BLOCK * BLOCKS) as usize;

const INSTALL_CUDA: &str =
    "install the driver's compute libraries: libnvidia-compute on Ubuntu, libcuda1 on Debian";
const CHECK_HARDWARE: &str = "look for an Xid in `remuda events` and `dmesg`; reset the GPU or reboot, and replace it if it fails again";

/// Whether an error shows that jobs would fail on this GPU too, and what to do about it.
fn classify(error: CUresult) -> (TestOutcome, &'static str) {
    use CUresult::*;
    use TestOutcome::{Failed, NotRun};
    match error {
        CUDA_ERROR_SYSTEM_NOT_READY | CUDA_ERROR_FABRIC_NOT_READY => (
            Failed,
            "install Fabric Manager (nvidia-fabricmanager) in the driver's exact version, and run `systemctl enable --now nvidia-fabricmanager`",
        ),
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH | CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => (
            Failed,
            "libcuda and the kernel's driver differ in version; reboot if the driver was upgraded",
        ),
        CUDA_ERROR_UNKNOWN
        | CUDA_ERROR_NO_DEVICE
        | CUDA_ERROR_INVALID_DEVICE
        | CUDA_ERROR_NOT_INITIALIZED => (
            Failed,
            "run `nvidia-modprobe -u -c=0`, check that users may open /dev/nvidia*, and look for the driver's errors in `dmesg`",
        ),
        CUDA_ERROR_DEVICE_NOT_LICENSED => (Failed, "give the vGPU a licence"),
        CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_NVLINK_UNCORRECTABLE
        | CUDA_ERROR_CONTAINED
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_LAUNCH_FAILED => (Failed, CHECK_HARDWARE),
        CUDA_ERROR_OUT_OF_MEMORY | CUDA_ERROR_DEVICE_UNAVAILABLE => {
            (NotRun, "something else may be using the GPU; test it again when it is idle")
        }
        CUDA_ERROR_STUB_LIBRARY | CUDA_ERROR_JIT_COMPILER_NOT_FOUND => (NotRun, INSTALL_CUDA),
        _ => (NotRun, "run a CUDA program of your own as a job, to see whether jobs are affected"),
    }
}

fn failed_to(step: &str) -> impl Fn(DriverError) -> TestReport {
    move |DriverError(error)| {
        let (outcome, remedy) = classify(error);
        let detail = format!("cannot {step}: {error:?} ({})", error as u32);
        TestReport { outcome, detail, remedy: Some(remedy.to_owned()) }
    }
}

/// Runs the kernel on the first visible GPU, and returns what it wrote. The process's exit frees everything.
fn compute(mut seed: u32) -> Result<Vec<u32>, TestReport> {
    result::init().map_err(failed_to("initialise CUDA"))?;
    let device = result::device::get(0).map_err(failed_to("find the GPU"))?;
    let mut words = vec![0; WORDS];
    // SAFETY: each handle comes from the call before it. The kernel's text ends with a NUL, its two
    // parameters have these types, and its grid has one thread for each word of both buffers.
    unsafe {
        let context = result::primary_ctx::retain(device).map_err(failed_to("make a context"))?;
        result::ctx::set_current(context).map_err(failed_to("make a context"))?;
        let mut buffer =
            result::malloc_sync(size_of_val(&words[..])).map_err(failed_to("allocate memory"))?;
        let module = result::module::load_data(KERNEL.as_ptr().cast())
            .map_err(failed_to("load a kernel"))?;
        let kernel = result::module::get_function(module, c"fill".into())
            .map_err(failed_to("load a kernel"))?;
        let mut parameters: [*mut c_void; 2] = [(&raw mut buffer).cast(), (&raw mut seed).cast()];
        result::launch_kernel(
            kernel,
            (BLOCKS, 1, 1),
            (THREADS_PER_BLOCK, 1, 1),
            0,
            ptr::null_mut(),
            &mut parameters,
        )
        .map_err(failed_to("run a kernel"))?;
        result::ctx::synchronize().map_err(failed_to("run a kernel"))?;
        result::memcpy_dtoh_sync(&mut words, buffer).map_err(failed_to("read the result"))?;
    }
    Ok(words)
}

/// Tests the first visible GPU. This can block for ever.
pub fn run() -> TestReport {
    // SAFETY: loading the driver's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return TestReport::not_run("a job here finds no libcuda.so.1", Some(INSTALL_CUDA));
    }
    // The seed is new each time, so that what an earlier test left in the memory cannot pass.
    let seed = uuid::Uuid::new_v4().as_fields().0;
    let words = match compute(seed) {
        Ok(words) => words,
        Err(report) => return report,
    };
    let expected = (0..).map(|index: u32| index.wrapping_mul(FACTOR).wrapping_add(seed));
    match words.into_iter().zip(expected).filter(|(found, expected)| found != expected).count() {
        0 => TestReport {
            outcome: TestOutcome::Passed,
            detail: format!("a kernel filled {} correctly", Bytes::of(WORDS * size_of::<u32>())),
            remedy: None,
        },
        wrong => TestReport {
            outcome: TestOutcome::Failed,
            detail: format!("a kernel got {wrong} of {WORDS} values wrong"),
            remedy: Some(CHECK_HARDWARE.to_owned()),
        },
    }
}
