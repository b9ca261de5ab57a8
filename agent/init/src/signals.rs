//! The few calls into the C library that an init needs and Rust's own library lacks.

#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Command, ExitStatus},
    ptr,
};

pub const SIGKILL: c_int = 9;
pub const SIGTERM: c_int = 15;
pub const SIGCHLD: c_int = 17;
const SIG_SETMASK: c_int = 2;
const WNOHANG: c_int = 1;

#[repr(C)]
struct SignalSet([u64; 16]);

const EVERY_SIGNAL: SignalSet = SignalSet([u64::MAX; 16]);
const NO_SIGNAL: SignalSet = SignalSet([0; 16]);

/// `siginfo_t` on 64-bit Linux.
#[repr(C, align(8))]
#[derive(Default)]
struct SignalInfo {
    header: [c_int; 4],
    sender: c_int,
    rest: [c_int; 27],
}

unsafe extern "C" {
    fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    fn sigwaitinfo(set: *const SignalSet, info: *mut SignalInfo) -> c_int;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn setsid() -> c_int;
}

fn mask(set: &SignalSet) {
    // SAFETY: the set is as large as the C library's, and the old mask is not asked for.
    unsafe { sigprocmask(SIG_SETMASK, set, ptr::null_mut()) };
}

/// Holds every signal for [`next`]. Threads started later inherit this.
pub fn hold_all() {
    mask(&EVERY_SIGNAL);
}

/// Gives the command its signals back, and a session of its own so that `kill 0` spares the init.
pub fn release_for(command: &mut Command) {
    let prepare = || {
        mask(&NO_SIGNAL);
        setsid();
        Ok(())
    };
    // SAFETY: both calls are safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

pub struct Signal {
    pub number: c_int,
    pub from_outside: bool,
}

pub fn next() -> Signal {
    loop {
        let mut info = SignalInfo::default();
        // SAFETY: both structures have the size and alignment of the C library's.
        let number = unsafe { sigwaitinfo(&EVERY_SIGNAL, &mut info) };
        if number > 0 {
            // A sender in another PID namespace has no id in this one.
            return Signal { number, from_outside: info.sender == 0 };
        }
    }
}

/// A process that has already gone needs no signal, so failure means nothing here.
pub fn send(pid: u32, signal: c_int) {
    kill(pid.cast_signed(), signal);
}

/// To every other process in the container.
pub fn broadcast(signal: c_int) {
    kill(-1, signal);
}

pub enum Reaped {
    Child(u32, ExitStatus),
    NoneReady,
    NoneLeft,
}

pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    match unsafe { waitpid(-1, &mut status, WNOHANG) } {
        0 => Reaped::NoneReady,
        pid if pid > 0 => Reaped::Child(pid.cast_unsigned(), ExitStatus::from_raw(status)),
        _ => Reaped::NoneLeft,
    }
}
