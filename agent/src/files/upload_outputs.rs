//! Uploads an attempt's checkpoint and outputs to the store, however it has ended.

use std::{io, path::Path, sync::Arc, time::Duration};

use remuda_bundles::{Error, Listing};
use remuda_common::{
    base::{error::excerpt, limits::DETAIL_CHARACTERS, text::joined},
    job::{
        bundle::{Bundle, CheckpointPart, Saved},
        ending::Exit,
    },
    protocol::agent::{Ended, Progress},
};
use remuda_wire::exit_marker::{self, ExitMarker};

use super::{
    Transfers,
    outputs::{self, Outputs},
    results::{Results, reason},
    unsaved::{self, Whereabouts},
};
use crate::{base::off_thread, state_dir::AttemptDirectory};

/// How long the store may be unreachable. After that the attempt ends, and the node keeps its results.
const STORE_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

const MAY_BE_HALF_WRITTEN: &str = "it ended while it may have been writing its checkpoint, so it will not resume from that one; any earlier save still counts";

/// Why the store does not have an attempt's checkpoint, or its outputs.
struct Unstored {
    whereabouts: Whereabouts,
    reason: String,
}

/// An error in listing files, such as that there are too many, would only come again.
impl From<Error> for Unstored {
    fn from(error: Error) -> Self {
        Self { whereabouts: Whereabouts::OnlyOnNode, reason: reason(error) }
    }
}

/// Uploads the results of one attempt.
struct Uploader<'a, OnProgress> {
    results: Results,
    directory: &'a AttemptDirectory,
    exit: &'a Exit,
    saved: Saved,
    /// Set if an unverified checkpoint is too large to go with the outputs.
    left_out_checkpoint: Option<Unstored>,
    on_progress: OnProgress,
}

impl<OnProgress: FnMut(Progress)> Uploader<'_, OnProgress> {
    fn has_succeeded(&self) -> bool {
        *self.exit == Exit::SUCCESS
    }

    async fn send(&mut self, what: &str, listing: Listing) -> Result<Bundle, Unstored> {
        let whereabouts = Whereabouts::Waiting(listing.size);
        let store = self.results.store(STORE_TIMEOUT).await?;
        let sent =
            self.results.send(&store, what, listing, |_, notes| Ok(notes), &mut self.on_progress);
        let (bundle, left_out) =
            sent.await.map_err(|error| Unstored { whereabouts, reason: reason(error) })?;
        self.saved.notes.extend(left_out);
        Ok(bundle)
    }

    /// An empty checkpoint is stored too, so that it replaces the last one.
    async fn checkpoint(&mut self) -> Result<(), Unstored> {
        let Results { plan, baseline, transfers, .. } = self.results.clone();
        let Some((directory, _)) = &plan.checkpoint else { return Ok(()) };
        let scan = self.results.list_checkpoint_with_renames(self.directory.id).await?;
        let seen = transfers.observe(self.directory.id, |seen| seen.clone());
        if !seen.is_complete_at_end(self.exit, &baseline.restored, &scan.state, &scan.entries) {
            self.saved.notes.push(MAY_BE_HALF_WRITTEN.to_owned());
            // A stopped attempt is not held up for this, as its task may be waiting to start again.
            if !scan.state.files.is_empty() && !matches!(self.exit, Exit::Interrupted { .. }) {
                self.add_checkpoint_to_outputs(directory.path());
            }
            return Ok(());
        }
        if !plan.is_in_gang {
            self.saved.checkpoint = Some(self.send("checkpoint", scan.listing).await?);
            return Ok(());
        }

        let has_succeeded = self.has_succeeded();
        let mut listing = scan.listing;
        // Logs and empty directories do not make a task one of its gang's writers.
        if scan.state.files.is_empty() && !has_succeeded {
            listing = self.results.read(|results, _| outputs::nothing(&results.plan)).await?;
        }
        let bundle = self.send("checkpoint", listing).await.map_err(|mut unstored| {
            // Stored later and by itself, this part could be mixed with those of another step.
            if !has_succeeded {
                unstored.whereabouts = Whereabouts::OnlyOnNode;
            }
            unstored
        })?;
        let is_as_restored = scan.state == baseline.restored;
        self.saved.checkpoint_part = Some(CheckpointPart { bundle, is_as_restored });
        Ok(())
    }

    /// A checkpoint that does not count may still be whole, and be the job's only model. Its new name
    /// keeps it from replacing the last complete one in a fetch.
    fn add_checkpoint_to_outputs(&mut self, directory: &Path) {
        let id = self.directory.id;
        let name = directory.with_added_extension(format!("unverified-{id}"));
        Arc::make_mut(&mut self.results.plan).unverified_checkpoint = Some(name);
    }

    async fn outputs(&mut self) -> Result<(), Unstored> {
        let mut outputs = self.results.list_outputs().await?;
        if let Some(refusal) = outputs.checkpoint_refusal.take() {
            let reason = format!("with the outputs, {}", refusal.message);
            self.left_out_checkpoint =
                Some(Unstored { whereabouts: Whereabouts::OnlyOnNode, reason });
        } else if let Some(name) = &self.results.plan.unverified_checkpoint {
            let job = self.directory.id.job;
            let shown = excerpt(&name.to_string_lossy(), 100);
            self.saved.notes.push(format!("`remuda fetch {job}` brings it as {shown}"));
        }
        if self.has_succeeded() && self.results.plan.owes_outputs && !outputs.missing.is_empty() {
            self.saved.notes.push(self.describe_missing(&outputs));
        }
        // After an earlier attempt, a success stores even empty outputs. Otherwise what that attempt
        // has left would pass for the outputs of the success.
        if outputs.listing.is_empty() && !(self.has_succeeded() && self.results.plan.is_repeated) {
            self.saved.notes.extend(outputs.listing.notes());
        } else {
            self.saved.outputs = Some(self.send("outputs", outputs.listing).await?);
        }
        Ok(())
    }

    fn describe_missing(&self, outputs: &Outputs) -> String {
        let missing = excerpt(&joined(&outputs.missing, ", "), 100);
        let mut note = format!("it has left nothing at {missing}");
        if let Some(older) = &outputs.older_file {
            let older = excerpt(&older.to_string_lossy(), 100);
            note += &format!("; {older} is from before the job, and is not collected");
        }
        if outputs.has_other_files {
            let job = self.directory.id.job;
            note += &format!("; `remuda fetch {job}` brings the other files that it has written");
        }
        note
    }

    /// Returns what has been saved, and an error if the outputs are neither stored nor kept.
    async fn run(mut self) -> (Saved, Option<String>) {
        // If the store has room for only one of the two, a success needs its outputs.
        let checkpoint;
        let outputs;
        if self.has_succeeded() {
            outputs = self.outputs().await.err();
            checkpoint = self.checkpoint().await.err();
        } else {
            checkpoint = self.checkpoint().await.err();
            outputs = self.outputs().await.err();
        }
        let checkpoint = checkpoint.or(self.left_out_checkpoint.take());
        if outputs.is_none() && checkpoint.is_none() {
            return (self.saved, None);
        }

        self.saved.has_unstored_outputs = outputs.is_some();
        self.saved.has_unstored_checkpoint = checkpoint.is_some();
        let kept = keep(&self.results, self.directory, outputs.as_ref(), checkpoint.as_ref()).await;
        let lost = kept.as_ref().err().zip(outputs.as_ref());
        let lost = lost.map(|(error, outputs)| format!("{}; {error}", outputs.reason));
        let place = kept.unwrap_or_else(|error| error);
        for (subject, unstored) in [("checkpoint is", checkpoint), ("outputs are", outputs)] {
            if let Some(Unstored { reason, .. }) = unstored {
                self.saved.notes.push(format!("its {subject} not stored: {reason}; {place}"));
            }
        }
        (self.saved, lost)
    }
}

