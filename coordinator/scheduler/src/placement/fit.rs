//! How many of a role's tasks fit on a node. Placement, reservations, admission and every
//! explanation ask the one function `ResolvedRequest::slot_count`.
//!
//! To add a constraint, test it in that function and give it a [`Shortage`]. If the constraint
//! reads a new property of the node, add the property to `IndexedNode::placement_hash` and to
//! `offer_the_same`, in `nodes/index.rs`.

use remuda_common::{
    api::fit_error::FitError,
    base::limits,
    job::spec::Demand,
    node::{cuda::CudaVersion, inventory::Gpu, resources::Resources},
};

use crate::{
    nodes::{
        free_resources::{FreeGpu, FreeResources},
        index::IndexedNode,
    },
    policy::compiled::NodeScope,
    state::gpu_share::GpuShare,
};

/// What keeps a task off a node. This is cheap to make: [`ResolvedRequest::refusal`] adds the
/// numbers when someone asks.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Shortage {
    Scope,
    Hosts,
    Label,
    Toolkit,
    Cuda(CudaVersion),
    UnfitForJob,
    Gpus,
    Cpus,
    Memory,
    KeptForGpus,
    Scratch,
    Tasks,
    NotIdle,
}

/// One role's demand, worked out for the kinds of GPU that the cluster has.
#[derive(Debug, Clone)]
pub(crate) struct ResolvedRequest {
    pub demand: Demand,
    /// For each kind of GPU, the share of one that a task takes, which is none if that kind will
    /// not do.
    pub shares: Vec<GpuShare>,
    /// How many GPUs one task uses, in whole or in part.
    pub devices: u32,
    pub scope: NodeScope,
}

/// The share of this GPU that a task takes, which is none if the GPU will not do.
fn share_needed(demand: &Demand, gpu: &Gpu) -> GpuShare {
    // CUDA shows a process only one MIG slice.
    if gpu.slice_of.is_some() && demand.devices() > 1 {
        return GpuShare::NONE;
    }
    if gpu.slice_of.is_some()
        && demand.gpu_model.as_deref().is_some_and(|model| !gpu.is_profile(model))
    {
        return GpuShare::NONE;
    }
    if !gpu.is_model(demand.gpu_model.as_deref()) {
        return GpuShare::NONE;
    }
    let by_fraction = GpuShare::of_fraction(demand.gpus);
    match (demand.gpu_memory, gpu.memory) {
        (None, _) => by_fraction,
        (Some(wanted), Some(total)) if wanted <= total => {
            GpuShare::of_memory(wanted, total).max(by_fraction).max(GpuShare::THOUSANDTH)
        }
        (Some(_), _) => GpuShare::NONE,
    }
}

impl ResolvedRequest {
    pub fn new(demand: Demand, kinds: &[Gpu]) -> Self {
        let mut request = Self {
            devices: demand.devices(),
            demand,
            shares: Vec::new(),
            scope: NodeScope::default(),
        };
        request.add_kinds(kinds);
        request
    }

    /// Extends `shares` to new kinds of GPU. Kinds are only ever added.
    pub fn add_kinds(&mut self, kinds: &[Gpu]) {
        self.shares
            .extend(kinds[self.shares.len()..].iter().map(|gpu| share_needed(&self.demand, gpu)));
    }

    /// What a task would take of this device, if it has that much free.
    pub fn share_of(&self, device: &FreeGpu) -> Option<GpuShare> {
        Some(self.shares[device.kind])
            .filter(|&share| self.suits(device.kind) && share <= device.free)
    }

    /// Whether a task can use this kind of GPU.
    pub fn suits(&self, kind: usize) -> bool {
        self.shares[kind] > GpuShare::NONE
    }

    /// The smallest share that a task takes of any of these GPUs. A request by memory takes a
    /// smaller share of a larger GPU.
    pub(super) fn min_share(&self, room: &FreeResources) -> GpuShare {
        let suitable = room.gpus.iter().filter(|gpu| self.suits(gpu.kind));
        suitable.map(|gpu| self.shares[gpu.kind]).min().unwrap_or_default()
    }

    /// The smallest charge that a task could have on a node.
    pub fn charge(&self, node: &IndexedNode) -> Resources {
        if self.scope.whole_nodes {
            return node.size;
        }
        let gpus = node
            .idle
            .gpus
            .iter()
            .zip(&node.inventory.gpus)
            .filter(|(device, _)| self.suits(device.kind));
        let memories = gpus.map(|(device, gpu)| {
            self.shares[device.kind].memory_of(gpu.memory.unwrap_or_default())
        });
        let gpus = self.min_share(&node.idle).times(self.devices.into()).rounded_down();
        let (cpus, memory) = self.needed_size(node);
        Resources {
            gpus,
            gpu_memory: memories.min().unwrap_or_default().share(self.devices.into(), 1),
            cpus,
            memory,
        }
    }

