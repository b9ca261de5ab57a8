//! One attempt's part of the state directory. Everything here blocks.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use nix::fcntl::OFlag;
use remuda_common::{
    base::{ids::AttemptId, units::Bytes},
    job::spec::Identity,
};
use remuda_wire::{
    frame::Frames,
    reader::Reader,
    setup::{HOLD, SECRETS},
    writer,
};

use super::{UNSAVED, if_present, remove_tree};
use crate::telemetry::meter::Meter;

/// Both are in an attempt's log directory, which is the job's to write, and so trusted in nothing.
pub(crate) const WARNING: &str = "warning";
pub(crate) const REMAINING: &str = "remaining";

fn open_untrusted(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits())
        .open(path)
}

fn give(path: &Path, user: &Identity) -> io::Result<()> {
    if nix::unistd::geteuid().is_root() {
        chown(path, Some(user.uid), Some(user.gid))
    } else {
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) struct AttemptDirectory {
    pub(super) root: PathBuf,
    pub pins: PathBuf,
    pub unsaved: PathBuf,
    pub id: AttemptId,
}

impl AttemptDirectory {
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
        for directory in ["home", "run", "space", "tmp", "workspace"]
            .map(|name| self.scratch(name))
            .into_iter()
            .chain([self.log()])
        {
            fs::create_dir_all(&directory)?;
            give(&directory, user)?;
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

    /// The init then waits for [`Self::release_command`].
    pub fn hold_command(&self) -> io::Result<()> {
        File::create_new(self.scratch("run").join(HOLD)).map(drop)
    }

    pub fn is_command_held(&self) -> bool {
        self.scratch("run").join(HOLD).symlink_metadata().is_ok_and(|found| found.is_file())
    }

    pub fn release_command(&self) -> io::Result<()> {
        if_present(fs::remove_file(self.scratch("run").join(HOLD))).map(drop)
    }

    /// It is then set aside when the directory is cleared.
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
        let builder = self.root.join("used.new");
        fs::write(&builder, serde_json::to_vec(meter)?)?;
        fs::rename(builder, self.root.join("used"))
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
        crate::attempt::mounts::unpin_all(&self.pins)?;
        if self.scratch(UNSAVED).try_exists()? && self.workspace().try_exists()? {
            // In a directory of its own, whose time says when that was.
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
