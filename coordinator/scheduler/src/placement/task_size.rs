//! The CPUs and memory that a task gets on a node.
//!
//! A stated amount is exact. An unstated amount is usually the task's part of the node, and shrinks
//! rather than leave a GPU idle:
//!
//! - A task with GPUs gets at most its GPUs' share of what is free.
//! - A task without GPUs does not take what is kept for the node's idle GPUs.

use remuda_common::base::{
    limits,
    units::{Bytes, Cpus, Gpus},
};

use crate::{
    nodes::{free_resources::FreeResources, index::IndexedNode},
    placement::fit::{ResolvedRequest, Shortage},
    state::gpu_share::GpuShare,
};

/// A task can always start with its usual amount divided by this.
const SHRINKS_BY: u64 = 4;

/// The amounts of one resource that a task can start with.
#[derive(Clone, Copy)]
struct Bounds {
    min: u64,
    usual: u64,
}

impl Bounds {
    fn exactly(amount: u64) -> Self {
        Self { min: amount.max(1), usual: amount.max(1) }
    }

    fn down_to(self, min: u64) -> Self {
        Self { min: min.min(self.usual), ..self }
    }

    /// What a task takes of `available`. Less than the usual amount comes in whole steps, if
    /// there is at least one.
    fn take(self, available: u64, step: u64) -> u64 {
        if available >= self.usual {
            return self.usual;
        }
        let rounded = if available >= step { available - available % step } else { available };
        rounded.max(self.min)
    }

    /// How many tasks fit if each takes the usual amount, and the last one what is left.
    fn count_in_turn(self, available: u64) -> u64 {
        available / self.usual + u64::from(available % self.usual >= self.min)
    }
}

/// The sizes that a task can have on one node.
#[derive(Clone, Copy)]
struct SizeRange {
    cpus: Bounds,
    memory: Bounds,
}

impl ResolvedRequest {
    /// A task's CPUs and memory on an idle node. For what it leaves unstated, it gets a part of the
    /// node in proportion to its GPUs.
    pub fn usual_size(&self, node: &IndexedNode) -> (Cpus, Bytes) {
        let (cpus, memory) = self.unrounded_size(node);
        let idle = &node.idle;
        let quantum = node.quantum.0;
        // With unified memory, a default size includes the task's part of the GPU's memory. A
        // stated size does not, so that part is added.
        let needs_gpu_part = self.shares_unified_memory(node) && self.demand.memory.is_some();
        let on_gpu = || {
            node.inventory
                .memory
                .share(self.demand.gpus.0, 1000)
                .max(self.demand.gpu_memory.unwrap_or_default())
        };
        let memory = if needs_gpu_part { memory + on_gpu() } else { memory };
        match self.demand.memory {
            _ if self.scope.whole_nodes => (cpus.max(idle.cpus), memory.max(idle.memory)),
            Some(_) if quantum > 0 => {
                (cpus, Bytes(memory.0.next_multiple_of(quantum)).min(idle.memory).max(memory))
            }
            _ => (cpus, memory),
        }
    }

    /// The size that a task waits for. Only a task with GPUs settles for less than its usual size
    /// in order to start.
    pub fn needed_size(&self, node: &IndexedNode) -> (Cpus, Bytes) {
        if self.devices == 0 {
            return self.usual_size(node);
        }
        let range = self.size_range(node);
        (Cpus(range.cpus.min), Bytes(range.memory.min))
    }

    /// The CPUs and memory that a task gets from `room`, which must have a slot for it.
    pub fn size_in(&self, node: &IndexedNode, room: &FreeResources) -> (Cpus, Bytes) {
        if !self.may_shrink(node) {
            return self.usual_size(node);
        }
        let (cpus, memory) = if self.devices == 0 {
            self.available_without_gpus(node, room)
        } else {
            let asked = self.asked_share(node);
            let free = room.free_share();
            (room.cpus.share(asked.0, free.0), room.memory.share(asked.0, free.0))
        };
        let range = self.size_range(node);
        (
            Cpus(range.cpus.take(cpus.0, Cpus::whole(1).0)),
            Bytes(range.memory.take(memory.0, Bytes::mib(1).0)),
        )
    }

    /// How far a task's size in `room` is below its usual size: a point if the usual size is not
    /// free, and a point for each quarter that the task loses.
    pub fn shortfall(&self, node: &IndexedNode, room: &FreeResources) -> u8 {
        if !self.may_shrink(node) {
            return 0;
        }
        let (usual_cpus, usual_memory) = self.usual_size(node);
        let (cpus, memory) = self.size_in(node, room);
        let cpu_quarters = (usual_cpus - cpus).share(4, usual_cpus.0).0;
        let memory_quarters = (usual_memory - memory).share(4, usual_memory.0).0;
        let is_usual_free = usual_cpus <= room.cpus && usual_memory <= room.memory;
        cpu_quarters.max(memory_quarters) as u8 + u8::from(!is_usual_free)
    }

