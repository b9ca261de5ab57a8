//! Fills a workspace: the code, the inputs, what other tasks have left, and the checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::stream;
use remuda_bundles::{Error, Stamp, StoreClient, consume, make_directories, unpack};
use remuda_client::routes;
use remuda_common::{
    base::{error::UserError, limits, units::Bytes, url::redact_urls},
    job::{
        bundle::{Bundle, Digest},
        ending::NextTry,
        files::{
            CONTENT, Checkpoint, Files, InnerPath, Input, Source, Upload,
            Workspace as WorkspaceSource,
        },
    },
    protocol::agent::{Launch, Progress, Staging, UpstreamArtifacts},
};

use super::{
    Trace, Transfers, Workspace,
    baseline::{self, Baseline},
    checkpoint, git,
    inputs::{self, Origin},
    results::in_shared_directory,
    snapshot::Snapshot,
    unsaved,
};
use crate::{base::off_thread, failure::Failure, state_dir::AttemptDirectory};

/// How long the store may be unreachable. After that, another node may have a better route to it.
const STORE_TIMEOUT: Duration = Duration::from_secs(300);

/// The files, links and directories of the checkpoint that other tasks of the gang have saved. This task
/// saves them again only if they change. Otherwise no file could ever be deleted from a checkpoint.
pub type PeerCheckpointFiles = BTreeMap<PathBuf, Option<Stamp>>;

/// Decides who is to blame for an error in staging `what`.
fn failure(what: impl Display) -> impl FnOnce(Error) -> Failure {
    move |error| match error {
        Error::Io(error) if error.kind() == io::ErrorKind::StorageFull => {
            // One job's files may be too large for a disk that suits every other job.
            Failure::Retry(format!("{what}: {error}"), NextTry::Later)
        }
        Error::Unreachable(cause) => Failure::Node(cause),
        Error::Refused(refusal) => Failure::Staging(format!("{what}: {}", refusal.message)),
        Error::Io(error) => Failure::Staging(format!("{what}: {error}")),
    }
}

fn bundle_of(upload: &Upload) -> Result<Bundle, Error> {
    Ok(upload.bundle.ok_or_else(|| UserError::new("it was never uploaded"))?)
}

/// A chunk of a bundle.
struct Chunk {
    content: bytes::Bytes,
    was_cached: bool,
}

/// The version of a path in a checkpoint that the workspace has.
struct Placed {
    stamp: Option<Stamp>,
    /// This task has saved it, and no other task of its gang.
    is_own: bool,
}

/// Fills one workspace.
struct Stager<'a, OnProgress> {
    transfers: &'a Arc<Transfers>,
    workspace: Workspace,
    remote: StoreClient,
    trace: &'a Trace,
    on_progress: OnProgress,
    done: Bytes,
    total: Bytes,
}

