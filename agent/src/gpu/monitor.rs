//! Probes the GPUs again and again, and acts on what it sees.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use remuda_common::{
    base::{
        ids::{AttemptId, GpuUuid},
        units::{Bytes, Seconds},
    },
    node::gpu_fault::{CONTAINED_ECC_XID, GpuFault},
    protocol::telemetry::{GpuProcess, ProcessOwner},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Probe, Prober, fault_detection::Baseline, incidents, process_attribution::Owners, test,
};
use crate::{
    Node, off_thread,
    telemetry::usage::{Running, Task, use_of},
};

/// While a task is new or has only a part of its GPU, and while something is left on a GPU.
const CLOSELY: Duration = Duration::from_secs(2);
const NEW_FOR: Seconds = Seconds::minutes(1);
const TICK: Duration = Duration::from_millis(250);
const KILL_DEADLINE: Duration = Duration::from_secs(5);
/// So long an ended attempt is kept back, while its processes leave its GPUs.
const LEAVING_TIME: Duration = Duration::from_secs(5);
/// A contained error is counted as uncorrectable too.
const XID_EXPLAINS_FOR: Seconds = Seconds::minutes(2);

/// `capacity` is the host's memory for jobs.
pub(crate) async fn run(node: &Arc<Node>, capacity: Bytes) -> anyhow::Result<()> {
    let mut lookout =
        Lookout { node, capacity, prober: Prober::default(), owners: Owners::default() };
    let mut baseline = Baseline::default();
    let mut doubts = BTreeSet::new();
    baseline.uncorrectable_errors = node.incidents.borrow().uncorrectable_errors.clone();
    loop {
        let mut probe = lookout.look().await;
        // One odd reading proves nothing: a process may just have ended between two calls.
        let first_excess = excesses(&probe, &node.running.borrow());
        let is_odd = !baseline.clone().advance(&probe).is_empty()
            || !first_excess.is_empty()
            || !unknown_pids(&probe).is_subset(&doubts);
        if is_odd {
            sleep(TICK).await;
            probe = lookout.look().await;
        }
        doubts = unknown_pids(&probe);
        for (card, symptom) in baseline.advance(&probe) {
            let contained = node
                .incidents
                .borrow()
                .xids
                .get(&(card.clone(), CONTAINED_ECC_XID))
                .map(|(_, at)| *at);
            let recently = Seconds(XID_EXPLAINS_FOR.0 + node.config.limits.usage_every.0);
            if symptom != GpuFault::UncorrectableEcc
                || contained.is_none_or(|at| at + recently < crate::now())
            {
                incidents::raise(node, card, None, symptom);
            }
        }
        node.incidents.send_if_modified(|kept| {
            let counts = baseline.uncorrectable_errors.clone();
            std::mem::replace(&mut kept.uncorrectable_errors, counts) != kept.uncorrectable_errors
        });
        let excess = excesses(&probe, &node.running.borrow());
        withhold(&mut probe, &node.running.borrow(), &node.exited.borrow());
        let has_leftovers =
            probe.processes().any(|process| process.owner == ProcessOwner::Leftover);
        node.probe.send_replace(Some(probe));
        for (task, used) in excess {
            if first_excess.iter().any(|(first, _)| first.assignment.id == task.assignment.id) {
                stop_for_memory(node, &task, used).await;
            }
        }
        pause(node, has_leftovers).await;
    }
}

struct Lookout<'a> {
    node: &'a Node,
    capacity: Bytes,
    prober: Prober,
    owners: Owners,
}

impl Lookout<'_> {
    async fn look(&mut self) -> Probe {
        let node = self.node;
        let config = &self.node.config;
        let number = node.probes_begun.fetch_add(1, Ordering::Relaxed) + 1;
        let mut probe = match &config.fake_gpus {
            Some(fake) => fake.probe(&node.name, &node.running.borrow(), crate::now()),
            None => {
                self.prober
                    .probe(config.nvml_library.as_deref(), config.limits.probe_deadline)
                    .await
            }
        };
        self.owners.attribute(node, &mut probe).await;
        for reading in probe.gpus.iter_mut().filter(|reading| reading.gpu.is_unified) {
            reading.gpu.memory = Some(self.capacity);
        }
        let failed_gpus = test::failed_gpus(&node.store.root).await;
        let has_limit_failed = node.hard_limit_failure.borrow().is_some();
        for gpu in probe.gpus.iter_mut().map(|reading| &mut reading.gpu) {
            gpu.fault = gpu.fault.take().or_else(|| failed_gpus.get(&gpu.uuid).cloned());
            gpu.has_hard_limit &= !has_limit_failed;
        }
        Probe { number, ..probe }
    }
}

