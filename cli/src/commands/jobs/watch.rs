//! Waits for a job to reach a state, through any outage of the cluster.

use std::{
    cell::RefCell,
    io::{self, IsTerminal},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish};
use remuda_client::{
    Client, Error,
    retry::{self, Backoff},
    routes,
};
use remuda_common::{
    api::jobs::{JobSummary, JobView},
    base::{error::UserError, ids::JobId},
    job::state::JobState,
};
use tokio::time::Instant;

use crate::output;

/// An outage that is shorter than this, such as a restart, is not worth a message.
const REPORT_OUTAGE_AFTER: Duration = Duration::from_secs(2);

/// Paces the retries of a stream while the cluster is unavailable, and reports each outage once.
pub struct Outage {
    started_at: Option<Instant>,
    is_reported: bool,
    is_quiet: bool,
    backoff: Backoff,
}

impl Outage {
    pub fn reported() -> Self {
        let backoff = Backoff::new(retry::during_outage());
        Self { started_at: None, is_reported: false, is_quiet: false, backoff }
    }

    /// For a stream that runs beside another one, which reports the outages.
    pub fn quiet() -> Self {
        Self { is_quiet: true, ..Self::reported() }
    }

    /// Records that the cluster has answered.
    pub fn end(&mut self) {
        self.started_at = None;
        self.is_reported = false;
        self.backoff.reset();
    }

    pub fn duration(&self) -> Duration {
        self.started_at.map_or(Duration::ZERO, |start| start.elapsed())
    }

    /// Pauses before the next try if the error is transient, and otherwise returns the error.
    pub async fn wait_to_retry(&mut self, error: Error) -> Result<(), Error> {
        if !error.is_transient() {
            return Err(error);
        }
        self.started_at.get_or_insert_with(Instant::now);
        if !self.is_quiet && !self.is_reported && self.duration() > REPORT_OUTAGE_AFTER {
            self.is_reported = true;
            output::note(format_args!("{error}; still trying, and the job is unaffected"));
        }
        self.backoff.wait().await;
        Ok(())
    }
}

/// Watches a job until `condition` holds or the job has ended. `condition` sees every view of the job,
/// including the last.
pub async fn until(
    client: &Client,
    id: JobId,
    mut outage: Outage,
    mut condition: impl FnMut(&JobView) -> bool,
) -> Result<JobView, Error> {
    loop {
        let one_connection = async {
            let mut views = client.stream_lines(routes::watch_job(id)).await?;
            while let Some(job) = views.next().await? {
                outage.end();
                if condition(&job) || job.summary.state.is_final() {
                    return Ok(job);
                }
            }
            Err(Error::Interrupted(UserError::new("the coordinator hung up")))
        };
        match one_connection.await {
            Ok(job) => return Ok(job),
            Err(error) => outage.wait_to_retry(error).await?,
        }
    }
}

pub async fn until_ended(client: &Client, id: JobId) -> Result<JobView, Error> {
    until(client, id, Outage::reported(), |_| false).await
}

/// Shows what a job is waiting for, until the job runs or has ended.
pub async fn until_running(client: &Client, id: JobId) -> Result<JobView, Error> {
    let display = WaitDisplay::default();
    let is_running = |job: &JobView| {
        display.show(&job.summary);
        job.summary.state == JobState::Running
    };
    until(client, id, Outage::reported(), is_running).await
}

/// Shows what a job is waiting for: as a spinner on a terminal, and elsewhere as a line for each new reason.
#[derive(Default)]
pub struct WaitDisplay {
    spinner: RefCell<Option<ProgressBar>>,
    last_topic: RefCell<String>,
}

fn new_spinner() -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}

impl WaitDisplay {
    pub fn show(&self, job: &JobSummary) {
        let (JobState::Pending | JobState::Starting, Some(reason)) = (job.state, &job.reason)
        else {
            return self.clear();
        };
        let message = format!("job {}: {reason}", job.id);
        self.spinner.borrow_mut().get_or_insert_with(new_spinner).set_message(message.clone());

        // While a job starts, only the first word counts: the progress of a pull changes all the time.
        let topic = match reason.split_once(' ') {
            Some((first_word, _)) if job.state == JobState::Starting => first_word,
            _ => reason,
        };
        if io::stderr().is_terminal() || topic == "starting" || topic == *self.last_topic.borrow() {
            return;
        }
        self.last_topic.replace(topic.to_owned());
        output::note(message);
    }

    pub fn clear(&self) {
        self.spinner.take();
    }
}
