//! `exec`: runs a command inside a running task.

use std::{
    env,
    ffi::OsString,
    io::{self, IsTerminal},
};

use remuda_client::{Client, routes};
use remuda_common::{api::jobs::SessionQuery, base::ids::JobId, job::state::JobState};
use remuda_wire::session::{Exec, Message};
use tokio::signal::unix::{SignalKind, signal};

use super::console::{Keyboard, print_output};
use crate::{
    client::{session::Session, tasks},
    commands::jobs::watch,
    exit_code,
    local::terminal,
};

#[derive(clap::Args)]
pub struct Args {
    /// The id of the job
    id: JobId,
    /// The task (such as `worker.1`), or an index of an array [default: the first running task]
    #[arg(long)]
    task: Option<String>,
    /// Do not give the command a terminal, even when run from one
    #[arg(short = 'T', long)]
    no_tty: bool,
    /// The command and its arguments [default: a shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The id of the first task that `--task` selects. Without `--task` this is `None`, which lets the
/// coordinator pick the first running task. If the job is starting, this waits until it runs.
pub async fn choose_task(
    client: &Client,
    id: JobId,
    selector: Option<&str>,
) -> anyhow::Result<Option<u32>> {
    let open_session = routes::open_session(id, &SessionQuery::default());
    let mut job = tasks::fetch_private_job(client, id, open_session).await?;
    if job.summary.state == JobState::Starting {
        job = watch::until_running(client, id).await?;
    }
    if selector.is_none() {
        return Ok(None);
    }
    let first = tasks::select(&job, selector)?.next();
    Ok(first.map(|task| task.id))
}

/// Gives the command's exit code. The first SIGINT is passed on to the command, and the second ends
/// the session.
pub async fn run(client: &Client, args: Args) -> anyhow::Result<u8> {
    let id = args.id;
    let task = choose_task(client, id, args.task.as_deref()).await?;
    let uses_terminal = !args.no_tty && io::stdin().is_terminal() && io::stdout().is_terminal();
    let mut exec = Exec { command: args.command, ..Exec::default() };
    if uses_terminal {
        exec.terminal = Some(terminal::size());
        if let Ok(term) = env::var("TERM") {
            exec.env.push(format!("TERM={term}").into());
        }
    }
    let query = SessionQuery { task, as_owner: false };
    let session = Session::open(client, id, &query, &Message::Exec(exec)).await?;

    let interrupts_to_forward = signal(SignalKind::interrupt())?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let _raw_mode = if uses_terminal { Some(terminal::Mode::raw()?) } else { None };
    let interrupted_twice = async {
        interrupts.recv().await;
        interrupts.recv().await;
    };
    let mut keyboard = Keyboard::new(false, Some(Message::Eof));
    let mut offset = 0;
    let code = tokio::select! {
        code = print_output(session.incoming, &mut offset) => code.map_err(|error| {
            let context = format!("lost the command in job {id}, which may have ended");
            anyhow::Error::from(error).context(context)
        }),
        Err(error) = keyboard.send_to(session.outgoing, Some(interrupts_to_forward)) => Err(error.into()),
        () = interrupted_twice => Ok(exit_code::CANCELLED),
        _ = terminations.recv() => Ok(exit_code::TERMINATED),
    };
    terminal::reset_features();
    code
}
