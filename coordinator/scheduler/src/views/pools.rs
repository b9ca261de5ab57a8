//! What each pool and each running task holds, and really uses.

use std::collections::BTreeMap;

use remuda_common::{
    api::monitoring::{PoolFigures, RunningTask, TaskFigures},
    base::{ids::PoolName, time::Timestamp, units::Gpus},
    node::resources::Resources,
};

use crate::{nodes::ClusterView, state::usage::UsageRecord};

/// Adds two figures. The sum is unknown only if both are.
fn sum<T: std::iter::Sum>(a: Option<T>, b: Option<T>) -> Option<T> {
    (a.is_some() || b.is_some()).then(|| a.into_iter().chain(b).sum())
}

/// The figures of each pool, over the nodes that answer.
pub(crate) fn pool_figures(cluster: ClusterView<'_>) -> BTreeMap<PoolName, PoolFigures> {
    let mut pools = vec![PoolFigures::default(); cluster.rules.pools.len()];
    for node in cluster.all_nodes().filter(|node| node.answering) {
        let inventory = node.inventory();
        let pool = &mut pools[cluster.rules.pool_of(node.name, &inventory.labels)];
        let (cpus, memory) = inventory.usable();
        let healthy = inventory.gpus.iter().filter(|gpu| gpu.fault.is_none());
        let gpus = Gpus::whole(healthy.clone().count() as u64);
        let gpu_memory = healthy.filter_map(|gpu| gpu.memory).sum();
        pool.size += Resources { gpus, gpu_memory, cpus, memory };
        for (_, attempt) in cluster.state.attempts_on(node.name) {
            pool.held += attempt.grant.resources();
            let Some(sample) = node.usage_of(attempt.id).map(|usage| &usage.now) else {
                continue;
            };
            let busy = sample
                .mean_gpu_percent()
                .map(|percent| Gpus::whole(sample.on_gpus.len() as u64).share(percent.into(), 100));
            pool.gpus_used = sum(pool.gpus_used, busy);
            pool.cpus_used = sum(pool.cpus_used, sample.cpus_used);
            pool.memory_used_bytes = sum(pool.memory_used_bytes, sample.memory_used_bytes);
        }
    }
    cluster.rules.pools.iter().map(|pool| pool.name.clone()).zip(pools).collect()
}

/// Every task that has started. A node that is silent gives no figures.
pub(crate) fn running_tasks(cluster: ClusterView<'_>) -> impl Iterator<Item = RunningTask> {
    cluster.all_nodes().flat_map(move |node| {
        let started = cluster
            .state
            .attempts_on(node.name)
            .filter(|(_, attempt)| attempt.started_at.is_some());
        started.map(move |(job, attempt)| RunningTask {
            job: job.id,
            name: job.accepted.spec.name.clone(),
            user: job.accepted.user.name.clone(),
            task: attempt.id.task,
            role: job.accepted.spec.roles[attempt.grant.role].name.clone(),
            index: attempt.index,
            node: node.name.clone(),
            held: attempt.grant.resources(),
            figures: match node.usage_of(attempt.id) {
                Some(usage) if node.answering => TaskFigures::from(&usage.now),
                _ => TaskFigures::default(),
            },
        })
    })
}

/// The same as `State::unrecorded_use`, with what the running attempts have used so far.
pub(crate) fn unrecorded_use(cluster: ClusterView<'_>, now: Timestamp) -> (u64, Vec<UsageRecord>) {
    let (recorded, mut records) = cluster.state.unrecorded_use(now);
    for record in &mut records {
        if let Some(attempt) = &mut record.attempt
            && attempt.exit.is_none()
        {
            let usage =
                cluster.node(&attempt.grant.node).and_then(|node| node.usage_of(attempt.id));
            attempt.used = usage.map(|usage| usage.so_far.clone().into());
        }
    }
    (recorded, records)
}
