//! Has the driver hold a task to its part of a GPU's memory, where the driver can. The limit is on the
//! container's cgroup, so the init holds the command back until it is set.

use std::{io, process::Stdio, sync::Arc};

use anyhow::{Context, ensure};
use remuda_common::{
    base::{error::excerpt, limits::DETAIL_CHARACTERS},
    protocol::agent::{Assignment, Launch},
};
use tokio::time::timeout;

use super::{
    LIMIT_SUBCOMMAND, Probe,
    nvidia::nvml::{LIMIT_VARIABLE, MemoryLimit, cgroup_root},
    own_command,
    process_attribution::containers_in,
};
use crate::{Node, off_thread};

/// A size that remuda has guessed gets no hard limit: only the watchdog's stop makes such a job grow.
pub(crate) fn applies(
    node: &Node,
    assignment: &Assignment,
    launch: &Launch,
    probe: &Probe,
) -> bool {
    let reading = assignment.gpus.first().and_then(|gpu| probe.reading(gpu));
    // After a failure the inventory offers no hard limit, and each new task tries again.
    let is_supported = reading.is_some_and(|it| it.gpu.has_hard_limit)
        || node.hard_limit_failure.borrow().is_some();
    is_supported && assignment.gpu_memory_limit.is_some() && !launch.role.auto_gpu_memory
}

async fn set(node: &Node, assignment: &Assignment, pid: Option<i64>) -> anyhow::Result<()> {
    let (Some(gpu), Some(bytes)) = (assignment.gpus.first(), assignment.gpu_memory_limit) else {
        return Ok(());
    };
    let pid = pid.context("Docker gives no process id")?;
    let cgroups = tokio::fs::read_to_string(format!("/proc/{pid}/cgroup")).await?;
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::/"));
    let own = own.filter(|path| containers_in(path).next().is_some());
    let own = own.context("the container has no cgroup v2 of its own")?;
    let root = off_thread(cgroup_root).await.context("no cgroup v2 is mounted")?;
    let limit = MemoryLimit { gpu: gpu.clone(), cgroup: root.join(own), bytes };

    let mut command = own_command(LIMIT_SUBCOMMAND, node.config.nvml_library.as_deref());
    command.env(LIMIT_VARIABLE, serde_json::to_string(&limit)?).stderr(Stdio::piped());
    let deadline = node.config.limits.probe_deadline;
    let output = timeout(deadline.duration(), command.output()).await;
    let output = output.with_context(|| format!("NVML did not answer within {deadline}"))??;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.trim().trim_start_matches("error: "));
    Ok(())
}

/// Lets a command that is held back go on, whether or not the driver has taken its limit.
pub(crate) async fn impose(
    node: &Arc<Node>,
    assignment: &Assignment,
    pid: Option<i64>,
) -> io::Result<()> {
    let directory = node.store.attempt(assignment.id);
    let for_thread = directory.clone();
    if !off_thread(move || for_thread.is_command_held()).await {
        return Ok(());
    }
    let failure = set(node, assignment, pid).await.err().map(|error| {
        let text = format!(
            "only the watchdog limits GPU memory, since the driver's limit failed: {error:#}"
        );
        excerpt(&text, DETAIL_CHARACTERS)
    });
    // A task that was killed meanwhile says nothing of the driver.
    let still_runs = tokio::fs::try_exists(format!("/proc/{}", pid.unwrap_or_default())).await?;
    if still_runs && node.hard_limit_failure.send_replace(failure.clone()) != failure {
        node.probe_now.notify_one();
    }
    off_thread(move || directory.release_command()).await
}
