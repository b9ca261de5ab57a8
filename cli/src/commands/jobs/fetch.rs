//! `fetch`: downloads a job's outputs.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use remuda_bundles::{
    Error, Outcome, Placer, Reach, Stamp, StoreClient, consume, make_directories, reach,
    unpack_with,
};
use remuda_client::{Client, routes};
use remuda_common::{
    api::jobs::JobSummary,
    base::{
        error::{UserError, excerpt},
        ids::JobId,
        text::counted,
        units::Bytes,
    },
    job::{
        bundle::{Bundle, TaskOutputs},
        files::InnerPath,
    },
};

use crate::{
    client::{self, tasks},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The id of the job
    id: JobId,
    /// Where to put the files [default: outputs-ID]. Each task of an array gets its own subdirectory
    directory: Option<PathBuf>,
    /// Fetch only this task (such as `worker.0`), this role, or this index of an array
    #[arg(long)]
    task: Option<String>,
    /// Fetch the job's last checkpoint, and not its outputs
    #[arg(long)]
    checkpoint: bool,
    /// Replace local files that differ from the job's. Otherwise they are kept, and the exit code is 1
    #[arg(long)]
    overwrite: bool,
}

/// How many of the files that were not fetched are named.
const MAX_NAMED: usize = 10;

/// What has become of the files on this machine, by their paths under the root.
#[derive(Default)]
struct LocalFiles {
    overwrite: bool,
    /// This fetch has written these, so it may replace them with another task's.
    written: BTreeSet<PathBuf>,
    /// These differ from the job's, and were there before.
    kept: BTreeSet<PathBuf>,
    /// The reasons for the first few entries that could not be unpacked.
    errors: Vec<String>,
    failed: usize,
}

impl LocalFiles {
    /// Names the files that were not fetched, and fails if there are any.
    fn check(&self) -> anyhow::Result<()> {
        for path in self.kept.iter().take(MAX_NAMED) {
            let path = excerpt(&path.to_string_lossy(), 200);
            output::note(format_args!("kept your {path}, which differs from the job's"));
        }
        for error in &self.errors {
            output::note(format_args!("not fetched: {error}"));
        }
        let mut problems = Vec::new();
        if self.failed > 0 {
            problems.push(format!("{} could not be written", counted(self.failed, "path")));
        }
        if !self.kept.is_empty() {
            problems.push(format!(
                "kept {} in place of the job's; give `--overwrite`, or fetch into another directory",
                counted(self.kept.len(), "local file")
            ));
        }
        if problems.is_empty() { Ok(()) } else { Err(anyhow!(problems.join(", and "))) }
    }
}

/// Places one task's files, in that task's subdirectory.
struct TaskPlacer<'a> {
    merger: &'a mut Merger,
    subdirectory: &'a InnerPath,
}

impl Placer for TaskPlacer<'_> {
    fn destination(&mut self, path: &Path, stamp: Option<Stamp>) -> Option<PathBuf> {
        self.merger.accept(self.subdirectory, path, stamp).then(|| path.into())
    }

    fn may_replace(&self, path: &Path) -> bool {
        let local = &self.merger.local;
        local.overwrite || local.written.contains(&self.subdirectory.path().join(path))
    }

    fn on_placed(&mut self, path: &Path, outcome: Outcome) {
        let local = &mut self.merger.local;
        let path = self.subdirectory.path().join(path);
        // An earlier task's version may have differed, where this one does not.
        local.kept.remove(&path);
        if outcome == Outcome::Written {
            local.written.insert(path);
        } else if outcome == Outcome::Kept {
            local.kept.insert(path);
        }
    }

    fn on_error(&mut self, path: &Path, error: Error) -> Result<(), Error> {
        self.merger.files.remove(&self.subdirectory.path().join(path));
        let local = &mut self.merger.local;
        local.failed += 1;
        let reason = error.to_string();
        if local.errors.len() < MAX_NAMED && !local.errors.contains(&reason) {
            local.errors.push(reason);
        }
        Ok(())
    }
}

