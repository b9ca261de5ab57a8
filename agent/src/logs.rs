//! Answers the coordinator's requests for logs, and deletes what the coordinator has stored.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    ops::Bound,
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
    protocol::agent::{LOG_WAIT, LogRead, LogRequest, LogStatus, MAX_LOG_REPLY},
};
use remuda_wire::{
    frame::{Frame, without_times},
    reader::LogReader,
};
use tokio::{
    io::unix::AsyncFd,
    sync::{Semaphore, watch},
    time::timeout,
};

use crate::{base::off_thread, bus::Bus, state_dir::StateDir};

/// Answers of this size go out a few at a time, so that a heartbeat never queues behind many.
const LARGE_ANSWER_BYTES: usize = 16 * 1024;
const LARGE_ANSWERS_AT_ONCE: usize = 2;
const MAX_CONCURRENT_REQUESTS: usize = 4096;
const MAX_LOGS_PER_REPORT: usize = 64;

/// The finished logs, whose containers are gone, that wait for the coordinator to store them.
#[derive(Default)]
pub struct KeptLogs {
    attempts: Mutex<BTreeSet<AttemptId>>,
    /// The last attempt of the previous report, if that report could not list them all.
    reported_up_to: Mutex<Option<AttemptId>>,
}

impl KeptLogs {
    pub fn keep(&self, attempt: AttemptId) {
        lock(&self.attempts).insert(attempt);
    }

    pub fn contains(&self, attempt: AttemptId) -> bool {
        lock(&self.attempts).contains(&attempt)
    }

    /// The kept logs, up to as many as one report can list. Reports take them in turns, so that logs
    /// which wait for a slow reader keep no other log from being stored.
    pub fn to_report(&self) -> Vec<AttemptId> {
        let attempts = lock(&self.attempts);
        let mut reported_up_to = lock(&self.reported_up_to);
        let from = match *reported_up_to {
            Some(last) if attempts.len() > MAX_LOGS_PER_REPORT => Bound::Excluded(last),
            _ => Bound::Unbounded,
        };
        let later = attempts.range((from, Bound::Unbounded));
        let listed: Vec<_> = later.take(MAX_LOGS_PER_REPORT).copied().collect();
        *reported_up_to = listed.last().copied().filter(|last| Some(last) != attempts.last());
        listed
    }

    fn forget(&self, attempt: AttemptId) {
        lock(&self.attempts).remove(&attempt);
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
    /// The readers of earlier requests, which know their way around their logs.
    readers: Mutex<BTreeMap<AttemptId, Arc<Mutex<LogReader>>>>,
    large_answers: Semaphore,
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
            large_answers: Semaphore::new(LARGE_ANSWERS_AT_ONCE),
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

    /// The watch is one-shot, so a job costs the agent one event for each request, however much it writes.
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
        let payload = [&[answer.status as u8], answer.body.as_slice()].concat();
        if payload.len() < LARGE_ANSWER_BYTES {
            return self.bus.reply(request, payload).await;
        }
        let _turn = self.large_answers.acquire().await;
        self.bus.reply(request, payload).await;
        self.bus.flush().await;
    }

    async fn answer(&self, request: &[u8]) -> io::Result<Answer> {
        match serde_json::from_slice(request)? {
            LogRequest::Read(read) if read.wait => self.follow(read).await,
            LogRequest::Read(read) => self.read(read).await,
            LogRequest::Measure { attempt } => {
                let end = self.with_reader(attempt, LogReader::end).await?;
                let mut body = Vec::new();
                Frame::end_mark(end.unwrap_or(0)).encode(&mut body);
                Ok(Answer { status: LogStatus::CaughtUp, body })
            }
            LogRequest::Trim { attempt, offset, is_followed } => {
                self.with_reader(attempt, move |reader| reader.trim(offset)).await?;
                let directory = self.state_dir.attempt(attempt);
                off_thread(move || directory.set_followed(is_followed)).await?;
                Ok(Answer { status: LogStatus::CaughtUp, body: Vec::new() })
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
    async fn follow(&self, read: LogRead) -> io::Result<Answer> {
        // Watch first and read second, or a write between the two would wake nobody.
        let change = if_present(self.next_change(&self.state_dir.attempt(read.attempt).log()))?;
        let answer = self.read(read).await?;
        if answer.body.is_empty()
            && let Some(mut change) = change
            && timeout(read.max_wait.unwrap_or(LOG_WAIT).duration(), change.changed()).await.is_ok()
        {
            return self.read(read).await;
        }
        Ok(answer)
    }

    async fn read(&self, read: LogRead) -> io::Result<Answer> {
        let own_limit = MAX_LOG_REPLY.min(self.bus.max_message_bytes() / 2);
        let max_bytes = read.max_bytes.map_or(own_limit, |wanted| wanted.min(own_limit));
        let piece =
            self.with_reader(read.attempt, move |reader| reader.read(read.offset, max_bytes));
        let Some((frames, has_more)) = piece.await? else { return Ok(Answer::ABSENT) };
        // An empty log is never released, so its reader would stay for ever.
        if read.offset == 0 && frames.is_empty() {
            lock(&self.readers).remove(&read.attempt);
        }
        let status = if has_more { LogStatus::More } else { LogStatus::CaughtUp };
        Ok(Answer { status, body: if read.with_times { frames } else { without_times(&frames) } })
    }

    /// Runs `work` on a blocking thread. Returns `None` if the node does not have the log.
    async fn with_reader<T: Send + 'static>(
        &self,
        attempt: AttemptId,
        work: impl FnOnce(&mut LogReader) -> io::Result<T> + Send + 'static,
    ) -> io::Result<Option<T>> {
        let known = lock(&self.readers).get(&attempt).cloned();
        let reader = match known {
            Some(reader) => reader,
            None => {
                let directory = self.state_dir.attempt(attempt);
                let Some(reader) = off_thread(move || directory.log_reader()).await? else {
                    return Ok(None);
                };
                let reader = Arc::new(Mutex::new(reader));
                lock(&self.readers).insert(attempt, reader.clone());
                reader
            }
        };
        let result = if_present(off_thread(move || work(&mut lock(&reader))).await)?;
        if result.is_none() {
            lock(&self.readers).remove(&attempt);
        }
        Ok(result)
    }
}

#[cfg(test)]
#[test]
fn reports_list_every_kept_log_in_turn() {
    let kept = KeptLogs::default();
    for job in 1..=100 {
        kept.keep(format!("{job}-0-1").parse().unwrap());
    }
    let jobs = || kept.to_report().iter().map(|attempt| attempt.job.0).collect::<Vec<_>>();
    for expected in [1..=64, 65..=100, 1..=64] {
        assert_eq!(jobs(), Vec::from_iter(expected));
    }
}
