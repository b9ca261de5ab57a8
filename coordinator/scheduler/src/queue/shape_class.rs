//! The waiting jobs of one shape, and what is cached about where that shape fits.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use remuda_common::node::resources::Resources;

use crate::{
    nodes::{
        free_resources::{FreeResources, NodePosition},
        index::NodeIndex,
    },
    placement::{Placer, gang::Gang, shape::Shape},
    queue::entry::BypassMask,
};

/// A shape class's number. It is reused once the class has no jobs.
pub(crate) type ShapeClassId = usize;

/// What the waiting jobs of one shape have in common.
#[derive(Clone)]
pub(crate) struct ShapeClass {
    pub shape: Arc<Shape>,
    pub gang: Gang,
    /// How many queue entries have this shape, and how many of those are listed.
    pub(super) entries: usize,
    pub(super) listed: usize,
    /// For each role, every node that had room for it at `mark`, and maybe other nodes too.
    promising: Vec<BTreeSet<NodePosition>>,
    /// How far the class has read the node index's list of gains.
    mark: Option<usize>,
    /// Whether the open nodes could hold the shape if they were idle, at one layout of the index.
    is_possible: Option<(u64, bool)>,
    /// The smallest charge that the shape could have, at one layout of the index.
    min_charge: Option<(u64, Resources)>,
    /// The last sweep in which the shape found no room, and the reservations that it could ignore
    /// then.
    pub(super) failed: Option<(u64, BypassMask)>,
}

impl ShapeClass {
    pub(super) fn new(shape: Arc<Shape>, index: &NodeIndex) -> Self {
        let gang = Gang::new(&shape, &index.kinds);
        let promising = vec![BTreeSet::new(); gang.requests.len()];
        Self {
            shape,
            gang,
            entries: 0,
            listed: 0,
            promising,
            mark: None,
            is_possible: None,
            min_charge: None,
            failed: None,
        }
    }

    /// How many nodes the class must look at to catch up.
    pub fn nodes_behind(&self, index: &NodeIndex) -> usize {
        self.mark.and_then(|mark| index.gains_since(mark)).map_or(index.nodes.len(), <[_]>::len)
    }

    /// Takes in every new kind of GPU, and every node that has gained room since the last call.
    pub(super) fn catch_up(&mut self, index: &NodeIndex) {
        let gains = self.mark.and_then(|mark| index.gains_since(mark));
        self.mark = Some(index.mark());
        for (request, promising) in self.gang.requests.iter_mut().zip(&mut self.promising) {
            request.add_kinds(&index.kinds);
            let has_room = |&node: &NodePosition| {
                let indexed = &index.nodes[node];
                indexed.open && request.slot_count(indexed, &indexed.room).is_ok()
            };
            match gains {
                Some(gains) => promising.extend(gains.iter().copied().filter(has_room)),
                None => *promising = (0..index.nodes.len()).filter(has_room).collect(),
            }
        }
    }

    /// Whether each role by itself has enough slots in the usable rooms. Nodes that have filled up
    /// are dropped from `promising`.
    pub(super) fn has_slots<'a>(
        &mut self,
        index: &'a NodeIndex,
        usable: impl Fn(NodePosition) -> Option<&'a FreeResources>,
    ) -> bool {
        self.gang.requests.iter().zip(&mut self.promising).all(|(request, promising)| {
            let mut slot_count = 0;
            let mut filled = Vec::new();
            for &node in promising.iter() {
                let indexed = &index.nodes[node];
                match usable(node).map(|room| request.slot_count(indexed, room)) {
                    Some(Ok(more)) => slot_count += more,
                    _ if indexed.open && request.slot_count(indexed, &indexed.room).is_ok() => {}
                    _ => filled.push(node),
                }
                if slot_count >= request.demand.replicas {
                    break;
                }
            }
            for node in filled {
                promising.remove(&node);
            }
            slot_count >= request.demand.replicas
        })
    }

    /// The nodes that may have room for some role, in order.
    pub fn promising_nodes(&self) -> Vec<NodePosition> {
        let mut nodes: Vec<NodePosition> = self.promising.iter().flatten().copied().collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    pub(super) fn is_possible(&mut self, index: &NodeIndex, placer: &Placer) -> bool {
        if let Some((layout, is_possible)) = self.is_possible
            && layout == index.layout
        {
            return is_possible;
        }
        let open = index.nodes.iter().enumerate().filter(|(_, node)| node.open);
        let rooms = open.map(|(position, node)| (position, Cow::Borrowed(&node.idle)));
        let is_possible = self.gang.fits(&placer.first_fit(index), rooms);
        self.is_possible = Some((index.layout, is_possible));
        is_possible
    }

    /// The smallest charge that the shape could have.
    pub fn min_charge(&self, index: &NodeIndex, gang: &Gang) -> Resources {
        match self.min_charge {
            Some((layout, charge)) if layout == index.layout => charge,
            _ => gang.min_charge(index),
        }
    }

    pub(super) fn cache_min_charge(&mut self, index: &NodeIndex) -> Resources {
        let charge = self.min_charge(index, &self.gang);
        self.min_charge = Some((index.layout, charge));
        charge
    }

    /// Checks that no node with room is missing from `promising`.
    #[cfg(test)]
    pub(super) fn check(&self, index: &NodeIndex) {
        let mut kept = self.clone();
        let mut fresh = Self { mark: None, ..self.clone() };
        kept.catch_up(index);
        fresh.catch_up(index);
        for (kept, fresh) in kept.promising.iter().zip(&fresh.promising) {
            assert!(kept.is_superset(fresh));
        }
    }
}
