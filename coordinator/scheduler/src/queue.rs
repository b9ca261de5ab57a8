//! The waiting jobs. Each stands in a line, which says when its turn comes, and in a lane of one
//! shape, which says where it fits. Of a line's jobs in one lane only the first is ever tried, and
//! only on the nodes that have gained room since that lane was last tried. So a pass costs by users,
//! shapes and change, not by jobs or nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use remuda_common::{base::ids::JobId, node::resources::Resources};

use crate::{
    access::Leave,
    books::{Account, Payer, UserIndex},
    fleet::{Fleet, NodeIndex, Room},
    gang::{Gang, Shape},
    order::{Standing, Ticket},
    rules::Group,
};

pub(crate) type LaneId = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Line {
    pub group: Group,
    /// Without one, the line is shared, and goes before the users' own.
    pub user: Option<UserIndex>,
}

impl Line {
    pub fn new(account: Account, is_shared: bool) -> Self {
        Self { group: account.group, user: (!is_shared).then_some(account.user) }
    }
}

/// The next unit of a job.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry {
    pub standing: Standing,
    pub line: Line,
    pub lane: LaneId,
    pub payer: Payer,
    /// What it counts for in a share.
    pub ask: Resources,
    /// Otherwise it gets no turn: a brake is on, or it has claimed all the room that it needs.
    pub is_listed: bool,
}

impl Entry {
    pub fn job(&self) -> JobId {
        self.standing.ticket.job
    }
}

#[derive(Clone)]
pub(crate) struct Lane {
    pub shape: Arc<Shape>,
    pub gang: Gang,
    entries: usize,
    listed: usize,
    /// For each role, all the nodes that had room for it at the fleet's `mark`, and maybe more.
    promising: Vec<BTreeSet<NodeIndex>>,
    mark: Option<usize>,
    /// Whether the open nodes could hold it if they were idle, at one of the fleet's layouts.
    pub possible: Option<(u64, bool)>,
    /// The least that it could be charged, likewise.
    pub least: Option<(u64, Resources)>,
    /// The last sweep in which it found no room, and the reservations that it could then pass.
    pub failed: Option<(u64, Leave)>,
}

#[derive(Default, Clone)]
pub(crate) struct Members {
    all: BTreeSet<(LaneId, Ticket)>,
    /// The first of each lane.
    heads: BTreeMap<Ticket, LaneId>,
    /// How many have each priority.
    priorities: BTreeMap<i32, usize>,
}

impl Members {
    fn head_of(&self, lane: LaneId) -> Option<Ticket> {
        self.all
            .range((lane, Ticket::FIRST)..)
            .next()
            .filter(|(own, _)| *own == lane)
            .map(|(_, ticket)| *ticket)
    }

    fn change(&mut self, entry: &Entry, joins: bool) {
        let member = (entry.lane, entry.standing.ticket);
        let priority = entry.standing.priority;
        self.head_of(entry.lane).and_then(|head| self.heads.remove(&head));
        let count = self.priorities.entry(priority).or_default();
        if joins {
            *count += usize::from(self.all.insert(member));
        } else {
            *count -= usize::from(self.all.remove(&member));
        }
        if *count == 0 {
            self.priorities.remove(&priority);
        }
        self.heads.extend(self.head_of(entry.lane).map(|head| (head, entry.lane)));
    }

    pub fn heads(&self, from: Bound<Ticket>) -> impl Iterator<Item = (Ticket, LaneId)> {
        self.heads.range((from, Bound::Unbounded)).map(|(ticket, lane)| (*ticket, *lane))
    }

    pub fn before(&self, ticket: Ticket) -> usize {
        self.all.iter().filter(|(_, other)| *other < ticket).count()
    }

    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.keys().next().copied()
    }
}

#[derive(Default, Clone)]
pub(crate) struct Queue {
    lanes: Vec<Option<Box<Lane>>>,
    unused_lanes: Vec<LaneId>,
    by_shape: BTreeMap<Arc<Shape>, LaneId>,
    /// How many lanes have a job in a line.
    pub listed_lanes: usize,
    pub lines: BTreeMap<Line, Members>,
    entries: BTreeMap<JobId, Entry>,
}