async fn pause(node: &Node, has_leftovers: bool) {
    let began = Instant::now();
    let usual = node.config.limits.usage_every.duration();
    let needs_watching = |task: &Task| {
        task.assignment.gpu_memory_limit.is_some() || crate::now() < task.since + NEW_FOR
    };
    let is_close = || has_leftovers || node.running.borrow().iter().any(needs_watching);
    while began.elapsed() < if is_close() { CLOSELY.min(usual) } else { usual } {
        if timeout(TICK, node.probe_now.notified()).await.is_ok() {
            return;
        }
    }
}

fn unknown_pids(probe: &Probe) -> BTreeSet<u32> {
    probe
        .processes()
        .filter(|process| process.owner == ProcessOwner::Unknown)
        .map(|process| process.pid)
        .collect()
}

/// The tasks that have more of their GPU's memory than their share, with how much.
fn excesses(probe: &Probe, running: &Running) -> Vec<(Task, Bytes)> {
    let over = running.iter().filter_map(|task| {
        let (limit, gpu) = task.assignment.gpu_memory_limit.zip(task.assignment.gpus.first())?;
        let used = use_of(task, probe.reading(gpu)?).memory_bytes.filter(|used| *used > limit)?;
        Some((task.clone(), used))
    });
    over.chain(trespassers(probe, running)).collect()
}

/// The tasks that use a GPU which a task of their gang once had, and which is now another job's.
fn trespassers(probe: &Probe, running: &Running) -> Vec<(Task, Bytes)> {
    let mut found = Vec::new();
    for reading in &probe.gpus {
        let has_it = |task: &&Task| task.assignment.gpus.contains(&reading.gpu.uuid);
        let Some(holder) = running.iter().find(has_it) else { continue };
        for process in reading.processes.iter().flatten() {
            if let Some(task) = visitor(process, &reading.gpu.uuid, running)
                && task.assignment.id.job != holder.assignment.id.job
            {
                found.push((task.clone(), process.memory_bytes.unwrap_or_default()));
            }
        }
    }
    found
}

/// The task of a process, if that task reaches this GPU only because it was a neighbour's.
fn visitor<'a>(process: &GpuProcess, gpu: &GpuUuid, running: &'a Running) -> Option<&'a Task> {
    let task = running.iter().find(|task| Some(task.assignment.id) == process.attempt)?;
    (task.assignment.is_colocated && !task.assignment.gpus.contains(gpu)).then_some(task)
}

async fn stop_for_memory(node: &Node, task: &Task, used: Bytes) {
    let directory = node.store.attempt(task.assignment.id);
    let stop = async {
        off_thread(move || directory.note_excess(used)).await?;
        anyhow::Ok(timeout(KILL_DEADLINE, node.engine.signal(&task.container, "SIGKILL")).await??)
    };
    if let Err(error) = stop.await {
        tracing::warn!(attempt = %task.assignment.id, "it is over its GPU memory, and cannot be stopped yet: {error:#}");
    }
}

/// On a GPU that a task has, an unknown process may well be that task's.
fn withhold(probe: &mut Probe, running: &Running, exited: &BTreeSet<AttemptId>) {
    let is_assigned = |gpu: &GpuUuid| running.iter().any(|task| task.assignment.gpus.contains(gpu));
    let is_in_use = |gpu: &GpuUuid| {
        let mut assignments = running.iter().map(|task| &task.assignment);
        assignments.any(|it| it.gpus.contains(gpu) && !exited.contains(&it.id))
    };
    for reading in &mut probe.gpus {
        let reason = |process: &GpuProcess| match process.owner {
            ProcessOwner::Leftover => Some(format!("held by what is left of {process}")),
            ProcessOwner::Outsider => Some(format!("used outside remuda by {process}")),
            ProcessOwner::Unknown if !is_assigned(&reading.gpu.uuid) => {
                Some(format!("used by {process}"))
            }
            ProcessOwner::Task if !is_in_use(&reading.gpu.uuid) => {
                visitor(process, &reading.gpu.uuid, running)
                    .map(|_| format!("still used by {process}"))
            }
            _ => None,
        };
        reading.gpu.withheld = reading.processes.iter().flatten().find_map(reason);
    }
}

/// A probe that has begun after this call.
pub(crate) async fn fresh_probe(node: &Node) -> Probe {
    let mut probes = node.probe.subscribe();
    let begun = node.probes_begun.load(Ordering::Relaxed);
    node.probe_now.notify_one();
    let fresh =
        probes.wait_for(|probe| probe.as_ref().is_some_and(|probe| probe.number > begun)).await;
    fresh.ok().and_then(|probe| probe.clone()).unwrap_or_default()
}

/// Looks at the GPUs after an attempt has ended badly, so that a fault that was the cause is reported
/// before the ending. Says whether processes of the attempt stay on them.
pub(crate) async fn look_after(node: &Node, id: AttemptId) -> bool {
    let mut stay = false;
    let look = async {
        loop {
            stay = fresh_probe(node).await.processes().any(|process| process.attempt == Some(id));
            if !stay {
                return;
            }
            sleep(2 * TICK).await;
        }
    };
    timeout(LEAVING_TIME, look).await.is_err() && stay
}
