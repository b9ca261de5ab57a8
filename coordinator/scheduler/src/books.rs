//! What each user of each class holds and wants. Every figure is derived from live attempts and
//! bookings, and is filed afresh when they change, so nothing can leak.

use std::collections::BTreeMap;

use remuda_common::{
    base::ids::{BookingId, JobId, UserName},
    node::resources::Resources,
};

use crate::rules::{ClassIndex, Group, Kind};

pub(crate) type UserIndex = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Account {
    pub group: Group,
    pub user: UserIndex,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Payer {
    pub account: Account,
    /// For work that is never preempted.
    pub allotment: Option<Meter>,
}

/// Something that a quota limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Meter {
    All,
    Class(ClassIndex),
    /// In one class that has an allotment of its own, or else in all that have none.
    Allotment(UserIndex, Option<ClassIndex>),
    /// All of a user's work that is never preempted.
    OwnAllotment(UserIndex),
}

impl Payer {
    pub fn meters(self) -> impl Iterator<Item = Meter> {
        let Group { kind, class, .. } = self.account.group;
        [Meter::All, Meter::Class(class)]
            .into_iter()
            .chain(self.allotment)
            .chain(self.allotment.map(|_| Meter::OwnAllotment(self.account.user)))
            .filter(move |_| kind == Kind::Regular)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    Job(JobId),
    Booking(BookingId),
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tally {
    /// As shares count it: with what is claimed, and without what has been told to stop.
    pub held: Resources,
    /// The part of that which is never preempted.
    pub fixed: Resources,
    /// What the brakes would let start.
    pub waiting: Resources,
    /// As quotas count it: what has been granted or claimed.
    pub charged: Resources,
    pub granted: Resources,
    pub running_jobs: u64,
    pub waiting_jobs: u64,
    pub elastic_jobs: u64,
}

impl Tally {
    fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            held: self.held.combine(other.held, each),
            fixed: self.fixed.combine(other.fixed, each),
            waiting: self.waiting.combine(other.waiting, each),
            charged: self.charged.combine(other.charged, each),
            granted: self.granted.combine(other.granted, each),
            running_jobs: each(self.running_jobs, other.running_jobs),
            waiting_jobs: each(self.waiting_jobs, other.waiting_jobs),
            elastic_jobs: each(self.elastic_jobs, other.elastic_jobs),
        }
    }
}

#[derive(Default, Clone)]
pub(crate) struct Books {
    names: Vec<UserName>,
    users: BTreeMap<UserName, UserIndex>,
    filed: BTreeMap<Holder, (Payer, Tally)>,
    /// None of these holds an empty tally.
    pub accounts: BTreeMap<Account, Tally>,
    pub groups: BTreeMap<Group, Tally>,
    meters: BTreeMap<Meter, Tally>,
}

fn post<K: Ord + Copy>(
    sums: &mut BTreeMap<K, Tally>,
    key: K,
    tally: Tally,
    each: fn(u64, u64) -> u64,
) {
    let sum = sums.entry(key).or_default();
    *sum = sum.combine(tally, each);
    if *sum == Tally::default() {
        sums.remove(&key);
    }
}

impl Books {
    pub fn user(&mut self, name: &UserName) -> UserIndex {
        self.users.get(name).copied().unwrap_or_else(|| {
            self.users.insert(name.clone(), self.names.len());
            self.names.push(name.clone());
            self.names.len() - 1
        })
    }

    pub fn peek_user(&self, name: &UserName) -> UserIndex {
        self.users.get(name).copied().unwrap_or(self.names.len())
    }

    pub fn name(&self, user: UserIndex) -> &UserName {
        &self.names[user]
    }

    pub fn file(&mut self, holder: Holder, entry: Option<(Payer, Tally)>) {
        let before = match entry {
            Some(entry) => self.filed.insert(holder, entry),
            None => self.filed.remove(&holder),
        };
        // Sums wrap, so that taking away always undoes adding.
        let changes =
            [(entry, u64::wrapping_add as fn(u64, u64) -> u64), (before, u64::wrapping_sub)];
        for (entry, each) in changes.into_iter().filter(|_| entry != before) {
            let Some((payer, tally)) = entry else { continue };
            post(&mut self.accounts, payer.account, tally, each);
            post(&mut self.groups, payer.account.group, tally, each);
            for meter in payer.meters() {
                post(&mut self.meters, meter, tally, each);
            }
        }
    }

    pub fn of(&self, holder: Holder) -> Option<(Payer, Tally)> {
        self.filed.get(&holder).copied()
    }

    pub fn of_job(&self, job: JobId) -> Option<(Payer, Tally)> {
        self.of(Holder::Job(job))
    }

    pub fn held(&self, account: Account) -> Resources {
        self.accounts.get(&account).map(|tally| tally.held).unwrap_or_default()
    }

    pub fn metered(&self, meter: Meter) -> Tally {
        self.meters.get(&meter).copied().unwrap_or_default()
    }
}
