//! Following a job to its end, for `run`, `wait` and `logs`. They outlast any outage of the cluster.

use std::{
    cell::{Cell, RefCell},
    io::{self, IsTerminal},
    time::Duration,
};

use indicatif::ProgressBar;
use remuda_common::{
    api::{JobState, JobSummary, JobView, LogFormat, LogQuery},
    ending::Ending,
    ids::JobId,
};
use remuda_init::frame::{Frame, Frames, Stream, gap_notice};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep},
};

use crate::{
    client::{self, Client},
    output,
};

pub const RETRY_AFTER: Duration = Duration::from_millis(250);
/// How long to keep asking for the rest of the log of a job that has ended.
const LOG_PATIENCE: Duration = Duration::from_secs(60);

const TIMED_OUT: u8 = 124;
const NO_CODE: u8 = 125;
const CANCELLED: u8 = 130;

/// A job that was stopped has not succeeded, whatever code it chose to leave with.
fn exit_code(job: &JobSummary) -> u8 {
    match (job.exit_code.and_then(|code| u8::try_from(code).ok()), &job.ending) {
        (Some(code @ 1..), _) => code,
        _ if job.state == JobState::Succeeded => 0,
        (_, Some(Ending::TimeLimit { .. })) => TIMED_OUT,
        (_, Some(Ending::Cancelled { .. })) => CANCELLED,
        _ => NO_CODE,
    }
}

fn report_end(job: &JobSummary) {
    let lead = if job.state == JobState::Cancelled { "was" } else { "failed:" };
    output::note(format_args!("job {} {lead} {}", job.id, output::or_dash(job.reason.as_ref())));
}

/// Says once that the cluster is away, and paces the retries.
#[derive(Default)]
struct Outage {
    since: Cell<Option<Instant>>,
    said: Cell<bool>,
}

impl Outage {
    fn end(&self) {
        self.since.set(None);
        self.said.set(false);
    }

    fn length(&self) -> Duration {
        self.since.get().map_or(Duration::ZERO, |since| since.elapsed())
    }

    async fn sit_out(&self, error: client::Error) -> Result<(), client::Error> {
        if !error.may_pass() {
            return Err(error);
        }
        self.since.set(self.since.get().or_else(|| Some(Instant::now())));
        // A restart is over before it is worth a word.
        if self.length() > Duration::from_secs(2) && !self.said.replace(true) {
            output::note(format_args!("{error}; still trying, and the job is unaffected"));
        }
        sleep(RETRY_AFTER).await;
        Ok(())
    }
}

async fn until_ended(
    client: &Client,
    id: JobId,
    mut show: impl FnMut(&JobSummary),
) -> Result<JobSummary, client::Error> {
    let outage = Outage::default();
    loop {
        let watch = async {
            let mut response = client.send(client.get(&format!("jobs/{id}/watch"))).await?;
            let mut pending = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(|error| client.broken(error))? {
                outage.end();
                pending.extend(chunk);
                while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                    let job = client.decode::<JobView>(pending.drain(..=end).as_slice())?.summary;
                    show(&job);
                    if job.state.is_final() {
                        return Ok(job);
                    }
                }
            }
            Err(client::Error::Interrupted("the coordinator hung up".to_owned()))
        };
        match watch.await {
            Ok(job) => return Ok(job),
            Err(error) => outage.sit_out(error).await?,
        }
    }
}

/// Writes a log's frames to this process's own two streams, each byte once.
#[derive(Default)]
struct LogCopy {
    offset: u64,
}

impl LogCopy {
    async fn write(&mut self, frames: &[Frame<'_>]) -> io::Result<()> {
        for run in frames.chunk_by(|a, b| a.stream == b.stream && a.end() == b.offset) {
            if run[0].offset > self.offset {
                emit(tokio::io::stderr(), gap_notice(run[0].offset - self.offset).as_bytes())
                    .await?;
            }
            let new = run.iter().filter_map(|frame| frame.from_offset(self.offset));
            let bytes = new.map(|frame| frame.bytes).collect::<Vec<_>>().concat();
            match run[0].stream {
                _ if bytes.is_empty() => {}
                Stream::Stdout => emit(tokio::io::stdout(), &bytes).await?,
                Stream::Stderr => emit(tokio::io::stderr(), &bytes).await?,
            }
            self.offset = run.iter().map(Frame::end).fold(self.offset, u64::max);
        }
        Ok(())
    }

    async fn resume(
        &mut self,
        client: &Client,
        id: JobId,
        follow: bool,
        mut on_data: impl FnMut(bool),
    ) -> anyhow::Result<()> {
        let query = LogQuery { offset: self.offset, follow, format: Some(LogFormat::Frames) };
        let mut response = client.send(client.get(&format!("jobs/{id}/log")).query(&query)).await?;
        let mut pending = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| client.broken(error))? {
            pending.extend(chunk);
            let mut frames = Frames(&pending);
            let whole: Vec<Frame<'_>> = frames.by_ref().collect();
            let used = pending.len() - frames.0.len();
            on_data(whole.iter().any(|frame| !frame.bytes.is_empty()));
            self.write(&whole).await?;
            pending.drain(..used);
        }
        Ok(())
    }
}

