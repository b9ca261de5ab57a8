//! Workspaces that are kept on the node because the store has not taken their results.
//!
//! Such a workspace is the only copy, so a full disk does not remove it. It goes when its results are
//! stored, when its user deletes the job's files, when another attempt's results count, or when it has
//! been kept for as long as its job was told. A user who has too much kept here gets no new workspace
//! on this node.
//!
//! A workspace's age is counted by the monotonic clock, and only while a head answers. So neither a
//! wrong date nor an outage uses up the time that its user has to make room in the store.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use remuda_bundles::{Error, Listing, StoreClient};
use remuda_client::{
    files::{PRIVATE, if_present, replace},
    routes,
};
use remuda_common::{
    base::{
        ids::{AttemptId, UserName},
        units::{Bytes, Seconds},
    },
    job::{
        bundle::Bundle,
        ending::{NextTry, ScratchExcess},
        files::InnerPath,
    },
    protocol::agent::{KeptReport, KeptVerdict},
};
use serde::{Deserialize, Serialize};

use super::{
    Transfers,
    baseline::Baseline,
    plan::Plan,
    results::{Results, new_upload_key},
    snapshot::visit,
};
use crate::{
    base::off_thread,
    disk::Levels,
    failure::Failure,
    state_dir::{AttemptDirectory, BASELINE, UNSAVED, entries_by_age, remove_tree},
};

/// One user's kept workspaces may take this fraction of the disk before their jobs are turned away.
const SHARE_DIVISOR: u64 = 10;
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// A workspace's age is written down in steps of at most this long.
const MAX_AGE_STEP: Seconds = Seconds::minutes(60);

/// Where an attempt's checkpoint, or its outputs, are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Whereabouts {
    /// In the store, if there were any.
    Stored,
    /// On the node, until the store has this much room.
    Waiting(Bytes),
    /// On the node for good, as when they are over the size of a bundle.
    OnlyOnNode,
}

impl Whereabouts {
    fn waiting_size(self) -> Option<Bytes> {
        match self {
            Self::Waiting(size) => Some(size),
            Self::Stored | Self::OnlyOnNode => None,
        }
    }
}

/// What is written beside a kept workspace.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    attempt: AttemptId,
    plan: Plan,
    /// The disk space that the whole workspace takes.
    size: Bytes,
    #[serde(default)]
    files: u64,
    /// How long the workspace has been kept while a head was answering.
    #[serde(default)]
    age: Seconds,
    outputs: Whereabouts,
    checkpoint: Whereabouts,
}

impl Record {
    /// Returns `None` for a workspace that has no whole record, which is left for an admin. This blocks.
    fn load(kept: &Path) -> io::Result<Option<Self>> {
        let json = if_present(fs::read(kept.join(UNSAVED)))?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()))
    }

    /// Writes the record, unless a later attempt's workspace has replaced this one. This blocks.
    fn save(&self, kept: &Path) -> io::Result<()> {
        if is_of(kept, self.attempt)? {
            replace(&kept.join(UNSAVED), &serde_json::to_vec(self)?, PRIVATE)?;
        }
        Ok(())
    }
}

/// The kept workspaces in a directory, oldest first. This blocks.
fn records(directory: &Path) -> io::Result<Vec<(PathBuf, Record)>> {
    let mut records = Vec::new();
    for (_, kept) in entries_by_age(directory)? {
        // An admin who copies results for a user may leave an archive here.
        if kept.is_dir() {
            records.extend(Record::load(&kept)?.map(|record| (kept, record)));
        }
    }
    Ok(records)
}

/// What a workspace takes of its disk.
#[derive(Default, Clone, Copy)]
struct Usage {
    size: Bytes,
    files: u64,
}

impl Usage {
    /// Whether this is more than one user may have kept, on a disk of the given size. A file system
    /// with no fixed number of inodes reports none.
    fn is_too_much_for(self, disk: Self) -> bool {
        self.size.0 > disk.size.0 / SHARE_DIVISOR
            || (disk.files > 0 && self.files > disk.files / SHARE_DIVISOR)
    }

    /// Whether the workspace alone is over the share for which its task was stopped. Otherwise the
    /// excess was elsewhere, such as in /tmp, and is freed anyway.
    fn is_over_share(self, excess: &ScratchExcess) -> bool {
        match *excess {
            ScratchExcess::Limit { .. } => false,
            ScratchExcess::Space { share_bytes, .. } => self.size > share_bytes,
            ScratchExcess::Files { share, .. } => self.files > share,
        }
    }
}

