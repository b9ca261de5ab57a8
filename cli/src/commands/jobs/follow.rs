//! `logs` and `wait`, and following a job's output to its end for `run` and `attach`. All of these
//! outlast any outage of the cluster.

use std::{cell::Cell, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::{
        job_updates::CancelQuery,
        jobs::{JobSummary, JobView},
        logs::{LogQuery, TASKS_FOLLOWED_AT_ONCE},
    },
    base::ids::JobId,
    job::{ending::Ending, state::JobState},
};
use tokio::sync::oneshot;

use super::{
    log_copy::{LogCopy, LogOptions},
    watch::{self, Outage, WaitDisplay},
};
use crate::{
    client::{CopyError, tasks},
    exit_code,
    local::signals::Interrupts,
    output,
};

/// How long to keep asking for the rest of a log after its job has ended.
const LOG_TIMEOUT: Duration = Duration::from_secs(60);

/// A job that was followed to its end.
struct Followed {
    job: JobView,
    /// The first error that cut one of the job's logs short.
    log_error: Option<Error>,
    /// How many bytes the logs have lacked.
    missing_bytes: u64,
}

/// The code with which a command exits for a job that has ended. A job that was stopped has not
/// succeeded, even if its command exited with 0.
fn exit_code_of(job: &JobSummary) -> u8 {
    if let Some(Ok(code @ 1..)) = job.exit_code.map(u8::try_from) {
        return code;
    }
    match (job.state, &job.ending) {
        (JobState::Succeeded, _) => exit_code::SUCCESS,
        (_, Some(Ending::TimeLimit { .. } | Ending::BookingEnded { .. })) => exit_code::TIMED_OUT,
        (JobState::Cancelled, _) => exit_code::CANCELLED,
        _ => exit_code::JOB_FAILED,
    }
}

/// Whether the task at this position has a log. An array's tasks start in order, and the later ones
/// may never have started.
fn has_log(job: &JobSummary, position: u32) -> bool {
    job.array.is_none_or(|counts| position < counts.begun)
}

fn report_failure(job: &JobSummary) {
    let verb = if job.state == JobState::Cancelled { "was" } else { "failed:" };
    output::note(format_args!("job {} {verb} {}", job.id, output::or_dash(job.reason.as_ref())));
}

/// Says how to fetch what a job has left. A user who has named the outputs knows of them already.
pub fn report_results(job: &JobView) {
    if let Some(spec) = job.spec.as_ref().filter(|spec| spec.files.outputs.is_empty())
        && let Some(advice) = job.summary.fetch_advice(spec)
    {
        output::note(format_args!("job {} has left files: {advice}", job.summary.id));
    }
}

/// Reports how a job ended unless its command simply exited, and gives the exit code.
pub fn conclude(job: &JobSummary) -> u8 {
    if !matches!(job.ending, Some(Ending::Exited { signal: None, .. })) {
        report_failure(job);
    }
    exit_code_of(job)
}

impl Followed {
    fn conclude(self) -> u8 {
        if let Some(error) = self.log_error {
            output::note(format_args!("the output above is not whole: {error}"));
        } else if self.missing_bytes > 0 {
            let missing = self.missing_bytes;
            output::note(format_args!("the output above is not whole: it lacks {missing} bytes"));
        }
        report_results(&self.job);
        conclude(&self.job.summary)
    }

    /// The output of `run` may be a program's input, so output that is not whole is a failure.
    fn conclude_run(self) -> u8 {
        let is_whole = self.log_error.is_none() && self.missing_bytes == 0;
        match self.conclude() {
            exit_code::SUCCESS if !is_whole => exit_code::FAILURE,
            code => code,
        }
    }
}

/// Copies one task's log to its end. Gives the error that cut the log short, if there was one.
async fn follow_task(
    client: &Client,
    log: &mut LogCopy,
    has_job_ended: &Cell<bool>,
    display: Option<&WaitDisplay>,
) -> Result<Option<Error>, CopyError> {
    let mut outage = Outage::reported();
    loop {
        let on_data = |has_output| {
            outage.end();
            if has_output && let Some(display) = display {
                display.clear();
            }
        };
        let error = match log.follow(client, on_data).await {
            Ok(()) => return Ok(None),
            Err(CopyError::Cluster(error)) => error,
            Err(error) => return Err(error),
        };
        let is_lost = matches!(error, Error::Failed(_) | Error::Gone(_));
        if is_lost || (has_job_ended.get() && outage.duration() > LOG_TIMEOUT) {
            return Ok(Some(error));
        }
        outage.wait_to_retry(error).await?;
    }
}

