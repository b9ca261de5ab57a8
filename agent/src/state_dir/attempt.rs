//! One attempt's part of the state directory. Everything here blocks.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use nix::fcntl::OFlag;
use remuda_client::files::if_present;
use remuda_common::{
    base::{ids::AttemptId, units::Bytes},
    job::{ending::ScratchExcess, spec::Identity},
};
use remuda_wire::{
    frame::Frames,
    reader::LogReader,
    setup::{FIREWALL_HOLD, FOLLOWED, HOLD},
    writer,
};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};

use super::{BASELINE, UNSAVED, remove_tree};

/// The file in the log directory where the agent says why the job is being stopped.
pub const WARNING_FILE: &str = "warning";
/// The file in the log directory where the job may say how much work it has left.
pub const REMAINING_FILE: &str = "remaining";
/// A scratch file that no container mounts. It exists until the task's firewall is up, and holds the
/// error if that fails.
const FIREWALL_FILE: &str = "firewall";

/// Opens a file that the job may have replaced with a link or a pipe.
fn open_untrusted(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits())
        .open(path)
}

/// Creates a file, or sets the times of whatever has its name. No link is followed.
fn touch(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            let times = Timestamps { last_access: now, last_modification: now };
            Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
        }
        created => created.map(drop),
    }
}

/// An agent that is not root runs only its own user's jobs, so its files have the right owner already.
fn set_owner(path: &Path, user: &Identity) -> io::Result<()> {
    if nix::unistd::geteuid().is_root() {
        chown(path, Some(user.uid), Some(user.gid))
    } else {
        Ok(())
    }
}

/// Reads a file that holds one number. Returns `None` if the file is missing or damaged.
fn read_number(path: &Path) -> io::Result<Option<u64>> {
    let text = if_present(fs::read_to_string(path))?;
    Ok(text.and_then(|text| text.parse().ok()))
}

/// The paths of one attempt's files. The directory need not exist.
#[derive(Clone)]
pub struct AttemptDirectory {
    pub id: AttemptId,
    pub(super) root: PathBuf,
    /// Where the workspace is kept if its results cannot be uploaded.
    pub unsaved: PathBuf,
}

impl AttemptDirectory {
    /// The log directory. The job can write to it, so nothing in it is trusted.
    pub fn log(&self) -> PathBuf {
        self.root.join("log")
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.root.join("scratch").join(name)
    }

    pub fn workspace(&self) -> PathBuf {
        self.scratch("workspace")
    }

    /// The directory that holds the attempt's lease. The job can only read it.
    pub fn fence(&self) -> PathBuf {
        self.root.join("fence")
    }

    pub fn scripts_file(&self) -> PathBuf {
        self.root.join("scripts")
    }

    pub fn upload_plan_file(&self) -> PathBuf {
        self.root.join("to-save")
    }

    pub fn baseline_file(&self) -> PathBuf {
        self.root.join(BASELINE)
    }

    /// An attempt's directory that is in no state directory.
    #[cfg(test)]
    pub fn at(root: &Path, id: AttemptId) -> Self {
        Self { id, root: root.to_owned(), unsaved: root.join(UNSAVED) }
    }

    pub fn disk_share_file(&self) -> PathBuf {
        self.root.join("disk-share")
    }

    pub fn cgroup_file(&self) -> PathBuf {
        self.root.join("cgroup")
    }

    /// Why the attempt was stopped for its use of the disk, if it was.
    pub fn disk_excess(&self) -> Option<ScratchExcess> {
        serde_json::from_slice(&fs::read(self.disk_excess_file()).ok()?).ok()
    }

    pub fn disk_excess_file(&self) -> PathBuf {
        self.root.join("disk-excess")
    }

    pub fn usage_file(&self) -> PathBuf {
        self.root.join("used")
    }

