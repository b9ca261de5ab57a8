//! How large the cluster is, and what a task counts for in a share of it.

use std::ops::Range;

use remuda_common::{
    base::units::{Bytes, Cpus, Gpus},
    job::spec::RoleSpec,
    node::resources::Resources,
};

use crate::{
    fleet::{Fleet, WHOLE},
    rules::PoolIndex,
};

#[derive(Default, Clone)]
pub(crate) struct Census {
    /// The fleet's layout when it was taken.
    pub layout: Option<u64>,
    /// For each pool, its own nodes that are not lost.
    pub pools: Vec<Resources>,
    pub rates: Rates,
    /// The most that any node has for each of its GPUs.
    pub richest_gpu: Resources,
}

/// A task counts for the same wherever it runs, and while it waits. What it leaves unstated counts
/// at the cluster's mean.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Rates {
    pub of_gpu: Resources,
    memory_of_cpu: Bytes,
    of_node: Resources,
}

impl Census {
    pub fn take(fleet: &Fleet, pool_count: usize) -> Self {
        let mut pools = vec![Resources::default(); pool_count];
        let [mut all, mut with_gpus] = [Resources::default(); 2];
        for machine in &fleet.machines {
            all += machine.size;
            with_gpus += machine.size.times((machine.size.gpus.0 > 0).into());
            pools[machine.pool] += machine.size.times((!machine.is_lost).into());
        }
        let each = |all: Resources, count: u64| all.combine(all, |amount, _| amount / count.max(1));
        let rates = Rates {
            of_gpu: each(with_gpus, with_gpus.gpus.0 / u64::from(WHOLE)),
            memory_of_cpu: all.memory.share(1000, all.cpus.0),
            of_node: each(all, fleet.machines.len() as u64),
        };
        let sizes =
            fleet.machines.iter().map(|machine| machine.size).filter(|size| size.gpus.0 > 0);
        let richest_gpu = sizes
            .map(|size| each(size, size.gpus.0 / u64::from(WHOLE)))
            .fold(Resources::default(), |most, own| most.combine(own, u64::max));
        Self { layout: Some(fleet.layout), pools, rates, richest_gpu }
    }

    pub fn size_of(&self, pools: Range<PoolIndex>) -> Resources {
        self.pools[pools].iter().copied().sum()
    }

    pub fn total(&self) -> Resources {
        self.size_of(0..self.pools.len())
    }
}

impl Rates {
    pub fn of_task(&self, role: &RoleSpec, whole_machine: bool) -> Resources {
        let whole = u64::from(WHOLE);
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
        asked.combine(self.of_node.times(whole_machine.into()), u64::max)
    }
}

/// The largest part of `all` that `held` is, of GPUs, CPUs and memory.
pub(crate) fn dominant(held: Resources, all: Resources) -> f64 {
    let parts = amounts(held).into_iter().zip(amounts(all)).filter(|(_, all)| *all > 0.0);
    parts.map(|(held, all)| held / all).fold(0.0, f64::max)
}

/// What shares are made of. GPU memory goes with its GPU.
pub(crate) fn amounts(of: Resources) -> [f64; 3] {
    [of.gpus.0, of.cpus.0, of.memory.0].map(|amount| amount as f64)
}
