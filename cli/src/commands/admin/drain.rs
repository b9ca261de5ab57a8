//! `drain` and `resume`.

use std::time::Duration;

use anyhow::bail;
use remuda_client::{Client, Error, routes};
use remuda_common::node::{gpu_fault::ResumeRequest, maintenance::DrainRequest};

use super::targets::{self, Inventory, Target};
use crate::{output::LastError, time_args};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Targets {
    /// A node, a range of nodes such as `gpu[01-08]`, or one GPU such as `gpu01:3`
    #[arg(required = true, value_name = "NODE[:GPU]")]
    targets: Vec<String>,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    targets: Targets,
    /// The reason, which users can see
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Begin the drain later: `2h` from now, or at `2031-05-17 09:00`. Until then, a job starts there only if its time limit ends before the drain
    #[arg(long, value_name = "WHEN")]
    at: Option<String>,
    /// Wait until the drain has begun and the last job has left
    #[arg(long)]
    wait: bool,
}

/// Whether every target's drain has begun, and no job is left on it.
fn are_drained(inventory: &Inventory, targets: &[Target]) -> anyhow::Result<bool> {
    let mut are_drained = true;
    for target in targets {
        let drains_and_jobs: Vec<_> = if target.gpu.is_some() {
            let gpus = inventory.gpus.iter().filter(|gpu| target.includes(gpu));
            gpus.map(|gpu| (&gpu.drain, &gpu.jobs)).collect()
        } else {
            let nodes = inventory.nodes.iter().filter(|node| node.name == target.node);
            nodes.map(|node| (&node.drain, &node.jobs)).collect()
        };
        for (drain, jobs) in drains_and_jobs {
            let Some(drain) = drain else { bail!("{} has been resumed meanwhile", target.node) };
            are_drained &= drain.has_begun && jobs.is_empty();
        }
    }
    Ok(are_drained)
}

/// Polls, through any outage of the cluster.
async fn wait_until_drained(client: &Client, targets: &[Target]) -> anyhow::Result<()> {
    loop {
        match Inventory::fetch(client).await {
            Ok(inventory) if are_drained(&inventory, targets)? => return Ok(()),
            Err(error) if !error.is_transient() => return Err(error.into()),
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

pub async fn drain(client: &Client, args: DrainArgs) -> anyhow::Result<()> {
    let at = time_args::future("--at", args.at.as_deref())?;
    let targets = targets::resolve(client, &args.targets.targets).await?;
    let mut refusals = LastError::default();
    for target in &targets {
        let request = DrainRequest { gpu: target.gpu.clone(), at, reason: args.reason.clone() };
        match client.call(routes::drain_node(&target.node, &request)).await {
            Ok(node) => targets::report_state(node),
            // A target that is drained already must not keep the others from being drained.
            Err(error @ Error::Refused(_)) => refusals.push(error),
            Err(error) => return Err(error.into()),
        }
    }
    refusals.into_result()?;
    if args.wait {
        wait_until_drained(client, &targets).await?;
    }
    Ok(())
}

pub async fn resume(client: &Client, args: Targets) -> anyhow::Result<()> {
    for target in targets::resolve(client, &args.targets).await? {
        let request = ResumeRequest { gpu: target.gpu };
        targets::report_state(client.call(routes::resume_node(&target.node, &request)).await?);
    }
    Ok(())
}
