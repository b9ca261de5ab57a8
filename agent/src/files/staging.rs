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
use remuda_bundles::{Error, Remote, Stamp, consume, make_directories, unpack};
use remuda_client::routes;
use remuda_common::{
    base::{error::UserError, units::Bytes},
    job::{
        bundle::{Bundle, Digest},
        ending::NextTry,
        files::{CONTENT, InnerPath, Input, Source, Upload, Workspace},
    },
    protocol::agent::{Launch, Progress, Staging, UpstreamArtifacts},
};

use super::{Desk, git, inputs};
use crate::{Node, failure::Failure, off_thread, state_dir::AttemptDirectory, trace::Trace};

/// After this, another node may have a better way to the store.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Files, links and directories of the checkpoint that other tasks of the gang have saved. Unless they change, this task
/// does not save them again, or no file could ever be deleted from a checkpoint.
pub(crate) type Borrowed = BTreeMap<PathBuf, Option<Stamp>>;

fn failure(what: impl Display) -> impl FnOnce(Error) -> Failure {
    move |error| match error {
        Error::Io(error) if error.kind() == io::ErrorKind::StorageFull => {
            // One job's files may be too large for a disk that suits every other job.
            Failure::Retry(format!("{what}: {error}"), NextTry::Later)
        }
        Error::Unreachable(cause) => Failure::Node(cause),
        Error::Refused(mistake) => Failure::Staging(format!("{what}: {}", mistake.message)),
        Error::Io(error) => Failure::Staging(format!("{what}: {error}")),
    }
}

fn bundle_of(upload: &Upload) -> Result<Bundle, Error> {
    Ok(upload.bundle.ok_or_else(|| UserError::new("it was never uploaded"))?)
}

struct Stager<'a, Show> {
    node: &'a Arc<Node>,
    desk: Desk,
    remote: Remote,
    trace: &'a Trace,
    show: Show,
    done: Bytes,
    total: Bytes,
}

pub(crate) async fn stage(
    node: &Arc<Node>,
    directory: &AttemptDirectory,
    launch: &Arc<Launch>,
    trace: &Trace,
    show: impl FnMut(Progress),
) -> Result<Borrowed, Failure> {
    let Some(Staging { files, git_login, .. }) = &launch.staging else {
        return Ok(Borrowed::new());
    };
    let link = launch.link.clone();
    let remote =
        crate::off_thread(|| Remote::new(link, TIMEOUT)).await.map_err(failure("the store"))?;
    let desk = Desk { user: launch.user.clone(), folder: directory.workspace() };
    let mut stager = Stager { node, desk, remote, trace, show, done: Bytes(0), total: Bytes(0) };
    // Asked even where nothing is expected, so that no job runs whose outputs could not be sent.
    let UpstreamArtifacts { outputs, checkpoints } =
        stager.inheritance().await.map_err(failure("its inputs"))?;
    let uploads = files.uploads().into_iter().filter_map(|upload| upload.bundle);
    stager.total = uploads
        .chain(outputs.iter().map(|it| it.1))
        .chain(checkpoints.iter().map(|it| it.0))
        .map(|bundle| bundle.size)
        .sum();

    match &files.workspace {
        Some(Workspace::Git(source)) => {
            (stager.show)(Progress::Cloning);
            git::clone(node, &stager.desk, launch, source, git_login.as_ref())
                .await
                .map_err(failure(format!("cannot clone {source}")))?;
            trace.say(format!("cloned {source}")).await;
        }
        Some(Workspace::Upload(upload)) => {
            let work =
                |content: &mut dyn Read| unpack(content, ".".as_ref(), |path, _| Some(path.into()));
            let staged = async { stager.read("the workspace", bundle_of(upload)?, work).await };
            staged.await.map_err(failure("the workspace"))?;
        }
        None => {}
    }
    for input in &files.inputs {
        stager.input(input).await.map_err(failure(&input.source))?;
    }
    stager.outputs(outputs).await.map_err(failure("the outputs that it takes"))?;
    stager.checkpoints(checkpoints).await.map_err(failure("its checkpoint"))
}

