//! `submit` and `run`.

use std::time::Duration;

use remuda_common::{
    api::submission::{DryRun, Submission, Submitted},
    base::text::counted,
    job::spec::spec_fields,
};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::follow;
use crate::{
    client::{self, Client},
    commands::jobs::upload::Uploads,
    job_args::JobArgs,
    output::{self, Format},
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// It outlasts any change of leader.
const TIMEOUT_WITH_HEADS: Duration = Duration::from_secs(60);

pub async fn prepare(args: &JobArgs) -> anyhow::Result<(Client, Submission, Uploads)> {
    let mut submission = args.submission()?;
    let client = Client::from_login()?;
    let uploads = Uploads::plan(&client, &mut submission, !args.no_upload).await?;
    Ok((client, submission, uploads))
}

pub async fn submit(args: JobArgs) -> anyhow::Result<()> {
    let (client, mut submission, uploads) = prepare(&args).await?;
    if args.dry_run {
        return show_plan(&client, &submission, args.format).await;
    }
    let submitted = uploads
        .send_for(&client, &mut submission, async |whole| send(&client, "jobs", whole).await)
        .await?;
    if !submission.job.ports.is_empty() {
        output::note(format_args!("`remuda attach {}` forwards its ports", submitted.id));
    }
    args.format.print(&submitted, |submitted| submitted.id.to_string())
}

pub async fn send(client: &Client, path: &str, body: &impl Serialize) -> anyhow::Result<Submitted> {
    send_quietly(client, path, body)
        .await
        .inspect(|submitted| submitted.notes.iter().for_each(output::note))
}

/// Repeats a request whose reply was lost. Its key keeps that from making a second job.
pub async fn send_quietly(
    client: &Client,
    path: &str,
    body: &impl Serialize,
) -> anyhow::Result<Submitted> {
    let key = uuid::Uuid::new_v4().to_string();
    let mut doubt: Option<Instant> = None;
    loop {
        let request = client.post(path).header("Idempotency-Key", &key).json(body);
        match (client.call::<Submitted>(request).await, doubt) {
            (Ok(submitted), _) => return Ok(submitted),
            (Err(error @ client::Error::Interrupted(_)), None) => {
                output::note(format_args!("{error}; trying again"));
                doubt = Some(Instant::now());
            }
            (Err(error), Some(since)) if error.may_pass() => anyhow::ensure!(
                since.elapsed()
                    < if client.current_link().heads.is_empty() {
                        TIMEOUT
                    } else {
                        TIMEOUT_WITH_HEADS
                    },
                "{error}\nhint: the job is not confirmed; check `remuda jobs` before you submit it again"
            ),
            (Err(error), _) => return Err(error.into()),
        }
        sleep(follow::RETRY_AFTER).await;
    }
}

async fn show_plan(client: &Client, submission: &Submission, format: Format) -> anyhow::Result<()> {
    let plan: DryRun = client.call(client.post("jobs/plan").json(submission)).await?;
    plan.notes.iter().for_each(output::note);
    format.print(&plan, |plan| {
        let mut rows = vec![
            ("name", plan.job.name.clone()),
            ("user", plan.user.to_string()),
            ("class", output::or_dash(plan.job.class.as_ref())),
        ];
        rows.extend(spec_fields(&plan.job));
        rows.push(("inherits", counted(plan.inherited_env.len(), "variable")));
        let sized = |node| ("defaults", format!("unstated CPUs and memory are its part of {node}"));
        rows.extend(plan.sized_for.as_ref().map(sized));
        output::fields(rows)
    })
}
