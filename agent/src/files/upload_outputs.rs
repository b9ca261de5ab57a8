//! Uploads an attempt's checkpoint and outputs to the store, however it has ended.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use remuda_bundles::{Error, Listing, StoreClient};
use remuda_client::files::if_present;
use remuda_common::{
    base::{
        error::excerpt,
        limits::{self, DETAIL_CHARACTERS},
        text::joined,
        units::Bytes,
    },
    job::{
        bundle::{Bundle, Saved},
        directories::AllowList,
        ending::Exit,
        files::{Checkpoint, InnerPath, WORKSPACE},
        spec::Identity,
    },
    protocol::agent::{ApiEndpoint, Ended, Launch, Progress},
};
use remuda_wire::exit_marker::{self, ExitMarker};
use serde::{Deserialize, Serialize};

use super::{PeerCheckpointFiles, Trace, Transfers, unsaved::RETENTION};
use crate::{
    base::off_thread,
    failure::Failure,
    state_dir::AttemptDirectory,
    user::{Account, AllowedPaths},
};

/// How long the store may be unreachable. The attempt holds its GPUs meanwhile.
const STORE_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// What to upload. The plan is kept on disk, since the agent may restart before the attempt ends.
#[derive(Serialize, Deserialize)]
struct Plan {
    user: Identity,
    link: ApiEndpoint,
    is_traced: bool,
    /// The shared directory that has the files, with the job's allow-list. `None` means the workspace.
    shared: Option<(PathBuf, AllowList)>,
    /// The path of that directory inside the container.
    seen_as: PathBuf,
    outputs: Vec<InnerPath>,
    /// The checkpoint's directory, and its max size.
    checkpoint: Option<(InnerPath, Bytes)>,
    #[serde(rename = "borrowed")]
    peer_files: PeerCheckpointFiles,
    job_goes_on: bool,
    owes_outputs: bool,
    /// An earlier attempt may have left outputs.
    is_repeated: bool,
    /// When staging ended. A file in the workspace that has not changed since then is an input.
    staged_at: Option<SystemTime>,
}

/// Writes the attempt's upload plan. `on_node` says where a path in the container really is. This blocks.
pub fn plan_upload(
    directory: &AttemptDirectory,
    launch: &Launch,
    on_node: impl Fn(&Path) -> Option<PathBuf>,
    peer_files: &PeerCheckpointFiles,
) -> Result<(), Failure> {
    let Some(staging) = &launch.staging else { return Ok(()) };
    let files = &staging.files;
    let base = staging.files.shared_base(&launch.role);
    let checkpoint = match &files.checkpoint {
        Some(Checkpoint::Relative(directory)) if base.is_none() => {
            Some((directory.clone(), staging.largest_checkpoint))
        }
        _ => None,
    };
    if files.outputs.is_empty() && checkpoint.is_none() {
        return Ok(());
    }
    let mut shared = None;
    if let Some(base) = base {
        let lacking = || Failure::Job(format!("this node lacks {}", base.display()));
        shared = Some((on_node(base).ok_or_else(lacking)?, launch.allowed.clone()));
    }
    let plan = Plan {
        user: launch.user.clone(),
        link: launch.endpoint.clone(),
        is_traced: launch.is_traced,
        shared,
        seen_as: base.unwrap_or(WORKSPACE.as_ref()).to_owned(),
        outputs: files.outputs.clone(),
        checkpoint,
        peer_files: peer_files.clone(),
        job_goes_on: staging.saves_checkpoint_on_success,
        owes_outputs: staging.must_produce_outputs,
        is_repeated: directory.id.number > 1,
        staged_at: base.is_none().then(SystemTime::now),
    };
    let file = File::create(directory.upload_plan_file())?;
    io::Write::write_all(&mut &file, &serde_json::to_vec(&plan).map_err(io::Error::other)?)?;
    // The plan must survive a power cut, since what the attempt has left is still to be uploaded then.
    Ok(file.sync_all()?)
}

/// Carries out one plan.
#[derive(Clone)]
struct Uploader {
    transfers: Arc<Transfers>,
    directory: AttemptDirectory,
    plan: Arc<Plan>,
}

