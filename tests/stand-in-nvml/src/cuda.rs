//! The few calls of CUDA's driver that `remuda node test` makes. A copy of this library named
//! `libcuda.so.1` serves them, inside the test's container. It does on the CPU what the test's kernel
//! does, and says nothing of whether a real GPU would run that kernel.

use std::{
    collections::BTreeMap,
    ffi::{c_char, c_int, c_uint, c_void},
    fs,
    sync::Mutex,
};

use crate::{Code, SUCCESS, put};

/// The file in the library's directory that holds the [`Faults`].
pub const FAULTS_FILE: &str = "cuda-faults.json";
/// A GPU that has this key among its faults computes one value wrong. The key is not the name of a call.
pub const WRONG_RESULT: &str = "wrong result";
pub const OUT_OF_MEMORY: Code = 2;
const NO_DEVICE: Code = 100;
pub const SYSTEM_NOT_READY: Code = 802;

/// The codes to return, by a GPU's UUID and then by the name of the call.
pub type Faults = BTreeMap<String, BTreeMap<String, Code>>;

static MEMORY: Mutex<Vec<u32>> = Mutex::new(Vec::new());

fn fault(call: &str) -> Option<Code> {
    let Ok(gpu) = std::env::var("CUDA_VISIBLE_DEVICES") else { return Some(NO_DEVICE) };
    let directory = std::env::var("LD_LIBRARY_PATH").ok()?;
    let json = fs::read(format!("{directory}/{FAULTS_FILE}")).ok()?;
    let faults: Faults = serde_json::from_slice(&json).expect("it lists faults");
    faults.get(&gpu)?.get(call).copied()
}

fn fill(threads: usize, seed: u32) -> Code {
    let mut memory = MEMORY.lock().expect("nothing has panicked");
    for (word, index) in memory.iter_mut().take(threads).zip(0u32..) {
        *word = index.wrapping_mul(2_654_435_761).wrapping_add(seed);
    }
    if fault(WRONG_RESULT).is_some() {
        memory[threads / 2] ^= 1;
    }
    SUCCESS
}

/// The kernel's two parameters.
#[repr(C)]
pub struct Parameters<'a> {
    buffer: &'a u64,
    seed: &'a u32,
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $kind:ty),*) $answer:block)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $kind),*) -> Code {
            fault(stringify!($name)).unwrap_or_else(|| $answer)
        }
    )*};
}

calls! {
    cuInit(_flags: c_uint) { SUCCESS }
    cuDeviceGet(out: &mut c_int, ordinal: c_int) { put(out, ordinal) }
    cuDevicePrimaryCtxRetain(out: &mut usize, _device: c_int) { put(out, 1) }
    cuCtxSetCurrent(_context: usize) { SUCCESS }
    cuCtxSynchronize() { SUCCESS }
    cuModuleLoadData(out: &mut usize, _text: *const c_void) { put(out, 1) }
    cuModuleGetFunction(out: &mut usize, _module: usize, _name: *const c_char) { put(out, 1) }
    cuMemAlloc_v2(out: &mut u64, bytes: usize) {
        *MEMORY.lock().expect("nothing has panicked") = vec![0; bytes / size_of::<u32>()];
        put(out, 1)
    }
    cuLaunchKernel(
        _kernel: usize, blocks: c_uint, _grid_y: c_uint, _grid_z: c_uint, threads: c_uint,
        _block_y: c_uint, _block_z: c_uint, _shared: c_uint, _stream: usize,
        parameters: &Parameters<'_>, _extra: usize
    ) {
        fill(blocks as usize * threads as usize, *parameters.seed)
    }
    cuMemcpyDtoH_v2(out: crate::List<u32>, _from: u64, bytes: usize) {
        let memory = MEMORY.lock().expect("nothing has panicked");
        out.put(&mut ((bytes / size_of::<u32>()) as c_uint), memory.iter().copied())
    }
}
