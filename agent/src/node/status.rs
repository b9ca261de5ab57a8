//! Keeps the node's inventory current: what the node offers, and what keeps it from starting jobs.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use remuda_client::Credential;
use remuda_common::{
    base::{
        error::excerpt,
        ids::{NodeName, UserName},
        limits::DETAIL_CHARACTERS,
        units::{Bytes, Cpus},
    },
    node::inventory::Inventory,
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{address::address_seen_by_nats, disks::FailedHome};
use crate::{
    base::{Capacity, Trigger, lookup::Lookup, off_thread, send_if_changed},
    config::{Config, Limits},
    files::unsaved,
    gpu::{GpuBackend, Probe, monitor::Probes},
    runtime::{ContainerEngine, node_devices::NodeDevices},
    state_dir::{UNSAVED, free_space},
};

/// A node's reason for having no GPUs, until its first probe has ended.
pub const STILL_PROBING: &str = "the first probe of the GPUs has not ended yet";

const ADDRESS_LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
const INTERVAL_WHILE_FAULTY: Duration = Duration::from_secs(1);

/// The node's CPUs and memory.
#[derive(Clone, Copy)]
pub struct NodeSize {
    /// What the machine has.
    pub total: Capacity,
    /// What jobs may use.
    pub offered: Capacity,
    /// The offer is made up, and says nothing about the machine.
    pub is_pretended: bool,
}

impl NodeSize {
    pub fn new(total: Capacity, pretended: Option<Capacity>, limits: &Limits) -> Self {
        let offered = pretended.unwrap_or(total - reserve(total, limits));
        Self { total, offered, is_pretended: pretended.is_some() }
    }
}

/// What is kept back for the operating system. CPUs can be shared when they are short and memory
/// cannot, so a small machine keeps back only memory.
fn reserve(total: Capacity, limits: &Limits) -> Capacity {
    let default_cpus = Cpus::whole((total.cpus.0 / Cpus::whole(16).0).min(2));
    let default_memory = total.memory.share(1, 20).clamp(Bytes::mib(512), Bytes::gib(16));
    Capacity {
        cpus: limits.reserve_cpus.unwrap_or(default_cpus),
        memory: limits.reserve_memory.unwrap_or(default_memory),
    }
}

/// What the agent's other tasks have found out about the node.
pub struct HealthInputs {
    pub check_failure: watch::Receiver<Option<String>>,
    pub shared_directory_fault: watch::Receiver<Option<String>>,
    pub failed_homes: watch::Receiver<BTreeMap<UserName, FailedHome>>,
    pub memory_limit_failure: watch::Receiver<Option<String>>,
    pub is_memlock_refused: watch::Receiver<bool>,
    pub external_load: watch::Receiver<Capacity>,
    /// The disk space that jobs may use.
    pub scratch: watch::Receiver<Bytes>,
}

/// The task that takes the inventory. It runs apart from the heartbeats, which must not wait for the
/// container engine.
pub struct StatusTask {
    pub config: Arc<Config>,
    pub size: NodeSize,
    pub state_dir: PathBuf,
    pub engine: Arc<dyn ContainerEngine>,
    pub gpu_backend: Arc<dyn GpuBackend>,
    pub probes: Probes,
    pub credential: watch::Receiver<Credential>,
    pub inputs: HealthInputs,
    pub recheck: Trigger,
    pub inventory: watch::Sender<Option<Inventory>>,
}

impl StatusTask {
    pub async fn run(self, node: &NodeName) -> anyhow::Result<()> {
        let interval = self.config.limits.heartbeat_every.duration();
        let hostname = gethostname::gethostname().to_string_lossy().into_owned();
        let mut probes = self.probes.subscribe();
        let mut address = self.config.address;
        let mut lookup = Lookup::default();
        // A node that reported before its first probe would seem, for a moment, to have no GPUs.
        if timeout(interval, probes.wait_for(Option::is_some)).await.is_err() {
            tracing::warn!("the first probe of the GPUs is slow");
        }
        loop {
            let fault = self.fault().await;
            let delay = if fault.is_some() { INTERVAL_WHILE_FAULTY } else { interval };
            let mut warnings = self.warnings().await;
            if address.is_none() {
                address = self.find_address(&mut lookup).await;
            }
            if address.is_none() {
                warnings
                    .push("it has no address that other nodes can reach; set `address`".to_owned());
            }
            let probe = probes.borrow_and_update().clone();
            let probe = probe.unwrap_or_else(|| Probe::failed(STILL_PROBING));
            let external_load = *self.inputs.external_load.borrow();
            let inventory = Inventory {
                outside_cpus: external_load.cpus,
                outside_memory_bytes: external_load.memory,
                scoring: self.config.score,
                hostname: hostname.clone(),
                address,
                cpus: self.size.offered.cpus,
                memory: self.size.offered.memory,
                scratch: *self.inputs.scratch.borrow(),
                gpus: probe.gpus.into_iter().map(|reading| reading.gpu).collect(),
                labels: self.config.labels.clone(),
                driver_version: probe.driver_version,
                cuda_version: probe.cuda_version,
                has_toolkit: self.gpu_backend.status().has_toolkit,
                failed_homes: self.failed_homes(),
                fake: self.size.is_pretended,
                gpu_fault: probe.fault,
                fault,
                warnings,
            };
            log_new_problems(node, self.inventory.borrow().as_ref(), &inventory);
            send_if_changed(&self.inventory, Some(inventory));
            tokio::select! {
                () = sleep(delay) => {}
                () = self.recheck.fired() => {}
                changed = probes.changed() => changed?,
            }
        }
    }

    /// A name server may be slow, and the node can work without an address, so this gives up early.
    async fn find_address(&self, lookup: &mut Lookup<Option<IpAddr>>) -> Option<IpAddr> {
        let nats_urls = self.credential.borrow().enrollment.as_ref()?.nats_urls.clone();
        lookup.within(ADDRESS_LOOKUP_TIMEOUT, move || address_seen_by_nats(&nats_urls)).await?
    }

    fn failed_homes(&self) -> BTreeMap<UserName, String> {
        let homes = self.inputs.failed_homes.borrow();
        homes.iter().map(|(user, home)| (user.clone(), home.detail.clone())).collect()
    }

    /// The first reason why the node can start no job.
    async fn fault(&self) -> Option<String> {
        if let Some(failure) = self.inputs.check_failure.borrow().clone() {
            return Some(failure);
        }
        if let Some(fault) = self.inputs.shared_directory_fault.borrow().clone() {
            return Some(fault);
        }
        if let Err(error) = self.engine.ping().await {
            return Some(excerpt(&error.to_string(), DETAIL_CHARACTERS));
        }
        let min_free = self.config.limits.least_free_disk;
        let state_dir = self.state_dir.clone();
        let free = off_thread(move || free_space(&state_dir)).await;
        let directory = self.state_dir.display();
        match free {
            Ok(free) if free >= min_free => None,
            Ok(_) => {
                Some(format!("the disk of {directory} is full (less than {min_free} is free)"))
            }
            Err(error) => Some(format!("cannot use {directory}: {error}")),
        }
    }

    async fn warnings(&self) -> Vec<String> {
        let devices = self.config.node_devices();
        let mut warnings = off_thread(move || missing_file_warnings(&devices)).await;
        warnings.extend(self.gpu_backend.status().warnings);
        let kept = self.state_dir.join(UNSAVED);
        warnings.extend(off_thread(move || unsaved::warning(&kept)).await);
        warnings.extend(self.inputs.memory_limit_failure.borrow().clone());
        if *self.inputs.is_memlock_refused.borrow() {
            warnings.push(
                "Docker refuses unlimited locked memory, so jobs get its own limit; \
             NCCL may fall back from InfiniBand to TCP"
                    .to_owned(),
            );
        }
        warnings
    }
}

/// This blocks.
fn missing_file_warnings(devices: &NodeDevices) -> Vec<String> {
    let mut warnings = Vec::new();
    // The runtime mounts its own files over these, and cannot create them in a read-only /etc.
    for file in ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"] {
        if Path::new(file).symlink_metadata().is_err() {
            warnings.push(format!("{file} is missing, so only jobs with an image can start"));
        }
    }
    for device in devices.missing() {
        warnings.push(format!("{} is missing, so jobs run without it", device.display()));
    }
    warnings
}

fn problems(inventory: &Inventory) -> impl Iterator<Item = &String> {
    inventory.fault.iter().chain(&inventory.gpu_fault).chain(&inventory.warnings)
}

fn log_new_problems(node: &NodeName, before: Option<&Inventory>, current: &Inventory) {
    let known: Vec<_> = before.into_iter().flat_map(problems).collect();
    for problem in problems(current).filter(|problem| !known.contains(problem)) {
        tracing::warn!("{node}: {problem}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_grows_with_the_machine_up_to_a_cap() {
        let left = |cpus, gib| {
            let total = Capacity { cpus: Cpus::whole(cpus), memory: Bytes::gib(gib) };
            let offered = NodeSize::new(total, None, &Limits::default()).offered;
            (offered.cpus, offered.memory)
        };
        assert_eq!(left(2, 4), (Cpus::whole(2), Bytes::mib(3584)));
        assert_eq!(left(16, 100), (Cpus::whole(15), Bytes::gib(95)));
        assert_eq!(left(128, 2048), (Cpus::whole(126), Bytes::gib(2032)));
    }
}
