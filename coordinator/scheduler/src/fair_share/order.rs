//! Whose turn it is, by dominant resource fairness: first the class that holds the least for its
//! weight, then that class's user who holds the least. Handing out resources in this order divides
//! them fairly, and leaves none over.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
};

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    node::resources::Resources,
    policy::Order,
};

use crate::{
    fair_share::ShareView,
    nodes::capacity::{amounts, dominant_share},
    policy::{
        accounts::Account,
        compiled::{ShareGroup, Tier},
    },
    queue::{
        Queue,
        entry::{QueueEntry, QueueKey},
        priority::{QueuePriority, SortKey},
        shape_class::ShapeClassId,
    },
    state::usage::DecayedUsage,
};

const LONG_WAIT: Seconds = Seconds::minutes(60);
/// The users of a class all have this weight.
const USER_WEIGHT: u32 = 100;

/// The place of a class or a user in the order. Lower goes first.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    /// The dominant share that is held, divided by the weight.
    share: u64,
    /// Set for a job that has hardly waited, once another user's job has waited long. Low recent
    /// usage then wins the new job no tie. Otherwise one long job after another would pass a heavy
    /// user's wide job.
    is_new: bool,
    /// Recent usage, counted in doublings, so that users with much the same usage are served in the
    /// order of their jobs.
    recent: u32,
    /// Breaks ties among those who hold something. If their jobs decided a tie, splitting work
    /// would win it.
    number: usize,
}

/// The job that one queue offers next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    /// `None` for a shared queue.
    rank: Option<Rank>,
    pub sort_key: SortKey,
    pub shape_class: ShapeClassId,
    pub queue: QueueKey,
    /// How many of the queue's jobs have had a turn in this pass, and did not start.
    pub failed_turns: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GroupTurn {
    precedence: (Tier, Reverse<usize>),
    rank: Rank,
    /// The key of the job that the group's first queue offers.
    sort_key: SortKey,
    position: usize,
}

/// The order in which one pass offers turns. It changes as jobs start.
#[derive(Clone)]
pub(crate) struct TurnOrder {
    groups: BinaryHeap<Reverse<GroupTurn>>,
    queues: Vec<BinaryHeap<Reverse<Turn>>>,
}

/// The ranks of a queue and of its share group.
#[derive(Clone, Copy)]
pub(crate) struct Ranks {
    group: Rank,
    queue: Option<Rank>,
}

impl Ranks {
    pub fn of(now: Timestamp, shares: ShareView<'_>, queue: QueueKey) -> Self {
        Self {
            group: rank_of_group(now, shares, queue.group),
            queue: rank_of_queue(now, shares, queue),
        }
    }
}

impl TurnOrder {
    pub fn new(now: Timestamp, shares: ShareView<'_>, queue: &Queue) -> Self {
        let mut firsts = Vec::new();
        for (&key, user_queue) in queue.user_queues() {
            if let Some((sort_key, shape_class)) = user_queue.first()
                && let Some(entry) = queue.entry(sort_key.job)
            {
                let rank = rank_of_queue(now, shares, key);
                firsts.push((
                    Turn { rank, sort_key, shape_class, queue: key, failed_turns: 0 },
                    entry.priority,
                ));
            }
        }
        let by_group = firsts.chunk_by(|a, b| a.0.queue.group == b.0.queue.group);
        let queues: Vec<_> = by_group.map(|firsts| turns_of_group(now, firsts)).collect();
        let groups = queues.iter().enumerate().filter_map(|(position, turns)| {
            let Reverse(first) = turns.peek()?;
            let group = first.queue.group;
            Some(Reverse(GroupTurn {
                precedence: (group.tier(), group.depth),
                rank: rank_of_group(now, shares, group),
                sort_key: first.sort_key,
                position,
            }))
        });
        Self { groups: groups.collect(), queues }
    }

    /// The turn that is due.
    pub fn current(&self) -> Option<Turn> {
        Some(self.queues[self.groups.peek()?.0.position].peek()?.0)
    }

