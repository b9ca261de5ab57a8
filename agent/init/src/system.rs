//! The calls into the C library that an init needs and that Rust's standard library lacks.
//!
//! They are declared by hand, because the init is built without Cargo and cannot use `libc`.

#![allow(unsafe_code)]

// The constants and structures below are those of the kernel's generic 64-bit interface. PowerPC has
// other ioctl numbers, and MIPS and SPARC also have other signal numbers, flags and limits.
#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    any(
        target_arch = "x86_64",
        target_arch = "aarch64",
        target_arch = "riscv64",
        target_arch = "loongarch64",
        target_arch = "s390x",
    ),
)))]
compile_error!(
    "remuda's init supports only 64-bit Linux on x86-64, ARM64, RISC-V, LoongArch and s390x"
);

use std::{
    ffi::{CString, c_char, c_int, c_long, c_short, c_uint, c_ulong},
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::{
            ffi::OsStrExt,
            fs::OpenOptionsExt,
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::Path,
    process::{Command, ExitStatus},
    ptr,
};

use remuda_wire::{session::Size, setup::Limits};

pub const SIGHUP: c_int = 1;
pub const SIGKILL: c_int = 9;
pub const SIGPIPE: c_int = 13;
pub const SIGTERM: c_int = 15;
pub const SIGCHLD: c_int = 17;
pub const SIGCONT: c_int = 18;
pub const SIGSTOP: c_int = 19;

const AT_FDCWD: c_int = -100;
const AT_STATX_FORCE_SYNC: c_int = 0x2000;
const STATX_BASIC_STATS: c_uint = 0x7FF;
const O_NOCTTY: c_int = 0o400;
const POLLIN: c_short = 1;
const TIOCSCTTY: c_ulong = 0x540E;
const TIOCSWINSZ: c_ulong = 0x5414;
const TIOCGPTN: c_ulong = 0x8004_5430;
const SIG_SETMASK: c_int = 2;
const WNOHANG: c_int = 1;
const RLIMIT_NOFILE: c_int = 7;
const RLIMIT_COUNT: c_int = 16;
const MAX_OPEN_FILES: u64 = 1 << 20;
/// Makes the kernel kill any of the job's processes before the init, which records why the task ended.
const OOM_SCORE_OF_A_JOB: &str = "500";

/// `sigset_t`.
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

/// `struct pollfd`.
#[repr(C)]
struct Poll {
    descriptor: c_int,
    wanted: c_short,
    found: c_short,
}

/// `struct statvfs` on 64-bit Linux.
#[repr(C)]
#[derive(Default)]
struct FileSystemInfo {
    block_size: u64,
    fragment_size: u64,
    fragments: u64,
    free_fragments: u64,
    available_fragments: u64,
    rest: [u64; 11],
}

unsafe extern "C" {
    fn statvfs(path: *const c_char, info: *mut FileSystemInfo) -> c_int;
    fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
    fn poll(all: *mut Poll, count: c_ulong, milliseconds: c_int) -> c_int;
    safe fn unlockpt(descriptor: c_int) -> c_int;
    fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    fn sigwaitinfo(set: *const SignalSet, info: *mut SignalInfo) -> c_int;
    fn statx(
        directory: c_int,
        path: *const c_char,
        flags: c_int,
        mask: c_uint,
        found: *mut [u64; 32],
    ) -> c_int;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn setsid() -> c_int;
    safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    safe fn umask(mask: u32) -> u32;
    safe fn getrlimit(resource: c_int, limits: &mut [u64; 2]) -> c_int;
    safe fn setrlimit(resource: c_int, limits: &[u64; 2]) -> c_int;
}

fn set_signal_mask(set: &SignalSet) {
    // SAFETY: the set is as large as the C library's, and the old mask is not asked for.
    unsafe { sigprocmask(SIG_SETMASK, set, ptr::null_mut()) };
}

/// The size of a file system, and how much of it a user may still fill, in bytes.
pub struct DiskSpace {
    pub size: u64,
    pub free: u64,
}

pub fn disk_space(path: &Path) -> io::Result<DiskSpace> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut info = FileSystemInfo::default();
    // SAFETY: the path ends with a NUL, and `info` is at least as large as the C library's structure.
    checked(unsafe { statvfs(path.as_ptr(), &mut info) })?;
    Ok(DiskSpace {
        size: info.fragments.saturating_mul(info.fragment_size),
        free: info.available_fragments.saturating_mul(info.fragment_size),
    })
}

/// Raises the soft limit on open files. Docker 29 sets it to 1,024, which data loaders soon use up.
pub fn raise_open_file_limit() -> io::Result<()> {
    let mut limits = [0; 2];
    checked(getrlimit(RLIMIT_NOFILE, &mut limits))?;
    let [soft, hard] = limits;
    checked(setrlimit(RLIMIT_NOFILE, &[soft.max(hard.min(MAX_OPEN_FILES)), hard]))
}

pub fn set_umask(mask: u32) {
    umask(mask);
}

