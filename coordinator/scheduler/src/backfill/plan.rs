//! Chooses the nodes for a reservation, and works out when they will be free.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{
        ids::AttemptId,
        time::Timestamp,
        units::{Bytes, Cpus},
    },
    policy::Placement,
};

use crate::{
    nodes::{
        ClusterView,
        free_resources::{FreeResources, NodePosition, Slot, all_slots_fit},
        index::NodeIndex,
    },
    placement::{Placer, gang::Gang},
    state::gpu_share::GpuShare,
    timers::deadline_queue::DeadlineQueue,
};

/// The slots that a reservation promises, and when.
#[derive(Clone)]
pub(crate) struct ReservationPlan {
    /// When the slots are sure to be free. `None` if that depends on a job with no time limit.
    pub at: Option<Timestamp>,
    pub slots: Vec<Slot>,
    /// Each reserved node, with what other jobs may use of it for any length of time.
    pub spare: BTreeMap<NodePosition, Option<FreeResources>>,
    /// What jobs with GPUs may use in place of `spare`, on the nodes where that is more: the
    /// reserved job would have to leave some CPUs and memory to the idle GPUs anyway.
    pub spare_for_gpus: BTreeMap<NodePosition, FreeResources>,
    /// The sum of those nodes' versions when this was worked out.
    version: u64,
}

impl ReservationPlan {
    /// Whether none of the plan's nodes has changed since the plan was made.
    pub fn is_current(&self, index: &NodeIndex) -> bool {
        self.version == self.spare.keys().map(|&node| index.nodes[node].version).sum::<u64>()
    }
}

/// What is free on some nodes, as time passes and attempts end.
struct Timeline<'a> {
    index: &'a NodeIndex,
    gang: &'a Gang,
    rooms: BTreeMap<NodePosition, FreeResources>,
    /// For each role, how many tasks those rooms hold.
    slot_count: Vec<u64>,
}

impl Timeline<'_> {
    fn change(&mut self, node: NodePosition, change: impl FnOnce(&mut FreeResources)) {
        let mut count = |room: &FreeResources, sign: i64| {
            for (total, slot_count) in
                self.slot_count.iter_mut().zip(self.gang.slot_counts(self.index, node, room))
            {
                *total = total.saturating_add_signed(sign * i64::from(slot_count));
            }
        };
        let mut room =
            self.rooms.remove(&node).inspect(|room| count(room, -1)).unwrap_or_else(|| {
                // GPUs that are free already are made to look busy, so that they are left for
                // backfill.
                let mut room = self.index.nodes[node].room.clone();
                for gpu in &mut room.gpus {
                    gpu.busy = if gpu.free > GpuShare::NONE { 100 } else { 0 };
                }
                room
            });
        change(&mut room);
        count(&room, 1);
        self.rooms.insert(node, room);
    }
}

/// The first moment at which a gang fits.
struct FirstFit {
    at: Timestamp,
    slots: Vec<Slot>,
    rooms: BTreeMap<NodePosition, FreeResources>,
}

/// Plans reservations for one gang.
pub(crate) struct ReservationPlanner<'a> {
    pub now: Timestamp,
    pub cluster: ClusterView<'a>,
    pub placer: &'a Placer,
    pub gang: &'a Gang,
}

