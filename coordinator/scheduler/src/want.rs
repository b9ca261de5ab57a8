//! How many of a role's tasks fit in a node's room. Placement, reservations, admission and every
//! explanation ask this one function.

use remuda_common::{
    api::fit_error::FitError,
    base::{
        limits,
        units::{Bytes, Cpus, Gpus},
    },
    job::spec::Demand,
    node::{cuda::CudaVersion, inventory::Gpu, resources::Resources},
};

use crate::{
    fleet::{Device, Machine, Room, WHOLE},
    rules::Scope,
};

/// What ran out. It is cheap to make; [`Want::refusal`] adds the numbers when someone asks.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Lack {
    Scope,
    Host,
    Label,
    Toolkit,
    Cuda(CudaVersion),
    UnfitForJob,
    Gpus,
    Cpus,
    Memory,
    Tasks,
    Idleness,
}

/// A demand, worked out for the kinds of GPU that the fleet has.
#[derive(Debug, Clone)]
pub(crate) struct Want {
    pub demand: Demand,
    /// For each kind, how much of such a GPU a task takes, or 0 if it will not do.
    pub takes: Vec<u16>,
    pub devices: u32,
    pub scope: Scope,
}

fn take(demand: &Demand, gpu: &Gpu) -> u16 {
    // CUDA shows a process only one MIG slice.
    if gpu.slice_of.is_some() && demand.devices() > 1 {
        return 0;
    }
    if gpu.slice_of.is_some()
        && demand.gpu_model.as_deref().is_some_and(|model| !gpu.is_profile(model))
    {
        return 0;
    }
    let by_memory = demand.gpu_memory.map_or(0, |wanted| {
        let total = gpu.memory.filter(|total| *total >= wanted);
        total.map_or(u64::MAX, |total| {
            wanted.0.saturating_mul(WHOLE.into()).div_ceil(total.0.max(1))
        })
    });
    match demand.gpus.0.min(WHOLE.into()).max(by_memory) {
        share if share <= WHOLE.into() && gpu.is_model(demand.gpu_model.as_deref()) => share as u16,
        _ => 0,
    }
}

impl Want {
    pub fn new(demand: Demand, kinds: &[Gpu]) -> Self {
        let mut want =
            Self { devices: demand.devices(), demand, takes: Vec::new(), scope: Scope::default() };
        want.learn(kinds);
        want
    }

    /// Kinds are only ever added.
    pub fn learn(&mut self, kinds: &[Gpu]) {
        self.takes.extend(kinds[self.takes.len()..].iter().map(|gpu| take(&self.demand, gpu)));
    }

    /// What a task would take of this device, if it has that much free.
    pub fn take_of(&self, device: &Device) -> Option<u16> {
        Some(self.takes[device.kind]).filter(|&take| take > 0 && take <= device.free)
    }

    /// In thousandths. Asked for by memory, it is a smaller part of a larger GPU.
    fn least_take(&self, room: &Room) -> u64 {
        let takes = room.gpus.iter().map(|gpu| self.takes[gpu.kind]).filter(|take| *take > 0);
        u64::from(takes.min().unwrap_or(0))
    }

    /// A task's CPUs and memory on a node. What it leaves unstated is its fair part.
    pub fn size(&self, machine: &Machine) -> (Cpus, Bytes) {
        let (cpus, memory) = self.unrounded_size(machine);
        let node = &machine.idle;
        let quantum = machine.quantum.0;
        // A part of the node has its part of a unified GPU in it. A stated size does not.
        let is_apart =
            machine.is_unified && self.demand.memory.is_some() && self.demand.gpus < Gpus::whole(1);
        let on_gpu = || {
            machine
                .inventory
                .memory
                .share(self.demand.gpus.0, 1000)
                .max(self.demand.gpu_memory.unwrap_or_default())
        };
        let memory = if is_apart { memory + on_gpu() } else { memory };
        match self.demand.memory {
            _ if self.scope.whole_machines => (cpus.max(node.cpus), memory.max(node.memory)),
            Some(_) if quantum > 0 => {
                (cpus, Bytes(memory.0.next_multiple_of(quantum)).min(node.memory).max(memory))
            }
            _ => (cpus, memory),
        }
    }

