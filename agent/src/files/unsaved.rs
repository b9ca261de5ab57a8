//! Workspaces that are kept on the node because the store has not taken their results.
//!
//! Such a workspace is the only copy, so neither its age nor a full disk removes it. It goes when its
//! results are stored, when its user deletes the job's files, or when another attempt's results count.
//! A user who has too much kept here gets no new workspace on this node.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use remuda_bundles::{Error, Listing, StoreClient};
use remuda_client::{
    files::{PRIVATE, if_present, replace},
    routes,
};
use remuda_common::{
    base::{
        ids::{AttemptId, UserName},
        units::Bytes,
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
    failure::Failure,
    state_dir::{AttemptDirectory, BASELINE, UNSAVED, entries_by_age, remove_tree},
};

/// One user's kept workspaces may take this fraction of the disk before their jobs are turned away.
const SHARE_DIVISOR: u64 = 10;
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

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
#[derive(Serialize, Deserialize)]
struct Record {
    attempt: AttemptId,
    plan: Plan,
    /// The disk space that the whole workspace takes.
    size: Bytes,
    outputs: Whereabouts,
    checkpoint: Whereabouts,
}

impl Record {
    /// Returns `None` for a workspace that has no whole record, which is left for an admin. This blocks.
    fn load(kept: &Path) -> io::Result<Option<Self>> {
        let json = if_present(fs::read(kept.join(UNSAVED)))?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()))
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
    let size = usage.size;
    let plan = Plan::clone(&results.plan);
    let record =
        serde_json::to_vec(&Record { attempt: directory.id, plan, size, outputs, checkpoint })?;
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

/// Fails if a user's kept workspaces take more than their share of this node's disk.
pub(super) async fn require_room(
    directory: &AttemptDirectory,
    user: &UserName,
) -> Result<(), Failure> {
    let Some(unsaved) = directory.unsaved.parent().map(Path::to_owned) else { return Ok(()) };
    let user = user.clone();
    off_thread(move || {
        let records = records(&unsaved)?;
        let of_user = records.iter().filter(|(_, record)| record.plan.user.name == user);
        let kept: Bytes = of_user.map(|(_, record)| record.size).sum();
        let disk = nix::sys::statvfs::statvfs(&unsaved).map_err(io::Error::from)?;
        if kept.0 <= disk.blocks().saturating_mul(disk.fragment_size()) / SHARE_DIVISOR {
            return Ok(());
        }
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
    loop {
        tokio::time::sleep(interval).await;
        let to_read = directory.clone();
        let found = off_thread(move || records(&to_read)).await.unwrap_or_else(|error| {
            tracing::warn!("cannot list the kept workspaces: {error}");
            Vec::new()
        });
        for (kept, record) in found {
            let attempt = record.attempt;
            if let Err(error) = tend(&transfers, kept, record).await {
                tracing::debug!(%attempt, "its workspace stays on the node: {error}");
            }
        }
    }
}

async fn tend(transfers: &Arc<Transfers>, kept: PathBuf, record: Record) -> Result<(), Error> {
    let mut results = Results {
        transfers: transfers.clone(),
        plan: record.plan.clone().into(),
        baseline: Arc::default(),
        workspace: kept.join("workspace"),
    };
    let store = results.store(STORE_TIMEOUT).await?;
    let sizes = [record.outputs, record.checkpoint].map(Whereabouts::waiting_size);
    let needed = sizes.into_iter().flatten().reduce(|sum, size| sum + size);
    match store.call(routes::agent::judge_kept_results()).await? {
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
    if is_of(kept, record.attempt)? {
        replace(&kept.join(UNSAVED), &serde_json::to_vec(&record)?, PRIVATE)?;
    }
    Ok(())
}

/// This blocks.
fn remove(kept: &Path, attempt: AttemptId) -> io::Result<()> {
    if is_of(kept, attempt)? {
        tracing::info!(%attempt, "removing {}, which is no longer needed", kept.display());
        remove_tree(kept)?;
    }
    Ok(())
}