impl ReservationPlanner<'_> {
    /// Plans on the usable nodes that are expected to be ready first. A range of replicas is
    /// promised only its minimum.
    pub(super) fn plan(
        &self,
        expected_ends: &DeadlineQueue<AttemptId>,
        promising: &[NodePosition],
        is_usable: impl Fn(NodePosition) -> bool,
    ) -> Option<ReservationPlan> {
        let ends = expected_ends.in_order().map(|(at, id)| (at, Some(id)));
        let fit = self.first_fit(&self.gang.min_size(), promising, is_usable, ends, None)?;
        Some(self.time_slots(fit.slots))
    }

    /// Works out, from time limits alone, when the gang can have these slots or others on the same
    /// nodes.
    pub fn time_slots(&self, slots: Vec<Slot>) -> ReservationPlan {
        let nodes = &self.cluster.index.nodes;
        let distinct: BTreeSet<NodePosition> = slots.iter().map(|slot| slot.node).collect();
        let positions: Vec<NodePosition> = distinct.into_iter().collect();
        let attempts =
            positions.iter().flat_map(|&node| self.cluster.state.attempts_on(&nodes[node].name));
        let ends: BTreeSet<_> = attempts
            .filter_map(|(job, attempt)| Some((job.latest_end(attempt)?, Some(attempt.id))))
            .collect();
        // The slots may be free already, because another reserved job is served first.
        let ends = [(self.now, None)].into_iter().chain(ends);
        let is_usable = |node| positions.binary_search(&node).is_ok();

        let mut plan = ReservationPlan {
            at: None,
            slots,
            spare: BTreeMap::new(),
            spare_for_gpus: BTreeMap::new(),
            version: 0,
        };
        match self.first_fit(self.gang, &positions, is_usable, ends, Some(&plan.slots)) {
            Some(FirstFit { at, slots, mut rooms }) => {
                for slot in &slots {
                    rooms.entry(slot.node).and_modify(|room| room.take(slot));
                }
                for slot in &slots {
                    let node = &nodes[slot.node];
                    let mut left = rooms[&slot.node].clone();
                    if self.gang.yields_to_gpus() {
                        plan.spare_for_gpus.insert(slot.node, node.room.intersect(&left));
                        let (kept_cpus, kept_memory) = node.kept_for_gpus(&left);
                        left.cpus -= kept_cpus;
                        left.memory -= kept_memory;
                    }
                    plan.spare.insert(slot.node, Some(node.room.intersect(&left)));
                }
                plan.at = Some(at);
                plan.slots = slots;
            }
            None => {
                for &node in &positions {
                    plan.spare.insert(node, None);
                    if let Some(room) = self.kept_for_gpus_on(node, &plan.slots) {
                        plan.spare_for_gpus.insert(node, room);
                    }
                }
            }
        }
        plan.version = plan.spare.keys().map(|&node| nodes[node].version).sum();
        plan
    }

    /// The idle GPUs of a held node with what is kept for them, if the gang could never use that.
    fn kept_for_gpus_on(&self, position: NodePosition, slots: &[Slot]) -> Option<FreeResources> {
        let requests = &self.gang.requests;
        if requests.iter().any(|request| request.devices > 0 || request.scope.whole_nodes) {
            return None;
        }
        let node = &self.cluster.index.nodes[position];
        let (kept_cpus, kept_memory) = node.kept_for_gpus(&node.room);
        let mut stated_cpus = Cpus(0);
        let mut stated_memory = Bytes(0);
        let mut tasks = node.room.tasks;
        for slot in slots.iter().filter(|slot| slot.node == position) {
            let demand = &requests[slot.role].demand;
            stated_cpus += demand.cpus.unwrap_or_default();
            stated_memory += demand.memory.unwrap_or_default();
            tasks = tasks.saturating_sub(1);
        }
        if stated_cpus > node.room.cpus - kept_cpus
            || stated_memory > node.room.memory - kept_memory
        {
            return None;
        }
        let cpus = kept_cpus.min(node.room.cpus);
        let memory = kept_memory.min(node.room.memory);
        Some(FreeResources { cpus, memory, tasks, ..node.room.clone() })
    }

    /// Lets the given attempts end in turn, until the gang fits. `known` slots win a tie, so a plan
    /// that is worked out again is never later.
    fn first_fit(
        &self,
        gang: &Gang,
        nodes: &[NodePosition],
        is_usable: impl Fn(NodePosition) -> bool,
        ends: impl Iterator<Item = (Timestamp, Option<AttemptId>)>,
        known: Option<&[Slot]>,
    ) -> Option<FirstFit> {
        let ClusterView { state, index, .. } = self.cluster;
        let mut timeline = Timeline {
            index,
            gang,
            rooms: BTreeMap::new(),
            slot_count: vec![0; gang.requests.len()],
        };
        for &node in nodes.iter().filter(|node| is_usable(**node)) {
            timeline.change(node, |_| {});
        }
        let mut scorer = self.placer.scorer_by(Placement::BestFit, index);
        let mut ends = ends.peekable();
        while let Some((at, id)) = ends.next() {
            if let Some((_, attempt)) = id.and_then(|id| state.live_attempt(id))
                && !state.overlaps(attempt)
                && let Some(node) = index.position(&attempt.grant.node)
                && is_usable(node)
            {
                timeline.change(node, |room| {
                    room.give_back(&attempt.grant, &index.nodes[node].inventory)
                });
            }
            // Attempts that end together all add to what is spare, which matters once nodes are
            // chosen.
            let more_end_now = known.is_some() && ends.peek().is_some_and(|(next, _)| *next == at);
            if more_end_now || !gang.has_enough(&timeline.slot_count) {
                continue;
            }
            if let Some(slots) = known
                && all_slots_fit(slots, |node| timeline.rooms.get(&node))
            {
                return Some(FirstFit { at, slots: slots.to_vec(), rooms: timeline.rooms });
            }
            let rooms: Vec<_> = timeline.rooms.iter().map(|(node, room)| (*node, room)).collect();
            if let Some(slots) = gang.place(&mut scorer, &rooms) {
                return Some(FirstFit { at, slots, rooms: timeline.rooms });
            }
        }
        None
    }
}
