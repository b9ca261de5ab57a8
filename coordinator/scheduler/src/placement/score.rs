//! What it costs to put a task on a node, under each placement policy. The lowest cost wins, and of
//! equal costs the first node.

use std::{
    collections::BTreeSet,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
};

use remuda_common::{
    base::units::{Bytes, Cpus},
    job::cache_keys::Fingerprint,
    node::score::{Points, ScoreParts},
    policy::Placement,
};

use crate::{
    nodes::{
        free_resources::{FreeGpu, FreeResources, NodePosition, Slot, WHOLE_GPU},
        index::{IndexedNode, NodeIndex},
        score::LOAD_STEP,
        topology::GpuLink,
    },
    placement::{fit::ResolvedRequest, request_histogram::FragmentationModel},
    state::gpu_share::GpuShare,
};

/// A learnt score above this counts as neutral.
pub const TRUSTED_ABOVE: Points = Points(-250);

/// Waste counts in hundredths of a GPU. Finer differences are noise, and the tighter fit wins.
const WASTE_STEP: f64 = 10.0;

/// The cost of one task on one node. Earlier fields outweigh later ones.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    /// Whether the node is in a sub-pool, which a job uses only when its own pool is full.
    is_spilled: bool,
    /// Whether the task would share a GPU although it prefers an empty one, or take a MIG slice
    /// although it states no GPU memory.
    is_crowded: bool,
    /// How much less than its usual CPUs and memory the task would get.
    shortfall: u8,
    /// Whole points lost for failed starts, outside load, and pulls and transfers in flight.
    handicap: u8,
    link: GpuLink,
    /// The finer measures, in order of weight: the policy's main one, what is cached, the policy's
    /// two tie-breakers, and the node's score.
    ranks: [i64; 5],
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = if self.is_spilled { "in a sub-pool, " } else { "" };
        write!(f, "{pool}handicap {}, cost {:?}", self.handicap, self.ranks)
    }
}

/// What one job prefers in a node, besides free resources.
#[derive(Default)]
pub(crate) struct Affinity {
    pub cacheable: BTreeSet<Fingerprint>,
    pub points_per_cached: Points,
    /// If set, the node is drawn at random, weighted by its score.
    pub random_seed: Option<u64>,
}

/// A random rank. The chance that a node has the lowest rank is in proportion to its weight.
fn draw(random_seed: u64, node: &IndexedNode, room: &FreeResources, score: Points) -> i64 {
    let mut hasher = DefaultHasher::new();
    (random_seed, node.name.as_str(), room.tasks).hash(&mut hasher);
    let chance = (hasher.finish() as f64 + 1.0) / (u64::MAX as f64);
    (-chance.ln() / score.weight() * 1e9) as i64
}

/// Prices tasks on nodes.
pub(crate) struct Scorer<'a> {
    /// `None` takes the first place that fits.
    placement: Option<Placement>,
    pub index: &'a NodeIndex,
    model: &'a FragmentationModel,
    scarcity: Vec<f64>,
    pub affinity: Affinity,
    /// The best GPUs of the node that was priced last.
    chosen: Vec<usize>,
    /// A buffer for a node's GPUs as they would be with one more task.
    after: Vec<FreeGpu>,
}

fn score_penalty(node: &IndexedNode) -> u8 {
    match node.score.learnt {
        learnt if learnt > TRUSTED_ABOVE => 0,
        learnt => learnt.0.unsigned_abs().div_ceil(1000) as u8,
    }
}

/// The node before and after one more task.
struct Change<'a> {
    node: &'a IndexedNode,
    room: &'a FreeResources,
    gpus: &'a [FreeGpu],
    cpus: Cpus,
    memory: Bytes,
}

impl<'a> Scorer<'a> {
    pub fn new(
        placement: Option<Placement>,
        index: &'a NodeIndex,
        model: &'a FragmentationModel,
    ) -> Self {
        let scarcity = model.scarcity(index);
        Self {
            placement,
            index,
            model,
            scarcity,
            affinity: Affinity::default(),
            chosen: Vec::new(),
            after: Vec::new(),
        }
    }

    #[must_use]
    pub fn first_fit(&self) -> Self {
        Self::new(None, self.index, self.model)
    }

    /// Picks the GPUs for one task. `room` must have a slot for the task.
    pub fn choose_slot(
        &mut self,
        role: usize,
        request: &ResolvedRequest,
        position: NodePosition,
        room: &FreeResources,
    ) -> Slot {
        let node = &self.index.nodes[position];
        // Pricing the node leaves the best GPUs in `self.chosen`.
        self.cost(request, node, room);
        let scratch = request.demand.scratch;
        let (cpus, memory) = request.size_in(node, room);
        if request.scope.whole_nodes {
            let gpus: Vec<usize> = (0..room.gpus.len())
                .filter(|&gpu| room.gpus[gpu].free == GpuShare::WHOLE)
                .collect();
            let share = if gpus.is_empty() { GpuShare::NONE } else { GpuShare::WHOLE };
            return Slot { role, node: position, gpus, share, cpus, memory, scratch };
        }
        let mut gpus = self.chosen.clone();
        gpus.sort_unstable();
        let share = gpus.first().map_or(GpuShare::NONE, |&gpu| request.shares[room.gpus[gpu].kind]);
        Slot { role, node: position, gpus, share, cpus, memory, scratch }
    }

