//! The search for the cheapest set of victims that makes room for one job.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use remuda_common::base::time::Timestamp;

use crate::{
    allocation::{Candidate, PassView, free_slots::shrink_to_quota},
    backfill::eligibility::Eligibility,
    fair_share::quota::Headroom,
    invariant::{Checked, InvariantError},
    nodes::{
        ClusterView,
        capacity::dominant_share,
        free_resources::{FreeResources, NodePosition, Slot, all_slots_fit},
    },
    placement::{gang::Gang, shape::Shape},
    preemption::victims::{PreemptionReason, Victim, VictimId, Victims},
    queue::entry::BypassMask,
    state::gpu_share::GpuShare,
};

/// The worst reason among some victims, and all that they have invested.
type VictimCost = (PreemptionReason, u64);
type Taken = Vec<(VictimId, PreemptionReason)>;

/// One search for victims. It changes only its own copies of the free resources.
pub(super) struct Search<'a> {
    view: &'a PassView<'a>,
    eligibility: Eligibility<'a>,
    gang: Gang,
    victims: Victims<'a>,
    taken: Taken,
    /// The nodes that the job may use, as they would be without the taken victims.
    rooms: BTreeMap<NodePosition, FreeResources>,
    /// For each role, how many tasks those rooms hold.
    slot_count: Vec<u64>,
    /// How many nodes and attempts the search has looked at.
    examined: usize,
    error: Option<InvariantError>,
}

impl<'a> Search<'a> {
    pub fn new(view: &'a PassView<'a>, candidate: &Candidate<'a>) -> Self {
        let index = view.cluster.index;
        let eligibility = candidate.eligibility;
        let gang = candidate.class.gang.min_size();
        let is_usable = |&node: &NodePosition| {
            eligibility.may_enter(node)
                && eligibility.reservation_in_the_way(node).is_none()
                && gang.slot_counts(index, node, &index.nodes[node].idle).any(|count| count > 0)
        };
        let nodes: Vec<NodePosition> = index.positions().filter(is_usable).collect();
        let mut search = Self {
            view,
            eligibility,
            slot_count: vec![0; gang.requests.len()],
            gang,
            victims: Victims::new(view, candidate, move_threshold(view, candidate)),
            taken: Vec::new(),
            rooms: BTreeMap::new(),
            examined: nodes.len(),
            error: None,
        };
        for node in nodes {
            search.set_room(node, eligibility.room_before_drains(node).clone());
        }
        search
    }

    pub fn examined(&self) -> usize {
        self.examined
    }

    pub fn retry_at(&self) -> Option<Timestamp> {
        self.victims.retry_at
    }