    pub fn is_in_scope(&self, node: &IndexedNode) -> bool {
        let NodeScope { pool, sub_pools, booking, .. } = self.scope;
        match booking {
            Some(id) => node.windows.iter().any(|window| window.booking == id),
            None => (pool..=pool + sub_pools).contains(&node.pool),
        }
    }

    fn missing_label(&self, node: &IndexedNode) -> Option<(&String, &String)> {
        self.demand
            .labels
            .iter()
            .find(|(key, value)| node.inventory.labels.get(*key) != Some(value))
    }

    fn missing_feature(&self, node: &IndexedNode) -> Option<&String> {
        self.demand.features.iter().find(|feature| !node.inventory.has_feature(feature))
    }

    /// Checks the container toolkit and the CUDA version. A task without GPUs needs neither, and
    /// nor do fake GPUs. A node without GPUs is refused for lacking them.
    fn check_software(&self, node: &IndexedNode) -> Result<(), Shortage> {
        let inventory = &node.inventory;
        if self.devices == 0 || inventory.gpus.is_empty() || inventory.fake {
            return Ok(());
        }
        if self.demand.has_image && inventory.has_toolkit == Some(false) {
            return Err(Shortage::Toolkit);
        }
        match self.demand.cuda {
            Some(wanted) if inventory.cuda_version < Some(wanted) => Err(Shortage::Cuda(wanted)),
            _ => Ok(()),
        }
    }

    fn gpu_slots(&self, room: &FreeResources) -> u32 {
        room.gpus.iter().filter_map(|gpu| Some((gpu.free.0 / self.share_of(gpu)?.0) as u32)).sum()
    }

    /// How many tasks fit in `room`, which is at least one, or else what keeps even one out.
    pub fn slot_count(&self, node: &IndexedNode, room: &FreeResources) -> Result<u32, Shortage> {
        if !self.is_in_scope(node) {
            return Err(Shortage::Scope);
        }
        let Demand { hosts, exclude, one_per_node, .. } = &self.demand;
        if exclude.contains(&node.name) || !(hosts.is_empty() || hosts.contains(&node.name)) {
            return Err(Shortage::Hosts);
        }
        if self.missing_label(node).is_some() || self.missing_feature(node).is_some() {
            return Err(Shortage::Label);
        }
        self.check_software(node)?;
        if self.demand.unfit_nodes.contains_key(&node.name) {
            return Err(Shortage::UnfitForJob);
        }
        if self.scope.whole_nodes && room.tasks < node.idle.tasks {
            return Err(Shortage::NotIdle);
        }
        let at_least_one =
            |slot_count: u64, shortage| if slot_count > 0 { Ok(slot_count) } else { Err(shortage) };
        let by_gpus = match self.devices {
            0 => u64::MAX,
            devices => at_least_one((self.gpu_slots(room) / devices).into(), Shortage::Gpus)?,
        };
        let by_size = self.slots_by_size(node, room)?;
        let by_scratch = room.scratch.0.checked_div(self.demand.scratch.0).unwrap_or(u64::MAX);
        let by_scratch = at_least_one(by_scratch, Shortage::Scratch)?;
        let by_tasks = at_least_one(room.tasks.into(), Shortage::Tasks)?;
        let by_tasks = if *one_per_node { 1 } else { by_tasks.min(limits::TASKS) };
        Ok(by_gpus.min(by_size).min(by_scratch).min(by_tasks) as u32)
    }

    /// How many tasks the node could hold if it were idle and healthy.
    pub fn could_hold(&self, node: &IndexedNode) -> Result<u32, FitError> {
        let room = node.as_built();
        let (cpus, wanted_bytes) = self.needed_size(node);
        self.slot_count(node, &room).map_err(|shortage| match shortage {
            Shortage::Gpus => self.unsuitable_gpus(node, self.gpu_slots(&room)),
            Shortage::Cpus => FitError::TooFewCpus { wanted: cpus, total: room.cpus },
            Shortage::Memory => {
                FitError::TooLittleMemory { wanted_bytes, total_bytes: room.memory }
            }
            Shortage::Scratch => FitError::TooLittleScratch {
                wanted_bytes: self.demand.scratch,
                total_bytes: room.scratch,
            },
            other => self.refusal(other, node, &room),
        })
    }

