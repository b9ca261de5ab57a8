//! The agent's state directory. Everything here blocks, so callers use [`crate::base::off_thread`].
//!
//! ```text
//! credential.json         this agent's name and keys
//! cluster                 the id of the cluster that the node belongs to
//! last-set                which desired set the agent had last
//! lock                    held by the agent that runs
//! init-CHECKSUM           PID 1 for containers
//! attempts/ID/log/        written by the job; kept until the coordinator has stored it
//! attempts/ID/log-limit   the size at which that log wraps
//! attempts/ID/scratch/    the workspace, /tmp, scratch space, spare home, and the init's socket
//! attempts/ID/baseline    the files that were there before the command started
//! attempts/ID/to-save     what to upload when the attempt has ended
//! attempts/ID/fence/      the attempt's lease, and where its init looks for its mark
//! attempts/ID/used        the resources that the attempt has used so far
//! attempts/ID/excess      the GPU memory for which the attempt was stopped
//! attempts/ID/disk-share  what the attempt's share of the disk is worked out from
//! attempts/ID/disk-excess the use of the disk for which the attempt was stopped
//! attempts/ID/cgroup      where the attempt's processes can be frozen
//! attempts/ID/scripts     the variables for the admin's scripts, until the second script has run
//! incidents               GPU faults that the coordinator has yet to journal
//! failed-gpus             the GPUs that have failed `remuda node test`, until they pass
//! shm/JOB-ROUND           a tmpfs: the /dev/shm of a gang's tasks
//! cache/                  chunks and downloads
//! pulled-images/ID        when an image that remuda has pulled was last used
//! private-images/ID/USER  who has shown that they may pull an image that was pulled with a login
//! unsaved/JOB-TASK/       a workspace whose results are not all in the store, with its record
//! ```
//!
//! No directory of a user's may ever be mounted here, because an admin may delete all of this.

mod attempt;
mod images;
mod last_set;
pub mod old_pins;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;
pub use remuda_bundles::tree::remove as remove_tree;
use remuda_client::files::{if_present, private_directory, replace};
use remuda_common::{
    base::{
        error::UserError,
        ids::{AttemptId, ClusterId},
        units::Bytes,
    },
    job::bundle::Digest,
};

pub use self::{
    attempt::{AttemptDirectory, REMAINING_FILE, WARNING_FILE},
    images::ImageRecords,
};

const INIT_PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

const PRIVATE_IMAGES: &str = "private-images";
const PULLED_IMAGES: &str = "pulled-images";
const LOCK: &str = "lock";
pub const ATTEMPTS: &str = "attempts";
pub const BASELINE: &str = "baseline";
pub const CACHE: &str = "cache";
pub const CLUSTER: &str = "cluster";
pub const SHARED_MEMORY: &str = "shm";
pub const UNSAVED: &str = "unsaved";

/// The state directory, locked for this agent.
pub struct StateDir {
    pub root: PathBuf,
    /// The init program, which every container mounts.
    pub init: PathBuf,
    /// Identifies this boot of the machine and the lock file, so only one agent at a time can have it.
    pub boot_id: String,
    _lock: File,
}

/// Whether an agent holds the lock of this state directory.
pub fn is_running(state_dir: &Path) -> bool {
    File::open(state_dir.join(LOCK)).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// The free space on the disk that holds a directory.
pub fn free_space(directory: &Path) -> io::Result<Bytes> {
    let disk = nix::sys::statvfs::statvfs(directory)?;
    Ok(Bytes(disk.blocks_available().saturating_mul(disk.fragment_size())))
}

/// The entries of a directory, each with the time of its last change, oldest first.
pub fn entries_by_age(directory: &Path) -> io::Result<BTreeSet<(SystemTime, PathBuf)>> {
    let mut entries = BTreeSet::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        // An entry may be removed while the directory is read.
        if let Some(metadata) = if_present(entry.metadata())? {
            entries.insert((metadata.modified()?, entry.path()));
        }
    }
    Ok(entries)
}

/// Writes a file atomically, unless it already exists.
fn write_if_absent(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    if path.try_exists()? { Ok(()) } else { replace(path, content, mode) }
}

/// Writes the init program into a directory. The file is named for its content, so an upgrade never
/// changes it under a running container.
pub fn install_init(directory: &Path) -> io::Result<PathBuf> {
    let init = directory.join(format!("init-{:08x}", crc32fast::hash(INIT_PROGRAM)));
    write_if_absent(&init, INIT_PROGRAM, 0o555)?;
    Ok(init)
}

fn boot_id(lock: &File) -> io::Result<String> {
    let kernel_boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let lock = lock.metadata()?;
    let hostname = gethostname::gethostname();
    let identity = format!("{kernel_boot_id} {} {} {}", lock.dev(), lock.ino(), hostname.display());
    Ok(Digest::of(identity.as_bytes()).to_string()[..16].to_owned())
}

impl StateDir {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        private_directory(root)?;
        for directory in [ATTEMPTS, CACHE, PRIVATE_IMAGES, PULLED_IMAGES, UNSAVED] {
            private_directory(&root.join(directory))?;
        }
        let root = root.canonicalize()?;
        let lock = File::create(root.join(LOCK))?;
        lock.try_lock().context("another agent is using it")?;
        if let Err(error) = old_pins::remove(&root) {
            tracing::error!("{}/pins may lead to users' data: {error}", root.display());
        }
        let init = install_init(&root)?;
        Ok(Self { root, init, boot_id: boot_id(&lock)?, _lock: lock })
    }

    /// Records the node's cluster the first time, and afterwards refuses any other. Job ids start
    /// again in a new cluster, so its attempts would be mistaken for those in this directory.
    pub fn bind_to_cluster(&self, cluster: &ClusterId) -> anyhow::Result<()> {
        let path = self.root.join(CLUSTER);
        write_if_absent(&path, cluster.as_str().as_bytes(), 0o600)?;
        let recorded = fs::read_to_string(path)?;
        if recorded != cluster.as_str() {
            let message =
                format!("this node belongs to cluster {recorded}, and found cluster {cluster}");
            let hint = format!(
                "to move it, remove the containers labelled remuda.cluster={recorded}, then {}",
                self.root.display()
            );
            return Err(UserError::new(message).hint(hint).into());
        }
        Ok(())
    }

    /// The attempts that have left anything here.
    pub fn attempts(&self) -> io::Result<BTreeSet<AttemptId>> {
        let mut ids = BTreeSet::new();
        for entry in fs::read_dir(self.root.join(ATTEMPTS))? {
            if let Ok(id) = entry?.file_name().to_string_lossy().parse() {
                ids.insert(id);
            }
        }
        Ok(ids)
    }

    pub fn attempt(&self, id: AttemptId) -> AttemptDirectory {
        AttemptDirectory {
            id,
            root: self.root.join(ATTEMPTS).join(id.to_string()),
            // One for each task and not for each attempt, or frequent preemption would fill the disk.
            unsaved: self.root.join(UNSAVED).join(format!("{}-{}", id.job, id.task)),
        }
    }

    pub fn images(&self) -> ImageRecords {
        image_records(&self.root)
    }
}

/// The records of images in a state directory, which need not be locked.
pub fn image_records(state_dir: &Path) -> ImageRecords {
    ImageRecords { pulled: state_dir.join(PULLED_IMAGES), private: state_dir.join(PRIVATE_IMAGES) }
}
