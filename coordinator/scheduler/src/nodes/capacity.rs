//! How large the cluster is, and how much of a share one task uses.

use std::ops::Range;

use remuda_common::{
    base::units::{Bytes, Cpus, Gpus},
    job::spec::{JobSpec, RoleSpec},
    node::resources::Resources,
};

use crate::{
    nodes::{free_resources::WHOLE_GPU, index::NodeIndex},
    policy::compiled::{CompiledPolicy, PoolIndex},
};

/// The cluster's size at one layout of the node index.
#[derive(Default, Clone)]
pub(crate) struct Capacity {
    /// The layout at which the cluster was counted.
    pub layout: Option<u64>,
    /// For each pool, the total of its own nodes that are not lost.
    pub pools: Vec<Resources>,
    pub rates: TaskRates,
    /// The largest amounts that any node has for each of its GPUs.
    pub richest_gpu: Resources,
}

/// The cluster's means, at which a task is charged for what it leaves unstated. So a task uses the
/// same share wherever it runs, and while it waits.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TaskRates {
    pub of_gpu: Resources,
    memory_of_cpu: Bytes,
    of_node: Resources,
}

impl Capacity {
    pub fn count(index: &NodeIndex, pool_count: usize) -> Self {
        let mut pools = vec![Resources::default(); pool_count];
        let [mut all, mut with_gpus] = [Resources::default(); 2];
        for node in &index.nodes {
            all += node.size;
            with_gpus += node.size.times((node.size.gpus.0 > 0).into());
            pools[node.pool] += node.size.times((!node.is_lost).into());
        }
        let divided =
            |all: Resources, count: u64| all.combine(all, |amount, _| amount / count.max(1));
        let rates = TaskRates {
            of_gpu: divided(with_gpus, with_gpus.gpus.0 / u64::from(WHOLE_GPU)),
            memory_of_cpu: all.memory.share(1000, all.cpus.0),
            of_node: divided(all, index.nodes.len() as u64),
        };
        let sizes = index.nodes.iter().map(|node| node.size).filter(|size| size.gpus.0 > 0);
        let richest_gpu = sizes
            .map(|size| divided(size, size.gpus.0 / u64::from(WHOLE_GPU)))
            .fold(Resources::default(), |max, size| max.combine(size, u64::max));
        Self { layout: Some(index.layout), pools, rates, richest_gpu }
    }

    pub fn size_of(&self, pools: Range<PoolIndex>) -> Resources {
        self.pools[pools].iter().copied().sum()
    }

    /// The share that one task of each of the job's roles uses.
    pub fn task_shares(&self, rules: &CompiledPolicy, spec: &JobSpec) -> Vec<Resources> {
        let whole_nodes = rules.scope_of(spec).whole_nodes;
        spec.roles.iter().map(|role| self.rates.of_task(role, whole_nodes)).collect()
    }

    pub fn total(&self) -> Resources {
        self.size_of(0..self.pools.len())
    }
}

impl TaskRates {
    /// The share that one task of the role uses.
    pub fn of_task(&self, role: &RoleSpec, whole_node: bool) -> Resources {
        let whole = u64::from(WHOLE_GPU);
        let by_memory = role
            .gpu_memory
            .map_or(0, |wanted| wanted.share(whole, self.of_gpu.gpu_memory.0).0.clamp(1, whole));
        let gpus = role.gpus.max(Gpus(by_memory));
        let cpus = role.cpus.unwrap_or(if gpus.0 > 0 {
            self.of_gpu.cpus.share(gpus.0, whole)
        } else {
            Cpus::whole(1)
        });
        let memory = role.memory.unwrap_or(match gpus.0 {
            0 => self.memory_of_cpu.share(cpus.0, 1000),
            _ => self.of_gpu.memory.share(gpus.0, whole),
        });
        let asked = Resources {
            gpus,
            gpu_memory: self.of_gpu.gpu_memory.share(gpus.0, whole),
            cpus,
            memory,
        };
        asked.combine(self.of_node.times(whole_node.into()), u64::max)
    }
}

/// The largest fraction of `all` that `held` is, over GPUs, CPUs and memory.
pub(crate) fn dominant_share(held: Resources, all: Resources) -> f64 {
    let parts = amounts(held).into_iter().zip(amounts(all)).filter(|(_, all)| *all > 0.0);
    parts.map(|(held, all)| held / all).fold(0.0, f64::max)
}

/// The resources that shares are made of: GPUs, CPUs and memory. GPU memory goes with its GPU.
pub(crate) fn amounts(of: Resources) -> [f64; 3] {
    [of.gpus.0, of.cpus.0, of.memory.0].map(|amount| amount as f64)
}
