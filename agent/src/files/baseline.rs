//! How an attempt's files were before its command started.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use remuda_bundles::Error;
use remuda_client::files::{PRIVATE, if_present, replace};
use remuda_common::job::files::InnerPath;
use serde::{Deserialize, Serialize};

use super::{
    checkpoint::CheckpointState,
    snapshot::{Snapshot, node_time, visit},
};

/// What an attempt has found in place, and so has not written.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Baseline {
    /// In a workspace, the code and the inputs. In a shared directory, what was at the output paths.
    pub given: Snapshot,
    /// The task's own files in the checkpoint that it has started with.
    pub restored: CheckpointState,
}

impl Baseline {
    /// An attempt that has none counts as having written all its files. This blocks.
    pub fn load(file: &Path) -> io::Result<Self> {
        let Some(json) = if_present(fs::read(file))? else { return Ok(Self::default()) };
        // A power cut can damage a workspace's baseline, which is not synced.
        Ok(serde_json::from_slice(&json).unwrap_or_else(|error| {
            tracing::warn!("{} is damaged, so every file counts as new: {error}", file.display());
            Self::default()
        }))
    }

    /// Saves the baseline of a workspace. Without it more is stored than need be, which does no harm,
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
