//! One pass over the queue. Claims are served first. Then, from the highest class priority down,
//! the jobs with reservations are served, and then every queue in its turn.

use std::ops::Bound;

use remuda_common::base::{ids::JobId, time::Timestamp};

use crate::{
    engine::{
        Scheduler,
        start::{Obstacle, StartOutcome},
    },
    explain::decision_trace::describe_wait,
    fair_share::{
        entitlement::Entitlements,
        order::{Ranks, Turn, TurnOrder},
    },
    invariant::Checked,
    policy::compiled::{Tier, WorkKind},
    queue::{entry::QueueEntry, priority::SortKey, shape_class::ShapeClassId},
    scaling::speculation::{CopyPlan, plan_copy},
    state::event::Event,
    timers::{Timer, earliest},
};

/// How many steps a pass takes in one go, so that it holds up no heartbeats or requests. Passing
/// over one job is one step.
const BUDGET: usize = 65_536;

const STEPS_PER_TRY: usize = 8;

const STEPS_PER_START: usize = 256;

const NODES_PER_STEP: usize = 4;

/// After this many turns, a pass stops trying every job of a queue.
const THOROUGH_TURNS: usize = 1024;

/// Past `THOROUGH_TURNS`, a pass tries this many of each queue's jobs, and then only jobs whose
/// shape has not failed.
const THOROUGH_TURNS_PER_QUEUE: u32 = 2;

/// How far a pass has come.
#[derive(Default, Clone)]
pub(super) struct Pass {
    /// `None` until the pass has begun.
    turns: Option<TurnOrder>,
    turns_taken: usize,
    /// The tier whose reservations have been served.
    served_tier: Option<Tier>,
    /// When time alone will let some job do more.
    wake_at: Option<Timestamp>,
}

impl Pass {
    pub fn wake_by(&mut self, at: Timestamp) {
        self.wake_at = earliest(self.wake_at, Some(at));
    }
}

impl Scheduler {
    /// Asks for a pass from the top of the queue, in place of any that is under way.
    pub(super) fn request_pass(&mut self) {
        self.pass = Some(Pass::default());
    }

    /// Goes on with the current pass, as far as its budget allows.
    pub(super) fn run_pass(&mut self, now: Timestamp) {
        let Some(mut pass) = self.pass.take() else { return };
        if self.rules.policy.paused || self.state.records().awaits_review {
            return;
        }
        self.placer.refresh_model(self.nodes.index());
        let mut turns = pass.turns.take().unwrap_or_else(|| self.begin_pass(now));
        let mut steps = 0;
        while let Some(turn) = turns.current() {
            if steps >= BUDGET {
                // If an event has asked for a new pass meanwhile, that one wins.
                self.pass.get_or_insert(Pass { turns: Some(turns), ..pass });
                return;
            }
            let tier = turn.queue.group.tier();
            if pass.served_tier.replace(tier) != Some(tier)
                && self.serve_reservations(now, tier, &mut pass)
            {
                // A job has started out of turn, so the order of turns is out of date.
                return self.request_pass();
            }
            let nodes_behind = self
                .queue
                .find_class(turn.shape_class)
                .map_or(0, |class| class.nodes_behind(self.nodes.index()));
            steps += STEPS_PER_TRY + nodes_behind / NODES_PER_STEP;
            pass.turns_taken += 1;
            let is_served = self.queue.listed_entry(turn.sort_key.job).is_some_and(|entry| {
                let result = self.take_turn(now, &entry, &mut pass);
                self.or_report(result) == Some(true)
            });
            if is_served {
                steps += STEPS_PER_START;
                // The same job may have another unit waiting.
                let user_queue = self.queue.user_queues().get(&turn.queue);
                let next =
                    user_queue.and_then(|jobs| jobs.heads(Bound::Included(turn.sort_key)).next());
                turns.move_on(next, Some(Ranks::of(now, self.shares(), turn.queue)));
            } else {
                turns.move_on(self.next_in_queue(turn, &pass, &mut steps), None);
            }
        }
        self.end_pass(now, pass);
    }