/// Merges the outputs of several tasks into one directory, and keeps count of what it has written.
struct Merger {
    root: PathBuf,
    local: LocalFiles,
    /// The files that have been written, by their path under the root.
    files: BTreeMap<PathBuf, Stamp>,
    /// The paths that more than one task has written. The first task's file is kept.
    conflicts: BTreeSet<PathBuf>,
    /// The job's output patterns that nothing has matched yet.
    unmatched: Vec<InnerPath>,
    /// The tasks ran in one shared directory, so each of them has collected the same files.
    is_shared: bool,
}

impl Merger {
    /// Decides whether to write an entry of a task's archive. A directory has no stamp.
    fn accept(&mut self, subdirectory: &InnerPath, path: &Path, stamp: Option<Stamp>) -> bool {
        self.unmatched
            .retain(|pattern| reach(pattern.filled("*", "*").path(), path) != Reach::Inside);
        let destination = subdirectory.path().join(path);
        if let Some(&existing) = self.files.get(&destination) {
            // A file that a task was only given yields to a file that another task has written.
            let adds_nothing =
                stamp.is_some_and(|new| !new.is_written() || (self.is_shared && new == existing));
            if adds_nothing {
                return false;
            }
            if existing.is_written() || stamp.is_none() {
                self.conflicts.insert(destination);
                return false;
            }
        }
        if let Some(stamp) = stamp {
            self.files.insert(destination, stamp);
        }
        true
    }

    /// Downloads one task's bundle, and unpacks it into a subdirectory of the root.
    async fn add(
        mut self,
        store: &StoreClient,
        bundle: Bundle,
        subdirectory: InnerPath,
        bar: &ProgressBar,
    ) -> Result<Self, Error> {
        let manifest = store.manifest(bundle).await?;
        let chunks = stream::iter(manifest.0)
            .then(|(digest, _)| store.chunk(digest))
            .inspect_ok(|chunk| bar.inc(chunk.len() as u64));
        let unpack_all = move |archive: &mut (dyn Read + Send)| {
            let directory = make_directories(&self.root, subdirectory.path())?;
            let mut placer = TaskPlacer { merger: &mut self, subdirectory: &subdirectory };
            unpack_with(archive, &directory, &mut placer)?;
            Ok(self)
        };
        consume(chunks, unpack_all).await
    }

    fn report(&self) {
        for pattern in &self.unmatched {
            output::note(format_args!("nothing was left of {pattern}"));
        }
        if let Some(first) = self.conflicts.first() {
            let count = counted(self.conflicts.len(), "path");
            let first = excerpt(&first.to_string_lossy(), 200);
            output::note(format_args!(
                "several tasks have left {count}, such as {first}; these are the first task's, and `--task` fetches another's"
            ));
        }
        let fetched = self.files.iter().filter(|(path, _)| !self.local.kept.contains(*path));
        let count = counted(fetched.clone().count(), "file");
        let size: Bytes = fetched.map(|(_, stamp)| Bytes(stamp.size)).sum();
        output::note(format_args!("fetched {count} ({size}) into {}", self.root.display()));
    }
}

fn nothing_left(id: JobId, patterns: &[InnerPath]) -> anyhow::Error {
    if patterns.is_empty() {
        return anyhow!("job {id} has left no such files in the store");
    }
    anyhow!("job {id} has left nothing of {}", output::joined(patterns, ", "))
}

/// Fails if there is nothing to fetch, and warns if more may come.
fn check_available(job: &JobSummary, size: Bytes, patterns: &[InnerPath]) -> anyhow::Result<()> {
    let JobSummary { id, state, .. } = *job;
    if size == Bytes(0) {
        if state.is_final() {
            return Err(nothing_left(id, patterns));
        }
        let message = format!("job {id} is {state}, and outputs are collected when a task ends");
        return Err(UserError::new(message)
            .hint(format!("`remuda wait {id}` waits for that"))
            .into());
    }
    if !state.is_final() {
        output::note(format_args!(
            "job {id} is {state}; these are the files that it has saved so far"
        ));
    }
    Ok(())
}

