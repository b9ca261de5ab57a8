//! `cancel`, `hold`, `release`, `update` and `retry`.

use std::cmp::Reverse;

use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::{
        job_updates::{CancelQuery, JobUpdate, RetryRequest},
        jobs::{JobFilter, JobSummary},
    },
    base::{
        error::UserError,
        ids::{ClassName, JobId},
        units::Seconds,
        wildcard::matches_wildcard,
    },
    job::{spec, state::JobState},
};

use super::{show, submit};
use crate::{
    job_args,
    output::{self, Format, or_dash},
};

/// The jobs to change: those with the given ids, or else your unfinished jobs that match every filter.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Selection {
    /// The ids of the jobs
    #[arg(value_name = "ID", group = "which", conflicts_with_all = ["mine", "name", "state", "class", "user"])]
    ids: Vec<JobId>,
    /// Select all of your unfinished jobs
    #[arg(long, group = "which")]
    mine: bool,
    /// Select your jobs with this name. `*` matches any text
    #[arg(long, group = "which")]
    name: Option<String>,
    /// Select your jobs in this state: `pending`, `starting` or `running`
    #[arg(long, group = "which")]
    state: Option<JobState>,
    /// Select your jobs in this class
    #[arg(long, group = "which")]
    class: Option<ClassName>,
    /// Select this user's jobs instead of yours (for admins). `*` matches any text
    #[arg(long, group = "which", conflicts_with = "mine")]
    user: Option<String>,
    /// Print the ids of the selected jobs, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// What to do to each selected job.
#[derive(Clone, Copy)]
pub enum Action {
    Cancel { kill: bool },
    Hold,
    Release,
}

impl Selection {
    fn matches(&self, job: &JobSummary) -> bool {
        self.name.as_ref().is_none_or(|pattern| matches_wildcard(pattern, &job.name))
            && self.user.as_ref().is_none_or(|pattern| matches_wildcard(pattern, job.user.as_str()))
            && self.state.is_none_or(|state| state == job.state)
            && self.class.as_ref().is_none_or(|class| *class == job.class)
    }

    async fn ids(&self, client: &Client) -> anyhow::Result<Vec<JobId>> {
        if !self.ids.is_empty() {
            return Ok(self.ids.clone());
        }
        if let Some(state) = self.state.filter(|state| state.is_final()) {
            return Err(
                UserError::new(format!("a job that is {state} can no longer be changed")).into()
            );
        }
        let filter = JobFilter { all: self.user.is_some(), ..JobFilter::default() };
        let mut jobs = show::fetch_all(client, filter).await?;
        jobs.retain(|job| self.matches(job));
        if jobs.is_empty() {
            output::note("no unfinished job matches");
        }
        // Pending jobs go first, from the newest. Otherwise one could start when a job that it depends
        // on, or waits behind, is cancelled.
        jobs.sort_by_key(|job| (job.state != JobState::Pending, Reverse(job.id)));
        Ok(jobs.into_iter().map(|job| job.id).collect())
    }

    pub async fn apply(&self, client: &Client, action: Action) -> anyhow::Result<()> {
        let ids = self.ids(client).await?;
        if self.dry_run {
            return ids.iter().try_for_each(output::print);
        }
        for_each_job(ids, async |id| apply_to_job(client, id, action).await).await
    }
}

async fn apply_to_job(client: &Client, id: JobId, action: Action) -> Result<(), Error> {
    let job = match action {
        Action::Cancel { kill } => {
            client.call(routes::cancel_job(id, &CancelQuery { kill })).await?
        }
        Action::Hold => Some(client.call(routes::hold_job(id)).await?),
        Action::Release => Some(client.call(routes::release_job(id)).await?),
    };
    output::note(match job {
        Some(job) => describe_state(job.summary),
        None => format!("job {id}: stopping what has begun since the backup"),
    });
    Ok(())
}

fn describe_state(job: JobSummary) -> String {
    let JobSummary { id, state, reason, held_by, .. } = job;
    match (state, reason) {
        (JobState::Succeeded | JobState::Failed, _) => format!("job {id} had already {state}"),
        (JobState::Running, None) if held_by.is_some() => {
            format!("job {id} runs on, and is held if it returns to the queue")
        }
        (_, Some(reason)) => format!("job {id}: {reason}"),
        (_, None) => format!("job {id}: {state}"),
    }
}

/// Changes every job, even if some fail. This returns the last error, and prints the others.
pub async fn for_each_job(
    ids: Vec<JobId>,
    change: impl AsyncFn(JobId) -> Result<(), Error>,
) -> anyhow::Result<()> {
    let mut errors = output::LastError::default();
    for id in ids {
        if let Err(error) = change(id).await {
            errors.push(error);
        }
    }
    Ok(errors.into_result()?)
}

#[derive(clap::Args)]
pub struct UpdateArgs {
    /// The ids of the jobs
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobId>,
    /// The new priority
    #[arg(long, value_name = "N", allow_hyphen_values = true, value_parser = spec::priority)]
    priority: Option<i32>,
    /// The new time limit, counted from the job's start
    #[arg(long, value_name = "DURATION")]
    time: Option<Seconds>,
    /// The new class
    #[arg(long)]
    class: Option<ClassName>,
}

pub async fn update(client: &Client, args: UpdateArgs) -> anyhow::Result<()> {
    let update = JobUpdate { priority: args.priority, time_limit: args.time, class: args.class };
    let change = async |id| {
        let job = client.call(routes::update_job(id, &update)).await?;
        let time_limit = or_dash(job.spec.and_then(|spec| spec.time_limit));
        output::note(format_args!(
            "job {id}: class {}, priority {}, time limit {time_limit}",
            job.summary.class, job.summary.priority
        ));
        Ok(())
    };
    for_each_job(args.ids, change).await
}

#[derive(clap::Args)]
pub struct RetryArgs {
    /// The id of the finished job
    id: JobId,
    /// For an array, run only the tasks that did not succeed
    #[arg(long)]
    failed: bool,
    /// Give the new job this time limit instead of the old one
    #[arg(long, value_name = "DURATION")]
    time: Option<Seconds>,
    /// Give the inherited variables their values in this shell, instead of the old job's
    #[arg(long)]
    current_env: bool,
    /// Run the job with empty input, even though the old job's was piped in
    #[arg(long)]
    no_stdin: bool,
    /// Run what the git ref names now, even though the old job was not pinned to a commit
    #[arg(long)]
    latest_commit: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn retry(client: &Client, args: RetryArgs) -> anyhow::Result<()> {
    let request = RetryRequest {
        failed: args.failed,
        time_limit: args.time,
        current_env: args.current_env,
        no_stdin: args.no_stdin,
        latest_commit: args.latest_commit,
        origin: args.current_env.then(|| job_args::origin(None, job_args::own_environment())),
    };
    let submitted = submit::send(client, routes::retry_job(args.id, &request)).await?;
    args.format.print(&submitted, |submitted| submitted.id.to_string())
}
