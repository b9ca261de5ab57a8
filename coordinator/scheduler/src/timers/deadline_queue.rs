//! A queue of keys, ordered by a time that can be changed.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::base::time::Timestamp;

/// Holds at most one deadline for each key. Keys with equal deadlines come out in key order.
#[derive(Clone)]
pub(crate) struct DeadlineQueue<K> {
    order: BTreeSet<(Timestamp, K)>,
    deadlines: BTreeMap<K, Timestamp>,
}

impl<K> Default for DeadlineQueue<K> {
    fn default() -> Self {
        Self { order: BTreeSet::new(), deadlines: BTreeMap::new() }
    }
}

impl<K: Ord + Copy> DeadlineQueue<K> {
    /// Sets the key's deadline, or removes the key if `at` is `None`.
    pub fn set(&mut self, key: K, at: Option<Timestamp>) {
        if let Some(before) = self.deadlines.remove(&key) {
            self.order.remove(&(before, key));
        }
        if let Some(at) = at {
            self.deadlines.insert(key, at);
            self.order.insert((at, key));
        }
    }

    pub fn len(&self) -> usize {
        self.deadlines.len()
    }

    /// The earliest deadline.
    pub fn next(&self) -> Option<Timestamp> {
        self.order.first().map(|(at, _)| *at)
    }

    /// Removes and returns the earliest key, if its deadline has come.
    pub fn take_due(&mut self, now: Timestamp) -> Option<K> {
        let (_, key) = *self.order.first().filter(|(at, _)| *at <= now)?;
        self.set(key, None);
        Some(key)
    }

    pub fn in_order(&self) -> impl Iterator<Item = (Timestamp, K)> {
        self.order.iter().copied()
    }
}
