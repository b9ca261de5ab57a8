//! Passes the standard input of `run` to its job's first task. It goes on where it was after an outage,
//! and starts again for a new attempt.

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
use remuda_common::{
    api::jobs::{JobView, SessionQuery},
    base::{ids::JobId, units::Bytes},
    job::{process::InputKind, state::JobState},
};
use remuda_wire::session::{Message, PIECE};
use tokio::{sync::mpsc, time::sleep};

use crate::{
    client::{
        self, Client,
        session::{Outgoing, Session},
    },
    commands::jobs::follow::{self, RETRY_AFTER},
    local::files::STDIN,
};

/// How much of the latest input is kept, to be sent again. Far less is ever in flight.
const KEPT: Bytes = Bytes::mib(64);
/// The pause between tries to open a session doubles each time.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(3);
const LOOK_FOR_THE_FOREGROUND_EVERY: Duration = Duration::from_millis(200);

fn is_in_the_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// A pager at the end of a pipe needs the keyboard for itself.
fn may_have_a_pager() -> bool {
    fs::metadata("/dev/stdout").is_ok_and(|output| output.file_type().is_fifo())
}

/// None for /dev/null and a directory, and for a terminal that another program may be reading.
pub fn kind() -> Option<InputKind> {
    if io::stdin().is_terminal() {
        return (!is_in_the_background() && !may_have_a_pager()).then_some(InputKind::Terminal);
    }
    let device = |path| {
        let found = fs::metadata(path).ok().filter(|found| found.file_type().is_char_device());
        found.map(|found| found.rdev())
    };
    let is_null = device(STDIN).is_some_and(|own| Some(own) == device("/dev/null"));
    (!is_null && !Path::new(STDIN).is_dir()).then_some(InputKind::Stream)
}

/// Reads until the end. This blocks.
fn read_pieces(pieces: &mpsc::Sender<io::Result<Vec<u8>>>, was_a_terminal: bool) -> io::Result<()> {
    // With this signal blocked, a read from the background fails, and does not stop the process.
    SigSet::from(Signal::SIGTTIN).thread_block()?;
    let mut piece = vec![0; PIECE];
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
                // A terminal that has hung up is none any more. Its job goes on without input.
                if !io::stdin().is_terminal() {
                    return Ok(());
                }
                thread::sleep(LOOK_FOR_THE_FOREGROUND_EVERY);
            }
            Err(error) => return Err(error),
        }
    }
}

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

    /// The next piece from this offset, or nothing at the end of the input.
    async fn piece_at(&mut self, offset: u64) -> anyhow::Result<Vec<u8>> {
        let Some(start) = offset.checked_sub(self.kept_from) else {
            bail!("it has started again, and only the last {KEPT} of its input is kept");
        };
        if start < self.kept.len() as u64 {
            return Ok(self.kept.range(start as usize..).take(PIECE).copied().collect());
        }
        let piece = self.pieces.recv().await.transpose().context("cannot read standard input")?;
        let piece = piece.unwrap_or_default();
        self.kept.extend(&piece);
        let excess = self.kept.len().saturating_sub(KEPT.length());
        self.kept.drain(..excess);
        self.kept_from += excess as u64;
        Ok(piece)
    }

    /// Returns only an error of the input itself. A session that has broken is for its reader to report.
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

/// Waits until a later attempt of the task than `done` runs, and gives its number.
async fn next_attempt(
    client: &Client,
    job: JobId,
    task: u32,
    done: u32,
) -> Result<u32, client::Error> {
    let running = |view: &JobView| {
        let own = view.tasks.iter().find(|own| own.id == task && own.state == JobState::Running);
        own.map(|own| own.attempt).filter(|attempt| *attempt > done)
    };
    // A watch leaves out the tasks of an array, so those are asked for once any of them runs.
    let is_running_array =
        |view: &JobView| view.tasks.is_empty() && view.summary.state == JobState::Running;
    loop {
        let mut view = follow::quietly_until(client, job, |view| {
            running(view).is_some() || is_running_array(view)
        })
        .await?;
        if is_running_array(&view) {
            match client.call(client.get(&format!("jobs/{job}?from={task}"))).await {
                Ok(with_tasks) => view = with_tasks,
                Err(error) if error.may_pass() => {}
                Err(error) => return Err(error),
            }
        }
        if let Some(attempt) = running(&view) {
            return Ok(attempt);
        }
        let has_ended = view.tasks.iter().any(|own| own.id == task && own.state.is_final());
        if has_ended || view.summary.state.is_final() {
            return pending().await;
        }
        sleep(RETRY_AFTER).await;
    }
}

/// Returns only when the job cannot get its input.
pub async fn pass(client: &Client, job: JobId, task: u32) -> anyhow::Error {
    let mut input = None;
    let was_a_terminal = io::stdin().is_terminal();
    let query = SessionQuery { task: Some(task), as_owner: false };
    let mut done = 0;
    let mut pause = SHORTEST_PAUSE;
    loop {
        let attempt = match next_attempt(client, job, task, done).await {
            Ok(attempt) => attempt,
            // Following the job meets the same error, and reports it.
            Err(_) => return pending().await,
        };
        let Ok(mut session) = Session::open(client, job, &query, &Message::Input).await else {
            // The task has only just begun or ended, or the cluster is away.
            sleep(pause).await;
            pause = MAX_PAUSE.min(2 * pause);
            continue;
        };
        pause = SHORTEST_PAUSE;
        // Until the job runs, what is typed stays in the terminal, where its user can still edit it.
        let input = input.get_or_insert_with(|| Input::open(was_a_terminal));
        tokio::select! {
            error = input.send_from(session.offset, &mut session.outgoing) => return error,
            last_word = session.incoming.next() => match last_word {
                Ok(Message::Eof) => done = attempt,
                _ => sleep(RETRY_AFTER).await,
            },
        }
    }
}
