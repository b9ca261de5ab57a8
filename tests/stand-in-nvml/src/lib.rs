//! A stand-in for NVIDIA's NVML library, scripted by the JSON file that [`SCRIPT_VARIABLE`] names.
//! Tests load it through the production probe. It is no part of the product.

#![allow(unsafe_code, non_snake_case)]

pub mod cuda;

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int, c_uint},
    fs,
    io::Write,
    sync::{Mutex, OnceLock},
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub const SCRIPT_VARIABLE: &str = "STAND_IN_NVML_SCRIPT";
/// The file whose name is the script's with this suffix lists Xids, each with a GPU's index. The process
/// that waits for events reads the file and removes it.
pub const XIDS_SUFFIX: &str = ".xids";
/// The file whose name is the script's with this suffix gets a line of JSON for each [`MemoryLimit`] that
/// is set.
pub const LIMITS_SUFFIX: &str = ".limits";

/// `nvmlReturn_t`.
pub type Code = c_uint;
const SUCCESS: Code = 0;
const INVALID_ARGUMENT: Code = 2;
pub const NOT_SUPPORTED: Code = 3;
const NOT_FOUND: Code = 6;
const INSUFFICIENT_SIZE: Code = 7;
pub const DRIVER_NOT_LOADED: Code = 9;
const TIMEOUT: Code = 10;
pub const GPU_IS_LOST: Code = 15;
pub const VERSION_MISMATCH: Code = 18;
pub const UNKNOWN: Code = 999;
/// A call that is scripted with this code never returns. NVML has no such code.
pub const HANG: Code = Code::MAX;

pub const DRIVER_VERSION: &str = "570.86.15";
/// CUDA 12.8.
const CUDA_VERSION: c_int = 12_080;
pub const MEMORY_TOTAL: u64 = 80 << 30;
pub const MEMORY_USED: u64 = 3 << 20;
pub const UTILIZATION: c_uint = 2;
pub const TEMPERATURE: c_uint = 41;
pub const MILLIWATTS: c_uint = 68_500;

/// What the stand-in driver has, and which of its calls fail.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Script {
    pub gpus: Vec<Gpu>,
    /// The newest CUDA that the driver supports, as NVML writes it, if not 12.8.
    #[serde(default)]
    pub cuda_version: Option<c_int>,
    /// The codes to return from calls that concern no one GPU, by the name of the call.
    pub failing: BTreeMap<String, Code>,
}

/// One card of a script.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub model: String,
    pub minor: u32,
    /// The number of MIG slices. If this is set, MIG mode is on.
    pub slices: Option<u32>,
    /// The id and the memory of each process that computes.
    pub processes: Vec<(u32, u64)>,
    /// The id and the memory of each process that draws.
    pub drawing: Vec<(u32, u64)>,
    /// Each process's id and utilisation.
    pub busy: Vec<(u32, u32)>,
    pub utilization: u32,
    pub uncorrected_errors: u64,
    pub has_failed_remap: bool,
    pub throttle_reasons: u64,
    pub fabric_state: u8,
    /// The indexes of the GPUs that this one has an NVLink to.
    pub nvlink_peers: Vec<usize>,
    /// The indexes of the GPUs on the same PCIe switch.
    pub switch_peers: Vec<usize>,
    /// A bit mask of the nearest NUMA nodes.
    pub numa_nodes: u64,
    /// A bit mask of the nearest CPUs.
    pub near_cpus: u64,
    #[serde(default)]
    pub memory_reserved: u64,
    /// `nvmlDeviceGpuRecoveryAction_t`.
    #[serde(default)]
    pub recovery_action: u32,
    /// The driver can limit the memory of a cgroup.
    #[serde(default)]
    pub has_memory_limits: bool,
    /// The codes to return from calls about this GPU, by the name of the call.
    pub failing: BTreeMap<String, Code>,
}

