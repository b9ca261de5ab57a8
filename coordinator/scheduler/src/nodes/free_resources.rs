//! The resources that are free on a node, and the slots that tasks take from them.

use std::{collections::BTreeMap, hash::Hash};

use remuda_common::{
    base::units::{Bytes, Cpus},
    node::inventory::Inventory,
};

use crate::state::{event::Grant, gpu_share::GpuShare};

/// One GPU, in the thousandths that quotas and estimates of waste are counted in.
pub(crate) const WHOLE_GPU: u16 = 1000;

/// A node's position in the node index.
pub(crate) type NodePosition = usize;

/// What is free of one GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FreeGpu {
    pub free: GpuShare,
    /// The GPU's model and memory size, as a position in `NodeIndex::kinds`.
    pub kind: usize,
    /// A penalty in percent, for load from outside remuda, throttling or a quarantine.
    pub busy: u8,
}

/// What is free on a node, now or at some later time. Variables of this type are called `room`.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
pub(crate) struct FreeResources {
    pub cpus: Cpus,
    pub memory: Bytes,
    pub scratch: Bytes,
    pub tasks: u32,
    /// In the order of the node's inventory.
    pub gpus: Vec<FreeGpu>,
}

/// The resources for one task on one node, before they are granted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Slot {
    pub role: usize,
    pub node: NodePosition,
    pub gpus: Vec<usize>,
    pub share: GpuShare,
    pub cpus: Cpus,
    pub memory: Bytes,
    pub scratch: Bytes,
}

impl FreeResources {
    /// The sum of what is free of each GPU.
    pub fn free_share(&self) -> GpuShare {
        self.gpus.iter().map(|gpu| gpu.free).sum()
    }

    /// The same in thousandths of a GPU.
    pub fn free_gpus(&self) -> i64 {
        self.free_share().rounded_down().0.cast_signed()
    }

    pub fn holds(&self, slot: &Slot) -> bool {
        let has = |&gpu: &usize| self.gpus.get(gpu).is_some_and(|gpu| gpu.free >= slot.share);
        self.tasks > 0
            && self.cpus >= slot.cpus
            && self.memory >= slot.memory
            && self.scratch >= slot.scratch
            && slot.gpus.iter().all(has)
    }

    /// Takes a slot's resources, which must be free.
    pub fn take(&mut self, slot: &Slot) {
        self.cpus -= slot.cpus;
        self.memory -= slot.memory;
        self.scratch -= slot.scratch;
        self.tasks -= 1;
        for &gpu in &slot.gpus {
            self.gpus[gpu].free -= slot.share;
        }
    }

    pub fn give_back(&mut self, grant: &Grant, inventory: &Inventory) {
        self.cpus += grant.cpus;
        self.memory += grant.memory;
        // A node may have shrunk below what it granted.
        let (cpus, memory) = inventory.usable();
        (self.cpus, self.memory) = (self.cpus.min(cpus), self.memory.min(memory));
        self.scratch = inventory.scratch.min(self.scratch + grant.scratch);
        self.tasks = self.tasks.saturating_add(1);
        for (device, gpu) in self.gpus.iter_mut().zip(&inventory.gpus) {
            if gpu.unavailable_reason().is_none() && grant.gpus.contains(&gpu.uuid) {
                let share = grant.granted_share().exactly(gpu.memory);
                device.free = GpuShare::WHOLE.min(device.free + share);
            }
        }
    }

    /// Keeps a claimed grant's resources from other jobs, as far as they are free yet.
    pub fn withhold(&mut self, grant: &Grant, inventory: &Inventory) {
        self.cpus -= grant.cpus;
        self.memory -= grant.memory;
        self.scratch -= grant.scratch;
        self.tasks = self.tasks.saturating_sub(1);
        for (device, gpu) in self
            .gpus
            .iter_mut()
            .zip(&inventory.gpus)
            .filter(|(_, gpu)| grant.gpus.contains(&gpu.uuid))
        {
            device.free -= grant.granted_share().exactly(gpu.memory);
        }
    }

    /// What is free in both `self` and `other`.
    #[must_use]
    pub fn intersect(&self, other: &Self) -> Self {
        let gpus = self.gpus.iter().zip(&other.gpus);
        Self {
            cpus: self.cpus.min(other.cpus),
            memory: self.memory.min(other.memory),
            scratch: self.scratch.min(other.scratch),
            tasks: self.tasks.min(other.tasks),
            gpus: gpus
                .map(|(gpu, other)| FreeGpu { free: gpu.free.min(other.free), ..*gpu })
                .collect(),
        }
    }

    pub fn has_more_than(&self, other: &Self) -> bool {
        (self.cpus > other.cpus || self.memory > other.memory || self.tasks > other.tasks)
            || self.scratch > other.scratch
            || self.gpus.iter().zip(&other.gpus).any(|(gpu, other)| gpu.free > other.free)
    }
}

/// Whether the nodes' free resources hold all the slots at once.
pub(crate) fn all_slots_fit<'a>(
    slots: &[Slot],
    room_of: impl Fn(NodePosition) -> Option<&'a FreeResources>,
) -> bool {
    let mut rooms: BTreeMap<NodePosition, FreeResources> = BTreeMap::new();
    for slot in slots {
        let room = rooms
            .entry(slot.node)
            .or_insert_with(|| room_of(slot.node).cloned().unwrap_or_default());
        if !room.holds(slot) {
            return false;
        }
        room.take(slot);
    }
    true
}
