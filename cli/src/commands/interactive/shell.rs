//! `shell`, `attach` and `exec`.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    future::pending,
    io::{self, IsTerminal},
    time::Duration,
};

use futures_util::future::OptionFuture;
use remuda_common::{
    api::{
        jobs::{JobView, SessionQuery},
        status::Status,
    },
    base::{error::UserError, ids::JobId},
    job::state::JobState,
};
use remuda_submit::values::Port;
use remuda_wire::session::{Exec, Message};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
    time::sleep,
};

use super::forward;
use crate::{
    client::{
        self, Client,
        session::{Incoming, Outgoing, Session},
        tasks,
    },
    commands::jobs::{
        follow::{self, CANCELLED, Outage},
        log_copy::LogCopy,
    },
    local::{signals::Interrupts, terminal},
    output::{self, write_now},
};

/// Ctrl-].
const DETACH: u8 = 0x1d;
const CTRL_D: u8 = 4;
const SIGINT: u8 = 2;
const TERMINATED: u8 = 143;

#[derive(clap::Args)]
pub struct ExecArgs {
    id: JobId,
    /// Such as `worker.1`, or an index of an array. By default, the first that is running
    #[arg(long)]
    task: Option<String>,
    /// Give the command no terminal, even if this has one
    #[arg(short = 'T', long)]
    no_tty: bool,
    /// By default, a shell
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What is typed here. It lasts from one session to the next.
struct Keyboard {
    input: mpsc::Receiver<Vec<u8>>,
    has_ended: bool,
    detaches: bool,
    /// When the input ends, this is sent, and again each second: a program may miss a Ctrl-D.
    at_end: Option<Message>,
}

impl Keyboard {
    fn new(detaches: bool, at_end: Option<Message>) -> Self {
        Self { input: terminal::input(), has_ended: false, detaches, at_end }
    }