    fn begin_pass(&mut self, now: Timestamp) -> TurnOrder {
        self.queue.begin_sweep();
        self.backfill.begin_pass(now);
        self.preemptor.begin_pass();
        let entitlements = if self.queue.user_queues().is_empty() {
            Entitlements::default()
        } else {
            Entitlements::compute(self.shares())
        };
        self.fair_share.set_entitlements(entitlements);
        self.drop_lapsed_quota_holds();
        self.drop_lapsed_reservations(now);
        self.retime_reservations(now);
        for job in self.state.index().claimants.clone() {
            let result = self.serve_claims(now, job);
            self.or_report(result);
        }
        TurnOrder::new(now, self.shares(), &self.queue)
    }

    fn end_pass(&mut self, now: Timestamp, mut pass: Pass) {
        // Whatever is still free now is of no use to any waiting job.
        for job in self.scaler.speculators().clone() {
            let result = self.speculate(now, job, &mut pass);
            self.or_report(result);
        }
        for job in self.trace.traced_jobs() {
            let result = self.trace_wait(now, job, &mut pass);
            self.or_report(result);
        }
        self.timers.set(Timer::Pass, earliest(self.backfill.next_review(), pass.wake_at));
    }

    /// The job that a queue offers after one that could not start.
    fn next_in_queue(
        &self,
        turn: Turn,
        pass: &Pass,
        steps: &mut usize,
    ) -> Option<(SortKey, ShapeClassId)> {
        if self.backfill.blocker_in(self.rules.root_pool_of(turn.queue.group)).is_some() {
            return None;
        }
        let mut later =
            self.queue.user_queues().get(&turn.queue)?.heads(Bound::Excluded(turn.sort_key));
        if pass.turns_taken < THOROUGH_TURNS || turn.failed_turns + 1 < THOROUGH_TURNS_PER_QUEUE {
            return later.next();
        }
        if !self.queue.has_untried_classes() {
            return None;
        }
        for (sort_key, class) in later {
            *steps += 1;
            if self.queue.failure_of(class).is_none() {
                return Some((sort_key, class));
            }
        }
        None
    }

    /// Tries each way of getting resources for a job, from the least disruptive on. Returns whether
    /// the job has got them, now or for when its victims have left.
    fn take_turn(&mut self, now: Timestamp, entry: &QueueEntry, pass: &mut Pass) -> Checked<bool> {
        let root_pool = self.rules.root_pool_of(entry.queue.group);
        if self.backfill.blocker_in(root_pool).is_some() {
            return Ok(false);
        }
        let StartOutcome::Blocked(obstacle) = self.try_to_start(now, entry)? else {
            return Ok(true);
        };
        if self.displace_copies(now, entry)? {
            return Ok(false);
        }
        if obstacle == Obstacle::NoRoom && self.try_handover(now, entry, pass)? {
            return Ok(true);
        }
        if self.try_to_preempt(now, entry, pass)? {
            return Ok(true);
        }
        match obstacle {
            Obstacle::OverQuota => self.try_to_hold_quota(now, entry, pass)?,
            Obstacle::NoRoom if self.rules.policy.backfill => {
                self.try_to_reserve(now, entry, pass)?
            }
            Obstacle::NoRoom => {
                if entry.queue.group.kind != WorkKind::Booked && self.is_possible(entry)? {
                    self.backfill.block_pool(root_pool, entry.job());
                }
            }
        }
        Ok(false)
    }

    fn speculate(&mut self, now: Timestamp, job: JobId, pass: &mut Pass) -> Checked<()> {
        loop {
            match plan_copy(&self.pass_view(now), job)? {
                CopyPlan::Ready { task, grant } => {
                    self.commit(now, Event::TaskDuplicated { at: now, job, task, grant })
                }
                CopyPlan::NotBefore(at) => {
                    pass.wake_by(at);
                    return Ok(());
                }
                CopyPlan::None => return Ok(()),
            }
        }
    }

    fn trace_wait(&mut self, now: Timestamp, job: JobId, pass: &mut Pass) -> Checked<()> {
        let Some(entry) = self.queue.entry(job) else { return Ok(()) };
        if let Some(at) = self.trace.next_description_at(job)
            && at > now
        {
            pass.wake_by(at);
            return Ok(());
        }
        let view = self.pass_view(now);
        let candidate = view.candidate(&entry)?;
        let reason = self.viewer(now).summary(candidate.job).reason;
        let text = describe_wait(&view, &candidate, reason);
        self.trace.on_wait(now, job, text);
        Ok(())
    }
}
