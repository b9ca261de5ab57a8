//! Sends an attempt's checkpoint and outputs to the store, however it has ended.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use remuda_bundles::{Error, Listing, Remote};
use remuda_common::{
    bundle::{Bundle, Saved},
    control::{Ended, Launch, Link, Progress},
    ending::Exit,
    files::{Checkpoint, InnerPath, WORKSPACE},
    folders::AllowList,
    limits::{self, DETAIL_CHARACTERS},
    mistake::excerpt,
    spec::Identity,
    units::Bytes,
};
use remuda_init::verdict::{self, Verdict};
use serde::{Deserialize, Serialize};

use super::{Borrowed, UNSAVED_KEPT};
use crate::{
    Node,
    account::Account,
    failure::Failure,
    mounts::{Reachable, View},
    off_thread,
    store::{AttemptFolder, if_present},
    trace::Trace,
};

/// The attempt holds its GPUs for this long while the store is away.
const PATIENCE: Duration = Duration::from_secs(6 * 3600);

/// It is on disk, since the agent that started an attempt may not be the one that sees it end.
#[derive(Serialize, Deserialize)]
struct Plan {
    user: Identity,
    link: Link,
    is_traced: bool,
    /// On the node, unless the files are in the workspace.
    shared: Option<(PathBuf, AllowList)>,
    seen_as: PathBuf,
    outputs: Vec<InnerPath>,
    /// With the most that it may hold.
    checkpoint: Option<(InnerPath, Bytes)>,
    borrowed: Borrowed,
    /// If it succeeds, others of its gang may yet fail and have it start again.
    has_peers: bool,
}

