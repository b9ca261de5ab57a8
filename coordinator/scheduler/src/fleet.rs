//! The nodes as placement sees them: numbered, with what is free on each. Derived from the state.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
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
    State,
    event::Grant,
    host::Host,
    node::Liveness,
    reputation::Score,
    rules::{PoolIndex, Rules},
    topology::Links,
};

/// One GPU, in the thousandths that shares are counted in.
pub(crate) const WHOLE: u16 = 1000;

/// A machine's position in the fleet.
pub(crate) type NodeIndex = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Device {
    pub free: u16,
    /// Its model and memory, as a position in [`Fleet::kinds`].
    pub kind: usize,
    /// Load from outside remuda in percent, or what else makes it a poor choice.
    pub busy: u8,
}

/// What is free on a node, now or at some time to come.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Room {
    pub cpus: Cpus,
    pub memory: Bytes,
    pub tasks: u32,
    /// In the order of the node's inventory.
    pub gpus: Vec<Device>,
}

/// A place for one task.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Seat {
    pub role: usize,
    pub node: NodeIndex,
    pub gpus: Vec<usize>,
    pub share: u16,
    pub cpus: Cpus,
    pub memory: Bytes,
}

impl Room {
    pub fn free_gpus(&self) -> i64 {
        self.gpus.iter().map(|gpu| i64::from(gpu.free)).sum()
    }

    pub fn holds(&self, seat: &Seat) -> bool {
        let has = |&gpu: &usize| self.gpus.get(gpu).is_some_and(|gpu| gpu.free >= seat.share);
        self.tasks > 0
            && self.cpus >= seat.cpus
            && self.memory >= seat.memory
            && seat.gpus.iter().all(has)
    }

    /// The room must hold the seat.
    pub fn take(&mut self, seat: &Seat) {
        self.cpus -= seat.cpus;
        self.memory -= seat.memory;
        self.tasks -= 1;
        for &gpu in &seat.gpus {
            self.gpus[gpu].free -= seat.share;
        }
    }

    pub fn give_back(&mut self, grant: &Grant, inventory: &Inventory) {
        self.cpus += grant.cpus;
        self.memory += grant.memory;
        // A node may have shrunk below what it granted.
        let (cpus, memory) = inventory.usable();
        (self.cpus, self.memory) = (self.cpus.min(cpus), self.memory.min(memory));
        self.tasks = self.tasks.saturating_add(1);
        for (device, gpu) in self.gpus.iter_mut().zip(&inventory.gpus) {
            if gpu.hindrance().is_none() && grant.gpus.contains(&gpu.uuid) {
                device.free = WHOLE.min(device.free + grant.gpu_share.0 as u16);
            }
        }
    }

    /// Keeps a grant clear, as far as any of it is free yet.
    pub fn withhold(&mut self, grant: &Grant, inventory: &Inventory) {
        self.cpus -= grant.cpus;
        self.memory -= grant.memory;
        self.tasks = self.tasks.saturating_sub(1);
        for (device, _) in self
            .gpus
            .iter_mut()
            .zip(&inventory.gpus)
            .filter(|(_, gpu)| grant.gpus.contains(&gpu.uuid))
        {
            device.free = device.free.saturating_sub(grant.gpu_share.0 as u16);
        }
    }

    /// What is free in both.
    #[must_use]
    pub fn and(&self, other: &Self) -> Self {
        let gpus = self.gpus.iter().zip(&other.gpus);
        Self {
            cpus: self.cpus.min(other.cpus),
            memory: self.memory.min(other.memory),
            tasks: self.tasks.min(other.tasks),
            gpus: gpus
                .map(|(own, other)| Device { free: own.free.min(other.free), ..*own })
                .collect(),
        }
    }

    fn has_more_than(&self, other: &Self) -> bool {
        (self.cpus > other.cpus || self.memory > other.memory || self.tasks > other.tasks)
            || self.gpus.iter().zip(&other.gpus).any(|(own, other)| own.free > other.free)
    }
}