impl<Show: FnMut(Progress)> Stager<'_, Show> {
    async fn inheritance(&mut self) -> Result<UpstreamArtifacts, Error> {
        (self.show)(Progress::Staging { done: Bytes(0), total: Bytes(0) });
        let artifacts = self.remote.call(routes::agent::upstream_artifacts()).await?;
        Ok(artifacts
            .ok_or_else(|| UserError::new("a job that it takes outputs from is no longer known"))?)
    }

    /// With whether the node had it.
    async fn chunk(
        &mut self,
        digest: Digest,
        may_cache: bool,
    ) -> Result<(bytes::Bytes, bool), Error> {
        let node = self.node.clone();
        let user = self.desk.user.name.clone();
        let of_thread = (node.clone(), user.clone());
        let cached = off_thread(move || {
            let mut content = Vec::new();
            of_thread
                .0
                .cache
                .find(&of_thread.1, digest)?
                .map(|mut file| file.read_to_end(&mut content))
                .transpose()?;
            io::Result::Ok(Some(content).filter(|content| Digest::of(content) == digest))
        });
        if let Some(content) = cached.await? {
            return Ok((content.into(), true));
        }
        let content = self.remote.chunk(digest).await?;
        let copy = content.clone();
        let keep = move || {
            let Some(mut draft) = node.cache.draft(Bytes::of(copy.len()))? else { return Ok(()) };
            draft.write_all(&copy)?;
            node.cache.keep(&user, digest, draft)
        };
        if may_cache && let Err(error) = off_thread(keep).await {
            tracing::warn!("cannot cache a chunk: {error}");
        }
        Ok((content, false))
    }

    /// `work` reads the bundle as the user, in the workspace.
    async fn read<T: Send + 'static>(
        &mut self,
        what: &str,
        bundle: Bundle,
        work: impl FnOnce(&mut dyn Read) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let _turn = self.node.transfers.acquire().await.map_err(io::Error::other)?;
        let desk = self.desk.clone();
        let trace = self.trace;
        let mut cached = Bytes(0);
        // One that does not fit would only push all else out.
        let may_cache = bundle.size <= self.node.cache.limit;
        let chunks =
            bundle.read_manifest(&self.chunk(bundle.manifest, may_cache).await?.0)?.0.into_iter();
        let pieces = stream::try_unfold(
            (self, chunks, &mut cached),
            |(this, mut chunks, cached)| async move {
                let Some((digest, _)) = chunks.next() else { return Ok(None) };
                let (content, was_cached) = this.chunk(digest, may_cache).await?;
                *cached += Bytes::of(content.len() * usize::from(was_cached));
                this.done += Bytes::of(content.len());
                (this.show)(Progress::Staging { done: this.done, total: this.total });
                Ok(Some((content, (this, chunks, cached))))
            },
        );
        let result = consume(pieces, move |content| desk.work(|| work(content))).await?;
        trace
            .say(format!("staged {what}: {}, with {cached} from the node's cache", bundle.size))
            .await;
        Ok(result)
    }

    /// Later ones replace earlier ones, except that what a task was only given does not replace what
    /// another has written.
    async fn outputs(&mut self, bundles: Vec<(InnerPath, Bundle)>) -> Result<(), Error> {
        let mut written = BTreeSet::new();
        for (to, bundle) in bundles {
            let what = format!("earlier outputs, for {to}");
            let work = move |content: &mut dyn Read| {
                let place = |path: &Path, stamp: Option<Stamp>| {
                    let whole = to.path().join(path);
                    let counts = stamp.is_none_or(Stamp::is_written) || !written.contains(&whole);
                    written.extend(stamp.is_some_and(Stamp::is_written).then_some(whole));
                    counts.then(|| path.to_owned())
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
        let own = input.clone();
        match &input.source {
            Source::Job(_) => Ok(()),
            Source::Url(url) => {
                let was_cached =
                    inputs::download(self.node, &self.desk, url, input, &mut self.show).await?;
                self.trace
                    .say(format!(
                        "{} {url}",
                        if was_cached { "the node's cache has" } else { "downloaded" }
                    ))
                    .await;
                Ok(())
            }
            Source::Upload(upload) if input.unpack || input.sha256.is_some() => {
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
                    inputs::place(&mut file, &own, mode, None)
                };
                self.read(&what, bundle_of(upload)?, work).await
            }
            Source::Upload(upload) => {
                let place = move |path: &Path, _| {
                    Some(PathBuf::from_iter(
                        own.to.path().iter().chain(path.strip_prefix(CONTENT).ok()?),
                    ))
                };
                self.read(&what, bundle_of(upload)?, |content| unpack(content, ".".as_ref(), place))
                    .await
            }
        }
    }

    /// Every task gets what all have saved. Of two files with one path, the newer counts.
    async fn checkpoints(&mut self, mut bundles: Vec<(Bundle, bool)>) -> Result<Borrowed, Error> {
        let mut placed = BTreeMap::<PathBuf, (Option<Stamp>, bool)>::new();
        // Its own comes first, and so wins a tie.
        bundles.sort_by_key(|(_, is_own)| !is_own);
        for (bundle, is_own) in bundles {
            let work = move |content: &mut dyn Read| {
                let place = |path: &Path, stamp: Option<Stamp>| {
                    let time = |stamp: Option<Stamp>| stamp.map(|stamp| stamp.modified);
                    let counts = placed.get(path).is_none_or(|(old, _)| time(*old) < time(stamp));
                    placed.extend(counts.then(|| (path.to_owned(), (stamp, is_own))));
                    counts.then(|| path.to_owned())
                };
                unpack(content, ".".as_ref(), place).map(|()| placed)
            };
            placed = self.read("a checkpoint", bundle, work).await?;
        }
        // A name that is not text could not be written down, so that file is saved again.
        Ok(placed
            .into_iter()
            .filter(|(path, (_, is_own))| !is_own && path.to_str().is_some())
            .map(|(path, (stamp, _))| (path, stamp))
            .collect())
    }
}
