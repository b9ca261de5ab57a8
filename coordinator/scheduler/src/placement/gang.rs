//! Finds slots for all of a unit's tasks, or for none. It works on copies, so a failure leaves
//! nothing to undo.

use std::{borrow::Cow, collections::BTreeMap};

use remuda_common::{
    job::spec::Locality,
    node::{inventory::Gpu, resources::Resources},
};

use crate::{
    nodes::{
        free_resources::{FreeResources, NodePosition, Slot},
        index::NodeIndex,
    },
    placement::{
        fit::ResolvedRequest,
        score::{Cost, Scorer},
        shape::Shape,
    },
};

/// The requests of all the roles that start together.
#[derive(Debug, Clone)]
pub(crate) struct Gang {
    pub requests: Vec<ResolvedRequest>,
    locality: Locality,
}

/// The order in which a gang's roles are placed.
#[derive(Clone, Copy, PartialEq)]
enum RoleOrder {
    /// The role with the least choice of slots goes first.
    ByChoice,
    /// The same, but roles that would take all that is free beside their GPUs go last.
    DefaultsLast,
}

fn takes_what_is_free(request: &ResolvedRequest) -> bool {
    request.devices > 0 && request.has_default_size()
}

impl Gang {
    pub fn new(shape: &Shape, kinds: &[Gpu]) -> Self {
        let requests = shape.roles.iter().map(|demand| ResolvedRequest {
            scope: shape.scope.clone(),
            ..ResolvedRequest::new(demand.clone(), kinds)
        });
        Self { requests: requests.collect(), locality: shape.locality }
    }

    /// For each role, how many of its tasks this room would hold if no other role used it.
    pub fn slot_counts<'a>(
        &'a self,
        index: &'a NodeIndex,
        node: NodePosition,
        room: &'a FreeResources,
    ) -> impl Iterator<Item = u32> + 'a {
        self.requests
            .iter()
            .map(move |request| request.slot_count(&index.nodes[node], room).unwrap_or(0))
    }

    /// Every node that has room for one of the tasks now, and maybe other nodes too, in order.
    pub fn candidates(&self, index: &NodeIndex) -> Vec<NodePosition> {
        if self.requests.iter().all(|request| request.devices > 0) {
            index.with_free_gpus.iter().copied().collect()
        } else {
            (0..index.nodes.len()).collect()
        }
    }

    /// Whether some role must leave what nodes keep for their idle GPUs.
    pub fn yields_to_gpus(&self) -> bool {
        self.requests.iter().any(|request| request.devices == 0 && request.has_default_size())
    }

    /// Whether each role has as many slots as it has tasks.
    pub fn has_enough(&self, slot_count: &[u64]) -> bool {
        self.requests
            .iter()
            .zip(slot_count)
            .all(|(request, slot_count)| *slot_count >= request.demand.replicas.into())
    }

    /// The smallest charge that the tasks could have, on the nodes that could hold them.
    pub fn min_charge(&self, index: &NodeIndex) -> Resources {
        let of_role = |request: &ResolvedRequest| {
            let suitable =
                index.nodes.iter().filter(|node| request.slot_count(node, &node.idle).is_ok());
            let cheapest =
                suitable.map(|node| request.charge(node)).reduce(|a, b| a.combine(b, u64::min));
            cheapest.unwrap_or_default().times(request.demand.replicas)
        };
        self.requests.iter().map(of_role).sum()
    }

    /// This gang, with each range of replicas fixed at its minimum.
    #[must_use]
    pub fn min_size(&self) -> Self {
        let mut min_size = self.clone();
        for request in &mut min_size.requests {
            request.demand.max_replicas = request.demand.replicas;
        }
        min_size
    }

    /// Chooses a slot for every task. The slots come in the order of the roles.
    pub fn place(
        &self,
        scorer: &mut Scorer<'_>,
        rooms: &[(NodePosition, &FreeResources)],
    ) -> Option<Vec<Slot>> {
        if let Some(slots) = self.place_with(scorer, rooms, self.locality, RoleOrder::ByChoice) {
            return Some(slots);
        }
        if self.requests.len() == 1 {
            return None;
        }
        // One role can take what only another could have used. This second try is the one that
        // admission makes, so a job that was admitted always starts on an idle cluster.
        self.place_anywhere(scorer, rooms)
    }

    fn place_anywhere(
        &self,
        scorer: &Scorer<'_>,
        rooms: &[(NodePosition, &FreeResources)],
    ) -> Option<Vec<Slot>> {
        let place = |order| self.place_with(&mut scorer.first_fit(), rooms, Locality::Any, order);
        match place(RoleOrder::ByChoice) {
            None if self.requests.iter().any(takes_what_is_free) => place(RoleOrder::DefaultsLast),
            slots => slots,
        }
    }

    /// Whether the gang can be placed at all. For one role, this stops at the first rooms that
    /// suffice.
    pub fn fits<'a>(
        &self,
        scorer: &Scorer<'_>,
        rooms: impl Iterator<Item = (NodePosition, Cow<'a, FreeResources>)>,
    ) -> bool {
        if let [request] = &self.requests[..] {
            let slot_count = rooms.filter_map(|(node, room)| {
                request.slot_count(&scorer.index.nodes[node], &room).ok()
            });
            let mut sums = slot_count.scan(0, |sum, slot_count| {
                *sum += slot_count;
                Some(*sum)
            });
            return sums.any(|sum| sum >= request.demand.replicas);
        }
        let rooms: Vec<_> = rooms.collect();
        let rooms: Vec<_> = rooms.iter().map(|(node, room)| (*node, room.as_ref())).collect();
        self.place_anywhere(scorer, &rooms).is_some()
    }

    fn place_with(
        &self,
        scorer: &mut Scorer<'_>,
        rooms: &[(NodePosition, &FreeResources)],
        locality: Locality,
        order: RoleOrder,
    ) -> Option<Vec<Slot>> {
        let index = scorer.index;
        let mut arrangement = Arrangement {
            rooms: rooms.iter().map(|&(node, room)| (node, Cow::Borrowed(room))).collect(),
            on_node: vec![0; rooms.len()],
            in_rack: vec![0; index.racks()],
            slots: Vec::new(),
            locality,
        };
        let mut roles: Vec<usize> = (0..self.requests.len()).collect();
        if roles.len() > 1 {
            roles.sort_by_cached_key(|&role| {
                let request = &self.requests[role];
                let slot_count = rooms
                    .iter()
                    .filter_map(|(node, room)| request.slot_count(&index.nodes[*node], room).ok());
                let choice = slot_count.map(u64::from).sum::<u64>() * 1000
                    / u64::from(request.demand.replicas);
                (order == RoleOrder::DefaultsLast && takes_what_is_free(request), choice)
            });
        }
        for &role in &roles {
            let request = &self.requests[role];
            if arrangement.add(scorer, role, request, request.demand.replicas)
                < request.demand.replicas
            {
                return None;
            }
        }
        for &role in &roles {
            let request = &self.requests[role];
            arrangement.add(
                scorer,
                role,
                request,
                request.demand.max_replicas - request.demand.replicas,
            );
        }
        arrangement.slots.sort_by_key(|slot| (slot.role, slot.node));
        Some(arrangement.slots)
    }
}

