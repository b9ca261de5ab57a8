//! The few calls into the C library that an init needs and Rust's own library lacks.

#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_short, c_ulong},
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            fs::OpenOptionsExt,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Command, ExitStatus},
    ptr,
};

use remuda_wire::{session::Size, setup::Limits};

pub const SIGHUP: c_int = 1;
pub const SIGKILL: c_int = 9;
pub const SIGPIPE: c_int = 13;
pub const SIGTERM: c_int = 15;
pub const SIGCHLD: c_int = 17;

const O_NOCTTY: c_int = 0o400;
const POLLIN: c_short = 1;
const TIOCSCTTY: c_ulong = 0x540E;
const TIOCSWINSZ: c_ulong = 0x5414;
const TIOCGPTN: c_ulong = 0x8004_5430;
const SIG_SETMASK: c_int = 2;
const WNOHANG: c_int = 1;
const RLIMIT_NOFILE: c_int = 7;
const RLIMIT_COUNT: c_int = 16;
const MANY_FILES: u64 = 1 << 20;
/// Makes the kernel kill any of the job's processes before the init, which records why the task ended.
const OOM_SCORE_OF_A_JOB: &str = "500";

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

#[repr(C)]
struct Poll {
    descriptor: c_int,
    wanted: c_short,
    found: c_short,
}

unsafe extern "C" {
    fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
    fn poll(all: *mut Poll, count: c_ulong, milliseconds: c_int) -> c_int;
    safe fn unlockpt(descriptor: c_int) -> c_int;
    fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    fn sigwaitinfo(set: *const SignalSet, info: *mut SignalInfo) -> c_int;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn setsid() -> c_int;
    safe fn umask(mask: u32) -> u32;
    safe fn getrlimit(resource: c_int, limits: &mut [u64; 2]) -> c_int;
    safe fn setrlimit(resource: c_int, limits: &[u64; 2]) -> c_int;
}

fn mask(set: &SignalSet) {
    // SAFETY: the set is as large as the C library's, and the old mask is not asked for.
    unsafe { sigprocmask(SIG_SETMASK, set, ptr::null_mut()) };
}

/// Docker 29 allows 1,024 open files at first, which data loaders soon use up.
pub fn allow_many_files() -> io::Result<()> {
    let mut limits = [0; 2];
    checked(getrlimit(RLIMIT_NOFILE, &mut limits))?;
    let [soft, hard] = limits;
    checked(setrlimit(RLIMIT_NOFILE, &[soft.max(hard.min(MANY_FILES)), hard]))
}

pub fn set_umask(mask: u32) {
    umask(mask);
}

/// This process's own. Call it before any other thread makes files.
pub fn current_limits() -> Limits {
    let mask = umask(0);
    umask(mask);
    let soft = (0..RLIMIT_COUNT).filter_map(|resource| {
        let mut limits = [0; 2];
        (getrlimit(resource, &mut limits) == 0).then_some((resource, limits[0]))
    });
    Limits { umask: Some(mask), soft: soft.collect() }
}

/// A soft limit goes as high as the node's hard one at most.
fn apply(wanted: &Limits) -> io::Result<()> {
    if let Some(mask) = wanted.umask {
        umask(mask);
    }
    for &(resource, soft) in &wanted.soft {
        let mut limits = [0; 2];
        checked(getrlimit(resource, &mut limits))?;
        let [_, hard] = limits;
        checked(setrlimit(resource, &[soft.min(hard), hard]))?;
    }
    Ok(())
}

/// Holds every signal for [`next`]. Threads started later inherit this.
pub fn hold_all() {
    mask(&EVERY_SIGNAL);
}

/// Gives the command its signals back, and a session of its own so that `kill 0` spares the init.
pub fn release_for(command: &mut Command, has_terminal: bool, limits: Limits) {
    let prepare = move || {
        mask(&NO_SIGNAL);
        setsid();
        // A score that is higher already cannot be lowered, and serves as well.
        let _is_higher = fs::write("/proc/self/oom_score_adj", OOM_SCORE_OF_A_JOB);
        apply(&limits)?;
        if has_terminal {
            // SAFETY: this request takes a number.
            checked(unsafe { ioctl(0, TIOCSCTTY, 0) })?;
        }
        Ok(())
    };
    // SAFETY: these calls are safe between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

pub struct Signal {
    pub number: c_int,
    /// 0 from outside the container, where a sender has no id of this namespace.
    pub sender: c_int,
}

pub fn next() -> Signal {
    loop {
        let mut info = SignalInfo::default();
        // SAFETY: both structures have the size and alignment of the C library's.
        let number = unsafe { sigwaitinfo(&EVERY_SIGNAL, &mut info) };
        if number > 0 {
            return Signal { number, sender: info.sender };
        }
    }
}

/// A process that has already gone needs no signal, so failure means nothing here.
pub fn send(pid: u32, signal: c_int) {
    kill(pid.cast_signed(), signal);
}

pub fn send_to_group(leader: u32, signal: c_int) {
    kill(-leader.cast_signed(), signal);
}

pub fn send_to_group_or_process(pid: u32, signal: c_int) {
    if kill(-pid.cast_signed(), signal) != 0 {
        send(pid, signal);
    }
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

fn checked(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The init's end of a new terminal, and the command's.
pub fn open_terminal(size: Size) -> io::Result<(File, File)> {
    let open =
        |path: &str| File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path);
    let own = open("/dev/ptmx")?;
    let mut number = 0u32;
    checked(unlockpt(own.as_raw_fd()))?;
    // SAFETY: this request writes one 32-bit number.
    checked(unsafe { ioctl(own.as_raw_fd(), TIOCGPTN, &raw mut number) })?;
    resize(&own, size)?;
    Ok((own, open(&format!("/dev/pts/{number}"))?))
}

pub fn resize(terminal: &File, size: Size) -> io::Result<()> {
    let window = [size.rows, size.columns, 0, 0];
    // SAFETY: this request reads four 16-bit numbers.
    checked(unsafe { ioctl(terminal.as_raw_fd(), TIOCSWINSZ, window.as_ptr()) })
}

/// False if a read would still block after so long.
pub fn is_readable(file: &File, milliseconds: c_int) -> bool {
    let mut one = Poll { descriptor: file.as_raw_fd(), wanted: POLLIN, found: 0 };
    // SAFETY: the structure is laid out as the C library's, and there is one of it.
    unsafe { poll(&mut one, 1, milliseconds) != 0 }
}
