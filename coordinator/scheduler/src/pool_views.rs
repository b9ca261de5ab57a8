//! What each pool and each running task holds, and really uses.

use std::collections::BTreeMap;

use remuda_common::{
    api::monitoring::{PoolFigures, RunningTask, TaskFigures},
    base::{ids::PoolName, time::Timestamp, units::Gpus},
    node::resources::Resources,
};

use crate::{Scheduler, usage::UsageRecord};

fn sum<T: std::iter::Sum>(a: Option<T>, b: Option<T>) -> Option<T> {
    (a.is_some() || b.is_some()).then(|| a.into_iter().chain(b).sum())
}

impl Scheduler {
    pub fn pools(&self) -> BTreeMap<PoolName, PoolFigures> {
        let mut pools = vec![PoolFigures::default(); self.rules.pools.len()];
        for host in self.hosts().filter(|host| host.answering) {
            let inventory = host.inventory();
            let pool = &mut pools[self.rules.pool_of(host.name, &inventory.labels)];
            let (cpus, memory) = inventory.usable();
            let sound = inventory.gpus.iter().filter(|gpu| gpu.fault.is_none());
            let gpus = Gpus::whole(sound.clone().count() as u64);
            let gpu_memory = sound.filter_map(|gpu| gpu.memory).sum();
            pool.size += Resources { gpus, gpu_memory, cpus, memory };
            for (_, attempt) in self.state.attempts_on(host.name) {
                pool.held += attempt.grant.resources();
                let Some(sample) = host.usage_of(attempt.id).map(|usage| &usage.now) else {
                    continue;
                };
                let busy = sample.mean_gpu_percent().map(|percent| {
                    Gpus::whole(sample.on_gpus.len() as u64).share(percent.into(), 100)
                });
                pool.gpus_used = sum(pool.gpus_used, busy);
                pool.cpus_used = sum(pool.cpus_used, sample.cpus_used);
                pool.memory_used_bytes = sum(pool.memory_used_bytes, sample.memory_used_bytes);
            }
        }
        self.rules.pools.iter().map(|pool| pool.name.clone()).zip(pools).collect()
    }

    /// Every task that has started. A node that is silent gives no figures.
    pub fn running_tasks(&self) -> impl Iterator<Item = RunningTask> {
        self.hosts().flat_map(|host| {
            let started = self
                .state
                .attempts_on(host.name)
                .filter(|(_, attempt)| attempt.started_at.is_some());
            started.map(move |(job, attempt)| RunningTask {
                job: job.id,
                name: job.accepted.spec.name.clone(),
                user: job.accepted.user.name.clone(),
                task: attempt.id.task,
                role: job.accepted.spec.roles[attempt.grant.role].name.clone(),
                index: attempt.index,
                node: host.name.clone(),
                held: attempt.grant.resources(),
                figures: host
                    .usage_of(attempt.id)
                    .filter(|_| host.answering)
                    .map(|usage| TaskFigures::from(&usage.now))
                    .unwrap_or_default(),
            })
        })
    }

    /// As [`crate::State::unrecorded_use`], with what the running attempts have used so far.
    pub fn unrecorded_use(&self, now: Timestamp) -> (u64, Vec<UsageRecord>) {
        let (recorded, mut rest) = self.state.unrecorded_use(now);
        for attempt in rest
            .iter_mut()
            .filter_map(|spent| spent.attempt.as_mut())
            .filter(|it| it.exit.is_none())
        {
            let usage = self.host(&attempt.grant.node).and_then(|host| host.usage_of(attempt.id));
            attempt.used = usage.map(|usage| usage.so_far.clone().into());
        }
        (recorded, rest)
    }
}
