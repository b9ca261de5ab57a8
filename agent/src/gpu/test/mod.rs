//! Proves GPUs with real CUDA work, for `remuda node test`, `doctor` and `join`. A GPU that has
//! failed takes no job until it passes.

mod container;
pub(super) mod cuda;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use remuda_client::files::PRIVATE;
use remuda_common::{
    base::{
        error::excerpt,
        ids::{GpuUuid, NodeName},
        limits::DETAIL_CHARACTERS,
    },
    node::cuda::{GpuTest, TestOutcome},
    protocol::telemetry::{GpuReading, ProcessOwner},
};
use tokio::sync::{Mutex, watch};

use self::cuda::Report;
use super::{Probe, monitor::fresh_probe};
use crate::{
    Config, Node,
    failure::Failure,
    off_thread,
    runtime::docker::{Engine, Owner, security::Security},
    state_dir::{CLUSTER, if_present, replace},
};

const FAILED_GPUS: &str = "failed-gpus";
const AT_ONCE: usize = 8;
const RETEST_EVERY: Duration = Duration::from_secs(300);

async fn read_failed_gpus(state_dir: &Path) -> io::Result<BTreeMap<GpuUuid, String>> {
    let json = if_present(tokio::fs::read(state_dir.join(FAILED_GPUS)).await)?;
    Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?.unwrap_or_default())
}

/// The GPUs that failed their latest test, each with the reason. `doctor` writes this file too.
pub(super) async fn failed_gpus(state_dir: &Path) -> BTreeMap<GpuUuid, String> {
    read_failed_gpus(state_dir).await.unwrap_or_else(|error| {
        tracing::warn!("cannot read which GPUs have failed their test: {error}");
        BTreeMap::new()
    })
}

async fn record(state_dir: &Path, results: &[GpuTest]) -> io::Result<()> {
    let before = failed_gpus(state_dir).await;
    let mut failed = before.clone();
    for GpuTest { uuid, outcome, detail, remedy, .. } in results {
        match outcome {
            TestOutcome::Passed => drop(failed.remove(uuid)),
            TestOutcome::Failed => {
                let reason = format!(
                    "it failed its test: {detail}; {}",
                    remedy.as_deref().unwrap_or_default()
                );
                failed.insert(uuid.clone(), excerpt(&reason, DETAIL_CHARACTERS));
            }
            TestOutcome::NotRun => {}
        }
    }
    // A machine that has not joined has no state directory.
    if failed == before || !tokio::fs::try_exists(state_dir).await? {
        return Ok(());
    }
    let path = state_dir.join(FAILED_GPUS);
    let json = serde_json::to_vec(&failed)?;
    off_thread(move || replace(&path, &json, PRIVATE)).await
}

/// Tests the GPUs of this machine, whether or not its agent runs.
pub(crate) struct Tester<'a> {
    pub config: &'a Config,
    pub engine: &'a Engine,
    pub node: NodeName,
    pub probe: &'a Probe,
}