/// Has an attempt's workspace kept when the attempt's other files are removed.
pub(super) async fn set_aside(
    results: &Results,
    directory: &AttemptDirectory,
    outputs: Whereabouts,
    checkpoint: Whereabouts,
) -> io::Result<()> {
    let measured = results.read(|_, _| {
        let mut usage = Usage::default();
        visit(&[InnerPath::default()], &[], |_, status| {
            usage.size += status.on_disk;
            usage.files += 1;
        })?;
        Ok(usage)
    });
    let usage = measured.await.unwrap_or_else(|error| {
        tracing::warn!(attempt = %directory.id, "cannot measure its workspace: {error}");
        Usage::default()
    });
    let record = serde_json::to_vec(&Record {
        attempt: directory.id,
        plan: Plan::clone(&results.plan),
        size: usage.size,
        files: usage.files,
        age: Seconds(0),
        outputs,
        checkpoint,
    })?;
    let directory = directory.clone();
    off_thread(move || {
        // Keeping what has filled the disk would stop the node's other tasks next.
        if directory.disk_excess().is_some_and(|excess| usage.is_over_share(&excess)) {
            return Err(io::Error::other("the workspace has filled the disk"));
        }
        directory.mark_unsaved(&record)
    })
    .await
}

/// The users whose kept workspaces take more than their share of the disk. This blocks.
fn users_over_share(directory: &Path) -> io::Result<BTreeMap<UserName, Usage>> {
    let mut by_user = BTreeMap::<UserName, Usage>::new();
    for (_, record) in records(directory)? {
        let usage = by_user.entry(record.plan.user.name).or_default();
        usage.size += record.size;
        usage.files += record.files;
    }
    let levels = Levels::read(directory, None)?;
    let disk = Usage { size: Bytes(levels.space.total), files: levels.inodes.total };
    by_user.retain(|_, usage| usage.is_too_much_for(disk));
    Ok(by_user)
}

/// The node's warning for admins, which names the user who has the most kept. This blocks.
pub fn warning(directory: &Path) -> Option<String> {
    let path = directory.display();
    let users = match users_over_share(directory) {
        Ok(users) => users,
        Err(error) => return Some(format!("cannot list the kept workspaces in {path}: {error}")),
    };
    let (user, Usage { size, files }) = users.into_iter().max_by_key(|(_, usage)| usage.size)?;
    Some(format!(
        "{path} holds {size} in {files} files of {user}'s results that the store has not taken"
    ))
}

/// Fails if a user's kept workspaces take more than their share of this node's disk.
pub(super) async fn require_room(
    directory: &AttemptDirectory,
    user: &UserName,
) -> Result<(), Failure> {
    let Some(unsaved) = directory.unsaved.parent().map(Path::to_owned) else { return Ok(()) };
    let user = user.clone();
    off_thread(move || {
        let Some(Usage { size: kept, .. }) = users_over_share(&unsaved)?.remove(&user) else {
            return Ok(());
        };
        let detail = format!(
            "the node keeps {kept} of {user}'s results that the store has not taken; `remuda files` shows what to delete"
        );
        Err(Failure::Retry(detail, NextTry::OnAnotherNode))
    })
    .await
}

/// Asks about each kept workspace at every interval, and stores or removes it when told to.
pub async fn store_when_possible(
    transfers: Arc<Transfers>,
    directory: PathBuf,
    interval: Duration,
) -> anyhow::Result<()> {
    let age_step = MAX_AGE_STEP.min(transfers.workspace_retention);
    // When each workspace was first seen, or last grew older.
    let mut aged_at = BTreeMap::new();
    loop {
        tokio::time::sleep(interval).await;
        let to_read = directory.clone();
        let found = off_thread(move || records(&to_read)).await.unwrap_or_else(|error| {
            tracing::warn!("cannot list the kept workspaces: {error}");
            Vec::new()
        });
        let mut earlier = std::mem::take(&mut aged_at);
        for (kept, record) in found {
            let attempt = record.attempt;
            let mut since = earlier.remove(&attempt).unwrap_or_else(Instant::now);
            let mut added_age = None;
            if since.elapsed() >= age_step.duration() {
                since = Instant::now();
                added_age = Some(age_step);
            }
            aged_at.insert(attempt, since);
            if let Err(error) = tend(&transfers, kept, record, added_age).await {
                tracing::debug!(%attempt, "its workspace stays on the node: {error}");
            }
        }
    }
}

