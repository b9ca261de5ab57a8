//! The agent's state folder. Everything here blocks, so callers use [`crate::off_thread`].
//!
//! ```text
//! install, cluster        who this agent is, and whose
//! init-CHECKSUM           PID 1 for containers
//! attempts/ID/log/        the job's to write; kept until the coordinator has stored it
//! attempts/ID/scratch/    its /tmp, spare home, passwd and group
//! pins/ID/N               its mounts; apart, so that no recursive delete ever enters one
//! ```

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use nix::fcntl::OFlag;
use remuda_common::{
    ids::{AttemptId, ClusterId},
    mistake::Mistake,
    spec::Identity,
    units::Bytes,
};
use remuda_init::{frame::Frames, reader::Reader};

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// Both are in an attempt's log folder, which is the job's to write, and so trusted in nothing.
pub(crate) const WARNING: &str = "warning";
pub(crate) const REMAINING: &str = "remaining";

fn open_untrusted(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits())
        .open(path)
}

pub(crate) struct Store {
    pub root: PathBuf,
    pub init: PathBuf,
    pub install: String,
    _lock: File,
}

/// Treats a file that is not there as no value.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Makes a file, whole or not at all, unless it is already there.
fn keep(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    if path.try_exists()? {
        return Ok(());
    }
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

impl Store {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        for folder in ["attempts", "pins"] {
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(folder))?;
        }
        let root = root.canonicalize()?;
        let lock = File::create(root.join("lock"))?;
        lock.try_lock().context("another agent is using it")?;
        // Named for its content, so an upgrade never changes the file under a running container.
        let init = root.join(format!("init-{:08x}", crc32fast::hash(INIT)));
        keep(&init, INIT, 0o555)?;
        keep(&root.join("install"), uuid::Uuid::new_v4().to_string().as_bytes(), 0o600)?;
        let install = fs::read_to_string(root.join("install"))?;
        Ok(Self { root, init, install, _lock: lock })
    }

    /// Job ids start again in a new cluster, so its attempts would be mistaken for these.
    pub fn belong_to(&self, cluster: &ClusterId) -> anyhow::Result<()> {
        let path = self.root.join("cluster");
        keep(&path, cluster.as_str().as_bytes(), 0o600)?;
        let own = fs::read_to_string(path)?;
        if own != cluster.as_str() {
            let fault = format!("this node belongs to cluster {own}, and found cluster {cluster}");
            let hint = format!(
                "to move it, remove the containers labelled remuda.cluster={own}, then {}",
                self.root.display()
            );
            return Err(Mistake::new(fault).hint(hint).into());
        }
        Ok(())
    }

    pub fn free_space(&self) -> io::Result<Bytes> {
        let disk = nix::sys::statvfs::statvfs(&self.root)?;
        Ok(Bytes(disk.blocks_available().saturating_mul(disk.fragment_size())))
    }

    pub fn attempts(&self) -> io::Result<Vec<AttemptId>> {
        let entries = fs::read_dir(self.root.join("attempts"))?;
        let ids = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().parse().ok()));
        ids.filter_map(Result::transpose).collect()
    }

    pub fn attempt(&self, id: AttemptId) -> AttemptFolder {
        let own = |kind: &str| self.root.join(kind).join(id.to_string());
        AttemptFolder { root: own("attempts"), pins: own("pins") }
    }
}

#[derive(Clone)]
pub(crate) struct AttemptFolder {
    root: PathBuf,
    pub pins: PathBuf,
}

impl AttemptFolder {
    pub fn log(&self) -> PathBuf {
        self.root.join("log")
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.root.join("scratch").join(name)
    }

    pub fn create(&self, user: &Identity, log_limit: Bytes) -> io::Result<()> {
        for folder in [self.log(), self.scratch("home"), self.scratch("tmp")] {
            fs::create_dir_all(&folder)?;
            if nix::unistd::geteuid().is_root() {
                chown(folder, Some(user.uid), Some(user.gid))?;
            }
        }
        fs::set_permissions(self.scratch("tmp"), Permissions::from_mode(0o1777))?;
        fs::write(self.root.join("log-limit"), log_limit.0.to_string())
    }

    pub fn write_scratch(&self, name: &str, content: &str) -> io::Result<()> {
        fs::write(self.scratch(name), content)?;
        fs::set_permissions(self.scratch(name), Permissions::from_mode(0o644))
    }

    /// Anything that is there already stays, so no link is followed.
    pub fn write_warning(&self, text: &str) -> io::Result<()> {
        match File::create_new(self.log().join(WARNING)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => {
                let mut file = made?;
                file.write_all(text.as_bytes())?;
                file.set_permissions(Permissions::from_mode(0o644))
            }
        }
    }

    /// None unless the task has written a number there.
    pub fn remaining_work(&self) -> Option<f64> {
        let text =
            io::read_to_string(open_untrusted(&self.log().join(REMAINING)).ok()?.take(64)).ok()?;
        text.trim().parse().ok().filter(|left: &f64| left.is_finite() && *left >= 0.0)
    }

    pub fn log_reader(&self) -> io::Result<Option<Reader>> {
        let limit = if_present(fs::read_to_string(self.root.join("log-limit")))?;
        let limit = limit.and_then(|limit| limit.parse().ok());
        Ok(limit.map(|limit| Reader::new(self.log(), limit, open_untrusted)))
    }

    pub fn log_bytes(&self) -> io::Result<Bytes> {
        let end = self.log_reader()?.map(|mut reader| if_present(reader.end())).transpose()?;
        Ok(Bytes(end.flatten().unwrap_or(0)))
    }

    pub fn first_words(&self) -> io::Result<String> {
        let read = self.log_reader()?.map(|mut reader| reader.read(0, 0)).transpose()?;
        let frames = read.unwrap_or_default().0;
        Ok(Frames(&frames).map(|frame| String::from_utf8_lossy(frame.bytes)).collect())
    }

    /// Removes all but the log.
    pub fn clear(&self) -> io::Result<()> {
        crate::mounts::unpin_all(&self.pins)?;
        let scratch = self.root.join("scratch");
        // Root is not held up by the read-only folders that Go and others leave.
        if !nix::unistd::geteuid().is_root() && scratch.exists() {
            Command::new("chmod").args(["-fR", "u+rwX"]).arg(&scratch).status()?;
        }
        if_present(fs::remove_dir_all(scratch)).map(drop)
    }

    pub fn remove(&self) -> io::Result<()> {
        if_present(fs::remove_dir_all(&self.root)).map(drop)
    }
}
