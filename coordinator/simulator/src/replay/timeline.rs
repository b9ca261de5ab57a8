//! The future events of a simulation, in order of time.

use std::{cmp::Reverse, collections::BinaryHeap};

use remuda_common::base::time::Timestamp;

/// Events that are due at the same time come out in the order of their own `Ord`, so that a
/// simulation always gives the same result.
pub(crate) struct Timeline<Event>(BinaryHeap<Reverse<(Timestamp, Event)>>);

impl<Event: Ord> Timeline<Event> {
    pub fn new() -> Self {
        Self(BinaryHeap::new())
    }

    pub fn add(&mut self, time: Timestamp, event: Event) {
        self.0.push(Reverse((time, event)));
    }

    pub fn next_time(&self) -> Option<Timestamp> {
        self.0.peek().map(|Reverse((time, _))| *time)
    }

    /// Removes the next event, if it is due.
    pub fn pop_due(&mut self, now: Timestamp) -> Option<Event> {
        if self.next_time()? > now {
            return None;
        }
        self.0.pop().map(|Reverse((_, event))| event)
    }
}

/// The earliest of the times that are set.
pub(crate) fn earliest<const N: usize>(times: [Option<Timestamp>; N]) -> Option<Timestamp> {
    times.into_iter().flatten().min()
}