    /// Returns only to detach. A session that has broken is for its reader to report.
    async fn type_into(
        &mut self,
        mut outgoing: Outgoing,
        mut interrupts: Option<Signal>,
    ) -> io::Result<()> {
        let mut resizes = signal(SignalKind::window_change())?;
        loop {
            let message = tokio::select! {
                typed = self.input.recv(), if !self.has_ended => match typed {
                    Some(keys) if self.detaches && keys.contains(&DETACH) => {
                        let before = keys.into_iter().take_while(|key| *key != DETACH).collect();
                        // It detaches whether or not they get through.
                        drop(outgoing.send(&Message::Data(before)).await);
                        return Ok(());
                    }
                    Some(keys) => Some(Message::Data(keys)),
                    None => {
                        self.has_ended = true;
                        self.at_end.clone()
                    }
                },
                () = sleep(Duration::from_secs(1)), if self.has_ended => self.at_end.clone(),
                _ = resizes.recv() => Some(Message::Resize(terminal::size())),
                Some(_) = OptionFuture::from(interrupts.as_mut().map(Signal::recv)) => Some(Message::Signal(SIGINT)),
            };
            if let Some(message) = message
                && outgoing.send(&message).await.is_err()
            {
                return pending().await;
            }
        }
    }
}

/// Until the process has ended, and gives its code.
async fn show(mut incoming: Incoming, shown: &mut u64) -> anyhow::Result<u8> {
    loop {
        match incoming.next().await? {
            Message::Data(bytes) => {
                write_now(tokio::io::stdout(), &bytes).await?;
                *shown += bytes.len() as u64;
                terminal::watch(&bytes);
            }
            Message::Errors(bytes) => write_now(tokio::io::stderr(), &bytes).await?,
            Message::Exit(code) => return Ok(code),
            _ => {}
        }
    }
}

/// The task that a person means, or the first that is running. It waits for a job that is starting.
pub async fn choose_task(
    client: &Client,
    id: JobId,
    task: Option<&str>,
    as_owner: bool,
) -> anyhow::Result<SessionQuery> {
    let mut job = tasks::job_to_look_into(client, id, "session").await?;
    if job.summary.state == JobState::Starting {
        job = follow::until_begun(client, id).await?;
    }
    let first = task
        .map(|name| tasks::named(&job, Some(name)).map(|mut tasks| tasks.next()))
        .transpose()?
        .flatten();
    Ok(SessionQuery { task: first.map(|task| task.id), as_owner })
}

pub async fn exec(
    client: &Client,
    ExecArgs { id, task, no_tty, command }: ExecArgs,
) -> anyhow::Result<u8> {
    let query = choose_task(client, id, task.as_deref(), false).await?;
    let terminal =
        (!no_tty && io::stdin().is_terminal() && io::stdout().is_terminal()).then(terminal::size);
    let env: Vec<_> = terminal
        .and(std::env::var("TERM").ok())
        .map(|kind| format!("TERM={kind}").into())
        .into_iter()
        .collect();
    let session = Session::open(
        client,
        id,
        &query,
        &Message::Exec(Exec { command, env, folder: None, terminal }),
    )
    .await?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let _raw = terminal.map(|_| terminal::Mode::raw()).transpose()?;
    let interrupted_twice = async {
        interrupts.recv().await;
        interrupts.recv().await;
    };
    let mut keyboard = Keyboard::new(false, Some(Message::Eof));
    let mut shown = 0;
    let code = tokio::select! {
            code = show(session.incoming, &mut shown) => code.map_err(|error| error.context(format!("lost the command in job {id}, which may have ended"))),
            Err(error) = keyboard.type_into(session.outgoing, Some(signal(SignalKind::interrupt())?)) => Err(error.into()),
            () = interrupted_twice => Ok(CANCELLED),
    _ = terminations.recv() => Ok(TERMINATED), };
    terminal::switch_back();
    code
}

/// Attaches again whenever the connection drops. None if the person has detached.
async fn use_shell(
    client: &Client,
    id: JobId,
    at_end: Option<Message>,
) -> anyhow::Result<Option<u8>> {
    let mut keyboard = Keyboard::new(io::stdin().is_terminal(), at_end);
    let outage = Outage::default();
    let mut attempt = 0;
    let mut shown = 0;
    loop {
        let job = follow::until_begun(client, id).await?;
        let latest = job.tasks.first().map_or(0, |task| task.attempt);
        if std::mem::replace(&mut attempt, latest) != latest {
            shown = 0;
        }
        if job.summary.state.is_final() {
            // It may have ended before it could be attached to.
            LogCopy::of_first_task(id, attempt.max(1), shown).resume(client, false, drop).await?;
            return Ok(Some(follow::conclude(&job.summary, None)));
        }
        let attached = async {
            let session = Session::open(
                client,
                id,
                &SessionQuery::default(),
                &Message::Attach(terminal::size(), shown),
            )
            .await?;
            let _raw = terminal::Mode::raw()?;
            outage.end();
            shown = session.offset;
            tokio::select! {
                code = show(session.incoming, &mut shown) => code.map(Some),
                detached = keyboard.type_into(session.outgoing, None) => Ok(detached.map(|()| None)?),
            }
        };
        match attached.await {
            Ok(None) => return Ok(None),
            Ok(Some(_)) => {
                return Ok(Some(follow::conclude(
                    &follow::end_with_notes(client, id).await?,
                    None,
                )));
            }
            Err(error) => match error.downcast::<client::Error>()? {
                // It has stopped running since it was last seen.
                client::Error::UserError(_)
                    if client
                        .call::<JobView>(client.get(&format!("jobs/{id}")))
                        .await?
                        .summary
                        .state
                        != JobState::Running => {}
                error => outage.sit_out(error).await?,
            },
        }
    }
}

/// No signal here stops the job.
async fn until_detached(
    id: JobId,
    attached: impl Future<Output = anyhow::Result<Option<u8>>>,
) -> anyhow::Result<u8> {
    let mut interrupts = Interrupts::catch()?;
    let mut hang_ups = signal(SignalKind::hangup())?;
    let code = tokio::select! {
    code = attached => code, () = interrupts.next() => Ok(None), _ = hang_ups.recv() => Ok(None), };
    terminal::switch_back();
    Ok(code?.unwrap_or_else(|| {
        output::to_stderr("");
        output::note(format_args!(
            "detached; job {id} goes on, and `remuda attach {id}` resumes it"
        ));
        0
    }))
}

/// For a shell that has just been submitted. Ctrl-C cancels it while it waits.
pub async fn enter_new(
    client: &Client,
    id: JobId,
    mut interrupts: Interrupts,
) -> anyhow::Result<u8> {
    let job = tokio::select! {
        job = follow::until_begun(client, id) => job?,
        () = interrupts.next() => return Ok(follow::cancel(client, id).await.map(|()| CANCELLED)?),
    };
    if let Some(limit) =
        job.spec.and_then(|spec| spec.time_limit).filter(|_| !job.summary.state.is_final())
    {
        output::note(format_args!(
            "job {id} runs on {} for up to {limit}; Ctrl-] detaches",
            output::joined(&job.summary.nodes, ",")
        ));
    }
    // A terminal's input ends only when it hangs up, and then the shell must live on.
    let at_end = (!io::stdin().is_terminal()).then(|| Message::Data(vec![CTRL_D]));
    until_detached(id, use_shell(client, id, at_end)).await
}

pub async fn attach(client: &Client, id: JobId, ports: &[Port]) -> anyhow::Result<u8> {
    let job = tasks::job_to_look_into(client, id, "session").await?;
    let mut wanted: BTreeSet<_> = ports.iter().map(|port| port.0).collect();
    let is_own = client.call::<Status>(client.get("status")).await?.user == job.summary.user;
    if !is_own && !wanted.is_empty() {
        return Err(UserError::new(format!(
            "only {} may reach the ports of job {id}",
            job.summary.user
        ))
        .into());
    }
    wanted.extend(job.spec.iter().filter(|_| is_own).flat_map(|spec| &spec.ports));
    wanted.retain(|_| !job.summary.state.is_final());
    let _forwarding = forward::start(client, id, &wanted).await?;
    if job.spec.is_some_and(|spec| spec.shell) {
        until_detached(id, use_shell(client, id, None)).await
    } else {
        until_detached(id, async { follow::look_on(client, id).await.map(Some) }).await
    }
}
