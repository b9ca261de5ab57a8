//! The agent's state directory. Everything here blocks, so callers use [`crate::off_thread`].
//!
//! ```text
//! credential.json, cluster who this agent is, and whose
//! lock                    held by the agent that runs
//! init-CHECKSUM           PID 1 for containers
//! attempts/ID/log/        the job's to write; kept until the coordinator has stored it
//! attempts/ID/log-limit   the size at which that log wraps
//! attempts/ID/scratch/    its workspace, /tmp, scratch space, spare home, and the init's socket
//! attempts/ID/to-save     what to send to the store when it has ended
//! attempts/ID/used        what it has used so far
//! attempts/ID/excess      the GPU memory for which it was stopped
//! attempts/ID/scripts     what the admin's scripts are told, until the second has run
//! incidents               what has happened to GPUs, until the coordinator has it
//! failed-gpus             the GPUs that have failed `remuda node test`, until they pass
//! shm/JOB-ROUND           a tmpfs: the /dev/shm of a gang's tasks
//! cache/                  chunks and downloads
//! pulled-images/ID        when an image that remuda has pulled was last used
//! private-images/ID/USER  who has shown that they may pull an image that was pulled with a login
//! unsaved/JOB-TASK/       a workspace whose results are not all in the store
//! pins/ID/N               its mounts; apart, so that no recursive delete ever enters one
//! ```

mod attempt;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use remuda_client::files::private_directory;
use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, ClusterId, UserName},
        units::Bytes,
    },
    job::bundle::Digest,
};

pub(crate) use remuda_client::files::{if_present, replace};

pub(crate) use self::attempt::{AttemptDirectory, REMAINING, WARNING};

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

pub(crate) const PULLED_IMAGES: &str = "pulled-images";
pub(crate) const CLUSTER: &str = "cluster";
pub(crate) const LOCK: &str = "lock";
pub(crate) const UNSAVED: &str = "unsaved";

pub(crate) struct Store {
    pub root: PathBuf,
    pub init: PathBuf,
    /// Only one agent at a time can have this value, since it names the lock.
    pub boot: String,
    _lock: File,
}

pub(crate) fn free_space(directory: &Path) -> io::Result<Bytes> {
    let disk = nix::sys::statvfs::statvfs(directory)?;
    Ok(Bytes(disk.blocks_available().saturating_mul(disk.fragment_size())))
}

/// Of a directory that a job has had.
pub(crate) fn remove_tree(directory: &Path) -> io::Result<()> {
    // Root is not held up by the read-only directories that Go and others leave.
    if !nix::unistd::geteuid().is_root() && directory.exists() {
        Command::new("chmod").args(["-fR", "u+rwX"]).arg(directory).status()?;
    }
    if_present(fs::remove_dir_all(directory)).map(drop)
}

/// Makes a file, whole or not at all, unless it is already there.
fn keep(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    if path.try_exists()? { Ok(()) } else { replace(path, content, mode) }
}

/// The file is named for its content, so an upgrade never changes it under a running container.
pub(crate) fn install_init(directory: &Path) -> io::Result<PathBuf> {
    let init = directory.join(format!("init-{:08x}", crc32fast::hash(INIT)));
    keep(&init, INIT, 0o555)?;
    Ok(init)
}

impl Store {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        for directory in ["attempts", "cache", "pins", "private-images", PULLED_IMAGES, UNSAVED] {
            private_directory(root).and_then(|()| private_directory(&root.join(directory)))?;
        }
        let root = root.canonicalize()?;
        let lock = File::create(root.join(LOCK))?;
        lock.try_lock().context("another agent is using it")?;
        let init = install_init(&root)?;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let facts = lock.metadata()?;
        let place = format!(
            "{boot_id} {} {} {}",
            facts.dev(),
            facts.ino(),
            gethostname::gethostname().display()
        );
        let boot = Digest::of(place.as_bytes()).to_string()[..16].to_owned();
        Ok(Self { root, init, boot, _lock: lock })
    }

    /// Job ids start again in a new cluster, so its attempts would be mistaken for these.
    pub fn belong_to(&self, cluster: &ClusterId) -> anyhow::Result<()> {
        let path = self.root.join(CLUSTER);
        keep(&path, cluster.as_str().as_bytes(), 0o600)?;
        let own = fs::read_to_string(path)?;
        if own != cluster.as_str() {
            let fault = format!("this node belongs to cluster {own}, and found cluster {cluster}");
            let hint = format!(
                "to move it, remove the containers labelled remuda.cluster={own}, then {}",
                self.root.display()
            );
            return Err(UserError::new(fault).hint(hint).into());
        }
        Ok(())
    }

    /// Whether a user may run an image that is here without pulling it.
    pub fn may_use_image(&self, id: &str, user: &UserName) -> io::Result<bool> {
        let allowed = self.root.join("private-images").join(id);
        Ok(!allowed.try_exists()? || allowed.join(user.as_str()).try_exists()?)
    }

    pub fn note_pull(&self, id: &str, user: &UserName, had_login: bool) -> io::Result<()> {
        let allowed = self.root.join("private-images").join(id);
        if had_login {
            fs::create_dir_all(allowed.join(user.as_str()))
        } else {
            if_present(fs::remove_dir_all(allowed)).map(drop)
        }
    }

    /// Mounts that were slow to answer may have been pinned after their attempt had gone.
    pub fn attempts(&self) -> io::Result<BTreeSet<AttemptId>> {
        let entries =
            fs::read_dir(self.root.join("attempts"))?.chain(fs::read_dir(self.root.join("pins"))?);
        let ids = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().parse().ok()));
        ids.filter_map(Result::transpose).collect()
    }

    pub fn attempt(&self, id: AttemptId) -> AttemptDirectory {
        let own = |kind: &str| self.root.join(kind).join(id.to_string());
        // One for each task, so that one that is preempted often does not fill the disk.
        let unsaved = self.root.join(UNSAVED).join(format!("{}-{}", id.job, id.task));
        AttemptDirectory { root: own("attempts"), pins: own("pins"), unsaved, id }
    }
}
