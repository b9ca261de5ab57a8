//! Probes the GPUs at intervals, raises incidents, and kills tasks that exceed their GPU memory.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use remuda_common::{
    base::{
        ids::{AttemptId, GpuUuid},
        units::{Bytes, Seconds},
    },
    node::gpu_fault::{CONTAINED_ECC_XID, GpuFault},
    protocol::telemetry::ProcessOwner,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

pub use super::process_attribution::ProcessAttributor;
use super::{
    GpuBackend, Probe,
    fault_detection::FaultDetector,
    incidents::IncidentLog,
    task_usage::RunningTask,
    testing,
    watchdog::{self, Excess},
};
use crate::{
    base::{Trigger, now, off_thread},
    runtime::ContainerRuntime,
    state_dir::StateDir,
};

/// The interval between probes while a task is new, a task has a memory limit, or a finished task has
/// left a process on a GPU.
const FAST_INTERVAL: Duration = Duration::from_secs(2);
/// How long a task counts as new.
const NEW_TASK_PERIOD: Seconds = Seconds::minutes(1);
/// The delay before a suspicious probe is repeated, and between checks of whether a probe is due.
const TICK: Duration = Duration::from_millis(250);
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the report of an attempt's end waits for the attempt's processes to leave its GPUs.
const PROCESS_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The driver counts a contained ECC error as uncorrectable too. For this long after the Xid of a
/// contained error, a rise in that count is no new fault.
const CONTAINED_ERROR_PERIOD: Seconds = Seconds::minutes(2);

/// Makes the monitor's end of the probes, and the end that everything else reads.
pub fn probe_channel() -> (ProbeSender, Probes) {
    let sender = ProbeSender {
        latest: watch::Sender::new(None),
        begun: watch::Sender::new(0),
        requests: Trigger::default(),
    };
    let probes = Probes {
        latest: sender.latest.subscribe(),
        begun: sender.begun.subscribe(),
        requests: sender.requests.clone(),
    };
    (sender, probes)
}

/// The monitor's end of the probes.
pub struct ProbeSender {
    latest: watch::Sender<Option<Probe>>,
    /// The number of probes that have begun.
    begun: watch::Sender<u64>,
    requests: Trigger,
}

/// Reads the monitor's probes, and asks for new ones.
#[derive(Clone)]
pub struct Probes {
    latest: watch::Receiver<Option<Probe>>,
    begun: watch::Receiver<u64>,
    requests: Trigger,
}

impl Probes {
    /// The latest probe. It lists no GPU until the first probe has ended.
    pub fn latest(&self) -> Probe {
        self.latest.borrow().clone().unwrap_or_default()
    }

    /// The value is `None` until the first probe has ended.
    pub fn subscribe(&self) -> watch::Receiver<Option<Probe>> {
        self.latest.clone()
    }

    /// Asks the monitor to probe at once.
    pub fn request(&self) {
        self.requests.fire();
    }

    /// Returns a probe that has begun after this call.
    pub async fn fresh(&self) -> Probe {
        let mut probes = self.subscribe();
        let begun = *self.begun.borrow();
        self.request();
        let is_fresh =
            |probe: &Option<Probe>| probe.as_ref().is_some_and(|probe| probe.number > begun);
        let fresh = probes.wait_for(is_fresh).await;
        fresh.ok().and_then(|probe| probe.clone()).unwrap_or_default()
    }

    /// Probes until an attempt that has ended has no process on any GPU, and returns true if some stay.
    /// The first probe also finds any fault that caused the end, so that it is reported first.
    pub async fn do_processes_linger(&self, attempt: AttemptId) -> bool {
        let mut has_processes = false;
        let wait = async {
            loop {
                let probe = self.fresh().await;
                has_processes = probe.processes().any(|process| process.attempt == Some(attempt));
                if !has_processes {
                    return;
                }
                sleep(2 * TICK).await;
            }
        };
        let has_timed_out = timeout(PROCESS_EXIT_TIMEOUT, wait).await.is_err();
        has_timed_out && has_processes
    }
}

/// The task that probes the GPUs.
pub struct Monitor {
    pub backend: Arc<dyn GpuBackend>,
    pub runtime: Arc<dyn ContainerRuntime>,
    pub state_dir: Arc<StateDir>,
    pub attributor: ProcessAttributor,
    pub incidents: IncidentLog,
    pub probes: ProbeSender,
    pub running: watch::Receiver<Vec<RunningTask>>,
    pub exited: watch::Receiver<BTreeSet<AttemptId>>,
    pub memory_limit_failure: watch::Receiver<Option<String>>,
    /// The node's memory for jobs, which is also the size of a GPU with unified memory.
    pub node_memory: Bytes,
    /// The usual interval between probes.
    pub interval: Seconds,
}