    /// Moves the current queue on to its `next` job, or ends that queue's turns. `ranks` are given
    /// if the current job has started, which changes them.
    pub fn move_on(&mut self, next: Option<(SortKey, ShapeClassId)>, ranks: Option<Ranks>) {
        let Some(mut group) = self.groups.peek_mut() else { return };
        let queues = &mut self.queues[group.0.position];
        if let Some(mut current) = queues.peek_mut() {
            if let Some((sort_key, shape_class)) = next {
                let turn = &mut current.0;
                turn.sort_key = sort_key;
                turn.shape_class = shape_class;
                match ranks {
                    Some(ranks) => turn.rank = ranks.queue,
                    None => turn.failed_turns += 1,
                }
            } else {
                PeekMut::pop(current);
            }
        }
        let Some(Reverse(first)) = queues.peek() else {
            PeekMut::pop(group);
            return;
        };
        group.0.sort_key = first.sort_key;
        if let Some(ranks) = ranks {
            group.0.rank = ranks.group;
        }
    }
}

fn turns_of_group(now: Timestamp, firsts: &[(Turn, QueuePriority)]) -> BinaryHeap<Reverse<Turn>> {
    let any_has_waited = firsts.iter().any(|(turn, priority)| {
        priority.submitted_at + LONG_WAIT <= now && !turn.sort_key.is_for_growth()
    });
    let turns = firsts.iter().map(|&(mut turn, priority)| {
        let has_hardly_waited = now < priority.submitted_at + priority.expected_run.min(LONG_WAIT);
        if let Some(rank) = &mut turn.rank {
            rank.is_new = any_has_waited && has_hardly_waited && rank.share == 0;
        }
        Reverse(turn)
    });
    turns.collect()
}

/// A class or a user that competes for a share group's pools.
struct Competitor<'a> {
    held: Resources,
    recent: Option<&'a DecayedUsage>,
    weight: u32,
    number: usize,
}

fn rank(
    now: Timestamp,
    shares: ShareView<'_>,
    group: ShareGroup,
    competitor: Competitor<'_>,
) -> Rank {
    let Competitor { held, recent, weight, number } = competitor;
    let size = shares.capacity.size_of(shares.rules.pools[group.pool].reach.clone());
    let used = recent.map_or([0.0; 2], |recent| recent.decayed(now, shares.rules.policy.half_life));
    let of_all = used
        .into_iter()
        .zip(amounts(size))
        .filter(|(_, all)| *all > 0.0)
        .map(|(used, all)| used / all);
    let seconds = of_all.fold(0.0, f64::max) * 100.0 / f64::from(weight);
    let recent = seconds.ln_1p().div_euclid(2f64.ln()) as u32;
    // Whoever holds nothing goes first, so that the lightest class does not starve.
    if held.is_zero() {
        return Rank { share: 0, is_new: false, recent, number: 0 };
    }
    // Ranking by what it would hold with one more GPU leaves nobody a whole GPU short of their
    // share.
    let thousandths = if size.gpus.0 > 0 { size.gpus.0 } else { size.cpus.0.max(1) };
    let share = dominant_share(held, size) + 1000.0 / thousandths as f64;
    Rank { share: (share * 1e12 / f64::from(weight)).round() as u64, is_new: false, recent, number }
}

fn rank_of_group(now: Timestamp, shares: ShareView<'_>, group: ShareGroup) -> Rank {
    if shares.rules.policy.order != Order::Fair {
        return Rank::default();
    }
    let (name, class) = &shares.rules.classes[group.class];
    let held = shares.accounting.groups().get(&group).map(|usage| usage.held).unwrap_or_default();
    let recent = shares.state.records().recent.get(name).map(|(of_class, _)| of_class);
    rank(now, shares, group, Competitor { held, recent, weight: class.weight, number: group.class })
}

fn rank_of_queue(now: Timestamp, shares: ShareView<'_>, queue: QueueKey) -> Option<Rank> {
    let account = Account { group: queue.group, user: queue.user? };
    let user = Competitor {
        held: shares.accounting.held(account),
        recent: shares.recent_usage(account),
        weight: USER_WEIGHT,
        number: account.user,
    };
    Some(rank(now, shares, queue.group, user))
}

/// Counts the jobs before this one in its queue, plus one for each queue that goes first.
pub(crate) fn jobs_ahead(
    now: Timestamp,
    shares: ShareView<'_>,
    queue: &Queue,
    entry: &QueueEntry,
) -> usize {
    if !entry.is_listed {
        return 0;
    }
    let mut turns = TurnOrder::new(now, shares, queue);
    let mut queues_ahead = 0;
    while turns.current().is_some_and(|turn| turn.queue != entry.queue) {
        turns.move_on(None, None);
        queues_ahead += 1;
    }
    let user_queue = queue.user_queues().get(&entry.queue);
    user_queue.map_or(0, |jobs| queues_ahead + jobs.count_before(entry.priority.sort_key))
}