/// A booking, as its nodes know it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Window {
    pub booking: BookingId,
    pub start: Timestamp,
    pub end: Timestamp,
    /// Of its class.
    pub priority: i32,
}

/// A GPU that is to be drained.
#[derive(Clone)]
pub(crate) struct Closing {
    pub gpu: usize,
    pub drain: Drain,
    /// What is free without it, and without those that close before it.
    pub room: Room,
}

#[derive(Clone)]
pub(crate) struct Machine {
    pub name: NodeName,
    pub inventory: Arc<Inventory>,
    /// Nodes with no `rack` label count as one rack.
    pub rack: usize,
    pub open: bool,
    pub is_lost: bool,
    pub pool: PoolIndex,
    pub quantum: Bytes,
    pub windows: Vec<Window>,
    pub drain: Option<Drain>,
    /// The earliest first.
    pub closings: Vec<Closing>,
    /// All of it that works.
    pub size: Resources,
    pub learnt: Score,
    pub score: ScoreParts,
    pub cached: Option<Arc<BTreeSet<Fingerprint>>>,
    pub links: Option<Links>,
    /// Its GPUs' memory is the host's.
    pub is_unified: bool,
    /// A hash of all that a task's cost here goes by, but for the score and what is cached.
    pub likeness: u64,
    /// Less what is claimed.
    pub room: Room,
    /// The room that it would have with nothing running.
    pub idle: Room,
    /// Rises at every change.
    pub version: u64,
}

impl Machine {
    /// The room that it would have with nothing running, nothing broken, and no use from outside.
    pub fn as_built(&self) -> Room {
        let gpus = self.idle.gpus.iter().map(|gpu| Device { free: WHOLE, ..*gpu }).collect();
        Room { gpus, cpus: self.inventory.cpus, memory: self.inventory.memory, ..self.idle }
    }

    /// How many of these it has cached.
    pub fn has_of(&self, wanted: &BTreeSet<Fingerprint>) -> u32 {
        let cached = self.cached.as_ref().filter(|_| !wanted.is_empty());
        cached.map_or(0, |cached| cached.intersection(wanted).count() as u32)
    }

    pub fn charge(&self, seat: &Seat) -> Resources {
        let memory =
            seat.gpus.iter().filter_map(|&gpu| self.inventory.gpus[gpu].memory).sum::<Bytes>();
        Resources {
            gpus: Gpus(u64::from(seat.share) * seat.gpus.len() as u64),
            gpu_memory: memory.share(seat.share.into(), WHOLE.into()),
            cpus: seat.cpus,
            memory: seat.memory,
        }
    }

    pub fn grant(&self, seat: &Seat, role: usize) -> Grant {
        Grant {
            role,
            node: self.name.clone(),
            gpus: seat.gpus.iter().map(|&gpu| self.inventory.gpus[gpu].uuid.clone()).collect(),
            gpu_share: Gpus(seat.share.into()),
            gpu_memory: self.charge(seat).gpu_memory,
            score: self.score,
            follows: None,
            cpus: seat.cpus,
            memory: seat.memory,
        }
    }
}

#[derive(Default, Clone)]
pub(crate) struct Fleet {
    pub machines: Vec<Machine>,
    positions: BTreeMap<NodeName, NodeIndex>,
    racks: BTreeMap<Option<String>, usize>,
    /// One example of each model and memory size that has been seen.
    pub kinds: Vec<Gpu>,
    /// For each kind, how many are untouched.
    pub untouched: Vec<i64>,
    /// The nodes on which some part of a GPU is free. On a busy cluster they are few.
    pub with_free_gpus: BTreeSet<NodeIndex>,
    /// The nodes on which some user's home does not work.
    with_failed_homes: BTreeSet<NodeIndex>,
    pub largest: Size,
    /// Rises when a node opens, closes, or changes its hardware, pool or bookings.
    pub layout: u64,
    /// The nodes that have lately gained room, in order, after `forgotten` earlier gains.
    gains: Vec<NodeIndex>,
    forgotten: usize,
}

#[derive(Default, Clone, Copy)]
pub(crate) struct Size {
    pub gpus: u64,
    pub cpus: Cpus,
}