/// Copies the logs of the selected tasks, until the job has ended and all of them are written.
async fn follow_job(
    client: &Client,
    id: JobId,
    options: LogOptions<'_>,
    display: Option<&WaitDisplay>,
) -> Result<Followed, CopyError> {
    let missing_bytes = Cell::new(0);
    let has_ended = Cell::new(false);
    // Until the job has ended, any task may yet start.
    let started_tasks = Cell::new(u32::MAX);
    let (start_sender, start_receiver) = oneshot::channel();

    let watch_job = async {
        let mut start_sender = Some(start_sender);
        let on_view = |job: &JobView| {
            if let Some(display) = display {
                display.show(&job.summary);
            }
            let has_started = !matches!(job.summary.state, JobState::Pending | JobState::Starting);
            if has_started && let Some(sender) = start_sender.take() {
                // The receiver lives for as long as this future is polled.
                drop(sender.send(job.clone()));
            }
            false
        };
        let job = watch::until(client, id, Outage::reported(), on_view).await?;
        has_ended.set(true);
        if let Some(counts) = job.summary.array {
            started_tasks.set(counts.begun);
        }
        Ok::<_, CopyError>(job)
    };
    let copy_logs = async {
        // The sender is dropped unused only if the watch fails, and then the watch's error is reported.
        let Ok(job) = start_receiver.await else { return Ok(None) };
        if tasks::select(&job, options.task)?.nth(TASKS_FOLLOWED_AT_ONCE).is_some() {
            output::note(format_args!(
                "following {TASKS_FOLLOWED_AT_ONCE} tasks at a time; `logs -f --task` picks one"
            ));
        }
        let logs =
            LogCopy::for_tasks(&job, options)?.take_while(|log| log.position < started_tasks.get());
        let follow = async |mut log: LogCopy| {
            let error = follow_task(client, &mut log, &has_ended, display).await;
            missing_bytes.set(missing_bytes.get() + log.missing_bytes);
            error
        };
        stream::iter(logs)
            .map(&follow)
            .buffer_unordered(TASKS_FOLLOWED_AT_ONCE)
            .try_fold(None, async |first: Option<Error>, error| Ok(first.or(error)))
            .await
    };
    let (job, log_error) = tokio::try_join!(watch_job, copy_logs)?;
    Ok(Followed { job, log_error, missing_bytes: missing_bytes.get() })
}

/// `logs`.
pub async fn logs(
    client: &Client,
    id: JobId,
    options: LogOptions<'_>,
    keep_following: bool,
) -> anyhow::Result<()> {
    let job = tasks::fetch_private_job(client, id, routes::job_log(id, &LogQuery::default())).await;
    match job {
        Err(error @ Error::Refused(_)) => Err(error.into()),
        // Following does without this view of the job, and waits for a coordinator that is down.
        _ if keep_following => match follow_job(client, id, options, None).await?.log_error {
            Some(error) => Err(error.into()),
            None => Ok(()),
        },
        job => Ok(print_logs(client, &job?, options).await?),
    }
}

/// Prints what the selected tasks have written so far. One node that does not answer must not hide the
/// logs of the others, so this goes on after an error.
async fn print_logs(
    client: &Client,
    job: &JobView,
    options: LogOptions<'_>,
) -> Result<(), CopyError> {
    let mut errors = output::LastError::default();
    let logs = LogCopy::for_tasks(job, options)?;
    for mut log in logs.take_while(|log| has_log(&job.summary, log.position)) {
        match log.print_so_far(client).await {
            Ok(()) => {}
            Err(CopyError::Cluster(error)) => errors.push(error),
            Err(error) => return Err(error),
        }
    }
    Ok(errors.into_result()?)
}

/// Waits for a job to end, and prints its tasks' notes. This is for a user who does not see the job's
/// log, which has the same notes.
pub async fn wait_and_print_notes(client: &Client, id: JobId) -> Result<JobSummary, Error> {
    let job = watch::until_ended(client, id).await?;
    if job.spec.is_some() {
        for task in &job.tasks {
            for note in &task.notes {
                output::note(format_args!("job {id}, {}.{}: {note}", task.role, task.index));
            }
        }
    }
    report_results(&job);
    Ok(job.summary)
}

/// `wait`. Gives the exit code of the first job that did not succeed.
pub async fn wait(client: &Client, ids: &[JobId]) -> anyhow::Result<u8> {
    let mut code = exit_code::SUCCESS;
    for &id in ids {
        let job = wait_and_print_notes(client, id).await?;
        if job.state != JobState::Succeeded {
            report_failure(&job);
        }
        if code == exit_code::SUCCESS {
            code = exit_code_of(&job);
        }
    }
    Ok(code)
}

/// Cancels a job, and keeps trying through an outage.
pub async fn cancel(client: &Client, id: JobId) -> Result<(), Error> {
    let mut outage = Outage::reported();
    while let Err(error) = client.send(routes::cancel_job(id, &CancelQuery::default())).await {
        outage.wait_to_retry(error).await?;
    }
    Ok(())
}

/// Follows the job of `run`, and gives its exit code. Ctrl-C cancels the job, and a second Ctrl-C stops
/// waiting for it. `task` selects the logs, as `--task` does.
pub async fn follow_or_cancel(
    client: &Client,
    id: JobId,
    task: Option<&str>,
    mut interrupts: Interrupts,
) -> anyhow::Result<u8> {
    let display = WaitDisplay::default();
    let follow = async {
        let options = LogOptions { task, is_attached: true, ..LogOptions::default() };
        let followed = follow_job(client, id, options, Some(&display)).await;
        // Nobody reads the output any more, which would end any other command in a pipeline too.
        if followed.as_ref().is_err_and(CopyError::is_broken_pipe) {
            cancel(client, id).await?;
        }
        followed.map_err(|error| {
            anyhow::Error::from(error).context(format!("stopped following job {id}"))
        })
    };
    let interrupted_twice = async {
        interrupts.next().await;
        display.clear();
        output::note(format_args!("cancelling job {id}; Ctrl-C again to stop waiting for it"));
        tokio::select! {
            Err(error) = cancel(client, id) => Err(error),
            () = interrupts.next() => Ok(exit_code::CANCELLED),
        }
    };
    tokio::select! {
        followed = follow => Ok(followed?.conclude_run()),
        code = interrupted_twice => Ok(code?),
    }
}

/// Follows a job for `attach`, and gives its exit code. Nothing here stops the job.
pub async fn follow_only(client: &Client, id: JobId) -> anyhow::Result<u8> {
    let display = WaitDisplay::default();
    Ok(follow_job(client, id, LogOptions::default(), Some(&display)).await?.conclude())
}
