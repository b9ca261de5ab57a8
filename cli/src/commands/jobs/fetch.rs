//! `fetch`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use remuda_bundles::{Error, Reach, Stamp, consume, make_directories, reach, unpack};
use remuda_common::{
    base::{
        error::{UserError, excerpt},
        ids::JobId,
        text::counted,
        units::Bytes,
    },
    job::{bundle::TaskOutputs, files::InnerPath},
};

use crate::{
    client::{Client, tasks},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    id: JobId,
    /// Where to put them. By default, `outputs-ID`. Each index of an array gets a directory there
    folder: Option<PathBuf>,
    /// Only this task or role, such as `worker.0`, or index of an array
    #[arg(long)]
    task: Option<String>,
}

#[derive(Default)]
struct Tally {
    files: BTreeMap<PathBuf, Stamp>,
    /// Paths at which a later task has written too.
    clashes: BTreeSet<PathBuf>,
    unmatched: Vec<InnerPath>,
    /// The tasks ran in one directory, and have each collected the same files.
    is_shared: bool,
}

impl Tally {
    /// Whether it counts, at its place.
    fn admit(&mut self, directory: &InnerPath, path: &Path, stamp: Option<Stamp>) -> bool {
        self.unmatched
            .retain(|pattern| reach(pattern.filled("*", "*").path(), path) != Reach::Inside);
        let place = directory.path().join(path);
        // What a task was only given yields to what another has written.
        match (self.files.get(&place), stamp) {
            (Some(first), Some(later))
                if !later.is_written() || (self.is_shared && *first == later) =>
            {
                false
            }
            (Some(first), later) if first.is_written() || later.is_none() => {
                self.clashes.insert(place);
                false
            }
            _ => {
                self.files.extend(stamp.map(|stamp| (place, stamp)));
                true
            }
        }
    }
}

pub async fn run(client: &Client, Args { id, folder, task }: Args) -> anyhow::Result<()> {
    let job = tasks::job_to_look_into(client, id, "outputs").await?;
    let wanted = tasks::named(&job, task.as_deref())?.map(|task| task.id);
    let wanted = task.is_some().then(|| BTreeSet::from_iter(wanted));
    let declared = job.spec.as_ref().map(|spec| spec.files.outputs.clone()).unwrap_or_default();
    if declared.is_empty() {
        return Err(UserError::new(format!("job {id} declares no outputs"))
            .hint("name them with `--outputs PATH`, or under `outputs` in the job file")
            .into());
    }
    let mut all: Vec<TaskOutputs> = client.call(client.get(&format!("jobs/{id}/outputs"))).await?;
    all.retain(|outputs| wanted.as_ref().is_none_or(|wanted| wanted.contains(&outputs.task)));
    for TaskOutputs { role, index, notes, .. } in &all {
        for note in notes.iter() {
            output::note(format_args!("{role}.{index}: {}", excerpt(note, 1000)));
        }
    }
    let state = job.summary.state;
    let total =
        all.iter().filter_map(|outputs| outputs.bundle).map(|bundle| bundle.size).sum::<Bytes>();
    match (total, state.is_final()) {
        (Bytes(0), true) => {
            anyhow::bail!("job {id} has left nothing of {}", output::joined(&declared, ", "))
        }
        (Bytes(0), false) => {
            return Err(UserError::new(format!(
                "job {id} is {state}, and outputs are collected when a task ends"
            ))
            .hint(format!("`remuda wait {id}` waits for that"))
            .into());
        }
        (_, false) => output::note(format_args!(
            "job {id} is {state}; these are from the attempts that have ended"
        )),
        (_, true) => {}
    }

    let root = folder.unwrap_or_else(|| format!("outputs-{id}").into());
    fs::create_dir_all(&root).with_context(|| format!("cannot make {}", root.display()))?;
    let remote = client.store(Some(&job.summary.user))?;
    let bar = output::transfer_bar(format!("fetching job {id}"), total)?;
    let is_shared =
        job.spec.iter().any(|spec| spec.roles.iter().any(|role| !spec.files.has_workspace(role)));
    let mut tally = Tally { unmatched: declared.clone(), is_shared, ..Tally::default() };
    for TaskOutputs { role, index, folder, bundle, .. } in all {
        let Some(bundle) = bundle else { continue };
        let root = root.clone();
        let folder: InnerPath = folder.unwrap_or_default().parse()?;
        let fetch = async {
            let chunks = stream::iter(remote.manifest(bundle).await?.0)
                .then(|(digest, _)| remote.chunk(digest));
            let work = move |content: &mut (dyn std::io::Read + Send)| {
                unpack(content, &make_directories(&root, folder.path())?, |path, stamp| {
                    tally.admit(&folder, path, stamp).then(|| path.into())
                })
                .map(|()| tally)
            };
            consume(chunks.inspect_ok(|chunk| bar.inc(chunk.len() as u64)), work).await
        };
        tally = fetch.await.map_err(|error: Error| {
            anyhow::anyhow!("cannot fetch the outputs of {role}.{index}: {error}")
        })?;
    }
    drop(bar);
    anyhow::ensure!(
        tally.unmatched != declared,
        "job {id} has left nothing of {}",
        output::joined(&declared, ", ")
    );
    for pattern in &tally.unmatched {
        output::note(format_args!("nothing was left of {pattern}"));
    }
    if let Some(first) = tally.clashes.first() {
        let count = counted(tally.clashes.len(), "path");
        let first = excerpt(&first.to_string_lossy(), 200);
        output::note(format_args!(
            "several tasks have left {count}, such as {first}; these are the first task's, and `--task` fetches another's"
        ));
    }
    let size = Bytes(tally.files.values().map(|stamp| stamp.size).sum());
    output::note(format_args!(
        "fetched {} ({size}) into {}",
        counted(tally.files.len(), "file"),
        root.display()
    ));
    Ok(())
}
