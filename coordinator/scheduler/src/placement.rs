//! Whether a node takes a task, what the task would get there, and how good a choice that is.

use std::cmp::Reverse;

use remuda_common::{
    ids::{GpuUuid, NodeName},
    inventory::{Gpu, Inventory},
    limits,
    refusal::Refusal,
    spec::Demand,
    telemetry::GpuReading,
    units::{Bytes, Cpus},
};

use crate::{
    Load, Scheduler,
    event::Grant,
    node::{Ledger, Node},
};

/// A node, with all that is known of it.
#[derive(Clone, Copy)]
pub(crate) struct Host<'a> {
    pub name: &'a NodeName,
    pub node: &'a Node,
    pub ledger: &'a Ledger,
    pub load: Option<&'a Load>,
    pub answering: bool,
}

impl Scheduler {
    pub(crate) fn hosts(&self) -> impl Iterator<Item = Host<'_>> {
        self.state.records().nodes.keys().filter_map(|name| self.host(name))
    }

    pub(crate) fn host(&self, name: &NodeName) -> Option<Host<'_>> {
        let (name, node) = self.state.records().nodes.get_key_value(name)?;
        Some(Host {
            name,
            node,
            ledger: self.state.ledger(name),
            load: self.loads.get(name),
            answering: self.hearing.is_answering(name),
        })
    }
}

pub(crate) fn count<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count().try_into().unwrap_or(u32::MAX)
}

/// A task's CPUs and memory on a node. What it leaves unstated is its fair part.
pub(crate) fn size(demand: &Demand, node: &Inventory) -> (Cpus, Bytes) {
    let (asked, all) = (u64::from(demand.gpus), node.gpus.len() as u64);
    let cpus = demand.cpus.unwrap_or(match asked {
        0 => Cpus::whole(1).min(node.cpus),
        _ => node.cpus.share(asked, all),
    });
    let memory = demand.memory.unwrap_or(match asked {
        0 => node.memory.share(cpus.0, node.cpus.0),
        _ => node.memory.share(asked, all),
    });
    (cpus.max(limits::LEAST_CPUS), memory.max(limits::LEAST_MEMORY))
}

