//! The nodes as placement searches them: numbered, with what is free on each. Derived from the
//! state.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    ops::Range,
    sync::Arc,
};

use remuda_common::{
    base::{
        ids::{BookingId, NodeName},
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    job::cache_keys::Fingerprint,
    node::{
        inventory::{Gpu, Inventory, RACK},
        maintenance::Drain,
        resources::Resources,
        score::ScoreParts,
    },
};

use crate::{
    invariant::{Checked, InvariantError},
    nodes::{
        free_resources::{FreeGpu, FreeResources, NodePosition, Slot},
        snapshot::NodeSnapshot,
        topology::GpuLinks,
    },
    policy::compiled::{CompiledPolicy, PoolIndex},
    state::{State, event::Grant, gpu_share::GpuShare, node::Liveness, reputation::Score},
};

/// A booking's hold on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BookingWindow {
    pub booking: BookingId,
    pub start: Timestamp,
    pub end: Timestamp,
    /// The priority of the booking's class.
    pub priority: i32,
}

/// A drain of one GPU that has not begun yet.
#[derive(Clone)]
pub(crate) struct PendingGpuDrain {
    pub gpu: usize,
    pub drain: Drain,
    /// What is free without this GPU, and without the GPUs that are drained before it.
    pub room: FreeResources,
}

/// One node's entry in the [`NodeIndex`].
#[derive(Clone)]
pub(crate) struct IndexedNode {
    pub name: NodeName,
    pub inventory: Arc<Inventory>,
    /// Nodes with no `rack` label count as one rack.
    pub rack: usize,
    /// Whether the node takes new tasks.
    pub open: bool,
    pub is_lost: bool,
    pub pool: PoolIndex,
    /// The step to which the node's pool rounds a task's memory.
    pub quantum: Bytes,
    pub windows: Vec<BookingWindow>,
    pub drain: Option<Drain>,
    /// The earliest comes first.
    pub gpu_drains: Vec<PendingGpuDrain>,
    /// The node's resources, without its unusable GPUs.
    pub size: Resources,
    pub learnt: Score,
    pub score: ScoreParts,
    pub cached: Option<Arc<BTreeSet<Fingerprint>>>,
    pub links: Option<GpuLinks>,
    /// Whether the node's GPUs share the node's main memory.
    pub is_unified: bool,
    /// A hash of everything that a task's cost on this node depends on, except the score and the
    /// cache. Placement compares only one of the nodes that have the same hash.
    pub placement_hash: u64,
    /// What is free now, and not claimed.
    pub room: FreeResources,
    /// What would be free with nothing running.
    pub idle: FreeResources,
    /// Rises whenever this entry changes.
    pub version: u64,
}

/// An idle GPU's part of the node, divided by this, is kept from the defaults of tasks without GPUs.
const KEPT_FOR_GPUS: u64 = 4;

impl IndexedNode {
    /// The CPUs and memory that come with a share of the node's GPUs.
    pub fn part_for(&self, share: GpuShare) -> (Cpus, Bytes) {
        let all = GpuShare::WHOLE.times(self.idle.gpus.len() as u64);
        (self.idle.cpus.share(share.0, all.0), self.idle.memory.share(share.0, all.0))
    }

    /// The CPUs and memory that are kept for the GPUs that are free in `room`.
    pub fn kept_for_gpus(&self, room: &FreeResources) -> (Cpus, Bytes) {
        self.part_for(GpuShare(room.free_share().0 / KEPT_FOR_GPUS))
    }

    /// Whether `room` has less memory for each CPU than the idle node has.
    pub fn is_short_of_memory(&self, room: &FreeResources) -> bool {
        let product = |memory: Bytes, cpus: Cpus| u128::from(memory.0) * u128::from(cpus.0);
        product(room.memory, self.idle.cpus) < product(self.idle.memory, room.cpus)
    }

    /// Whether some task may fit now that did not fit in `earlier`. Even a start can cause that,
    /// since nothing is kept for the GPUs that it takes.
    fn has_gained_since(&self, earlier: &FreeResources) -> bool {
        if self.room.has_more_than(earlier) {
            return true;
        }
        let (kept_cpus, kept_memory) = self.kept_for_gpus(&self.room);
        let (kept_cpus_earlier, kept_memory_earlier) = self.kept_for_gpus(earlier);
        self.room.cpus - kept_cpus > earlier.cpus - kept_cpus_earlier
            || self.room.memory - kept_memory > earlier.memory - kept_memory_earlier
            || (self.is_short_of_memory(earlier) && !self.is_short_of_memory(&self.room))
    }

