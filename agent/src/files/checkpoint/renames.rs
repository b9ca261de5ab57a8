//! Learns from the kernel which entries of a checkpoint the job has renamed into place.
//!
//! File times cannot tell. A rename often falls in the same tick as the last write, and `cp -a` sets
//! times even after it has failed. What was not watched counts as not renamed, which is the safe side.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
};
use remuda_client::lock;
use remuda_common::base::ids::AttemptId;
use tokio::io::{Interest, unix::AsyncFd};

use super::evidence::Entry;
use crate::{base::off_thread, files::snapshot::node_time};

/// All programs of one user share a few thousand watches, so only the newest directories get one.
const MAX_DIRECTORIES_PER_ATTEMPT: usize = 32;
const MAX_NAMES_PER_DIRECTORY: usize = 1024;
/// Enough to empty the kernel's queue. A job that fills it faster must not keep the reader for ever.
const MAX_READS: usize = 2048;

const NAME_CHANGES: AddWatchFlags = AddWatchFlags::IN_MOVE
    .union(AddWatchFlags::IN_CREATE)
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_ONLYDIR)
    .union(AddWatchFlags::IN_DONT_FOLLOW);

struct WatchedDirectory {
    attempt: AttemptId,
    /// The entries that were renamed into place, and when. Closing a file after writing removes it.
    renamed: BTreeMap<OsString, Duration>,
}

type WatchedDirectories = BTreeMap<WatchDescriptor, WatchedDirectory>;

/// Watches the checkpoints of all attempts, since a user may have only 128 inotify instances.
pub(in crate::files) struct Renames {
    inotify: Inotify,
    directories: Mutex<WatchedDirectories>,
}

impl Renames {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        Ok(Self { inotify, directories: Mutex::default() })
    }

    /// Reads events as they come. That gives each rename its time, and keeps one job's events from
    /// overflowing the queue that all attempts share.
    pub async fn follow(self: Arc<Self>) -> io::Result<()> {
        let descriptor = self.inotify.as_fd();
        // SAFETY: the descriptor is borrowed, so it stays open for as long as `queue` lives.
        #[allow(unsafe_code)]
        let queue = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        loop {
            queue.readable().await?.clear_ready();
            let renames = self.clone();
            off_thread(move || renames.read_events(&mut lock(&renames.directories))).await;
        }
    }

    /// Marks the `entries` of the directory `checkpoint` that were renamed into place, and watches its
    /// directories from now on. This blocks, and must run as the user in the workspace.
    pub fn mark(&self, attempt: AttemptId, checkpoint: &Path, entries: &mut [Entry]) {
        let watches = self.add_watches(attempt, checkpoint, entries);
        let mut directories = lock(&self.directories);
        for watch in watches.values() {
            let unseen = || WatchedDirectory { attempt, renamed: BTreeMap::new() };
            directories.entry(*watch).or_insert_with(unseen);
        }
        self.read_events(&mut directories);
        for entry in entries {
            let watch = entry.path.parent().and_then(|parent| watches.get(parent));
            let directory = watch.and_then(|watch| directories.get(watch));
            let name = entry.path.file_name().unwrap_or_default();
            entry.renamed_at = directory.and_then(|directory| directory.renamed.get(name).copied());
        }
        let wanted: BTreeSet<_> = watches.into_values().collect();
        self.remove_watches(&mut directories, attempt, &wanted);
    }

    pub fn forget(&self, attempt: AttemptId) {
        self.remove_watches(&mut lock(&self.directories), attempt, &BTreeSet::new());
    }

    /// A directory that is watched already keeps its watch, even under a new name.
    fn add_watches(
        &self,
        attempt: AttemptId,
        checkpoint: &Path,
        entries: &[Entry],
    ) -> BTreeMap<PathBuf, WatchDescriptor> {
        let mut directories: Vec<_> =
            entries.iter().filter(|entry| entry.status.is_directory).collect();
        directories.sort_by_key(|entry| (entry.path != checkpoint, Reverse(entry.status.modified)));
        directories.truncate(MAX_DIRECTORIES_PER_ATTEMPT);
        let inside = directories
            .into_iter()
            .map(|entry| (entry.path.as_path(), NAME_CHANGES | AddWatchFlags::IN_CLOSE_WRITE));
        // The job may rename a whole directory to the checkpoint's name.
        let above = checkpoint.parent().map(|parent| (parent, NAME_CHANGES));

        let mut watches = BTreeMap::new();
        for (path, events) in inside.chain(above) {
            match self.inotify.add_watch(&Path::new(".").join(path), events) {
                Ok(watch) => drop(watches.insert(path.to_owned(), watch)),
                Err(error) => tracing::debug!(%attempt, "cannot watch its checkpoint: {error}"),
            }
        }
        watches
    }

    fn remove_watches(
        &self,
        directories: &mut WatchedDirectories,
        attempt: AttemptId,
        wanted: &BTreeSet<WatchDescriptor>,
    ) {
        let unwanted = directories.extract_if(.., |watch, directory| {
            directory.attempt == attempt && !wanted.contains(watch)
        });
        for (watch, _) in unwanted {
            // The kernel has removed the watch of a deleted directory by itself.
            if let Err(error) = self.inotify.rm_watch(watch)
                && error != Errno::EINVAL
            {
                tracing::warn!(%attempt, "cannot stop watching its checkpoint: {error}");
            }
        }
    }

    fn read_events(&self, directories: &mut WatchedDirectories) {
        for _ in 0..MAX_READS {
            match self.inotify.read_events() {
                Ok(events) => events.into_iter().for_each(|event| apply(directories, event)),
                Err(Errno::EAGAIN) => return,
                Err(error) => {
                    tracing::warn!("cannot read the changes to checkpoints: {error}");
                    break;
                }
            }
        }
        forget_renames(directories);
    }
}

fn apply(directories: &mut WatchedDirectories, event: InotifyEvent) {
    if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
        return forget_renames(directories);
    }
    let Some((directory, name)) = directories.get_mut(&event.wd).zip(event.name) else { return };
    if !event.mask.contains(AddWatchFlags::IN_MOVED_TO) {
        directory.renamed.remove(&name);
    } else if directory.renamed.len() < MAX_NAMES_PER_DIRECTORY {
        directory.renamed.insert(name, node_time());
    }
}

/// Any event that was missed may have been a write.
fn forget_renames(directories: &mut WatchedDirectories) {
    for directory in directories.values_mut() {
        directory.renamed.clear();
    }
}