/// `added_age` counts only if a head answers.
async fn tend(
    transfers: &Arc<Transfers>,
    kept: PathBuf,
    mut record: Record,
    added_age: Option<Seconds>,
) -> Result<(), Error> {
    let mut results = Results {
        transfers: transfers.clone(),
        plan: record.plan.clone().into(),
        baseline: Arc::default(),
        workspace: kept.join("workspace"),
    };
    let store = results.store(STORE_TIMEOUT).await?;
    let sizes = [record.outputs, record.checkpoint].map(Whereabouts::waiting_size);
    let needed = sizes.into_iter().flatten().reduce(|sum, size| sum + size);
    let verdict = store.call(routes::agent::judge_kept_results()).await?;
    if let Some(added_age) = added_age
        && verdict.is_some()
    {
        record.age += added_age;
        let retention = transfers.workspace_retention;
        let kept = kept.clone();
        if record.age >= retention {
            let attempt = record.attempt;
            let user = &record.plan.user.name;
            tracing::warn!(%attempt, "{user}'s unstored results have expired after {retention}");
            return Ok(off_thread(move || remove(&kept, attempt)).await?);
        }
        let to_save = record.clone();
        if let Err(error) = off_thread(move || to_save.save(&kept)).await {
            tracing::warn!(attempt = %record.attempt, "cannot note its workspace's age: {error}");
        }
    }
    match verdict {
        Some(KeptVerdict::Store { room }) if needed.is_some_and(|needed| needed <= room) => {
            let file = kept.join(BASELINE);
            results.baseline = off_thread(move || Baseline::load(&file)).await?.into();
            // The workspace goes in a later round, when the coordinator says that it has the files.
            send(&results, store, &record).await
        }
        Some(KeptVerdict::Stored) if needed.is_some() => {
            Ok(off_thread(move || on_stored(&kept, record)).await?)
        }
        Some(KeptVerdict::Discard) => Ok(off_thread(move || remove(&kept, record.attempt)).await?),
        _ => Ok(()),
    }
}

async fn send(results: &Results, store: StoreClient, record: &Record) -> Result<(), Error> {
    let upload = new_upload_key()?;
    let store = store.for_upload(upload.clone());
    let sent = send_waiting(results, &store, record).await;
    // The report is sent after a failure too, since it closes the upload.
    let (outputs, checkpoint) = *sent.as_ref().unwrap_or(&(None, None));
    store
        .call(routes::agent::report_kept_results(&KeptReport { upload, outputs, checkpoint }))
        .await?;
    sent.map(drop)
}

/// Returns the bundles of the outputs and of the checkpoint.
async fn send_waiting(
    results: &Results,
    store: &StoreClient,
    record: &Record,
) -> Result<(Option<Bundle>, Option<Bundle>), Error> {
    let send = |what: &'static str, listing: Listing| {
        results.send(store, what, listing, |_, _| Ok(()), |_| {})
    };
    let mut outputs = None;
    let mut checkpoint = None;
    if record.outputs.waiting_size().is_some() {
        outputs = Some(send("outputs", results.list_outputs().await?.listing).await?.0);
    }
    if record.checkpoint.waiting_size().is_some() {
        checkpoint = Some(send("checkpoint", results.list_checkpoint().await?.listing).await?.0);
    }
    Ok((outputs, checkpoint))
}

/// Whether the workspace is still this attempt's. A later attempt of its task may have replaced it.
fn is_of(kept: &Path, attempt: AttemptId) -> io::Result<bool> {
    Ok(Record::load(kept)?.is_some_and(|record| record.attempt == attempt))
}

/// Removes a workspace whose waiting results are stored, unless it has others. This blocks.
fn on_stored(kept: &Path, mut record: Record) -> io::Result<()> {
    if ![record.outputs, record.checkpoint].contains(&Whereabouts::OnlyOnNode) {
        return remove(kept, record.attempt);
    }
    for whereabouts in [&mut record.outputs, &mut record.checkpoint] {
        if whereabouts.waiting_size().is_some() {
            *whereabouts = Whereabouts::Stored;
        }
    }
    record.save(kept)
}

/// This blocks.
fn remove(kept: &Path, attempt: AttemptId) -> io::Result<()> {
    if is_of(kept, attempt)? {
        tracing::info!(%attempt, "removing {}, which is no longer needed", kept.display());
        remove_tree(kept)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_may_have_a_tenth_of_the_space_and_of_the_inodes_kept() {
        let usage = |size: u64, files: u64| Usage { size: Bytes(size), files };
        let disk = usage(1000, 500);
        assert!(!usage(100, 50).is_too_much_for(disk));
        assert!(usage(101, 1).is_too_much_for(disk));
        assert!(usage(1, 51).is_too_much_for(disk));
        assert!(!usage(1, 51).is_too_much_for(usage(1000, 0)));
    }
}
