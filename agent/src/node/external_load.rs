//! How much of the CPUs and memory is taken by processes that remuda did not start. No I/O.

use std::collections::VecDeque;

use remuda_common::base::{
    time::Timestamp,
    units::{Bytes, Cpus, Seconds},
};

use crate::base::Capacity;

/// A load counts only if it lasts through this many sampling intervals.
const WINDOW_INTERVALS: u64 = 4;

/// The lasting external load. Each change of it is journalled, so it moves in coarse steps.
pub struct ExternalLoad {
    offered: Capacity,
    window: Seconds,
    samples: VecDeque<(Timestamp, Capacity)>,
    load: Capacity,
}

/// Rounds a measurement down to a step, but keeps the current value while the two are close.
fn with_hysteresis(current: u64, measured: u64, step: u64) -> u64 {
    let step = step.max(1);
    if measured >= current + step || measured + step / 2 < current {
        measured / step * step
    } else {
        current
    }
}

impl ExternalLoad {
    pub fn new(offered: Capacity, sampling_interval: Seconds) -> Self {
        Self {
            offered,
            window: sampling_interval.share(WINDOW_INTERVALS, 1),
            samples: VecDeque::new(),
            load: Capacity::default(),
        }
    }

    /// Takes a sample of what is in use beyond the tasks and the reserve, and returns what to subtract
    /// from the node's offer.
    pub fn add(&mut self, now: Timestamp, sample: Capacity) -> Capacity {
        self.samples.push_back((now, sample));
        let is_old = |sample: &(Timestamp, Capacity)| sample.0 + self.window <= now;
        // One old sample stays, to show that the samples span the whole window.
        while self.samples.get(1).is_some_and(is_old) {
            self.samples.pop_front();
        }
        if !self.samples.front().is_some_and(is_old) {
            return self.load;
        }
        let mut min = sample;
        for (_, earlier) in &self.samples {
            min.cpus = min.cpus.min(earlier.cpus);
            min.memory = min.memory.min(earlier.memory);
        }
        let cpu_step = Cpus::whole((self.offered.cpus.0 / Cpus::whole(16).0).max(1));
        let memory_step = self.offered.memory.0 / 32;
        let cpus = Cpus(with_hysteresis(self.load.cpus.0, min.cpus.0, cpu_step.0));
        let memory = Bytes(with_hysteresis(self.load.memory.0, min.memory.0, memory_step));
        self.load = Capacity {
            // CPUs can be shared when they are short, so one is always left for jobs.
            cpus: cpus.min(self.offered.cpus - Cpus::whole(1)),
            memory: memory.min(self.offered.memory),
        };
        self.load
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_use_counts_and_noise_changes_nothing() {
        let amount = |cpus, gib| Capacity { cpus: Cpus(cpus), memory: Bytes::gib(gib) };
        let mut load = ExternalLoad::new(amount(16_000, 64), Seconds(15));
        let mut times = (0..).map(|step| Timestamp::from_millis(step * 15_000));
        let mut add = |cpus, gib| load.add(times.next().unwrap(), amount(cpus, gib));
        let none = Capacity::default();
        let some = amount(4000, 20);
        assert_eq!(
            [add(0, 0), add(4100, 21), add(4100, 21), add(4100, 21), add(4100, 21)],
            [none; 5]
        );
        assert_eq!([add(4100, 21), add(3900, 20), add(4800, 21)], [some; 3]);
        assert_eq!(add(0, 0), none);
    }
}
