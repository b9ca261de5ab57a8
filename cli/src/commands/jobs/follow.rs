//! Following a job to its end, for `run`, `wait` and `logs`. They outlast any outage of the cluster.

use std::{
    cell::{Cell, RefCell},
    io::{self, IsTerminal},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish};
use remuda_common::{
    api::jobs::{JobSummary, JobView},
    base::ids::JobId,
    job::{ending::Ending, state::JobState},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::log_copy::LogCopy;
use crate::{
    client::{self, Client},
    local::signals::Interrupts,
    output,
};

pub const RETRY_AFTER: Duration = Duration::from_millis(250);
/// How long to keep asking for the rest of the log of a job that has ended.
const LOG_TIMEOUT: Duration = Duration::from_secs(60);

/// Each takes a connection.
const TASKS_AT_ONCE: usize = 128;

const TIMED_OUT: u8 = 124;
const NO_CODE: u8 = 125;
pub const CANCELLED: u8 = 130;

/// A job that was stopped has not succeeded, whatever code it chose to leave with.
fn exit_code(job: &JobSummary) -> u8 {
    match (job.exit_code.and_then(|code| u8::try_from(code).ok()), &job.ending) {
        (Some(code @ 1..), _) => code,
        _ if job.state == JobState::Succeeded => 0,
        (_, Some(Ending::TimeLimit { .. } | Ending::BookingEnded { .. })) => TIMED_OUT,
        _ if job.state == JobState::Cancelled => CANCELLED,
        _ => NO_CODE,
    }
}

/// Later tasks have no log.
fn tasks_begun(job: &JobSummary) -> u32 {
    job.array.map_or(u32::MAX, |counts| counts.begun)
}

fn report_end(job: &JobSummary) {
    let lead = if job.state == JobState::Cancelled { "was" } else { "failed:" };
    output::note(format_args!("job {} {lead} {}", job.id, output::or_dash(job.reason.as_ref())));
}

/// Says once that the cluster is away, and paces the retries.
#[derive(Default)]
pub struct Outage {
    since: Cell<Option<Instant>>,
    said: Cell<bool>,
    is_quiet: bool,
}

impl Outage {
    pub fn end(&self) {
        self.since.set(None);
        self.said.set(false);
    }

    fn length(&self) -> Duration {
        self.since.get().map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub async fn sit_out(&self, error: client::Error) -> Result<(), client::Error> {
        if !error.may_pass() {
            return Err(error);
        }
        self.since.set(self.since.get().or_else(|| Some(Instant::now())));
        // A restart is over before it is worth a word.
        if !self.is_quiet && self.length() > Duration::from_secs(2) && !self.said.replace(true) {
            output::note(format_args!("{error}; still trying, and the job is unaffected"));
        }
        sleep(RETRY_AFTER).await;
        Ok(())
    }
}

pub async fn until_ended(
    client: &Client,
    id: JobId,
    mut show: impl FnMut(&JobView),
) -> Result<JobSummary, client::Error> {
    let never = |job: &JobView| {
        show(job);
        false
    };
    Ok(until(client, id, never).await?.summary)
}

/// Shows what the job waits for, until it runs or has ended.
pub async fn until_begun(client: &Client, id: JobId) -> Result<JobView, client::Error> {
    let waiting = Waiting::default();
    let has_begun = |job: &JobView| {
        waiting.show(&job.summary);
        job.summary.state == JobState::Running
    };
    until(client, id, has_begun).await
}

/// Until the job has ended, or `holds` of it.
async fn until(
    client: &Client,
    id: JobId,
    holds: impl FnMut(&JobView) -> bool,
) -> Result<JobView, client::Error> {
    watch_until(client, id, Outage::default(), holds).await
}

/// The same, beside another watch that tells of outages.
pub async fn quietly_until(
    client: &Client,
    id: JobId,
    holds: impl FnMut(&JobView) -> bool,
) -> Result<JobView, client::Error> {
    watch_until(client, id, Outage { is_quiet: true, ..Outage::default() }, holds).await
}

async fn watch_until(
    client: &Client,
    id: JobId,
    outage: Outage,
    mut holds: impl FnMut(&JobView) -> bool,
) -> Result<JobView, client::Error> {
    loop {
        let watch = async {
            let mut response = client.send(client.get(&format!("jobs/{id}/watch"))).await?;
            let mut pending = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(|error| client.broken(error))? {
                outage.end();
                pending.extend(chunk);
                while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                    let job = client.decode::<JobView>(pending.drain(..=end).as_slice())?;
                    if holds(&job) || job.summary.state.is_final() {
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

/// Streams the logs until the job has ended and all of them are written. Also gives the error that
/// cut one short, if any did.
async fn follow(
    client: &Client,
    id: JobId,
    task: Option<&str>,
    mut show: impl FnMut(&JobSummary),
    before_output: impl Fn(),
) -> anyhow::Result<(JobSummary, Option<client::Error>)> {
    let ended = Cell::new(false);
    let begun_tasks = Cell::new(u32::MAX);
    let (tell, begun) = oneshot::channel();
    let watch = async {
        let mut tell = Some(tell);
        let job = until_ended(client, id, |job| {
            show(&job.summary);
            let has_begun = !matches!(job.summary.state, JobState::Pending | JobState::Starting);
            if let Some(tell) = tell.take_if(|_| has_begun) {
                // The copy may have failed and gone; its error is reported where it is awaited.
                drop(tell.send(job.clone()));
            }
        });
        let job = job.await?;
        ended.set(true);
        begun_tasks.set(tasks_begun(&job));
        anyhow::Ok(job)
    };
    let copy_one = async |mut copy: LogCopy| {
        let outage = Outage::default();
        let on_data = |has_output| {
            outage.end();
            if has_output {
                before_output();
            }
        };
        while let Err(error) = copy.resume(client, true, on_data).await {
            match error.downcast::<client::Error>()? {
                error @ (client::Error::Failed(_) | client::Error::Gone(_)) => {
                    return Ok(Some(error));
                }
                error if ended.get() && outage.length() > LOG_TIMEOUT => return Ok(Some(error)),
                error => outage.sit_out(error).await?,
            }
        }
        anyhow::Ok(None)
    };
    let copy_all = async {
        let job = begun.await?;
        if LogCopy::of(&job, task)?.nth(TASKS_AT_ONCE).is_some() {
            output::note(format_args!(
                "following {TASKS_AT_ONCE} tasks at a time; `logs -f --task` picks one"
            ));
        }
        let copies =
            LogCopy::of(&job, task)?.take_while(|(position, _)| *position < begun_tasks.get());
        let errors =
            stream::iter(copies).map(|(_, copy)| copy_one(copy)).buffer_unordered(TASKS_AT_ONCE);
        errors.try_fold(None, async |first: Option<_>, error| Ok(first.or(error))).await
    };
    tokio::try_join!(watch, copy_all)
}

pub async fn logs(
    client: &Client,
    id: JobId,
    task: Option<&str>,
    keep_following: bool,
) -> anyhow::Result<()> {
    if keep_following {
        // Only a refusal counts here, since following waits out a coordinator that is away.
        let refusal = crate::client::tasks::job_to_look_into(client, id, "log").await.err();
        refusal
            .filter(|error| {
                matches!(error.downcast_ref(), Some(crate::client::Error::UserError(_)))
            })
            .map_or(Ok(()), Err)?;
        let (_, cut_short) = follow(client, id, task, |_| {}, || {}).await?;
        return cut_short.map_or(Ok(()), |error| Err(error.into()));
    }
    // One node that does not answer must not hide the logs of the others.
    let mut cut_short = None;
    let job = crate::client::tasks::job_to_look_into(client, id, "log").await?;
    for (_, mut copy) in
        LogCopy::of(&job, task)?.take_while(|(position, _)| *position < tasks_begun(&job.summary))
    {
        if let Err(error) = copy.resume(client, false, drop).await {
            cut_short.replace(error.downcast::<client::Error>()?).iter().for_each(output::note);
        }
    }
    cut_short.map_or(Ok(()), |error| Err(error.into()))
}

/// For a reader who does not see the log, which has the same notes.
pub async fn end_with_notes(client: &Client, id: JobId) -> Result<JobSummary, client::Error> {
    let JobView { summary, tasks, spec, .. } = until(client, id, |_| false).await?;
    for task in tasks.iter().filter(|_| spec.is_some()) {
        for note in &task.notes {
            output::note(format_args!("job {id}, {}.{}: {note}", task.role, task.index))
        }
    }
    Ok(summary)
}

pub async fn wait(client: &Client, ids: &[JobId]) -> anyhow::Result<u8> {
    let mut code = 0;
    for &id in ids {
        let job = end_with_notes(client, id).await?;
        if job.state != JobState::Succeeded {
            report_end(&job);
        }
        code = if code == 0 { exit_code(&job) } else { code };
    }
    Ok(code)
}

/// What a job is waiting for: a spinner on a terminal, and elsewhere a line for each new reason.
#[derive(Default)]
struct Waiting {
    spinner: RefCell<Option<ProgressBar>>,
    said: RefCell<String>,
}

fn spinner() -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}

impl Waiting {
    fn show(&self, job: &JobSummary) {
        let reason = job
            .reason
            .as_deref()
            .filter(|_| matches!(job.state, JobState::Pending | JobState::Starting));
        let Some(reason) = reason else { return self.clear() };
        self.spinner
            .borrow_mut()
            .get_or_insert_with(spinner)
            .set_message(format!("job {}: {reason}", job.id));
        // A pull's figures change all the time.
        let gist = if job.state == JobState::Pending {
            reason
        } else {
            reason.split(' ').next().unwrap_or(reason)
        };
        if !io::stderr().is_terminal()
            && gist != "starting"
            && self.said.replace(gist.to_owned()) != gist
        {
            output::note(format_args!("job {}: {reason}", job.id));
        }
    }

    fn clear(&self) {
        self.spinner.take();
    }
}

pub async fn cancel(client: &Client, id: JobId) -> Result<(), client::Error> {
    let outage = Outage::default();
    while let Err(error) = client.send(client.post(&format!("jobs/{id}/cancel"))).await {
        outage.sit_out(error).await?;
    }
    Ok(())
}

pub async fn run(client: &Client, id: JobId, mut interrupts: Interrupts) -> anyhow::Result<u8> {
    let waiting = Waiting::default();
    let to_the_end = async {
        let followed = follow(client, id, None, |job| waiting.show(job), || waiting.clear()).await;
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
    Ok(conclude(&job, cut_short))
}

/// As `run`, except that nothing here stops the job.
pub async fn look_on(client: &Client, id: JobId) -> anyhow::Result<u8> {
    let waiting = Waiting::default();
    let (job, cut_short) =
        follow(client, id, None, |job| waiting.show(job), || waiting.clear()).await?;
    Ok(conclude(&job, cut_short))
}

/// Says what the output has not, and gives the exit code.
pub fn conclude(job: &JobSummary, cut_short: Option<client::Error>) -> u8 {
    if let Some(error) = cut_short {
        output::note(format_args!("the output above is not whole: {error}"));
    }
    if !matches!(job.ending, Some(Ending::Exited { signal: None, .. })) {
        report_end(job);
    }
    exit_code(job)
}
