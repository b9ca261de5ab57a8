//! One pass over the queue: claims first, and then, from the highest class priority down, reserved
//! jobs and every line in its turn.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use remuda_common::base::{ids::JobId, time::Timestamp};

use crate::{
    Scheduler,
    books::Account,
    entitlement::Entitlements,
    order::Ticket,
    queue::{Entry, LaneId},
    quota::Hold,
    rules::{Kind, PoolIndex, Tier},
    starting::Block,
    turns::{Turn, Turns},
};

/// Steps in one go, so that heartbeats and requests are not held up. Passing over a job is one step.
const BUDGET: usize = 65_536;
const STEPS_PER_TRY: usize = 8;
const STEPS_PER_START: usize = 256;
const NODES_PER_STEP: usize = 4;
/// After so many turns, a line's later jobs are tried only in lanes that have not failed yet.
const THOROUGH_TURNS: usize = 1024;
const THOROUGH_LOOKS: u32 = 2;

/// How far the current pass has come.
#[derive(Default, Clone)]
pub(crate) struct Pass {
    turns: Option<Turns>,
    turns_taken: usize,
    /// The tier whose reservations have been served.
    served: Option<Tier>,
    /// How many lanes have found no room, in which sweep.
    pub failed_lanes: (u64, usize),
    /// Attempts that searches for victims have looked at.
    pub examined: usize,
    /// The trees in which a job needs nodes that are reserved.
    pub awaits_nodes: BTreeSet<PoolIndex>,
    wake_at: Option<Timestamp>,
}

impl Pass {
    /// Time alone will let a job do more by then.
    pub fn wake_by(&mut self, at: Timestamp) {
        self.wake_at = Some(self.wake_at.map_or(at, |known| known.min(at)));
    }
}

/// What the latest pass has found. Explanations go by it too.
#[derive(Default, Clone)]
pub(crate) struct Verdicts {
    pub entitlements: Entitlements,
    /// These last from pass to pass, the oldest first.
    pub holds: Vec<Hold>,
    /// Until when a user may reserve again while over their share.
    pub floors: BTreeMap<Account, Timestamp>,
    /// With backfill off, the job that nothing in its tree may pass.
    pub blockers: BTreeMap<PoolIndex, JobId>,
}

impl Scheduler {
    pub(crate) fn tree_of(&self, entry: &Entry) -> PoolIndex {
        self.rules.tree_of(entry.line.group)
    }

    /// Goes on with the current pass, as far as its budget allows.
    pub(crate) fn run_pass(&mut self, now: Timestamp) {
        let Some(mut pass) = self.pass.take().filter(|_| !self.rules.policy.paused) else { return };
        self.mix.learn(&self.fleet.kinds);
        let mut turns = pass.turns.take().unwrap_or_else(|| self.open_pass(now, &mut pass));
        let mut steps = 0;
        while let Some(turn) = turns.next() {
            if steps >= BUDGET {
                self.pass.get_or_insert(Pass { turns: Some(turns), ..pass });
                return;
            }
            let tier = turn.line.group.tier();
            if pass.served.replace(tier) != Some(tier)
                && self.serve_reservations(now, tier, &mut pass)
            {
                // The turns are out of date.
                return self.begin_pass();
            }
            steps += STEPS_PER_TRY
                + self.queue.lane(turn.lane).map_or(0, |lane| lane.nodes_behind(&self.fleet))
                    / NODES_PER_STEP;
            pass.turns_taken += 1;
            let entry = self.queue.entry(turn.ticket.job).filter(|entry| entry.is_listed);
            if entry.is_some_and(|entry| self.take_turn(now, &entry, &mut pass)) {
                steps += STEPS_PER_START;
                let next = self
                    .queue
                    .lines
                    .get(&turn.line)
                    .and_then(|line| line.heads(Bound::Included(turn.ticket)).next());
                turns.move_on(next, Some(self.ranks(now, turn.line)));
            } else {
                turns.move_on(self.next_in_line(turn, &pass, &mut steps), None);
            }
        }
        self.speculate(now, &mut pass);
        self.trace_waits(now, &mut pass);
        self.pass_due_at =
            self.reservations.iter().map(|held| held.review_at).chain(pass.wake_at).min();
    }

