//! Reads an attempt's results as their user, and sends them to the store.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use remuda_bundles::{Error, Listing, StoreClient};
use remuda_common::{
    base::{
        error::excerpt,
        ids::{AttemptId, IdempotencyKey},
        limits::DETAIL_CHARACTERS,
        units::Bytes,
    },
    job::{bundle::Bundle, directories::AllowList, spec::Identity},
    protocol::agent::Progress,
};

use super::{
    Trace, Transfers,
    baseline::Baseline,
    checkpoint::{self, Scan},
    outputs::{self, Outputs},
    plan::Plan,
};
use crate::{
    base::off_thread,
    state_dir::AttemptDirectory,
    user::{Account, AllowedPaths},
};

/// Runs `work` as the user, in a shared directory. `work` is given the relative paths that it must
/// keep out of. This blocks.
pub(super) fn in_shared_directory<T: Send>(
    transfers: &Transfers,
    user: &Identity,
    allow_list: &AllowList,
    directory: &Path,
    work: impl FnOnce(&[PathBuf]) -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let account = Account::look_up(user)?;
    let allowed = AllowedPaths::new(allow_list, &transfers.hidden, &account);
    let base = allowed.open(&account, directory)??;
    let hidden = allowed.hidden.iter().filter_map(|path| path.strip_prefix(&base.real).ok());
    let hidden: Vec<_> = hidden.map(Path::to_owned).collect();
    account.run_in(&base.handle, || work(&hidden))?
}

/// An error as a part of a note.
pub(super) fn reason(error: Error) -> String {
    let reason = match error {
        Error::Refused(refusal) => refusal.message,
        other => other.to_string(),
    };
    excerpt(&reason, DETAIL_CHARACTERS / 4)
}

pub(super) fn new_upload_key() -> Result<IdempotencyKey, Error> {
    Ok(uuid::Uuid::new_v4().to_string().parse()?)
}

/// The checkpoint and the outputs of one attempt.
#[derive(Clone)]
pub(super) struct Results {
    pub transfers: Arc<Transfers>,
    pub plan: Arc<Plan>,
    pub baseline: Arc<Baseline>,
    pub workspace: PathBuf,
}

impl Results {
    /// Returns `None` if the attempt has nothing to save, or `is_wanted` declines its plan.
    pub async fn open(
        transfers: &Arc<Transfers>,
        directory: &AttemptDirectory,
        is_wanted: fn(&Plan) -> bool,
    ) -> io::Result<Option<Self>> {
        let transfers = transfers.clone();
        let directory = directory.clone();
        off_thread(move || {
            let Some(plan) = Plan::load(&directory)?.filter(is_wanted) else { return Ok(None) };
            let baseline = Baseline::load(&directory.baseline_file())?.into();
            Ok(Some(Self {
                transfers,
                plan: plan.into(),
                baseline,
                workspace: directory.workspace(),
            }))
        })
        .await
    }

    /// Runs `work` as the user, in the directory that has the files. `work` is given the relative paths
    /// that it must keep out of. This blocks.
    fn run_as_user<T: Send>(
        &self,
        work: impl FnOnce(&[PathBuf]) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let user = &self.plan.user;
        match &self.plan.shared {
            Some((base, allowed)) => {
                in_shared_directory(&self.transfers, user, allowed, base, work)
            }
            None => Account::look_up(user)?.run_in(&File::open(&self.workspace)?, || work(&[]))?,
        }
    }

    /// The same, on a thread that may block.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &[PathBuf]) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let results = self.clone();
        off_thread(move || results.run_as_user(|hidden| work(&results, hidden))).await
    }

    /// This blocks, and must run as the user.
    pub fn scan_checkpoint(&self) -> Result<Scan, Error> {
        let checkpoint = self.plan.checkpoint.as_ref();
        let (directory, max_size) =
            checkpoint.ok_or_else(|| io::Error::other("the job has no checkpoint"))?;
        checkpoint::scan(directory, *max_size, &self.baseline.given, &self.plan.peer_files)
    }

    pub async fn list_checkpoint(&self) -> Result<Scan, Error> {
        self.read(|results, _| results.scan_checkpoint()).await
    }

    /// Lists the checkpoint with what is known of renames in it, and watches it for more.
    pub async fn list_checkpoint_with_renames(&self, attempt: AttemptId) -> Result<Scan, Error> {
        self.read(move |results, _| {
            let mut scan = results.scan_checkpoint()?;
            if let Some((directory, _)) = &results.plan.checkpoint {
                results.transfers.renames.mark(attempt, directory.path(), &mut scan.entries);
            }
            Ok(scan)
        })
        .await
    }

    pub async fn list_outputs(&self) -> Result<Outputs, Error> {
        self.read(|results, hidden| {
            let plan = &results.plan;
            let mut outputs = outputs::list(plan, &results.baseline, hidden)?;
            if let Some((directory, _)) = &plan.checkpoint
                && let Some(name) = &plan.unverified_checkpoint
            {
                let checkpoint = results.scan_checkpoint()?.listing;
                let appended = outputs.listing.append_renamed(checkpoint, directory.path(), name);
                outputs.checkpoint_refusal = appended.err();
            }
            Ok(outputs)
        })
        .await
    }

    /// A client that retries each request for as long as `timeout`.
    pub async fn store(&self, timeout: Duration) -> Result<StoreClient, Error> {
        let link = self.transfers.endpoint(&self.plan.link);
        off_thread(move || StoreClient::new(link, timeout)).await
    }

    /// Uploads a listing. `after_reading` runs as the user as soon as the last file has been read,
    /// and is given the notes on the files that were left out.
    pub async fn send<T: Send + 'static>(
        &self,
        store: &StoreClient,
        what: &str,
        mut listing: Listing,
        after_reading: impl FnOnce(&Self, Vec<String>) -> Result<T, Error> + Send + 'static,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<(Bundle, T), Error> {
        let total = listing.size;
        let mut done = Bytes(0);
        on_progress(Progress::Saving { done, total });
        let _permit = self.transfers.saving_permits.acquire().await.map_err(io::Error::other)?;
        let on_chunk = |size| {
            done = total.min(done + Bytes(size));
            on_progress(Progress::Saving { done, total });
        };
        let results = self.clone();
        let (sent, outcome) = store
            .send(
                move |to| {
                    results.run_as_user(|_| {
                        listing.pack(to)?;
                        after_reading(&results, listing.notes())
                    })
                },
                on_chunk,
            )
            .await?;
        let step =
            format!("saved its {what}: {}, of which {} were new", sent.bundle.size, sent.new);
        Trace::new(&self.transfers.endpoint(&self.plan.link), self.plan.is_traced)
            .record(step)
            .await;
        Ok((sent.bundle, outcome))
    }
}
