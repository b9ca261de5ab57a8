//! `run` and `shell`: submit a job, and stay connected to it until it ends.

use remuda_common::{api::submission::Submission, base::error::UserError};

use crate::{
    commands::{
        interactive::{forward, shell, stdin},
        jobs::{
            follow,
            submit::{prepare, send, submit},
        },
    },
    job_args::JobArgs,
    local::signals::Interrupts,
};

/// `run` and `shell`.
pub async fn run(args: JobArgs) -> anyhow::Result<u8> {
    if args.dry_run {
        return submit(args).await.map(|()| 0);
    }
    if args.format.json {
        let mistake = UserError::new("this prints the job's own output, so it has no --json");
        return Err(mistake.hint("use `submit --json`, or add --dry-run").into());
    }
    let (client, mut submission, uploads) = prepare(&args).await?;
    if args.allows_stdin()? {
        submission.process.stdin = stdin::kind();
    }
    if args.user.is_some() && !submission.job.ports.is_empty() {
        return Err(UserError::new("only a job's own user may reach its ports")
            .hint("use `submit`, and have them `remuda attach`")
            .into());
    }
    // Caught from before the submission, so that an early Ctrl-C cannot leave a job behind.
    let queue = async |whole: &Submission| {
        anyhow::Ok((Interrupts::catch()?, send(&client, "jobs", whole).await?.id))
    };
    let (interrupts, job) = uploads.send_for(&client, &mut submission, queue).await?;
    let _forwarding = forward::start(&client, job, &submission.job.ports).await?;
    if args.is_shell {
        return shell::enter_new(&client, job, interrupts).await;
    }
    let input_task = submission.job.input_task();
    tokio::select! {
        code = follow::run(&client, job, interrupts) => code,
        error = stdin::pass(&client, job, input_task), if submission.process.stdin.is_some() => {
            // The job must not take a part of its input for the whole.
            follow::cancel(&client, job).await?;
            Err(error.context(format!("cancelled job {job}, which cannot get its input")))
        }
    }
}
