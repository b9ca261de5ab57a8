//! How an attempt's files were before its command started.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use remuda_bundles::Error;
use remuda_client::files::{PRIVATE, if_present, replace};
use remuda_common::job::files::InnerPath;
use serde::{Deserialize, Serialize};

use super::{
    checkpoint::CheckpointState,
    snapshot::{Snapshot, Status, node_time, visit},
};

/// What an attempt has found in place, and so has not written.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Baseline {
    /// In a workspace, the code and the inputs. In a shared directory, what was at the output paths.
    pub given: Snapshot,
    /// The task's own files in the checkpoint that it has started with.
    pub restored: CheckpointState,
    /// Nothing is known of the start: an earlier release has started the attempt, or the file is damaged.
    #[serde(skip)]
    pub is_missing: bool,
}

impl Baseline {
    /// This blocks.
    pub fn load(file: &Path) -> io::Result<Self> {
        let missing = Self { is_missing: true, ..Self::default() };
        let Some(json) = if_present(fs::read(file))? else { return Ok(missing) };
        // A power cut can damage a workspace's baseline, which is not synced.
        Ok(serde_json::from_slice(&json).unwrap_or_else(|error| {
            tracing::warn!("{} is damaged: {error}", file.display());
            missing
        }))
    }

    /// Whether the attempt has created or changed a path in its workspace, which was filled by
    /// `staged_at`. That date decides only if the baseline is missing. This blocks.
    pub fn is_written(&self, path: &Path, staged_at: Option<SystemTime>) -> bool {
        match staged_at {
            Some(staged_at) if self.is_missing => {
                let staged_at =
                    staged_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                Status::of(path).is_none_or(|status| status.changed > staged_at)
            }
            _ => self.given.is_new(path),
        }
    }

    /// Saves the baseline of a workspace. The date of the staging can stand in for it,
    /// so the start does not wait for a sync. This blocks.
    pub fn save(&self, file: &Path) -> io::Result<()> {
        fs::write(file, serde_json::to_vec(self)?)
    }

    /// Saves the baseline of a shared directory. Without it, old files would pass for outputs.
    /// This blocks.
    pub fn save_durably(&self, file: &Path) -> io::Result<()> {
        replace(file, &serde_json::to_vec(self)?, PRIVATE)
    }
}

/// Everything in the current directory. This blocks.
pub(super) fn of_workspace() -> Result<Snapshot, Error> {
    let mut snapshot = Snapshot::default();
    visit(&[InnerPath::default()], &[], |path, status| snapshot.insert(path, status))?;
    Ok(snapshot)
}

/// What is at a task's output paths in the current directory, which is a shared one. It leaves out
/// the work of the job's earlier attempts, which is all that is younger than `job_age`. This blocks.
pub(super) fn of_shared_directory(
    outputs: &[InnerPath],
    hidden: &[PathBuf],
    job_age: Option<Duration>,
) -> Result<Snapshot, Error> {
    let job_began = job_age.map(|age| file_system_time().saturating_sub(age));
    let mut snapshot = Snapshot::default();
    visit(outputs, hidden, |path, status| {
        let is_of_this_job =
            job_began.is_some_and(|began| status.modified >= began && status.changed >= began);
        if !is_of_this_job {
            snapshot.insert(path, status);
        }
    })?;
    Ok(snapshot)
}

/// The date by the clock that stamps the files in the current directory, which may be a file server's.
/// If the user cannot make a file there, the node's own date has to do.
fn file_system_time() -> Duration {
    match tempfile::tempfile_in(".").and_then(|file| file.metadata()) {
        Ok(made) => Duration::new(made.ctime().unsigned_abs(), made.ctime_nsec() as u32),
        Err(_) => node_time(),
    }
}

#[cfg(test)]
#[test]
fn without_a_baseline_a_file_from_before_the_start_is_no_output() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("data");
    fs::write(&file, "given").unwrap();
    let written_at = SystemTime::UNIX_EPOCH + Status::of(&file).unwrap().changed;
    let earlier = Some(written_at - Duration::from_secs(1));
    let later = Some(written_at + Duration::from_secs(1));

    let baseline_file = directory.path().join("baseline");
    let missing = Baseline::load(&baseline_file).unwrap();
    assert!(!missing.is_written(&file, later));
    assert!(missing.is_written(&file, earlier));

    Baseline::default().save(&baseline_file).unwrap();
    let empty = Baseline::load(&baseline_file).unwrap();
    assert!(empty.is_written(&file, later), "a date that has stepped back must lose no output");
}
