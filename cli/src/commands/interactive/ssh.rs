//! `ssh-config`, and the proxy that it names. The proxy is itself the SSH server, on the user's own
//! machine, and turns each SSH channel into a session. So jobs need no sshd, and users need no keys.

use std::{env, ffi::OsString, os::unix::ffi::OsStringExt, sync::Arc};

use anyhow::Context;
use remuda_client::{Client, Error};
use remuda_common::{
    api::jobs::{JobFilter, SessionQuery},
    base::{
        error::{UserError, quoted},
        ids::JobId,
    },
    job::state::JobState,
};
use remuda_wire::session::{Exec, Message, Size};
use ring::rand::SystemRandom;
use russh::{
    Channel, ChannelId, ChannelMsg, ChannelOpenFailure, MethodKind, Pty,
    keys::ssh_key::private::Ed25519Keypair,
    server::{self, Auth, ChannelOpenHandle, Msg},
};

use super::exec::choose_task;
use crate::{
    client::{login, session::Session},
    commands::jobs::show,
    output,
};

pub const PROXY_SUBCOMMAND: &str = "ssh-proxy";
const HOST_PREFIX: &str = "remuda-";
/// The number of the extended data stream that SSH uses for stderr.
const STDERR: u32 = 1;
/// The exit code of ssh itself when it fails.
const FAILED: u32 = 255;
/// Starts the job's sftp-server, which each distribution keeps in a different place.
const SFTP: &str = r#"for directory in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
    [ ! -x "$directory/sftp-server" ] || exec "$directory/sftp-server"
done
echo "remuda: the job has no sftp-server; use rsync, or scp -O" >&2; exit 127"#;

/// `ssh-config`.
pub fn print_config() -> anyhow::Result<()> {
    let mut words = Vec::new();
    if let Some(file) = login::file_from_environment() {
        words.extend([
            "env".to_owned(),
            format!("REMUDA_CONFIG={}", std::path::absolute(file)?.display()),
        ]);
    }
    words.extend([env::current_exe()?.display().to_string(), PROXY_SUBCOMMAND.to_owned()]);
    output::note(
        "add this to ~/.ssh/config; then `ssh remuda-43` enters job 43, and `ssh remuda-43.worker.1` one task of it",
    );
    output::print(format_args!(
        "Host {HOST_PREFIX}*
    ProxyCommand {} %h
    # The other end is that command, on this machine, so there is no host to check.
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    LogLevel ERROR",
        shell_words::join(words).replace('%', "%%")
    ))
}

/// The job that an ssh host name stands for, with the `--task` selector if the name has one.
struct Target<'a> {
    job: JobId,
    selector: Option<&'a str>,
}

/// Resolves `remuda-ID`, `remuda-ID.TASK`, or `remuda-NAME` for the newest running job of that name.
async fn find_target<'a>(client: &Client, host: &'a str) -> anyhow::Result<Target<'a>> {
    let name = host.strip_prefix(HOST_PREFIX).unwrap_or(host);
    let (id, selector) = match name.split_once('.') {
        Some((id, selector)) => (id, Some(selector)),
        None => (name, None),
    };
    if let Ok(job) = id.parse() {
        return Ok(Target { job, selector });
    }
    let jobs = show::fetch_all(client, JobFilter::default()).await?;
    let newest = jobs
        .iter()
        .rfind(|job| job.state == JobState::Running && job.name.eq_ignore_ascii_case(name));
    let Some(job) = newest else {
        let message = format!("none of your running jobs is named {}", quoted(name));
        return Err(UserError::new(message).into());
    };
    Ok(Target { job: job.id, selector: None })
}

/// A server with a throwaway host key that asks for no login. Only the ssh that started this process
/// can reach it.
fn server_config() -> anyhow::Result<server::Config> {
    let seed =
        ring::rand::generate(&SystemRandom::new()).ok().context("no random numbers")?.expose();
    let mut config = server::Config::default();
    config.keys = vec![Ed25519Keypair::from_seed(&seed).into()];
    config.methods = (&[MethodKind::None][..]).into();
    config.inactivity_timeout = None;
    Ok(config)
}

