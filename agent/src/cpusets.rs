//! Which CPUs each task is kept on, so that `nproc` and thread pools see as many as it was given.

use std::{collections::BTreeMap, fs, io, sync::Mutex};

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use remuda_common::{
    ids::{AttemptId, GpuUuid},
    units::Cpus,
};
use remuda_link::lock;
use serde::{Deserialize, Serialize};

use crate::{
    gpus::Probe,
    store::{AttemptFolder, Store, if_present},
};

const FILE: &str = "cpuset";
/// One CPU, in the thousandths that tasks ask for.
const WHOLE: u64 = 1000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Pinning {
    pub cpus: Vec<u32>,
    /// The task's part of each of those.
    share: u64,
}

impl Pinning {
    /// For an agent that restarts. This blocks.
    pub fn save(&self, folder: &AttemptFolder) -> io::Result<()> {
        fs::write(folder.scratch(FILE), serde_json::to_vec(self)?)
    }
}

pub(crate) struct CpuSets {
    /// In the order in which equally good ones are taken.
    usable: Vec<u32>,
    pinnings: Mutex<BTreeMap<AttemptId, Pinning>>,
}

/// The CPUs nearest to these GPUs.
pub(crate) fn near(gpus: &[GpuUuid], probe: &Probe) -> Vec<u32> {
    let readings = gpus.iter().filter_map(|gpu| probe.reading(gpu));
    let ranges = readings.flat_map(|reading| &reading.gpu.topology.near_cpus);
    ranges.flat_map(|[first, last]| *first..=*last).collect()
}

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
    let mut cpus = usable.to_vec();
    cpus.sort_by_cached_key(|cpu| {
        let load = loads.get(cpu).copied().unwrap_or(0) + share;
        let overload = load.saturating_sub(WHOLE);
        let left_over = WHOLE.saturating_sub(load);
        (overload, !near.contains(cpu), left_over)
    });
    cpus.truncate(count as usize);
    cpus.sort_unstable();
    Some(Pinning { cpus, share })
}

impl CpuSets {
    /// This blocks.
    pub fn open(store: &Store) -> io::Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let is_allowed = |cpu: &usize| allowed.is_set(*cpu) == Ok(true);
        let mut usable =
            Vec::from_iter((0..CpuSet::count()).filter(is_allowed).map(|cpu| cpu as u32));
        // Several agents on one machine would otherwise all fill its first CPU.
        let start = crc32fast::hash(store.boot.as_bytes()) as usize % usable.len().max(1);
        usable.rotate_left(start);

        let mut pinnings = BTreeMap::new();
        for id in store.attempts()? {
            let saved = if_present(fs::read(store.attempt(id).scratch(FILE)))?;
            // A crash may have cut the file short. The task then only shares its CPUs.
            if let Some(Ok(pinning)) = saved.map(|json| serde_json::from_slice(&json)) {
                pinnings.insert(id, pinning);
            }
        }
        Ok(Self { usable, pinnings: Mutex::new(pinnings) })
    }

    /// None for a task that has as many CPUs as there are.
    pub fn assign(&self, id: AttemptId, granted: Cpus, near: &[u32]) -> Option<Pinning> {
        let mut pinnings = lock(&self.pinnings);
        pinnings.remove(&id);
        let mut loads = BTreeMap::new();
        for pinning in pinnings.values() {
            for cpu in &pinning.cpus {
                *loads.entry(*cpu).or_default() += pinning.share;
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
        let sets = CpuSets { usable: Vec::from_iter(0..8), pinnings: Mutex::default() };
        let id = |job: u32| format!("{job}-0-1").parse().unwrap();
        let assign =
            |job, cpus, near: &[u32]| sets.assign(id(job), Cpus(cpus), near).map(|it| it.cpus);
        assert_eq!(assign(1, 3000, &[4, 5, 6, 7]).unwrap(), [4, 5, 6]);
        assert_eq!(assign(2, 2000, &[4, 5, 6, 7]).unwrap(), [0, 7]);
        assert_eq!(assign(3, 250, &[]).unwrap(), [1]);
        assert_eq!(assign(4, 500, &[]).unwrap(), [1]);
        assert_eq!(assign(5, 1500, &[]).unwrap(), [2, 3]);
        sets.release(id(1));
        assert_eq!(assign(6, 3000, &[]).unwrap(), [4, 5, 6]);
        assert_eq!(assign(7, 8000, &[]), None);
    }
}
