//! Answers the coordinator's requests for logs, and keeps each log until the coordinator has stored it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
    path::Path,
    sync::{Arc, Mutex},
};

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use remuda_client::{files::if_present, lock};
use remuda_common::{
    base::ids::AttemptId,
    protocol::agent::{LOG_WAIT, LogRequest, LogStatus},
};
use remuda_wire::{frame::Frame, reader::LogReader};
use tokio::{io::unix::AsyncFd, sync::watch, time::timeout};

use crate::{base::off_thread, bus::Bus, state_dir::StateDir};

const MAX_ANSWER_BYTES: usize = 256 * 1024;
const MAX_CONCURRENT_REQUESTS: usize = 1024;
const MAX_LOGS_PER_REPORT: usize = 64;

/// The finished logs, whose containers are gone, that wait for the coordinator to store them.
#[derive(Default)]
pub struct KeptLogs(Mutex<BTreeSet<AttemptId>>);

impl KeptLogs {
    pub fn keep(&self, attempt: AttemptId) {
        lock(&self.0).insert(attempt);
    }

    pub fn contains(&self, attempt: AttemptId) -> bool {
        lock(&self.0).contains(&attempt)
    }

    /// The kept logs, up to as many as one report can list.
    pub fn to_report(&self) -> Vec<AttemptId> {
        lock(&self.0).iter().take(MAX_LOGS_PER_REPORT).copied().collect()
    }

    fn forget(&self, attempt: AttemptId) {
        lock(&self.0).remove(&attempt);
    }
}

/// Lets tokio poll an inotify instance.
struct Changes(Inotify);

impl AsRawFd for Changes {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// The reply to one request.
struct Answer {
    status: LogStatus,
    body: Vec<u8>,
}

impl Answer {
    const ABSENT: Self = Self { status: LogStatus::Absent, body: Vec::new() };
}

/// Serves the logs in the state directory.
pub struct LogServer {
    bus: Bus,
    state_dir: Arc<StateDir>,
    kept: Arc<KeptLogs>,
    changes: AsyncFd<Changes>,
    /// Dropping a sender wakes the requests that wait for a change in its directory.
    waiting: Mutex<HashMap<WatchDescriptor, watch::Sender<()>>>,
    /// The readers of earlier requests, which know where in its log each one stopped.
    readers: Mutex<BTreeMap<AttemptId, LogReader>>,
}

impl LogServer {
    pub fn new(bus: Bus, state_dir: Arc<StateDir>, kept: Arc<KeptLogs>) -> io::Result<Self> {
        let changes = Changes(Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?);
        // SAFETY: `Changes` owns its descriptor, and never closes or replaces it while it lives.
        #[allow(unsafe_code)]
        let changes = unsafe { AsyncFd::register(changes) }?;
        Ok(Self {
            bus,
            state_dir,
            kept,
            changes,
            waiting: Mutex::default(),
            readers: Mutex::default(),
        })
    }

    pub async fn run(&self, requests: Subscriber) -> anyhow::Result<()> {
        let serving =
            requests.for_each_concurrent(MAX_CONCURRENT_REQUESTS, |request| self.handle(request));
        tokio::select! {
            () = serving => anyhow::bail!("the connection to NATS was closed"),
            failed = self.wake_followers() => failed,
        }
    }

    /// The watch is one-shot, so a job that nobody follows costs the agent nothing, however much it writes.
    fn next_change(&self, directory: &Path) -> io::Result<watch::Receiver<()>> {
        let mut waiting = lock(&self.waiting);
        let flags = AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_ONESHOT;
        let watch = self.changes.get_ref().0.add_watch(directory, flags)?;
        Ok(waiting.entry(watch).or_default().subscribe())
    }

    async fn wake_followers(&self) -> anyhow::Result<()> {
        loop {
            let read = |changes: &Changes| Ok(changes.0.read_events()?);
            for event in self.changes.async_io(tokio::io::Interest::READABLE, read).await? {
                lock(&self.waiting).remove(&event.wd);
            }
        }
    }

    async fn handle(&self, request: Message) {
        let answer = self.answer(&request.payload).await.unwrap_or_else(|error| Answer {
            status: LogStatus::Failed,
            body: error.to_string().into(),
        });
        self.bus.reply(request, [&[answer.status as u8], answer.body.as_slice()].concat()).await;
    }

    async fn answer(&self, request: &[u8]) -> io::Result<Answer> {
        match serde_json::from_slice(request)? {
            LogRequest::Read { attempt, offset, wait: false } => self.read(attempt, offset).await,
            LogRequest::Read { attempt, offset, wait: true } => self.follow(attempt, offset).await,
            LogRequest::Measure { attempt } => {
                let directory = self.state_dir.attempt(attempt);
                let end = off_thread(move || directory.log_bytes()).await?;
                let mut body = Vec::new();
                Frame::end_mark(end.0).encode(&mut body);
                Ok(Answer { status: LogStatus::CaughtUp, body })
            }
            LogRequest::Release { attempt } => {
                if self.kept.contains(attempt) {
                    let directory = self.state_dir.attempt(attempt);
                    let removed = off_thread(move || directory.remove()).await;
                    self.kept.forget(attempt);
                    lock(&self.readers).remove(&attempt);
                    removed?;
                }
                Ok(Answer::ABSENT)
            }
        }
    }

    /// Reads from an offset, and waits a while if there is nothing there yet.
    async fn follow(&self, attempt: AttemptId, offset: u64) -> io::Result<Answer> {
        // Watch first and read second, or a write between the two would wake nobody.
        let change = if_present(self.next_change(&self.state_dir.attempt(attempt).log()))?;
        let answer = self.read(attempt, offset).await?;
        if answer.body.is_empty()
            && let Some(mut change) = change
            && timeout(LOG_WAIT.duration(), change.changed()).await.is_ok()
        {
            return self.read(attempt, offset).await;
        }
        Ok(answer)
    }

    async fn read(&self, attempt: AttemptId, offset: u64) -> io::Result<Answer> {
        let max_bytes = MAX_ANSWER_BYTES.min(self.bus.max_message_bytes() / 2);
        let directory = self.state_dir.attempt(attempt);
        let earlier_reader = lock(&self.readers).remove(&attempt);
        let read = off_thread(move || {
            let reader = match earlier_reader {
                Some(reader) => Some(reader),
                None => directory.log_reader()?,
            };
            let Some(mut reader) = reader else { return Ok(None) };
            let piece = if_present(reader.read(offset, max_bytes))?;
            io::Result::Ok(piece.map(|piece| (reader, piece)))
        });
        let Some((reader, (body, has_more))) = read.await? else { return Ok(Answer::ABSENT) };
        // Only the reader of a log that has content is kept, because an empty log is never released.
        if offset > 0 || !body.is_empty() {
            lock(&self.readers).insert(attempt, reader);
        }
        let status = if has_more { LogStatus::More } else { LogStatus::CaughtUp };
        Ok(Answer { status, body })
    }
}
