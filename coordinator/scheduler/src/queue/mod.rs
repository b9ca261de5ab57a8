//! The waiting jobs.
//!
//! Each job is in a user queue, which says when its turn comes, and in a shape class, which says
//! where it fits. Of a queue's jobs in one shape class, only the first is ever tried, and only on
//! the nodes that have gained room since that class was last tried. So the cost of a pass grows
//! with users, shapes and changes, and not with jobs or nodes.

pub(crate) mod entry;
pub(crate) mod priority;
pub(crate) mod shape_class;
pub(crate) mod user_queue;

use std::{collections::BTreeMap, sync::Arc};

use remuda_common::{base::ids::JobId, node::resources::Resources};

use crate::{
    invariant::{Checked, InvariantError},
    nodes::{
        free_resources::{FreeResources, NodePosition},
        index::NodeIndex,
    },
    placement::{Placer, shape::Shape},
    queue::{
        entry::{BypassMask, QueueEntry, QueueKey},
        shape_class::{ShapeClass, ShapeClassId},
        user_queue::UserQueue,
    },
};

/// The part that holds the waiting jobs.
#[derive(Default, Clone)]
pub(crate) struct Queue {
    entries: BTreeMap<JobId, QueueEntry>,
    user_queues: BTreeMap<QueueKey, UserQueue>,
    classes: Vec<Option<Box<ShapeClass>>>,
    unused_ids: Vec<ShapeClassId>,
    by_shape: BTreeMap<Arc<Shape>, ShapeClassId>,
    /// How many shape classes have a listed job.
    listed_classes: usize,
    /// A sweep is a stretch of time in which no room can appear. So a shape class that has failed
    /// in the current sweep is not tried again.
    sweep: u64,
    /// How many listed shape classes have failed in the current sweep.
    failed_classes: usize,
    /// Whether one of the failed classes must leave what nodes keep for their idle GPUs.
    has_yielded_to_gpus: bool,
}

impl Queue {
    /// Adds a job, or replaces its entry. This sets the entry's `shape_class`.
    pub fn insert(&mut self, entry: QueueEntry, shape: Shape, index: &NodeIndex) {
        // The job joins the new class first, so that a class that it stays in keeps its cache.
        let entry = QueueEntry { shape_class: self.join_class(shape, index), ..entry };
        self.remove(entry.job());
        self.set_listed(&entry, true);
        self.entries.insert(entry.job(), entry);
    }

    pub fn remove(&mut self, job: JobId) {
        if let Some(entry) = self.entries.remove(&job) {
            self.set_listed(&entry, false);
            self.leave_class(entry.shape_class);
        }
    }

    fn join_class(&mut self, shape: Shape, index: &NodeIndex) -> ShapeClassId {
        let known = self.by_shape.get(&shape).copied();
        let id = known.or_else(|| self.unused_ids.pop()).unwrap_or(self.classes.len());
        if id == self.classes.len() {
            self.classes.push(None);
        }
        let class = self.classes[id].get_or_insert_with(|| {
            let shape = Arc::new(shape);
            self.by_shape.insert(shape.clone(), id);
            Box::new(ShapeClass::new(shape, index))
        });
        class.entries += 1;
        id
    }

    fn leave_class(&mut self, id: ShapeClassId) {
        if let Some(class) = &mut self.classes[id] {
            class.entries -= 1;
        }
        if let Some(class) = self.classes[id].take_if(|class| class.entries == 0) {
            self.by_shape.remove(&class.shape);
            self.unused_ids.push(id);
        }
    }

    fn set_listed(&mut self, entry: &QueueEntry, is_listed: bool) {
        if !entry.is_listed {
            return;
        }
        if let Some(class) = &mut self.classes[entry.shape_class] {
            self.listed_classes -= usize::from(class.listed > 0);
            class.listed = if is_listed { class.listed + 1 } else { class.listed - 1 };
            self.listed_classes += usize::from(class.listed > 0);
        }
        let user_queue = self.user_queues.entry(entry.queue).or_default();
        user_queue.set_listed(entry, is_listed);
        if user_queue.is_empty() {
            self.user_queues.remove(&entry.queue);
        }
    }

    pub fn entry(&self, job: JobId) -> Option<QueueEntry> {
        self.entries.get(&job).copied()
    }

    /// The job's entry, if the job gets turns.
    pub fn listed_entry(&self, job: JobId) -> Option<QueueEntry> {
        self.entry(job).filter(|entry| entry.is_listed)
    }

    /// Every entry, in the order of the jobs' ids.
    pub fn entries(&self) -> impl Iterator<Item = QueueEntry> {
        self.entries.values().copied()
    }

