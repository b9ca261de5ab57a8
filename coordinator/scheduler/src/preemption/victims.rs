//! Which work a waiting job may preempt, and for what reason.

use std::collections::BTreeMap;

use remuda_common::{
    base::{
        ids::{AttemptId, JobId},
        time::Timestamp,
    },
    node::resources::Resources,
    policy::Preempt,
};

use crate::{
    allocation::{Candidate, PassView},
    fair_share::{ShareView, accounting::ChargeSource, quota::Headroom},
    invariant::Checked,
    nodes::capacity::dominant_share,
    policy::{
        accounts::{Account, ChargeKey},
        compiled::WorkKind,
    },
    queue::entry::QueueEntry,
    state::job::{Attempt, Job},
    timers::earliest,
};

/// Why a unit may be preempted. Units with an earlier reason are taken first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PreemptionReason {
    /// The unit has been asked to stop already.
    Leaving,
    Opportunistic,
    LowerPriority,
    OverShare,
    /// A task that another of the same user's jobs has added.
    Shrink,
    /// The unit is small, and can start again elsewhere at once.
    Move,
}

/// A unit that holds resources.
pub(crate) struct Victim<'a> {
    pub job: &'a Job,
    pub unit: Option<u32>,
    pub charge_key: ChargeKey,
    /// Each attempt, with the share that it uses.
    pub attempts: Vec<(&'a Attempt, Resources)>,
    share: Resources,
    /// The unit's fraction of the cluster, times how long it has run.
    pub invested: u64,
}

/// A victim's position among the [`Victims`].
pub(crate) type VictimId = usize;

/// The units that one search has looked at, and what taking some of them would free.
pub(crate) struct Victims<'a> {
    now: Timestamp,
    shares: ShareView<'a>,
    asker: QueueEntry,
    asker_priority: i32,
    /// Work below this fraction of the cluster may be moved for the asker. Zero if none may.
    moves_below: f64,
    all: Vec<Victim<'a>>,
    by_unit: BTreeMap<(JobId, Option<u32>), VictimId>,
    /// How many taken victims include each attempt. A gang includes the tasks that its job has
    /// added.
    freed: BTreeMap<AttemptId, u32>,
    lost_by_account: BTreeMap<Account, Resources>,
    lost_by_job: BTreeMap<JobId, Resources>,
    /// When the first victim that was spared for being too young may be taken.
    pub retry_at: Option<Timestamp>,
}

impl<'a> Victims<'a> {
    pub fn new(view: &PassView<'a>, asker: &Candidate<'_>, moves_below: f64) -> Self {
        Self {
            now: view.now,
            shares: view.shares,
            asker: asker.entry,
            asker_priority: asker.job.accepted.spec.priority,
            moves_below,
            all: Vec::new(),
            by_unit: BTreeMap::new(),
            freed: BTreeMap::new(),
            lost_by_account: BTreeMap::new(),
            lost_by_job: BTreeMap::new(),
            retry_at: None,
        }
    }