/// A placement in the making.
struct Arrangement<'a> {
    rooms: Vec<(NodePosition, Cow<'a, FreeResources>)>,
    /// The number of tasks placed so far, by position in `rooms`. `in_rack` has the same by rack.
    on_node: Vec<u32>,
    in_rack: Vec<u32>,
    slots: Vec<Slot>,
    locality: Locality,
}

/// A node that could take the next task.
struct Offer {
    position: usize,
    rack: usize,
    slot_count: u32,
    cost: Cost,
}

impl Arrangement<'_> {
    /// Places up to `count` more tasks of a role, and returns how many it placed.
    fn add(
        &mut self,
        scorer: &mut Scorer<'_>,
        role: usize,
        request: &ResolvedRequest,
        count: u32,
    ) -> u32 {
        if count == 0 {
            return 0;
        }
        let mut offers: Vec<Offer> = (0..self.rooms.len())
            .filter_map(|position| self.offer(scorer, role, request, position))
            .collect();
        let mut rack_slots: BTreeMap<usize, u32> = BTreeMap::new();
        if count > 1 && self.locality == Locality::Pack {
            for offer in &offers {
                *rack_slots.entry(offer.rack).or_default() += offer.slot_count;
            }
        }
        for left in (1..=count).rev() {
            let nearness = |offer: &Offer| {
                let on_node = self.on_node[offer.position];
                let in_rack = self.in_rack[offer.rack];
                let rack_short = rack_slots
                    .get(&offer.rack)
                    .map_or(0, |slot_count| left.saturating_sub(*slot_count));
                match self.locality {
                    Locality::Pack => [
                        (on_node == 0).into(),
                        (in_rack == 0).into(),
                        rack_short,
                        left.saturating_sub(offer.slot_count),
                    ],
                    Locality::Spread => [in_rack, on_node, 0, 0],
                    Locality::Any => [0; 4],
                }
            };
            let best = (0..offers.len()).min_by_key(|&at| (nearness(&offers[at]), offers[at].cost));
            let Some(best) = best else { return count - left };
            let Offer { position, rack, .. } = offers[best];
            let (node, room) = &mut self.rooms[position];
            let slot = scorer.choose_slot(role, request, *node, room);
            room.to_mut().take(&slot);
            self.slots.push(slot);
            self.on_node[position] += 1;
            self.in_rack[rack] += 1;
            rack_slots
                .entry(rack)
                .and_modify(|slot_count| *slot_count = slot_count.saturating_sub(1));
            match self.offer(scorer, role, request, position) {
                Some(offer) => offers[best] = offer,
                None => {
                    offers.remove(best);
                }
            }
        }
        count
    }

    fn offer(
        &self,
        scorer: &mut Scorer<'_>,
        role: usize,
        request: &ResolvedRequest,
        position: usize,
    ) -> Option<Offer> {
        let (node, room) = &self.rooms[position];
        let indexed = &scorer.index.nodes[*node];
        let has_one = || self.slots.iter().any(|slot| slot.role == role && slot.node == *node);
        if request.demand.one_per_node && self.on_node[position] > 0 && has_one() {
            return None;
        }
        let slot_count = request.slot_count(indexed, room).ok()?;
        Some(Offer {
            position,
            rack: indexed.rack,
            slot_count,
            cost: scorer.cost(request, indexed, room),
        })
    }
}
