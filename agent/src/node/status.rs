//! What this node can offer, and what keeps it from starting jobs.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use remuda_common::{
    base::{
        error::excerpt,
        limits::DETAIL_CHARACTERS,
        units::{Bytes, Cpus},
    },
    node::inventory::Inventory,
};
use tokio::time::timeout;

use crate::{
    Node,
    attempt::network,
    base::lookup::Lookup,
    config::Limits,
    gpu::{Probe, nvidia::toolkit::RENEW_CDI},
    off_thread,
};

const PING_DEADLINE: Duration = Duration::from_secs(10);
const RECHECK_A_FAULT_EVERY: Duration = Duration::from_secs(1);

/// What jobs may use of a host. CPUs can be shared in a pinch and memory cannot, so a small
/// machine keeps back only memory.
pub(crate) fn after_reserve(cpus: u64, memory: Bytes, limits: &Limits) -> (Cpus, Bytes) {
    let usual_memory = memory.share(1, 20).clamp(Bytes::mib(512), Bytes::gib(16));
    (
        Cpus::whole(cpus) - limits.reserve_cpus.unwrap_or(Cpus::whole((cpus / 16).min(2))),
        memory - limits.reserve_memory.unwrap_or(usual_memory),
    )
}

/// Keeps `inventory` current. It runs apart from the heartbeats, which must not wait for Docker.
pub(crate) async fn watch(node: &Arc<Node>, (cpus, memory): (Cpus, Bytes)) -> anyhow::Result<()> {
    let every = node.config.limits.heartbeat_every.duration();
    let hostname = gethostname::gethostname().to_string_lossy().into_owned();
    let mut probes = node.probe.subscribe();
    let mut address = None;
    let mut lookup = Lookup::default();
    // A node that spoke before its first probe would seem, for a moment, to have no GPUs.
    if timeout(every, probes.wait_for(Option::is_some)).await.is_err() {
        tracing::warn!("the first probe of the GPUs is slow");
    }
    loop {
        let fault = fault(node).await;
        let mut warnings = warnings(node).await;
        if address.is_none() {
            let node = node.clone();
            // A name server may be slow, and the node can work without an address.
            address =
                lookup.within(PING_DEADLINE, move || network::own_address(&node)).await.flatten();
        }
        warnings.extend(
            address
                .is_none()
                .then(|| "it has no address that other nodes can reach; set `address`".to_owned()),
        );
        let probe = probes.borrow_and_update().clone();
        let probe = probe.unwrap_or_else(|| Probe::failed(crate::STILL_PROBING));
        let pause = if fault.is_some() { RECHECK_A_FAULT_EVERY } else { every };
        let (outside_cpus, outside_memory_bytes) = *node.outside.borrow();
        let current = Inventory {
            outside_cpus,
            outside_memory_bytes,
            scoring: node.config.score,
            hostname: hostname.clone(),
            address,
            cpus,
            memory,
            gpus: probe.gpus.into_iter().map(|reading| reading.gpu).collect(),
            labels: node.config.labels.clone(),
            driver_version: probe.driver_version,
            cuda_version: probe.cuda_version,
            has_toolkit: node.toolkit.state.borrow().works,
            failed_homes: node.disks.failed_homes(),
            fake: node.config.fake_gpus.is_some(),
            gpu_fault: probe.fault,
            fault,
            warnings,
        };
        node.inventory.send_if_modified(|known| {
            let before = known.replace(current.clone());
            let said = before.iter().flat_map(troubles).collect::<Vec<_>>();
            for trouble in troubles(&current).filter(|trouble| !said.contains(trouble)) {
                tracing::warn!("{}: {trouble}", node.name);
            }
            before != *known
        });
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = node.recheck.notified() => {}
            changed = probes.changed() => changed?,
        }
    }
}

fn troubles(inventory: &Inventory) -> impl Iterator<Item = &String> {
    inventory.fault.iter().chain(&inventory.gpu_fault).chain(&inventory.warnings)
}

async fn fault(node: &Arc<Node>) -> Option<String> {
    if let failure @ Some(_) = node.check_failure.borrow().clone() {
        return failure;
    }
    if let fault @ Some(_) = node.disks.fault.borrow().clone() {
        return fault;
    }
    let ping = timeout(PING_DEADLINE, node.engine.ping()).await;
    if let Err(error) = ping.unwrap_or_else(|late| Err(node.engine.no_answer(late))) {
        return Some(excerpt(&error.to_string(), DETAIL_CHARACTERS));
    }
    let least = node.config.limits.least_free_disk;
    let directory = node.store.root.display();
    let for_thread = node.clone();
    match off_thread(move || crate::state_dir::free_space(&for_thread.store.root)).await {
        Ok(free) if free >= least => None,
        Ok(_) => Some(format!("the disk of {directory} is full (less than {least} is free)")),
        Err(error) => Some(format!("cannot use {directory}: {error}")),
    }
}

async fn warnings(node: &Node) -> Vec<String> {
    // Docker mounts its own over these, and cannot make them in a read-only /etc.
    let needed = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"].into_iter();
    let missing = needed.filter(|file| Path::new(file).symlink_metadata().is_err());
    let missing =
        missing.map(|file| format!("{file} is missing, so only jobs with an image can start"));
    let mut warnings: Vec<String> = off_thread(move || missing.collect()).await;
    let devices: Vec<_> = node.config.further_devices().map(Path::to_owned).collect();
    let missing = devices.into_iter().filter(|device| !device.exists());
    let missing =
        missing.map(|device| format!("{} is missing, so jobs run without it", device.display()));
    warnings.extend(off_thread(move || Vec::from_iter(missing)).await);
    warnings.extend(node.toolkit.state.borrow().warnings());
    warnings.extend(node.hard_limit_failure.borrow().clone());
    warnings.extend(node.deafness.borrow().clone());
    if node.has_fragile_gpus.load(Ordering::Relaxed) {
        warnings.push(format!("Docker has no CDI names for the GPUs, and their device files are not known, so `systemctl daemon-reload` may cut jobs off from them; with Docker 28.2 or later, {RENEW_CDI}"));
    }
    if node.memlock_refused.load(Ordering::Relaxed) {
        warnings.push(
            "Docker refuses unlimited locked memory, so jobs get its own limit; \
             NCCL may fall back from InfiniBand to TCP"
                .to_owned(),
        );
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_grows_with_the_host_up_to_a_cap() {
        let left = |cpus, gib| after_reserve(cpus, Bytes::gib(gib), &Limits::default());
        assert_eq!(left(2, 4), (Cpus::whole(2), Bytes::mib(3584)));
        assert_eq!(left(16, 100), (Cpus::whole(15), Bytes::gib(95)));
        assert_eq!(left(128, 2048), (Cpus::whole(126), Bytes::gib(2032)));
    }
}
