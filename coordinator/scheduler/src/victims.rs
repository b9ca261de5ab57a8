//! Which work a waiting job may preempt, and on what ground.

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
    Scheduler,
    books::{Account, Payer},
    census::dominant,
    job::{Attempt, Job},
    queue::Entry,
    rules::Kind,
};

/// The earlier is taken first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ground {
    /// It has been told to stop already.
    Leaving,
    Opportunistic,
    LowerPriority,
    OverShare,
    /// A task that another of the same user's jobs has added.
    Shrink,
    /// It is small, and can start again elsewhere at once.
    Move,
}

/// A unit that holds resources.
pub(crate) struct Victim<'a> {
    pub job: &'a Job,
    pub unit: Option<u32>,
    pub payer: Payer,
    /// With what each counts for in a share.
    pub attempts: Vec<(&'a Attempt, Resources)>,
    share: Resources,
    /// Its part of the cluster, times how long it has had that.
    pub invested: u64,
}

/// The victims of one search, and what taking some of them would free.
pub(crate) struct Victims<'a> {
    scheduler: &'a Scheduler,
    now: Timestamp,
    asker: Entry,
    /// The part of the cluster that the asker's largest task is, if smaller work may be moved for it.
    moves_below: f64,
    pub all: Vec<Victim<'a>>,
    known: BTreeMap<(JobId, Option<u32>), usize>,
    /// How many of the taken have each attempt. A gang has those of its added tasks too.
    freed: BTreeMap<AttemptId, u32>,
    lost_by_account: BTreeMap<Account, Resources>,
    lost_by_job: BTreeMap<JobId, Resources>,
    /// When the first that was spared for being young may be taken.
    pub wake_at: Option<Timestamp>,
}

impl<'a> Victims<'a> {
    pub fn new(scheduler: &'a Scheduler, now: Timestamp, asker: Entry, moves_below: f64) -> Self {
        let (all, known, freed, lost_by_account, lost_by_job) = Default::default();
        Self {
            scheduler,
            now,
            asker,
            moves_below,
            all,
            known,
            freed,
            lost_by_account,
            lost_by_job,
            wake_at: None,
        }
    }

    /// The unit that must go for this attempt to go, unless it is never preempted.
    pub fn of(&mut self, job: &'a Job, attempt: &Attempt) -> Option<usize> {
        let scheduler = self.scheduler;
        let now = self.now;
        let unit = if attempt.is_staying() { attempt.unit() } else { Some(attempt.id.task) };
        let (payer, _) = scheduler.books.of_job(job.id)?;
        let is_spared =
            attempt.is_staying() && (payer.allotment.is_some() || job.id == self.asker.job());
        if is_spared || scheduler.state.overlaps(attempt) {
            return None;
        }
        Some(*self.known.entry((job.id, unit)).or_insert_with(|| {
            let shares = scheduler.task_shares(&job.accepted.spec);
            let total = scheduler.census.total();
            let attempts: Vec<_> = job
                .attempts_of(unit)
                .map(|own| (own, shares[own.grant.role].times(own.is_staying().into())))
                .collect();
            let invested = attempts.iter().map(|(own, share)| {
                dominant(*share, total)
                    * 1e6
                    * (now.since(own.started_at.unwrap_or(now)).as_millis() + 1) as f64
            });
            let invested = invested.sum::<f64>() as u64;
            let share = attempts.iter().map(|(_, share)| *share).sum();
            self.all.push(Victim { job, unit, payer, attempts, share, invested });
            self.all.len() - 1
        }))
    }

    pub fn is_freed(&self, attempt: AttemptId) -> bool {
        self.freed.get(&attempt) > Some(&0)
    }

    pub fn freed(&self) -> impl Iterator<Item = (Payer, &Attempt)> {
        let state = &self.scheduler.state;
        let books = &self.scheduler.books;
        let freed = self.freed.iter().filter(|(_, count)| **count > 0);
        freed.filter_map(|(id, _)| Some((books.of_job(id.job)?.0, state.live_attempt(*id)?.1)))
    }

    pub fn is_taken(&self, victim: usize) -> bool {
        self.all[victim].attempts.iter().all(|(attempt, _)| self.is_freed(attempt.id))
    }