    /// Fails if the search has met a broken invariant, in which case its result means nothing.
    pub fn check(&self) -> Checked<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    /// The victims that [`Self::run`] has chosen.
    pub fn chosen(&self) -> impl Iterator<Item = &Victim<'a>> {
        self.taken.iter().map(|(victim, _)| self.victims.get(*victim))
    }

    /// Chooses victims, and returns the slots that their removal frees for the job.
    pub fn run(&mut self, headroom: &Headroom) -> Option<Vec<Slot>> {
        let index = self.view.cluster.index;
        let mut slots = self.find_slots()?;
        if !headroom.is_unlimited() {
            shrink_to_quota(index, &self.gang, &mut slots, &self.victims.headroom_after(headroom));
        }
        let charge = index.charge(&slots);
        let is_in_quota = |search: &Self| {
            headroom.is_unlimited() || search.victims.headroom_after(headroom).allows(charge)
        };
        if !is_in_quota(self) {
            let frees_quota = |search: &Self, victim, reason| {
                let victim = search.victims.get(victim);
                let held =
                    victim.attempts.iter().map(|(attempt, _)| attempt.grant.resources()).sum();
                reason != PreemptionReason::Move
                    && search.victims.headroom_after(headroom).is_filled_by(
                        victim.charge_key,
                        held,
                        charge,
                    )
            };
            let candidates = self.candidates(index.positions());
            let taken = self.take_until(candidates, is_in_quota, frees_quota);
            self.taken.extend(taken);
        }
        let is_enough = |search: &Self| {
            let rooms: BTreeMap<_, _> =
                slots.iter().map(|slot| (slot.node, search.room(slot.node))).collect();
            all_slots_fit(&slots, |node| rooms.get(&node)) && is_in_quota(search)
        };
        let taken = std::mem::take(&mut self.taken);
        self.taken = self.spare_needless(taken, is_enough);
        (is_enough(self) && !self.taken.is_empty() && self.can_move(&slots)).then_some(slots)
    }

    /// What would be free on a node without the taken victims.
    fn room(&self, position: NodePosition) -> FreeResources {
        let ClusterView { state, index, .. } = self.view.cluster;
        let node = &index.nodes[position];
        let mut room = node.ungranted(state);
        let freed =
            state.ledger(&node.name).attempts.iter().filter(|id| self.victims.is_freed(**id));
        for (_, attempt) in freed.filter_map(|id| state.live_attempt(*id)) {
            room.give_back(&attempt.grant, &node.inventory);
        }
        for (_, grant) in state.claims_on(&node.name) {
            room.withhold(grant, &node.inventory);
        }
        for drain in self.eligibility.gpu_drains(position) {
            room.gpus[drain.gpu].free = GpuShare::NONE;
        }
        room
    }

    fn set_room(&mut self, node: NodePosition, room: FreeResources) {
        let index = self.view.cluster.index;
        for (total, count) in
            self.slot_count.iter_mut().zip(self.gang.slot_counts(index, node, &room))
        {
            *total += u64::from(count);
        }
        if let Some(old) = self.rooms.insert(node, room) {
            for (total, count) in
                self.slot_count.iter_mut().zip(self.gang.slot_counts(index, node, &old))
            {
                *total -= u64::from(count);
            }
        }
    }

    /// The victims on these nodes that may be taken, the cheapest first.
    fn candidates(&mut self, nodes: impl IntoIterator<Item = NodePosition>) -> Vec<VictimId> {
        let ClusterView { state, index, .. } = self.view.cluster;
        let mut found = BTreeSet::new();
        for (job, attempt) in
            nodes.into_iter().flat_map(|node| state.attempts_on(&index.nodes[node].name))
        {
            self.examined += 1;
            let victim = self.victims.unit_of(job, attempt).unwrap_or_else(|error| {
                self.error = Some(error);
                None
            });
            if let Some(victim) = victim
                && !self.victims.is_taken(victim)
                && let Some(reason) = self.victims.reason(victim)
            {
                found.insert((
                    reason,
                    self.victims.get(victim).invested,
                    Reverse(attempt.id),
                    victim,
                ));
            }
        }
        found.into_iter().map(|(.., victim)| victim).collect()
    }

    /// Takes candidates until there are enough, then spares each one that is not needed after all.
    fn take_until(
        &mut self,
        candidates: Vec<VictimId>,
        is_enough: impl Fn(&Self) -> bool,
        helps: impl Fn(&Self, VictimId, PreemptionReason) -> bool,
    ) -> Taken {
        let mut taken = Vec::new();
        for victim in candidates {
            if is_enough(self) {
                break;
            }
            if let Some(reason) = self.victims.reason(victim)
                && !self.victims.is_taken(victim)
                && helps(self, victim, reason)
            {
                self.victims.set_taken(victim, true);
                taken.push((victim, reason));
            }
        }
        if is_enough(self) { self.spare_needless(taken, is_enough) } else { taken }
    }

    /// Gives back each victim that the job can do without, the most costly first.
    fn spare_needless(&mut self, mut taken: Taken, is_enough: impl Fn(&Self) -> bool) -> Taken {
        taken.sort_by_key(|&(victim, reason)| Reverse((reason, self.victims.get(victim).invested)));
        taken.retain(|&(victim, _)| {
            self.victims.set_taken(victim, false);
            let is_needed = !is_enough(self);
            if is_needed {
                self.victims.set_taken(victim, true);
            }
            is_needed
        });
        taken
    }

    /// The cheapest way to fit one more of the tasks that lack a slot on this node. Nothing stays
    /// taken.
    fn offer(&mut self, node: NodePosition) -> Option<(VictimCost, Taken)> {
        let index = self.view.cluster.index;
        let has_enough = self.gang.has_enough(&self.slot_count);
        let roles = self.gang.requests.iter().zip(&self.slot_count);
        let needs_more: Vec<bool> = roles
            .map(|(request, count)| has_enough || *count < request.demand.replicas.into())
            .collect();
        let before: Vec<u32> = self.gang.slot_counts(index, node, self.rooms.get(&node)?).collect();
        let gains_a_slot = |search: &Self| {
            let room = search.room(node);
            let mut counts = search.gang.slot_counts(index, node, &room).enumerate();
            counts.any(|(role, count)| needs_more[role] && count > before[role])
        };
        let candidates = self.candidates([node]);
        if candidates.is_empty() {
            return None;
        }
        let taken = self.take_until(candidates, gains_a_slot, |_, _, _| true);
        let has_gained = gains_a_slot(self);
        let mut invested = 0_u64;
        for &(victim, _) in &taken {
            self.victims.set_taken(victim, false);
            invested = invested.saturating_add(self.victims.get(victim).invested);
        }
        let worst_reason = taken.iter().map(|(_, reason)| *reason).max()?;
        has_gained.then_some(((worst_reason, invested), taken))
    }

    /// Accepts the cheapest offer of any node, again and again, until the gang fits.
    fn find_slots(&mut self) -> Option<Vec<Slot>> {
        let index = self.view.cluster.index;
        let mut offers = BinaryHeap::new();
        let mut changed: BTreeSet<NodePosition> = self.rooms.keys().copied().collect();
        loop {
            if self.gang.has_enough(&self.slot_count) {
                let rooms: Vec<_> = self.rooms.iter().map(|(node, room)| (*node, room)).collect();
                if let Some(slots) = self.gang.place(&mut self.view.scorer(), &rooms) {
                    return Some(slots);
                }
            }
            for node in std::mem::take(&mut changed) {
                if let Some((cost, _)) = self.offer(node) {
                    offers.push(Reverse((cost, node)));
                }
            }
            let Reverse((promised, node)) = offers.pop()?;
            // Victims that were taken since the offer was made may have used up its reason.
            let Some((cost, taken)) = self.offer(node) else { continue };
            if cost > promised {
                offers.push(Reverse((cost, node)));
                continue;
            }
            for &(victim, _) in &taken {
                self.victims.set_taken(victim, true);
                let attempts = self.victims.get(victim).attempts.iter();
                let nodes = attempts.filter_map(|(attempt, _)| index.position(&attempt.grant.node));
                changed.extend(nodes.filter(|node| self.rooms.contains_key(node)));
            }
            self.taken.extend(taken);
            for &node in &changed {
                self.set_room(node, self.room(node));
            }
        }
    }

    /// Whether every victim that is only to be moved finds room on another node.
    fn can_move(&self, slots: &[Slot]) -> bool {
        let index = self.view.cluster.index;
        let mut used = BTreeMap::<NodePosition, FreeResources>::new();
        for &(victim, reason) in &self.taken {
            if reason != PreemptionReason::Move {
                continue;
            }
            let victim = self.victims.get(victim);
            let shape =
                Shape::avoiding_unfit_nodes(victim.job, victim.unit.is_some(), self.view.cluster);
            let eligibility = self.view.eligibility(&shape, BypassMask::NONE);
            let elsewhere =
                index.positions().filter(|node| slots.iter().all(|slot| slot.node != *node));
            let rooms: Vec<_> = eligibility
                .rooms(elsewhere)
                .into_iter()
                .map(|(node, room)| (node, used.get(&node).unwrap_or(room)))
                .collect();
            let gang = Gang::new(&shape, &index.kinds).min_size();
            let Some(found) = gang.place(&mut self.view.scorer(), &rooms) else { return false };
            for slot in found {
                let room = used
                    .entry(slot.node)
                    .or_insert_with(|| eligibility.room(slot.node).cloned().unwrap_or_default());
                room.take(&slot);
            }
        }
        true
    }
}

/// The fraction of the cluster that the job's largest task is, if smaller work may be moved for the
/// job, and else zero. Moving work helps only where enough is free but scattered.
fn move_threshold(view: &PassView<'_>, candidate: &Candidate<'_>) -> f64 {
    let open_nodes = view.cluster.index.nodes.iter().filter(|node| node.open);
    let free_gpus: i64 = open_nodes.map(|node| node.room.free_gpus()).sum();
    if free_gpus < candidate.entry.ask.gpus.0.cast_signed()
        || !view.shares.is_within_share(&candidate.entry)
    {
        return 0.0;
    }
    let capacity = view.shares.capacity;
    let task_shares = capacity.task_shares(view.cluster.rules, &candidate.job.accepted.spec);
    candidate
        .class
        .shape
        .pick(&task_shares)
        .map(|task| dominant_share(*task, capacity.total()))
        .fold(0.0, f64::max)
}
