//! The mix of recent requests, and what it says about which leftovers will go to waste.

use std::collections::{BTreeMap, VecDeque};

use remuda_common::{
    base::units::{Bytes, Cpus},
    job::spec::Demand,
    node::inventory::Gpu,
};

use crate::{
    fleet::{Fleet, Machine, WHOLE},
    want::Want,
};

const REQUESTS_REMEMBERED: usize = 16_384;
const RELEARN_EVERY: usize = 256;
/// A sliver of a GPU counts as useful as far as one of this many fractions would fit it. With no
/// such bound, one rare tiny request would make every sliver look useful.
const FRACTIONS_AWAITED: i32 = 32;
/// FGD's typical requests are the commonest that make up this many in a hundred.
const TYPICAL_PERCENT: u64 = 95;

/// A request, less what says nothing about fragmentation.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Request {
    /// Only its GPUs are set.
    gpus: Demand,
    cpus: Option<Cpus>,
    memory: Option<Bytes>,
}

#[derive(Default, Clone)]
pub(crate) struct Mix {
    recent: VecDeque<(Request, u64)>,
    counts: BTreeMap<Request, u64>,
    arrivals: usize,
    stale: bool,
    /// It was told the mix beforehand, and learns no more.
    pub is_foretold: bool,
    pub lessons: Lessons,
}

/// So much of a resource for each thousandth of a GPU, over all requests for GPUs.
#[derive(Default, Clone, Copy)]
struct Appetite {
    stated: f64,
    /// The part of the GPUs whose requests take their fair part of the node instead.
    unstated: f64,
}

#[derive(Default, Clone)]
pub(crate) struct Lessons {
    /// For each kind of GPU and each amount left on one, how much will end up unused.
    slivers: Vec<Vec<f64>>,
    cpus: Appetite,
    memory: Appetite,
    /// Requests that only some kinds can serve, with their part of all GPUs asked for.
    choosy: Vec<(Want, f64)>,
    /// For each way of asking for GPUs, the CPUs that typical requests add, and how common each is.
    pub typical: Vec<(Want, Vec<(Cpus, f64)>)>,
}

impl Mix {
    pub fn add(&mut self, demand: &Demand) {
        if self.is_foretold {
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

    pub fn learn(&mut self, kinds: &[Gpu]) {
        if std::mem::take(&mut self.stale) || self.lessons.slivers.len() != kinds.len() {
            self.lessons = Lessons::new(&self.counts, kinds);
        }
    }
}

impl Lessons {
    fn new(counts: &BTreeMap<Request, u64>, kinds: &[Gpu]) -> Self {
        let counts: Vec<(&Request, u64)> =
            counts.iter().map(|(request, n)| (request, *n)).collect();
        // FGD ignores memory.
        let classes = counts.chunk_by(|a, b| (&a.0.gpus, a.0.cpus) == (&b.0.gpus, b.0.cpus));
        let (least_typical, typical_total) = typical(classes.map(tasks_of).collect());
        let mut lessons = Self::default();
        let mut fractions = vec![BTreeMap::<u16, f64>::new(); kinds.len()];
        let mut all_gpus = 0.0;
        for alike in counts.chunk_by(|a, b| a.0.gpus == b.0.gpus) {
            let want = Want::new(alike[0].0.gpus.clone(), kinds);
            let take = want.takes.iter().filter(|take| **take > 0).min().copied().unwrap_or(0);
            let gpus = f64::from(take) * f64::from(want.devices);
            let tasks = tasks_of(alike) as f64;
            all_gpus += gpus * tasks;
            for (request, count) in alike.iter().filter(|_| gpus > 0.0) {
                lessons.cpus.add(request.cpus.map(|cpus| cpus.0), gpus, *count);
                lessons.memory.add(request.memory.map(|memory| memory.0), gpus, *count);
            }
            for (of_kind, &take) in fractions.iter_mut().zip(&want.takes) {
                if take > 0 && take < WHOLE {
                    *of_kind.entry(take).or_default() += tasks;
                }
            }
            if gpus > 0.0 && want.takes.contains(&0) {
                lessons.choosy.push((want.clone(), gpus * tasks));
            }
            let classes = alike.chunk_by(|a, b| a.0.cpus == b.0.cpus);
            let common = classes.filter(|class| tasks_of(class) >= least_typical).map(|class| {
                (class[0].0.cpus.unwrap_or_default(), tasks_of(class) as f64 / typical_total)
            });
            lessons
                .typical
                .extend(Some((want, Vec::from_iter(common))).filter(|(_, list)| !list.is_empty()));
        }
        let all_gpus = all_gpus.max(1.0);
        for (_, part) in &mut lessons.choosy {
            *part /= all_gpus;
        }
        for appetite in [&mut lessons.cpus, &mut lessons.memory] {
            *appetite = Appetite {
                stated: appetite.stated / all_gpus,
                unstated: appetite.unstated / all_gpus,
            };
        }
        lessons.slivers = fractions.iter().map(slivers).collect();
        lessons
    }

    pub fn sliver(&self, kind: usize, free: u16) -> f64 {
        self.slivers.get(kind).map_or(0.0, |table| table[usize::from(free)])
    }

    /// How many thousandths of a GPU these CPUs and this memory could keep busy.
    pub fn feeds(&self, machine: &Machine, cpus: Cpus, memory: Bytes) -> f64 {
        let gpus = f64::from(WHOLE) * machine.idle.gpus.len().max(1) as f64;
        let fed = |free: u64, appetite: Appetite, all: u64| match appetite.stated
            + appetite.unstated * all as f64 / gpus
        {
            0.0 => f64::INFINITY,
            each => free as f64 / each,
        };
        fed(cpus.0, self.cpus, machine.idle.cpus.0).min(fed(
            memory.0,
            self.memory,
            machine.idle.memory.0,
        ))
    }

    /// For each kind, from 0 to 1: how much of what is free of it the choosy requests will need,
    /// by the time that the cluster is full.
    pub fn scarcity(&self, fleet: &Fleet) -> Vec<f64> {
        let mut scarcity = vec![0.0; fleet.kinds.len()];
        let all: i64 = fleet.untouched.iter().sum();
        for (want, part) in &self.choosy {
            let kinds = || (0..want.takes.len()).filter(|&kind| want.takes[kind] > 0);
            let suitable: i64 = kinds().map(|kind| fleet.untouched[kind]).sum();
            for kind in kinds().filter(|_| suitable > 0) {
                scarcity[kind] = (scarcity[kind] + part * all as f64 / suitable as f64).min(1.0);
            }
        }
        scarcity
    }
}

impl Appetite {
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
    let least = last.copied().unwrap_or(0);
    (least, counts.iter().filter(|count| **count >= least).sum::<u64>() as f64)
}

/// What is left either stays unused, or takes a fraction and leaves a smaller rest. An untouched
/// GPU is no sliver.
fn slivers(fractions: &BTreeMap<u16, f64>) -> Vec<f64> {
    let all: f64 = fractions.values().sum();
    let mut unused = vec![0.0; usize::from(WHOLE) + 1];
    for free in 1..WHOLE {
        let mut fitting = 0.0;
        let mut left_then = 0.0;
        for (take, count) in fractions.range(..=free) {
            fitting += count;
            left_then += count * unused[usize::from(free - take)];
        }
        let none_comes =
            if fitting > 0.0 { (1.0 - fitting / all).powi(FRACTIONS_AWAITED) } else { 1.0 };
        unused[usize::from(free)] =
            none_comes * f64::from(free) + (1.0 - none_comes) * left_then / fitting.max(1.0);
    }
    unused
}