    /// What would be free with nothing running, nothing broken, and no load from outside remuda.
    pub fn as_built(&self) -> FreeResources {
        let gpus =
            self.idle.gpus.iter().map(|gpu| FreeGpu { free: GpuShare::WHOLE, ..*gpu }).collect();
        FreeResources {
            gpus,
            cpus: self.inventory.cpus,
            memory: self.inventory.memory,
            ..self.idle
        }
    }

    /// How many of these images and files the node has cached.
    pub fn cached_count(&self, wanted: &BTreeSet<Fingerprint>) -> u32 {
        if wanted.is_empty() {
            return 0;
        }
        self.cached.as_ref().map_or(0, |cached| cached.intersection(wanted).count() as u32)
    }

    /// What a task in this slot is charged.
    pub fn charge(&self, slot: &Slot) -> Resources {
        let memory =
            slot.gpus.iter().filter_map(|&gpu| self.inventory.gpus[gpu].memory).sum::<Bytes>();
        Resources {
            gpus: slot.share.times(slot.gpus.len() as u64).rounded_down(),
            gpu_memory: slot.share.memory_of(memory),
            cpus: slot.cpus,
            memory: slot.memory,
        }
    }

    /// What no attempt holds, whether it is claimed or not.
    pub fn ungranted(&self, state: &State) -> FreeResources {
        let ledger = state.ledger(&self.name);
        let mut room = self.idle.clone();
        room.cpus -= ledger.cpus;
        room.memory -= ledger.memory;
        room.scratch -= ledger.scratch;
        room.tasks = room.tasks.saturating_sub(ledger.attempts.len() as u32);
        for (gpu, described) in room.gpus.iter_mut().zip(&self.inventory.gpus) {
            gpu.free -= ledger.exact_share_of(described);
        }
        for (gpu, current) in room.gpus.iter_mut().zip(&self.room.gpus) {
            gpu.busy = current.busy;
        }
        room
    }

    /// Whether the two entries let the same jobs onto the node, apart from what runs there.
    fn has_same_layout(&self, other: &Self) -> bool {
        let key = |pending: &PendingGpuDrain| (pending.gpu, pending.drain.at);
        self.open == other.open
            && self.is_lost == other.is_lost
            && self.pool == other.pool
            && self.quantum == other.quantum
            && self.windows == other.windows
            && self.drain == other.drain
            && self.gpu_drains.iter().map(key).eq(other.gpu_drains.iter().map(key))
    }

    /// Updates everything but the node's hardware.
    fn refresh(&mut self, snapshot: NodeSnapshot<'_>, state: &State, rules: &CompiledPolicy) {
        self.open = snapshot.is_open().is_ok();
        self.cached = snapshot.cached().cloned();
        self.is_lost = snapshot.record.liveness == Liveness::Lost;
        self.room = self.ungranted(state);
        for (gpu, described) in self.room.gpus.iter_mut().zip(&snapshot.inventory().gpus) {
            gpu.busy = snapshot.penalty_of(described);
        }
        for (_, grant) in state.claims_on(snapshot.name) {
            self.room.withhold(grant, &self.inventory);
        }
        self.pool = rules.pool_of(snapshot.name, &self.inventory.labels);
        self.quantum = rules.pools[self.pool].quantum;
        let windows = state.bookings_on(snapshot.name).map(|booking| BookingWindow {
            booking: booking.id,
            start: booking.start,
            end: booking.end,
            priority: rules.class(&booking.class).1.priority,
        });
        self.windows = windows.collect();
        self.drain.clone_from(&snapshot.record.drain);
        self.gpu_drains = pending_gpu_drains(snapshot, &self.room);
        let Self { room, idle, links, is_unified, inventory, pool, quantum, .. } = &*self;
        let cost_inputs =
            (room, idle, links, is_unified, inventory.cpus, inventory.memory, pool, quantum);
        self.placement_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(cost_inputs);
    }

    pub fn grant(&self, slot: &Slot, role: usize) -> Grant {
        Grant {
            role,
            node: self.name.clone(),
            gpus: slot.gpus.iter().map(|&gpu| self.inventory.gpus[gpu].uuid.clone()).collect(),
            gpu_share: slot.share.rounded_down(),
            gpu_memory: self.charge(slot).gpu_memory,
            score: self.score,
            follows: None,
            scratch: slot.scratch,
            cpus: slot.cpus,
            memory: slot.memory,
        }
    }
}