/// This blocks.
pub(crate) fn plan_saving(
    folder: &AttemptFolder,
    launch: &Launch,
    view: &View,
    borrowed: Borrowed,
) -> Result<(), Failure> {
    let Some(staging) = &launch.staging else { return Ok(()) };
    let (files, base) = (&staging.files, staging.files.shared_base(&launch.role));
    let checkpoint = match &files.checkpoint {
        Some(Checkpoint::Relative(folder)) if base.is_none() => {
            Some((folder.clone(), staging.largest_checkpoint))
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
        has_peers: launch.network.is_some(),
    };
    let file = File::create(folder.to_save())?;
    io::Write::write_all(&mut &file, &serde_json::to_vec(&plan).map_err(io::Error::other)?)?;
    // After a power cut, what the attempt has left is still to be saved.
    Ok(file.sync_all()?)
}

#[derive(Clone)]
struct Saver {
    node: Arc<Node>,
    folder: AttemptFolder,
    plan: Arc<Plan>,
}

impl Saver {
    /// `work` runs as the user, in the folder that has the files, and is told what to keep out of.
    /// This blocks.
    fn work<T: Send>(
        &self,
        work: impl FnOnce(&[PathBuf]) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let account = Account::look_up(&self.plan.user)?;
        let Some((base, allowed)) = &self.plan.shared else {
            return account.act_in(&File::open(self.folder.workspace())?, || work(&[]))?;
        };
        let reachable = Reachable::new(allowed, &self.node.hidden());
        let (handle, real) = reachable.open(&account, base)??;
        let hidden = Vec::from_iter(
            reachable
                .hidden
                .iter()
                .filter_map(|own| Some(own.strip_prefix(&real).ok()?.to_owned())),
        );
        account.act_in(&handle, || work(&hidden))?
    }

    /// Outputs that match nothing make no bundle. An empty checkpoint does, to replace the last.
    async fn send(
        &self,
        is_checkpoint: bool,
        notes: &mut Vec<String>,
        show: &mut impl FnMut(Progress),
    ) -> Result<Option<Bundle>, Error> {
        let (this, plan) = (self.clone(), self.plan.clone());
        let listing = off_thread(move || {
            this.work(|hidden| match plan.checkpoint.as_ref().filter(|_| is_checkpoint) {
                Some((folder, most)) => Listing::of_results(
                    std::slice::from_ref(folder),
                    &plan.seen_as,
                    hidden,
                    *most,
                    |path, stamp| plan.borrowed.get(path) != Some(&stamp),
                ),
                None => Listing::of_results(
                    &plan.outputs,
                    &plan.seen_as,
                    hidden,
                    limits::BUNDLE,
                    |_, _| true,
                ),
            })
        });
        let mut listing = listing.await?;
        if listing.is_empty() && !is_checkpoint {
            notes.extend(listing.notes());
            return Ok(None);
        }
        let (this, total, mut done) = (self.clone(), listing.size, Bytes(0));
        show(Progress::Saving { done, total });
        let _turn = self.node.transfers.acquire().await.map_err(io::Error::other)?;
        let on_chunk = |size| {
            done = total.min(done + Bytes(size));
            show(Progress::Saving { done, total });
        };
        let remote = Remote::new(self.plan.link.clone(), PATIENCE)?;
        let (sent, left_out) = remote
            .send(move |to| this.work(|_| listing.pack(to).map(|()| listing.notes())), on_chunk)
            .await?;
        notes.extend(left_out);
        let what = if is_checkpoint { "checkpoint" } else { "outputs" };
        Trace::new(&self.plan.link, self.plan.is_traced)
            .say(format!("saved its {what}: {}, of which {} were new", sent.bundle.size, sent.new))
            .await;
        Ok(Some(sent.bundle))
    }

    /// Says where the files still are.
    async fn set_aside(&self) -> String {
        let (folder, node) = (self.folder.clone(), &self.node.name);
        if self.plan.shared.is_some() {
            return format!("they are still in {}", self.plan.seen_as.display());
        }
        match off_thread(move || folder.mark_unsaved()).await {
            Ok(()) => format!(
                "an admin finds them on {node} for {UNSAVED_KEPT}, in {}",
                self.folder.unsaved.display()
            ),
            Err(error) => format!("{node} cannot keep them either: {error}"),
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
    folder: &AttemptFolder,
    ended: &mut Ended,
    mut show: impl FnMut(Progress),
) {
    let (file, log, began) = (folder.to_save(), folder.log(), Instant::now());
    let plan = off_thread(move || match if_present(fs::read(file))? {
        Some(json) if !matches!(verdict::read(&log)?, Verdict::NeverStarted | Verdict::Unable) => {
            serde_json::from_slice::<Plan>(&json).map(Some).map_err(io::Error::other)
        }
        _ => Ok(None),
    });
    let (has_succeeded, mut saved) = (ended.exit == Exit::Finished { code: 0 }, Saved::default());
    let lost = match plan.await {
        Ok(None) => return,
        Err(error) => Some(format!("{} cannot tell what to save: {error}", node.name)),
        Ok(Some(plan)) => {
            let saver = Saver { node: node.clone(), folder: folder.clone(), plan: plan.into() };
            if saver.plan.checkpoint.is_some() && (!has_succeeded || saver.plan.has_peers) {
                match saver.send(true, &mut saved.notes, &mut show).await {
                    Ok(bundle) => saved.checkpoint = bundle,
                    Err(error) => saved.notes.push(format!(
                        "its checkpoint's files are not stored: {}; {}",
                        reason(error),
                        saver.set_aside().await
                    )),
                }
            }
            match saver.send(false, &mut saved.notes, &mut show).await {
                Ok(bundle) => {
                    saved.outputs = bundle;
                    None
                }
                Err(error) => Some(format!("{}; {}", reason(error), saver.set_aside().await)),
            }
        }
    };
    saved.notes.extend(lost.iter().map(|detail| format!("its outputs are not stored: {detail}")));
    saved.notes.iter_mut().for_each(|note| *note = excerpt(note, DETAIL_CHARACTERS));
    if let Some(detail) = lost.filter(|_| has_succeeded) {
        ended.exit = Exit::OutputsLost { detail };
    }
    // It has held its GPUs meanwhile.
    ended.ran = ended.ran.map(|(from, until)| (from, until + began.elapsed()));
    ended.saved = Some(saved.into());
}
