//! `cancel`, `hold`, `release`, `update` and `retry`.

use remuda_common::{
    api::{
        job_updates::{JobUpdate, RetryRequest},
        jobs::{JobSummary, JobView},
    },
    base::{
        error::UserError,
        ids::{ClassName, JobId, UserName},
        units::Seconds,
        wildcard::is_like,
    },
    job::{spec, state::JobState},
};

use super::{show, submit};
use crate::{
    client::{self, Client},
    job_args,
    output::{self, Format, or_dash},
};

/// Jobs by their ids, or those of yours that have not ended and match every filter.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub struct Selection {
    #[arg(value_name = "ID", group = "which", conflicts_with_all = ["mine", "name", "state", "class", "user"])]
    ids: Vec<JobId>,
    /// All of your jobs
    #[arg(long, group = "which")]
    mine: bool,
    /// Your jobs with this name, which may have `*`
    #[arg(long, group = "which")]
    name: Option<String>,
    /// Your jobs that are `pending`, `starting` or `running`
    #[arg(long, group = "which")]
    state: Option<JobState>,
    /// Your jobs in this class
    #[arg(long, group = "which")]
    class: Option<ClassName>,
    /// For admins: this user's jobs in place of yours. It may have `*`
    #[arg(long, group = "which", conflicts_with = "mine")]
    user: Option<String>,
    /// Print the ids of the jobs, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Selection {
    fn takes(&self, job: &JobSummary) -> bool {
        let is_named = |pattern: &Option<String>, name: &str| {
            pattern.as_ref().is_none_or(|pattern| is_like(pattern, name))
        };
        is_named(&self.name, &job.name)
            && is_named(&self.user, UserName::as_str(&job.user))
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
        let mut jobs = show::fetch_all(client, self.user.is_some(), false).await?;
        jobs.retain(|job| self.takes(job));
        if jobs.is_empty() {
            output::note("no unfinished job matches");
        }
        // Later ones first, so that none starts because one that it waits for, or behind, has gone.
        jobs.sort_by_key(|job| (job.state != JobState::Pending, std::cmp::Reverse(job.id)));
        Ok(jobs.into_iter().map(|job| job.id).collect())
    }

    /// `action` is the last part of a route.
    pub async fn apply(&self, client: &Client, action: &str) -> anyhow::Result<()> {
        let ids = self.ids(client).await?;
        if self.dry_run {
            return ids.iter().try_for_each(output::print);
        }
        let change = async |id| {
            let response = client.send(client.post(&format!("jobs/{id}/{action}"))).await?;
            let body = response.bytes().await.map_err(|error| client.broken(error))?;
            if body.is_empty() {
                output::note(format_args!("job {id}: stopping what has begun since the backup"));
                return Ok(());
            }
            let JobView { summary: job, .. } = client.decode(&body)?;
            match (job.state, job.reason) {
                (state @ (JobState::Succeeded | JobState::Failed), _) => {
                    output::note(format_args!("job {id} had already {state}"))
                }
                (JobState::Running, None) if job.held_by.is_some() => output::note(format_args!(
                    "job {id} runs on, and is held if it returns to the queue"
                )),
                (state, reason) => output::note(format_args!(
                    "job {id}: {}",
                    reason.unwrap_or_else(|| state.to_string())
                )),
            }
            Ok(())
        };
        for_each(ids, change).await
    }
}

/// One job that cannot be changed does not spare the rest.
pub async fn for_each(
    ids: Vec<JobId>,
    change: impl AsyncFn(JobId) -> Result<(), client::Error>,
) -> anyhow::Result<()> {
    let mut failure = None;
    for id in ids {
        if let Err(error) = change(id).await {
            failure.replace(error).into_iter().for_each(output::note);
        }
    }
    failure.map_or(Ok(()), |error| Err(error.into()))
}

#[derive(clap::Args)]
pub struct UpdateArgs {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobId>,
    #[arg(long, value_name = "N", allow_hyphen_values = true, value_parser = spec::priority)]
    priority: Option<i32>,
    /// The whole time limit, which counts from the job's start
    #[arg(long, value_name = "DURATION")]
    time: Option<Seconds>,
    #[arg(long)]
    class: Option<ClassName>,
}

pub async fn update(
    client: &Client,
    UpdateArgs { ids, priority, time, class }: UpdateArgs,
) -> anyhow::Result<()> {
    let update = JobUpdate { priority, time_limit: time, class };
    let change = async |id| {
        let JobView { summary: job, spec, .. } =
            client.call(client.post(&format!("jobs/{id}/update")).json(&update)).await?;
        let limit = or_dash(spec.and_then(|spec| spec.time_limit));
        output::note(format_args!(
            "job {id}: class {}, priority {}, time limit {limit}",
            job.class, job.priority
        ));
        Ok(())
    };
    for_each(ids, change).await
}

#[derive(clap::Args)]
pub struct RetryArgs {
    id: JobId,
    /// Of an array, only the tasks that have not succeeded
    #[arg(long)]
    failed: bool,
    /// In place of its time limit
    #[arg(long, value_name = "DURATION")]
    time: Option<Seconds>,
    #[command(flatten)]
    format: Format,
}

pub async fn retry(
    client: &Client,
    RetryArgs { id, failed, time, format }: RetryArgs,
) -> anyhow::Result<()> {
    let origin = Some(job_args::origin(None, job_args::own_environment()));
    let submitted = submit::send(
        client,
        &format!("jobs/{id}/retry"),
        &RetryRequest { failed, time_limit: time, origin },
    )
    .await?;
    format.print(&submitted, |submitted| submitted.id.to_string())
}
