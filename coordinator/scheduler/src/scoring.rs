//! What it costs to put a task on a node, under each placement policy. The lowest cost wins, and
//! of equal costs the first node.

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
    fleet::{Device, Fleet, Machine, NodeIndex, Room, Seat, WHOLE},
    mix::Lessons,
    topology::Link,
    want::Want,
};

/// Outside load counts in steps of so many percent, so that noise does not undo packing.
pub(crate) const LOAD_STEP: u8 = 25;
/// Above this, a learnt score is as good as neutral.
pub const TRUSTED_ABOVE: Points = Points(-250);
/// Waste counts in hundredths of a GPU. Finer differences are noise, and the tighter fit wins.
const WASTE_STEP: f64 = 10.0;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    /// A sub-pool is for when the job's own is full.
    is_spilled: bool,
    /// A task that is packed by its measured use shares a GPU only if it must, and one that states no
    /// memory takes a MIG slice only then.
    is_crowded: bool,
    /// Whole points lost for failed starts, outside load, and pulls and transfers in flight.
    handicap: u8,
    link: Link,
    /// In order of weight: the policy's main measure, what is cached, its other two, and the score.
    ranks: [i64; 5],
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = if self.is_spilled { "in a sub-pool, " } else { "" };
        write!(f, "{pool}handicap {}, cost {:?}", self.handicap, self.ranks)
    }
}

/// What one job likes in a node, besides room.
#[derive(Default)]
pub(crate) struct Taste {
    pub cacheable: BTreeSet<Fingerprint>,
    pub for_each_cached: Points,
    /// With this, nodes are drawn by weight.
    pub lot: Option<u64>,
}

/// The lowest of these over all nodes is each node's in proportion to its weight.
fn draw(lot: u64, machine: &Machine, room: &Room, score: Points) -> i64 {
    let mut hasher = DefaultHasher::new();
    (lot, machine.name.as_str(), room.tasks).hash(&mut hasher);
    let chance = (hasher.finish() as f64 + 1.0) / (u64::MAX as f64);
    (-chance.ln() / score.weight() * 1e9) as i64
}

pub(crate) struct Scorer<'a> {
    /// Without one, the first place that fits.
    placement: Option<Placement>,
    pub fleet: &'a Fleet,
    lessons: &'a Lessons,
    scarcity: Vec<f64>,
    pub taste: Taste,
    /// The GPUs of the seat last priced, best first.
    chosen: Vec<usize>,
    after: Vec<Device>,
}

fn distrust(machine: &Machine) -> u8 {
    match machine.score.learnt {
        learnt if learnt > TRUSTED_ABOVE => 0,
        learnt => learnt.0.unsigned_abs().div_ceil(1000) as u8,
    }
}

/// The node before and after one more task.
struct Change<'a> {
    machine: &'a Machine,
    room: &'a Room,
    gpus: &'a [Device],
    cpus: Cpus,
    memory: Bytes,
}

impl<'a> Scorer<'a> {
    pub fn new(placement: Option<Placement>, fleet: &'a Fleet, lessons: &'a Lessons) -> Self {
        let scarcity = lessons.scarcity(fleet);
        Self {
            placement,
            fleet,
            lessons,
            scarcity,
            taste: Taste::default(),
            chosen: Vec::new(),
            after: Vec::new(),
        }
    }

    #[must_use]
    pub fn first_fit(&self) -> Self {
        Self::new(None, self.fleet, self.lessons)
    }

    /// The room must have a slot.
    pub fn seat(&mut self, role: usize, want: &Want, node: NodeIndex, room: &Room) -> Seat {
        let machine = &self.fleet.machines[node];
        self.cost(want, machine, room);
        let mut gpus = self.chosen.clone();
        gpus.sort_unstable();
        let share = gpus.first().map_or(0, |&gpu| want.takes[room.gpus[gpu].kind]);
        let (cpus, memory) = want.size(machine);
        if want.scope.whole_machines {
            let gpus: Vec<_> =
                (0..room.gpus.len()).filter(|&gpu| room.gpus[gpu].free == WHOLE).collect();
            return Seat {
                role,
                node,
                share: if gpus.is_empty() { 0 } else { WHOLE },
                gpus,
                cpus,
                memory,
            };
        }
        Seat { role, node, gpus, share, cpus, memory }
    }