impl Uploader {
    /// Runs `work` as the user, in the directory that has the files. `work` is given the relative paths
    /// that it must keep out of. This blocks.
    fn run_as_user<T: Send>(
        &self,
        work: impl FnOnce(&[PathBuf]) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let account = Account::look_up(&self.plan.user)?;
        let Some((base, allow_list)) = &self.plan.shared else {
            return account.run_in(&File::open(self.directory.workspace())?, || work(&[]))?;
        };
        let allowed = AllowedPaths::new(allow_list, &self.transfers.hidden, &account);
        let base = allowed.open(&account, base)??;
        let hidden = allowed.hidden.iter().filter_map(|path| path.strip_prefix(&base.real).ok());
        let hidden: Vec<_> = hidden.map(Path::to_owned).collect();
        account.run_in(&base.handle, || work(&hidden))?
    }

    async fn list_checkpoint(
        &self,
        directory: InnerPath,
        max_size: Bytes,
    ) -> Result<Listing, Error> {
        let uploader = self.clone();
        let plan = self.plan.clone();
        let list = move |hidden: &[PathBuf]| {
            let is_own = |path: &Path, stamp| plan.peer_files.get(path) != Some(&stamp);
            Listing::of_results(&[directory], &plan.seen_as, hidden, max_size, None, is_own)
        };
        off_thread(move || uploader.run_as_user(list)).await
    }

    async fn list_outputs(&self) -> Result<Listing, Error> {
        let uploader = self.clone();
        let plan = self.plan.clone();
        let list = move |hidden: &[PathBuf]| {
            Listing::of_results(
                &plan.outputs,
                &plan.seen_as,
                hidden,
                limits::BUNDLE,
                plan.staged_at,
                |_, _| true,
            )
        };
        off_thread(move || uploader.run_as_user(list)).await
    }

    async fn send(
        &self,
        what: &str,
        mut listing: Listing,
        notes: &mut Vec<String>,
        on_progress: &mut impl FnMut(Progress),
    ) -> Result<Bundle, Error> {
        let uploader = self.clone();
        let total = listing.size;
        let mut done = Bytes(0);
        on_progress(Progress::Saving { done, total });
        let _permit = self.transfers.permits.acquire().await.map_err(io::Error::other)?;
        let on_chunk = |size| {
            done = total.min(done + Bytes(size));
            on_progress(Progress::Saving { done, total });
        };
        // The heads may have changed since the attempt began.
        let mut link = self.plan.link.clone();
        link.set_heads(self.transfers.credential.borrow().endpoint().heads);
        let remote = off_thread(|| StoreClient::new(link, STORE_TIMEOUT)).await?;
        let (sent, left_out) = remote
            .send(
                move |to| uploader.run_as_user(|_| listing.pack(to).map(|()| listing.notes())),
                on_chunk,
            )
            .await?;
        notes.extend(left_out);
        Trace::new(&self.plan.link, self.plan.is_traced)
            .record(format!(
                "saved its {what}: {}, of which {} were new",
                sent.bundle.size, sent.new
            ))
            .await;
        Ok(sent.bundle)
    }

    /// An empty checkpoint is stored too, so that it replaces the last one.
    async fn checkpoint(&self, saved: &mut Saved, on_progress: &mut impl FnMut(Progress)) {
        let Some((directory, max_size)) = self.plan.checkpoint.clone() else { return };
        let sent = async {
            let listing = self.list_checkpoint(directory, max_size).await?;
            self.send("checkpoint", listing, &mut saved.notes, on_progress).await
        };
        match sent.await {
            Ok(bundle) => saved.checkpoint = Some(bundle),
            Err(error) => {
                let location = self.set_aside().await;
                saved
                    .notes
                    .push(format!("its checkpoint is not stored: {}; {location}", reason(error)));
            }
        }
    }

