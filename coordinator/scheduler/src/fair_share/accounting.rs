//! What each user of each class holds and waits for. A job's or a booking's whole charge is
//! replaced whenever it changes, so nothing can leak.

use std::collections::BTreeMap;

use remuda_common::{
    api::booking::Booking,
    base::{
        ids::{BookingId, JobId, UserName},
        time::Timestamp,
    },
    node::resources::Resources,
};

use crate::{
    invariant::{Checked, InvariantError},
    policy::{
        accounts::{Account, ChargeKey, QuotaScope, UserIndex},
        compiled::ShareGroup,
    },
    state::job::Job,
};

/// More than any cluster has of anything. An array may ask for more than a sum can hold.
const MAX_WANTED: u64 = 1 << 54;

/// What a charge is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ChargeSource {
    Job(JobId),
    Booking(BookingId),
}

/// The figures of one job or booking, or their sum over many.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Usage {
    /// What counts against a share: with what is claimed, and without what has been asked to stop.
    pub held: Resources,
    /// The part of `held` that is never preempted.
    pub fixed: Resources,
    /// What the brakes would let start.
    pub waiting: Resources,
    /// What counts against a quota: all that has been granted or claimed.
    pub charged: Resources,
    pub granted: Resources,
    pub running_jobs: u64,
    pub waiting_jobs: u64,
    pub elastic_jobs: u64,
}

impl Usage {
    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            held: self.held.combine(other.held, operation),
            fixed: self.fixed.combine(other.fixed, operation),
            waiting: self.waiting.combine(other.waiting, operation),
            charged: self.charged.combine(other.charged, operation),
            granted: self.granted.combine(other.granted, operation),
            running_jobs: operation(self.running_jobs, other.running_jobs),
            waiting_jobs: operation(self.waiting_jobs, other.waiting_jobs),
            elastic_jobs: operation(self.elastic_jobs, other.elastic_jobs),
        }
    }
}

/// One job's or booking's figures, and whom they are charged to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Charge {
    pub key: ChargeKey,
    pub usage: Usage,
}

/// What a job waits for.
pub(crate) struct Backlog {
    /// The share that its next unit would use, or `None` if no unit waits.
    pub next_unit: Option<Resources>,
    /// How many units the brakes would let start, and have claimed nothing.
    pub unclaimed_units: u32,
}

impl Charge {
    /// `task_shares` has the share that one task of each role uses.
    pub fn of_job(key: ChargeKey, job: &Job, task_shares: &[Resources], backlog: Backlog) -> Self {
        let mut staying = Resources::default();
        let mut leaving = Resources::default();
        if job.is_array() {
            staying = task_shares[0].times(job.live.tasks - job.live.leaving);
            leaving = task_shares[0].times(job.live.leaving - job.live.released);
        } else {
            for attempt in job.live_attempts() {
                let share = task_shares[attempt.grant.role];
                if attempt.is_staying() {
                    staying += share;
                } else if attempt.released.is_none() {
                    leaving += share;
                }
            }
        }
        let ask = backlog.next_unit.unwrap_or_default();
        let held = staying + ask.times(job.claims.len() as u32);
        let returning = if job.is_ending() { Resources::default() } else { leaving };
        let unclaimed =
            ask.times(backlog.unclaimed_units).combine(ask, |all, _| all.min(MAX_WANTED));
        let is_running = job.live.tasks > 0;
        let usage = Usage {
            held,
            fixed: if key.allotment.is_some() { held } else { Resources::default() },
            waiting: returning + unclaimed,
            charged: job.live.granted + job.claimed(),
            granted: job.live.granted,
            running_jobs: is_running.into(),
            waiting_jobs: backlog.next_unit.is_some().into(),
            elastic_jobs: (is_running && job.growth.is_some() && !job.is_array()).into(),
        };
        Self { key, usage }
    }

    /// A booking counts against quotas at once, and against a share from its start.
    pub fn of_booking(now: Timestamp, key: ChargeKey, booking: &Booking) -> Self {
        let held = if booking.start <= now { booking.charge } else { Resources::default() };
        let usage =
            Usage { held, fixed: held, charged: booking.charge, granted: held, ..Usage::default() };
        Self { key, usage }
    }
}

/// Every charge, and their sums. No sum is kept once it is zero.
#[derive(Default, Clone)]
pub(crate) struct Accounting {
    names: Vec<UserName>,
    users: BTreeMap<UserName, UserIndex>,
    charges: BTreeMap<ChargeSource, Charge>,
    accounts: BTreeMap<Account, Usage>,
    groups: BTreeMap<ShareGroup, Usage>,
    quota_scopes: BTreeMap<QuotaScope, Usage>,
}

impl Accounting {
    pub(super) fn register_user(&mut self, name: &UserName) -> UserIndex {
        let user = self.user_index(name);
        if user == self.names.len() {
            self.users.insert(name.clone(), user);
            self.names.push(name.clone());
        }
        user
    }

    /// The user's number, or the number that a new user would get. Nothing is charged to that one.
    pub fn user_index(&self, name: &UserName) -> UserIndex {
        self.users.get(name).copied().unwrap_or(self.names.len())
    }

    pub fn name(&self, user: UserIndex) -> &UserName {
        &self.names[user]
    }

    pub(super) fn set_charge(&mut self, source: ChargeSource, new: Option<Charge>) {
        let old = match new {
            Some(charge) => self.charges.insert(source, charge),
            None => self.charges.remove(&source),
        };
        if new == old {
            return;
        }
        // Sums wrap, so that subtracting always undoes adding.
        if let Some(charge) = new {
            self.update_sums(charge, u64::wrapping_add);
        }
        if let Some(charge) = old {
            self.update_sums(charge, u64::wrapping_sub);
        }
    }

    fn update_sums(&mut self, Charge { key, usage }: Charge, operation: fn(u64, u64) -> u64) {
        update_sum(&mut self.accounts, key.account, usage, operation);
        update_sum(&mut self.groups, key.account.group, usage, operation);
        for scope in key.quota_scopes() {
            update_sum(&mut self.quota_scopes, scope, usage, operation);
        }
    }

    pub fn charge_of(&self, source: ChargeSource) -> Option<Charge> {
        self.charges.get(&source).copied()
    }

    /// The charge of an unfinished job.
    pub fn charge_of_job(&self, job: JobId) -> Checked<Charge> {
        self.charge_of(ChargeSource::Job(job)).ok_or(InvariantError::MissingCharge(job))
    }

    pub fn accounts(&self) -> &BTreeMap<Account, Usage> {
        &self.accounts
    }

    pub fn groups(&self) -> &BTreeMap<ShareGroup, Usage> {
        &self.groups
    }

    pub fn held(&self, account: Account) -> Resources {
        self.accounts.get(&account).map(|usage| usage.held).unwrap_or_default()
    }

    pub fn usage_in(&self, scope: QuotaScope) -> Usage {
        self.quota_scopes.get(&scope).copied().unwrap_or_default()
    }
}

fn update_sum<K: Ord + Copy>(
    sums: &mut BTreeMap<K, Usage>,
    key: K,
    usage: Usage,
    operation: fn(u64, u64) -> u64,
) {
    let sum = sums.entry(key).or_default();
    *sum = sum.combine(usage, operation);
    if *sum == Usage::default() {
        sums.remove(&key);
    }
}