impl Fleet {
    pub fn charge(&self, seats: &[Seat]) -> Resources {
        seats.iter().map(|seat| self.machines[seat.node].charge(seat)).sum()
    }

    /// The seat that a grant stands for, unless its node has changed.
    pub fn seat_of(&self, grant: &Grant) -> Option<Seat> {
        let node = self.position(&grant.node)?;
        let gpus = grant.gpus.iter().map(|uuid| {
            self.machines[node].inventory.gpus.iter().position(|gpu| gpu.uuid == *uuid)
        });
        let Grant { role, cpus, memory, .. } = *grant;
        Some(Seat {
            role,
            node,
            gpus: gpus.collect::<Option<_>>()?,
            share: grant.gpu_share.0 as u16,
            cpus,
            memory,
        })
    }

    pub fn position(&self, node: &NodeName) -> Option<NodeIndex> {
        self.positions.get(node).copied()
    }

    pub fn with_failed_homes(&self) -> impl Iterator<Item = &Machine> {
        self.with_failed_homes.iter().map(|node| &self.machines[*node])
    }

    pub fn racks(&self) -> usize {
        self.racks.len()
    }

    /// The nodes that have gained room since `mark`, unless that is too long ago to say.
    pub fn gains_since(&self, mark: usize) -> Option<&[NodeIndex]> {
        self.gains.get(mark.checked_sub(self.forgotten)?..)
    }

    pub fn mark(&self) -> usize {
        self.forgotten + self.gains.len()
    }

    /// Brings one machine up to date. If it has opened, closed or been rebuilt, gives its position.
    pub fn update(
        &mut self,
        host: Host<'_>,
        state: &State,
        rules: &Rules,
        tasks_per_node: u32,
    ) -> Option<NodeIndex> {
        let position = self.position(host.name).unwrap_or(self.machines.len());
        let known = self.machines.get(position).cloned();
        let same_hardware = known.clone().filter(|known| {
            let old = &known.inventory;
            let new = &host.node.inventory;
            Arc::ptr_eq(old, new) || offer_the_same(old, new)
        });
        let rebuilt = same_hardware.is_none();
        let mut machine = same_hardware.unwrap_or_else(|| self.describe(host, tasks_per_node));
        machine.open = host.is_open().is_ok();
        machine.cached = host.cached().cloned();
        machine.is_lost = host.node.liveness == Liveness::Lost;
        machine.room = ungranted(host, &machine.idle);
        for (_, grant) in state.claims_on(host.name) {
            machine.room.withhold(grant, &machine.inventory);
        }
        machine.pool = rules.pool_of(host.name, &machine.inventory.labels);
        machine.quantum = rules.pools[machine.pool].quantum;
        let windows = state.bookings_on(host.name).map(|booking| Window {
            booking: booking.id,
            start: booking.start,
            end: booking.end,
            priority: rules.class(&booking.class).1.priority,
        });
        machine.windows = windows.collect();
        machine.drain.clone_from(&host.node.drain);
        machine.closings = closings(host, &machine.room);
        let Machine { room, idle, links, is_unified, inventory, pool, quantum, .. } = &machine;
        let alike =
            (room, idle, links, is_unified, inventory.cpus, inventory.memory, pool, quantum);
        machine.likeness = BuildHasherDefault::<DefaultHasher>::new().hash_one(alike);
        machine.version = known.as_ref().map_or(0, |known| known.version + 1);

        let standing = |of: &Machine| {
            let drains = (
                of.drain.clone(),
                of.closings.iter().map(|it| (it.gpu, it.drain.at)).collect::<Vec<_>>(),
            );
            (of.open, of.is_lost, of.pool, of.quantum, of.windows.clone(), drains)
        };
        let changed =
            rebuilt || known.as_ref().is_some_and(|known| standing(known) != standing(&machine));
        self.layout += u64::from(changed);
        if changed || known.as_ref().is_some_and(|known| machine.room.has_more_than(&known.room)) {
            self.gain(position);
        }
        match machine.room.free_gpus() {
            0 => self.with_free_gpus.remove(&position),
            _ => self.with_free_gpus.insert(position),
        };
        if machine.inventory.failed_homes.is_empty() {
            self.with_failed_homes.remove(&position)
        } else {
            self.with_failed_homes.insert(position)
        };
        self.count(&machine, 1);
        match known {
            Some(known) => {
                self.count(&known, -1);
                self.machines[position] = machine;
            }
            None => {
                self.positions.insert(machine.name.clone(), position);
                self.machines.push(machine);
            }
        }
        changed.then_some(position)
    }