/// Lists the bundles to fetch, each as the `bundle` of an entry, in order of precedence. A job that
/// names no outputs gives all that it has written, which includes its checkpoint.
fn choose_bundles(
    tasks: Vec<TaskOutputs>,
    only_checkpoint: bool,
    names_outputs: bool,
) -> Vec<TaskOutputs> {
    let checkpoints = tasks.iter().filter(|task| task.checkpoint.is_some());
    let checkpoints: Vec<_> =
        checkpoints.map(|task| TaskOutputs { bundle: task.checkpoint, ..task.clone() }).collect();
    match (only_checkpoint, names_outputs) {
        (true, _) => checkpoints,
        (false, true) => tasks,
        (false, false) => [tasks, checkpoints].concat(),
    }
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let id = args.id;
    let job = tasks::fetch_private_job(client, id, routes::job_outputs(id)).await?;
    let selected = tasks::select(&job, args.task.as_deref())?;
    let Some(spec) = job.spec.as_ref().filter(|spec| spec.files.collects_outputs(&spec.roles))
    else {
        return Err(UserError::new(format!("job {id} declares no outputs"))
            .hint("name them with `--outputs PATH`, or under `outputs` in the job file")
            .into());
    };
    let patterns = if args.checkpoint { &[][..] } else { &spec.files.outputs[..] };

    let mut all_outputs = client.call(routes::job_outputs(id)).await?;
    if args.task.is_some() {
        let selected: BTreeSet<u32> = selected.map(|task| task.id).collect();
        all_outputs.retain(|outputs| selected.contains(&outputs.task));
    }
    for TaskOutputs { role, index, notes, .. } in &all_outputs {
        for note in notes {
            output::note(format_args!("{role}.{index}: {}", excerpt(note, 1000)));
        }
    }
    let unstored = all_outputs.iter().filter(|outputs| outputs.has_unstored_outputs).count();
    let incomplete = (unstored > 0 && !args.checkpoint).then(|| {
        anyhow!("the outputs of {} of job {id} are not in the store", counted(unstored, "task"))
    });
    let mut all_outputs = choose_bundles(all_outputs, args.checkpoint, !patterns.is_empty());
    all_outputs.retain(|outputs| outputs.bundle.is_some_and(|bundle| !bundle.is_empty()));
    let size: Bytes = all_outputs.iter().filter_map(|outputs| Some(outputs.bundle?.size)).sum();
    if let Err(error) = check_available(&job.summary, size, patterns) {
        return Err(incomplete.unwrap_or(error));
    }

    let root = args.directory.unwrap_or_else(|| format!("outputs-{id}").into());
    fs::create_dir_all(&root).with_context(|| format!("cannot make {}", root.display()))?;
    let store = client::store(client, Some(&job.summary.user))?;
    let bar = output::transfer_bar(format!("fetching job {id}"), size)?;
    let mut merger = Merger {
        root,
        local: LocalFiles { overwrite: args.overwrite, ..LocalFiles::default() },
        files: BTreeMap::new(),
        conflicts: BTreeSet::new(),
        unmatched: patterns.to_vec(),
        is_shared: spec.roles.iter().any(|role| !spec.files.has_workspace(role)),
    };
    for outputs in all_outputs {
        let Some(bundle) = outputs.bundle else { continue };
        let subdirectory: InnerPath = outputs.folder.unwrap_or_default().parse()?;
        merger = merger.add(&store, bundle, subdirectory, &bar).await.map_err(|error| {
            anyhow!("cannot fetch the outputs of {}.{}: {error}", outputs.role, outputs.index)
        })?;
    }
    drop(bar);
    merger.report();
    // Whatever else the job has written was fetched, but it is not what was asked for.
    if !patterns.is_empty() && merger.unmatched == *patterns {
        return Err(nothing_left(id, patterns));
    }
    merger.local.check()?;
    incomplete.map_or(Ok(()), Err)
}
