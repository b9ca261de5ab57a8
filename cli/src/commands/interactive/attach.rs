//! `attach`, and the terminal of `shell`. Leaving never stops the job.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
};

use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::jobs::{SessionQuery, TaskPage},
    base::{error::UserError, ids::JobId},
    job::state::JobState,
};
use remuda_submit::values::Port;
use remuda_wire::session::Message;

use super::{
    console::{Keyboard, print_output},
    forward,
};
use crate::{
    client::{CopyError, session::Session, tasks},
    commands::jobs::{
        follow,
        log_copy::LogCopy,
        watch::{self, Outage},
    },
    exit_code,
    local::{signals::Interrupts, terminal},
    output,
};

const CTRL_D: u8 = 4;

/// Why the user is no longer attached.
enum Detachment {
    /// The job's process has ended, with this exit code.
    Ended(u8),
    Detached,
}

/// The user's connection to a job's shell, which outlasts any one session.
struct Shell<'a> {
    client: &'a Client,
    id: JobId,
    keyboard: Keyboard,
    outage: Outage,
    /// The attempt whose output is on the screen.
    attempt: u32,
    /// How much of that attempt's output has been printed.
    offset: u64,
}

impl<'a> Shell<'a> {
    /// `end_message` is sent to the shell when the user's input ends.
    fn new(client: &'a Client, id: JobId, end_message: Option<Message>) -> Self {
        let keyboard = Keyboard::new(io::stdin().is_terminal(), end_message);
        Self { client, id, keyboard, outage: Outage::reported(), attempt: 0, offset: 0 }
    }

    /// Attaches, and attaches again whenever the connection drops.
    async fn run(mut self) -> anyhow::Result<Detachment> {
        loop {
            let job = watch::until_running(self.client, self.id).await?;
            let attempt = job.tasks.first().map_or(0, |task| task.attempt);
            if attempt != self.attempt {
                self.attempt = attempt;
                self.offset = 0;
            }
            if job.summary.state.is_final() {
                // The shell may have ended before any session could show its output.
                let mut log = LogCopy::for_first_task(self.id, attempt.max(1), self.offset);
                log.print_so_far(self.client).await?;
                follow::report_results(&job);
                return Ok(Detachment::Ended(follow::conclude(&job.summary)));
            }
            match self.run_session().await {
                Ok(Detachment::Detached) => return Ok(Detachment::Detached),
                // The job's code counts, which differs from the shell's if the job was stopped.
                Ok(Detachment::Ended(_)) => {
                    let job = follow::wait_and_print_notes(self.client, self.id).await?;
                    return Ok(Detachment::Ended(follow::conclude(&job)));
                }
                // The job has stopped running since it was last seen, so the next round looks again.
                Err(CopyError::Cluster(Error::Refused(_))) if !self.is_running().await? => {}
                Err(CopyError::Cluster(error)) => self.outage.wait_to_retry(error).await?,
                Err(CopyError::Local(error)) => return Err(error.into()),
            }
        }
    }

    async fn run_session(&mut self) -> Result<Detachment, CopyError> {
        let attach = Message::Attach(terminal::size(), self.offset);
        let session =
            Session::open(self.client, self.id, &SessionQuery::default(), &attach).await?;
        let _raw_mode = terminal::Mode::raw()?;
        self.outage.end();
        self.offset = session.offset;
        tokio::select! {
            code = print_output(session.incoming, &mut self.offset) => Ok(Detachment::Ended(code?)),
            detached = self.keyboard.send_to(session.outgoing, None) => {
                detached?;
                Ok(Detachment::Detached)
            }
        }
    }

    async fn is_running(&self) -> Result<bool, Error> {
        let job = self.client.call(routes::show_job(self.id, &TaskPage::default())).await?;
        Ok(job.summary.state == JobState::Running)
    }
}

/// Runs `attached` until it ends or a signal detaches the user, and gives the exit code.
async fn until_detached(
    id: JobId,
    mut signals: Interrupts,
    attached: impl Future<Output = anyhow::Result<Detachment>>,
) -> anyhow::Result<u8> {
    let outcome = tokio::select! {
        outcome = attached => outcome,
        () = signals.next() => Ok(Detachment::Detached),
    };
    terminal::reset_features();
    match outcome? {
        Detachment::Ended(code) => Ok(code),
        Detachment::Detached => {
            output::to_stderr("");
            output::note(format_args!(
                "detached; job {id} goes on, and `remuda attach {id}` resumes it"
            ));
            Ok(exit_code::SUCCESS)
        }
    }
}

/// Enters a shell that has just been submitted. While the job waits to start, Ctrl-C cancels it.
pub async fn enter_new_shell(
    client: &Client,
    id: JobId,
    mut interrupts: Interrupts,
) -> anyhow::Result<u8> {
    let job = tokio::select! {
        job = watch::until_running(client, id) => job?,
        () = interrupts.next() => {
            follow::cancel(client, id).await?;
            return Ok(exit_code::CANCELLED);
        }
    };
    let signals = interrupts.and_hangup()?;
    if !job.summary.state.is_final()
        && let Some(time_limit) = job.spec.and_then(|spec| spec.time_limit)
    {
        let nodes = output::joined(&job.summary.nodes, ",");
        output::note(format_args!(
            "job {id} runs on {nodes} for up to {time_limit}; Ctrl-] detaches"
        ));
    }
    // The end of piped input ends the shell. A terminal's input ends only when the terminal hangs up,
    // and then the shell must live on.
    let end_message =
        if io::stdin().is_terminal() { None } else { Some(Message::Data(vec![CTRL_D])) };
    until_detached(id, signals, Shell::new(client, id, end_message).run()).await
}

/// `attach`. Gives the job's exit code, or 0 if the user detaches.
pub async fn run(client: &Client, id: JobId, extra_ports: &[Port]) -> anyhow::Result<u8> {
    let open_session = routes::open_session(id, &SessionQuery::default());
    let job = tasks::fetch_private_job(client, id, open_session).await?;
    let owner = &job.summary.user;
    let is_owner = client.call(routes::status()).await?.user == *owner;
    if !is_owner && !extra_ports.is_empty() {
        return Err(UserError::new(format!("only {owner} may reach the ports of job {id}")).into());
    }
    let mut ports = BTreeSet::new();
    if is_owner && !job.summary.state.is_final() {
        ports.extend(extra_ports.iter().map(|port| port.0));
        ports.extend(job.spec.iter().flat_map(|spec| &spec.ports));
    }

    // Signals are caught before the ports are announced, since that is the sign of being attached.
    let signals = Interrupts::catch()?.and_hangup()?;
    let _forwarding = forward::start(client, id, &ports).await?;
    if job.spec.is_some_and(|spec| spec.shell) {
        until_detached(id, signals, Shell::new(client, id, None).run()).await
    } else {
        let follow = async { Ok(Detachment::Ended(follow::follow_only(client, id).await?)) };
        until_detached(id, signals, follow).await
    }
}