    /// The cost of one task on its best GPUs of this node. `room` must have a slot for the task.
    pub fn cost(
        &mut self,
        request: &ResolvedRequest,
        node: &IndexedNode,
        room: &FreeResources,
    ) -> Cost {
        let before = self.measure(node, &room.gpus, room.cpus, room.memory);
        let mut chosen = std::mem::take(&mut self.chosen);
        chosen.clear();
        chosen.extend(
            (0..room.gpus.len()).filter(|&gpu| request.share_of(&room.gpus[gpu]).is_some()),
        );
        let cost = if request.devices == 1 {
            self.choose_one_gpu(request, node, room, &mut chosen, before)
        } else {
            let link = self.choose_gpu_set(request, node, room, &mut chosen);
            Cost { link, ..self.price(request, node, room, &chosen, before) }
        };
        self.chosen = chosen;
        cost
    }

    /// Cuts `candidates` down to the cheapest GPU, and returns its cost.
    fn choose_one_gpu(
        &mut self,
        request: &ResolvedRequest,
        node: &IndexedNode,
        room: &FreeResources,
        candidates: &mut Vec<usize>,
        before: f64,
    ) -> Cost {
        // Of equal costs the fullest GPU wins, or the emptiest when spreading.
        let sign = if self.placement == Some(Placement::Spread) { -1 } else { 1 };
        let mut best: Option<((Cost, i64), usize)> = None;
        for (position, &gpu) in candidates.iter().enumerate() {
            let device = room.gpus[gpu];
            if candidates[..position].iter().any(|&earlier| room.gpus[earlier] == device) {
                continue;
            }
            let rank = (
                self.price(request, node, room, &[gpu], before),
                sign * device.free.0.cast_signed(),
            );
            if best.is_none_or(|(known, _)| rank < known) {
                best = Some((rank, gpu));
            }
        }
        let Some(((cost, _), mut gpu)) = best else { return Cost::default() };
        if let Some(links) = &node.links {
            let alike =
                candidates.iter().copied().filter(|other| room.gpus[*other] == room.gpus[gpu]);
            gpu = links.least_connected(alike, candidates).unwrap_or(gpu);
        }
        candidates.clear();
        candidates.push(gpu);
        cost
    }

    /// Cuts `candidates` down to as many GPUs as the task needs, and returns the worst link among
    /// them.
    fn choose_gpu_set(
        &self,
        request: &ResolvedRequest,
        node: &IndexedNode,
        room: &FreeResources,
        candidates: &mut Vec<usize>,
    ) -> GpuLink {
        candidates.sort_by_key(|&gpu| {
            let FreeGpu { busy, kind, .. } = room.gpus[gpu];
            (busy / LOAD_STEP, (self.scarcity[kind] * 100.0) as u8, kind)
        });
        let count = request.devices as usize;
        let link = match &node.links {
            _ if count == 0 || self.placement.is_none() => GpuLink::default(),
            Some(links) => {
                // A GPU whose quarantine is not enforced is left out if it can be.
                let healthy =
                    candidates.iter().filter(|gpu| room.gpus[**gpu].busy < u8::MAX).count();
                candidates.truncate(healthy.max(count));
                links.keep_closest(candidates, count)
            }
            None => GpuLink::Far,
        };
        candidates.truncate(count);
        link
    }

    /// The cost of one task on exactly these GPUs. `before` is the node's waste without the task.
    fn price(
        &mut self,
        request: &ResolvedRequest,
        node: &IndexedNode,
        room: &FreeResources,
        gpus: &[usize],
        before: f64,
    ) -> Cost {
        let mut after = std::mem::take(&mut self.after);
        after.clone_from(&room.gpus);
        for &gpu in gpus {
            let share = request.shares[after[gpu].kind];
            after[gpu].free -= share;
        }
        let (cpus, memory) = request.size_in(node, room);
        let change = Change {
            node,
            room,
            gpus: &after,
            cpus: room.cpus - cpus,
            memory: room.memory - memory,
        };
        let busiest = gpus.iter().map(|&gpu| room.gpus[gpu].busy).max().unwrap_or(0);
        let cost = match self.placement {
            None => Cost::default(),
            Some(_) if request.scope.whole_nodes => Cost {
                ranks: [node.size.gpus.0, node.size.cpus.0, 0, 0, 0].map(u64::cast_signed),
                handicap: score_penalty(node),
                ..Cost::default()
            },
            Some(placement) => {
                let is_crowded = |&gpu: &usize| {
                    let is_shared = room.gpus[gpu].free < GpuShare::WHOLE;
                    let is_slice = node.inventory.gpus[gpu].slice_of.is_some();
                    (is_shared && request.demand.prefers_empty_gpu)
                        || (is_slice && request.demand.gpu_memory.is_none())
                };
                let measures = self.by_policy(placement, &change, before);
                Cost {
                    is_spilled: request.scope.sub_pools > 0 && node.pool != request.scope.pool,
                    is_crowded: gpus.iter().any(is_crowded),
                    shortfall: request.shortfall(node, room),
                    ..self.weigh(placement, &change, measures, busiest)
                }
            }
        };
        self.after = after;
        cost
    }