    /// The room must have a slot.
    pub fn cost(&mut self, want: &Want, machine: &Machine, room: &Room) -> Cost {
        let before = self.measure(machine, &room.gpus, room.cpus, room.memory);
        let mut chosen = std::mem::take(&mut self.chosen);
        chosen.clear();
        chosen.extend((0..room.gpus.len()).filter(|&gpu| want.take_of(&room.gpus[gpu]).is_some()));
        let cost = if want.devices == 1 {
            let mut best: Option<((Cost, i32), usize)> = None;
            for (position, &gpu) in chosen.iter().enumerate() {
                let device = room.gpus[gpu];
                if chosen[..position].iter().all(|&earlier| room.gpus[earlier] != device) {
                    let sign = if self.placement == Some(Placement::Spread) { -1 } else { 1 };
                    let rank = (
                        self.price(want, machine, room, &[gpu], before),
                        sign * i32::from(device.free),
                    );
                    best = best.filter(|(known, _)| *known <= rank).or(Some((rank, gpu)));
                }
            }
            let gpu = best.map(|(_, gpu)| {
                let alike =
                    chosen.iter().copied().filter(|other| room.gpus[*other] == room.gpus[gpu]);
                machine
                    .links
                    .as_ref()
                    .and_then(|links| links.loneliest(alike, &chosen))
                    .unwrap_or(gpu)
            });
            chosen.clear();
            chosen.extend(gpu);
            best.map(|((cost, _), _)| cost).unwrap_or_default()
        } else {
            let order = |&gpu: &usize| {
                let Device { busy, kind, .. } = room.gpus[gpu];
                (busy / LOAD_STEP, (self.scarcity[kind] * 100.0) as u8, kind)
            };
            chosen.sort_by_key(order);
            let count = want.devices as usize;
            let link = match &machine.links {
                _ if count == 0 || self.placement.is_none() => Link::default(),
                Some(links) => {
                    // A GPU that is under suspicion is left out if it can be.
                    let sound = chosen.iter().filter(|gpu| room.gpus[**gpu].busy < u8::MAX).count();
                    chosen.truncate(sound.max(count));
                    links.keep_closest(&mut chosen, count)
                }
                None => Link::Far,
            };
            chosen.truncate(count);
            Cost { link, ..self.price(want, machine, room, &chosen, before) }
        };
        self.chosen = chosen;
        cost
    }

    fn price(
        &mut self,
        want: &Want,
        machine: &Machine,
        room: &Room,
        gpus: &[usize],
        before: f64,
    ) -> Cost {
        let mut after = std::mem::take(&mut self.after);
        after.clone_from(&room.gpus);
        for &gpu in gpus.iter() {
            after[gpu].free -= want.takes[after[gpu].kind];
        }
        let (cpus, memory) = want.size(machine);
        let change = Change {
            machine,
            room,
            gpus: &after,
            cpus: room.cpus - cpus,
            memory: room.memory - memory,
        };
        let busiest = gpus.iter().map(|&gpu| room.gpus[gpu].busy).max().unwrap_or(0);
        let cost = match self.placement {
            None => Cost::default(),
            Some(_) if want.scope.whole_machines => Cost {
                ranks: [machine.size.gpus.0, machine.size.cpus.0, 0, 0, 0].map(u64::cast_signed),
                handicap: distrust(machine),
                ..Cost::default()
            },
            Some(placement) => Cost {
                is_spilled: want.scope.sub_pools > 0 && machine.pool != want.scope.pool,
                is_crowded: gpus.iter().any(|&gpu| {
                    (want.demand.prefers_empty_gpu && room.gpus[gpu].free < WHOLE)
                        || (want.demand.gpu_memory.is_none()
                            && machine.inventory.gpus[gpu].slice_of.is_some())
                }),
                ..self.weigh(
                    placement,
                    &change,
                    self.by_policy(placement, &change, before),
                    busiest,
                )
            },
        };
        self.after = after;
        cost
    }

