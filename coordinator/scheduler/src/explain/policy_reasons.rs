//! What a waiting job's class, share and bookings mean for it.

use remuda_common::{
    api::explanation::Reason,
    base::units::{Bytes, Cpus, Gpus},
    node::resources::{Resource, Resources},
    policy::{Order, Preempt, share::Share},
};

use crate::{
    allocation::PassView,
    fair_share::{
        accounting::{ChargeSource, Usage},
        entitlement::Entitlements,
    },
    policy::{
        accounts::Account,
        compiled::{ShareGroup, WorkKind},
    },
    queue::entry::QueueEntry,
    text::listed,
};

/// Names the classes under the job's root pool that go before the job, and those that it may
/// preempt.
pub(crate) fn priority_reasons(view: &PassView<'_>, entry: &QueueEntry) -> Vec<Reason> {
    let own_group = entry.charge_key.account.group;
    let policy = &view.cluster.rules.policy;
    let tree = view.cluster.rules.root_pool_of(own_group);
    let classes = |is_wanted: &dyn Fn(&ShareGroup, &Usage) -> bool| {
        let groups = view.shares.accounting.groups().iter().filter(|(group, usage)| {
            group.kind == WorkKind::Regular
                && view.cluster.rules.root_pool_of(**group) == tree
                && is_wanted(group, usage)
        });
        let mut names: Vec<_> =
            groups.map(|(group, _)| &view.cluster.rules.classes[group.class].0).collect();
        names.sort();
        names.dedup();
        (!names.is_empty()).then(|| listed(names))
    };
    let above = classes(&|group, usage| {
        group.tier() < own_group.tier() && !(usage.held + usage.waiting).is_zero()
    });
    let below =
        classes(&|group, usage| group.tier() > own_group.tier() && usage.held != usage.fixed);
    let below = if policy.preempt >= Preempt::Priority { below } else { None };
    let reasons = [
        above.map(|classes| format!("work of a higher class priority goes first: {classes}")),
        below.map(|classes| {
            format!(
                "where that lets it start, it preempts fair-share work that has run for {} in \
                     classes of a lower priority: {classes}",
                policy.min_run
            )
        }),
    ];
    reasons.into_iter().flatten().map(Reason::plain).collect()
}

/// Says how the job's user stands and what follows from that, if others of the same tier compete.
pub(crate) fn share_reason(
    view: &PassView<'_>,
    entry: &QueueEntry,
    share: Share,
) -> Option<Reason> {
    let account = entry.charge_key.account;
    let policy = &view.cluster.rules.policy;
    let mut accounts = view.shares.accounting.accounts().keys();
    accounts.find(|other| **other != account && other.group.tier() == account.group.tier())?;
    let entitled =
        Resources { gpus: share.entitled_gpus, cpus: share.entitled_cpus, ..Resources::default() };
    let resource = if entry.ask.gpus.0 > 0 { Resource::Gpus } else { Resource::Cpus };
    let consequence = match (view.shares.is_within_share(entry), policy.preempt) {
        (false, _) if policy.order == Order::Fair => {
            "with this job that would be over their share, so those who hold less go first"
                .to_owned()
        }
        (false, _) => "with this job that would be over their share".to_owned(),
        (true, Preempt::Share) => format!(
            "this job may preempt work that is over its share, once that has run for {}",
            policy.min_run
        ),
        (true, _) => {
            "this job is within that share, but the policy preempts nothing to even out shares"
                .to_owned()
        }
    };
    let user = view.shares.accounting.name(account.user);
    let class = &view.cluster.rules.classes[account.group.class].0;
    let [held, entitled] = [share.held, entitled].map(|of| of.describe(resource));
    Some(Reason::plain(format!(
        "{user} holds {held} in class {class}, and is entitled to {entitled}; {consequence}"
    )))
}

/// Names the bookings among what fills the job's quota.
pub(crate) fn booking_reasons(
    view: &PassView<'_>,

    fills: impl Fn(ChargeSource) -> bool,
) -> impl Iterator<Item = Reason> {
    let counted = view
        .cluster
        .state
        .bookings()
        .filter(move |booking| fills(ChargeSource::Booking(booking.id)));
    counted.take(super::MAX_HOLDERS_SHOWN).map(move |booking| {
        let early = if booking.start > view.now { ", though it has not begun" } else { "" };
        Reason::plain(format!(
            "booking {} counts against that until {:#}{early}",
            booking.id, booking.end
        ))
    })
}

/// Sums up some accounts. Of work that is opportunistic or in a booking, only the jobs are counted.
pub(crate) fn sum_shares<'a>(
    accounts: impl IntoIterator<Item = (&'a Account, &'a Usage)>,
    entitlements: &Entitlements,
) -> Share {
    let mut share = Share::default();
    let mut entitled = [0.0; 3];
    for (account, usage) in accounts {
        share.running_jobs += usage.running_jobs;
        share.waiting_jobs += usage.waiting_jobs;
        if account.group.kind == WorkKind::Regular {
            share.held += usage.granted;
            share.waiting_gpus += usage.waiting.gpus;
            for (sum, amount) in entitled.iter_mut().zip(entitlements.of(*account).0) {
                *sum += amount;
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
