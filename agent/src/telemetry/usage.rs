//! Samples the GPUs, the host and each container, and publishes what it finds.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bollard::models::ContainerStatsResponse;
use futures_util::{StreamExt, stream};
use remuda_common::{
    base::{
        ids::{AttemptId, GpuUuid},
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    job::cache_keys::{Fingerprint, MAX_TOLD},
    protocol::{
        agent::Assignment,
        subjects,
        telemetry::{
            AttemptUsage, GpuReading, GpuUse, HostUsage, NodeUsage, ProcessOwner, SCHEMA,
            TaskSample,
        },
    },
};
use sysinfo::System;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Node, gpu::nvidia::numa_memory::GpuNodes, node::external_load::Outside, off_thread,
    telemetry::meter::Meter,
};

const STATS_DEADLINE: Duration = Duration::from_secs(5);
/// Over a shorter time a rate would be mostly noise.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(900);

#[derive(Clone)]
pub(crate) struct Task {
    pub assignment: Assignment,
    pub container: String,
    pub since: Timestamp,
}

pub(crate) type Running = Vec<Task>;

pub(crate) struct Host {
    system: System,
    sampled: Instant,
    gpu_nodes: GpuNodes,
}

impl Host {
    /// This blocks.
    pub fn new() -> anyhow::Result<Self> {
        let mut system = System::new()?;
        system.refresh_cpu_usage();
        system.refresh_memory();
        Ok(Self { system, sampled: Instant::now(), gpu_nodes: GpuNodes::new("/".into()) })
    }

    /// Its CPUs and its own memory. This blocks.
    pub fn size(&mut self) -> (u64, Bytes) {
        let memory = Bytes(self.system.total_memory()) - self.gpu_nodes.memory().total;
        (self.system.cpus().len() as u64, memory)
    }

    fn sample(&mut self) -> HostUsage {
        self.system.refresh_memory();
        let cpu_percent = (self.sampled.elapsed() >= SHORTEST_INTERVAL).then(|| {
            self.system.refresh_cpu_usage();
            self.sampled = Instant::now();
            self.system.global_cpu_usage().round() as u32
        });
        let of_gpus = self.gpu_nodes.memory();
        let total = Bytes(self.system.total_memory()) - of_gpus.total;
        let used = total - (Bytes(self.system.available_memory()) - of_gpus.available);
        HostUsage { cpu_percent, memory_total_bytes: total, memory_used_bytes: used }
    }
}

/// After each probe of the GPUs, and without one if the driver is hung.
pub(crate) async fn publish(
    node: &Arc<Node>,
    mut host: Host,
    size: (u64, Bytes),
    capacity: (Cpus, Bytes),
) -> anyhow::Result<()> {
    let mut probes = node.probe.subscribe();
    let limits = node.config.limits;
    let overdue = limits.usage_every.duration() + Duration::from_secs(2);
    let mut accounts = BTreeMap::new();
    let mut outside = Outside::new(capacity, limits.usage_every);
    let mut cached = Vec::new();
    let mut listed_at = None::<Instant>;
    loop {
        let gpus = match timeout(overdue, probes.changed()).await {
            Ok(changed) => {
                changed.map(|()| probes.borrow_and_update().clone().unwrap_or_default().gpus)?
            }
            Err(_late) => Vec::new(),
        };
        let usage;
        (host, usage) = off_thread(move || {
            let usage = host.sample();
            (host, usage)
        })
        .await;
        let attempts = sample_tasks(node, &gpus, size, &mut accounts).await;
        if let Some((cpus, memory)) = beyond_tasks(usage, &attempts, size, capacity)
            .filter(|_| limits.subtract_outside_use && node.config.fake_gpus.is_none())
        {
            let taken = outside.add(crate::now(), cpus, memory);
            if node.outside.send_replace(taken) != taken {
                node.recheck.notify_one();
            }
        }
        if listed_at.is_none_or(|at| at.elapsed() >= limits.usage_every.duration()) {
            cached = list_cached(node).await;
            listed_at = Some(Instant::now());
        }
        let name = node.name.clone();
        let time = crate::now();
        let cached = cached.clone();
        let message =
            NodeUsage { schema: SCHEMA, node: name, time, host: usage, gpus, attempts, cached };
        node.bus.publish(subjects::NODE_USAGE, &message).await;
        node.usage.send_replace(Some(message));
        sleep(SHORTEST_INTERVAL).await;
    }
}

