//! A histogram of recent requests, and a model of which leftovers on a node will go to waste.

use std::collections::{BTreeMap, VecDeque};

use remuda_common::{
    base::units::{Bytes, Cpus},
    job::spec::Demand,
    node::inventory::Gpu,
};

use crate::{
    nodes::{
        free_resources::WHOLE_GPU,
        index::{IndexedNode, NodeIndex},
    },
    placement::fit::ResolvedRequest,
    state::gpu_share::GpuShare,
};

const REQUESTS_REMEMBERED: usize = 16_384;

const RELEARN_EVERY: usize = 256;

/// A sliver of a GPU counts as useful as far as one of this many fractions would fit it. With no
/// such bound, one rare tiny request would make every sliver look useful.
const FRACTIONS_AWAITED: i32 = 32;

/// For fragmentation gradient descent (FGD), the typical requests are the most common ones that
/// make up this percentage.
const TYPICAL_PERCENT: u64 = 95;

/// The parts of a request that matter for fragmentation.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Request {
    /// Only the fields about GPUs are set.
    gpus: Demand,
    cpus: Option<Cpus>,
    memory: Option<Bytes>,
}

/// How many tasks have lately made each request.
#[derive(Default, Clone)]
pub(crate) struct RequestHistogram {
    recent: VecDeque<(Request, u64)>,
    counts: BTreeMap<Request, u64>,
    arrivals: usize,
    /// Whether the model needs rebuilding.
    stale: bool,
    /// Set once the histogram has been seeded. Later requests are not counted.
    is_frozen: bool,
    model: FragmentationModel,
}

/// How much of a resource the recent requests need for each thousandth of a GPU.
#[derive(Default, Clone, Copy)]
struct PerGpuDemand {
    stated: f64,
    /// The fraction of the GPUs whose requests state no amount, and so take their part of the node.
    unstated: f64,
}

/// What the recent requests say about the usefulness of leftovers.
#[derive(Default, Clone)]
pub(crate) struct FragmentationModel {
    /// For each kind of GPU and each amount left on one, how much will end up unused.
    slivers: Vec<Vec<f64>>,
    cpus: PerGpuDemand,
    memory: PerGpuDemand,
    /// The requests that only some kinds of GPU can serve, each with its fraction of all GPUs
    /// requested.
    selective: Vec<(ResolvedRequest, f64)>,
    /// For each way of asking for GPUs, the CPUs that typical requests add, and how common each is.
    pub typical: Vec<(ResolvedRequest, Vec<(Cpus, f64)>)>,
}

impl RequestHistogram {
    pub fn add(&mut self, demand: &Demand) {
        if self.is_frozen {
            return;
        }
        let Demand { gpus, gpu_memory, cpus, memory, .. } = *demand;
        let gpus =
            Demand { gpus, gpu_memory, gpu_model: demand.gpu_model.clone(), ..Demand::default() };
        let request = Request { gpus, cpus, memory };
        let tasks = u64::from(demand.replicas);
        *self.counts.entry(request.clone()).or_default() += tasks;
        self.recent.push_back((request, tasks));
        if self.recent.len() > REQUESTS_REMEMBERED
            && let Some((oldest, tasks)) = self.recent.pop_front()
            && let Some(count) = self.counts.get_mut(&oldest)
        {
            *count -= tasks;
            if *count == 0 {
                self.counts.remove(&oldest);
            }
        }
        self.arrivals += 1;
        self.stale |=
            self.arrivals.is_power_of_two() || self.arrivals.is_multiple_of(RELEARN_EVERY);
    }

    pub fn freeze(&mut self) {
        self.is_frozen = true;
    }

    pub fn model(&self) -> &FragmentationModel {
        &self.model
    }

    /// Rebuilds the model if enough requests, or a new kind of GPU, have arrived since the last
    /// time.
    pub fn learn(&mut self, kinds: &[Gpu]) {
        if std::mem::take(&mut self.stale) || self.model.slivers.len() != kinds.len() {
            self.model = FragmentationModel::new(&self.counts, kinds);
        }
    }
}

