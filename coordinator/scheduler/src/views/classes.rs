//! Classes, and their users' shares.

use std::collections::BTreeMap;

use remuda_common::{
    api::shares::{ClassView, UserShare},
    base::{ids::ClassName, time::Timestamp},
    policy::share::Share,
};

use crate::{
    explain::policy_reasons::sum_shares,
    fair_share::{ShareView, accounting::Usage, entitlement::Entitlements},
    policy::{accounts::Account, compiled::WorkKind},
};

type AccountUsage<'a> = (&'a Account, &'a Usage);

/// The accounts of each class, in the order of the classes.
fn accounts_by_class(shares: ShareView<'_>) -> Vec<Vec<AccountUsage<'_>>> {
    let mut classes = vec![Vec::new(); shares.rules.classes.len()];
    for (account, usage) in shares.accounting.accounts() {
        classes[account.group.class].push((account, usage));
    }
    classes
}

pub(super) fn class_shares(shares: ShareView<'_>) -> BTreeMap<ClassName, Share> {
    let entitlements = Entitlements::compute(shares);
    let classes = shares.rules.classes.iter().zip(accounts_by_class(shares));
    classes
        .map(|((name, _), accounts)| (name.clone(), sum_shares(accounts, &entitlements)))
        .collect()
}

pub(crate) fn class_views(now: Timestamp, shares: ShareView<'_>) -> Vec<ClassView> {
    let entitlements = Entitlements::compute(shares);
    let shares = ShareView { entitlements: &entitlements, ..shares };
    let mut views = Vec::new();
    for ((name, class), mut accounts) in
        shares.rules.classes.iter().cloned().zip(accounts_by_class(shares))
    {
        accounts.sort_by_key(|(account, _)| shares.accounting.name(account.user));
        let users = accounts
            .chunk_by(|a, b| a.0.user == b.0.user)
            .map(|of_user| user_share(now, shares, of_user));
        let opportunistic =
            accounts.iter().filter(|(account, _)| account.group.kind == WorkKind::Opportunistic);
        views.push(ClassView {
            name,
            policy: class.policy,
            pool: class.pool,
            priority: class.priority,
            weight: class.weight,
            authorised_users: class.users.map(|users| users.into_iter().collect()),
            default_time_s: class.default_time.or(class.max_time),
            max_time_s: class.max_time,
            quota: class.quota,
            share: sum_shares(accounts.iter().copied(), &entitlements),
            opportunistic_gpus: opportunistic.map(|(_, usage)| usage.granted.gpus).sum(),
            users: users.collect(),
        });
    }
    views
}

/// `accounts` are all of one user's in one class, and there is at least one.
fn user_share(now: Timestamp, shares: ShareView<'_>, accounts: &[AccountUsage<'_>]) -> UserShare {
    let account = *accounts[0].0;
    let [recent_gpu_ms, _] = shares
        .recent_usage(account)
        .map_or([0.0; 2], |recent| recent.decayed(now, shares.rules.policy.half_life));
    UserShare {
        user: shares.accounting.name(account.user).clone(),
        share: sum_shares(accounts.iter().copied(), shares.entitlements),
        recent_gpu_hours: recent_gpu_ms / 3_600_000.0,
    }
}