/// What is in use beyond the tasks and the host's reserve, if all of that is known.
fn beyond_tasks(
    host: HostUsage,
    tasks: &[AttemptUsage],
    (cpus, memory): (u64, Bytes),
    capacity: (Cpus, Bytes),
) -> Option<(Cpus, Bytes)> {
    let all = Cpus::whole(cpus);
    let of_tasks = tasks.iter().map(|task| &task.now);
    // A task with no rate yet is new, and what is new is too brief to count.
    let busy = all.share(host.cpu_percent?.into(), 100)
        - of_tasks.clone().map(|task| task.cpus_used.unwrap_or(all)).sum();
    let filled = host.memory_used_bytes
        - of_tasks.map(|task| task.memory_used_bytes).sum::<Option<Bytes>>()?;
    Some((busy - (all - capacity.0), filled - (memory - capacity.1)))
}

async fn list_cached(node: &Arc<Node>) -> Vec<Fingerprint> {
    let listed = timeout(STATS_DEADLINE, node.engine.image_names()).await;
    let listed = listed.unwrap_or_else(|late| Err(node.engine.no_answer(late)));
    let images = listed
        .inspect_err(|error| tracing::debug!("cannot list images: {error}"))
        .unwrap_or_default();
    let for_thread = node.clone();
    let inputs = off_thread(move || for_thread.cache.whole_inputs(MAX_TOLD)).await;
    images.iter().take(MAX_TOLD).map(|name| Fingerprint::of_image(name)).chain(inputs).collect()
}

/// A task's own part of what is on a GPU.
pub(crate) fn use_of(task: &Task, reading: &GpuReading) -> GpuUse {
    let id = Some(task.assignment.id);
    let is_whole = task.assignment.gpu_share.is_whole();
    let Some(processes) = &reading.processes else {
        return GpuUse {
            utilization_percent: reading.utilization_percent.filter(|_| is_whole),
            ..GpuUse::default()
        };
    };
    let own = processes.iter().filter(|process| process.attempt == id);
    let has_company = processes.iter().any(|process| {
        process.attempt != id
            && !matches!(process.owner, ProcessOwner::Service | ProcessOwner::Unknown)
    });
    // An unknown process may be its own, so that it cannot be said to use nothing.
    let is_in_doubt = processes.iter().any(|process| process.owner == ProcessOwner::Unknown);
    let utilization_percent = match (has_company, is_in_doubt) {
        (false, false) => reading.utilization_percent,
        (false, true) => reading.utilization_percent.filter(|_| is_whole),
        (true, false) => own
            .clone()
            .map(|process| process.utilization_percent)
            .sum::<Option<u32>>()
            .map(|sum| sum.min(100)),
        (true, true) => None,
    };
    let memory = own.clone().map(|process| process.memory_bytes).sum::<Option<Bytes>>();
    let is_sound = |sum: &Bytes| {
        reading.gpu.memory.is_none_or(|total| *sum <= total) && (own.count() > 0 || !is_in_doubt)
    };
    GpuUse { utilization_percent, memory_bytes: memory.filter(is_sound), has_company }
}

/// What is remembered of a task from one sample to the next.
struct Account {
    meter: Meter,
    /// CPU time in nanoseconds, bytes received and bytes sent.
    counters: Option<(Instant, [Option<u64>; 3])>,
}

fn counters(stats: &ContainerStatsResponse) -> [Option<u64>; 3] {
    let networks = stats.networks.as_ref().map(|networks| networks.values());
    [
        stats.cpu_stats.as_ref().and_then(|cpu| cpu.cpu_usage.as_ref()?.total_usage),
        networks.clone().and_then(|all| all.map(|network| network.rx_bytes).sum()),
        networks.and_then(|all| all.map(|network| network.tx_bytes).sum()),
    ]
}

