//! `submit`, and the steps of a submission that other commands share.

use std::time::Duration;

use backon::Retryable;
use remuda_client::{Client, Error, request::Request, retry, routes};
use remuda_common::{
    api::submission::{DryRun, Submission, Submitted},
    base::error::ErrorCode,
    base::text::counted,
    job::spec::spec_fields,
};
use tokio::time::Instant;

use super::upload::Uploads;
use crate::{
    client,
    job_args::JobArgs,
    output::{self, Format},
};

/// How long a submission whose response was lost is repeated, if the cluster has one head.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for several heads, where it must outlast a change of leader.
const CONFIRM_TIMEOUT_WITH_HEADS: Duration = Duration::from_secs(60);

/// A job that is ready to be sent, with the files that it needs.
pub struct Prepared {
    pub client: Client,
    pub submission: Submission,
    pub uploads: Uploads,
}

/// Builds a job from its flags and its file, and lists its uploads. Nothing is sent yet.
pub async fn prepare(args: &JobArgs) -> anyhow::Result<Prepared> {
    prepare_submission(args.submission()?, !args.no_upload).await
}

/// Lists a job's uploads. With `may_upload`, they include the current directory if the job needs that.
pub async fn prepare_submission(
    mut submission: Submission,
    may_upload: bool,
) -> anyhow::Result<Prepared> {
    let client = client::from_login()?;
    let uploads = Uploads::plan(&client, &mut submission, may_upload).await?;
    Ok(Prepared { client, submission, uploads })
}

impl Prepared {
    /// Sends the job's files, and then the job.
    pub async fn send(self) -> anyhow::Result<Submitted> {
        let Self { client, mut submission, uploads } = self;
        let upload = uploads.send(&client, &mut submission).await?;
        let outcome = send(&client, routes::submit_job(&submission)).await;
        upload.close_after(&client, &outcome).await;
        Ok(outcome?)
    }
}

/// `submit`.
pub async fn run(args: JobArgs) -> anyhow::Result<()> {
    let prepared = prepare(&args).await?;
    if args.dry_run {
        return dry_run(&prepared.client, &prepared.submission, args.format).await;
    }
    let has_ports = !prepared.submission.job.ports.is_empty();
    let submitted = prepared.send().await?;
    if has_ports {
        output::note(format_args!("`remuda attach {}` forwards its ports", submitted.id));
    }
    args.format.print(&submitted, |submitted| submitted.id.to_string())
}

/// Like [`send_quietly`], and prints the coordinator's notes on the job.
pub async fn send(client: &Client, request: Request<Submitted>) -> Result<Submitted, Error> {
    let submitted = send_quietly(client, request).await?;
    output::notes(&submitted.notes);
    Ok(submitted)
}

/// Sends a request that creates a job, and repeats it if the response is lost. An idempotency key keeps
/// the repeat from creating a second job.
pub async fn send_quietly(
    client: &Client,
    request: Request<Submitted>,
) -> Result<Submitted, Error> {
    let request = request.idempotency_key(uuid::Uuid::new_v4().to_string());
    let send_once = || client.call(request.clone());
    match send_once().await {
        Err(error @ Error::Interrupted(_)) => output::note(format_args!("{error}; trying again")),
        // A request that never left has created nothing, so its error is reported at once.
        outcome => return outcome,
    }

    // A head with a full disk refuses the repeat, and may yet store the first request.
    let is_unsettled = |error: &Error| {
        error.is_transient()
            || matches!(error, Error::Failed(detail) if detail.code == Some(ErrorCode::StoreFull))
    };
    let first_failure = Instant::now();
    let outcome = send_once
        .retry(retry::during_outage())
        .when(|error| is_unsettled(error) && first_failure.elapsed() < confirm_timeout(client))
        .await;
    match outcome {
        Err(error) if is_unsettled(&error) => {
            let hint = "the job is not confirmed; check `remuda jobs` before you submit it again";
            Err(Error::Interrupted(error.detail().clone().hint(hint)))
        }
        outcome => outcome,
    }
}

fn confirm_timeout(client: &Client) -> Duration {
    if client.current_endpoint().heads.is_empty() {
        CONFIRM_TIMEOUT
    } else {
        CONFIRM_TIMEOUT_WITH_HEADS
    }
}

async fn dry_run(client: &Client, submission: &Submission, format: Format) -> anyhow::Result<()> {
    let plan = client.call(routes::plan_job(submission)).await?;
    output::notes(&plan.notes);
    format.print(&plan, describe_plan)
}

fn describe_plan(plan: &DryRun) -> String {
    let mut rows = vec![
        ("name", plan.job.name.clone()),
        ("user", plan.user.to_string()),
        ("class", output::or_dash(plan.job.class.as_ref())),
    ];
    rows.extend(spec_fields(&plan.job));
    rows.push(("inherits", counted(plan.inherited_env.len(), "variable")));
    if let Some(node) = &plan.sized_for {
        rows.push(("defaults", format!("unstated CPUs and memory are its part of {node}")));
    }
    output::fields(rows)
}