    /// How many tasks the CPUs and memory in `room` are enough for, which is at least one.
    pub(super) fn slots_by_size(
        &self,
        node: &IndexedNode,
        room: &FreeResources,
    ) -> Result<u64, Shortage> {
        let range = self.size_range(node);
        if room.cpus.0 < range.cpus.min {
            return Err(Shortage::Cpus);
        }
        if room.memory.0 < range.memory.min {
            return Err(Shortage::Memory);
        }
        if self.devices > 0 || !self.may_shrink(node) {
            return Ok((room.cpus.0 / range.cpus.min).min(room.memory.0 / range.memory.min));
        }
        let (cpus, memory) = self.available_without_gpus(node, room);
        match range.cpus.count_in_turn(cpus.0).min(range.memory.count_in_turn(memory.0)) {
            0 => Err(Shortage::KeptForGpus),
            count => Ok(count),
        }
    }

    /// Whether the request leaves its CPUs or its memory to remuda.
    pub fn has_default_size(&self) -> bool {
        !self.scope.whole_nodes && (self.demand.cpus.is_none() || self.demand.memory.is_none())
    }

    fn may_shrink(&self, node: &IndexedNode) -> bool {
        self.has_default_size() && !node.idle.gpus.is_empty()
    }

    fn shares_unified_memory(&self, node: &IndexedNode) -> bool {
        node.is_unified && self.demand.gpus < Gpus::whole(1)
    }

    fn asked_share(&self, node: &IndexedNode) -> GpuShare {
        self.min_share(&node.idle).times(self.devices.into())
    }

    fn unrounded_size(&self, node: &IndexedNode) -> (Cpus, Bytes) {
        let demand = &self.demand;
        let idle = &node.idle;
        if let Some(stated) = demand.cpus.zip(demand.memory) {
            return stated;
        }
        let asked = self.asked_share(node);
        let (cpus, memory) = if asked == GpuShare::NONE {
            let cpus = demand.cpus.unwrap_or(Cpus::whole(1).min(idle.cpus));
            (cpus, idle.memory.share(cpus.0, idle.cpus.0))
        } else {
            node.part_for(asked)
        };
        let cpus = demand.cpus.unwrap_or(cpus);
        let memory = demand.memory.unwrap_or(memory);
        (cpus.max(limits::MIN_CPUS), memory.max(limits::MIN_MEMORY))
    }

    fn size_range(&self, node: &IndexedNode) -> SizeRange {
        let (cpus, memory) = self.usual_size(node);
        let mut range =
            SizeRange { cpus: Bounds::exactly(cpus.0), memory: Bounds::exactly(memory.0) };
        if !self.may_shrink(node) {
            return range;
        }
        let mut min_cpus = Cpus(cpus.0 / SHRINKS_BY);
        let mut min_memory = Bytes(memory.0 / SHRINKS_BY);
        if self.devices > 0 {
            // What a task without GPUs gets by default is enough to start on any number of GPUs.
            min_cpus = min_cpus.min(Cpus::whole(1));
            min_memory = min_memory.min(node.idle.memory.share(Cpus::whole(1).0, node.idle.cpus.0));
        }
        if self.demand.cpus.is_none() {
            range.cpus = range.cpus.down_to(min_cpus.max(limits::MIN_CPUS).0);
        }
        // A fraction of a GPU with unified memory may fill the whole of its usual size.
        let holds_gpu_memory = self.devices > 0 && self.shares_unified_memory(node);
        if self.demand.memory.is_none() && !holds_gpu_memory {
            range.memory = range.memory.down_to(min_memory.max(limits::MIN_MEMORY).0);
        }
        range
    }

    /// What a task without GPUs may take of `room`. It may take all of a resource that it states.
    fn available_without_gpus(&self, node: &IndexedNode, room: &FreeResources) -> (Cpus, Bytes) {
        let (kept_cpus, kept_memory) = node.kept_for_gpus(room);
        let states_cpus = self.demand.cpus.is_some();
        // Memory that goes with stated CPUs runs out only when those do, unless it is short already.
        let may_take_all_memory =
            self.demand.memory.is_some() || (states_cpus && !node.is_short_of_memory(room));
        let cpus = if states_cpus { room.cpus } else { room.cpus - kept_cpus };
        let memory = if may_take_all_memory { room.memory } else { room.memory - kept_memory };
        (cpus, memory)
    }
}
