//! How much of the CPUs and memory is taken by what remuda did not start. No I/O.

use std::collections::VecDeque;

use remuda_common::base::{
    time::Timestamp,
    units::{Bytes, Cpus, Seconds},
};

/// Only what is taken all through so many of the usual sampling intervals counts.
const INTERVALS: u64 = 4;

/// Each change is journalled, so the figures move in steps.
pub(crate) struct Outside {
    capacity: (Cpus, Bytes),
    window: Seconds,
    samples: VecDeque<(Timestamp, Cpus, Bytes)>,
    taken: (Cpus, Bytes),
}

fn in_steps(known: u64, measured: u64, step: u64) -> u64 {
    let step = step.max(1);
    if measured >= known + step || measured + step / 2 < known {
        measured / step * step
    } else {
        known
    }
}

impl Outside {
    pub fn new(capacity: (Cpus, Bytes), usage_every: Seconds) -> Self {
        Self {
            capacity,
            window: usage_every.share(INTERVALS, 1),
            samples: VecDeque::new(),
            taken: Default::default(),
        }
    }

    /// Takes what is in use beyond the tasks and the host's reserve, and gives what to subtract.
    pub fn add(&mut self, now: Timestamp, cpus: Cpus, memory: Bytes) -> (Cpus, Bytes) {
        self.samples.push_back((now, cpus, memory));
        let is_old = |sample: Option<&(Timestamp, Cpus, Bytes)>| {
            sample.is_some_and(|(at, ..)| *at + self.window <= now)
        };
        while is_old(self.samples.get(1)) {
            self.samples.pop_front();
        }
        if is_old(self.samples.front()) {
            let least = self.samples.iter().fold((cpus, memory), |least, (_, cpus, memory)| {
                (least.0.min(*cpus), least.1.min(*memory))
            });
            let (all_cpus, all_memory) = self.capacity;
            let cpu_step = Cpus::whole((all_cpus.0 / 16_000).max(1));
            // CPUs can be shared in a pinch, so one is always left.
            self.taken = (
                Cpus(in_steps(self.taken.0.0, least.0.0, cpu_step.0))
                    .min(all_cpus - Cpus::whole(1)),
                Bytes(in_steps(self.taken.1.0, least.1.0, all_memory.0 / 32)).min(all_memory),
            );
        }
        self.taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_use_counts_and_noise_changes_nothing() {
        let mut outside = Outside::new((Cpus::whole(16), Bytes::gib(64)), Seconds(15));
        let mut times = (0..).map(|step| Timestamp::from_millis(step * 15_000));
        let mut add = |cpus, gib| outside.add(times.next().unwrap(), Cpus(cpus), Bytes::gib(gib));
        let none = Default::default();
        let some = (Cpus::whole(4), Bytes::gib(20));
        assert_eq!(
            [add(0, 0), add(4100, 21), add(4100, 21), add(4100, 21), add(4100, 21)],
            [none; 5]
        );
        assert_eq!([add(4100, 21), add(3900, 20), add(4800, 21)], [some; 3]);
        assert_eq!(add(0, 0), none);
    }
}
