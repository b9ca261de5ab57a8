//! What each user would get if the cluster were divided afresh among those who want it now.
//!
//! What cannot be preempted is set aside first. Then, from the highest priority down and from the
//! deepest pool up, each resource is divided by weight among classes and equally among their users.
//! What one does not want goes to the others.

use std::{collections::BTreeMap, ops::Range};

use remuda_common::{
    node::resources::{Resource, Resources},
    policy::ClassPolicy,
};

use crate::{
    Scheduler,
    books::{Account, Meter, Tally},
    census::amounts,
    rules::{Group, Kind, PoolIndex},
};

/// Sums of fractions are not exact.
const SLACK: f64 = 1e-7;

/// Thousandths of GPUs and of CPUs, and bytes of memory.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Entitlement(pub [f64; 3]);

/// Each test looks only at the resources that `asked` has any of.
impl Entitlement {
    /// What is held, less the entitlement, with 0 for any difference that is only rounding.
    fn excesses(self, held: Resources, asked: Resources) -> impl Iterator<Item = f64> {
        let held = amounts(held);
        let asked = amounts(asked);
        let excesses = (0..3)
            .filter(move |&kind| asked[kind] > 0.0)
            .map(move |kind| (held[kind] - self.0[kind], self.0[kind]));
        excesses.map(|(excess, own)| if excess.abs() <= own * SLACK { 0.0 } else { excess })
    }

    pub fn is_exceeded(self, held: Resources, asked: Resources) -> bool {
        self.excesses(held, asked).any(|excess| excess > 0.0)
    }

    pub fn is_reached(self, held: Resources, asked: Resources) -> bool {
        self.excesses(held, asked).any(|excess| excess >= 0.0)
    }

    pub fn covers(self, held: Resources, asked: Resources) -> bool {
        !self.is_exceeded(held + asked, asked)
    }
}

#[derive(Default, Clone)]
pub(crate) struct Entitlements(BTreeMap<Account, Entitlement>);

impl Entitlements {
    pub fn of(&self, account: Account) -> Entitlement {
        self.0.get(&account).copied().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
struct Bid {
    weight: f64,
    least: f64,
    most: f64,
}

/// Raises everyone in step with their weight, from their least, until all is given or all are full.
fn divide(all: f64, bids: &[Bid]) -> Vec<f64> {
    let mut turns: Vec<(f64, f64)> = bids
        .iter()
        .flat_map(|bid| {
            [(bid.least / bid.weight, bid.weight), (bid.most / bid.weight, -bid.weight)]
        })
        .collect();
    turns.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut level = 0.0;
    let mut rising = 0.0;
    let mut left = all - bids.iter().map(|bid| bid.least).sum::<f64>();
    for (next, change) in turns {
        let needed = (next - level) * rising;
        if needed > left {
            level += if rising > 0.0 { left.max(0.0) / rising } else { 0.0 };
            break;
        }
        level = next;
        rising = rising + change;
        left = left - needed;
    }
    bids.iter().map(|bid| (level * bid.weight).min(bid.most).max(bid.least)).collect()
}

/// Takes from the first pools first.
fn take(free: &mut [f64], mut amount: f64) {
    for pool in free {
        let part = amount.min(*pool).max(0.0);
        *pool = *pool - part;
        amount = amount - part;
    }
}

/// The part of what is wanted that a quota lets through.
fn within(wanted: Resources, quota: Resources) -> f64 {
    let limited = Resource::ALL.iter().filter(|resource| quota.amount(**resource) > 0);
    limited
        .map(|&resource| quota.amount(resource) as f64 / wanted.amount(resource) as f64)
        .fold(1.0, f64::min)
}

struct Contender {
    group: Group,
    /// With the least and the most of each resource.
    users: Vec<(Account, [f64; 3], [f64; 3])>,
    /// The part of their wants that its quota lets through.
    part: f64,
}

impl Scheduler {
    pub(crate) fn reach_of(&self, group: Group) -> Range<PoolIndex> {
        match self.rules.classes[group.class].1.policy {
            ClassPolicy::FairShare => self.rules.pools[group.pool].reach.clone(),
            _ => group.pool..group.pool + 1,
        }
    }

    fn contenders(&self) -> Vec<Contender> {
        let mut contenders: Vec<Contender> = Vec::new();
        for (&account, tally) in
            self.books.accounts.iter().filter(|(account, _)| account.group.kind == Kind::Regular)
        {
            let group = account.group;
            let class = &self.rules.classes[account.group.class].1;
            let wanted = tally.held + tally.waiting;
            let part = match class.policy {
                ClassPolicy::FairShare => 1.0,
                _ => within(wanted, self.allotments(account).into_iter().sum()),
            };
            let user = (account, amounts(tally.fixed), amounts(wanted).map(|amount| amount * part));
            match contenders.last_mut().filter(|last| last.group == group) {
                Some(last) => last.users.push(user),
                None => {
                    let Tally { held, waiting, .. } = self.books.metered(Meter::Class(group.class));
                    contenders.push(Contender {
                        group,
                        users: vec![user],
                        part: within(held + waiting, class.quota),
                    });
                }
            }
        }
        contenders
    }

    pub(crate) fn entitlements(&self) -> Entitlements {
        let contenders = self.contenders();
        let mut entitlements = BTreeMap::<Account, Entitlement>::new();
        for kind in 0..3 {
            let mut free: Vec<f64> =
                self.census.pools.iter().map(|size| amounts(*size)[kind]).collect();
            for &class in &self.rules.keepers {
                let Tally { held, waiting, .. } = self.books.metered(Meter::Class(class));
                take(&mut free, amounts(self.kept_for(class) - held - waiting)[kind]);
            }
            let users_of = |contender: &Contender| -> Vec<Bid> {
                contender
                    .users
                    .iter()
                    .map(|(_, least, most)| Bid {
                        weight: 1.0,
                        least: least[kind],
                        most: most[kind].max(least[kind]),
                    })
                    .collect()
            };
            for contender in &contenders {
                take(
                    &mut free[self.reach_of(contender.group)],
                    users_of(contender).iter().map(|bid| bid.least).sum(),
                );
            }
            for rivals in contenders
                .chunk_by(|a, b| (a.group.tier(), a.group.pool) == (b.group.tier(), b.group.pool))
            {
                let bids = rivals.iter().map(|rival| {
                    let (least, most) = users_of(rival)
                        .iter()
                        .fold((0.0, 0.0), |sums, bid| (sums.0 + bid.least, sums.1 + bid.most));
                    let in_reach: f64 = free[self.reach_of(rival.group)].iter().sum();
                    let weight = self.rules.classes[rival.group.class].1.weight.into();
                    Bid {
                        weight,
                        least,
                        most: (most * rival.part).min(least + in_reach).max(least),
                    }
                });
                let bids = Vec::from_iter(bids);
                let pools = self.rules.pools[rivals[0].group.pool].reach.clone();
                let all =
                    free[pools].iter().sum::<f64>() + bids.iter().map(|bid| bid.least).sum::<f64>();
                for ((rival, bid), amount) in rivals.iter().zip(&bids).zip(divide(all, &bids)) {
                    take(&mut free[self.reach_of(rival.group)], amount - bid.least);
                    for ((account, ..), own) in
                        rival.users.iter().zip(divide(amount, &users_of(rival)))
                    {
                        entitlements.entry(*account).or_default().0[kind] = own;
                    }
                }
            }
        }
        Entitlements(entitlements)
    }
}
