//! The waiting jobs, in lanes of one shape. Only the head of a lane is ever tried, and only on the
//! nodes that have gained room since it was last tried. So a pass costs by shapes and by change,
//! not by jobs or nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use remuda_common::{ids::JobId, time::Timestamp};

use crate::{
    fleet::{Fleet, NodeIndex, Room},
    gang::{Gang, Shape},
    order::{Standing, Ticket},
};

pub(crate) type LaneId = u64;

#[derive(Clone)]
pub(crate) struct Lane {
    pub shape: Arc<Shape>,
    pub gang: Gang,
    tickets: BTreeSet<Ticket>,
    /// For each role, all the nodes that had room for it at the fleet's `mark`, and maybe more.
    promising: Vec<BTreeSet<NodeIndex>>,
    mark: Option<usize>,
    /// Whether the open nodes could hold it if they were idle, at one of the fleet's layouts.
    pub possible: Option<(u64, bool)>,
}

#[derive(Default, Clone)]
pub(crate) struct Queue {
    lanes: BTreeMap<LaneId, Lane>,
    by_shape: BTreeMap<Arc<Shape>, LaneId>,
    heads: BTreeMap<Ticket, LaneId>,
    entries: BTreeMap<JobId, (Standing, LaneId)>,
    changes: BTreeSet<(Timestamp, JobId)>,
    /// How many lanes have each priority.
    priorities: BTreeMap<i32, usize>,
    last_lane: LaneId,
}

impl Queue {
    pub fn add(&mut self, standing: Standing, shape: Shape, fleet: &Fleet) {
        let id = self.by_shape.get(&shape).copied().unwrap_or(self.last_lane + 1);
        let lane = self.lanes.entry(id).or_insert_with(|| {
            let (gang, shape) = (Gang::new(&shape, &fleet.kinds), Arc::new(shape));
            self.last_lane = id;
            self.by_shape.insert(shape.clone(), id);
            *self.priorities.entry(shape.priority).or_default() += 1;
            let promising = vec![BTreeSet::new(); gang.wants.len()];
            Lane { shape, gang, tickets: BTreeSet::new(), promising, mark: None, possible: None }
        });
        if lane.tickets.first().is_none_or(|head| standing.ticket < *head) {
            lane.tickets.first().and_then(|head| self.heads.remove(head));
            self.heads.insert(standing.ticket, id);
        }
        lane.tickets.insert(standing.ticket);
        self.entries.insert(standing.ticket.job, (standing, id));
        self.changes.extend(standing.changes_at.map(|at| (at, standing.ticket.job)));
    }

    pub fn remove(&mut self, job: JobId) {
        let Some((standing, id)) = self.entries.remove(&job) else { return };
        standing.changes_at.map(|at| self.changes.remove(&(at, job)));
        self.heads.remove(&standing.ticket);
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        lane.tickets.remove(&standing.ticket);
        if let Some(head) = lane.tickets.first() {
            self.heads.insert(*head, id);
            return;
        }
        self.by_shape.remove(&lane.shape);
        let priority = lane.shape.priority;
        self.priorities.entry(priority).and_modify(|lanes| *lanes -= 1);
        if self.priorities.get(&priority) == Some(&0) {
            self.priorities.remove(&priority);
        }
        self.lanes.remove(&id);
    }

    pub fn head_after(&self, ticket: Option<Ticket>) -> Option<(Ticket, LaneId)> {
        let from = ticket.map_or(Bound::Unbounded, Bound::Excluded);
        self.heads.range((from, Bound::Unbounded)).next().map(|(ticket, lane)| (*ticket, *lane))
    }

    pub fn entry(&self, job: JobId) -> Option<(Standing, LaneId)> {
        self.entries.get(&job).copied()
    }

    pub fn lane(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(&id)
    }

    /// A lane that knows of every kind of GPU and every gain of room so far.
    pub fn current_lane(&mut self, id: LaneId, fleet: &Fleet) -> Option<&mut Lane> {
        let lane = self.lanes.get_mut(&id)?;
        lane.catch_up(fleet);
        Some(lane)
    }

    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.keys().next().copied()
    }

    /// The first job whose place will change, and when.
    pub fn next_change(&self) -> Option<(Timestamp, JobId)> {
        self.changes.first().copied()
    }

    pub fn jobs_before(&self, ticket: Ticket) -> usize {
        self.entries.values().filter(|(standing, _)| standing.ticket < ticket).count()
    }
}

impl Lane {
    /// How many nodes it must look at to catch up.
    pub fn nodes_behind(&self, fleet: &Fleet) -> usize {
        self.mark.and_then(|mark| fleet.gains_since(mark)).map_or(fleet.machines.len(), <[_]>::len)
    }

    fn catch_up(&mut self, fleet: &Fleet) {
        let gains = self.mark.and_then(|mark| fleet.gains_since(mark));
        self.mark = Some(fleet.mark());
        for (want, promising) in self.gang.wants.iter_mut().zip(&mut self.promising) {
            want.learn(&fleet.kinds);
            let has_room = |&node: &NodeIndex| {
                let machine = &fleet.machines[node];
                machine.open && want.slots(machine, &machine.room).is_ok()
            };
            match gains {
                Some(gains) => promising.extend(gains.iter().copied().filter(has_room)),
                None => *promising = (0..fleet.machines.len()).filter(has_room).collect(),
            }
        }
    }

    /// Whether each role by itself has enough slots in the rooms that a job may use.
    pub fn has_slots<'a>(
        &mut self,
        fleet: &'a Fleet,
        usable: impl Fn(NodeIndex) -> Option<&'a Room>,
    ) -> bool {
        self.gang.wants.iter().zip(&mut self.promising).all(|(want, promising)| {
            let (mut slots, mut filled) = (0, Vec::new());
            for &node in promising.iter() {
                let machine = &fleet.machines[node];
                match usable(node).map(|room| want.slots(machine, room)) {
                    Some(Ok(more)) => slots += more,
                    _ if machine.open && want.slots(machine, &machine.room).is_ok() => {}
                    _ => filled.push(node),
                }
                if slots >= want.demand.replicas {
                    break;
                }
            }
            for node in filled {
                promising.remove(&node);
            }
            slots >= want.demand.replicas
        })
    }

    /// In order, and each once.
    pub fn promising_nodes(&self) -> Vec<NodeIndex> {
        let mut nodes: Vec<NodeIndex> = self.promising.iter().flatten().copied().collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }
}

#[cfg(test)]
impl Queue {
    /// Checks that every index agrees with the entries, and gives the waiting jobs.
    pub fn check(&self, fleet: &Fleet) -> Vec<JobId> {
        let firsts = self.lanes.iter().map(|(id, lane)| (*lane.tickets.first().unwrap(), *id));
        assert_eq!(self.heads, firsts.collect());
        assert_eq!(
            self.lanes.values().map(|lane| lane.tickets.len()).sum::<usize>(),
            self.entries.len()
        );
        assert_eq!([self.by_shape.len(), self.priorities.values().sum()], [self.lanes.len(); 2]);
        for lane in self.lanes.values() {
            let (mut kept, mut fresh) = (lane.clone(), Lane { mark: None, ..lane.clone() });
            kept.catch_up(fleet);
            fresh.catch_up(fleet);
            assert!(
                kept.promising
                    .iter()
                    .zip(&fresh.promising)
                    .all(|(kept, fresh)| kept.is_superset(fresh))
            );
        }
        self.entries.keys().copied().collect()
    }
}