    /// Makes the attempt's directories. Of what an earlier try to start has left, only the log stays.
    pub fn create(&self, user: &Identity, log_limit: Bytes) -> io::Result<()> {
        self.clear()?;
        let scratch = ["home", "run", "space", "tmp", "workspace"].map(|name| self.scratch(name));
        for directory in scratch.into_iter().chain([self.log()]) {
            fs::create_dir_all(&directory)?;
            set_owner(&directory, user)?;
        }
        fs::set_permissions(self.scratch("tmp"), Permissions::from_mode(0o1777))?;
        fs::write(self.root.join("log-limit"), log_limit.0.to_string())
    }

    pub fn write_scratch(&self, name: &str, content: &str, mode: u32) -> io::Result<()> {
        fs::write(self.scratch(name), content)?;
        fs::set_permissions(self.scratch(name), Permissions::from_mode(mode))
    }

    /// Writes a list that only the job's user can read, and that the init deletes as it starts.
    pub fn write_for_init(&self, user: &Identity, name: &str, items: &[String]) -> io::Result<()> {
        let content: String = items.iter().flat_map(|item| [item.as_str(), "\0"]).collect();
        let path = self.scratch("run").join(name);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        file.write_all(content.as_bytes())?;
        set_owner(&path, user)
    }

    /// Makes the init wait for [`Self::release_command`] before it runs the job's command.
    pub fn hold_command(&self) -> io::Result<()> {
        File::create_new(self.scratch("run").join(HOLD)).map(drop)
    }

    pub fn is_command_held(&self) -> bool {
        self.scratch("run").join(HOLD).symlink_metadata().is_ok_and(|found| found.is_file())
    }

    pub fn release_command(&self) -> io::Result<()> {
        if_present(fs::remove_file(self.scratch("run").join(HOLD))).map(drop)
    }

    /// Makes the init wait for [`Self::record_firewall_up`] before it runs the job's command.
    pub fn require_firewall(&self) -> io::Result<()> {
        fs::write(self.scratch(FIREWALL_FILE), "")?;
        File::create_new(self.scratch("run").join(FIREWALL_HOLD)).map(drop)
    }

    /// This does not go by the hold file. A job on the node's network could create that, and would get
    /// the firewall put up around the whole node.
    pub fn awaits_firewall(&self) -> io::Result<bool> {
        self.scratch(FIREWALL_FILE).try_exists()
    }

    pub fn record_firewall_up(&self) -> io::Result<()> {
        if_present(fs::remove_file(self.scratch("run").join(FIREWALL_HOLD)))?;
        fs::remove_file(self.scratch(FIREWALL_FILE))
    }

    /// Records that the attempt is being killed, because its firewall cannot be put up.
    pub fn record_firewall_error(&self, error: &str) -> io::Result<()> {
        fs::write(self.scratch(FIREWALL_FILE), error)
    }

