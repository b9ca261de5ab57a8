//! Samples the GPUs, the host and each container, and publishes what it finds.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bollard::models::ContainerStatsResponse;
use futures_util::{StreamExt, stream};
use remuda_common::{
    ids::{AttemptId, GpuUuid},
    subjects,
    telemetry::{AttemptUsage, HostUsage, NodeUsage, SCHEMA},
    units::{Bytes, Cpus},
};
use sysinfo::System;
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval, timeout},
};

use crate::{Node, gpus::Prober, off_thread};

const STATS_DEADLINE: Duration = Duration::from_secs(5);

/// A running attempt's container and GPUs.
pub(crate) type Running = Vec<(AttemptId, String, Vec<GpuUuid>)>;

pub(crate) struct Host {
    system: System,
    sampled: Instant,
}

impl Host {
    /// This blocks.
    pub fn new() -> anyhow::Result<Self> {
        let mut system = System::new()?;
        system.refresh_cpu_usage();
        system.refresh_memory();
        Ok(Self { system, sampled: Instant::now() })
    }

    pub fn size(&self) -> (u64, Bytes) {
        (self.system.cpus().len() as u64, Bytes(self.system.total_memory()))
    }

    fn sample(&mut self) -> HostUsage {
        self.system.refresh_memory();
        // Over a shorter time the figure would be mostly noise, and the agent's own start.
        let cpu_percent = (self.sampled.elapsed() >= Duration::from_millis(900)).then(|| {
            self.system.refresh_cpu_usage();
            self.sampled = Instant::now();
            self.system.global_cpu_usage().round() as u32
        });
        let total = Bytes(self.system.total_memory());
        let used = total - Bytes(self.system.available_memory());
        HostUsage { cpu_percent, memory_total_bytes: total, memory_used_bytes: used }
    }
}

/// Apart from [`publish`], so that a hung driver does not stop the host's figures too.
pub(crate) async fn probe_gpus(node: &Node) -> anyhow::Result<()> {
    let (config, mut prober) = (&node.config, Prober::default());
    loop {
        let probe = match &config.fake_gpus {
            Some(fake) => fake.probe(&node.name),
            None => {
                prober.probe(config.nvml_library.as_deref(), config.limits.probe_deadline).await
            }
        };
        node.probe.send_replace(Some(probe));
        tokio::time::sleep(config.limits.usage_every.duration()).await;
    }
}

pub(crate) async fn publish(
    node: &Arc<Node>,
    mut host: Host,
    running: watch::Receiver<Running>,
) -> anyhow::Result<()> {
    let mut probes = node.probe.subscribe();
    let mut overdue = interval(node.config.limits.usage_every.duration() + Duration::from_secs(2));
    overdue.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut cpu_times = BTreeMap::new();
    loop {
        overdue.reset();
        let gpus = tokio::select! {
            changed = probes.changed() => {
                changed?;
                probes.borrow_and_update().clone().unwrap_or_default().gpus
            }
            _ = overdue.tick() => Vec::new(),
        };
        let usage;
        (host, usage) = off_thread(move || {
            let usage = host.sample();
            (host, usage)
        })
        .await;
        let running = running.borrow().clone();
        let attempts = sample_attempts(node, running, &mut cpu_times).await;
        let (name, time) = (node.name.clone(), crate::now());
        let message = NodeUsage { schema: SCHEMA, node: name, time, host: usage, gpus, attempts };
        node.bus.publish(subjects::NODE_USAGE, &message).await;
    }
}

/// Figures that Docker does not give are left out. They are never a job's concern.
async fn sample_attempts(
    node: &Node,
    running: Running,
    cpu_times: &mut BTreeMap<AttemptId, (Instant, u64)>,
) -> Vec<AttemptUsage> {
    let sample = async |(id, container, gpus): (AttemptId, String, _)| {
        let stats = timeout(STATS_DEADLINE, node.engine.stats(&container)).await;
        let stats = stats.unwrap_or_else(|late| Err(node.engine.no_answer(late)));
        let stats =
            stats.inspect_err(|error| tracing::debug!(attempt = %id, "no figures: {error}"));
        let (at, folder) = (Instant::now(), node.store.attempt(id));
        (
            id,
            gpus,
            stats.ok().flatten().unwrap_or_default(),
            at,
            off_thread(move || folder.remaining_work()).await,
        )
    };
    let samples: Vec<_> = stream::iter(running).map(sample).buffered(8).collect().await;
    let before = std::mem::take(cpu_times);
    let usage = samples.into_iter().map(|(id, gpus, stats, at, remaining_work)| {
        let nanos = stats.cpu_stats.as_ref().and_then(|cpu| cpu.cpu_usage.as_ref()?.total_usage);
        cpu_times.extend(nanos.map(|nanos| (id, (at, nanos))));
        let cpus_used = nanos.zip(before.get(&id)).map(|(nanos, (then, earlier))| {
            let busy = Duration::from_nanos(nanos.saturating_sub(*earlier));
            Cpus::from_count(busy.div_duration_f64(at - *then))
        });
        let memory_used_bytes = memory_used(&stats);
        AttemptUsage {
            job: id.job,
            task: id.task,
            attempt: id.number,
            gpus,
            cpus_used,
            remaining_work,
            memory_used_bytes,
        }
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
