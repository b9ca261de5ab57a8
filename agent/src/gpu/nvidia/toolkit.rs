//! The state of the NVIDIA container toolkit: whether, and how, an image can be given GPUs.

use std::{collections::BTreeMap, env, time::Duration};

use remuda_common::base::{
    error::excerpt, ids::GpuUuid, limits::DETAIL_CHARACTERS, units::Seconds,
};
use tokio::{sync::watch, time::Instant};

use super::{
    devices::{self, Injector},
    environment,
};
use crate::{
    base::{Trigger, off_thread, send_if_changed},
    failure::Failure,
    gpu::{BackendStatus, Probe, WatchContext},
    runtime::trial::KnownGoodContainer,
};

/// Docker looks for this program on its path as it starts.
const HOOK_PROGRAM: &str = "nvidia-container-runtime-hook";
const EXAMINE_INTERVAL: Duration = Duration::from_secs(60);
/// Each failed try leaves an error in Docker's log, and many nodes are meant to have no toolkit.
const EXAMINE_INTERVAL_WITHOUT_HOOK: Duration = Duration::from_secs(600);

pub const RENEW_CDI: &str = "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, or \
                             `systemctl restart nvidia-cdi-refresh` where that exists";

#[derive(Default, Clone, PartialEq)]
struct State {
    /// Whether some injector works. `None` until that is known.
    works: Option<bool>,
    has_hook_program: bool,
    /// The injectors with which a known-good container has failed to get a GPU, each with its error.
    faults: BTreeMap<Injector, String>,
    /// The GPUs with which the toolkit last failed. It may work with others, so these are retested.
    suspects: Vec<GpuUuid>,
}

/// Tracks which injectors work.
pub struct Toolkit {
    state: watch::Sender<State>,
    /// The GPUs with which the toolkit fails although it works with others, each with its error.
    failed_gpus: watch::Sender<BTreeMap<GpuUuid, String>>,
    poll_interval: Seconds,
    recheck: Trigger,
}

impl Toolkit {
    pub fn new(poll_interval: Seconds) -> Self {
        Self {
            state: watch::Sender::default(),
            failed_gpus: watch::Sender::default(),
            poll_interval,
            recheck: Trigger::default(),
        }
    }

    pub fn status(&self) -> BackendStatus {
        let state = self.state.borrow();
        let mut warnings = Vec::new();
        if let Some(fault) = state.faults.get(&Injector::Cdi) {
            warnings.push(format!("Docker cannot give GPUs through CDI; {RENEW_CDI}: {fault}"));
        }
        if let Some(fault) = state.faults.get(&Injector::Hook)
            && state.has_hook_program
            && state.works == Some(false)
        {
            warnings.push(format!(
                "the NVIDIA container toolkit is installed and fails; \
                 `systemctl restart docker` may mend it: {fault}"
            ));
        }
        BackendStatus { has_toolkit: state.works, warnings }
    }

    pub fn record_fault(&self, injector: Injector, gpus: &[GpuUuid], fault: &str) {
        self.state.send_modify(|state| {
            state.faults.insert(injector, excerpt(fault, DETAIL_CHARACTERS));
            state.suspects = gpus.to_vec();
        });
    }

    /// The best injector that has not failed. If none is left, the status says so from then on.
    pub fn choose(&self, cdi_devices: &[String], gpus: &[GpuUuid]) -> Option<Injector> {
        let has_not_failed =
            |injector: &Injector| !self.state.borrow().faults.contains_key(injector);
        let chosen = Injector::candidates(cdi_devices, gpus).into_iter().find(has_not_failed);
        if chosen.is_none() {
            self.state.send_modify(|state| state.works = Some(false));
            self.recheck.fire();
        }
        chosen
    }

    /// Takes the GPUs with which the toolkit fails out of service, so that images can have the others.
    pub fn mark_failed_gpus(&self, probe: &mut Probe) {
        let failed_gpus = self.failed_gpus.borrow();
        for reading in &mut probe.gpus {
            if let Some(fault) = failed_gpus.get(&reading.gpu.uuid) {
                reading.gpu.fault.get_or_insert_with(|| fault.clone());
            }
        }
    }

    pub fn recheck(&self) {
        self.recheck.fire();
    }

    /// Examines the toolkit at intervals, on request, and when its hook is installed or removed.
    pub async fn watch(&self, context: &WatchContext) -> anyhow::Result<()> {
        context.probes.subscribe().wait_for(Option::is_some).await?;
        let mut examined_at: Option<Instant> = None;
        loop {
            let has_hook_program = off_thread(has_hook_program).await;
            let before = self.state.borrow().clone();
            let interval =
                if has_hook_program { EXAMINE_INTERVAL } else { EXAMINE_INTERVAL_WITHOUT_HOOK };
            let is_due = has_hook_program != before.has_hook_program
                || examined_at.is_none_or(|at| at.elapsed() >= interval);
            if is_due && let Some(gpus) = gpus_to_try(&context.probes.latest(), &before.suspects) {
                match self.examine_each_gpu(context, &before, gpus, has_hook_program).await {
                    Ok(state) => {
                        examined_at = Some(Instant::now());
                        if send_if_changed(&self.state, state) {
                            context.recheck_health.fire();
                        }
                    }
                    Err(failure) => {
                        tracing::debug!("cannot examine the container toolkit: {failure}")
                    }
                }
            }
            if self.recheck.fired_within(self.poll_interval.duration()).await {
                examined_at = None;
            }
        }
    }

