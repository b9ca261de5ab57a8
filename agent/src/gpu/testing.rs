//! Tests GPUs with real work, for `remuda node test`, `doctor` and `join`. A GPU that has failed takes
//! no job until it passes.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use remuda_client::files::{PRIVATE, if_present, replace};
use remuda_common::{
    base::{
        error::excerpt,
        ids::{GpuUuid, NodeName},
        limits::DETAIL_CHARACTERS,
    },
    node::gpu_test::{GpuTest, TestOutcome},
    protocol::telemetry::{GpuReading, ProcessOwner},
};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use super::{GpuBackend, Probe, monitor::Probes};
use crate::{
    base::off_thread,
    failure::Failure,
    runtime::{ContainerEngine, Owner, node_devices::NodeDevices},
    state_dir::CLUSTER,
};

const FAILED_GPUS_FILE: &str = "failed-gpus";
const MAX_CONCURRENT_TESTS: usize = 8;
const RETEST_INTERVAL: Duration = Duration::from_secs(300);

/// A backend's result for one GPU.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TestReport {
    pub outcome: TestOutcome,
    pub detail: String,
    pub remedy: Option<String>,
}

impl TestReport {
    pub fn not_run(detail: impl Into<String>, remedy: Option<&str>) -> Self {
        Self {
            outcome: TestOutcome::NotRun,
            detail: detail.into(),
            remedy: remedy.map(str::to_owned),
        }
    }
}

async fn read_failed_gpus(state_dir: &Path) -> io::Result<BTreeMap<GpuUuid, String>> {
    match if_present(tokio::fs::read(state_dir.join(FAILED_GPUS_FILE)).await)? {
        Some(json) => Ok(serde_json::from_slice(&json)?),
        None => Ok(BTreeMap::new()),
    }
}

/// The GPUs that failed their latest test, each with the reason. `doctor` writes this file too.
pub(super) async fn failed_gpus(state_dir: &Path) -> BTreeMap<GpuUuid, String> {
    read_failed_gpus(state_dir).await.unwrap_or_else(|error| {
        tracing::warn!("cannot read which GPUs have failed their test: {error}");
        BTreeMap::new()
    })
}

async fn record_results(state_dir: &Path, results: &[GpuTest]) -> io::Result<()> {
    let before = failed_gpus(state_dir).await;
    let mut failed = before.clone();
    for GpuTest { uuid, outcome, detail, remedy, .. } in results {
        match outcome {
            TestOutcome::Passed => {
                failed.remove(uuid);
            }
            TestOutcome::Failed => {
                let remedy = remedy.as_deref().unwrap_or_default();
                let reason = format!("it failed its test: {detail}; {remedy}");
                failed.insert(uuid.clone(), excerpt(&reason, DETAIL_CHARACTERS));
            }
            TestOutcome::NotRun => {}
        }
    }
    // A machine that has not joined has no state directory.
    if failed == before || !tokio::fs::try_exists(state_dir).await? {
        return Ok(());
    }
    let path = state_dir.join(FAILED_GPUS_FILE);
    let json = serde_json::to_vec(&failed)?;
    off_thread(move || replace(&path, &json, PRIVATE)).await
}

/// Tests the GPUs of this machine, whether or not its agent runs.
pub struct Tester {
    pub node: NodeName,
    pub state_dir: PathBuf,
    pub backend: Arc<dyn GpuBackend>,
    pub engine: Arc<dyn ContainerEngine>,
    pub node_devices: NodeDevices,
}

impl Tester {
    /// Tests these GPUs, and records the results for the agent.
    pub async fn run(
        &self,
        probe: &Probe,
        gpus: &BTreeSet<GpuUuid>,
    ) -> anyhow::Result<Vec<GpuTest>> {
        // If the engine is down, one error says so in place of one for each GPU.
        self.engine.capabilities().await?;
        let users = self.gpu_users(probe).await?;
        let mut tests = Vec::new();
        for reading in &probe.gpus {
            if gpus.contains(&reading.gpu.uuid) {
                tests.push(self.test(probe, reading, users.get(&reading.gpu.uuid)));
            }
        }
        let results: Vec<_> = stream::iter(tests).buffered(MAX_CONCURRENT_TESTS).collect().await;
        record_results(&self.state_dir, &results).await?;
        Ok(results)
    }