impl Queue {
    /// Puts a job in afresh, or takes it out. The entry's lane is set here.
    pub fn file(&mut self, job: JobId, new: Option<(Entry, Shape)>, fleet: &Fleet) {
        // The new lane is found first, so that a job that stays in its lane keeps what that knows.
        let new = new.map(|(entry, shape)| Entry { lane: self.open_lane(shape, fleet), ..entry });
        if let Some(old) = self.entries.remove(&job) {
            self.list(&old, false);
            self.leave_lane(old.lane);
        }
        if let Some(new) = new {
            self.list(&new, true);
            self.entries.insert(job, new);
        }
    }

    fn open_lane(&mut self, shape: Shape, fleet: &Fleet) -> LaneId {
        let id =
            self.by_shape.get(&shape).copied().or_else(|| self.unused_lanes.pop()).unwrap_or_else(
                || {
                    self.lanes.push(None);
                    self.lanes.len() - 1
                },
            );
        let lane = self.lanes[id].get_or_insert_with(|| {
            let gang = Gang::new(&shape, &fleet.kinds);
            let shape = Arc::new(shape);
            self.by_shape.insert(shape.clone(), id);
            let promising = vec![BTreeSet::new(); gang.wants.len()];
            Box::new(Lane {
                shape,
                gang,
                entries: 0,
                listed: 0,
                promising,
                mark: None,
                possible: None,
                least: None,
                failed: None,
            })
        });
        lane.entries += 1;
        id
    }

    fn leave_lane(&mut self, id: LaneId) {
        for lane in self.lanes[id].iter_mut() {
            lane.entries -= 1;
        }
        if let Some(lane) = self.lanes[id].take_if(|lane| lane.entries == 0) {
            self.by_shape.remove(&lane.shape);
            self.unused_lanes.push(id);
        }
    }

    fn list(&mut self, entry: &Entry, joins: bool) {
        let Some(lane) = self.lanes[entry.lane].as_mut().filter(|_| entry.is_listed) else {
            return;
        };
        self.listed_lanes -= usize::from(lane.listed > 0);
        lane.listed = if joins { lane.listed + 1 } else { lane.listed - 1 };
        self.listed_lanes += usize::from(lane.listed > 0);
        let members = self.lines.entry(entry.line).or_default();
        members.change(entry, joins);
        if members.all.is_empty() {
            self.lines.remove(&entry.line);
        }
    }

    pub fn entry(&self, job: JobId) -> Option<Entry> {
        self.entries.get(&job).copied()
    }

    pub fn lane(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(id)?.as_deref()
    }

    /// A lane that knows of every kind of GPU and every gain of room so far.
    pub fn current_lane(&mut self, id: LaneId, fleet: &Fleet) -> Option<&mut Lane> {
        let lane = self.lanes.get_mut(id)?.as_deref_mut()?;
        lane.catch_up(fleet);
        Some(lane)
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
            let mut slots = 0;
            let mut filled = Vec::new();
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
        let mut fresh = Self::default();
        for (job, entry) in &self.entries {
            fresh.file(
                *job,
                Some((*entry, Shape::clone(&self.lane(entry.lane).unwrap().shape))),
                fleet,
            );
        }
        let outline = |queue: &Self| {
            let lines = queue.lines.iter().map(|(line, members)| {
                (
                    *line,
                    members.heads.keys().copied().collect::<Vec<_>>(),
                    members.priorities.clone(),
                )
            });
            (Vec::from_iter(lines), queue.listed_lanes, queue.by_shape.len())
        };
        assert_eq!(outline(self), outline(&fresh));
        for lane in self.lanes.iter().flatten().map(Box::as_ref) {
            let mut kept = lane.clone();
            let mut fresh = Lane { mark: None, ..lane.clone() };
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