/// Keeps the results that the store has not taken. Says where they are, or why they are lost.
async fn keep(
    results: &Results,
    directory: &AttemptDirectory,
    outputs: Option<&Unstored>,
    checkpoint: Option<&Unstored>,
) -> Result<String, String> {
    if results.plan.shared.is_some() {
        return Ok(format!("its files are in {}", results.plan.seen_as.display()));
    }
    let node = &results.transfers.node;
    let [outputs, checkpoint] = [outputs, checkpoint]
        .map(|unstored| unstored.map_or(Whereabouts::Stored, |unstored| unstored.whereabouts));
    unsaved::set_aside(results, directory, outputs, checkpoint)
        .await
        .map_err(|error| format!("{node} cannot keep its workspace either: {error}"))?;
    let retention = results.transfers.workspace_retention;
    let path = directory.unsaved.display();
    let place = format!("{node} keeps its workspace for {retention} in {path}");
    if [outputs, checkpoint].contains(&Whereabouts::OnlyOnNode) {
        return Ok(format!("{place}, where an admin can reach it"));
    }
    Ok(format!("{place}, and stores the files for `remuda fetch` once there is room"))
}

/// Returns `None` if there is nothing to upload, as when the command never ran.
async fn open(
    transfers: &Arc<Transfers>,
    directory: &AttemptDirectory,
) -> io::Result<Option<Results>> {
    let Some(results) = Results::open(transfers, directory, |_| true).await? else {
        return Ok(None);
    };
    let log = directory.log();
    let marker = off_thread(move || exit_marker::read(&log)).await?;
    let has_run = !matches!(marker, ExitMarker::NeverStarted | ExitMarker::InitFailed);
    Ok(has_run.then_some(results))
}

/// Carries out the attempt's upload plan, and records the results in `ended` and in the attempt's log.
pub async fn upload(
    transfers: &Arc<Transfers>,
    directory: &AttemptDirectory,
    ended: &mut Ended,
    on_progress: impl FnMut(Progress),
) {
    let (mut saved, lost) = match open(transfers, directory).await {
        Ok(None) => return,
        Ok(Some(results)) => {
            let uploader = Uploader {
                results,
                directory,
                exit: &ended.exit,
                saved: Saved::default(),
                left_out_checkpoint: None,
                on_progress,
            };
            uploader.run().await
        }
        Err(error) => {
            let detail = format!("{} cannot tell what to save: {error}", transfers.node);
            let notes = vec![format!("its outputs are not stored: {detail}")];
            (Saved { notes, ..Saved::default() }, Some(detail))
        }
    };
    if saved == Saved::default() {
        return;
    }
    for note in &mut saved.notes {
        *note = excerpt(note, DETAIL_CHARACTERS);
    }
    if ended.exit == Exit::SUCCESS
        && let Some(detail) = lost
    {
        ended.exit = Exit::OutputsLost { detail };
    }

    let directory = directory.clone();
    let end = ended.log_bytes;
    let text: String = saved.notes.iter().map(|note| format!("remuda: {note}\n")).collect();
    ended.saved = Some(saved.into());
    match off_thread(move || directory.append_to_log(end, &text)).await {
        Ok(end) => ended.log_bytes = end,
        Err(error) => tracing::warn!("the notes on an attempt's files are not in its log: {error}"),
    }
}