/// Serves SSH on standard input and output, as ssh's `ProxyCommand`.
pub async fn proxy(client: Client, host: &str) -> anyhow::Result<()> {
    let Target { job, selector } = find_target(&client, host).await?;
    let task = choose_task(&client, job, selector).await?;
    let handler = SshHandler { client, job, query: SessionQuery { task, as_owner: true } };
    // This trial session gets a refusal printed in words, where ssh would only say that the connection
    // closed. Nothing listens on port 0, so a failure inside the task means that access is allowed.
    match handler.open(Message::Connect(0)).await {
        Ok(_) | Err(Error::Failed(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let pipes = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
    let connection = server::run_stream(Arc::new(server_config()?), pipes, handler).await?;
    match connection.await {
        // These errors mean that ssh has exited.
        Ok(()) | Err(russh::Error::IO(_) | russh::Error::Disconnect) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Opens a session in one task for each channel of an SSH connection.
#[derive(Clone)]
struct SshHandler {
    client: Client,
    job: JobId,
    query: SessionQuery,
}

fn size(columns: u32, rows: u32) -> Size {
    match (u16::try_from(rows), u16::try_from(columns)) {
        (Ok(rows @ 1..), Ok(columns)) => Size { rows, columns },
        _ => Size::DEFAULT,
    }
}

/// Reads the requests on a new channel until they name a command. `None` if the channel closes first.
async fn read_command(channel: &mut Channel<Msg>) -> Option<Exec> {
    let mut exec = Exec::default();
    let by_shell = |shell: &str, line| vec![shell.into(), "-c".into(), OsString::from_vec(line)];
    loop {
        match channel.wait().await? {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                exec.terminal = Some(size(col_width, row_height));
                exec.env.push(format!("TERM={term}").into());
            }
            ChannelMsg::WindowChange { col_width, row_height, .. } if exec.terminal.is_some() => {
                exec.terminal = Some(size(col_width, row_height));
            }
            // With a locale that the job lacks, every command would print a warning.
            ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }
                if name != "LANG" && !name.starts_with("LC_") =>
            {
                exec.env.push(format!("{name}={value}").into());
            }
            ChannelMsg::RequestShell { .. } => return Some(exec),
            ChannelMsg::Exec { command, .. } => {
                // An empty name stands for the shell that a session would start by default.
                return Some(Exec { command: by_shell("", command), ..exec });
            }
            ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => {
                return Some(Exec { command: by_shell("/bin/sh", SFTP.into()), ..exec });
            }
            _ => {}
        }
    }
}

impl SshHandler {
    async fn open(&self, first: Message) -> Result<Session, Error> {
        Session::open(&self.client, self.job, &self.query, &first).await
    }

    /// Connects a channel to a port on the task's loopback, as for `ssh -L`.
    async fn serve_port(self, channel: Channel<Msg>, port: u16, reply: ChannelOpenHandle) {
        // ssh reports the rejection itself. Programs such as VS Code try a port again and again, and
        // this process's stderr is the user's terminal, so the cause is not printed as well.
        let Ok(session) = self.open(Message::Connect(port)).await else {
            return reply.reject(ChannelOpenFailure::ConnectFailed).await;
        };
        reply.accept().await;
        // On an error the channel closes, which is all that a TCP connection can say to its user.
        drop(session.tunnel(channel.into_stream()).await);
    }

    /// Runs the command, shell or sftp-server that a channel asks for.
    async fn serve_command(self, mut channel: Channel<Msg>) -> Result<(), russh::Error> {
        let Some(exec) = read_command(&mut channel).await else { return Ok(()) };
        let (mut from_ssh, to_ssh) = channel.split();
        let run = async {
            let Session { mut incoming, mut outgoing, .. } = self.open(Message::Exec(exec)).await?;
            let to_job = async {
                // Reading goes on after the session has ended. An unread channel would block all others.
                let mut is_open = true;
                while let Some(request) = from_ssh.wait().await {
                    let message = match request {
                        ChannelMsg::Data { data } => Message::Data(data.into()),
                        ChannelMsg::Eof => Message::Eof,
                        ChannelMsg::WindowChange { col_width, row_height, .. } => {
                            Message::Resize(size(col_width, row_height))
                        }
                        ChannelMsg::Close => break,
                        _ => continue,
                    };
                    is_open = is_open && outgoing.send(&message).await.is_ok();
                }
            };
            let from_job = async {
                loop {
                    match incoming.next().await? {
                        Message::Data(bytes) => to_ssh.data_bytes(bytes).await?,
                        Message::Errors(bytes) => to_ssh.extended_data_bytes(STDERR, bytes).await?,
                        Message::Exit(code) => return anyhow::Ok(code.into()),
                        _ => {}
                    }
                }
            };
            tokio::select! {
                code = from_job => code,
                () = to_job => Ok(FAILED),
            }
        };
        let ended = run.await;
        drop(from_ssh);
        if let Err(error) = &ended {
            to_ssh.extended_data_bytes(STDERR, format!("remuda: {error:#}\r\n")).await?;
        }
        to_ssh.exit_status(ended.unwrap_or(FAILED)).await?;
        to_ssh.eof().await?;
        to_ssh.close().await
    }
}

impl server::Handler for SshHandler {
    type Error = russh::Error;

    async fn auth_none(&mut self, _user: &str) -> Result<Auth, Self::Error> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut server::Session,
    ) -> Result<(), Self::Error> {
        // The task fails only when ssh has exited, and then nobody is left to report to.
        tokio::spawn(self.clone().serve_command(channel));
        reply.accept().await;
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut server::Session,
    ) -> Result<(), Self::Error> {
        let handler = self.clone();
        let is_loopback = ["localhost", "127.0.0.1", "::1"].contains(&host);
        tokio::spawn(async move {
            match u16::try_from(port) {
                Ok(port) if is_loopback => handler.serve_port(channel, port, reply).await,
                _ => reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await,
            }
        });
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        ssh: &mut server::Session,
    ) -> Result<(), Self::Error> {
        ssh.channel_success(channel)
    }

    async fn shell_request(
        &mut self,
        channel: ChannelId,
        ssh: &mut server::Session,
    ) -> Result<(), Self::Error> {
        ssh.channel_success(channel)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _: &[u8],
        ssh: &mut server::Session,
    ) -> Result<(), Self::Error> {
        ssh.channel_success(channel)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        ssh: &mut server::Session,
    ) -> Result<(), Self::Error> {
        if name == "sftp" { ssh.channel_success(channel) } else { ssh.channel_failure(channel) }
    }
}
