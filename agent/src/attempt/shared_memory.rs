//! The /dev/shm that the tasks of a gang share on this node. NCCL uses NVLink or shared memory only
//! between processes that have the same one.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    unistd::geteuid,
};
use remuda_client::{
    files::{if_present, private_directory},
    lock,
};
use remuda_common::{
    base::{ids::JobId, units::Bytes},
    protocol::agent::Colocated,
};
use tokio::sync::watch;

use crate::{
    base::off_thread,
    state_dir::{SHARED_MEMORY, StateDir, remove_tree},
};

const MIN_SIZE: Bytes = Bytes::mib(64);

/// The size of /dev/shm for tasks that have this much memory.
pub fn size_for(memory: Bytes) -> Bytes {
    memory.share(1, 2).max(MIN_SIZE)
}

/// The shared memory of the node's gangs, with one directory `JOB-ROUND` for each.
pub struct SharedMemory {
    root: PathBuf,
    /// The jobs that have a task here, or are about to. `None` until that is known.
    jobs: watch::Receiver<Option<BTreeSet<JobId>>>,
    /// Held while directories are made or released.
    changing: Mutex<()>,
}

fn is_mounted(directory: &Path) -> io::Result<bool> {
    Ok(directory.metadata()?.dev() != directory.join("..").metadata()?.dev())
}

fn release(directory: &Path) -> io::Result<()> {
    if is_mounted(directory)? {
        umount2(directory, MntFlags::MNT_DETACH)?;
    }
    remove_tree(directory)
}

impl SharedMemory {
    pub fn new(state_dir: &StateDir, jobs: watch::Receiver<Option<BTreeSet<JobId>>>) -> Self {
        // An agent that is not root can mount nothing, so it uses the machine's own /dev/shm.
        let root = if geteuid().is_root() {
            state_dir.root.join(SHARED_MEMORY)
        } else {
            PathBuf::from(format!("/dev/shm/remuda-{}", state_dir.boot_id))
        };
        Self { root, jobs, changing: Mutex::new(()) }
    }

    fn directories(&self) -> io::Result<Vec<(JobId, PathBuf)>> {
        let mut directories = Vec::new();
        for entry in if_present(fs::read_dir(&self.root))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name();
            let job = name.to_str().and_then(|name| name.split('-').next()?.parse().ok());
            if let Some(job) = job {
                directories.push((job, entry.path()));
            }
        }
        Ok(directories)
    }

    /// Makes the gang's directory, unless it exists, and releases those of its earlier rounds.
    /// This blocks.
    pub fn prepare(&self, job: JobId, gang: &Colocated) -> io::Result<PathBuf> {
        let _guard = lock(&self.changing);
        private_directory(&self.root)?;
        if self.root.symlink_metadata()?.uid() != geteuid().as_raw() {
            return Err(io::Error::other(format!("{} is another user's", self.root.display())));
        }
        let directory = self.root.join(format!("{job}-{}", gang.round));
        for (owner, earlier) in self.directories()? {
            if owner == job && earlier != directory {
                release(&earlier)?;
            }
        }
        fs::create_dir_all(&directory)?;
        if geteuid().is_root() && !is_mounted(&directory)? {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            let options = format!("mode=1777,size={}", size_for(gang.memory).0);
            mount(Some("shm"), &directory, Some("tmpfs"), flags, Some(options.as_str()))?;
        }
        Ok(directory)
    }

    /// This blocks.
    fn release_unused(&self) -> io::Result<()> {
        let _guard = lock(&self.changing);
        let Some(jobs) = self.jobs.borrow().clone() else { return Ok(()) };
        for (job, directory) in self.directories()? {
            if !jobs.contains(&job) {
                release(&directory)?;
            }
        }
        Ok(())
    }

    /// Frees each gang's memory when its last task has left the node.
    pub async fn release_when_unused(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut jobs = self.jobs.clone();
        loop {
            jobs.changed().await?;
            let shared_memory = self.clone();
            if let Err(error) = off_thread(move || shared_memory.release_unused()).await {
                tracing::warn!("cannot free a gang's shared memory: {error}");
            }
        }
    }
}
