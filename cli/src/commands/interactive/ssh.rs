//! `ssh-config`, and the proxy that it names. The proxy is itself the SSH server, on the user's own
//! machine, and turns each channel into a session. So no job needs an sshd, and nobody a key.

use std::{env, ffi::OsString, os::unix::ffi::OsStringExt, sync::Arc};

use anyhow::Context;
use remuda_common::{
    api::jobs::SessionQuery,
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

use super::shell::choose_task;
use crate::{
    client::{Client, session::Session},
    commands::jobs::show,
    output,
};

pub const PROXY_SUBCOMMAND: &str = "ssh-proxy";
const HOST_PREFIX: &str = "remuda-";
const STDERR: u32 = 1;
/// What ssh itself gives when it fails.
const FAILED: u32 = 255;
const SFTP: &str = r#"for folder in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
    [ ! -x "$folder/sftp-server" ] || exec "$folder/sftp-server"
done
echo "remuda: the job has no sftp-server; use rsync, or scp -O" >&2; exit 127"#;

pub fn print_config() -> anyhow::Result<()> {
    let mut words = Vec::new();
    if let Some(login) = env::var_os("REMUDA_CONFIG").filter(|path| !path.is_empty()) {
        words.extend([
            "env".to_owned(),
            format!("REMUDA_CONFIG={}", std::path::absolute(login)?.display()),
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

/// `remuda-ID`, `remuda-ID.TASK`, or `remuda-NAME` for the newest running job of that name.
async fn find<'a>(client: &Client, host: &'a str) -> anyhow::Result<(JobId, Option<&'a str>)> {
    let name = host.strip_prefix(HOST_PREFIX).unwrap_or(host);
    let (id, task) = name.split_once('.').map_or((name, None), |(id, task)| (id, Some(task)));
    if let Ok(id) = id.parse() {
        return Ok((id, task));
    }
    let own = show::fetch_all(client, false, false).await?;
    let found = own
        .iter()
        .rfind(|job| job.state == JobState::Running && job.name.eq_ignore_ascii_case(name));
    Ok((
        found
            .ok_or_else(|| {
                UserError::new(format!("none of your running jobs is named {}", quoted(name)))
            })?
            .id,
        None,
    ))
}

pub async fn proxy(client: Client, host: &str) -> anyhow::Result<()> {
    let (job, task) = find(&client, host).await?;
    let query = choose_task(&client, job, task, true).await?;
    // Nothing listens on port 0. This only has a refusal said in words, before ssh says that the connection closed.
    match Session::open(&client, job, &query, &Message::Connect(0)).await {
        Ok(_) | Err(crate::client::Error::Failed(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let seed =
        ring::rand::generate(&SystemRandom::new()).ok().context("no random numbers")?.expose();
    let mut config = server::Config::default();
    config.keys = vec![Ed25519Keypair::from_seed(&seed).into()];
    config.methods = (&[MethodKind::None][..]).into();
    config.inactivity_timeout = None;
    let pipes = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
    match server::run_stream(Arc::new(config), pipes, Door { client, job, query }).await?.await {
        // ssh has gone.
        Ok(()) | Err(russh::Error::IO(_) | russh::Error::Disconnect) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[derive(Clone)]
struct Door {
    client: Client,
    job: JobId,
    query: SessionQuery,
}

fn size(columns: u32, rows: u32) -> Size {
    let size =
        u16::try_from(rows).ok().zip(u16::try_from(columns).ok()).filter(|(rows, _)| *rows > 0);
    size.map_or(Size::USUAL, |(rows, columns)| Size { rows, columns })
}

/// What the requests on a new channel add up to. None if it is closed first.
async fn wanted(channel: &mut Channel<Msg>) -> Option<Exec> {
    let mut exec = Exec::default();
    let by_shell = |shell: &str, line| vec![shell.into(), "-c".into(), OsString::from_vec(line)];
    loop {
        match channel.wait().await? {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                exec.terminal = Some(size(col_width, row_height));
                exec.env.push(format!("TERM={term}").into());
            }
            ChannelMsg::WindowChange { col_width, row_height, .. } => {
                exec.terminal = exec.terminal.and(Some(size(col_width, row_height)))
            }
            // A locale that the job lacks would have every command complain.
            ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }
                if name != "LANG" && !name.starts_with("LC_") =>
            {
                exec.env.push(format!("{name}={value}").into());
            }
            ChannelMsg::RequestShell { .. } => return Some(exec),
            ChannelMsg::Exec { command, .. } => {
                return Some(Exec { command: by_shell("", command), ..exec });
            }
            ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => {
                return Some(Exec { command: by_shell("/bin/sh", SFTP.into()), ..exec });
            }
            _ => {}
        }
    }
}

impl Door {
    async fn open(&self, first: Message) -> Result<Session, crate::client::Error> {
        Session::open(&self.client, self.job, &self.query, &first).await
    }

    async fn serve(self, mut channel: Channel<Msg>) -> Result<(), russh::Error> {
        let Some(exec) = wanted(&mut channel).await else { return Ok(()) };
        let (mut from_ssh, to_ssh) = channel.split();
        let run = async {
            let Session { mut incoming, mut outgoing, .. } = self.open(Message::Exec(exec)).await?;
            let up = async {
                // It reads on after the session has ended, or every other channel would be held up.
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
            let down = async {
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
                code = down => code,
                () = up => Ok(FAILED),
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

/// A channel's task fails only when ssh has gone, and then nobody is left to tell.
impl server::Handler for Door {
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
        tokio::spawn(self.clone().serve(channel));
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
        let door = self.clone();
        let port =
            u16::try_from(port).ok().filter(|_| ["localhost", "127.0.0.1", "::1"].contains(&host));
        tokio::spawn(async move {
            let Some(port) = port else {
                return reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
            };
            let Ok(session) = door.open(Message::Connect(port)).await else {
                return reply.reject(ChannelOpenFailure::ConnectFailed).await;
            };
            reply.accept().await;
            drop(session.carry(channel.into_stream()).await);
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
