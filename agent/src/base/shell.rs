//! Runs a command of the admin's.

use std::{process::Stdio, time::Duration};

use nix::{
    errno::Errno,
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use remuda_common::{base::units::Seconds, job::environment::Environment};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

const MAX_LINE: u64 = 4096;
/// What the command has left running may keep its output open.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// Dropped before it has ended, it takes all that it has started with it.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        let ended = self.0.id().map(|id| killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL));
        if let Some(Err(error)) = ended.filter(|ended| *ended != Err(Errno::ESRCH)) {
            tracing::warn!("cannot end a command of the admin's: {error}");
        }
    }
}

/// A failure is its last line of output.
pub(crate) async fn run(command: &str, env: &Environment, deadline: Seconds) -> anyhow::Result<()> {
    let child = Command::new("/bin/sh")
        .args(["-c", &format!("exec 2>&1\n{command}")])
        .envs(env)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .process_group(0)
        .spawn()?;
    let Group(child) = &mut Group(child);
    let output = child.stdout.take();
    let mut last_line = String::new();
    let read = async {
        let Some(mut output) = output.map(BufReader::new) else { return Ok(()) };
        let mut line = Vec::new();
        while (&mut output).take(MAX_LINE).read_until(b'\n', &mut line).await? > 0 {
            if !line.trim_ascii().is_empty() {
                last_line = String::from_utf8_lossy(line.trim_ascii()).into_owned();
            }
            line.clear();
        }
        std::io::Result::Ok(())
    };
    let finish = async {
        let mut read = std::pin::pin!(read);
        tokio::select! {
            read = &mut read => read.and(child.wait().await),
            status = child.wait() => timeout(LAST_WORDS, read).await.unwrap_or(Ok(())).and(status),
        }
    };
    let Ok(status) = timeout(deadline.duration(), finish).await else {
        anyhow::bail!("it did not end within {deadline}");
    };
    match status? {
        status if status.success() => Ok(()),
        status if last_line.is_empty() => anyhow::bail!("{status}"),
        _ => anyhow::bail!("{last_line}"),
    }
}