    async fn outputs(
        &self,
        has_succeeded: bool,
        saved: &mut Saved,
        on_progress: &mut impl FnMut(Progress),
    ) -> Result<(), Error> {
        let listing = self.list_outputs().await?;
        let plan = &self.plan;
        let missing: Vec<_> =
            plan.outputs.iter().filter(|pattern| !listing.has(pattern.path())).collect();
        if has_succeeded && plan.owes_outputs && !missing.is_empty() {
            // The workspace is kept, since the results may well be there under another name.
            let location = self.set_aside().await;
            let missing = excerpt(&joined(&missing, ", "), 100);
            saved.notes.push(format!("it has left nothing at {missing}; {location}"));
        }
        // After an earlier attempt, a success stores even empty outputs. Otherwise what that attempt
        // has left would pass for the outputs of the success.
        if listing.is_empty() && !(has_succeeded && plan.is_repeated) {
            saved.notes.extend(listing.notes())
        } else {
            saved.outputs =
                Some(self.send("outputs", listing, &mut saved.notes, on_progress).await?)
        }
        Ok(())
    }

    /// Keeps the files on the node, and returns a note that says where they are.
    async fn set_aside(&self) -> String {
        let directory = self.directory.clone();
        let node = &self.transfers.node;
        if self.plan.shared.is_some() {
            return format!("its files are in {}", self.plan.seen_as.display());
        }
        match off_thread(move || directory.mark_unsaved()).await {
            Ok(()) => format!(
                "an admin finds its workspace on {node} for up to {RETENTION}, in {}",
                self.directory.unsaved.display()
            ),
            Err(error) => format!("{node} cannot keep its workspace either: {error}"),
        }
    }
}

fn reason(error: Error) -> String {
    let reason = match error {
        Error::Refused(refusal) => refusal.message,
        other => other.to_string(),
    };
    excerpt(&reason, DETAIL_CHARACTERS / 2)
}

/// Returns `None` if there is nothing to upload, as when the command never ran. This blocks.
fn load_plan(directory: &AttemptDirectory) -> io::Result<Option<Plan>> {
    let Some(json) = if_present(fs::read(directory.upload_plan_file()))? else { return Ok(None) };
    let marker = exit_marker::read(&directory.log())?;
    if matches!(marker, ExitMarker::NeverStarted | ExitMarker::InitFailed) {
        return Ok(None);
    }
    Ok(Some(serde_json::from_slice(&json)?))
}

/// Carries out the attempt's upload plan, and records the results in `ended` and in the attempt's log.
pub async fn upload(
    transfers: &Arc<Transfers>,
    directory: &AttemptDirectory,
    ended: &mut Ended,
    mut on_progress: impl FnMut(Progress),
) {
    let began = Instant::now();
    let to_read = directory.clone();
    let plan = off_thread(move || load_plan(&to_read));
    let has_succeeded = ended.exit == Exit::SUCCESS;
    let mut saved = Saved::default();
    let lost = match plan.await {
        Ok(None) => return,
        Err(error) => Some(format!("{} cannot tell what to save: {error}", transfers.node)),
        Ok(Some(plan)) => {
            let uploader = Uploader {
                transfers: transfers.clone(),
                directory: directory.clone(),
                plan: plan.into(),
            };
            if !has_succeeded || uploader.plan.job_goes_on {
                uploader.checkpoint(&mut saved, &mut on_progress).await;
            }
            match uploader.outputs(has_succeeded, &mut saved, &mut on_progress).await {
                Ok(()) => None,
                Err(error) => Some(format!("{}; {}", reason(error), uploader.set_aside().await)),
            }
        }
    };
    if let Some(detail) = &lost {
        saved.notes.push(format!("its outputs are not stored: {detail}"));
    }
    for note in &mut saved.notes {
        *note = excerpt(note, DETAIL_CHARACTERS);
    }
    if has_succeeded && let Some(detail) = lost {
        ended.exit = Exit::OutputsLost { detail };
    }
    // The upload counts as run time, because the attempt has held its GPUs meanwhile.
    ended.ran = ended.ran.map(|(from, until)| (from, until + began.elapsed()));

    let directory = directory.clone();
    let end = ended.log_bytes;
    let text: String = saved.notes.iter().map(|note| format!("remuda: {note}\n")).collect();
    ended.saved = Some(saved.into());
    match off_thread(move || directory.append_to_log(end, &text)).await {
        Ok(end) => ended.log_bytes = end,
        Err(error) => tracing::warn!("the notes on an attempt's files are not in its log: {error}"),
    }
}
