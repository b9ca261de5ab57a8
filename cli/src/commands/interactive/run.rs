//! `run` and `shell`: submit a job, and stay connected to it until it ends.

use remuda_client::routes;
use remuda_common::base::error::UserError;

use super::{attach, forward, stdin};
use crate::{
    commands::jobs::{
        follow,
        submit::{self, Prepared},
    },
    exit_code,
    job_args::JobArgs,
    local::signals::Interrupts,
};

/// Gives the job's exit code.
pub async fn run(args: JobArgs) -> anyhow::Result<u8> {
    if args.dry_run {
        submit::run(args).await?;
        return Ok(exit_code::SUCCESS);
    }
    if args.format.json {
        let error = UserError::new("this prints the job's own output, so it has no --json");
        return Err(error.hint("use `submit --json`, or add --dry-run").into());
    }
    run_prepared(&args, submit::prepare(&args).await?, None).await
}

/// Submits a job that is ready to be sent, and gives its exit code. It prints the output of `task`, or
/// else of all tasks.
pub async fn run_prepared(
    args: &JobArgs,
    prepared: Prepared,
    task: Option<&str>,
) -> anyhow::Result<u8> {
    let Prepared { client, mut submission, uploads } = prepared;
    if args.allows_stdin()? {
        submission.process.stdin = stdin::kind();
    }
    submission.process.attached = !args.is_shell;
    if args.user.is_some() && !submission.job.ports.is_empty() {
        return Err(UserError::new("only a job's own user may reach its ports")
            .hint("use `submit`, and have them `remuda attach`")
            .into());
    }

    let upload = uploads.send(&client, &mut submission).await?;
    // Signals are caught from before the submission, so that an early Ctrl-C cannot leave a job behind.
    let interrupts = Interrupts::catch()?;
    let outcome = submit::send(&client, routes::submit_job(&submission)).await;
    upload.close_after(&client, &outcome).await;
    let id = outcome?.id;

    let _forwarding = forward::start(&client, id, &submission.job.ports).await?;
    if args.is_shell {
        return attach::enter_new_shell(&client, id, interrupts).await;
    }
    let has_input = submission.process.stdin.is_some();
    tokio::select! {
        code = follow::follow_or_cancel(&client, id, task, interrupts) => code,
        error = stdin::forward(&client, id, submission.job.input_task()), if has_input => {
            // The job must not mistake a part of its input for the whole.
            follow::cancel(&client, id).await?;
            Err(error.context(format!("cancelled job {id}, which cannot get its input")))
        }
    }
}
