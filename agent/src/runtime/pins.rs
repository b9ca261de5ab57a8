//! Pins. A pin is a bind mount of something that a job's user has opened. The user cannot change where
//! a pin leads, so it is safe to give its path to the container runtime. Everything here blocks.
//!
//! A recursive delete that entered a pin would destroy the user's data. So an attempt's pins are mounted
//! below the procfs directory of a thread that exists only for them:
//!
//! ```text
//! /run/remuda-pins/proc/THREAD/task/RANDOM/N
//! ```
//!
//! - procfs resolves a thread's id, but lists only processes. So no walk of a tree finds a pin.
//! - The kernel unmounts everything below that directory when the thread ends. So no pin outlives the
//!   agent, however the agent dies.
//!
//! The thread ends once the container has started, and has its own copy of each mount.
//!
//! The procfs is remuda's own. While anything is mounted inside the only one, the kernel lets no user
//! namespace on the node mount another, which would break rootless containers.

use std::{
    convert::Infallible,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, mpsc},
    thread,
};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::statfs::{PROC_SUPER_MAGIC, statfs},
};
use remuda_client::{
    files::{if_present, private_directory},
    lock,
};
use remuda_wire::setup::READ_ONLY;
use rustix::{
    fs::CWD,
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};

use crate::user::path_of;

const ROOT: &str = "/run/remuda-pins";
const PROCFS: &str = "/run/remuda-pins/proc";
const NONE: Option<&str> = None;

/// Mounts the procfs that all agents on this machine share, unless it is there.
fn mount_procfs() -> io::Result<()> {
    private_directory(Path::new(ROOT))?;
    // A second mount would cover the pins of whoever made the first.
    let root = File::open(ROOT)?;
    root.lock()?;
    fs::create_dir_all(PROCFS)?;
    if statfs(PROCFS)?.filesystem_type() != PROC_SUPER_MAGIC {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("proc"), PROCFS, Some("proc"), flags, NONE)?;
    }
    root.unlock()
}

/// Removes what pins leave on the machine, which is that procfs.
pub fn unmount_procfs() -> io::Result<()> {
    match umount2(PROCFS, MntFlags::MNT_DETACH) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => {}
        Err(error) => return Err(error.into()),
    }
    if_present(fs::remove_dir(PROCFS))?;
    if_present(fs::remove_dir(ROOT)).map(drop)
}

/// The directory of one attempt's pins.
struct PinDirectory {
    path: PathBuf,
    count: usize,
    /// The thread ends when this is dropped.
    _keeps_thread: mpsc::Sender<Infallible>,
}

impl PinDirectory {
    fn create() -> io::Result<Self> {
        mount_procfs()?;
        let (keeps_thread, dropped) = mpsc::channel();
        let (id_sender, id) = mpsc::channel();
        thread::Builder::new().name("pins".to_owned()).spawn(move || {
            if id_sender.send(nix::unistd::gettid()).is_ok() {
                let Err(_pins_are_dropped) = dropped.recv();
            }
        })?;
        let id = id.recv().map_err(io::Error::other)?;
        let anchor = Path::new(PROCFS).join(format!("{id}/task"));
        mount(Some("pins"), &anchor, Some("tmpfs"), MsFlags::empty(), Some("mode=700"))?;
        // Thread ids are reused. A start that the runtime carries out late must not find other pins.
        let path = anchor.join(uuid::Uuid::new_v4().simple().to_string());
        fs::create_dir(&path)?;
        Ok(Self { path, count: 0, _keeps_thread: keeps_thread })
    }
}

/// One attempt's pins. Dropping this unmounts them. It costs nothing until the first pin is added.
#[derive(Default)]
pub struct Pins(Mutex<Option<PinDirectory>>);

impl Pins {
    fn new_mount_point(&self, handle: &File) -> io::Result<PathBuf> {
        let mut slot = lock(&self.0);
        let directory = match &mut *slot {
            Some(directory) => directory,
            empty => empty.insert(PinDirectory::create()?),
        };
        directory.count += 1;
        let pin = directory.path.join(directory.count.to_string());
        if handle.metadata()?.is_dir() {
            fs::create_dir(&pin)?;
        } else {
            File::create_new(&pin)?;
        }
        Ok(pin)
    }

    /// Pins an open file or directory with the mounts below it, and returns the pin's path.
    pub fn add(&self, handle: &File) -> io::Result<PathBuf> {
        let pin = self.new_mount_point(handle)?;
        mount(Some(&path_of(handle)), &pin, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
        // From here on, no mount or unmount passes between the pin and the original.
        mount(NONE, &pin, NONE, MsFlags::MS_PRIVATE | MsFlags::MS_REC, NONE)?;
        Ok(pin)
    }

    /// Like [`Self::add`], but the pin and every mount below it are read-only. Returns `None` if the
    /// kernel cannot do that, as before Linux 5.12.
    pub fn add_read_only(&self, handle: &File, init: &Path) -> io::Result<Option<PathBuf>> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH
            | OpenTreeFlags::AT_RECURSIVE;
        let tree = match open_tree(handle, "", flags) {
            Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) => return Ok(None),
            other => other?,
        };
        // Neither nix nor rustix has `mount_setattr`, so the init makes that call.
        let output =
            Command::new(init).arg(READ_ONLY).env_clear().stdin(tree.try_clone()?).output()?;
        if !output.status.success() {
            let error = String::from_utf8_lossy(&output.stderr);
            tracing::debug!("cannot make a tree of mounts read-only at once: {}", error.trim());
            return Ok(None);
        }
        let pin = self.new_mount_point(handle)?;
        move_mount(&tree, "", CWD, &pin, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(Some(pin))
    }
}