/// Every node, at a position that stays fixed until some node is removed.
#[derive(Default, Clone)]
pub(crate) struct NodeIndex {
    pub nodes: Vec<IndexedNode>,
    positions: BTreeMap<NodeName, NodePosition>,
    racks: BTreeMap<Option<String>, usize>,
    /// One example of each model and memory size that has been seen.
    pub kinds: Vec<Gpu>,
    /// For each kind of GPU, how many are wholly free.
    pub untouched: Vec<i64>,
    /// The nodes on which some part of a GPU is free. On a busy cluster they are few.
    pub with_free_gpus: BTreeSet<NodePosition>,
    /// The nodes on which some user's home does not work.
    with_failed_homes: BTreeSet<NodePosition>,
    pub largest: MaxNodeSize,
    /// Rises when a node opens, closes, or changes its hardware, pool or bookings.
    pub layout: u64,
    /// The nodes that have lately gained room, in order, after `forgotten` earlier gains.
    gains: Vec<NodePosition>,
    forgotten: usize,
}

/// The largest number of GPUs, and of CPUs, that any node has.
#[derive(Default, Clone, Copy)]
pub(crate) struct MaxNodeSize {
    pub gpus: u64,
    pub cpus: Cpus,
}

impl NodeIndex {
    pub fn charge(&self, slots: &[Slot]) -> Resources {
        slots.iter().map(|slot| self.nodes[slot.node].charge(slot)).sum()
    }

    /// The slot that a grant stands for. `None` if its node or one of its GPUs is gone.
    pub fn slot_of(&self, grant: &Grant) -> Option<Slot> {
        let node = self.position(&grant.node)?;
        let gpus = grant
            .gpus
            .iter()
            .map(|uuid| self.nodes[node].inventory.gpus.iter().position(|gpu| gpu.uuid == *uuid));
        let gpus: Vec<usize> = gpus.collect::<Option<_>>()?;
        let card_memory = gpus.first().and_then(|&gpu| self.nodes[node].inventory.gpus[gpu].memory);
        let Grant { role, cpus, memory, .. } = *grant;
        Some(Slot {
            scratch: grant.scratch,
            role,
            node,
            gpus,
            share: grant.granted_share().exactly(card_memory),
            cpus,
            memory,
        })
    }

    pub fn position(&self, node: &NodeName) -> Option<NodePosition> {
        self.positions.get(node).copied()
    }

    /// The position of a node that a live attempt runs on.
    pub fn require_position(&self, node: &NodeName) -> Checked<NodePosition> {
        self.position(node).ok_or_else(|| InvariantError::MissingNode(node.clone()))
    }

    pub fn positions(&self) -> Range<NodePosition> {
        0..self.nodes.len()
    }

    pub fn with_failed_homes(&self) -> impl Iterator<Item = &IndexedNode> {
        self.with_failed_homes.iter().map(|node| &self.nodes[*node])
    }

    pub fn racks(&self) -> usize {
        self.racks.len()
    }

    /// The nodes that have gained room since `mark`, unless that is too long ago to say.
    pub fn gains_since(&self, mark: usize) -> Option<&[NodePosition]> {
        self.gains.get(mark.checked_sub(self.forgotten)?..)
    }

    /// The current end of the list of gains, for [`Self::gains_since`].
    pub fn mark(&self) -> usize {
        self.forgotten + self.gains.len()
    }

    /// Brings one node's entry up to date. Returns the node's position if the layout has changed.
    pub(super) fn update(
        &mut self,
        snapshot: NodeSnapshot<'_>,
        state: &State,
        rules: &CompiledPolicy,
        tasks_per_node: u32,
    ) -> Option<NodePosition> {
        let position = self.position(snapshot.name).unwrap_or(self.nodes.len());
        let inventory = &snapshot.record.inventory;
        let unchanged = self.nodes.get(position).filter(|old| {
            Arc::ptr_eq(&old.inventory, inventory) || offer_the_same(&old.inventory, inventory)
        });
        let is_rebuilt = unchanged.is_none();
        let mut node = match unchanged {
            Some(old) => old.clone(),
            None => self.describe(snapshot, tasks_per_node),
        };
        node.refresh(snapshot, state, rules);

        let old = self.nodes.get(position);
        node.version = old.map_or(0, |old| old.version + 1);
        let is_layout_new = is_rebuilt || old.is_some_and(|old| !old.has_same_layout(&node));
        let has_gained = old.is_some_and(|old| node.has_gained_since(&old.room));
        if is_layout_new {
            self.layout += 1;
        }
        if is_layout_new || has_gained {
            self.gain(position);
        }
        self.store(position, node);
        is_layout_new.then_some(position)
    }

