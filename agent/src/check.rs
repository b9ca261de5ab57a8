//! Runs the admin's own check. The node takes no new work while that fails.

use std::{process::Stdio, time::Duration};

use nix::{
    errno::Errno,
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use remuda_common::{limits::DETAIL_CHARACTERS, mistake::excerpt};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};

use crate::{Node, config::Check};

pub(crate) const NOT_YET: &str = "its check has not ended yet";
const LONGEST_LINE: u64 = 4096;
/// What the check has left running may keep its output open.
const LAST_WORDS: Duration = Duration::from_millis(200);

pub(crate) async fn run_for_ever(node: &Node) -> anyhow::Result<()> {
    let Some(check) = &node.config.check else { return Ok(()) };
    loop {
        let failure = run(node, check)
            .await
            .err()
            .map(|error| excerpt(&format!("its check failed: {error:#}"), DETAIL_CHARACTERS));
        node.check_failure.send_replace(failure);
        node.recheck.notify_one();
        sleep(check.every.duration()).await;
    }
}

async fn run(node: &Node, check: &Check) -> anyhow::Result<()> {
    let mut child = Command::new("/bin/sh")
        .args(["-c", &format!("exec 2>&1\n{}", check.command)])
        .env("REMUDA_NODE", node.name.as_str())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .process_group(0)
        .kill_on_drop(true)
        .spawn()?;
    let (output, mut last_line) = (child.stdout.take(), String::new());
    let read = async {
        let Some(mut output) = output.map(BufReader::new) else { return Ok(()) };
        let mut line = Vec::new();
        while (&mut output).take(LONGEST_LINE).read_until(b'\n', &mut line).await? > 0 {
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
    let Ok(status) = timeout(check.deadline.duration(), finish).await else {
        end_group(&child)?;
        anyhow::bail!("it did not end within {}", check.deadline);
    };
    match status? {
        status if status.success() => Ok(()),
        status if last_line.is_empty() => anyhow::bail!("{status}"),
        _ => anyhow::bail!("{last_line}"),
    }
}

fn end_group(child: &Child) -> nix::Result<()> {
    match child.id().map(|id| killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL)) {
        Some(Err(error)) if error != Errno::ESRCH => Err(error),
        _ => Ok(()),
    }
}