/// This process's umask and soft limits. Reading the umask briefly changes it, so no other thread
/// may be creating files.
pub fn current_limits() -> Limits {
    let mask = umask(0);
    umask(mask);
    let soft = (0..RLIMIT_COUNT).filter_map(|resource| {
        let mut limits = [0; 2];
        (getrlimit(resource, &mut limits) == 0).then_some((resource, limits[0]))
    });
    Limits { umask: Some(mask), soft: soft.collect() }
}

/// Sets the umask and the soft limits. Each soft limit is capped at the node's hard limit.
fn apply_limits(wanted: &Limits) -> io::Result<()> {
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

/// Blocks every signal, so that [`next_signal`] can take it. Threads started later inherit this.
pub fn block_all_signals() {
    set_signal_mask(&EVERY_SIGNAL);
}

/// Makes a command start with its signals unblocked, with these limits, and in a session of its
/// own, so that `kill 0` spares the init.
pub fn prepare_child(command: &mut Command, has_terminal: bool, limits: Limits) {
    let prepare = move || {
        set_signal_mask(&NO_SIGNAL);
        setsid();
        // This fails if the score is higher already, and such a score serves as well.
        let _is_higher = fs::write("/proc/self/oom_score_adj", OOM_SCORE_OF_A_JOB);
        apply_limits(&limits)?;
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
    /// The sender's process id, which is 0 if the sender is outside the container.
    pub sender: c_int,
}

/// Waits for a blocked signal.
pub fn next_signal() -> Signal {
    loop {
        let mut info = SignalInfo::default();
        // SAFETY: both structures have the size and alignment of the C library's.
        let number = unsafe { sigwaitinfo(&EVERY_SIGNAL, &mut info) };
        if number > 0 {
            return Signal { number, sender: info.sender };
        }
    }
}

/// Signals a process. Failure is ignored, because a process that has gone needs no signal.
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

/// Signals every other process in the container.
pub fn broadcast(signal: c_int) {
    kill(-1, signal);
}

pub enum Reaped {
    Child(u32, ExitStatus),
    NoneReady,
    NoneLeft,
}

/// Reaps one child that has ended, without waiting.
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

/// Opens a netlink socket to the kernel's packet filter. Each write and each read is one datagram.
pub fn open_netfilter() -> io::Result<File> {
    const AF_NETLINK: c_int = 16;
    const SOCK_RAW: c_int = 3;
    const NETLINK_NETFILTER: c_int = 12;
    let descriptor = socket(AF_NETLINK, SOCK_RAW, NETLINK_NETFILTER);
    checked(descriptor)?;
    // SAFETY: the descriptor is open, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

/// Makes a mount and all the mounts below it read-only and private. This needs Linux 5.12.
pub fn make_mounts_read_only(tree: &impl AsRawFd) -> io::Result<()> {
    const SYS_MOUNT_SETATTR: c_long = 442;
    const AT_EMPTY_PATH: c_long = 0x1000;
    const AT_RECURSIVE: c_long = 0x8000;
    const MOUNT_ATTR_RDONLY: u64 = 1;
    const MS_PRIVATE: u64 = 1 << 18;
    // `struct mount_attr`: the flags to set, the flags to clear, the propagation, and a user namespace.
    let attributes = [MOUNT_ATTR_RDONLY, 0, MS_PRIVATE, 0];
    // SAFETY: the kernel only reads the path and the attributes, which are as large as is stated.
    let result = unsafe {
        syscall(
            SYS_MOUNT_SETATTR,
            c_long::from(tree.as_raw_fd()),
            c"".as_ptr(),
            AT_EMPTY_PATH | AT_RECURSIVE,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    };
    checked(result as c_int)
}

/// Asks a network file system's server for a path's attributes, whatever the kernel has cached.
pub fn refresh_attributes(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut found = [0; 32];
    // SAFETY: the path ends with a NUL, and `found` has the size and alignment of `struct statx`.
    checked(unsafe {
        statx(AT_FDCWD, path.as_ptr(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &raw mut found)
    })
}

/// Opens a pseudo-terminal, and returns its master and its slave.
pub fn open_terminal(size: Size) -> io::Result<(File, File)> {
    let open =
        |path: &str| File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path);
    let master = open("/dev/ptmx")?;
    let mut number = 0u32;
    checked(unlockpt(master.as_raw_fd()))?;
    // SAFETY: this request writes one 32-bit number.
    checked(unsafe { ioctl(master.as_raw_fd(), TIOCGPTN, &raw mut number) })?;
    resize(&master, size)?;
    Ok((master, open(&format!("/dev/pts/{number}"))?))
}

pub fn resize(terminal: &File, size: Size) -> io::Result<()> {
    let window = [size.rows, size.columns, 0, 0];
    // SAFETY: this request reads four 16-bit numbers.
    checked(unsafe { ioctl(terminal.as_raw_fd(), TIOCSWINSZ, window.as_ptr()) })
}

/// Waits up to this long until a read would not block, and returns whether that is so.
pub fn is_readable(file: &File, milliseconds: c_int) -> bool {
    let mut request = Poll { descriptor: file.as_raw_fd(), wanted: POLLIN, found: 0 };
    // SAFETY: the structure is laid out as the C library's, and there is one of it.
    unsafe { poll(&mut request, 1, milliseconds) != 0 }
}