impl Tester<'_> {
    /// Who has each GPU that is in use. A test would take memory that they may need.
    async fn users(&self) -> anyhow::Result<BTreeMap<GpuUuid, String>> {
        let mut users = BTreeMap::new();
        for reading in &self.probe.gpus {
            let mut processes = reading.processes.iter().flatten();
            if let Some(process) = processes.find(|process| process.owner != ProcessOwner::Service)
            {
                users.insert(reading.gpu.uuid.clone(), process.to_string());
            }
        }
        let cluster =
            if_present(tokio::fs::read_to_string(self.config.state_dir.join(CLUSTER)).await)?;
        let Some(cluster) = cluster else { return Ok(users) };
        let owner = Owner { cluster: cluster.parse()?, node: self.node.clone() };
        for attempt in self.engine.list(&owner).await? {
            users.extend(
                attempt.gpus.into_iter().map(|gpu| (gpu, format!("job {}", attempt.id.job))),
            );
        }
        Ok(users)
    }

    async fn run_container(&self, security: Security, gpu: &GpuUuid) -> Result<Report, Failure> {
        let config = self.config.clone();
        let gpu = gpu.clone();
        let probe = self.probe.clone();
        let trial = off_thread(move || container::trial(&config, security, &gpu, &probe)).await?;
        let ended = self.engine.run_trial(trial).await?;
        let report = ended.output.lines().rev().find_map(|line| serde_json::from_str(line).ok());
        report.ok_or_else(|| {
            Failure::Node(format!("it exited with {}: {}", ended.code, ended.output))
        })
    }

    async fn test(
        &self,
        security: Security,
        reading: &GpuReading,
        user: Option<&String>,
    ) -> GpuTest {
        let report = match user {
            _ if self.config.fake_gpus.is_some() => Report::not_run("it is a fake GPU", None),
            Some(user) => Report::not_run(format!("it is in use by {user}"), None),
            None => {
                self.run_container(security, &reading.gpu.uuid).await.unwrap_or_else(|failure| {
                    let detail = format!("its container failed: {failure}");
                    Report::not_run(
                        detail,
                        Some("`journalctl -u docker` and `dmesg` may have the cause"),
                    )
                })
            }
        };
        GpuTest {
            node: self.node.clone(),
            gpu: reading.gpu.index,
            uuid: reading.gpu.uuid.clone(),
            outcome: report.outcome,
            detail: excerpt(&report.detail, DETAIL_CHARACTERS),
            remedy: report.remedy,
        }
    }

    /// Tests these GPUs, and records the results for the agent.
    pub async fn run(&self, gpus: &BTreeSet<GpuUuid>) -> anyhow::Result<Vec<GpuTest>> {
        let security = Security::new(self.config, &self.engine.info().await?);
        let users = self.users().await?;
        let mut tests = Vec::new();
        for reading in self.probe.gpus.iter().filter(|reading| gpus.contains(&reading.gpu.uuid)) {
            tests.push(self.test(security, reading, users.get(&reading.gpu.uuid)));
        }
        let results: Vec<_> = stream::iter(tests).buffered(AT_ONCE).collect().await;
        record(&self.config.state_dir, &results).await?;
        Ok(results)
    }
}

/// Keeps an agent's tests apart from each other, and from the starts of tasks.
#[derive(Default)]
pub(crate) struct Tests {
    one_at_a_time: Mutex<()>,
    under_way: watch::Sender<BTreeSet<GpuUuid>>,
}

impl Tests {
    pub async fn until_done_with(&self, gpus: &[GpuUuid]) {
        let mut under_way = self.under_way.subscribe();
        // This holds the sender, so the wait cannot fail.
        drop(under_way.wait_for(|tested| gpus.iter().all(|gpu| !tested.contains(gpu))).await);
    }
}

async fn test_on(
    node: &Node,
    is_wanted: impl Fn(&GpuUuid) -> bool,
) -> anyhow::Result<Vec<GpuTest>> {
    let _alone = node.gpu_tests.one_at_a_time.lock().await;
    let probe = fresh_probe(node).await;
    if let Some(fault) = probe.fault.as_ref().filter(|_| probe.gpus.is_empty()) {
        anyhow::bail!("{fault}");
    }
    let gpus: BTreeSet<_> =
        probe.gpus.iter().map(|reading| reading.gpu.uuid.clone()).filter(is_wanted).collect();
    node.gpu_tests.under_way.send_replace(gpus.clone());
    let tester = Tester {
        config: &node.config,
        engine: &node.engine,
        node: node.name.clone(),
        probe: &probe,
    };
    let results = tester.run(&gpus).await;
    node.gpu_tests.under_way.send_replace(BTreeSet::new());
    // The next probe puts the results into the inventory.
    fresh_probe(node).await;
    results
}

pub(crate) async fn on_request(node: &Node) -> anyhow::Result<Vec<GpuTest>> {
    node.toolkit.recheck.notify_one();
    test_on(node, |_| true).await
}

/// Puts a GPU back into service once it is mended, with no command from the admin.
pub(crate) async fn retest_failed(node: &Arc<Node>) -> anyhow::Result<()> {
    loop {
        let failed = failed_gpus(&node.store.root).await;
        if !failed.is_empty()
            && let Err(error) = test_on(node, |gpu| failed.contains_key(gpu)).await
        {
            tracing::warn!("cannot test the GPUs that have failed: {error:#}");
        }
        tokio::time::sleep(RETEST_EVERY).await;
    }
}
