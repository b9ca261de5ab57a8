//! The commands of `scontrol` that change jobs.

use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::{job_updates::JobUpdate, jobs::TaskPage, slurm::TaskSelection},
    base::{
        error::{ErrorCode, UserError},
        ids::JobId,
        units::Seconds,
    },
    job::{array::Array, slurm::SlurmId},
};
use remuda_submit::sbatch;

use crate::{
    failure::{Failure, INVALID_JOB_ID, Outcome, to_stderr, words_for},
    frontend::Frontend,
    jobs::{self, read_id},
    options::items,
};

const ERROR_PREFIX: &str = "scontrol: error: ";

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Hold,
    Release,
    Requeue,
    RequeueAndHold,
}

/// Reads an id, which may be written `JobId=12`.
fn target(word: &str) -> Outcome<(JobId, Option<Array>)> {
    let id = match word.split_once('=') {
        Some((key, id)) if key.eq_ignore_ascii_case("jobid") || key.eq_ignore_ascii_case("job") => {
            id
        }
        _ => word,
    };
    read_id(id).ok_or_else(|| Failure::new(format!("{INVALID_JOB_ID} for job {word}")))
}

/// Says why a job was not changed. Slurm's words for a conflict depend on the job's state.
async fn refusal(client: &Client, job: JobId, error: Error) -> Failure {
    let mut words = words_for(&error);
    if error.code() == Some(ErrorCode::Conflict)
        && let Ok(view) = client.call(routes::show_job(job, &TaskPage::default())).await
    {
        if view.summary.state.is_final() {
            words = "Job has already finished";
        } else if view.summary.nodes.is_empty() {
            words = "Job is pending execution";
        }
    }
    Failure::new(format!("{words} for job {job}")).because(error)
}

fn whole_jobs_only() -> Error {
    Error::Refused(UserError::new("this applies to a whole array, and not to single tasks"))
}

async fn requeue(client: &Client, job: JobId, tasks: Option<Array>) -> Result<(), Error> {
    let is_whole = tasks.is_none();
    let outcome =
        client.send(routes::slurm::requeue(job, &TaskSelection { tasks })).await.map(drop);
    let is_unknown = outcome.as_ref().is_err_and(|error| error.code() == Some(ErrorCode::NotFound));
    // The number may be the `SLURM_JOB_ID` of an array's task.
    match SlurmId::of_task_number(job) {
        Some(id) if is_unknown && is_whole => {
            let selection = TaskSelection { tasks: Array::of(id.task, None) };
            client.send(routes::slurm::requeue(id.job, &selection)).await.map(drop)
        }
        _ => outcome,
    }
}

async fn apply_to(
    client: &Client,
    action: Action,
    job: JobId,
    tasks: Option<Array>,
) -> Result<(), Error> {
    match action {
        Action::Requeue => requeue(client, job, tasks).await,
        _ if tasks.is_some() => Err(whole_jobs_only()),
        Action::Hold => client.send(routes::hold_job(job)).await.map(drop),
        Action::Release => client.send(routes::release_job(job)).await.map(drop),
        // The hold comes first, or the job could start again before it.
        Action::RequeueAndHold => {
            let before = client.call(routes::show_job(job, &TaskPage::default())).await?;
            client.send(routes::hold_job(job)).await?;
            let outcome = requeue(client, job, None).await;
            if outcome.is_err() && before.summary.held_by.is_none() {
                client.send(routes::release_job(job)).await?;
            }
            outcome
        }
    }
}

/// Applies an action to each job of the lists, and goes on after a failure.
pub async fn apply(frontend: &impl Frontend, action: Action, lists: &[String]) -> Outcome {
    let targets: Vec<_> =
        lists.iter().flat_map(|list| items(list)).map(target).collect::<Outcome<_>>()?;
    if targets.is_empty() {
        return Err(Failure::new(INVALID_JOB_ID));
    }
    let client = jobs::connect(frontend, ERROR_PREFIX)?;
    let mut outcome = Ok(());
    for (job, tasks) in targets {
        if let Err(error) = apply_to(&client, action, job, tasks).await {
            to_stderr(refusal(&client, job, error).await.message);
            outcome = Err(Failure::silent(1));
        }
    }
    outcome
}

/// Reads `TimeLimit=T`. With `+` or `-`, before or after the `=`, it changes the job's present limit.
async fn new_time_limit(
    client: &Client,
    job: JobId,
    sign: Option<char>,
    text: &str,
) -> Result<Seconds, Error> {
    let sign = sign.or(text.chars().next().filter(|first| "+-".contains(*first)));
    let no_limit = || {
        Error::Refused(UserError::new(
            "a time limit can be changed, but not added to none or taken away",
        ))
    };
    let amount = sbatch::time_limit(text.trim_start_matches(['+', '-']))
        .map_err(Error::Refused)?
        .ok_or_else(no_limit)?;
    let Some(sign) = sign else { return Ok(amount) };
    let view = client.call(routes::show_job(job, &TaskPage::default())).await?;
    let present = view.spec.and_then(|spec| spec.time_limit).ok_or_else(no_limit)?;
    Ok(Seconds(if sign == '+' {
        present.0.saturating_add(amount.0)
    } else {
        present.0.saturating_sub(amount.0)
    }))
}

/// `scontrol update JobId=ID KEY=VALUE...`.
pub async fn update(frontend: &impl Frontend, words: &[String]) -> Outcome {
    let mut id = None;
    let mut time_limit = None;
    let mut change = JobUpdate::default();
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let sign = key.chars().last().filter(|last| "+-".contains(*last));
        match key.trim_end_matches(['+', '-']).to_lowercase().as_str() {
            "job" | "jobid" if value.is_empty() => {}
            "job" | "jobid" if id.is_none() => id = Some(target(value)?),
            _ if id.is_none() && read_id(word).is_some() => id = read_id(word),
            "timelimit" | "time" => time_limit = Some((sign, value)),
            "nice" if sign.is_none() => {
                change.priority = Some(
                    sbatch::priority_of_nice(value)
                        .map_err(|error| Failure::error("scontrol", error))?,
                )
            }
            _ => {
                return Err(Failure::new(format!(
                    "Update of this parameter is not supported: {word}\nRequest aborted"
                )));
            }
        }
    }
    let (job, tasks) = id.ok_or_else(|| Failure::new("No valid entity in update command"))?;
    let client = jobs::connect(frontend, ERROR_PREFIX)?;
    let send = async {
        if tasks.is_some() {
            return Err(whole_jobs_only());
        }
        if let Some((sign, text)) = time_limit {
            change.time_limit = Some(new_time_limit(&client, job, sign, text).await?);
        }
        client.send(routes::update_job(job, &change)).await.map(drop)
    };
    match send.await {
        Ok(()) => Ok(()),
        Err(error) => Err(refusal(&client, job, error).await),
    }
}