impl Monitor {
    pub async fn run(mut self) -> anyhow::Result<()> {
        let saved_errors = self.incidents.subscribe().borrow().uncorrectable_errors.clone();
        let mut detector = FaultDetector::new(saved_errors);
        let mut unknown_before = BTreeSet::new();
        loop {
            let mut probe = self.probe().await;
            // One odd reading proves nothing, since a process may have ended between two calls to the
            // driver. So anything new is confirmed by a second probe.
            let first_excesses = watchdog::find_excesses(&probe, &self.running.borrow());
            let is_suspicious = !detector.clone().update(&probe).is_empty()
                || !first_excesses.is_empty()
                || !unknown_pids(&probe).is_subset(&unknown_before);
            if is_suspicious {
                sleep(TICK).await;
                probe = self.probe().await;
            }
            unknown_before = unknown_pids(&probe);
            self.raise_incidents(&mut detector, &probe);

            let excesses = watchdog::find_excesses(&probe, &self.running.borrow());
            watchdog::withhold_busy_gpus(&mut probe, &self.running.borrow(), &self.exited.borrow());
            let has_leftovers =
                probe.processes().any(|process| process.owner == ProcessOwner::Leftover);
            self.probes.latest.send_replace(Some(probe));
            for excess in excesses {
                let attempt = excess.task.assignment.id;
                let is_confirmed =
                    first_excesses.iter().any(|first| first.task.assignment.id == attempt);
                if is_confirmed && let Err(error) = self.kill(&excess).await {
                    tracing::warn!(%attempt, "it is over its GPU memory, and cannot be stopped yet: {error:#}");
                }
            }
            self.wait_until_due(has_leftovers).await;
        }
    }

    /// Takes the backend's probe, and adds what the agent knows about the GPUs and their processes.
    async fn probe(&mut self) -> Probe {
        self.probes.begun.send_modify(|begun| *begun += 1);
        let number = *self.probes.begun.borrow();
        let running = self.running.borrow().clone();
        let mut probe = self.backend.probe(&running).await;
        self.attributor.attribute(&mut probe).await;
        let failed_tests = testing::failed_gpus(&self.state_dir.root).await;
        let has_limit_failed = self.memory_limit_failure.borrow().is_some();
        for reading in &mut probe.gpus {
            let gpu = &mut reading.gpu;
            if gpu.is_unified {
                gpu.memory = Some(self.node_memory);
            }
            if gpu.fault.is_none() {
                gpu.fault = failed_tests.get(&gpu.uuid).cloned();
            }
            if has_limit_failed {
                gpu.has_hard_limit = false;
            }
        }
        Probe { number, ..probe }
    }

    fn raise_incidents(&self, detector: &mut FaultDetector, probe: &Probe) {
        for (card, fault) in detector.update(probe) {
            let is_explained =
                fault == GpuFault::UncorrectableEcc && self.has_recent_contained_error(&card);
            if !is_explained {
                self.incidents.raise(card, None, fault);
            }
        }
        self.incidents.set_uncorrectable_errors(detector.uncorrectable_errors());
    }

    fn has_recent_contained_error(&self, card: &GpuUuid) -> bool {
        let incidents = self.incidents.subscribe();
        let seen = incidents.borrow().xids.get(&(card.clone(), CONTAINED_ECC_XID)).copied();
        let period = Seconds(CONTAINED_ERROR_PERIOD.0 + self.interval.0);
        seen.is_some_and(|seen| now() <= seen.last_at + period)
    }

    /// The reason is written down first, so that the supervisor finds it when the container exits.
    async fn kill(&self, excess: &Excess) -> anyhow::Result<()> {
        let directory = self.state_dir.attempt(excess.task.assignment.id);
        let used = excess.used;
        off_thread(move || directory.record_gpu_memory_excess(used)).await?;
        Ok(timeout(KILL_TIMEOUT, self.runtime.signal(&excess.task.container, "SIGKILL")).await??)
    }

    async fn wait_until_due(&self, has_leftovers: bool) {
        let began = Instant::now();
        while began.elapsed() < self.current_interval(has_leftovers) {
            if self.probes.requests.fired_within(TICK).await {
                return;
            }
        }
    }

    fn current_interval(&self, has_leftovers: bool) -> Duration {
        let needs_watching = |task: &RunningTask| {
            task.assignment.gpu_memory_limit.is_some() || now() < task.since + NEW_TASK_PERIOD
        };
        if has_leftovers || self.running.borrow().iter().any(needs_watching) {
            FAST_INTERVAL.min(self.interval.duration())
        } else {
            self.interval.duration()
        }
    }
}

fn unknown_pids(probe: &Probe) -> BTreeSet<u32> {
    let unknown = probe.processes().filter(|process| process.owner == ProcessOwner::Unknown);
    unknown.map(|process| process.pid).collect()
}
