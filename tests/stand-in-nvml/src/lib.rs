//! A stand-in for NVIDIA's NVML library, scripted by the JSON file that [`SCRIPT_VARIABLE`] names.
//! Tests load it through the production probe. It is no part of the product.

#![allow(unsafe_code, non_snake_case)]

use std::{
    collections::BTreeMap,
    ffi::{c_char, c_uint},
    sync::OnceLock,
};

use serde::{Deserialize, Serialize};

pub const SCRIPT_VARIABLE: &str = "STAND_IN_NVML_SCRIPT";

/// `nvmlReturn_t`.
pub type Code = c_uint;
const SUCCESS: Code = 0;
const INVALID_ARGUMENT: Code = 2;
pub const NOT_SUPPORTED: Code = 3;
const INSUFFICIENT_SIZE: Code = 7;
pub const DRIVER_NOT_LOADED: Code = 9;
pub const GPU_IS_LOST: Code = 15;
pub const VERSION_MISMATCH: Code = 18;
pub const UNKNOWN: Code = 999;
/// Not NVML's: a call with this code never returns.
pub const HANG: Code = Code::MAX;

pub const DRIVER_VERSION: &str = "570.86.15";
pub const MEMORY_TOTAL: u64 = 80 << 30;
pub const MEMORY_USED: u64 = 3 << 20;
pub const UTILIZATION: c_uint = 2;
pub const TEMPERATURE: c_uint = 41;
pub const MILLIWATTS: c_uint = 68_500;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Script {
    pub gpus: Vec<Gpu>,
    /// What to return from the calls, by name, that concern no one GPU.
    pub failing: BTreeMap<String, Code>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub model: String,
    pub minor: u32,
    pub mig: bool,
    /// Each process's id and memory.
    pub processes: Vec<(u32, u64)>,
    pub failing: BTreeMap<String, Code>,
}

impl Script {
    /// GPUs `GPU-PREFIX0`, `GPU-PREFIX1`, ..., whose minor numbers are their indices.
    pub fn with_gpus(prefix: &str, count: u32) -> Self {
        let gpu = |minor| Gpu {
            uuid: format!("GPU-{prefix}{minor}"),
            model: "NVIDIA H100 80GB HBM3".to_owned(),
            minor,
            ..Gpu::default()
        };
        Self { gpus: (0..count).map(gpu).collect(), failing: BTreeMap::new() }
    }

    #[must_use]
    pub fn failing(mut self, call: &str, code: Code) -> Self {
        self.failing.insert(call.to_owned(), code);
        self
    }
}

fn script() -> &'static Script {
    static SCRIPT: OnceLock<Script> = OnceLock::new();
    SCRIPT.get_or_init(|| {
        let path = std::env::var(SCRIPT_VARIABLE).expect("a script is named");
        serde_json::from_slice(&std::fs::read(path).expect("it exists")).expect("it is a script")
    })
}

fn unless_failing(
    failing: &BTreeMap<String, Code>,
    call: &str,
    answer: impl FnOnce() -> Code,
) -> Code {
    match failing.get(call) {
        Some(&HANG) => loop {
            std::thread::park();
        },
        Some(&code) => code,
        None => answer(),
    }
}

/// A handle is a GPU's index plus one, so that none is null.
fn on_gpu(handle: usize, call: &str, answer: impl FnOnce(&Gpu) -> Code) -> Code {
    let gpu = script().gpus.get(handle.wrapping_sub(1));
    gpu.map_or(INVALID_ARGUMENT, |gpu| unless_failing(&gpu.failing, call, || answer(gpu)))
}

fn put<T>(out: &mut T, value: T) -> Code {
    *out = value;
    SUCCESS
}

/// A caller's buffer for text.
#[repr(transparent)]
pub struct Text(*mut c_char);