impl Account {
    /// Per second. A counter that has gone back gives none.
    fn rates(&mut self, at: Instant, counters: [Option<u64>; 3]) -> [Option<f64>; 3] {
        let Some((then, before)) = self.counters.replace((at, counters)) else { return [None; 3] };
        let rate = |counter: usize| {
            Some(
                counters[counter]?.checked_sub(before[counter]?)? as f64
                    / (at - then).as_secs_f64(),
            )
        };
        [0, 1, 2].map(rate)
    }
}

/// Figures that Docker does not give are left out. They are never a job's concern.
async fn sample_tasks(
    node: &Node,
    gpus: &[GpuReading],
    (cpus, memory): (u64, Bytes),
    accounts: &mut BTreeMap<AttemptId, Account>,
) -> Vec<AttemptUsage> {
    let running = node.running.borrow().clone();
    let mut before = std::mem::take(accounts);
    let sample = async |(task, account): (Task, Option<Account>)| {
        let id = task.assignment.id;
        let directory = node.store.attempt(task.assignment.id);
        let stats = timeout(STATS_DEADLINE, node.engine.stats(&task.container)).await;
        let stats = stats.unwrap_or_else(|late| Err(node.engine.no_answer(late)));
        let stats =
            stats.inspect_err(|error| tracing::debug!(attempt = %id, "no figures: {error}"));
        let stats = stats.ok().flatten().unwrap_or_default();
        let at = Instant::now();
        let on_gpu = |uuid: &GpuUuid| {
            gpus.iter()
                .find(|reading| reading.gpu.uuid == *uuid)
                .map(|reading| use_of(&task, reading))
        };
        let on_gpus =
            task.assignment.gpus.iter().map(|uuid| on_gpu(uuid).unwrap_or_default()).collect();
        let gpus = task.assignment.gpus.clone();
        off_thread(move || {
            let mut account = account.unwrap_or_else(|| Account {
                meter: directory.meter().unwrap_or_default(),
                counters: None,
            });
            let [nanos, received, sent] = account.rates(at, counters(&stats));
            let now = TaskSample {
                cpus_used: nanos
                    .map(|nanos| Cpus::from_count(nanos / 1e9))
                    .filter(|used| *used <= Cpus::whole(2 * cpus)),
                memory_used_bytes: memory_used(&stats).filter(|used| *used <= memory),
                received_bytes_per_s: received.map(|rate| Bytes(rate as u64)),
                sent_bytes_per_s: sent.map(|rate| Bytes(rate as u64)),
                on_gpus,
            };
            account.meter.add(crate::now(), &now);
            if let Err(error) = directory.keep_meter(&account.meter) {
                tracing::debug!(attempt = %id, "cannot keep its figures: {error}");
            }
            let so_far = account.meter.footprint.clone();
            let remaining_work = directory.remaining_work();
            (
                AttemptUsage {
                    job: id.job,
                    task: id.task,
                    attempt: id.number,
                    gpus,
                    now,
                    remaining_work,
                    so_far,
                },
                account,
            )
        })
        .await
    };
    let tasks: Vec<_> = running
        .into_iter()
        .map(|task| {
            let account = before.remove(&task.assignment.id);
            (task, account)
        })
        .collect();
    let samples: Vec<_> = stream::iter(tasks).map(sample).buffered(8).collect().await;
    let usage = samples.into_iter().map(|(usage, account)| {
        accounts.insert(usage.id(), account);
        usage
    });
    usage.collect()
}

/// Less the file cache that the kernel would give up, under either cgroup version's name for it.
fn memory_used(stats: &ContainerStatsResponse) -> Option<Bytes> {
    let memory = stats.memory_stats.as_ref()?;
    let names = ["total_inactive_file", "inactive_file"].into_iter();
    let cache = names.filter_map(|name| memory.stats.as_ref()?.get(name).copied()).next();
    Some(Bytes(memory.usage?) - Bytes(cache.unwrap_or(0)))
}
