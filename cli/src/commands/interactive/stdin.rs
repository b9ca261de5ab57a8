//! Forwards the standard input of `run` to its job's first task. After an outage the input continues
//! where it was, and a new attempt gets it again from the start.

use std::{
    collections::VecDeque,
    fs,
    future::pending,
    io::{self, IsTerminal, Read},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
    thread,
    time::Duration,
};

use anyhow::{Context, bail};
use nix::{
    errno::Errno,
    sys::signal::{SigSet, Signal},
    unistd::{getpgrp, tcgetpgrp},
};
use remuda_client::{
    Client, Error,
    retry::{self, Backoff},
    routes,
};
use remuda_common::{
    api::jobs::{JobView, SessionQuery, TaskPage},
    base::{ids::JobId, units::Bytes},
    job::{process::InputKind, state::JobState},
};
use remuda_wire::session::{CHUNK_SIZE, Message};
use tokio::sync::mpsc;

use crate::{
    client::session::{Outgoing, Session},
    commands::jobs::watch::{self, Outage},
    local::files::STDIN,
};

/// How much of the latest input is kept, to be sent again. Far less is ever in flight.
const MAX_KEPT: Bytes = Bytes::mib(64);
/// The bounds of the pause between tries to open a session.
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(3);
const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(200);

fn is_in_the_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// A pager at the end of a pipe needs the keyboard for itself.
fn may_have_a_pager() -> bool {
    fs::metadata("/dev/stdout").is_ok_and(|output| output.file_type().is_fifo())
}

/// The device number, if the path is a character device.
fn character_device(path: &str) -> Option<u64> {
    let metadata = fs::metadata(path).ok()?;
    metadata.file_type().is_char_device().then(|| metadata.rdev())
}

/// What this process's standard input is, if it should be forwarded. It is not forwarded if it is
/// /dev/null, a directory, or a terminal that another program may be reading.
pub fn kind() -> Option<InputKind> {
    if io::stdin().is_terminal() {
        let is_contested = is_in_the_background() || may_have_a_pager();
        return if is_contested { None } else { Some(InputKind::Terminal) };
    }
    let device = character_device(STDIN);
    let is_null = device.is_some() && device == character_device("/dev/null");
    if is_null || Path::new(STDIN).is_dir() { None } else { Some(InputKind::Stream) }
}

/// Sends standard input to a channel, until the input ends or the channel closes. This blocks.
fn read_pieces(pieces: &mpsc::Sender<io::Result<Vec<u8>>>, was_a_terminal: bool) -> io::Result<()> {
    // With this signal blocked, a read from the background fails, and does not stop the process.
    SigSet::from(Signal::SIGTTIN).thread_block()?;
    let mut piece = vec![0; CHUNK_SIZE];
    loop {
        match io::stdin().read(&mut piece) {
            Ok(0) => return Ok(()),
            Ok(length) => {
                if pieces.blocking_send(Ok(piece[..length].to_vec())).is_err() {
                    return Ok(());
                }
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(10))
            }
            Err(error) if was_a_terminal && error.raw_os_error() == Some(Errno::EIO as i32) => {
                // Either this process is in the background, or the terminal has hung up and no longer
                // counts as one. After a hang-up, the job goes on without input.
                if !io::stdin().is_terminal() {
                    return Ok(());
                }
                thread::sleep(FOREGROUND_POLL_INTERVAL);
            }
            Err(error) => return Err(error),
        }
    }
}

/// Standard input, with its latest part kept so that it can be sent again.
struct Input {
    pieces: mpsc::Receiver<io::Result<Vec<u8>>>,
    kept: VecDeque<u8>,
    /// The offset of the first byte that is kept.
    kept_from: u64,
}

impl Input {
    fn open(was_a_terminal: bool) -> Self {
        let (sender, pieces) = mpsc::channel(4);
        thread::spawn(move || {
            if let Err(error) = read_pieces(&sender, was_a_terminal) {
                // With the receiver gone, nobody needs the input any more.
                drop(sender.blocking_send(Err(error)));
            }
        });
        Self { pieces, kept: VecDeque::new(), kept_from: 0 }
    }