    /// Who uses each GPU that is in use. A test would take memory that they may need.
    async fn gpu_users(&self, probe: &Probe) -> anyhow::Result<BTreeMap<GpuUuid, String>> {
        let mut users = BTreeMap::new();
        for reading in &probe.gpus {
            let mut processes = reading.processes.iter().flatten();
            if let Some(process) = processes.find(|process| process.owner != ProcessOwner::Service)
            {
                users.insert(reading.gpu.uuid.clone(), process.to_string());
            }
        }
        let cluster = if_present(tokio::fs::read_to_string(self.state_dir.join(CLUSTER)).await)?;
        let Some(cluster) = cluster else { return Ok(users) };
        let owner = Owner { cluster: cluster.parse()?, node: self.node.clone() };
        for attempt in self.engine.list(&owner).await? {
            for gpu in attempt.gpus {
                users.insert(gpu, format!("job {}", attempt.id.job));
            }
        }
        Ok(users)
    }

    async fn test(&self, probe: &Probe, reading: &GpuReading, user: Option<&String>) -> GpuTest {
        let report = match user {
            Some(user) => TestReport::not_run(format!("it is in use by {user}"), None),
            None => self.test_idle_gpu(probe, &reading.gpu.uuid).await.unwrap_or_else(|failure| {
                let remedy = "`journalctl -u docker` and `dmesg` may have the cause";
                TestReport::not_run(format!("its container failed: {failure}"), Some(remedy))
            }),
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

    async fn test_idle_gpu(&self, probe: &Probe, gpu: &GpuUuid) -> Result<TestReport, Failure> {
        let node_devices = self.node_devices.clone();
        let files = off_thread(move || node_devices.files()).await?;
        self.backend.test_gpu(&*self.engine, gpu, probe, files).await
    }
}

/// The tests of a running agent. They never overlap with each other, or with the start of a task on a
/// GPU under test.
pub struct GpuTests {
    tester: Tester,
    probes: Probes,
    one_at_a_time: Mutex<()>,
    under_test: watch::Sender<BTreeSet<GpuUuid>>,
}

impl GpuTests {
    pub fn new(tester: Tester, probes: Probes) -> Self {
        Self {
            tester,
            probes,
            one_at_a_time: Mutex::default(),
            under_test: watch::Sender::default(),
        }
    }

    /// Waits until none of these GPUs is under test.
    pub async fn wait_until_free(&self, gpus: &[GpuUuid]) {
        let mut under_test = self.under_test.subscribe();
        // `self` holds the sender, so the wait cannot fail.
        drop(under_test.wait_for(|tested| gpus.iter().all(|gpu| !tested.contains(gpu))).await);
    }

    /// Tests every GPU, and has the container toolkit examined again.
    pub async fn test_all(&self) -> anyhow::Result<Vec<GpuTest>> {
        self.tester.backend.recheck_toolkit();
        self.test_where(|_| true).await
    }

    /// Puts each GPU back into service once it is repaired, with no command from the admin.
    pub async fn retest_failed(&self) -> anyhow::Result<()> {
        loop {
            let failed = failed_gpus(&self.tester.state_dir).await;
            if !failed.is_empty()
                && let Err(error) = self.test_where(|gpu| failed.contains_key(gpu)).await
            {
                tracing::warn!("cannot test the GPUs that have failed: {error:#}");
            }
            tokio::time::sleep(RETEST_INTERVAL).await;
        }
    }

    async fn test_where(
        &self,
        is_wanted: impl Fn(&GpuUuid) -> bool,
    ) -> anyhow::Result<Vec<GpuTest>> {
        let _guard = self.one_at_a_time.lock().await;
        let probe = self.probes.fresh().await;
        if probe.gpus.is_empty()
            && let Some(fault) = &probe.fault
        {
            anyhow::bail!("{fault}");
        }
        let gpus: BTreeSet<_> =
            probe.gpus.iter().map(|reading| reading.gpu.uuid.clone()).filter(is_wanted).collect();
        self.under_test.send_replace(gpus.clone());
        let results = self.tester.run(&probe, &gpus).await;
        self.under_test.send_replace(BTreeSet::new());
        // The next probe puts the results into the inventory.
        self.probes.fresh().await;
        results
    }
}