    pub fn firewall_error(&self) -> io::Result<Option<String>> {
        let text = if_present(fs::read_to_string(self.scratch(FIREWALL_FILE)))?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    /// Makes [`Self::clear`] move the workspace to `unsaved`, and not delete it. `record` goes with it.
    pub fn mark_unsaved(&self, record: &[u8]) -> io::Result<()> {
        let mut file = File::create(self.scratch(UNSAVED))?;
        // On a full disk, the empty file is enough to keep the workspace.
        if let Err(error) = file.write_all(record).and_then(|()| file.sync_all()) {
            tracing::warn!(attempt = %self.id, "its workspace is kept with no record: {error}");
        }
        Ok(())
    }

    /// Writes the warning file, unless anything has that name already. So no link is followed.
    pub fn write_warning(&self, text: &str) -> io::Result<()> {
        let mut file = match File::create_new(self.log().join(WARNING_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(()),
            created => created?,
        };
        file.write_all(text.as_bytes())?;
        file.set_permissions(Permissions::from_mode(0o644))
    }

    /// How much work the task says that it has left, if it has written a valid number.
    pub fn remaining_work(&self) -> Option<f64> {
        let file = open_untrusted(&self.log().join(REMAINING_FILE)).ok()?;
        let text = io::read_to_string(file.take(64)).ok()?;
        text.trim().parse().ok().filter(|left: &f64| left.is_finite() && *left >= 0.0)
    }

    /// Records that the attempt is being killed for using this much GPU memory.
    pub fn record_gpu_memory_excess(&self, used: Bytes) -> io::Result<()> {
        fs::write(self.root.join("excess"), used.0.to_string())
    }

    pub fn gpu_memory_excess(&self) -> io::Result<Option<Bytes>> {
        Ok(read_number(&self.root.join("excess"))?.map(Bytes))
    }

    /// Tells the init whether `remuda run` reads the log, and renews that lease. Does nothing once the
    /// attempt is cleared.
    pub fn set_followed(&self, is_followed: bool) -> io::Result<()> {
        let path = self.scratch("run").join(FOLLOWED);
        let changed = if is_followed { touch(&path) } else { fs::remove_file(path) };
        if_present(changed).map(drop)
    }

    /// Returns `None` if the attempt has no log.
    pub fn log_reader(&self) -> io::Result<Option<LogReader>> {
        let limit = read_number(&self.root.join("log-limit"))?;
        Ok(limit.map(|limit| LogReader::new(self.log(), limit, open_untrusted)))
    }

    /// How much the attempt has written to its log, including the parts that were dropped.
    pub fn log_bytes(&self) -> io::Result<Bytes> {
        let Some(mut reader) = self.log_reader()? else { return Ok(Bytes(0)) };
        Ok(Bytes(if_present(reader.end())?.unwrap_or(0)))
    }

    /// Appends to the log of a task that has ended, and returns the log's new end.
    pub fn append_to_log(&self, end: Bytes, text: &str) -> io::Result<Bytes> {
        if !text.is_empty() {
            writer::append_to_closed_log(&self.log(), end.0, text.as_bytes())?;
        }
        Ok(end + Bytes::of(text.len()))
    }

    /// The start of the log. An init that could not run the command says why there.
    pub fn start_of_log(&self) -> io::Result<String> {
        let Some(mut reader) = self.log_reader()? else { return Ok(String::new()) };
        let (frames, _has_more) = reader.read(0, 0)?;
        Ok(Frames(&frames).map(|frame| String::from_utf8_lossy(frame.bytes)).collect())
    }

    /// Removes the directories from which nothing is saved. The task must have ended.
    pub fn remove_temporary_files(&self) -> io::Result<()> {
        ["home", "space", "tmp"].into_iter().try_for_each(|name| remove_tree(&self.scratch(name)))
    }

    /// Undoes any change of mode by which an ended task has closed its own directories. Such a change
    /// would keep out an agent that is not root.
    pub fn reopen(&self) -> io::Result<()> {
        if nix::unistd::geteuid().is_root() {
            return Ok(());
        }
        for directory in [self.log(), self.workspace()] {
            if_present(fs::set_permissions(directory, Permissions::from_mode(0o755)))?;
        }
        Ok(())
    }

    /// Removes the attempt's scratch files. The log stays.
    pub fn clear(&self) -> io::Result<()> {
        if self.scratch(UNSAVED).try_exists()? && self.workspace().try_exists()? {
            // The workspace goes into a new directory, whose time says when it was set aside.
            remove_tree(&self.unsaved)?;
            fs::create_dir_all(&self.unsaved)?;
            fs::rename(self.workspace(), self.unsaved.join("workspace"))?;
            if_present(fs::rename(self.baseline_file(), self.unsaved.join(BASELINE)))?;
            fs::rename(self.scratch(UNSAVED), self.unsaved.join(UNSAVED))?;
        }
        if_present(fs::remove_file(self.baseline_file()))?;
        if_present(fs::remove_file(self.upload_plan_file()))?;
        remove_tree(&self.root.join("scratch"))
    }

    /// Removes the attempt's log too.
    pub fn remove(&self) -> io::Result<()> {
        // If an earlier clearing has failed, a workspace that must be kept is still in here.
        self.clear()?;
        remove_tree(&self.root)
    }
}