    /// The piece that starts at this offset. It is empty at the end of the input.
    async fn piece_at(&mut self, offset: u64) -> anyhow::Result<Vec<u8>> {
        let Some(start) = offset.checked_sub(self.kept_from) else {
            bail!("it has started again, and only the last {MAX_KEPT} of its input is kept");
        };
        if start < self.kept.len() as u64 {
            return Ok(self.kept.range(start as usize..).take(CHUNK_SIZE).copied().collect());
        }
        let piece = self.pieces.recv().await.transpose().context("cannot read standard input")?;
        let piece = piece.unwrap_or_default();
        self.kept.extend(&piece);
        let excess = self.kept.len().saturating_sub(MAX_KEPT.length());
        self.kept.drain(..excess);
        self.kept_from += excess as u64;
        Ok(piece)
    }

    /// Sends the input from an offset to its end. This returns only if the input itself fails. If the
    /// session breaks, its reader reports that.
    async fn send_from(&mut self, mut offset: u64, outgoing: &mut Outgoing) -> anyhow::Error {
        loop {
            let piece = match self.piece_at(offset).await {
                Ok(piece) => piece,
                Err(error) => return error,
            };
            offset += piece.len() as u64;
            let message = if piece.is_empty() { Message::Eof } else { Message::Data(piece) };
            if outgoing.send(&message).await.is_err() || message == Message::Eof {
                return pending().await;
            }
        }
    }
}

/// The number of the task's running attempt, if that is later than the attempt `after`.
fn running_attempt(job: &JobView, task_id: u32, after: u32) -> Option<u32> {
    let task = job.tasks.iter().find(|task| task.id == task_id)?;
    (task.state == JobState::Running && task.attempt > after).then_some(task.attempt)
}

/// A watch leaves out the tasks of an array, so they must be asked for once any of them runs.
fn is_running_array(job: &JobView) -> bool {
    job.tasks.is_empty() && job.summary.state == JobState::Running
}

/// Waits until the task runs an attempt that is later than `after`, and gives that attempt's number.
/// Gives `None` if the task ends first.
async fn next_attempt(
    client: &Client,
    id: JobId,
    task_id: u32,
    after: u32,
) -> Result<Option<u32>, Error> {
    let may_be_running =
        |job: &JobView| running_attempt(job, task_id, after).is_some() || is_running_array(job);
    let mut backoff = Backoff::new(retry::during_outage());
    loop {
        let mut job = watch::until(client, id, Outage::quiet(), may_be_running).await?;
        if is_running_array(&job) {
            match client.call(routes::show_job(id, &TaskPage { from: task_id })).await {
                Ok(job_with_tasks) => job = job_with_tasks,
                Err(error) if error.is_transient() => {}
                Err(error) => return Err(error),
            }
        }
        if let Some(attempt) = running_attempt(&job, task_id, after) {
            return Ok(Some(attempt));
        }
        let has_ended = job.tasks.iter().any(|task| task.id == task_id && task.state.is_final());
        if has_ended || job.summary.state.is_final() {
            return Ok(None);
        }
        backoff.wait().await;
    }
}

/// Forwards standard input to each attempt of a task. This returns only if the job cannot get its input.
pub async fn forward(client: &Client, id: JobId, task_id: u32) -> anyhow::Error {
    let was_a_terminal = io::stdin().is_terminal();
    let query = SessionQuery { task: Some(task_id), as_owner: false };
    let mut input = None;
    // The latest attempt that wants no more input.
    let mut finished_attempt = 0;
    let mut open_backoff = Backoff::new(retry::exponential(MIN_PAUSE, MAX_PAUSE));
    let mut reconnect_backoff = Backoff::new(retry::during_outage());
    loop {
        // The caller follows the job at the same time, and reports its end or the same error.
        let Ok(Some(attempt)) = next_attempt(client, id, task_id, finished_attempt).await else {
            return pending().await;
        };
        let Ok(mut session) = Session::open(client, id, &query, &Message::Input).await else {
            // The task has only just started or ended, or the cluster is unavailable.
            open_backoff.wait().await;
            continue;
        };
        open_backoff.reset();
        // Until the job runs, what is typed stays in the terminal, where the user can still edit it.
        let input = input.get_or_insert_with(|| Input::open(was_a_terminal));
        tokio::select! {
            error = input.send_from(session.offset, &mut session.outgoing) => return error,
            reply = session.incoming.next() => match reply {
                Ok(Message::Eof) => finished_attempt = attempt,
                _ => reconnect_backoff.wait().await,
            },
        }
    }
}