    pub fn get(&self, victim: VictimId) -> &Victim<'a> {
        &self.all[victim]
    }

    /// The unit that must go for this attempt to go. `None` if the attempt is never preempted.
    pub fn unit_of(&mut self, job: &'a Job, attempt: &Attempt) -> Checked<Option<VictimId>> {
        let ShareView { state, rules, capacity, accounting, .. } = self.shares;
        let charge_key = accounting.charge_of_job(job.id)?.key;
        let is_protected = charge_key.allotment.is_some() || job.id == self.asker.job();
        if (attempt.is_staying() && is_protected) || state.overlaps(attempt) {
            return Ok(None);
        }
        let unit = if attempt.is_staying() { attempt.unit() } else { Some(attempt.id.task) };
        if let Some(known) = self.by_unit.get(&(job.id, unit)) {
            return Ok(Some(*known));
        }

        let task_shares = capacity.task_shares(rules, &job.accepted.spec);
        let total = capacity.total();
        let mut attempts = Vec::new();
        let mut invested = 0.0;
        for attempt in job.attempts_of(unit) {
            let share = task_shares[attempt.grant.role].times(attempt.is_staying().into());
            let run_ms = self.now.since(attempt.started_at.unwrap_or(self.now)).as_millis() + 1;
            invested += dominant_share(share, total) * 1e6 * run_ms as f64;
            attempts.push((attempt, share));
        }
        let share = attempts.iter().map(|(_, share)| *share).sum();
        let id = self.all.len();
        self.all.push(Victim { job, unit, charge_key, attempts, share, invested: invested as u64 });
        self.by_unit.insert((job.id, unit), id);
        Ok(Some(id))
    }

    pub fn is_freed(&self, attempt: AttemptId) -> bool {
        self.freed.get(&attempt) > Some(&0)
    }

    pub fn is_taken(&self, victim: VictimId) -> bool {
        self.all[victim].attempts.iter().all(|(attempt, _)| self.is_freed(attempt.id))
    }

    pub fn set_taken(&mut self, victim: VictimId, is_taken: bool) {
        let Victim { job, charge_key, attempts, .. } = &self.all[victim];
        for (attempt, share) in attempts {
            let count = self.freed.entry(attempt.id).or_default();
            *count = if is_taken { *count + 1 } else { *count - 1 };
            if *count == u32::from(is_taken) {
                for lost in [
                    self.lost_by_account.entry(charge_key.account).or_default(),
                    self.lost_by_job.entry(job.id).or_default(),
                ] {
                    *lost = if is_taken { *lost + *share } else { *lost - *share };
                }
            }
        }
    }

    /// The headroom that would be left once the taken victims had stopped.
    pub fn headroom_after(&self, before: &Headroom) -> Headroom {
        let mut headroom = before.clone();
        for (id, _) in self.freed.iter().filter(|(_, count)| **count > 0) {
            if let Some(charge) = self.shares.accounting.charge_of(ChargeSource::Job(id.job))
                && let Some((_, attempt)) = self.shares.state.live_attempt(*id)
            {
                headroom.release(charge.key, attempt.grant.resources());
            }
        }
        headroom
    }

    /// Why the victim may be taken now, on top of those that are taken already.
    pub fn reason(&mut self, victim: VictimId) -> Option<PreemptionReason> {
        let victim = &self.all[victim];
        let reason = self.reason_once_old_enough(victim)?;
        if reason <= PreemptionReason::Opportunistic {
            return Some(reason);
        }
        let ready_times = victim.attempts.iter().map(|(attempt, _)| {
            let after_min_run = attempt.began_at() + self.shares.rules.policy.min_run;
            match attempt.preempt_exempt_until {
                Some(until) if reason > PreemptionReason::LowerPriority => until.max(after_min_run),
                _ => after_min_run,
            }
        });
        let ready_at = ready_times.max();
        if ready_at <= Some(self.now) {
            return Some(reason);
        }
        self.retry_at = earliest(self.retry_at, ready_at);
        None
    }

    fn reason_once_old_enough(&self, victim: &Victim<'_>) -> Option<PreemptionReason> {
        let preempt = self.shares.rules.policy.preempt;
        let account = victim.charge_key.account;
        if victim.share.is_zero() {
            return Some(PreemptionReason::Leaving);
        }
        if account.group.kind == WorkKind::Opportunistic {
            return Some(PreemptionReason::Opportunistic);
        }
        if account.group.tier() != self.asker.tier() {
            let is_outranked =
                preempt >= Preempt::Priority && account.group.tier() > self.asker.tier();
            return is_outranked.then_some(PreemptionReason::LowerPriority);
        }
        if preempt < Preempt::Share {
            return None;
        }
        let is_same_account = account == self.asker.account();
        if !is_same_account && self.is_over_share(victim) {
            return Some(PreemptionReason::OverShare);
        }
        if is_same_account && self.should_shrink(victim) {
            return Some(PreemptionReason::Shrink);
        }
        let is_small = victim.attempts.len() == 1
            && dominant_share(victim.share, self.shares.capacity.total()) < self.moves_below;
        is_small.then_some(PreemptionReason::Move)
    }

    /// Either the asker ends up within its share, or the victim's user keeps all of theirs. So the
    /// victim can never preempt the asker in return.
    fn is_over_share(&self, victim: &Victim<'_>) -> bool {
        let ShareView { accounting, entitlements, .. } = self.shares;
        let account = victim.charge_key.account;
        let entitled = entitlements.of(account);
        let contested = self.asker.ask.combine(victim.share, u64::min);
        let held = accounting.held(account)
            - self.lost_by_account.get(&account).copied().unwrap_or_default();
        if !entitled.is_exceeded(held, contested) {
            return false;
        }
        if self.shares.is_within_share(&self.asker) {
            return true;
        }
        let asker = self.asker.account();
        !entitlements.of(asker).is_reached(accounting.held(asker), self.asker.ask)
            && entitled.is_reached(held - victim.share, contested)
    }

    /// Whether a task that an elastic job has added should go to another job of the same user. It
    /// does if that job holds nothing, or would still hold no more than the elastic one.
    fn should_shrink(&self, victim: &Victim<'_>) -> bool {
        let is_added_task = victim.unit.is_some() && !victim.job.is_array();
        if !is_added_task || victim.job.accepted.spec.priority > self.asker_priority {
            return false;
        }
        let held_by = |job| {
            self.shares
                .accounting
                .charge_of(ChargeSource::Job(job))
                .map(|charge| charge.usage.held)
                .unwrap_or_default()
        };
        let lost = self.lost_by_job.get(&victim.job.id).copied().unwrap_or_default();
        let victim_keeps = held_by(victim.job.id) - lost - victim.share;
        let asker_holds = held_by(self.asker.job());
        let total = self.shares.capacity.total();
        asker_holds.is_zero()
            || dominant_share(asker_holds + self.asker.ask, total)
                <= dominant_share(victim_keeps, total)
    }
}
