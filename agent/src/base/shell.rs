//! Runs the admin's shell commands: the health check, and the scripts around each attempt.

use std::{io, process::Stdio, time::Duration};

use nix::{
    errno::Errno,
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use remuda_common::{base::units::Seconds, job::environment::Environment};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

/// systemd's variable for the agent's readiness notice. A child must not report in the agent's name.
pub const NOTIFY_SOCKET: &str = "NOTIFY_SOCKET";
const MAX_LINE_BYTES: u64 = 4096;
/// How long output is read after the command has exited. A process that the command left running
/// may keep the pipe open.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

/// A child that leads a process group. Dropping it before the child has exited kills the whole group.
struct ProcessGroup(Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let Some(id) = self.0.id() else { return };
        match killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(error) => tracing::warn!("cannot end a command of the admin's: {error}"),
        }
    }
}

/// Reads to the end, and keeps the latest line that is not blank in `last_line`.
async fn read_last_line(output: Option<ChildStdout>, last_line: &mut String) -> io::Result<()> {
    let Some(output) = output else { return Ok(()) };
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    while (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
        if !line.trim_ascii().is_empty() {
            *last_line = String::from_utf8_lossy(line.trim_ascii()).into_owned();
        }
        line.clear();
    }
    Ok(())
}

/// Runs a command with /bin/sh. If the command fails, the error is its last line of output.
pub async fn run(command: &str, env: &Environment, time_limit: Seconds) -> anyhow::Result<()> {
    let child = Command::new("/bin/sh")
        .args(["-c", &format!("exec 2>&1\n{command}")])
        .envs(env)
        .env_remove(NOTIFY_SOCKET)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn()?;
    let mut group = ProcessGroup(child);
    let child = &mut group.0;
    let output = child.stdout.take();
    let mut last_line = String::new();
    let finish = async {
        let mut reading = std::pin::pin!(read_last_line(output, &mut last_line));
        tokio::select! {
            read = &mut reading => read.and(child.wait().await),
            status = child.wait() => {
                let read = timeout(DRAIN_TIMEOUT, reading).await.unwrap_or(Ok(()));
                read.and(status)
            }
        }
    };
    let Ok(status) = timeout(time_limit.duration(), finish).await else {
        anyhow::bail!("it did not end within {time_limit}");
    };
    match status? {
        status if status.success() => Ok(()),
        status if last_line.is_empty() => anyhow::bail!("{status}"),
        _ => anyhow::bail!("{last_line}"),
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_command_does_not_get_systemds_socket() {
    let env = [NOTIFY_SOCKET, "OTHER"].map(|name| (name.to_owned(), "set".to_owned())).into();
    let command = "echo ${NOTIFY_SOCKET-unset} $OTHER; false";
    let error = run(command, &env, Seconds(60)).await.unwrap_err();
    assert_eq!(error.to_string(), "unset set");
}
