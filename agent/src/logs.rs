//! Answers the coordinator's requests for logs, and keeps each log until it has been stored.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
    path::Path,
    sync::{Arc, Mutex},
};

use futures_util::StreamExt;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use remuda_client::lock;
use remuda_common::{
    base::ids::AttemptId,
    protocol::agent::{LOG_WAIT, LogRequest, LogStatus},
};
use remuda_wire::{frame::Frame, reader::Reader};
use tokio::{io::unix::AsyncFd, sync::watch, time::timeout};

use crate::{Node, off_thread, state_dir::if_present};

const MAX_ANSWER: usize = 256 * 1024;
const REQUESTS_AT_ONCE: usize = 1024;
const LOGS_PER_REPORT: usize = 64;

struct Changes(Inotify);

impl AsRawFd for Changes {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

pub(crate) struct Logs {
    changes: AsyncFd<Changes>,
    /// Dropping a sender wakes the requests that wait on its directory.
    waiting: Mutex<HashMap<WatchDescriptor, watch::Sender<()>>>,
    readers: Mutex<BTreeMap<AttemptId, Reader>>,
    /// Logs whose containers are gone.
    kept: Mutex<BTreeSet<AttemptId>>,
}

impl Logs {
    pub fn new() -> io::Result<Self> {
        let changes = Changes(Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?);
        // SAFETY: `Changes` owns its descriptor, and never closes or replaces it while it lives.
        #[allow(unsafe_code)]
        let changes = unsafe { AsyncFd::register(changes) }?;
        Ok(Self {
            changes,
            waiting: Mutex::default(),
            readers: Mutex::default(),
            kept: Mutex::default(),
        })
    }

    pub fn keep(&self, attempt: AttemptId) {
        lock(&self.kept).insert(attempt);
    }

    pub fn is_kept(&self, attempt: AttemptId) -> bool {
        lock(&self.kept).contains(&attempt)
    }

    pub fn kept(&self) -> Vec<AttemptId> {
        lock(&self.kept).iter().take(LOGS_PER_REPORT).copied().collect()
    }

    /// One-shot, so a job that nobody follows costs the agent nothing however much it writes.
    fn next_change(&self, directory: &Path) -> io::Result<watch::Receiver<()>> {
        let mut waiting = lock(&self.waiting);
        let flags = AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ONESHOT;
        let watch = self.changes.get_ref().0.add_watch(directory, flags)?;
        Ok(waiting.entry(watch).or_default().subscribe())
    }

    pub async fn wake_followers(&self) -> anyhow::Result<()> {
        loop {
            let read = |changes: &Changes| Ok(changes.0.read_events()?);
            for event in self.changes.async_io(tokio::io::Interest::READABLE, read).await? {
                lock(&self.waiting).remove(&event.wd);
            }
        }
    }
}

pub(crate) async fn serve(
    node: &Arc<Node>,
    requests: async_nats::Subscriber,
) -> anyhow::Result<()> {
    let handle = async |message: async_nats::Message| {
        let answer = match serde_json::from_slice(&message.payload) {
            Ok(request) => answer(node, request).await,
            Err(error) => Err(error.into()),
        };
        let (status, body) = answer.unwrap_or_else(|e| (LogStatus::Failed, e.to_string().into()));
        if let Some(reply) = message.reply {
            node.bus.send(reply.into_string(), [&[status as u8], body.as_slice()].concat()).await;
        }
    };
    requests.for_each_concurrent(REQUESTS_AT_ONCE, handle).await;
    anyhow::bail!("the connection to NATS was closed")
}

async fn answer(node: &Arc<Node>, request: LogRequest) -> io::Result<(LogStatus, Vec<u8>)> {
    match request {
        LogRequest::Read { attempt, offset, wait } => {
            // Watch first and read second, or a write between the two would wake nobody.
            let directory = node.store.attempt(attempt).log();
            let change = if wait { if_present(node.logs.next_change(&directory))? } else { None };
            let (status, frames) = read(node, attempt, offset).await?;
            if let Some(mut change) = change.filter(|_| frames.is_empty())
                && timeout(LOG_WAIT.duration(), change.changed()).await.is_ok()
            {
                return read(node, attempt, offset).await;
            }
            Ok((status, frames))
        }
        LogRequest::Measure { attempt } => {
            let directory = node.store.attempt(attempt);
            let mut frame = Vec::new();
            Frame::end_mark(off_thread(move || directory.log_bytes()).await?.0).encode(&mut frame);
            Ok((LogStatus::CaughtUp, frame))
        }
        LogRequest::Release { attempt } => {
            if node.logs.is_kept(attempt) {
                let directory = node.store.attempt(attempt);
                let removed = off_thread(move || directory.remove()).await;
                lock(&node.logs.kept).remove(&attempt);
                lock(&node.logs.readers).remove(&attempt);
                removed?;
            }
            Ok((LogStatus::Absent, Vec::new()))
        }
    }
}

async fn read(
    node: &Arc<Node>,
    attempt: AttemptId,
    offset: u64,
) -> io::Result<(LogStatus, Vec<u8>)> {
    let most = MAX_ANSWER.min(node.bus.largest_message() / 2);
    let node = node.clone();
    let read = off_thread(move || {
        let used_before = lock(&node.logs.readers).remove(&attempt);
        let reader =
            used_before.map_or_else(|| node.store.attempt(attempt).log_reader(), |r| Ok(Some(r)));
        let Some(mut reader) = reader? else { return Ok(None) };
        let read = if_present(reader.read(offset, most))?;
        if read.as_ref().is_some_and(|(frames, _)| offset > 0 || !frames.is_empty()) {
            lock(&node.logs.readers).insert(attempt, reader);
        }
        io::Result::Ok(read)
    });
    Ok(match read.await? {
        Some((frames, true)) => (LogStatus::More, frames),
        Some((frames, false)) => (LogStatus::CaughtUp, frames),
        None => (LogStatus::Absent, Vec::new()),
    })
}