async fn emit(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

/// Streams the log until the job has ended and all of it is written.
async fn follow(
    client: &Client,
    id: JobId,
    show: impl FnMut(&JobSummary),
    before_output: impl Fn(),
) -> anyhow::Result<(JobSummary, Option<client::Error>)> {
    let ended = Cell::new(false);
    let watch = async {
        let job = until_ended(client, id, show).await?;
        ended.set(true);
        anyhow::Ok(job)
    };
    let copy = async {
        let (mut copy, outage) = (LogCopy::default(), Outage::default());
        let on_data = |has_output| {
            outage.end();
            if has_output {
                before_output();
            }
        };
        while let Err(error) = copy.resume(client, id, true, on_data).await {
            match error.downcast::<client::Error>()? {
                error @ client::Error::Failed(_) => return Ok(Some(error)),
                error if ended.get() && outage.length() > LOG_PATIENCE => return Ok(Some(error)),
                error => outage.sit_out(error).await?,
            }
        }
        Ok(None)
    };
    tokio::try_join!(watch, copy)
}

pub async fn logs(client: &Client, id: JobId, keep_following: bool) -> anyhow::Result<()> {
    if !keep_following {
        return LogCopy::default().resume(client, id, false, drop).await;
    }
    let (_, cut_short) = follow(client, id, |_| {}, || {}).await?;
    cut_short.map_or(Ok(()), |error| Err(error.into()))
}

pub async fn wait(client: &Client, ids: &[JobId]) -> anyhow::Result<u8> {
    let mut code = 0;
    for &id in ids {
        let job = until_ended(client, id, |_| {}).await?;
        if job.state != JobState::Succeeded {
            report_end(&job);
        }
        code = if code == 0 { exit_code(&job) } else { code };
    }
    Ok(code)
}

/// What a job is waiting for: a spinner on a terminal, and elsewhere a line for each new reason.
struct Waiting {
    spinner: ProgressBar,
    said: RefCell<String>,
}

impl Waiting {
    fn show(&self, job: &JobSummary) {
        let reason =
            job.reason.as_deref().filter(|_| job.started_at.is_none() && !job.state.is_final());
        let Some(reason) = reason else { return self.clear() };
        self.spinner.set_message(format!("job {}: {reason}", job.id));
        let gist =
            reason.split(" (").next().unwrap_or(reason).split(" on ").next().unwrap_or(reason);
        if !io::stderr().is_terminal()
            && gist != "starting"
            && self.said.replace(gist.to_owned()) != gist
        {
            output::note(format_args!("job {}: {reason}", job.id));
        }
    }

    fn clear(&self) {
        if !self.spinner.is_finished() {
            self.spinner.finish_and_clear();
        }
    }
}

pub struct Interrupts([Signal; 2]);

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

async fn cancel(client: &Client, id: JobId) -> Result<(), client::Error> {
    let outage = Outage::default();
    while let Err(error) = client.send(client.post(&format!("jobs/{id}/cancel"))).await {
        outage.sit_out(error).await?;
    }
    Ok(())
}

pub async fn run(client: &Client, id: JobId, mut interrupts: Interrupts) -> anyhow::Result<u8> {
    let waiting = Waiting { spinner: ProgressBar::new_spinner(), said: RefCell::default() };
    waiting.spinner.enable_steady_tick(Duration::from_millis(120));
    let to_the_end = async {
        let followed = follow(client, id, |job| waiting.show(job), || waiting.clear()).await;
        // Nobody reads the output any more, which ends a command in any other pipeline too.
        if followed.as_ref().is_err_and(output::is_broken_pipe) {
            cancel(client, id).await?;
        }
        followed.map_err(|error| error.context(format!("stopped following job {id}")))
    };
    let interrupted_twice = async {
        interrupts.next().await;
        waiting.clear();
        output::note(format_args!("cancelling job {id}; Ctrl-C again to stop waiting for it"));
        tokio::select! {
            Err(error) = cancel(client, id) => Err(error),
            () = interrupts.next() => Ok(()),
        }
    };
    let (job, cut_short) = tokio::select! {
        followed = to_the_end => followed?,
        left = interrupted_twice => return Ok(left.map(|()| CANCELLED)?),
    };
    if let Some(error) = cut_short {
        output::note(format_args!("the output above is not whole: {error}"));
    }
    if !matches!(job.ending, Some(Ending::Exited { .. })) {
        report_end(&job);
    }
    Ok(exit_code(&job))
}