impl Text {
    fn put(self, capacity: c_uint, text: &str) -> Code {
        if text.len() >= capacity as usize {
            return INSUFFICIENT_SIZE;
        }
        // SAFETY: the caller gave a buffer of `capacity` bytes.
        unsafe { self.0.copy_from(format!("{text}\0").as_ptr().cast(), text.len() + 1) };
        SUCCESS
    }
}

#[repr(C)]
pub struct Process {
    pid: c_uint,
    memory: u64,
    instances: [c_uint; 2],
}

/// A caller's buffer for processes.
#[repr(transparent)]
pub struct Processes(*mut Process);

fn list_processes(gpu: &Gpu, count: &mut c_uint, out: &Processes) -> Code {
    let capacity = std::mem::replace(count, gpu.processes.len() as c_uint);
    if capacity < *count {
        return INSUFFICIENT_SIZE;
    }
    for (slot, &(pid, memory)) in gpu.processes.iter().enumerate() {
        // SAFETY: the caller gave room for `capacity` of them.
        unsafe { out.0.add(slot).write(Process { pid, memory, instances: [c_uint::MAX; 2] }) };
    }
    SUCCESS
}

macro_rules! system_calls {
    ($($name:ident($($argument:ident: $kind:ty),*) $answer:block)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $kind),*) -> Code {
            unless_failing(&script().failing, stringify!($name), || $answer)
        }
    )*};
}

macro_rules! gpu_calls {
    ($($name:ident($gpu:pat, $($argument:ident: $kind:ty),*) $answer:block)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(handle: usize, $($argument: $kind),*) -> Code {
            on_gpu(handle, stringify!($name), |$gpu| $answer)
        }
    )*};
}

system_calls! {
    nvmlInit_v2() { SUCCESS }
    nvmlInitWithFlags(_flags: c_uint) { nvmlInit_v2() }
    nvmlShutdown() { SUCCESS }
    nvmlSystemGetDriverVersion(out: Text, size: c_uint) { out.put(size, DRIVER_VERSION) }
    nvmlDeviceGetCount_v2(out: &mut c_uint) { put(out, script().gpus.len() as c_uint) }
    nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: &mut usize) {
        let handle = index as usize + 1;
        on_gpu(handle, "nvmlDeviceGetHandleByIndex_v2", |_| put(out, handle))
    }
}

gpu_calls! {
    nvmlDeviceGetUUID(gpu, out: Text, size: c_uint) { out.put(size, &gpu.uuid) }
    nvmlDeviceGetName(gpu, out: Text, size: c_uint) { out.put(size, &gpu.model) }
    nvmlDeviceGetMinorNumber(gpu, out: &mut c_uint) { put(out, gpu.minor) }
    nvmlDeviceGetMemoryInfo(_, out: &mut [u64; 3]) {
        put(out, [MEMORY_TOTAL, MEMORY_TOTAL - MEMORY_USED, MEMORY_USED])
    }
    nvmlDeviceGetMemoryInfo_v2(_, out: &mut [u64; 5]) {
        let version = out[0];
        put(out, [version, MEMORY_TOTAL, 0, MEMORY_TOTAL - MEMORY_USED, MEMORY_USED])
    }
    nvmlDeviceGetUtilizationRates(_, out: &mut [c_uint; 2]) { put(out, [UTILIZATION, 0]) }
    nvmlDeviceGetTemperature(_, _sensor: c_uint, out: &mut c_uint) { put(out, TEMPERATURE) }
    nvmlDeviceGetPowerUsage(_, out: &mut c_uint) { put(out, MILLIWATTS) }
    nvmlDeviceGetMigMode(gpu, current: &mut c_uint, pending: &mut c_uint) {
        *pending = gpu.mig.into();
        put(current, gpu.mig.into())
    }
    nvmlDeviceGetComputeRunningProcesses_v2(gpu, count: &mut c_uint, out: Processes) {
        list_processes(gpu, count, &out)
    }
    nvmlDeviceGetComputeRunningProcesses_v3(gpu, count: &mut c_uint, out: Processes) {
        list_processes(gpu, count, &out)
    }
}