impl Script {
    /// GPUs `GPU-PREFIX0`, `GPU-PREFIX1`, ..., whose minor numbers are their indices.
    pub fn with_gpus(prefix: &str, count: u32) -> Self {
        let gpu = |minor| Gpu {
            uuid: format!("GPU-{prefix}{minor}"),
            model: "NVIDIA H100 80GB HBM3".to_owned(),
            minor,
            utilization: UTILIZATION,
            ..Gpu::default()
        };
        Self { gpus: (0..count).map(gpu).collect(), ..Self::default() }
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
        serde_json::from_slice(&fs::read(path).expect("it exists")).expect("it is a script")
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

/// A card's handle is its index plus one, so that none is null. The handle of each of its slices is
/// this much greater than the one before.
const SLICE_STEP: usize = 1000;

fn on_gpu(handle: usize, call: &str, answer: impl FnOnce(&Gpu) -> Code) -> Code {
    let Some(card) = script().gpus.get((handle % SLICE_STEP).wrapping_sub(1)) else {
        return INVALID_ARGUMENT;
    };
    let slice = (handle / SLICE_STEP).checked_sub(1).map(|position| Gpu {
        uuid: format!("{}-{position}", card.uuid.replace("GPU", "MIG")),
        model: format!("{} MIG 1g.10gb", card.model),
        ..card.clone()
    });
    unless_failing(&card.failing, call, || answer(slice.as_ref().unwrap_or(card)))
}

/// `nvmlEventData_t`.
#[repr(C)]
pub struct Event {
    device: usize,
    kind: u64,
    xid: u64,
    instances: [c_uint; 2],
}

const XID_EVENTS: u64 = 8;
static REGISTERED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

fn next_event(out: &mut Event) -> Code {
    static WAITING: Mutex<Vec<(usize, u64)>> = Mutex::new(Vec::new());
    let mut waiting = WAITING.lock().expect("nothing has panicked");
    let path = std::env::var(SCRIPT_VARIABLE).expect("a script is named") + XIDS_SUFFIX;
    if let Ok(json) = fs::read(&path) {
        fs::remove_file(path).expect("it is there");
        waiting.extend(serde_json::from_slice::<Vec<(usize, u64)>>(&json).expect("it lists Xids"));
    }
    waiting.retain(|(index, _)| {
        REGISTERED.lock().expect("nothing has panicked").contains(&(index + 1))
    });
    if waiting.is_empty() {
        std::thread::sleep(Duration::from_millis(50));
        return TIMEOUT;
    }
    let (index, xid) = waiting.remove(0);
    put(out, Event { device: index + 1, kind: XID_EVENTS, xid, instances: [c_uint::MAX; 2] })
}

/// `nvmlFieldValue_t`.
#[repr(C)]
pub struct Field {
    id: c_uint,
    scope: c_uint,
    times: [i64; 2],
    kind: c_uint,
    code: Code,
    value: u64,
}

fn read_field(gpu: &Gpu, field: &mut Field) -> Code {
    const RECOVERY_ACTION: c_uint = 230;
    const UNSIGNED_INT: c_uint = 1;
    field.kind = UNSIGNED_INT;
    field.value = gpu.recovery_action.into();
    put(&mut field.code, if field.id == RECOVERY_ACTION { SUCCESS } else { NOT_SUPPORTED })
}

/// What the structures of both calls for memory limits begin with.
#[repr(C)]
pub struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

impl Limits {
    fn cgroup(&self) -> String {
        // SAFETY: the caller gave a C string.
        unsafe { CStr::from_ptr(self.cgroup) }.to_string_lossy().into_owned()
    }
}

/// A limit that the agent has set, as tests read it back.
#[derive(Debug, Serialize, Deserialize)]
pub struct MemoryLimit {
    pub gpu: String,
    pub cgroup: String,
    pub hard: u64,
}

fn limits_file() -> String {
    std::env::var(SCRIPT_VARIABLE).expect("a script is named") + LIMITS_SUFFIX
}

fn set_limits(gpu: &Gpu, limits: &Limits) -> Code {
    let limit = MemoryLimit { gpu: gpu.uuid.clone(), cgroup: limits.cgroup(), hard: limits.hard };
    if fs::metadata(format!("{}/cgroup.procs", limit.cgroup)).is_err() {
        return INVALID_ARGUMENT;
    }
    let line = serde_json::to_string(&limit).expect("it is plain data") + "\n";
    let file = fs::File::options().create(true).append(true).open(limits_file());
    file.and_then(|mut file| file.write_all(line.as_bytes())).expect("it can be written");
    SUCCESS
}

fn get_limits(gpu: &Gpu, limits: &mut Limits) -> Code {
    let lines = fs::read_to_string(limits_file()).unwrap_or_default();
    let mut all = lines.lines().rev().flat_map(serde_json::from_str::<MemoryLimit>);
    match all.find(|limit| limit.gpu == gpu.uuid && limit.cgroup == limits.cgroup()) {
        Some(limit) => put(&mut limits.hard, limit.hard),
        None => NOT_FOUND,
    }
}

/// Fills in a call's output parameter, and returns success.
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

/// `nvmlProcessInfo_t`.
#[repr(C)]
pub struct Process {
    pid: c_uint,
    memory: u64,
    instances: [c_uint; 2],
}

/// `nvmlProcessUtilizationSample_t`.
#[repr(C)]
pub struct ProcessSample {
    pid: c_uint,
    time: u64,
    percents: [c_uint; 4],
}

/// A caller's buffer for a list.
#[repr(transparent)]
pub struct List<T>(*mut T);

impl<T> List<T> {
    fn put(self, count: &mut c_uint, items: impl ExactSizeIterator<Item = T>) -> Code {
        let capacity = std::mem::replace(count, items.len() as c_uint);
        if capacity < *count {
            return INSUFFICIENT_SIZE;
        }
        for (slot, item) in items.enumerate() {
            // SAFETY: the caller gave room for `capacity` of them.
            unsafe { self.0.add(slot).write(item) };
        }
        SUCCESS
    }
}

fn list_processes(all: &[(u32, u64)], count: &mut c_uint, out: List<Process>) -> Code {
    out.put(
        count,
        all.iter().map(|&(pid, memory)| Process { pid, memory, instances: [c_uint::MAX; 2] }),
    )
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
    nvmlSystemGetCudaDriverVersion(out: &mut c_int) {
        put(out, script().cuda_version.unwrap_or(CUDA_VERSION))
    }
    nvmlSystemGetCudaDriverVersion_v2(out: &mut c_int) { nvmlSystemGetCudaDriverVersion(out) }
    nvmlDeviceGetHandleByUUID(uuid: Text, out: &mut usize) {
        // SAFETY: the caller gave a C string.
        let uuid = unsafe { CStr::from_ptr(uuid.0) }.to_string_lossy();
        match script().gpus.iter().position(|gpu| gpu.uuid == uuid) {
            Some(index) => put(out, index + 1),
            None => NOT_FOUND,
        }
    }
    nvmlDeviceGetCount_v2(out: &mut c_uint) { put(out, script().gpus.len() as c_uint) }
    nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: &mut usize) {
        let handle = index as usize + 1;
        on_gpu(handle, "nvmlDeviceGetHandleByIndex_v2", |_| put(out, handle))
    }
    nvmlDeviceGetMigDeviceHandleByIndex(card: usize, position: c_uint, out: &mut usize) {
        on_gpu(card, "nvmlDeviceGetMigDeviceHandleByIndex", |gpu| {
            if position >= gpu.slices.unwrap_or(0) {
                return NOT_FOUND;
            }
            put(out, card + SLICE_STEP * (position as usize + 1))
        })
    }
    nvmlDeviceGetGpuInstanceId(slice: usize, out: &mut c_uint) {
        put(out, (slice / SLICE_STEP) as c_uint)
    }
    nvmlEventSetCreate(out: &mut usize) { put(out, 1) }
    nvmlEventSetFree(_set: usize) { SUCCESS }
    nvmlEventSetWait_v2(_set: usize, out: &mut Event, _wait_ms: c_uint) { next_event(out) }
    nvmlDeviceRegisterEvents(handle: usize, kinds: u64, _set: usize) {
        on_gpu(handle, "nvmlDeviceRegisterEvents", |_| {
            if kinds & XID_EVENTS != 0 {
                REGISTERED.lock().expect("nothing has panicked").push(handle);
            }
            SUCCESS
        })
    }
}

gpu_calls! {
    nvmlDeviceGetUUID(gpu, out: Text, size: c_uint) { out.put(size, &gpu.uuid) }
    nvmlDeviceGetName(gpu, out: Text, size: c_uint) { out.put(size, &gpu.model) }
    nvmlDeviceGetMinorNumber(gpu, out: &mut c_uint) { put(out, gpu.minor) }
    nvmlDeviceGetMemoryInfo(_, out: &mut [u64; 3]) {
        put(out, [MEMORY_TOTAL, MEMORY_TOTAL - MEMORY_USED, MEMORY_USED])
    }
    nvmlDeviceGetMemoryInfo_v2(gpu, out: &mut [u64; 5]) {
        let version = out[0];
        let free = MEMORY_TOTAL - gpu.memory_reserved - MEMORY_USED;
        put(out, [version, MEMORY_TOTAL, gpu.memory_reserved, free, MEMORY_USED])
    }
    nvmlDeviceGetFieldValues(gpu, _count: c_int, first: &mut Field) { read_field(gpu, first) }
    nvmlDeviceSetMemoryLimits_v1(gpu, limits: &Limits) {
        if gpu.has_memory_limits { set_limits(gpu, limits) } else { NOT_SUPPORTED }
    }
    nvmlDeviceGetMemoryLimits_v1(gpu, limits: &mut Limits) {
        if gpu.has_memory_limits { get_limits(gpu, limits) } else { NOT_SUPPORTED }
    }
    nvmlDeviceGetUtilizationRates(gpu, out: &mut [c_uint; 2]) { put(out, [gpu.utilization, 0]) }
    nvmlDeviceGetTemperature(_, _sensor: c_uint, out: &mut c_uint) { put(out, TEMPERATURE) }
    nvmlDeviceGetPowerUsage(_, out: &mut c_uint) { put(out, MILLIWATTS) }
    nvmlDeviceGetMigMode(gpu, current: &mut c_uint, pending: &mut c_uint) {
        *pending = gpu.slices.is_some().into();
        put(current, gpu.slices.is_some().into())
    }
    nvmlDeviceGetComputeRunningProcesses_v2(gpu, count: &mut c_uint, out: List<Process>) {
        list_processes(&gpu.processes, count, out)
    }
    nvmlDeviceGetComputeRunningProcesses_v3(gpu, count: &mut c_uint, out: List<Process>) {
        list_processes(&gpu.processes, count, out)
    }
    nvmlDeviceGetGraphicsRunningProcesses_v3(gpu, count: &mut c_uint, out: List<Process>) {
        list_processes(&gpu.drawing, count, out)
    }
    nvmlDeviceGetProcessUtilization(gpu, out: List<ProcessSample>, count: &mut c_uint, time: u64) {
        let sample = |&(pid, percent)| ProcessSample { pid, time, percents: [percent, 0, 0, 0] };
        if gpu.busy.is_empty() { NOT_FOUND } else { out.put(count, gpu.busy.iter().map(sample)) }
    }
    nvmlDeviceGetMaxMigDeviceCount(_, out: &mut c_uint) { put(out, 7) }
    nvmlDeviceGetComputeInstanceId(_, out: &mut c_uint) { put(out, 0) }
    nvmlDeviceGetTotalEccErrors(gpu, is_uncorrected: c_uint, _counter: c_uint, out: &mut u64) {
        put(out, gpu.uncorrected_errors * u64::from(is_uncorrected))
    }
    nvmlDeviceGetRemappedRows(
        gpu, _corrected: usize, _uncorrected: usize, _pending: usize, failed: &mut c_uint
    ) {
        put(failed, gpu.has_failed_remap.into())
    }
    nvmlDeviceGetCurrentClocksThrottleReasons(gpu, out: &mut u64) { put(out, gpu.throttle_reasons) }
    nvmlDeviceGetGpuFabricInfo(gpu, out: &mut [u8; 25]) { put(&mut out[24], gpu.fabric_state) }
    nvmlDeviceGetMemoryAffinity(gpu, _words: c_uint, out: &mut u64, _scope: c_uint) {
        put(out, gpu.numa_nodes)
    }
    nvmlDeviceGetCpuAffinity(gpu, _words: c_uint, out: &mut u64) { put(out, gpu.near_cpus) }
    nvmlDeviceGetP2PStatus(gpu, other: usize, capability: c_uint, out: &mut c_uint) {
        const NVLINK: c_uint = 2;
        const P2P_OK: c_uint = 0;
        const P2P_NOT_SUPPORTED: c_uint = 5;
        let has_link = capability == NVLINK && gpu.nvlink_peers.contains(&(other - 1));
        put(out, if has_link { P2P_OK } else { P2P_NOT_SUPPORTED })
    }
    nvmlDeviceGetTopologyCommonAncestor(gpu, other: usize, out: &mut c_uint) {
        const ONE_SWITCH: c_uint = 10;
        const WHOLE_SYSTEM: c_uint = 50;
        put(out, if gpu.switch_peers.contains(&(other - 1)) { ONE_SWITCH } else { WHOLE_SYSTEM })
    }
}
