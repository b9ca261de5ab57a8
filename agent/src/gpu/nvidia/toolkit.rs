//! Whether, and how, Docker can give GPUs to an image: the state of the NVIDIA container toolkit.

use std::{collections::BTreeMap, env, sync::Arc, time::Duration};

use bollard::models::SystemInfo;
use remuda_common::base::{error::excerpt, ids::GpuUuid, limits::DETAIL_CHARACTERS};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use crate::{
    Node,
    failure::Failure,
    gpu::nvidia::devices::{Devices, cdi_name},
    off_thread,
};

/// Docker looks for this on its path as it starts.
const HOOK_PROGRAM: &str = "nvidia-container-runtime-hook";
const RETRY_A_FAULT_EVERY: Duration = Duration::from_secs(60);
/// Each try leaves an error in Docker's log, and many nodes are meant to have no toolkit.
const RETRY_WITHOUT_A_HOOK_EVERY: Duration = Duration::from_secs(600);

pub(crate) const RENEW_CDI: &str = "run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, or `systemctl restart nvidia-cdi-refresh` where that exists";
pub(crate) const INSTALL: &str =
    "install nvidia-container-toolkit, then run `systemctl restart docker`";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Injector {
    /// Preferred, because GPUs that the hook adds can vanish at a `systemctl daemon-reload`.
    Cdi,
    Hook,
}

/// The ways that are worth a try for these GPUs, the best first.
pub(crate) fn injectors(info: &SystemInfo, gpus: &[GpuUuid]) -> Vec<Injector> {
    let discovered = info.discovered_devices.iter().flatten();
    let names: Vec<_> = discovered.filter_map(|device| device.id.clone()).collect();
    if gpus.iter().all(|gpu| names.contains(&cdi_name(gpu))) {
        vec![Injector::Cdi, Injector::Hook]
    } else {
        vec![Injector::Hook]
    }
}

#[derive(Default, Clone, PartialEq)]
pub(crate) struct State {
    /// None until it is known.
    pub works: Option<bool>,
    has_hook_program: bool,
    /// The ways in which a known-good container has failed to get a GPU, with Docker's words.
    faults: BTreeMap<Injector, String>,
    /// The GPUs with which the toolkit last failed. It may work with others, so these are the ones to retest.
    suspects: Vec<GpuUuid>,
}

impl State {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Some(fault) = self.faults.get(&Injector::Cdi) {
            warnings.push(format!("Docker cannot give GPUs through CDI; {RENEW_CDI}: {fault}"));
        }
        if let Some(fault) = self.faults.get(&Injector::Hook)
            && self.has_hook_program
            && self.works == Some(false)
        {
            warnings.push(format!(
                "the NVIDIA container toolkit is installed and fails; `systemctl restart docker` may mend it: {fault}"
            ));
        }
        warnings
    }
}

#[derive(Default)]
pub(crate) struct Toolkit {
    pub state: watch::Sender<State>,
    pub recheck: Notify,
}

impl Toolkit {
    pub fn note_fault(&self, injector: Injector, gpus: &[GpuUuid], fault: &str) {
        let fault = excerpt(fault, DETAIL_CHARACTERS);
        self.state.send_modify(|state| {
            state.faults.insert(injector, fault);
            state.suspects = gpus.to_vec();
        });
    }

    /// The best way that has not failed. With none left, the node says that it has no toolkit.
    pub fn choose(&self, info: &SystemInfo, gpus: &[GpuUuid]) -> Option<Injector> {
        let is_sound = |injector: &Injector| !self.state.borrow().faults.contains_key(injector);
        let chosen = injectors(info, gpus).into_iter().find(is_sound);
        if chosen.is_none() {
            self.state.send_modify(|state| state.works = Some(false));
        }
        chosen
    }
}

/// This blocks.
fn has_hook_program() -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(HOOK_PROGRAM).is_file())
}

/// An installed toolkit is assumed to work until it has failed. Otherwise a known-good container tests it.
async fn examine(
    node: &Arc<Node>,
    gpus: Vec<GpuUuid>,
    has_hook_program: bool,
) -> Result<State, Failure> {
    let faults_before = node.toolkit.state.borrow().faults.clone();
    let mut state = State { works: Some(true), has_hook_program, ..State::default() };
    if has_hook_program && faults_before.is_empty() {
        return Ok(state);
    }
    for injector in injectors(&node.engine.info().await?, &gpus) {
        let is_installed = injector == Injector::Cdi || has_hook_program;
        if is_installed && !faults_before.contains_key(&injector) {
            return Ok(state);
        }
        let probe = node.probe.borrow().clone().unwrap_or_default();
        let tried = gpus.clone();
        let devices =
            off_thread(move || Devices::default().with_gpus(&tried, Some(injector), &probe))
                .await?;
        match node.run_known_good(&devices).await {
            Ok(()) => return Ok(state),
            Err(Failure::Node(fault)) => {
                state.suspects.clone_from(&gpus);
                // The first words stay, since each container's name would change the inventory.
                let first_words = faults_before.get(&injector).cloned();
                state.faults.insert(
                    injector,
                    first_words.unwrap_or_else(|| excerpt(&fault, DETAIL_CHARACTERS)),
                );
            }
            Err(docker_is_away) => return Err(docker_is_away),
        }
    }
    Ok(State { works: Some(false), ..state })
}

/// The suspects that NVML finds sound, or else the first GPU that it does.
fn gpus_to_try(node: &Node, suspects: &[GpuUuid]) -> Option<Vec<GpuUuid>> {
    let probe = node.probe.borrow();
    let gpus = probe.iter().flat_map(|probe| &probe.gpus).map(|reading| &reading.gpu);
    let mut sound = gpus.filter(|gpu| gpu.fault.is_none()).map(|gpu| gpu.uuid.clone());
    let sound_suspects: Vec<_> = sound.clone().filter(|gpu| suspects.contains(gpu)).collect();
    if sound_suspects.is_empty() { sound.next().map(|gpu| vec![gpu]) } else { Some(sound_suspects) }
}

pub(crate) async fn watch(node: &Arc<Node>) -> anyhow::Result<()> {
    if node.config.fake_gpus.is_some() {
        return Ok(());
    }
    let mut probes = node.probe.subscribe();
    probes.wait_for(Option::is_some).await?;
    let mut examined_at: Option<Instant> = None;
    loop {
        let has_hook_program = off_thread(has_hook_program).await;
        let before = node.toolkit.state.borrow().clone();
        let pause = if has_hook_program { RETRY_A_FAULT_EVERY } else { RETRY_WITHOUT_A_HOOK_EVERY };
        let is_due = has_hook_program != before.has_hook_program
            || examined_at.is_none_or(|at| at.elapsed() >= pause);
        if is_due && let Some(gpus) = gpus_to_try(node, &before.suspects) {
            match examine(node, gpus, has_hook_program).await {
                Ok(state) => {
                    examined_at = Some(Instant::now());
                    if node.toolkit.state.send_replace(state.clone()) != state {
                        node.recheck.notify_one();
                    }
                }
                Err(failure) => tracing::debug!("cannot examine the container toolkit: {failure}"),
            }
        }
        let tick = node.config.limits.heartbeat_every.duration();
        if timeout(tick, node.toolkit.recheck.notified()).await.is_ok() {
            examined_at = None;
        }
    }
}
