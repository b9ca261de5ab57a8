//! Whose turn it is: the class that holds the least for its weight, then its user who holds the
//! least. Handing room out in this order divides it fairly, and leaves none over.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
    ops::Bound,
};

use remuda_common::{
    base::{time::Timestamp, units::Seconds},
    node::resources::Resources,
    policy::Order,
};

use crate::{
    Scheduler,
    books::Account,
    census::{amounts, dominant},
    order::{Standing, Ticket},
    queue::{Entry, LaneId, Line},
    rules::{Group, Tier},
    usage::Recent,
};

const LONG_WAIT: Seconds = Seconds::minutes(60);

/// Lower goes first.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    share: u64,
    /// Once another user's job has waited long, recent use wins no tie for one that has hardly waited.
    /// A heavy user's wide job would otherwise be passed by one long job after another.
    is_new: bool,
    /// In doublings, so that those who have used much the same are served in the order of their jobs.
    recent: u32,
    /// Among those who hold something. Were their jobs to decide a tie, splitting work would win it.
    number: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    /// None for a shared line.
    rank: Option<Rank>,
    pub ticket: Ticket,
    pub lane: LaneId,
    pub line: Line,
    /// How many of the line's jobs have had a turn.
    pub looks: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GroupTurn {
    precedence: (Tier, Reverse<usize>),
    rank: Rank,
    /// That of its first line.
    ticket: Ticket,
    position: usize,
}

#[derive(Clone)]
pub(crate) struct Turns {
    groups: BinaryHeap<Reverse<GroupTurn>>,
    lines: Vec<BinaryHeap<Reverse<Turn>>>,
}

impl Turns {
    pub fn next(&self) -> Option<Turn> {
        Some(self.lines[self.groups.peek()?.0.position].peek()?.0)
    }

    /// Moves the line whose turn it is on to another job, or ends its turns. `ranks` are its group's
    /// and its own, if they have changed.
    pub fn move_on(&mut self, to: Option<(Ticket, LaneId)>, ranks: Option<(Rank, Option<Rank>)>) {
        let Some(mut group) = self.groups.peek_mut() else { return };
        let lines = &mut self.lines[group.0.position];
        match (lines.peek_mut(), to) {
            (Some(mut turn), Some((ticket, lane))) => {
                let (rank, looks) =
                    ranks.map_or((turn.0.rank, turn.0.looks + 1), |(_, own)| (own, turn.0.looks));
                turn.0 = Turn { rank, ticket, lane, looks, ..turn.0 };
            }
            (turn, _) => drop(turn.map(PeekMut::pop)),
        }
        match lines.peek() {
            Some(first) => {
                group.0 = GroupTurn {
                    ticket: first.0.ticket,
                    rank: ranks.map_or(group.0.rank, |(rank, _)| rank),
                    ..group.0
                }
            }
            None => drop(PeekMut::pop(group)),
        }
    }
}

impl Scheduler {
    fn rank(
        &self,
        now: Timestamp,
        size: Resources,
        (held, recent): (Resources, Option<&Recent>),
        (weight, number): (u32, usize),
    ) -> Rank {
        let used = recent.map_or([0.0; 2], |recent| recent.faded(now, self.rules.policy.half_life));
        let of_all = used
            .into_iter()
            .zip(amounts(size))
            .filter(|(_, all)| *all > 0.0)
            .map(|(used, all)| used / all);
        let seconds = of_all.fold(0.0, f64::max) * 100.0 / f64::from(weight);
        // By what it would hold with one more GPU, nobody ends a whole GPU short of their share. But
        // whoever holds nothing goes first, so that the lightest class does not starve.
        let one = 1000.0 / if size.gpus.0 > 0 { size.gpus.0 } else { size.cpus.0.max(1) } as f64;
        let part = if held.is_zero() { 0.0 } else { dominant(held, size) + one };
        Rank {
            share: (part * 1e12 / f64::from(weight)).round() as u64,
            is_new: false,
            recent: seconds.ln_1p().div_euclid(2f64.ln()) as u32,
            number: if held.is_zero() { 0 } else { number },
        }
    }

    fn size_for(&self, group: Group) -> Resources {
        self.census.size_of(self.rules.pools[group.pool].reach.clone())
    }

    fn rank_of_group(&self, now: Timestamp, group: Group) -> Rank {
        if self.rules.policy.order != Order::Fair {
            return Rank::default();
        }
        let (name, class) = &self.rules.classes[group.class];
        let held = self.books.groups.get(&group).map(|tally| tally.held).unwrap_or_default();
        self.rank(
            now,
            self.size_for(group),
            (held, self.state.records().recent.get(name).map(|(all, _)| all)),
            (class.weight, group.class),
        )
    }

    pub(crate) fn recent_of(&self, account: Account) -> Option<&Recent> {
        let (_, users) =
            self.state.records().recent.get(&self.rules.classes[account.group.class].0)?;
        users.get(self.books.name(account.user))
    }

    fn rank_of_line(&self, now: Timestamp, Line { group, user }: Line) -> Option<Rank> {
        let account = Account { group, user: user? };
        Some(self.rank(
            now,
            self.size_for(group),
            (self.books.held(account), self.recent_of(account)),
            (100, account.user),
        ))
    }

    pub(crate) fn ranks(&self, now: Timestamp, line: Line) -> (Rank, Option<Rank>) {
        (self.rank_of_group(now, line.group), self.rank_of_line(now, line))
    }

    pub(crate) fn turns(&self, now: Timestamp) -> Turns {
        let firsts = self.queue.lines.iter().filter_map(|(&line, members)| {
            let (ticket, lane) = members.heads(Bound::Unbounded).next()?;
            Some((
                Turn { rank: self.rank_of_line(now, line), ticket, lane, line, looks: 0 },
                self.queue.entry(ticket.job)?.standing,
            ))
        });
        let of_group = |firsts: &[(Turn, Standing)]| {
            let any_has_waited = firsts.iter().any(|(turn, standing)| {
                standing.submitted_at + LONG_WAIT <= now && !turn.ticket.is_for_growth()
            });
            let turns = firsts.iter().map(|&(turn, standing)| {
                let is_new = any_has_waited
                    && now < standing.submitted_at + standing.expected_run.min(LONG_WAIT);
                Reverse(Turn {
                    rank: turn.rank.map(|rank| Rank { is_new: is_new && rank.share == 0, ..rank }),
                    ..turn
                })
            });
            turns.collect()
        };
        let lines: Vec<BinaryHeap<_>> = Vec::from_iter(firsts)
            .chunk_by(|a, b| a.0.line.group == b.0.line.group)
            .map(of_group)
            .collect();
        let groups = lines.iter().enumerate().filter_map(|(position, turns)| {
            let Turn { ticket, line: Line { group, .. }, .. } = turns.peek()?.0;
            Some(Reverse(GroupTurn {
                precedence: (group.tier(), group.depth),
                rank: self.rank_of_group(now, group),
                ticket,
                position,
            }))
        });
        Turns { groups: groups.collect(), lines }
    }

    /// Those before it in its line, and one for each line that goes first.
    pub(crate) fn jobs_ahead(&self, now: Timestamp, entry: &Entry) -> usize {
        let mut turns = self.turns(now);
        let mut lines_ahead = 0;
        while turns.next().is_some_and(|turn| turn.line != entry.line) {
            turns.move_on(None, None);
            lines_ahead += 1;
        }
        let own = self.queue.lines.get(&entry.line).filter(|_| entry.is_listed);
        own.map_or(0, |own| lines_ahead + own.before(entry.standing.ticket))
    }
}