    /// The same as [`examine`], but blames single GPUs if the toolkit works with another one. GPUs
    /// that were blamed before are tried again.
    async fn examine_each_gpu(
        &self,
        context: &WatchContext,
        before: &State,
        gpus: Vec<GpuUuid>,
        has_hook_program: bool,
    ) -> Result<State, Failure> {
        let mut state = examine(context, &before.faults, gpus, has_hook_program).await?;
        let failed_before = self.failed_gpus.borrow().clone();
        let mut to_try: Vec<GpuUuid> = failed_before.keys().cloned().collect();
        if has_hook_program && state.works == Some(false) {
            let readings = context.probes.latest().gpus.into_iter();
            let healthy = readings.map(|reading| reading.gpu).filter(|gpu| gpu.fault.is_none());
            let other = healthy.map(|gpu| gpu.uuid).find(|gpu| !state.suspects.contains(gpu));
            if let Some(other) = other
                && try_gpu(context, &other).await?.is_none()
            {
                to_try.append(&mut state.suspects);
                state = State { works: Some(true), has_hook_program, ..State::default() };
            } else {
                // The toolkit itself is broken, and jobs without an image can still use every GPU.
                to_try.clear();
            }
        }

        let mut failed = BTreeMap::new();
        for gpu in to_try {
            if let Some(fault) = try_gpu(context, &gpu).await? {
                let fault = format!("the NVIDIA container toolkit fails with it: {fault}");
                let first_fault = failed_before.get(&gpu).cloned();
                failed.insert(gpu, first_fault.unwrap_or(excerpt(&fault, DETAIL_CHARACTERS)));
            }
        }
        if send_if_changed(&self.failed_gpus, failed) {
            // The probes must show the GPUs as faulty before the node offers its toolkit again.
            context.probes.fresh().await;
        }
        Ok(state)
    }
}

/// The last injector's error, if none of them can give this GPU to a known-good container.
async fn try_gpu(context: &WatchContext, gpu: &GpuUuid) -> Result<Option<String>, Failure> {
    let gpus = std::slice::from_ref(gpu);
    let known_good = &context.known_good;
    let mut last_fault = None;
    for injector in Injector::candidates(&known_good.engine.cdi_devices().await?, gpus) {
        match try_injector(known_good, injector, gpus, context.probes.latest()).await {
            Ok(()) => return Ok(None),
            Err(Failure::Node(fault)) => last_fault = Some(fault),
            Err(engine_is_down) => return Err(engine_is_down),
        }
    }
    Ok(last_fault)
}

/// This blocks.
fn has_hook_program() -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(HOOK_PROGRAM).is_file())
}

/// Runs a known-good container that gets these GPUs through this injector.
pub async fn try_injector(
    known_good: &KnownGoodContainer,
    injector: Injector,
    gpus: &[GpuUuid],
    probe: Probe,
) -> Result<(), Failure> {
    let mut devices = injector.devices(gpus.to_vec());
    let add_files = move || devices::add_gpu_files(&mut devices, &probe).map(|_| devices);
    let devices = off_thread(add_files).await?;
    let env = environment::for_hook(&devices);
    known_good.run(devices, env).await
}

/// An injector that is installed is assumed to work until it has failed. Any other is tested with a
/// known-good container. An error means that the container engine does not answer.
async fn examine(
    context: &WatchContext,
    earlier_faults: &BTreeMap<Injector, String>,
    gpus: Vec<GpuUuid>,
    has_hook_program: bool,
) -> Result<State, Failure> {
    let mut state = State { works: Some(true), has_hook_program, ..State::default() };
    if has_hook_program && earlier_faults.is_empty() {
        return Ok(state);
    }
    let known_good = &context.known_good;
    for injector in Injector::candidates(&known_good.engine.cdi_devices().await?, &gpus) {
        let is_installed = injector == Injector::Cdi || has_hook_program;
        if is_installed && !earlier_faults.contains_key(&injector) {
            return Ok(state);
        }
        let fault = match try_injector(known_good, injector, &gpus, context.probes.latest()).await {
            Ok(()) => return Ok(state),
            Err(Failure::Node(fault)) => excerpt(&fault, DETAIL_CHARACTERS),
            Err(engine_is_down) => return Err(engine_is_down),
        };
        // The first error's text is kept. Each new one names another container, and would change the
        // inventory.
        state.faults.insert(injector, earlier_faults.get(&injector).cloned().unwrap_or(fault));
        state.suspects.clone_from(&gpus);
    }
    Ok(State { works: Some(false), ..state })
}

/// The suspects that are healthy, or else the first GPU that is. `None` if no GPU is healthy.
fn gpus_to_try(probe: &Probe, suspects: &[GpuUuid]) -> Option<Vec<GpuUuid>> {
    let healthy = probe.gpus.iter().filter(|reading| reading.gpu.fault.is_none());
    let mut gpus: Vec<_> = healthy.map(|reading| reading.gpu.uuid.clone()).collect();
    let first = gpus.first()?.clone();
    gpus.retain(|gpu| suspects.contains(gpu));
    if gpus.is_empty() {
        gpus.push(first);
    }
    Some(gpus)
}