    /// The least that a task would be charged on a node.
    pub fn charge(&self, machine: &Machine) -> Resources {
        if self.scope.whole_machines {
            return machine.size;
        }
        let gpus = machine
            .idle
            .gpus
            .iter()
            .zip(&machine.inventory.gpus)
            .filter(|(device, _)| self.takes[device.kind] > 0);
        let memories = gpus.map(|(device, gpu)| {
            gpu.memory.unwrap_or_default().share(self.takes[device.kind].into(), WHOLE.into())
        });
        let gpus = Gpus(self.least_take(&machine.idle) * u64::from(self.devices));
        let (cpus, memory) = self.size(machine);
        Resources {
            gpus,
            gpu_memory: memories.min().unwrap_or_default().share(self.devices.into(), 1),
            cpus,
            memory,
        }
    }

    pub fn is_in_scope(&self, machine: &Machine) -> bool {
        let Scope { pool, sub_pools, booking, .. } = self.scope;
        match booking {
            Some(own) => machine.windows.iter().any(|window| window.booking == own),
            None => (pool..=pool + sub_pools).contains(&machine.pool),
        }
    }

    fn unrounded_size(&self, machine: &Machine) -> (Cpus, Bytes) {
        let demand = &self.demand;
        let node = &machine.idle;
        if let Some(stated) = demand.cpus.zip(demand.memory) {
            return stated;
        }
        let asked = u64::from(self.devices) * self.least_take(node);
        let all = u64::from(WHOLE) * node.gpus.len() as u64;
        let cpus = demand.cpus.unwrap_or_else(|| match asked {
            0 => Cpus::whole(1).min(node.cpus),
            _ => node.cpus.share(asked, all),
        });
        let memory = demand.memory.unwrap_or_else(|| match asked {
            0 => node.memory.share(cpus.0, node.cpus.0),
            _ => node.memory.share(asked, all),
        });
        (cpus.max(limits::MIN_CPUS), memory.max(limits::MIN_MEMORY))
    }

    fn missing_label(&self, machine: &Machine) -> Option<(&String, &String)> {
        self.demand
            .labels
            .iter()
            .find(|(key, value)| machine.inventory.labels.get(*key) != Some(value))
    }

    fn missing_feature(&self, machine: &Machine) -> Option<&String> {
        self.demand.features.iter().find(|feature| !machine.inventory.has_feature(feature))
    }

    /// A task without GPUs needs neither. A node without GPUs is refused for that, and fake ones need no software.
    fn check_software(&self, machine: &Machine) -> Result<(), Lack> {
        let inventory = &machine.inventory;
        if self.devices == 0 || inventory.gpus.is_empty() || inventory.fake {
            return Ok(());
        }
        if self.demand.has_image && inventory.has_toolkit == Some(false) {
            return Err(Lack::Toolkit);
        }
        match self.demand.cuda {
            Some(wanted) if inventory.cuda_version < Some(wanted) => Err(Lack::Cuda(wanted)),
            _ => Ok(()),
        }
    }

    fn gpu_slots(&self, room: &Room) -> u32 {
        room.gpus.iter().filter_map(|gpu| Some(u32::from(gpu.free / self.take_of(gpu)?))).sum()
    }

    /// At least one, or what is lacking for even one.
    pub fn slots(&self, machine: &Machine, room: &Room) -> Result<u32, Lack> {
        if !self.is_in_scope(machine) {
            return Err(Lack::Scope);
        }
        let Demand { hosts, exclude, one_per_node, .. } = &self.demand;
        if exclude.contains(&machine.name) || !(hosts.is_empty() || hosts.contains(&machine.name)) {
            return Err(Lack::Host);
        }
        if self.missing_label(machine).is_some() || self.missing_feature(machine).is_some() {
            return Err(Lack::Label);
        }
        self.check_software(machine)?;
        if self.demand.unfit_nodes.contains_key(&machine.name) {
            return Err(Lack::UnfitForJob);
        }
        if self.scope.whole_machines && room.tasks < machine.idle.tasks {
            return Err(Lack::Idleness);
        }
        let at_least_one = |slots: u64, lack| if slots > 0 { Ok(slots) } else { Err(lack) };
        let by_gpus = match self.devices {
            0 => u64::MAX,
            devices => at_least_one((self.gpu_slots(room) / devices).into(), Lack::Gpus)?,
        };
        let (cpus, memory) = self.size(machine);
        let by_cpus = at_least_one(room.cpus.0 / cpus.0.max(1), Lack::Cpus)?;
        let by_memory = at_least_one(room.memory.0 / memory.0.max(1), Lack::Memory)?;
        let most = at_least_one(room.tasks.into(), Lack::Tasks)?;
        let most = if *one_per_node { 1 } else { most.min(limits::TASKS) };
        Ok(by_gpus.min(by_cpus).min(by_memory).min(most) as u32)
    }