    fn store(&mut self, position: NodePosition, node: IndexedNode) {
        if node.room.free_gpus() == 0 {
            self.with_free_gpus.remove(&position);
        } else {
            self.with_free_gpus.insert(position);
        }
        if node.inventory.failed_homes.is_empty() {
            self.with_failed_homes.remove(&position);
        } else {
            self.with_failed_homes.insert(position);
        }
        self.count_untouched(&node, 1);
        if let Some(entry) = self.nodes.get_mut(position) {
            let old = std::mem::replace(entry, node);
            self.count_untouched(&old, -1);
        } else {
            self.positions.insert(node.name.clone(), position);
            self.nodes.push(node);
        }
    }

    /// A new entry with the node's hardware, for [`IndexedNode::refresh`] to complete.
    fn describe(&mut self, snapshot: NodeSnapshot<'_>, tasks: u32) -> IndexedNode {
        let inventory = snapshot.record.inventory.clone();
        let gpus = inventory.gpus.iter().map(|gpu| {
            let free =
                if gpu.unavailable_reason().is_none() { GpuShare::WHOLE } else { GpuShare::NONE };
            FreeGpu { free, kind: self.kind_of(gpu), busy: 0 }
        });
        let (cpus, memory) = inventory.usable();
        let idle =
            FreeResources { cpus, memory, scratch: inventory.scratch, tasks, gpus: gpus.collect() };
        self.largest.gpus = self.largest.gpus.max(idle.gpus.len() as u64);
        self.largest.cpus = self.largest.cpus.max(idle.cpus);
        let next_rack = self.racks.len();
        let rack = *self.racks.entry(inventory.labels.get(RACK).cloned()).or_insert(next_rack);
        let name = snapshot.name.clone();
        let room = FreeResources::default();
        let working = inventory.gpus.iter().filter(|gpu| gpu.unavailable_reason().is_none());
        let gpus = Gpus::whole(working.clone().count() as u64);
        let gpu_memory = working.filter_map(|gpu| gpu.memory).sum();
        let size = Resources { gpus, gpu_memory, cpus: inventory.cpus, memory: inventory.memory };
        IndexedNode {
            name,
            links: GpuLinks::among(&inventory.gpus),
            is_unified: inventory.gpus.iter().any(|gpu| gpu.is_unified),
            placement_hash: 0,
            inventory,
            rack,
            open: false,
            is_lost: false,
            pool: 0,
            quantum: Bytes(0),
            windows: Vec::new(),
            drain: None,
            gpu_drains: Vec::new(),
            size,
            learnt: Score::default(),
            score: ScoreParts::default(),
            cached: None,
            room,
            idle,
            version: 0,
        }
    }

    fn kind_of(&mut self, gpu: &Gpu) -> usize {
        let is_alike = |kind: &Gpu| {
            (&kind.model, kind.memory, kind.slice_of.is_some())
                == (&gpu.model, gpu.memory, gpu.slice_of.is_some())
        };
        self.kinds.iter().position(is_alike).unwrap_or_else(|| {
            self.kinds.push(gpu.clone());
            self.untouched.push(0);
            self.kinds.len() - 1
        })
    }

    fn count_untouched(&mut self, node: &IndexedNode, sign: i64) {
        for gpu in node.room.gpus.iter().filter(|gpu| node.open && gpu.free == GpuShare::WHOLE) {
            self.untouched[gpu.kind] += sign;
        }
    }

    fn gain(&mut self, node: NodePosition) {
        // Past this length, looking at every node is cheaper than reading the list.
        let kept = self.nodes.len() + 64;
        if self.gains.len() >= 2 * kept {
            self.forgotten += self.gains.drain(..kept).count();
        }
        self.gains.push(node);
    }
}

/// Whether placement can tell two inventories apart.
fn offer_the_same(old: &Inventory, new: &Inventory) -> bool {
    old.gpus == new.gpus
        && old.cpus == new.cpus
        && old.memory == new.memory
        && old.scratch == new.scratch
        && old.usable() == new.usable()
        && old.labels == new.labels
        && old.cuda_version == new.cuda_version
        && old.has_toolkit == new.has_toolkit
        && old.failed_homes == new.failed_homes
}

fn pending_gpu_drains(node: NodeSnapshot<'_>, room: &FreeResources) -> Vec<PendingGpuDrain> {
    let mut drains = Vec::new();
    for (position, gpu) in node.inventory().gpus.iter().enumerate() {
        if let Some(drain) = node.record.drained_cards.get(gpu.card())
            && !drain.has_begun
        {
            drains.push((position, drain));
        }
    }
    drains.sort_by_key(|(_, drain)| drain.at);
    let mut pending: Vec<PendingGpuDrain> = Vec::new();
    for (gpu, drain) in drains {
        let mut room = pending.last().map_or(room, |last| &last.room).clone();
        room.gpus[gpu].free = GpuShare::NONE;
        pending.push(PendingGpuDrain { gpu, drain: drain.clone(), room });
    }
    pending
}
