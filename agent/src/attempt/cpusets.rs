//! Pins each task to some CPUs, so that `nproc` and thread pools see as many as it was given.

use std::{cmp::Reverse, collections::BTreeMap, fs, io, sync::Mutex};

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use remuda_client::{files::if_present, lock};
use remuda_common::base::{
    ids::{AttemptId, GpuUuid},
    units::Cpus,
};
use serde::{Deserialize, Serialize};

use crate::{
    gpu::Probe,
    state_dir::{AttemptDirectory, StateDir},
};

const FILE: &str = "cpuset";
/// One CPU, in the thousandths that tasks ask for.
const WHOLE: u64 = 1000;

/// The CPUs of one task.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pinning {
    /// The task's part of each CPU, in thousandths.
    shares: BTreeMap<u32, u64>,
}

impl Pinning {
    pub fn cpus(&self) -> Vec<u32> {
        self.shares.keys().copied().collect()
    }

    /// Saves the pinning for an agent that restarts. This blocks.
    pub fn save(&self, directory: &AttemptDirectory) -> io::Result<()> {
        fs::write(directory.scratch(FILE), serde_json::to_vec(self)?)
    }
}

/// The pinnings of all tasks on the node.
pub struct CpuSets {
    /// The CPUs that the agent may use, in the order in which equally good ones are taken.
    usable: Vec<u32>,
    pinnings: Mutex<BTreeMap<AttemptId, Pinning>>,
}

/// The CPUs nearest to these GPUs.
pub fn near(gpus: &[GpuUuid], probe: &Probe) -> Vec<u32> {
    let readings = gpus.iter().filter_map(|gpu| probe.reading(gpu));
    let ranges = readings.flat_map(|reading| &reading.gpu.topology.near_cpus);
    ranges.flat_map(|[first, last]| *first..=*last).collect()
}

/// Chooses a task's CPUs, given the load on each. Returns `None` if the task needs them all.
/// Fractions are packed together, which leaves whole CPUs for the tasks that need them.
fn choose(
    usable: &[u32],
    loads: &BTreeMap<u32, u64>,
    granted: Cpus,
    near: &[u32],
) -> Option<Pinning> {
    let count = granted.0.div_ceil(WHOLE).max(1);
    if count >= usable.len() as u64 {
        return None;
    }
    let share = granted.0 / count;
    let free = |cpu: &u32| WHOLE.saturating_sub(loads.get(cpu).copied().unwrap_or(0));
    let mut cpus = usable.to_vec();
    cpus.sort_by_cached_key(|cpu| {
        let load = loads.get(cpu).copied().unwrap_or(0) + share;
        let overload = load.saturating_sub(WHOLE);
        let left_over = WHOLE.saturating_sub(load);
        (overload, !near.contains(cpu), left_over)
    });
    let best = &cpus[..count as usize];
    // A node can be overbooked, because a fake one offers more CPUs than it has.
    let is_overbooked = cpus.iter().map(free).sum::<u64>() < granted.0;
    if is_overbooked || best.iter().all(|cpu| free(cpu) >= share) {
        return Some(Pinning { shares: best.iter().map(|cpu| (*cpu, share)).collect() });
    }
    // What is free is scattered, so the task takes more CPUs rather than less time than it was given.
    cpus.sort_by_key(|cpu| Reverse(free(cpu)));
    let mut wanted = granted.0;
    let mut shares = BTreeMap::new();
    for cpu in cpus {
        let taken = free(&cpu).min(wanted);
        if taken > 0 {
            shares.insert(cpu, taken);
        }
        wanted -= taken;
    }
    Some(Pinning { shares })
}

impl CpuSets {
    /// Restores the pinnings that an earlier run of the agent has saved. This blocks.
    pub fn open(state_dir: &StateDir) -> io::Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let is_allowed = |cpu: &usize| allowed.is_set(*cpu) == Ok(true);
        let mut usable: Vec<_> =
            (0..CpuSet::count()).filter(is_allowed).map(|cpu| cpu as u32).collect();
        // Several agents on one machine would otherwise all fill its first CPU.
        let start = crc32fast::hash(state_dir.boot_id.as_bytes()) as usize % usable.len().max(1);
        usable.rotate_left(start);

        let mut pinnings = BTreeMap::new();
        for id in state_dir.attempts()? {
            let saved = if_present(fs::read(state_dir.attempt(id).scratch(FILE)))?;
            // A crash may have cut the file short. The task then only shares its CPUs.
            if let Some(Ok(pinning)) = saved.map(|json| serde_json::from_slice(&json)) {
                pinnings.insert(id, pinning);
            }
        }
        Ok(Self { usable, pinnings: Mutex::new(pinnings) })
    }

    /// Returns `None` for a task that has as many CPUs as there are, and so needs no pinning.
    pub fn assign(&self, id: AttemptId, granted: Cpus, near: &[u32]) -> Option<Pinning> {
        let mut pinnings = lock(&self.pinnings);
        pinnings.remove(&id);
        let mut loads = BTreeMap::new();
        for pinning in pinnings.values() {
            for (cpu, share) in &pinning.shares {
                *loads.entry(*cpu).or_default() += share;
            }
        }
        let pinning = choose(&self.usable, &loads, granted, near)?;
        pinnings.insert(id, pinning.clone());
        Some(pinning)
    }

    pub fn release(&self, id: AttemptId) {
        lock(&self.pinnings).remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_get_cpus_of_their_own_near_their_gpus_and_fractions_share_one() {
        let sets = CpuSets { usable: (0..8).collect(), pinnings: Mutex::default() };
        let id = |job: u32| format!("{job}-0-1").parse().unwrap();
        let assign = |job, cpus, near: &[u32]| {
            sets.assign(id(job), Cpus(cpus), near).map(|pinning| pinning.cpus())
        };
        assert_eq!(assign(1, 3000, &[4, 5, 6, 7]).unwrap(), [4, 5, 6]);
        assert_eq!(assign(2, 2000, &[4, 5, 6, 7]).unwrap(), [0, 7]);
        assert_eq!(assign(3, 250, &[]).unwrap(), [1]);
        assert_eq!(assign(4, 500, &[]).unwrap(), [1]);
        assert_eq!(assign(5, 1500, &[]).unwrap(), [2, 3]);
        sets.release(id(1));
        assert_eq!(assign(6, 3000, &[]).unwrap(), [4, 5, 6]);
        assert_eq!(assign(7, 8000, &[]), None);
        // A quarter of each of three CPUs is left.
        assert_eq!(assign(8, 600, &[]).unwrap(), [1, 2, 3]);
    }
}