    /// The queues that have a listed job.
    pub fn user_queues(&self) -> &BTreeMap<QueueKey, UserQueue> {
        &self.user_queues
    }

    pub fn listed_class_count(&self) -> usize {
        self.listed_classes
    }

    /// Whether a job of a lower priority waits in the same queue.
    pub fn has_lower_priority_behind(&self, entry: &QueueEntry) -> bool {
        self.user_queues
            .get(&entry.queue)
            .is_some_and(|queue| queue.lowest_priority() < Some(entry.priority.base))
    }

    /// Looks up an id that may be stale, because its last job may have left the queue.
    pub fn find_class(&self, id: ShapeClassId) -> Option<&ShapeClass> {
        self.classes.get(id)?.as_deref()
    }

    /// The shape class of a job that is in the queue.
    pub fn class_of(&self, entry: &QueueEntry) -> Checked<&ShapeClass> {
        self.find_class(entry.shape_class).ok_or(InvariantError::MissingShapeClass(entry.job()))
    }

    fn current_class(&mut self, entry: &QueueEntry, index: &NodeIndex) -> Checked<&mut ShapeClass> {
        let class = self.classes.get_mut(entry.shape_class).and_then(Option::as_deref_mut);
        let class = class.ok_or(InvariantError::MissingShapeClass(entry.job()))?;
        class.catch_up(index);
        Ok(class)
    }

    /// Brings the job's shape class up to date with the nodes.
    pub fn refresh_class(&mut self, entry: &QueueEntry, index: &NodeIndex) -> Checked<&ShapeClass> {
        Ok(self.current_class(entry, index)?)
    }

    /// The smallest charge that the job's next unit could have.
    pub fn min_charge(&mut self, entry: &QueueEntry, index: &NodeIndex) -> Checked<Resources> {
        Ok(self.current_class(entry, index)?.cache_min_charge(index))
    }

    /// Whether the open nodes could hold the job if they were idle. A job that only new hardware or
    /// a repair could start must hold up nobody.
    pub fn is_possible(
        &mut self,
        entry: &QueueEntry,
        index: &NodeIndex,
        placer: &Placer,
    ) -> Checked<bool> {
        Ok(self.current_class(entry, index)?.is_possible(index, placer))
    }

    /// Whether each of the job's roles, by itself, has enough slots in the usable rooms.
    pub fn has_slots<'a>(
        &mut self,
        entry: &QueueEntry,
        index: &'a NodeIndex,
        usable: impl Fn(NodePosition) -> Option<&'a FreeResources>,
    ) -> Checked<bool> {
        Ok(self.current_class(entry, index)?.has_slots(index, usable))
    }

    /// Gives every shape class that has failed another try.
    pub fn begin_sweep(&mut self) {
        self.sweep += 1;
        self.failed_classes = 0;
        self.has_yielded_to_gpus = false;
    }

    /// If the shape class has found no room in this sweep, the reservations that it could ignore
    /// then.
    pub fn failure_of(&self, id: ShapeClassId) -> Option<BypassMask> {
        let (sweep, bypass) = self.find_class(id)?.failed?;
        (sweep == self.sweep).then_some(bypass)
    }

    pub fn record_failure(&mut self, entry: &QueueEntry, bypass: BypassMask) {
        if entry.is_listed && self.failure_of(entry.shape_class).is_none() {
            self.failed_classes += 1;
        }
        if let Some(class) = &mut self.classes[entry.shape_class] {
            class.failed = Some((self.sweep, bypass));
            self.has_yielded_to_gpus |= class.gang.yields_to_gpus();
        }
    }

    /// Whether a job that has failed in this sweep might fit once less is kept for idle GPUs.
    pub fn has_yielded_to_gpus(&self) -> bool {
        self.has_yielded_to_gpus
    }

    pub fn has_untried_classes(&self) -> bool {
        self.failed_classes < self.listed_classes
    }
}

#[cfg(test)]
impl Queue {
    /// Checks that every index agrees with the entries.
    pub fn check(&self, index: &NodeIndex) {
        let mut fresh = Self::default();
        for entry in self.entries() {
            fresh.insert(entry, Shape::clone(&self.class_of(&entry).unwrap().shape), index);
        }
        let outline = |queue: &Self| {
            let user_queues = queue.user_queues.iter().map(|(key, jobs)| (*key, jobs.outline()));
            (user_queues.collect::<Vec<_>>(), queue.listed_classes, queue.by_shape.len())
        };
        assert_eq!(outline(self), outline(&fresh));
        for class in self.classes.iter().flatten() {
            class.check(index);
        }
    }

    /// Loses a job's shape class, as a bug might.
    pub fn corrupt(&mut self, job: JobId) {
        self.classes[self.entries[&job].shape_class] = None;
    }
}