    fn describe(&mut self, host: Host<'_>, tasks: u32) -> Machine {
        let inventory = host.node.inventory.clone();
        let gpus = inventory.gpus.iter().map(|gpu| {
            let free = if gpu.hindrance().is_none() { WHOLE } else { 0 };
            Device { free, kind: self.kind_of(gpu), busy: 0 }
        });
        let (cpus, memory) = inventory.usable();
        let idle = Room { cpus, memory, tasks, gpus: gpus.collect() };
        self.largest.gpus = self.largest.gpus.max(idle.gpus.len() as u64);
        self.largest.cpus = self.largest.cpus.max(idle.cpus);
        let next_rack = self.racks.len();
        let rack = *self.racks.entry(inventory.labels.get(RACK).cloned()).or_insert(next_rack);
        let name = host.name.clone();
        let room = Room::default();
        let working = inventory.gpus.iter().filter(|gpu| gpu.hindrance().is_none());
        let gpus = Gpus::whole(working.clone().count() as u64);
        let gpu_memory = working.filter_map(|gpu| gpu.memory).sum();
        let size = Resources { gpus, gpu_memory, cpus: inventory.cpus, memory: inventory.memory };
        Machine {
            name,
            links: Links::among(&inventory.gpus),
            is_unified: inventory.gpus.iter().any(|gpu| gpu.is_unified),
            likeness: 0,
            inventory,
            rack,
            open: false,
            is_lost: false,
            pool: 0,
            quantum: Bytes(0),
            windows: Vec::new(),
            drain: None,
            closings: Vec::new(),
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

    fn count(&mut self, machine: &Machine, sign: i64) {
        for gpu in machine.room.gpus.iter().filter(|gpu| machine.open && gpu.free == WHOLE) {
            self.untouched[gpu.kind] += sign;
        }
    }

    fn gain(&mut self, node: NodeIndex) {
        // Past this length, looking at every node is cheaper than reading the list.
        let kept = self.machines.len() + 64;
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
        && old.usable() == new.usable()
        && old.labels == new.labels
        && old.cuda_version == new.cuda_version
        && old.has_toolkit == new.has_toolkit
        && old.failed_homes == new.failed_homes
}

fn closings(host: Host<'_>, room: &Room) -> Vec<Closing> {
    let drains = host.inventory().gpus.iter().enumerate().filter_map(|(position, gpu)| {
        Some((position, host.node.drained_cards.get(gpu.card()).filter(|drain| !drain.has_begun)?))
    });
    let mut drains = Vec::from_iter(drains);
    drains.sort_by_key(|(_, drain)| drain.at);
    let mut closings: Vec<Closing> = Vec::new();
    for (gpu, drain) in drains {
        let mut room = closings.last().map_or(room, |last| &last.room).clone();
        room.gpus[gpu].free = 0;
        closings.push(Closing { gpu, drain: drain.clone(), room });
    }
    closings
}

/// What no attempt holds, claimed or not.
pub(crate) fn ungranted(host: Host<'_>, idle: &Room) -> Room {
    let gpus = idle.gpus.iter().zip(&host.inventory().gpus).map(|(device, gpu)| Device {
        free: device.free.saturating_sub(host.ledger.share_of(&gpu.uuid).0 as u16),
        busy: host.drawback_of(gpu),
        ..*device
    });
    Room {
        cpus: idle.cpus - host.ledger.cpus,
        memory: idle.memory - host.ledger.memory,
        tasks: idle.tasks.saturating_sub(host.ledger.attempts.len() as u32),
        gpus: gpus.collect(),
    }
}
