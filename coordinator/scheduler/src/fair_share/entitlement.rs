//! What each user would get if the cluster were divided afresh among those who want it now.
//!
//! What cannot be preempted is set aside first. Then, from the highest priority down and from the
//! deepest pool up, each resource is divided by weight among classes and equally among their users.
//! What one does not want goes to the others.

use std::collections::BTreeMap;

use remuda_common::{
    node::resources::{Resource, Resources},
    policy::ClassPolicy,
};

use crate::{
    fair_share::{ShareView, accounting::Usage},
    nodes::capacity::amounts,
    policy::{
        accounts::{Account, QuotaScope},
        compiled::{CompiledPolicy, ShareGroup, WorkKind},
    },
};

/// The relative error that is put down to rounding, since sums of fractions are not exact.
const ROUNDING: f64 = 1e-7;

/// One account's share: thousandths of GPUs, thousandths of CPUs, and bytes of memory.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Entitlement(pub [f64; 3]);

/// Each comparison looks only at the resources that `asked` includes.
impl Entitlement {
    /// What is held, less the entitlement, with 0 for any difference that is only rounding.
    fn excesses(self, held: Resources, asked: Resources) -> impl Iterator<Item = f64> {
        let held = amounts(held);
        let asked = amounts(asked);
        let excesses = (0..3)
            .filter(move |&kind| asked[kind] > 0.0)
            .map(move |kind| (held[kind] - self.0[kind], self.0[kind]));
        excesses.map(
            |(excess, entitled)| if excess.abs() <= entitled * ROUNDING { 0.0 } else { excess },
        )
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

/// Every account's share, at one moment.
#[derive(Default, Clone)]
pub(crate) struct Entitlements(BTreeMap<Account, Entitlement>);

impl Entitlements {
    pub fn of(&self, account: Account) -> Entitlement {
        self.0.get(&account).copied().unwrap_or_default()
    }
}

/// One party's claim on one resource.
#[derive(Clone, Copy)]
struct Bid {
    weight: f64,
    min: f64,
    max: f64,
}

/// Divides `all` by weighted max-min fairness: raises each bid from its minimum, in step with its
/// weight, until all is given out or every bid is at its maximum.
fn divide(all: f64, bids: &[Bid]) -> Vec<f64> {
    let mut steps: Vec<(f64, f64)> = bids
        .iter()
        .flat_map(|bid| [(bid.min / bid.weight, bid.weight), (bid.max / bid.weight, -bid.weight)])
        .collect();
    steps.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut level = 0.0;
    let mut rising = 0.0;
    let mut left = all - bids.iter().map(|bid| bid.min).sum::<f64>();
    for (next, change) in steps {
        let needed = (next - level) * rising;
        if needed > left {
            level += if rising > 0.0 { left.max(0.0) / rising } else { 0.0 };
            break;
        }
        level = next;
        rising += change;
        left -= needed;
    }
    bids.iter().map(|bid| (level * bid.weight).min(bid.max).max(bid.min)).collect()
}

/// Takes `amount` out of what is free, from the first pools first.
fn take(free: &mut [f64], mut amount: f64) {
    for pool in free {
        let part = amount.min(*pool).max(0.0);
        *pool -= part;
        amount -= part;
    }
}

/// The part of what is wanted that a quota lets through.
fn fraction_within(wanted: Resources, quota: Resources) -> f64 {
    let limited = Resource::ALL.iter().filter(|resource| quota.amount(**resource) > 0);
    limited
        .map(|&resource| quota.amount(resource) as f64 / wanted.amount(resource) as f64)
        .fold(1.0, f64::min)
}

/// A share group that holds or waits for something.
struct Contender {
    group: ShareGroup,
    users: Vec<UserDemand>,
    /// The fraction of the users' demand that the class's quota lets through.
    allowed: f64,
}

struct UserDemand {
    account: Account,
    fixed: [f64; 3],
    wanted: [f64; 3],
}

impl Contender {
    fn user_bids(&self, resource: usize) -> Vec<Bid> {
        let bid = |user: &UserDemand| {
            let min = user.fixed[resource];
            Bid { weight: 1.0, min, max: user.wanted[resource].max(min) }
        };
        self.users.iter().map(bid).collect()
    }

    /// The whole group's bid, given what is free in each pool.
    fn bid(&self, rules: &CompiledPolicy, resource: usize, free: &[f64]) -> Bid {
        let mut min = 0.0;
        let mut wanted = 0.0;
        for bid in self.user_bids(resource) {
            min += bid.min;
            wanted += bid.max;
        }
        let in_reach: f64 = free[rules.reach_of(self.group)].iter().sum();
        let weight = rules.classes[self.group.class].1.weight.into();
        Bid { weight, min, max: (wanted * self.allowed).min(min + in_reach).max(min) }
    }
}

fn contenders(shares: ShareView<'_>) -> Vec<Contender> {
    let mut contenders: Vec<Contender> = Vec::new();
    for (&account, usage) in shares.accounting.accounts() {
        let group = account.group;
        if group.kind != WorkKind::Regular {
            continue;
        }
        let class = &shares.rules.classes[group.class].1;
        let wanted = usage.held + usage.waiting;
        let allowed = if class.policy == ClassPolicy::FairShare {
            1.0
        } else {
            let allotments = shares.allotments(shares.accounting.name(account.user), group.class);
            fraction_within(wanted, allotments.into_iter().sum())
        };
        let user = UserDemand {
            account,
            fixed: amounts(usage.fixed),
            wanted: amounts(wanted).map(|amount| amount * allowed),
        };
        match contenders.last_mut() {
            Some(last) if last.group == group => last.users.push(user),
            _ => {
                let of_class = shares.accounting.usage_in(QuotaScope::Class(group.class));
                let allowed = fraction_within(of_class.held + of_class.waiting, class.quota);
                contenders.push(Contender { group, users: vec![user], allowed });
            }
        }
    }
    contenders
}

impl Entitlements {
    /// Works out every account's entitlement from what the accounts hold and wait for now.
    pub fn compute(shares: ShareView<'_>) -> Self {
        let contenders = contenders(shares);
        let mut entitlements = Self::default();
        for resource in 0..3 {
            entitlements.divide_resource(shares, &contenders, resource);
        }
        entitlements
    }

    fn divide_resource(
        &mut self,
        shares: ShareView<'_>,
        contenders: &[Contender],
        resource: usize,
    ) {
        let rules = shares.rules;
        let mut free: Vec<f64> =
            shares.capacity.pools.iter().map(|size| amounts(*size)[resource]).collect();
        for &class in &rules.classes_with_kept_room {
            let Usage { held, waiting, .. } = shares.accounting.usage_in(QuotaScope::Class(class));
            take(&mut free, amounts(shares.kept_for(class) - held - waiting)[resource]);
        }
        for contender in contenders {
            let fixed = contender.users.iter().map(|user| user.fixed[resource]).sum();
            take(&mut free[rules.reach_of(contender.group)], fixed);
        }
        let are_rivals = |a: &Contender, b: &Contender| {
            a.group.tier() == b.group.tier() && a.group.pool == b.group.pool
        };
        for rivals in contenders.chunk_by(are_rivals) {
            let bids: Vec<Bid> =
                rivals.iter().map(|rival| rival.bid(rules, resource, &free)).collect();
            let pools = rules.pools[rivals[0].group.pool].reach.clone();
            let all = free[pools].iter().sum::<f64>() + bids.iter().map(|bid| bid.min).sum::<f64>();
            for ((rival, bid), amount) in rivals.iter().zip(&bids).zip(divide(all, &bids)) {
                take(&mut free[rules.reach_of(rival.group)], amount - bid.min);
                for (user, part) in
                    rival.users.iter().zip(divide(amount, &rival.user_bids(resource)))
                {
                    self.0.entry(user.account).or_default().0[resource] = part;
                }
            }
        }
    }
}
