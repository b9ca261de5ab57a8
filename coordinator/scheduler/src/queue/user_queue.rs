//! The jobs of one queue, in order.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use crate::queue::{entry::QueueEntry, priority::SortKey, shape_class::ShapeClassId};

/// The listed jobs that have one [`QueueKey`].
#[derive(Default, Clone)]
pub(crate) struct UserQueue {
    all: BTreeSet<(ShapeClassId, SortKey)>,
    /// The first job of each shape class.
    heads: BTreeMap<SortKey, ShapeClassId>,
    /// How many jobs have each priority.
    priorities: BTreeMap<i32, usize>,
}

impl UserQueue {
    fn head_of(&self, shape_class: ShapeClassId) -> Option<SortKey> {
        self.all
            .range((shape_class, SortKey::FIRST)..)
            .next()
            .filter(|(class, _)| *class == shape_class)
            .map(|(_, sort_key)| *sort_key)
    }

    pub(super) fn set_listed(&mut self, entry: &QueueEntry, is_listed: bool) {
        let member = (entry.shape_class, entry.priority.sort_key);
        let priority = entry.priority.base;
        if let Some(head) = self.head_of(entry.shape_class) {
            self.heads.remove(&head);
        }
        let count = self.priorities.entry(priority).or_default();
        if is_listed {
            *count += usize::from(self.all.insert(member));
        } else {
            *count -= usize::from(self.all.remove(&member));
        }
        if *count == 0 {
            self.priorities.remove(&priority);
        }
        self.heads.extend(self.head_of(entry.shape_class).map(|head| (head, entry.shape_class)));
    }

    /// The first job of each shape class, in order, starting at `from`.
    pub fn heads(&self, from: Bound<SortKey>) -> impl Iterator<Item = (SortKey, ShapeClassId)> {
        self.heads
            .range((from, Bound::Unbounded))
            .map(|(sort_key, shape_class)| (*sort_key, *shape_class))
    }

    pub fn count_before(&self, sort_key: SortKey) -> usize {
        self.all.iter().filter(|(_, other)| *other < sort_key).count()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[cfg(test)]
    pub(super) fn outline(&self) -> (Vec<SortKey>, BTreeMap<i32, usize>) {
        (self.heads.keys().copied().collect(), self.priorities.clone())
    }

    pub fn first(&self) -> Option<(SortKey, ShapeClassId)> {
        self.heads(Bound::Unbounded).next()
    }

    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.keys().next().copied()
    }
}