    fn unsuitable_gpus(&self, node: &IndexedNode, total: u32) -> FitError {
        let Demand { gpu_model, gpu_memory, .. } = &self.demand;
        let of_model = node.inventory.gpus.iter().filter(|gpu| gpu.is_model(gpu_model.as_deref()));
        match (of_model.map(|gpu| gpu.memory.unwrap_or_default()).max(), gpu_model, *gpu_memory) {
            (None, Some(model), _) => FitError::NoSuchModel { wanted: model.clone() },
            (Some(largest_bytes), _, Some(wanted_bytes)) if total == 0 => {
                FitError::GpuTooSmall { wanted_bytes, largest_bytes }
            }
            _ => FitError::TooFewGpus { wanted: self.devices, total },
        }
    }

    /// How many tasks the idle node could hold, without what is broken or used outside remuda.
    pub fn has_enough_left(&self, node: &IndexedNode) -> Result<u32, FitError> {
        let inventory = &node.inventory;
        let wanted = self.devices;
        self.slot_count(node, &node.idle).map_err(|shortage| {
            let left = self.gpu_slots(&node.idle);
            let fault = inventory.gpus.iter().find_map(|gpu| gpu.fault.clone());
            match (shortage, fault, inventory.gpus.iter().find_map(|gpu| gpu.withheld.clone())) {
                (Shortage::Gpus, _, Some(detail)) => {
                    FitError::GpusWithheld { wanted, left, detail }
                }
                (Shortage::Gpus, Some(detail), _) => {
                    FitError::GpusFaulty { wanted, working: left, detail }
                }
                _ => FitError::UsedOutside {
                    cpus: inventory.outside_cpus,
                    memory_bytes: inventory.outside_memory_bytes,
                },
            }
        })
    }

    /// Adds the numbers to a shortage.
    pub fn refusal(
        &self,
        shortage: Shortage,
        node: &IndexedNode,
        room: &FreeResources,
    ) -> FitError {
        let (cpus, wanted_bytes) = self.needed_size(node);
        match shortage {
            Shortage::Scope => match self.scope.booking {
                Some(booking) => FitError::OutsideBooking { booking },
                None => FitError::OutsidePool { pool: self.scope.pool_name.clone() },
            },
            Shortage::NotIdle => FitError::NotIdle { tasks: node.idle.tasks - room.tasks },
            Shortage::Hosts => FitError::Excluded,
            Shortage::Toolkit => FitError::LacksToolkit,
            Shortage::Cuda(wanted) => {
                FitError::CudaTooOld { wanted, newest: node.inventory.cuda_version }
            }
            Shortage::UnfitForJob => FitError::UnfitForJob {
                detail: self.demand.unfit_nodes.get(&node.name).cloned().unwrap_or_default(),
            },
            Shortage::Label => match (self.missing_label(node), self.missing_feature(node)) {
                (Some((key, value)), _) => {
                    FitError::LacksLabel { key: key.clone(), value: value.clone() }
                }
                (_, feature) => {
                    FitError::LacksFeature { feature: feature.cloned().unwrap_or_default() }
                }
            },
            Shortage::Gpus if self.min_share(room) < GpuShare::WHOLE => {
                let suitable = room.gpus.iter().filter(|gpu| self.suits(gpu.kind));
                let nearest = suitable.min_by_key(|gpu| self.shares[gpu.kind] - gpu.free);
                let [wanted, most_free] =
                    nearest.map_or([GpuShare::NONE; 2], |gpu| [self.shares[gpu.kind], gpu.free]);
                FitError::ShareBusy {
                    wanted: wanted.rounded_up(),
                    most_free: most_free.rounded_down(),
                }
            }
            Shortage::Gpus => {
                FitError::GpusBusy { wanted: self.devices, free: self.gpu_slots(room) }
            }
            Shortage::Cpus => FitError::CpusBusy { wanted: cpus, free: room.cpus },
            Shortage::Memory => FitError::MemoryBusy { wanted_bytes, free_bytes: room.memory },
            Shortage::KeptForGpus => {
                let (cpus, memory_bytes) = node.kept_for_gpus(room);
                FitError::KeptForGpus { cpus, memory_bytes }
            }
            Shortage::Scratch => FitError::ScratchBusy {
                wanted_bytes: self.demand.scratch,
                free_bytes: room.scratch,
            },
            Shortage::Tasks => FitError::TooManyTasks { most: node.idle.tasks as usize },
        }
    }
}