impl FragmentationModel {
    fn new(counts: &BTreeMap<Request, u64>, kinds: &[Gpu]) -> Self {
        let counts: Vec<(&Request, u64)> =
            counts.iter().map(|(request, n)| (request, *n)).collect();
        // FGD ignores memory.
        let classes = counts.chunk_by(|a, b| (&a.0.gpus, a.0.cpus) == (&b.0.gpus, b.0.cpus));
        let (min_typical, typical_total) = typical(classes.map(tasks_of).collect());
        let mut model = Self::default();
        let mut fractions = vec![BTreeMap::<u16, f64>::new(); kinds.len()];
        let mut all_gpus = 0.0;
        for alike in counts.chunk_by(|a, b| a.0.gpus == b.0.gpus) {
            let request = ResolvedRequest::new(alike[0].0.gpus.clone(), kinds);
            let suitable = request.shares.iter().filter(|share| **share > GpuShare::NONE);
            let share = suitable.min().copied().unwrap_or_default();
            let gpus = share.thousandths() * f64::from(request.devices);
            let tasks = tasks_of(alike) as f64;
            all_gpus += gpus * tasks;
            if gpus > 0.0 {
                for (sized, count) in alike {
                    model.cpus.add(sized.cpus.map(|cpus| cpus.0), gpus, *count);
                    model.memory.add(sized.memory.map(|memory| memory.0), gpus, *count);
                }
            }
            for (of_kind, &share) in fractions.iter_mut().zip(&request.shares) {
                let share = share.rounded_down().0 as u16;
                if share > 0 && share < WHOLE_GPU {
                    *of_kind.entry(share).or_default() += tasks;
                }
            }
            if gpus > 0.0 && request.shares.contains(&GpuShare::NONE) {
                model.selective.push((request.clone(), gpus * tasks));
            }
            let classes = alike.chunk_by(|a, b| a.0.cpus == b.0.cpus);
            let common = classes.filter(|class| tasks_of(class) >= min_typical).map(|class| {
                (class[0].0.cpus.unwrap_or_default(), tasks_of(class) as f64 / typical_total)
            });
            let common: Vec<_> = common.collect();
            if !common.is_empty() {
                model.typical.push((request, common));
            }
        }
        let all_gpus = all_gpus.max(1.0);
        for (_, part) in &mut model.selective {
            *part /= all_gpus;
        }
        for per_gpu in [&mut model.cpus, &mut model.memory] {
            *per_gpu = PerGpuDemand {
                stated: per_gpu.stated / all_gpus,
                unstated: per_gpu.unstated / all_gpus,
            };
        }
        model.slivers = fractions.iter().map(slivers).collect();
        model
    }

    /// How much will end up unused of a GPU of this kind that has this much free.
    pub fn sliver(&self, kind: usize, free: GpuShare) -> f64 {
        self.slivers.get(kind).map_or(0.0, |table| table[free.rounded_down().0 as usize])
    }

    /// How many thousandths of a GPU these CPUs and this memory could keep busy.
    pub fn feeds(&self, node: &IndexedNode, cpus: Cpus, memory: Bytes) -> f64 {
        let gpus = f64::from(WHOLE_GPU) * node.idle.gpus.len().max(1) as f64;
        let gpus_fed = |free: u64, per_gpu: PerGpuDemand, all: u64| {
            let needed = per_gpu.stated + per_gpu.unstated * all as f64 / gpus;
            if needed == 0.0 { f64::INFINITY } else { free as f64 / needed }
        };
        let by_cpus = gpus_fed(cpus.0, self.cpus, node.idle.cpus.0);
        let by_memory = gpus_fed(memory.0, self.memory, node.idle.memory.0);
        by_cpus.min(by_memory)
    }

    /// For each kind of GPU, from 0 to 1: how much of what is free the selective requests will need
    /// by the time that the cluster is full.
    pub fn scarcity(&self, index: &NodeIndex) -> Vec<f64> {
        let mut scarcity = vec![0.0; index.kinds.len()];
        let all: i64 = index.untouched.iter().sum();
        for (request, part) in &self.selective {
            let kinds = || (0..request.shares.len()).filter(|&kind| request.suits(kind));
            let suitable: i64 = kinds().map(|kind| index.untouched[kind]).sum();
            if suitable <= 0 {
                continue;
            }
            for kind in kinds() {
                scarcity[kind] = (scarcity[kind] + part * all as f64 / suitable as f64).min(1.0);
            }
        }
        scarcity
    }
}

impl PerGpuDemand {
    fn add(&mut self, amount: Option<u64>, gpus: f64, count: u64) {
        match amount {
            Some(amount) => self.stated += amount as f64 * count as f64,
            None => self.unstated += gpus * count as f64,
        }
    }
}

fn tasks_of(requests: &[(&Request, u64)]) -> u64 {
    requests.iter().map(|(_, count)| count).sum()
}

/// The count from which a request is typical, and the sum of those counts.
fn typical(mut counts: Vec<u64>) -> (u64, f64) {
    counts.sort_unstable_by(|a, b| b.cmp(a));
    let all = counts.iter().sum::<u64>();
    let mut covered = 0;
    let last = counts.iter().find(|count| {
        covered += *count;
        covered * 100 >= all * TYPICAL_PERCENT
    });
    let threshold = last.copied().unwrap_or(0);
    (threshold, counts.iter().filter(|count| **count >= threshold).sum::<u64>() as f64)
}

/// For each amount that may be left of a GPU, how much will end up unused. A leftover either stays
/// unused, or takes a fractional request and leaves a smaller one. An untouched GPU wastes nothing.
fn slivers(fractions: &BTreeMap<u16, f64>) -> Vec<f64> {
    let all: f64 = fractions.values().sum();
    let mut unused = vec![0.0; usize::from(WHOLE_GPU) + 1];
    for free in 1..WHOLE_GPU {
        let mut fitting = 0.0;
        let mut left_then = 0.0;
        for (share, count) in fractions.range(..=free) {
            fitting += count;
            left_then += count * unused[usize::from(free - share)];
        }
        let none_comes =
            if fitting > 0.0 { (1.0 - fitting / all).powi(FRACTIONS_AWAITED) } else { 1.0 };
        unused[usize::from(free)] =
            none_comes * f64::from(free) + (1.0 - none_comes) * left_then / fitting.max(1.0);
    }
    unused
}