/// Fills an attempt's workspace, and returns what the other tasks of its gang have put in its checkpoint.
pub async fn stage(
    transfers: &Arc<Transfers>,
    directory: &AttemptDirectory,
    launch: &Arc<Launch>,
    trace: &Trace,
    on_progress: impl FnMut(Progress),
) -> Result<PeerCheckpointFiles, Failure> {
    let Some(Staging { files, git_login, .. }) = &launch.staging else {
        return Ok(PeerCheckpointFiles::new());
    };
    if launch.has_workspace() {
        unsaved::require_room(directory, &launch.user.name).await?;
    }
    let link = transfers.endpoint(&launch.endpoint);
    let remote =
        off_thread(|| StoreClient::new(link, STORE_TIMEOUT)).await.map_err(failure("the store"))?;
    let workspace = Workspace { user: launch.user.clone(), directory: directory.workspace() };
    let mut stager = Stager {
        transfers,
        workspace,
        remote,
        trace,
        on_progress,
        done: Bytes(0),
        total: Bytes(0),
    };
    // The store is asked even if nothing is expected, so that no job runs whose outputs could not be sent.
    let UpstreamArtifacts { outputs, checkpoints, job_age } =
        stager.upstream_artifacts().await.map_err(failure("its inputs"))?;
    if let Some(base) = files.shared_base_on_node(&launch.role) {
        let noted = note_shared_outputs(transfers, directory, launch, files, base, job_age);
        noted.await.map_err(failure("its output paths"))?;
        return Ok(PeerCheckpointFiles::new());
    }
    let uploads = files.uploads().into_iter().filter_map(|upload| upload.bundle);
    stager.total = uploads
        .chain(outputs.iter().map(|(_, bundle)| *bundle))
        .chain(checkpoints.iter().map(|(bundle, _)| *bundle))
        .map(|bundle| bundle.size)
        .sum();

    match &files.workspace {
        Some(WorkspaceSource::Git(source)) => {
            (stager.on_progress)(Progress::Cloning);
            git::clone(transfers, &stager.workspace, launch, source, git_login.as_ref())
                .await
                .map_err(failure(source.redact(&format!("cannot clone {source}"))))?;
            trace.record(format!("cloned {source}")).await;
        }
        Some(WorkspaceSource::Upload(upload)) => {
            let work =
                |content: &mut dyn Read| unpack(content, ".".as_ref(), |path, _| Some(path.into()));
            let staged = async { stager.read("the workspace", bundle_of(upload)?, work).await };
            staged.await.map_err(failure("the workspace"))?;
        }
        None => {}
    }
    for (input, number) in files.inputs.iter().zip(1..) {
        // Every user may read the failure, so an input is known there by its number and its server.
        let what = format!("input {number}, {}", redact_urls(&input.source.to_string()));
        stager.input(input).await.map_err(failure(what))?;
    }
    stager.outputs(outputs).await.map_err(failure("the outputs that it takes"))?;
    // The checkpoint comes after this, because it is the job's own work.
    let workspace = stager.workspace.clone();
    let given = off_thread(move || workspace.run(baseline::of_workspace));
    let given = given.await.map_err(failure("the workspace"))?;
    let peer_files = stager.checkpoints(checkpoints).await.map_err(failure("its checkpoint"))?;
    let noted = note_workspace(transfers, &stager.workspace, directory, files, given, &peer_files);
    noted.await.map_err(failure("the workspace"))?;
    mark_inputs_as_cached(transfers, launch, files).await;
    Ok(peer_files)
}

/// Saves the baseline of a workspace that is filled, and begins to watch its checkpoint.
async fn note_workspace(
    transfers: &Arc<Transfers>,
    workspace: &Workspace,
    directory: &AttemptDirectory,
    files: &Files,
    given: Snapshot,
    peer_files: &PeerCheckpointFiles,
) -> Result<(), Error> {
    let workspace = workspace.clone();
    let transfers = transfers.clone();
    let id = directory.id;
    let file = directory.baseline_file();
    let carried = files.checkpoint.clone();
    let peer_files = peer_files.clone();
    off_thread(move || {
        let mut baseline = Baseline { given, ..Baseline::default() };
        if let Some(Checkpoint::Relative(path)) = carried {
            baseline.restored = workspace.run(|| {
                // The init makes the directory too, and tells the user if it cannot.
                if let Err(error) = make_directories(".".as_ref(), path.path()) {
                    tracing::debug!(attempt = %id, "cannot make its checkpoint's directory: {error}");
                }
                let mut scan =
                    checkpoint::scan(&path, limits::BUNDLE, &baseline.given, &peer_files)?;
                transfers.renames.mark(id, path.path(), &mut scan.entries);
                Ok(scan.state)
            })?;
        }
        Ok(baseline.save(&file)?)
    })
    .await
}

/// Saves the baseline of a task that runs in the shared directory `base`.
async fn note_shared_outputs(
    transfers: &Arc<Transfers>,
    directory: &AttemptDirectory,
    launch: &Arc<Launch>,
    files: &Files,
    base: PathBuf,
    job_age: Option<Duration>,
) -> Result<(), Error> {
    if files.outputs.is_empty() {
        return Ok(());
    }
    let transfers = transfers.clone();
    let launch = launch.clone();
    let outputs = files.outputs.clone();
    let file = directory.baseline_file();
    off_thread(move || {
        let look = |hidden: &[PathBuf]| baseline::of_shared_directory(&outputs, hidden, job_age);
        let given =
            match in_shared_directory(&transfers, &launch.user, &launch.allowed, &base, look) {
                // A directory that is not there holds no older files. The start says what is wrong with it.
                Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                    Snapshot::default()
                }
                given => given?,
            };
        Ok(Baseline { given, ..Baseline::default() }.save_durably(&file)?)
    })
    .await
}

