//! Classes and shares as people and programs are shown them.

use std::collections::BTreeMap;

use remuda_common::{
    api::shares::{ClassView, UserShare},
    base::{
        ids::ClassName,
        time::Timestamp,
        units::{Bytes, Cpus, Gpus},
    },
    policy::share::Share,
};

use crate::{
    Scheduler,
    books::{Account, Tally},
    entitlement::Entitlements,
    rules::{ClassIndex, Kind},
};

/// Over some accounts. Of work that is opportunistic or in a booking, only the jobs are counted.
fn share<'a>(
    accounts: impl IntoIterator<Item = (&'a Account, &'a Tally)>,
    entitlements: &Entitlements,
) -> Share {
    let mut share = Share::default();
    let mut entitled = [0.0; 3];
    for (account, tally) in accounts {
        share.running_jobs += tally.running_jobs;
        share.waiting_jobs += tally.waiting_jobs;
        if account.group.kind == Kind::Regular {
            share.held += tally.granted;
            share.waiting_gpus += tally.waiting.gpus;
            for (sum, own) in entitled.iter_mut().zip(entitlements.of(*account).0) {
                *sum += own;
            }
        }
    }
    let [gpus, cpus, memory] = entitled.map(|amount| amount.round() as u64);
    Share {
        entitled_gpus: Gpus(gpus),
        entitled_cpus: Cpus(cpus),
        entitled_memory_bytes: Bytes(memory),
        ..share
    }
}

impl Scheduler {
    fn accounts_by_class(&self) -> Vec<Vec<(&Account, &Tally)>> {
        let mut classes = vec![Vec::new(); self.rules.classes.len()];
        for own in &self.books.accounts {
            classes[own.0.group.class].push(own);
        }
        classes
    }

    /// Of its class, and of its user there.
    pub(crate) fn shares_of(&self, account: Account) -> (Share, Share) {
        let class = &self.accounts_by_class()[account.group.class];
        let entitlements = &self.verdicts.entitlements;
        let own = class.iter().copied().filter(|(other, _)| other.user == account.user);
        (share(class.iter().copied(), entitlements), share(own, entitlements))
    }

    pub(crate) fn class_shares(&self) -> BTreeMap<ClassName, Share> {
        let entitlements = self.entitlements();
        let classes = self.rules.classes.iter().zip(self.accounts_by_class());
        classes
            .map(|((name, _), accounts)| (name.clone(), share(accounts, &entitlements)))
            .collect()
    }

    pub fn classes(&self, now: Timestamp) -> Vec<ClassView> {
        let entitlements = self.entitlements();
        let view = |(position, mut accounts): (ClassIndex, Vec<(&Account, &Tally)>)| {
            let (name, class) = self.rules.classes[position].clone();
            accounts.sort_by_key(|(account, _)| self.books.name(account.user));
            let users = accounts.chunk_by(|a, b| a.0.user == b.0.user).map(|own| UserShare {
                user: self.books.name(own[0].0.user).clone(),
                share: share(own.iter().copied(), &entitlements),
                recent_gpu_hours: self.recent_of(*own[0].0).map_or(0.0, |recent| {
                    recent.faded(now, self.rules.policy.half_life)[0] / 3_600_000.0
                }),
            });
            let opportunistic =
                accounts.iter().filter(|(account, _)| account.group.kind == Kind::Opportunistic);
            ClassView {
                name,
                policy: class.policy,
                pool: class.pool,
                priority: class.priority,
                weight: class.weight,
                authorised_users: class.users.map(Vec::from_iter),
                default_time_s: class.default_time.or(class.max_time),
                max_time_s: class.max_time,
                quota: class.quota,
                share: share(accounts.iter().copied(), &entitlements),
                opportunistic_gpus: opportunistic.map(|(_, tally)| tally.granted.gpus).sum(),
                users: users.collect(),
            }
        };
        self.accounts_by_class().into_iter().enumerate().map(view).collect()
    }
}