    /// Whether the hardware could hold a task, were it idle and sound.
    pub fn could_hold(&self, machine: &Machine) -> Result<u32, FitError> {
        let room = machine.as_built();
        let (cpus, wanted_bytes) = self.size(machine);
        self.slots(machine, &room).map_err(|lack| match lack {
            Lack::Gpus => self.unsuitable_gpus(machine, self.gpu_slots(&room)),
            Lack::Cpus => FitError::TooFewCpus { wanted: cpus, total: room.cpus },
            Lack::Memory => FitError::TooLittleMemory { wanted_bytes, total_bytes: room.memory },
            other => self.refusal(other, machine, &room),
        })
    }

    fn unsuitable_gpus(&self, machine: &Machine, total: u32) -> FitError {
        let Demand { gpu_model, gpu_memory, .. } = &self.demand;
        let of_model =
            machine.inventory.gpus.iter().filter(|gpu| gpu.is_model(gpu_model.as_deref()));
        match (of_model.map(|gpu| gpu.memory.unwrap_or_default()).max(), gpu_model, *gpu_memory) {
            (None, Some(model), _) => FitError::NoSuchModel { wanted: model.clone() },
            (Some(largest_bytes), _, Some(wanted_bytes)) if total == 0 => {
                FitError::GpuTooSmall { wanted_bytes, largest_bytes }
            }
            _ => FitError::TooFewGpus { wanted: self.devices, total },
        }
    }

    /// Whether enough is left of the node, beside what is broken or used outside remuda.
    pub fn has_enough_left(&self, machine: &Machine) -> Result<u32, FitError> {
        let inventory = &machine.inventory;
        let wanted = self.devices;
        self.slots(machine, &machine.idle).map_err(|lack| {
            let left = self.gpu_slots(&machine.idle);
            let fault = inventory.gpus.iter().find_map(|gpu| gpu.fault.clone());
            match (lack, fault, inventory.gpus.iter().find_map(|gpu| gpu.withheld.clone())) {
                (Lack::Gpus, _, Some(detail)) => FitError::GpusWithheld { wanted, left, detail },
                (Lack::Gpus, Some(detail), _) => {
                    FitError::GpusFaulty { wanted, working: left, detail }
                }
                _ => FitError::UsedOutside {
                    cpus: inventory.outside_cpus,
                    memory_bytes: inventory.outside_memory_bytes,
                },
            }
        })
    }

    pub fn refusal(&self, lack: Lack, machine: &Machine, room: &Room) -> FitError {
        let (cpus, wanted_bytes) = self.size(machine);
        match lack {
            Lack::Scope => match self.scope.booking {
                Some(booking) => FitError::OutsideBooking { booking },
                None => FitError::OutsidePool { pool: self.scope.pool_name.clone() },
            },
            Lack::Idleness => FitError::NotIdle { tasks: machine.idle.tasks - room.tasks },
            Lack::Host => FitError::Excluded,
            Lack::Toolkit => FitError::LacksToolkit,
            Lack::Cuda(wanted) => {
                FitError::CudaTooOld { wanted, newest: machine.inventory.cuda_version }
            }
            Lack::UnfitForJob => FitError::UnfitForJob {
                detail: self.demand.unfit_nodes.get(&machine.name).cloned().unwrap_or_default(),
            },
            Lack::Label => match (self.missing_label(machine), self.missing_feature(machine)) {
                (Some((key, value)), _) => {
                    FitError::LacksLabel { key: key.clone(), value: value.clone() }
                }
                (_, feature) => {
                    FitError::LacksFeature { feature: feature.cloned().unwrap_or_default() }
                }
            },
            Lack::Gpus if self.least_take(room) < WHOLE.into() => {
                let suitable = room.gpus.iter().filter(|gpu| self.takes[gpu.kind] > 0);
                let nearest =
                    suitable.min_by_key(|gpu| self.takes[gpu.kind].saturating_sub(gpu.free));
                let [wanted, most_free] =
                    nearest.map_or([0; 2], |gpu| [self.takes[gpu.kind], gpu.free]);
                FitError::ShareBusy {
                    wanted: Gpus(wanted.into()),
                    most_free: Gpus(most_free.into()),
                }
            }
            Lack::Gpus => FitError::GpusBusy { wanted: self.devices, free: self.gpu_slots(room) },
            Lack::Cpus => FitError::CpusBusy { wanted: cpus, free: room.cpus },
            Lack::Memory => FitError::MemoryBusy { wanted_bytes, free_bytes: room.memory },
            Lack::Tasks => FitError::TooManyTasks { most: machine.idle.tasks as usize },
        }
    }
}
