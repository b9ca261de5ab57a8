//! The agent's state folder. Everything here blocks, so callers use [`crate::off_thread`].
//!
//! ```text
//! credential.json, cluster who this agent is, and whose
//! init-CHECKSUM           PID 1 for containers
//! attempts/ID/log/        the job's to write; kept until the coordinator has stored it
//! attempts/ID/scratch/    its workspace, /tmp, scratch space, spare home, and the init's socket
//! attempts/ID/to-save     what to send to the store when it has ended
//! attempts/ID/used        what it has used so far
//! attempts/ID/excess      the GPU memory for which it was stopped
//! attempts/ID/scripts     what the admin's scripts are told, until the second has run
//! incidents               what has happened to GPUs, until the coordinator has it
//! cache/                  chunks and downloads
//! pulled-images/ID        when an image that remuda has pulled was last used
//! private-images/ID/USER  who has shown that they may pull an image that was pulled with a login
//! unsaved/JOB-TASK/       a workspace whose results are not all in the store
//! pins/ID/N               its mounts; apart, so that no recursive delete ever enters one
//! ```

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use nix::fcntl::OFlag;
use remuda_common::{
    bundle::Digest,
    ids::{AttemptId, ClusterId, UserName},
    mistake::Mistake,
    spec::Identity,
    units::Bytes,
};
use remuda_init::{frame::Frames, reader::Reader, setup::SECRETS, writer};

use remuda_link::files::private_folder;
pub(crate) use remuda_link::files::{if_present, replace};

use crate::meter::Meter;

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// Both are in an attempt's log folder, which is the job's to write, and so trusted in nothing.
pub(crate) const WARNING: &str = "warning";
pub(crate) const REMAINING: &str = "remaining";

pub(crate) const PULLED_IMAGES: &str = "pulled-images";
pub(crate) const LOCK: &str = "lock";
pub(crate) const UNSAVED: &str = "unsaved";

fn open_untrusted(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits())
        .open(path)
}

pub(crate) struct Store {
    pub root: PathBuf,
    pub init: PathBuf,
    /// Only one agent at a time can have this value, since it names the lock.
    pub boot: String,
    _lock: File,
}

pub(crate) fn free_space(folder: &Path) -> io::Result<Bytes> {
    let disk = nix::sys::statvfs::statvfs(folder)?;
    Ok(Bytes(disk.blocks_available().saturating_mul(disk.fragment_size())))
}

/// Of a folder that a job has had.
pub(crate) fn remove_tree(folder: &Path) -> io::Result<()> {
    // Root is not held up by the read-only folders that Go and others leave.
    if !nix::unistd::geteuid().is_root() && folder.exists() {
        Command::new("chmod").args(["-fR", "u+rwX"]).arg(folder).status()?;
    }
    if_present(fs::remove_dir_all(folder)).map(drop)
}

fn give(path: &Path, user: &Identity) -> io::Result<()> {
    if nix::unistd::geteuid().is_root() {
        chown(path, Some(user.uid), Some(user.gid))
    } else {
        Ok(())
    }
}

/// Makes a file, whole or not at all, unless it is already there.
fn keep(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    if path.try_exists()? { Ok(()) } else { replace(path, content, mode) }
}

impl Store {
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        for folder in ["attempts", "cache", "pins", "private-images", PULLED_IMAGES, UNSAVED] {
            private_folder(root).and_then(|()| private_folder(&root.join(folder)))?;
        }
        let root = root.canonicalize()?;
        let lock = File::create(root.join(LOCK))?;
        lock.try_lock().context("another agent is using it")?;
        // Named for its content, so an upgrade never changes the file under a running container.
        let init = root.join(format!("init-{:08x}", crc32fast::hash(INIT)));
        keep(&init, INIT, 0o555)?;
        let (boot_id, facts) =
            (fs::read_to_string("/proc/sys/kernel/random/boot_id")?, lock.metadata()?);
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

    pub fn attempts(&self) -> io::Result<Vec<AttemptId>> {
        let entries = fs::read_dir(self.root.join("attempts"))?;
        let ids = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().parse().ok()));
        ids.filter_map(Result::transpose).collect()
    }

    pub fn attempt(&self, id: AttemptId) -> AttemptFolder {
        let own = |kind: &str| self.root.join(kind).join(id.to_string());
        // One for each task, so that one that is preempted often does not fill the disk.
        let unsaved = self.root.join(UNSAVED).join(format!("{}-{}", id.job, id.task));
        AttemptFolder { root: own("attempts"), pins: own("pins"), unsaved, id }
    }
}