    /// Combines the policy's measures with the node's score and the job's affinity.
    fn weigh(
        &self,
        placement: Placement,
        change: &Change<'_>,
        [fit, second, third]: [i64; 3],
        busiest: u8,
    ) -> Cost {
        let node = change.node;
        let cached = self
            .affinity
            .points_per_cached
            .times(node.cached_count(&self.affinity.cacheable).into());
        let score = node.score.total();
        let on_gpus = busiest / LOAD_STEP;
        let Some(random_seed) = self.affinity.random_seed else {
            // Starts are brief, and counting them here would scatter a burst of small jobs.
            let ScoreParts { load, pulls, transfers, .. } = node.score;
            let busy =
                [load, pulls + transfers].map(|points| (-points.0 / 1000).clamp(0, 50) as u8);
            let handicap = score_penalty(node) + busy[0] + busy[1] + on_gpus;
            let ranks = [fit, -i64::from(cached.0), second, third, -i64::from(score.0 / 1000)];
            return Cost { handicap, ranks, ..Cost::default() };
        };
        let units_per_point = match placement {
            Placement::LeastWaste => 50.0,
            Placement::BestFit | Placement::Fgd => 25.0,
            Placement::Spread => 4000.0,
        };
        let of_task = Points::from(-(fit as f64) / units_per_point - f64::from(on_gpus));
        Cost {
            ranks: [draw(random_seed, node, change.room, score + cached + of_task), 0, 0, 0, 0],
            ..Cost::default()
        }
    }

    /// The policy's main measure and its two tie-breakers. Lower is better.
    fn by_policy(&self, placement: Placement, change: &Change<'_>, before: f64) -> [i64; 3] {
        let Change { node, room, gpus, cpus, memory } = *change;
        let gpus_left: i64 = gpus.iter().map(|gpu| gpu.free.rounded_down().0.cast_signed()).sum();
        let growth = self.measure(node, gpus, cpus, memory) - before;
        match placement {
            Placement::LeastWaste => {
                let taken = room.gpus.iter().zip(gpus);
                let scarce: f64 = taken
                    .map(|(old, new)| (old.free - new.free).thousandths() * self.scarcity[new.kind])
                    .sum();
                [((growth + scarce) / WASTE_STEP).round() as i64, gpus_left, cpus.0.cast_signed()]
            }
            Placement::Spread => [-gpus_left, -cpus.0.cast_signed(), 0],
            // These two are whole points out of 100, as published. Their ties pack the first nodes.
            Placement::BestFit => {
                let largest = self.index.largest;
                let left = cpus.0 as f64 / largest.cpus.0.max(1) as f64
                    + gpus_left as f64 / (f64::from(WHOLE_GPU) * largest.gpus.max(1) as f64);
                [-((100.0 - 50.0 * left) as i64), 0, 0]
            }
            Placement::Fgd => {
                [-((100.0 / (1.0 + (growth / f64::from(WHOLE_GPU)).exp())) as i64), 0, 0]
            }
        }
    }

    /// The node's waste: the thousandths of a GPU that are free, and will probably go unused.
    fn measure(&self, node: &IndexedNode, gpus: &[FreeGpu], cpus: Cpus, memory: Bytes) -> f64 {
        let free: f64 = gpus.iter().map(|gpu| gpu.free.thousandths()).sum();
        match self.placement {
            Some(Placement::LeastWaste) => {
                let slivers: f64 =
                    gpus.iter().map(|gpu| self.model.sliver(gpu.kind, gpu.free)).sum();
                let starved = free - slivers - self.model.feeds(node, cpus, memory);
                slivers + starved.max(0.0)
            }
            Some(Placement::Fgd) => free - self.usable_by_typical(gpus, cpus),
            _ => 0.0,
        }
    }

    fn usable_by_typical(&self, gpus: &[FreeGpu], cpus: Cpus) -> f64 {
        let usable = self.model.typical.iter().map(|(request, sizes)| {
            let suitable = gpus
                .iter()
                .filter(|gpu| gpu.kind < request.shares.len() && request.share_of(gpu).is_some());
            let (count, free) = suitable
                .fold((0, 0.0), |(count, free), gpu| (count + 1, free + gpu.free.thousandths()));
            let fitting = sizes
                .iter()
                .take_while(|(wanted, _)| count >= request.devices.max(1) && *wanted <= cpus);
            free * fitting.map(|(_, part)| part).sum::<f64>()
        });
        usable.sum()
    }
}
