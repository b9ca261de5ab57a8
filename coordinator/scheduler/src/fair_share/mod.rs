//! Fair share and quotas: what each user holds, what each is entitled to, and whose turn it is.

pub(crate) mod accounting;
pub(crate) mod entitlement;
pub(crate) mod order;
pub(crate) mod quota;

use remuda_common::{
    base::ids::{JobId, UserName},
    node::resources::Resources,
};

use crate::{
    fair_share::{
        accounting::{Accounting, Charge, ChargeSource},
        entitlement::Entitlements,
        quota::QuotaHold,
    },
    nodes::{ClusterView, capacity::Capacity},
    policy::{
        accounts::{Account, QuotaScope, UserIndex},
        compiled::{CompiledPolicy, Tier},
    },
    queue::entry::QueueEntry,
    state::{State, usage::DecayedUsage},
};

/// The part that tracks shares and quotas.
#[derive(Default, Clone)]
pub(crate) struct FairShare {
    accounting: Accounting,
    /// The entitlements as they were worked out at the start of the latest pass.
    entitlements: Entitlements,
    /// The holds on quotas, which last from pass to pass. The oldest comes first.
    quota_holds: Vec<QuotaHold>,
}

impl FairShare {
    pub fn view<'a>(&'a self, cluster: ClusterView<'a>) -> ShareView<'a> {
        ShareView {
            state: cluster.state,
            rules: cluster.rules,
            capacity: cluster.nodes.capacity(),
            accounting: &self.accounting,
            entitlements: &self.entitlements,
        }
    }

    /// The user's number. A new user gets the next one.
    pub fn register_user(&mut self, name: &UserName) -> UserIndex {
        self.accounting.register_user(name)
    }

    /// Replaces what a job or a booking is charged. `None` removes the charge.
    pub fn set_charge(&mut self, source: ChargeSource, charge: Option<Charge>) {
        self.accounting.set_charge(source, charge);
    }

    pub fn set_entitlements(&mut self, entitlements: Entitlements) {
        self.entitlements = entitlements;
    }

    pub fn quota_holds(&self) -> &[QuotaHold] {
        &self.quota_holds
    }

    pub fn add_quota_hold(&mut self, hold: QuotaHold) {
        self.quota_holds.push(hold);
    }

    pub fn set_quota_holds(&mut self, holds: Vec<QuotaHold>) {
        self.quota_holds = holds;
    }

    pub fn release_quota_holds(&mut self, job: JobId) {
        self.quota_holds.retain(|hold| hold.job != job);
    }

    /// Whether a job of the same tier or a better one already waits for this quota.
    pub fn is_quota_held(&self, scope: QuotaScope, tier: Tier) -> bool {
        self.quota_holds.iter().any(|hold| hold.only == Some(scope) && hold.tier() <= tier)
    }
}

/// A read-only view of shares and quotas.
#[derive(Clone, Copy)]
pub(crate) struct ShareView<'a> {
    pub state: &'a State,
    pub rules: &'a CompiledPolicy,
    pub capacity: &'a Capacity,
    pub accounting: &'a Accounting,
    pub entitlements: &'a Entitlements,
}

impl<'a> ShareView<'a> {
    /// Whether the user would still be within their share with this job running.
    pub fn is_within_share(&self, entry: &QueueEntry) -> bool {
        let account = entry.account();
        self.entitlements.of(account).covers(self.accounting.held(account), entry.ask)
    }

    /// Whether the user is over their share, or has all of it while another user waits.
    pub fn is_over_share(&self, entry: &QueueEntry) -> bool {
        self.is_over_share_holding(entry, self.accounting.held(entry.account()))
    }

    /// The same as [`Self::is_over_share`], if the user held this much.
    pub fn is_over_share_holding(&self, entry: &QueueEntry, held: Resources) -> bool {
        if entry.queue.user.is_none() {
            return false;
        }
        let entitled = self.entitlements.of(entry.account());
        entitled.is_exceeded(held, entry.ask)
            || (!held.is_zero()
                && entitled.is_reached(held, entry.ask)
                && self.do_others_wait(entry))
    }

    fn do_others_wait(&self, entry: &QueueEntry) -> bool {
        let of_tier =
            self.accounting.groups().iter().filter(|(group, _)| group.tier() == entry.tier());
        let waiting: u64 = of_tier.map(|(_, usage)| usage.waiting_jobs).sum();
        self.accounting
            .accounts()
            .get(&entry.account())
            .is_some_and(|usage| waiting > usage.waiting_jobs)
    }

    /// The user's recent usage in the account's class.
    pub fn recent_usage(&self, account: Account) -> Option<&'a DecayedUsage> {
        let (class, _) = &self.rules.classes[account.group.class];
        let (_, of_users) = self.state.records().recent.get(class)?;
        of_users.get(self.accounting.name(account.user))
    }
}