#[derive(Clone)]
pub(crate) struct AttemptFolder {
    root: PathBuf,
    pub pins: PathBuf,
    pub unsaved: PathBuf,
    pub id: AttemptId,
}

impl AttemptFolder {
    pub fn log(&self) -> PathBuf {
        self.root.join("log")
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.root.join("scratch").join(name)
    }

    pub fn workspace(&self) -> PathBuf {
        self.scratch("workspace")
    }

    pub fn scripts(&self) -> PathBuf {
        self.root.join("scripts")
    }

    pub fn to_save(&self) -> PathBuf {
        self.root.join("to-save")
    }

    /// Afresh, apart from the log.
    pub fn create(&self, user: &Identity, log_limit: Bytes) -> io::Result<()> {
        self.clear()?;
        for folder in ["home", "run", "space", "tmp", "workspace"]
            .map(|name| self.scratch(name))
            .into_iter()
            .chain([self.log()])
        {
            fs::create_dir_all(&folder)?;
            give(&folder, user)?;
        }
        fs::set_permissions(self.scratch("tmp"), Permissions::from_mode(0o1777))?;
        fs::write(self.root.join("log-limit"), log_limit.0.to_string())
    }

    pub fn write_scratch(&self, name: &str, content: &str, mode: u32) -> io::Result<()> {
        fs::write(self.scratch(name), content)?;
        fs::set_permissions(self.scratch(name), Permissions::from_mode(mode))
    }

    pub fn write_secrets(&self, user: &Identity, content: &str) -> io::Result<()> {
        let path = self.scratch("run").join(SECRETS);
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?
            .write_all(content.as_bytes())?;
        give(&path, user)
    }

    /// It is then set aside when the folder is cleared.
    pub fn mark_unsaved(&self) -> io::Result<()> {
        File::create(self.scratch(UNSAVED)).map(drop)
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

    /// None if it has not been sampled, or a crash has spoilt the figures.
    pub fn meter(&self) -> Option<Meter> {
        serde_json::from_slice(&fs::read(self.root.join("used")).ok()?).ok()
    }

    pub fn keep_meter(&self, meter: &Meter) -> io::Result<()> {
        let draft = self.root.join("used.new");
        fs::write(&draft, serde_json::to_vec(meter)?)?;
        fs::rename(draft, self.root.join("used"))
    }

    pub fn note_excess(&self, used: Bytes) -> io::Result<()> {
        fs::write(self.root.join("excess"), used.0.to_string())
    }

    pub fn excess(&self) -> io::Result<Option<Bytes>> {
        Ok(if_present(fs::read_to_string(self.root.join("excess")))?
            .and_then(|text| text.parse().ok())
            .map(Bytes))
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

    /// After the task has ended. Gives the new end.
    pub fn add_to_log(&self, end: Bytes, text: &str) -> io::Result<Bytes> {
        if !text.is_empty() {
            writer::add_last_words(&self.log(), end.0, text.as_bytes())?;
        }
        Ok(end + Bytes::of(text.len()))
    }

    pub fn first_words(&self) -> io::Result<String> {
        let read = self.log_reader()?.map(|mut reader| reader.read(0, 0)).transpose()?;
        let frames = read.unwrap_or_default().0;
        Ok(Frames(&frames).map(|frame| String::from_utf8_lossy(frame.bytes)).collect())
    }

    /// Removes all but the log.
    pub fn clear(&self) -> io::Result<()> {
        crate::mounts::unpin_all(&self.pins)?;
        if self.scratch(UNSAVED).try_exists()? && self.workspace().try_exists()? {
            // In a folder of its own, whose time says when that was.
            remove_tree(&self.unsaved)?;
            fs::create_dir_all(&self.unsaved)?;
            fs::rename(self.workspace(), self.unsaved.join("workspace"))?;
        }
        if_present(fs::remove_file(self.to_save()))?;
        remove_tree(&self.root.join("scratch"))
    }

    pub fn remove(&self) -> io::Result<()> {
        if_present(fs::remove_dir_all(&self.root)).map(drop)
    }
}