/// The node reports the marked inputs, so that placement prefers it for jobs that need them.
async fn mark_inputs_as_cached(transfers: &Transfers, launch: &Launch, files: &Files) {
    let cache = transfers.cache.clone();
    let user = launch.user.name.clone();
    let digests: Vec<_> = files.digests().collect();
    let mark = move || digests.into_iter().try_for_each(|digest| cache.mark_whole(&user, digest));
    if let Err(error) = off_thread(mark).await {
        tracing::warn!("cannot note what is cached: {error}");
    }
}

impl<OnProgress: FnMut(Progress)> Stager<'_, OnProgress> {
    async fn upstream_artifacts(&mut self) -> Result<UpstreamArtifacts, Error> {
        (self.on_progress)(Progress::Staging { done: Bytes(0), total: Bytes(0) });
        let artifacts = self.remote.call(routes::agent::upstream_artifacts()).await?;
        let unknown = || UserError::new("a job that it takes outputs from is no longer known");
        Ok(artifacts.ok_or_else(unknown)?)
    }

    async fn chunk(&mut self, digest: Digest, may_cache: bool) -> Result<Chunk, Error> {
        let cache = self.transfers.cache.clone();
        let user = self.workspace.user.name.clone();
        let cached = off_thread(move || {
            let mut content = Vec::new();
            if let Some(mut file) = cache.find(&user, digest)? {
                file.read_to_end(&mut content)?;
            }
            io::Result::Ok((Digest::of(&content) == digest).then_some(content))
        });
        if let Some(content) = cached.await? {
            return Ok(Chunk { content: content.into(), was_cached: true });
        }

        let content = self.remote.chunk(digest).await?;
        let cache = self.transfers.cache.clone();
        let user = self.workspace.user.name.clone();
        let copy = content.clone();
        let keep = move || {
            let Some(mut file) = cache.temporary_file(Bytes::of(copy.len()))? else {
                return Ok(());
            };
            file.write_all(&copy)?;
            cache.keep(&user, digest, file)
        };
        if may_cache && let Err(error) = off_thread(keep).await {
            tracing::warn!("cannot cache a chunk: {error}");
        }
        Ok(Chunk { content, was_cached: false })
    }

    /// Fetches a bundle, and passes its content to `work`, which runs as the user in the workspace.
    async fn read<T: Send + 'static>(
        &mut self,
        what: &str,
        bundle: Bundle,
        work: impl FnOnce(&mut dyn Read) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let _permit = self.transfers.permits.acquire().await.map_err(io::Error::other)?;
        let workspace = self.workspace.clone();
        let trace = self.trace;
        let mut cached = Bytes(0);
        // A bundle that does not fit in the cache would only evict everything else.
        let may_cache = bundle.size <= self.transfers.cache.limit;
        let manifest = self.chunk(bundle.manifest, may_cache).await?;
        let chunks = bundle.read_manifest(&manifest.content)?.0.into_iter();
        let pieces = stream::try_unfold(
            (self, chunks, &mut cached),
            |(stager, mut chunks, cached)| async move {
                let Some((digest, _)) = chunks.next() else { return Ok(None) };
                let Chunk { content, was_cached } = stager.chunk(digest, may_cache).await?;
                if was_cached {
                    *cached += Bytes::of(content.len());
                }
                stager.done += Bytes::of(content.len());
                (stager.on_progress)(Progress::Staging { done: stager.done, total: stager.total });
                Ok(Some((content, (stager, chunks, cached))))
            },
        );
        let result = consume(pieces, move |content| workspace.run(|| work(content))).await?;
        trace
            .record(format!("staged {what}: {}, with {cached} from the node's cache", bundle.size))
            .await;
        Ok(result)
    }

    /// Unpacks the outputs of other tasks. A later file replaces an earlier one, except that a file which
    /// a task was only given does not replace one that a task has written.
    async fn outputs(&mut self, bundles: Vec<(InnerPath, Bundle)>) -> Result<(), Error> {
        let mut written = BTreeSet::new();
        for (to, bundle) in bundles {
            let what = format!("earlier outputs, for {to}");
            let work = move |content: &mut dyn Read| {
                let place = |path: &Path, stamp: Option<Stamp>| {
                    let whole = to.path().join(path);
                    let wins = stamp.is_none_or(Stamp::is_written) || !written.contains(&whole);
                    if stamp.is_some_and(Stamp::is_written) {
                        written.insert(whole);
                    }
                    wins.then(|| path.to_owned())
                };
                unpack(content, &make_directories(".".as_ref(), to.path())?, place)
                    .map(|()| written)
            };
            written = self.read(&what, bundle, work).await?;
        }
        Ok(())
    }

    async fn input(&mut self, input: &Input) -> Result<(), Error> {
        let what = input.source.to_string();
        match &input.source {
            Source::Job(_) => Ok(()),
            Source::Url(url) => {
                let download = inputs::download(
                    self.transfers,
                    &self.workspace,
                    url,
                    input,
                    &mut self.on_progress,
                );
                let step = match download.await? {
                    Origin::Cache => format!("the node's cache has {url}"),
                    Origin::Server => format!("downloaded {url}"),
                };
                self.trace.record(step).await;
                Ok(())
            }
            Source::Upload(upload) if input.unpack || input.sha256.is_some() => {
                let input = input.clone();
                let work = move |content: &mut dyn Read| {
                    let mut archive = tar::Archive::new(content);
                    let first = archive
                        .entries()?
                        .raw(true)
                        .next()
                        .transpose()?
                        .filter(|entry| entry.header().entry_type().is_file());
                    let mut file = first.ok_or_else(|| {
                        UserError::new("it is no single file, to check or to unpack")
                    })?;
                    let mode = file.header().mode()?;
                    inputs::place(&mut file, &input, mode, None)
                };
                self.read(&what, bundle_of(upload)?, work).await
            }
            Source::Upload(upload) => {
                let input = input.clone();
                let place = move |path: &Path, _| {
                    let inside = path.strip_prefix(CONTENT).ok()?;
                    Some(input.to.path().iter().chain(inside).collect::<PathBuf>())
                };
                self.read(&what, bundle_of(upload)?, |content| unpack(content, ".".as_ref(), place))
                    .await
            }
        }
    }

    /// Every task of a gang gets what all have saved. Of two files with one path, the newer one wins.
    async fn checkpoints(
        &mut self,
        mut bundles: Vec<(Bundle, bool)>,
    ) -> Result<PeerCheckpointFiles, Error> {
        let mut placed = BTreeMap::<PathBuf, Placed>::new();
        // This task's own checkpoint comes first, and so wins a tie.
        bundles.sort_by_key(|(_, is_own)| !is_own);
        for (bundle, is_own) in bundles {
            let work = move |content: &mut dyn Read| {
                let place = |path: &Path, stamp: Option<Stamp>| {
                    let time = |stamp: Option<Stamp>| stamp.map(|stamp| stamp.modified);
                    let wins = placed.get(path).is_none_or(|old| time(old.stamp) < time(stamp));
                    if wins {
                        placed.insert(path.to_owned(), Placed { stamp, is_own });
                    }
                    wins.then(|| path.to_owned())
                };
                unpack(content, ".".as_ref(), place).map(|()| placed)
            };
            placed = self.read("a checkpoint", bundle, work).await?;
        }
        // A name that is not UTF-8 cannot go into the upload plan, so that file is saved again.
        Ok(placed
            .into_iter()
            .filter(|(path, placed)| !placed.is_own && path.to_str().is_some())
            .map(|(path, placed)| (path, placed.stamp))
            .collect())
    }
}