    fn open_pass(&mut self, now: Timestamp, pass: &mut Pass) -> Turns {
        self.sweep += 1;
        let entitlements =
            if self.queue.lines.is_empty() { Entitlements::default() } else { self.entitlements() };
        self.verdicts.entitlements = entitlements;
        self.verdicts.blockers = BTreeMap::new();
        self.verdicts.floors.retain(|_, until| *until > now);
        self.drop_lapsed_holds();
        self.drop_lapsed_reservations(now);
        self.retime_reservations(now);
        self.serve_claims(now, pass);
        self.turns(now)
    }

    fn next_in_line(&self, turn: Turn, pass: &Pass, steps: &mut usize) -> Option<(Ticket, LaneId)> {
        let mut heads = self.queue.lines.get(&turn.line)?.heads(Bound::Excluded(turn.ticket));
        if self.verdicts.blockers.contains_key(&self.rules.tree_of(turn.line.group)) {
            return None;
        }
        if pass.turns_taken < THOROUGH_TURNS || turn.looks + 1 < THOROUGH_LOOKS {
            return heads.next();
        }
        let is_any_left = pass.failed_lanes < (self.sweep, self.queue.listed_lanes);
        let has_failed = |lane| {
            self.queue
                .lane(lane)
                .and_then(|lane| lane.failed)
                .is_some_and(|(sweep, _)| sweep == self.sweep)
        };
        is_any_left.then(|| heads.inspect(|_| *steps += 1).find(|(_, lane)| !has_failed(*lane)))?
    }

    /// Whether any of them started.
    fn serve_reservations(&mut self, now: Timestamp, tier: Tier, pass: &mut Pass) -> bool {
        let of_tier = self.reservations.iter().filter(|held| held.entry.line.group.tier() == tier);
        let mut any_started = false;
        for (job, is_private) in
            of_tier.map(|held| (held.entry.job(), held.is_private)).collect::<Vec<_>>()
        {
            let Some(entry) = self.queue.entry(job) else { continue };
            any_started |= !is_private && self.try_to_start(now, &entry, pass).is_ok();
            self.review_reservation(now, &entry);
        }
        any_started || self.serve_the_oldest(now, tier, pass)
    }

    /// Whether it has got its room, now or for when its victims have left.
    fn take_turn(&mut self, now: Timestamp, entry: &Entry, pass: &mut Pass) -> bool {
        let tree = self.tree_of(entry);
        let kind = entry.line.group.kind;
        if self.verdicts.blockers.contains_key(&tree) {
            return false;
        }
        let Err(block) = self.try_to_start(now, entry, pass) else { return true };
        if self.displace_duplicates(now, entry) {
            return false;
        }
        if (matches!(block, Block::Room) && self.try_to_overlap(now, entry, pass))
            || self.try_to_preempt(now, entry, pass)
        {
            return true;
        }
        match block {
            Block::Room if self.rules.policy.backfill => self.try_to_reserve(now, entry, pass),
            Block::Room if kind != Kind::Booked && self.is_possible(entry.lane) => {
                self.verdicts.blockers.insert(tree, entry.job());
            }
            Block::Room => {}
            Block::Quota => self.try_to_hold_quota(now, entry, pass),
        }
        false
    }

    fn drop_lapsed_holds(&mut self) {
        for hold in std::mem::take(&mut self.verdicts.holds) {
            if let Some(entry) = self.queue.entry(hold.job).filter(|entry| entry.is_listed)
                && !self.is_over_share(&entry, self.books.held(entry.payer.account))
                && self.headroom(entry.payer).could_allow(hold.amount)
                && self.is_possible(entry.lane)
            {
                self.verdicts.holds.push(hold);
            }
        }
    }

    /// Small jobs would otherwise take each piece of a quota as it came free.
    fn try_to_hold_quota(&mut self, now: Timestamp, entry: &Entry, pass: &mut Pass) {
        let amount = self.least_charge(entry.lane);
        let payer = entry.payer;
        let headroom = self.headroom(entry.payer);
        let Some(full) = headroom.first_full(amount).filter(|_| headroom.could_allow(amount))
        else {
            return;
        };
        let is_as_strong = |hold: &Hold| hold.payer.account.group.tier() <= entry.line.group.tier();
        if !self.verdicts.holds.iter().any(|hold| hold.only == Some(full) && is_as_strong(hold))
            && (!self.rules.policy.backfill || self.has_earned(now, entry, pass))
            && self.is_possible(entry.lane)
        {
            self.verdicts.holds.push(Hold { job: entry.job(), payer, amount, only: Some(full) });
        }
    }
}
