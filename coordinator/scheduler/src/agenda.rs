//! Things in the order of a time that each is filed under.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::base::time::Timestamp;

#[derive(Clone)]
pub(crate) struct Agenda<K> {
    order: BTreeSet<(Timestamp, K)>,
    filed: BTreeMap<K, Timestamp>,
}

impl<K> Default for Agenda<K> {
    fn default() -> Self {
        Self { order: BTreeSet::new(), filed: BTreeMap::new() }
    }
}

impl<K: Ord + Copy> Agenda<K> {
    /// Files it afresh, or with no time drops it.
    pub fn set(&mut self, key: K, at: Option<Timestamp>) {
        if let Some(before) = self.filed.remove(&key) {
            self.order.remove(&(before, key));
        }
        self.filed.extend(at.map(|at| (key, at)));
        self.order.extend(at.map(|at| (at, key)));
    }

    pub fn len(&self) -> usize {
        self.filed.len()
    }

    pub fn next(&self) -> Option<Timestamp> {
        self.order.first().map(|(at, _)| *at)
    }

    pub fn take_due(&mut self, now: Timestamp) -> Option<K> {
        let (_, key) = *self.order.first().filter(|(at, _)| *at <= now)?;
        self.set(key, None);
        Some(key)
    }

    pub fn in_order(&self) -> impl Iterator<Item = (Timestamp, K)> {
        self.order.iter().copied()
    }
}