    pub fn set_taken(&mut self, victim: usize, is_taken: bool) {
        let Victim { job, payer, attempts, .. } = &self.all[victim];
        for (attempt, share) in attempts {
            let count = self.freed.entry(attempt.id).or_default();
            *count = if is_taken { *count + 1 } else { *count - 1 };
            if *count == u32::from(is_taken) {
                for lost in [
                    self.lost_by_account.entry(payer.account).or_default(),
                    self.lost_by_job.entry(job.id).or_default(),
                ] {
                    *lost = if is_taken { *lost + *share } else { *lost - *share };
                }
            }
        }
    }

    /// Why it may be taken now, beside those that have been.
    pub fn ground(&mut self, victim: usize) -> Option<Ground> {
        let victim = &self.all[victim];
        let ground = self.ground_in_time(victim)?;
        let ready_times = victim.attempts.iter().filter(|_| ground > Ground::Opportunistic).map(
            |(attempt, _)| {
                let grown_up = attempt.began_at() + self.scheduler.rules.policy.min_run;
                attempt
                    .sheltered_until
                    .filter(|_| ground > Ground::LowerPriority)
                    .map_or(grown_up, |until| until.max(grown_up))
            },
        );
        let Some(ready_at) = ready_times.max().filter(|at| *at > self.now) else {
            return Some(ground);
        };
        self.wake_at = Some(self.wake_at.map_or(ready_at, |known| known.min(ready_at)));
        None
    }

    fn ground_in_time(&self, victim: &Victim<'_>) -> Option<Ground> {
        let own = self.asker.payer.account;
        let theirs = victim.payer.account;
        let preempt = self.scheduler.rules.policy.preempt;
        if victim.share.is_zero() {
            return Some(Ground::Leaving);
        }
        if theirs.group.kind == Kind::Opportunistic {
            return Some(Ground::Opportunistic);
        }
        if theirs.group.tier() != own.group.tier() {
            return (preempt >= Preempt::Priority && theirs.group.tier() > own.group.tier())
                .then_some(Ground::LowerPriority);
        }
        let is_small = victim.attempts.len() == 1
            && dominant(victim.share, self.scheduler.census.total()) < self.moves_below;
        match () {
            () if preempt < Preempt::Share => None,
            () if theirs != own && self.is_over_share(victim) => Some(Ground::OverShare),
            () if theirs == own && self.should_shrink(victim) => Some(Ground::Shrink),
            () => is_small.then_some(Ground::Move),
        }
    }

    /// Either the asker ends within its share, or the victim ends with all of its own. So the victim
    /// can never preempt in return.
    fn is_over_share(&self, victim: &Victim<'_>) -> bool {
        let Scheduler { books, verdicts, .. } = self.scheduler;
        let own = self.asker.payer.account;
        let theirs = victim.payer.account;
        let ask = self.asker.ask;
        let entitled = verdicts.entitlements.of(theirs);
        let contested = ask.combine(victim.share, u64::min);
        let held =
            books.held(theirs) - self.lost_by_account.get(&theirs).copied().unwrap_or_default();
        if self.scheduler.is_within_share(&self.asker) {
            entitled.is_exceeded(held, contested)
        } else {
            !verdicts.entitlements.of(own).is_reached(books.held(own), ask)
                && entitled.is_exceeded(held, contested)
                && entitled.is_reached(held - victim.share, contested)
        }
    }

    /// For a job that holds nothing, or that would still hold no more than the victim's.
    fn should_shrink(&self, victim: &Victim<'_>) -> bool {
        let books = &self.scheduler.books;
        let total = self.scheduler.census.total();
        let held = |job| books.of_job(job).map(|(_, tally)| tally.held).unwrap_or_default();
        let left = held(victim.job.id)
            - self.lost_by_job.get(&victim.job.id).copied().unwrap_or_default()
            - victim.share;
        let own = held(self.asker.job());
        let priorities = [Some(victim.job), self.scheduler.state.job(self.asker.job())]
            .map(|job| job.map(|job| job.accepted.spec.priority));
        (victim.unit.is_some() && !victim.job.is_array() && priorities[0] <= priorities[1])
            && (own.is_zero() || dominant(own + self.asker.ask, total) <= dominant(left, total))
    }
}