    fn weigh(
        &self,
        placement: Placement,
        change: &Change<'_>,
        [fit, second, third]: [i64; 3],
        busiest: u8,
    ) -> Cost {
        let machine = change.machine;
        let cached = self.taste.for_each_cached.times(machine.has_of(&self.taste.cacheable).into());
        let score = machine.score.total();
        let on_gpus = busiest / LOAD_STEP;
        let Some(lot) = self.taste.lot else {
            // Starts are brief, and counting them here would scatter a burst of small jobs.
            let ScoreParts { load, pulls, transfers, .. } = machine.score;
            let busy =
                [load, pulls + transfers].map(|points| (-points.0 / 1000).clamp(0, 50) as u8);
            let handicap = distrust(machine) + busy[0] + busy[1] + on_gpus;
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
            ranks: [draw(lot, machine, change.room, score + cached + of_task), 0, 0, 0, 0],
            ..Cost::default()
        }
    }

    fn by_policy(&self, placement: Placement, change: &Change<'_>, before: f64) -> [i64; 3] {
        let Change { machine, room, gpus, cpus, memory } = *change;
        let gpus_left: i64 = gpus.iter().map(|gpu| i64::from(gpu.free)).sum();
        let growth = self.measure(machine, gpus, cpus, memory) - before;
        match placement {
            Placement::LeastWaste => {
                let taken = room.gpus.iter().zip(gpus);
                let scarce: f64 = taken
                    .map(|(was, is)| f64::from(was.free - is.free) * self.scarcity[is.kind])
                    .sum();
                [((growth + scarce) / WASTE_STEP).round() as i64, gpus_left, cpus.0.cast_signed()]
            }
            Placement::Spread => [-gpus_left, -cpus.0.cast_signed(), 0],
            // These two are whole points out of 100, as published. Their ties pack the first nodes.
            Placement::BestFit => {
                let largest = self.fleet.largest;
                let left = cpus.0 as f64 / largest.cpus.0.max(1) as f64
                    + gpus_left as f64 / (f64::from(WHOLE) * largest.gpus.max(1) as f64);
                [-((100.0 - 50.0 * left) as i64), 0, 0]
            }
            Placement::Fgd => [-((100.0 / (1.0 + (growth / f64::from(WHOLE)).exp())) as i64), 0, 0],
        }
    }

    /// Thousandths of a GPU that are free here and will probably go unused.
    fn measure(&self, machine: &Machine, gpus: &[Device], cpus: Cpus, memory: Bytes) -> f64 {
        let free: f64 = gpus.iter().map(|gpu| f64::from(gpu.free)).sum();
        match self.placement {
            Some(Placement::LeastWaste) => {
                let slivers: f64 =
                    gpus.iter().map(|gpu| self.lessons.sliver(gpu.kind, gpu.free)).sum();
                let starved = free - slivers - self.lessons.feeds(machine, cpus, memory);
                slivers + starved.max(0.0)
            }
            Some(Placement::Fgd) => free - self.usable_by_typical(gpus, cpus),
            _ => 0.0,
        }
    }

    fn usable_by_typical(&self, gpus: &[Device], cpus: Cpus) -> f64 {
        let usable = self.lessons.typical.iter().map(|(want, sizes)| {
            let suitable = gpus
                .iter()
                .filter(|gpu| gpu.kind < want.takes.len() && want.take_of(gpu).is_some());
            let (count, free) =
                suitable.fold((0, 0), |(count, free), gpu| (count + 1, free + u32::from(gpu.free)));
            let fitting = sizes
                .iter()
                .take_while(|(wanted, _)| count >= want.devices.max(1) && *wanted <= cpus);
            f64::from(free) * fitting.map(|(_, part)| part).sum::<f64>()
        });
        usable.sum()
    }
}
