//! Samples the GPUs, the machine and each container, and publishes the node's usage.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use remuda_common::{
    base::{
        ids::{AttemptId, NodeName},
        units::{Bytes, Cpus},
    },
    job::cache_keys::{Fingerprint, MAX_CACHE_KEYS},
    protocol::{
        subjects,
        telemetry::{AttemptUsage, GpuReading, HostUsage, NodeUsage, SCHEMA},
    },
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    host::{HostSampler, MIN_SAMPLE_INTERVAL},
    task_sampler::{Counters, TaskSampler},
};
use crate::{
    base::{Capacity, Trigger, now, off_thread, send_if_changed},
    bus::Bus,
    config::Limits,
    files::Cache,
    gpu::{monitor::Probes, task_usage::RunningTask},
    node::{external_load::ExternalLoad, status::NodeSize},
    runtime::{ContainerEngine, ContainerStats},
    state_dir::StateDir,
};

/// A sample is taken without the GPUs if their probe is this late, as when the driver hangs.
const MAX_PROBE_LATENESS: Duration = Duration::from_secs(2);
const MAX_CONCURRENT_STATS: usize = 8;

/// The task that publishes a sample after each probe of the GPUs.
pub struct UsageTask {
    pub size: NodeSize,
    pub limits: Limits,
    pub bus: Bus,
    pub engine: Arc<dyn ContainerEngine>,
    pub state_dir: Arc<StateDir>,
    pub cache: Arc<Cache>,
    pub probes: Probes,
    pub running: watch::Receiver<Vec<RunningTask>>,
    pub recheck_health: Trigger,
    pub usage: watch::Sender<Option<NodeUsage>>,
    pub external_load: watch::Sender<Capacity>,
}

impl UsageTask {
    pub async fn run(self, node: &NodeName, mut host: HostSampler) -> anyhow::Result<()> {
        let interval = self.limits.usage_every.duration();
        let subtracts_external_load = self.limits.subtract_outside_use && !self.size.is_pretended;
        let mut probes = self.probes.subscribe();
        let mut samplers = BTreeMap::new();
        let mut external_load = ExternalLoad::new(self.size.offered, self.limits.usage_every);
        let mut cached = Vec::new();
        let mut listed_at: Option<Instant> = None;
        loop {
            let mut gpus = Vec::new();
            if let Ok(changed) = timeout(interval + MAX_PROBE_LATENESS, probes.changed()).await {
                changed?;
                gpus = probes.borrow_and_update().clone().unwrap_or_default().gpus;
            }
            let host_usage;
            (host_usage, host) = off_thread(move || (host.sample(), host)).await;
            let attempts = self.sample_tasks(&gpus, &mut samplers).await;

            if subtracts_external_load
                && let Some(sample) = use_beyond_tasks(host_usage, &attempts, self.size)
                && send_if_changed(&self.external_load, external_load.add(now(), sample))
            {
                self.recheck_health.fire();
            }
            if listed_at.is_none_or(|at| at.elapsed() >= interval) {
                cached = self.list_cached().await;
                listed_at = Some(Instant::now());
            }
            let message = NodeUsage {
                schema: SCHEMA,
                node: node.clone(),
                time: now(),
                host: host_usage,
                gpus,
                attempts,
                cached: cached.clone(),
            };
            self.bus.publish(subjects::NODE_USAGE, &message).await;
            self.usage.send_replace(Some(message));
            sleep(MIN_SAMPLE_INTERVAL).await;
        }
    }

    /// The images and inputs that the node has, for which placement prefers it.
    async fn list_cached(&self) -> Vec<Fingerprint> {
        let images = self.engine.image_names().await.unwrap_or_else(|error| {
            tracing::debug!("cannot list images: {error}");
            Vec::new()
        });
        let cache = self.cache.clone();
        let inputs = off_thread(move || cache.whole_inputs(MAX_CACHE_KEYS)).await;
        images
            .iter()
            .take(MAX_CACHE_KEYS)
            .map(|name| Fingerprint::of_image(name))
            .chain(inputs)
            .collect()
    }

    /// Samples each running task. The samplers of tasks that no longer run are dropped.
    async fn sample_tasks(
        &self,
        gpus: &[GpuReading],
        samplers: &mut BTreeMap<AttemptId, TaskSampler>,
    ) -> Vec<AttemptUsage> {
        let running = self.running.borrow().clone();
        let mut work = Vec::new();
        for task in running {
            let sampler = samplers.remove(&task.assignment.id);
            work.push(self.sample_task(task, sampler, gpus));
        }
        samplers.clear();
        let results: Vec<_> = stream::iter(work).buffered(MAX_CONCURRENT_STATS).collect().await;
        let mut attempts = Vec::new();
        for (usage, sampler) in results {
            samplers.insert(usage.id(), sampler);
            attempts.push(usage);
        }
        attempts
    }

    /// Figures that the engine does not give are left out. Their absence never affects the job.
    async fn sample_task(
        &self,
        task: RunningTask,
        sampler: Option<TaskSampler>,
        gpus: &[GpuReading],
    ) -> (AttemptUsage, TaskSampler) {
        let id = task.assignment.id;
        let stats = self.engine.stats(&task.container).await.unwrap_or_else(|error| {
            tracing::debug!(attempt = %id, "no figures: {error}");
            ContainerStats::default()
        });
        let counters = Counters { at: Instant::now(), stats };
        let mut on_gpus = Vec::new();
        for uuid in &task.assignment.gpus {
            let reading = gpus.iter().find(|reading| reading.gpu.uuid == *uuid);
            on_gpus.push(reading.map(|reading| task.use_of(reading)).unwrap_or_default());
        }
        let directory = self.state_dir.attempt(id);
        let machine = self.size.total;
        off_thread(move || {
            let mut sampler = sampler.unwrap_or_else(|| TaskSampler::open(directory));
            (sampler.sample(&task, counters, on_gpus, machine), sampler)
        })
        .await
    }
}

/// What is in use beyond the tasks and the reserve. Returns `None` unless all of that is known.
fn use_beyond_tasks(host: HostUsage, tasks: &[AttemptUsage], size: NodeSize) -> Option<Capacity> {
    let all_cpus = size.total.cpus;
    let in_use = Capacity {
        cpus: all_cpus.share(host.cpu_percent?.into(), 100),
        memory: host.memory_used_bytes,
    };
    let of_tasks = Capacity {
        // A new task has no rate yet. It is charged with every CPU, so that none counts as external.
        cpus: tasks.iter().map(|task| task.now.cpus_used.unwrap_or(all_cpus)).sum::<Cpus>(),
        memory: tasks.iter().map(|task| task.now.memory_used_bytes).sum::<Option<Bytes>>()?,
    };
    let reserve = size.total - size.offered;
    Some(in_use - of_tasks - reserve)
}