impl<'a> Host<'a> {
    pub fn inventory(self) -> &'a Inventory {
        &self.node.inventory
    }

    pub fn matching_gpus(self, demand: &Demand) -> impl Iterator<Item = &'a Gpu> {
        self.inventory().gpus.iter().filter(|gpu| gpu.is_model(demand.gpu_model.as_deref()))
    }

    pub fn is_free(self, gpu: &Gpu) -> bool {
        gpu.fault.is_none() && !self.ledger.gpus.contains_key(&gpu.uuid)
    }

    pub fn reading(self, gpu: &GpuUuid) -> Option<&'a GpuReading> {
        self.load?.gpus.iter().find(|reading| reading.gpu.uuid == *gpu)
    }

    /// Whether the hardware could hold the task, were it idle and sound.
    pub fn could_hold(self, demand: &Demand) -> Result<(), Refusal> {
        let inventory = self.inventory();
        let total = count(self.matching_gpus(demand));
        let (cpus, memory) = size(demand, inventory);
        match &demand.gpu_model {
            Some(model) if total == 0 => Err(Refusal::NoSuchModel { wanted: model.clone() }),
            _ if total < demand.gpus => Err(Refusal::TooFewGpus { wanted: demand.gpus, total }),
            _ if inventory.cpus < cpus => {
                Err(Refusal::TooFewCpus { wanted: cpus, total: inventory.cpus })
            }
            _ if inventory.memory < memory => Err(Refusal::TooLittleMemory {
                wanted_bytes: memory,
                total_bytes: inventory.memory,
            }),
            _ => Ok(()),
        }
    }

    /// Whether the node would start any task at all.
    pub fn is_open(self) -> Result<(), Refusal> {
        if !self.answering {
            return Err(Refusal::Silent);
        }
        if let Some(detail) = &self.inventory().fault {
            return Err(Refusal::NodeFault { detail: detail.clone() });
        }
        match &self.node.strikes.rest {
            Some(rest) => {
                Err(Refusal::BackingOff { until: rest.until, detail: rest.detail.clone() })
            }
            None => Ok(()),
        }
    }

    /// What the task would hold if it started here now.
    pub fn offer(self, demand: &Demand) -> Result<Grant, Refusal> {
        self.could_hold(demand)?;
        self.is_open()?;
        let wanted = demand.gpus;
        let working = count(self.matching_gpus(demand).filter(|gpu| gpu.fault.is_none()));
        if working < wanted {
            let detail = self.matching_gpus(demand).find_map(|gpu| gpu.fault.clone());
            return Err(Refusal::GpusFaulty {
                wanted,
                working,
                detail: detail.unwrap_or_default(),
            });
        }
        let mut free: Vec<&Gpu> = self.matching_gpus(demand).filter(|g| self.is_free(g)).collect();
        if count(free.iter()) < wanted {
            return Err(Refusal::GpusBusy { wanted, free: count(free.iter()) });
        }
        let (cpus, memory) = size(demand, self.inventory());
        let free_cpus = self.inventory().cpus - self.ledger.cpus;
        if free_cpus < cpus {
            return Err(Refusal::CpusBusy { wanted: cpus, free: free_cpus });
        }
        let free_bytes = self.inventory().memory - self.ledger.memory;
        if free_bytes < memory {
            return Err(Refusal::MemoryBusy { wanted_bytes: memory, free_bytes });
        }
        if self.ledger.attempts.len() >= limits::ATTEMPTS_PER_NODE {
            return Err(Refusal::TooManyTasks { most: limits::ATTEMPTS_PER_NODE });
        }
        free.sort_by_key(|gpu| (self.gpu_load(gpu), gpu.index));
        let gpus = free.iter().take(wanted as usize).map(|gpu| gpu.uuid.clone()).collect();
        Ok(Grant { node: self.name.clone(), gpus, cpus, memory })
    }

    /// How busy a GPU was at the last sample, in percent: its cores or its memory, if that is more.
    fn gpu_load(self, gpu: &Gpu) -> u64 {
        let Some(reading) = self.reading(&gpu.uuid) else { return 0 };
        let memory = reading.memory_used_bytes.zip(gpu.memory);
        let memory_percent = memory.map_or(0, |(used, total)| used.share(100, total.0).0);
        memory_percent.max(reading.utilization_percent.unwrap_or(0).into()).min(100)
    }

    /// From 0 to 100. Only load beyond what the node has granted counts against it, or a node
    /// would lose score for doing what it was told.
    pub fn score(self) -> u32 {
        let inventory = self.inventory();
        let outside = self.load.map_or(0, |Load { host, .. }| {
            let granted_cpus = self.ledger.cpus.share(100, inventory.cpus.0).0;
            let cpus = u64::from(host.cpu_percent.unwrap_or(0)).saturating_sub(granted_cpus);
            let memory = host.memory_used_bytes - self.ledger.memory;
            cpus.max(memory.share(100, host.memory_total_bytes.0).0)
        });
        (100 - outside.min(100) as u32) / self.node.strikes.count.saturating_add(1)
    }

    /// Higher is better. A tight fit keeps whole nodes free for wide jobs, and sends CPU work
    /// away from idle GPUs. A point of load outweighs a point of fit two to one.
    pub fn rank(self, grant: &Grant) -> (i64, Reverse<&'a NodeName>) {
        let gpus = &self.inventory().gpus;
        let (taken, left): (Vec<&Gpu>, Vec<&Gpu>) =
            gpus.iter().filter(|gpu| self.is_free(gpu)).partition(|g| grant.gpus.contains(&g.uuid));
        let fit = 100 / (1 + i64::from(count(left.iter())));
        let gpu_load = taken.iter().map(|gpu| self.gpu_load(gpu)).max().unwrap_or(0) as i64;
        (fit + 2 * (i64::from(self.score()) - gpu_load), Reverse(self.name))
    }
}
