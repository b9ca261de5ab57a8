//! Sends an attempt's checkpoint and outputs to the store, however it has ended.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use remuda_bundles::{Error, Listing, Remote};
use remuda_common::{
    base::{
        error::excerpt,
        limits::{self, DETAIL_CHARACTERS},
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

use super::{Borrowed, UNSAVED_KEPT};
use crate::{
    Node,
    attempt::mounts::{Reachable, View},
    failure::Failure,
    off_thread,
    state_dir::{AttemptDirectory, if_present},
    trace::Trace,
    user::account::Account,
};

/// The attempt holds its GPUs for this long while the store is away.
const TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// It is on disk, since the agent that started an attempt may not be the one that sees it end.
#[derive(Serialize, Deserialize)]
struct Plan {
    user: Identity,
    link: ApiEndpoint,
    is_traced: bool,
    /// On the node, unless the files are in the workspace.
    shared: Option<(PathBuf, AllowList)>,
    seen_as: PathBuf,
    outputs: Vec<InnerPath>,
    /// With the most that it may hold.
    checkpoint: Option<(InnerPath, Bytes)>,
    borrowed: Borrowed,
    job_goes_on: bool,
    owes_outputs: bool,
    /// An earlier attempt may have left outputs.
    is_repeated: bool,
    /// All in a workspace that has not changed since then was staged.
    staged_at: Option<SystemTime>,
}

/// This blocks.
pub(crate) fn plan_saving(
    directory: &AttemptDirectory,
    launch: &Launch,
    view: &View,
    borrowed: Borrowed,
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
    let on_node = |base| {
        view.on_host(base)
            .ok_or_else(|| Failure::Job(format!("this node lacks {}", base.display())))
    };
    let plan = Plan {
        user: launch.user.clone(),
        link: launch.link.clone(),
        is_traced: launch.is_traced,
        shared: base.map(on_node).transpose()?.map(|real| (real, launch.allowed.clone())),
        seen_as: base.unwrap_or(WORKSPACE.as_ref()).to_owned(),
        outputs: files.outputs.clone(),
        checkpoint,
        borrowed,
        job_goes_on: staging.job_goes_on,
        owes_outputs: staging.owes_outputs,
        is_repeated: directory.id.number > 1,
        staged_at: base.is_none().then(SystemTime::now),
    };
    let file = File::create(directory.to_save())?;
    io::Write::write_all(&mut &file, &serde_json::to_vec(&plan).map_err(io::Error::other)?)?;
    // After a power cut, what the attempt has left is still to be saved.
    Ok(file.sync_all()?)
}

#[derive(Clone)]
struct Saver {
    node: Arc<Node>,
    folder: AttemptDirectory,
    plan: Arc<Plan>,
}

impl Saver {
    /// `work` runs as the user, in the directory that has the files, and is told what to keep out of.
    /// This blocks.
    fn work<T: Send>(
        &self,
        work: impl FnOnce(&[PathBuf]) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let account = Account::look_up(&self.plan.user)?;
        let Some((base, allowed)) = &self.plan.shared else {
            return account.act_in(&File::open(self.folder.workspace())?, || work(&[]))?;
        };
        let reachable = Reachable::new(allowed, &self.node.hidden(), &account);
        let (handle, real) = reachable.open(&account, base)??;
        let hidden: Vec<_> = reachable
            .hidden
            .iter()
            .filter_map(|own| Some(own.strip_prefix(&real).ok()?.to_owned()))
            .collect();
        account.act_in(&handle, || work(&hidden))?
    }

    async fn list(&self, is_checkpoint: bool) -> Result<Listing, Error> {
        let this = self.clone();
        let plan = self.plan.clone();
        let list =
            move |hidden: &[PathBuf]| match plan.checkpoint.as_ref().filter(|_| is_checkpoint) {
                Some((directory, most)) => {
                    let is_own = |path: &Path, stamp| plan.borrowed.get(path) != Some(&stamp);
                    Listing::of_results(
                        std::slice::from_ref(directory),
                        &plan.seen_as,
                        hidden,
                        *most,
                        None,
                        is_own,
                    )
                }
                None => Listing::of_results(
                    &plan.outputs,
                    &plan.seen_as,
                    hidden,
                    limits::BUNDLE,
                    plan.staged_at,
                    |_, _| true,
                ),
            };
        off_thread(move || this.work(list)).await
    }

    async fn send(
        &self,
        what: &str,
        mut listing: Listing,
        notes: &mut Vec<String>,
        show: &mut impl FnMut(Progress),
    ) -> Result<Bundle, Error> {
        let this = self.clone();
        let total = listing.size;
        let mut done = Bytes(0);
        show(Progress::Saving { done, total });
        let _turn = self.node.transfers.acquire().await.map_err(io::Error::other)?;
        let on_chunk = |size| {
            done = total.min(done + Bytes(size));
            show(Progress::Saving { done, total });
        };
        let link = self.node.with_current_heads(&self.plan.link);
        let remote = crate::off_thread(|| Remote::new(link, TIMEOUT)).await?;
        let (sent, left_out) = remote
            .send(move |to| this.work(|_| listing.pack(to).map(|()| listing.notes())), on_chunk)
            .await?;
        notes.extend(left_out);
        Trace::new(&self.plan.link, self.plan.is_traced)
            .say(format!("saved its {what}: {}, of which {} were new", sent.bundle.size, sent.new))
            .await;
        Ok(sent.bundle)
    }

    /// An empty one is stored too, to replace the last.
    async fn checkpoint(&self, saved: &mut Saved, show: &mut impl FnMut(Progress)) {
        let sent =
            async { self.send("checkpoint", self.list(true).await?, &mut saved.notes, show).await };
        match sent.await {
            Ok(bundle) => saved.checkpoint = Some(bundle),
            Err(error) => saved.notes.push(format!(
                "its checkpoint is not stored: {}; {}",
                reason(error),
                self.set_aside().await
            )),
        }
    }

    async fn outputs(
        &self,
        has_succeeded: bool,
        saved: &mut Saved,
        show: &mut impl FnMut(Progress),
    ) -> Result<(), Error> {
        let listing = self.list(false).await?;
        let plan = &self.plan;
        let missing = plan
            .outputs
            .iter()
            .filter(|pattern| has_succeeded && plan.owes_outputs && !listing.has(pattern.path()));
        // The results may well be there, under another name.
        if let Some(missing) =
            missing.map(ToString::to_string).reduce(|all, name| format!("{all}, {name}"))
        {
            saved.notes.push(format!(
                "it has left nothing at {}; {}",
                excerpt(&missing, 100),
                self.set_aside().await
            ));
        }
        // What a failed attempt has left must not pass for the outputs of a success.
        if listing.is_empty() && !(has_succeeded && plan.is_repeated) {
            saved.notes.extend(listing.notes())
        } else {
            saved.outputs = Some(self.send("outputs", listing, &mut saved.notes, show).await?)
        }
        Ok(())
    }

    /// Says where the files still are.
    async fn set_aside(&self) -> String {
        let directory = self.folder.clone();
        let node = &self.node.name;
        if self.plan.shared.is_some() {
            return format!("its files are in {}", self.plan.seen_as.display());
        }
        match off_thread(move || directory.mark_unsaved()).await {
            Ok(()) => format!(
                "an admin finds its workspace on {node} for up to {UNSAVED_KEPT}, in {}",
                self.folder.unsaved.display()
            ),
            Err(error) => format!("{node} cannot keep its workspace either: {error}"),
        }
    }
}

fn reason(error: Error) -> String {
    excerpt(
        &if let Error::Refused(mistake) = error { mistake.message } else { error.to_string() },
        DETAIL_CHARACTERS / 2,
    )
}

pub(crate) async fn save(
    node: &Arc<Node>,
    directory: &AttemptDirectory,
    ended: &mut Ended,
    mut show: impl FnMut(Progress),
) {
    let file = directory.to_save();
    let log = directory.log();
    let began = Instant::now();
    let plan = off_thread(move || match if_present(fs::read(file))? {
        Some(json)
            if !matches!(
                exit_marker::read(&log)?,
                ExitMarker::NeverStarted | ExitMarker::Unable
            ) =>
        {
            serde_json::from_slice::<Plan>(&json).map(Some).map_err(io::Error::other)
        }
        _ => Ok(None),
    });
    let has_succeeded = ended.exit == Exit::SUCCESS;
    let mut saved = Saved::default();
    let lost = match plan.await {
        Ok(None) => return,
        Err(error) => Some(format!("{} cannot tell what to save: {error}", node.name)),
        Ok(Some(plan)) => {
            let saver = Saver { node: node.clone(), folder: directory.clone(), plan: plan.into() };
            if saver.plan.checkpoint.is_some() && (!has_succeeded || saver.plan.job_goes_on) {
                saver.checkpoint(&mut saved, &mut show).await;
            }
            match saver.outputs(has_succeeded, &mut saved, &mut show).await {
                Ok(()) => None,
                Err(error) => Some(format!("{}; {}", reason(error), saver.set_aside().await)),
            }
        }
    };
    saved.notes.extend(lost.iter().map(|detail| format!("its outputs are not stored: {detail}")));
    for note in &mut saved.notes {
        *note = excerpt(note, DETAIL_CHARACTERS);
    }
    if let Some(detail) = lost.filter(|_| has_succeeded) {
        ended.exit = Exit::OutputsLost { detail };
    }
    // It has held its GPUs meanwhile.
    ended.ran = ended.ran.map(|(from, until)| (from, until + began.elapsed()));

    let directory = directory.clone();
    let end = ended.log_bytes;
    let text: String = saved.notes.iter().map(|note| format!("remuda: {note}\n")).collect();
    ended.saved = Some(saved.into());
    match off_thread(move || directory.add_to_log(end, &text)).await {
        Ok(end) => ended.log_bytes = end,
        Err(error) => tracing::warn!("the notes on an attempt's files are not in its log: {error}"),
    }
}
