//! The policy, and the shares and usage that follow from it.

use std::collections::BTreeSet;

use anyhow::Context;
use axum::{
    Json,
    extract::{
        Query, State,
        rejection::{JsonRejection, QueryRejection},
    },
};
use remuda_common::{
    api::shares::{ClassView, Usage, UsageBy, UsageQuery},
    base::{error::UserError, ids::UserName, time::Timestamp},
    policy::{Lines, Member, Policy, PolicyEffect, PolicyFile, PolicySetting, PolicyView},
};
use remuda_scheduler::Scheduler;

use crate::{
    Services,
    api::{ApiError, Shared, routes::jobs::explain::on_a_copy, server::access::Caller},
    auth::nss::unknown_groups,
    history::accounting,
};

/// Show the policy, with every default
#[utoipa::path(get, path = "/policy", operation_id = "show_policy", responses((status = 200, body = PolicyView)))]
pub(crate) async fn show(State(services): Shared, _: Caller) -> Result<Json<PolicyView>, ApiError> {
    let policy = services.leader.read(|cluster| cluster.scheduler.state().policy().clone()).await?;
    Ok(Json(PolicyView { text: policy.to_toml(), policy: policy.to_json() }))
}

/// `new` is given the policy as it stands within the change, so that two changes at once both count.
async fn change(
    services: &Services,
    caller: &Caller,
    dry_run: bool,
    new: impl FnOnce(&Policy) -> Result<(Policy, Lines), UserError> + Send + 'static,
) -> Result<Json<PolicyEffect>, ApiError> {
    let accounts = services.leader.accounts.borrow().clone();
    let set = move |scheduler: &mut Scheduler, now, may_start| {
        let (policy, lines) = new(scheduler.state().policy())?;
        let members = policy.classes.values().flat_map(|class| class.users.iter().flatten());
        let named = members
            .filter_map(|member| if let Member::User(user) = member { Some(user) } else { None });
        let unknown = named.chain(policy.users.keys()).filter(|user| accounts.user(user).is_none());
        let unknown: BTreeSet<_> = unknown.map(UserName::as_str).collect();
        let groups: BTreeSet<_> =
            policy.groups_of_classes().chain(policy.access.groups()).cloned().collect();
        let note = (!unknown.is_empty()).then(|| {
            format!(
                "the policy names users who have not been added: {}",
                Vec::from_iter(unknown).join(", ")
            )
        });
        let mut effect =
            scheduler.set_policy(now, policy, may_start).map_err(|fault| lines.place(fault))?;
        effect.notes.extend(note);
        Ok::<_, UserError>((effect, groups))
    };
    let (mut effect, groups) = if dry_run {
        on_a_copy(services, |mut copy, now| set(&mut copy, now, true)).await??
    } else {
        let change = services.leader.change(|cluster, now| {
            let may_start = !cluster.is_settling(now);
            cluster.decide(now, |scheduler| set(scheduler, now, may_start))
        });
        change.await??
    };
    caller.remark.set(if dry_run { "a dry run".to_owned() } else { effect.changes.join("; ") });
    match unknown_groups(Vec::from_iter(groups)).await {
        Ok(groups) => {
            effect.notes.extend(groups.iter().map(|group| format!("the head has no group {group}")))
        }
        Err(error) => effect.notes.push(error.to_string()),
    }
    Ok(Json(effect))
}

/// Replace the policy
///
/// One with any mistake is refused whole, and the old one stays.
#[utoipa::path(post, path = "/policy", request_body = PolicyFile, responses((status = 200, body = PolicyEffect), (status = 400, body = UserError)))]
pub(crate) async fn apply(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<PolicyFile>, JsonRejection>,
) -> Result<Json<PolicyEffect>, ApiError> {
    let Json(PolicyFile { text, dry_run }) = body?;
    let read = tokio::task::spawn_blocking(move || Policy::read(&text))
        .await
        .context("cannot read the policy")??;
    change(&services, &caller, dry_run, |_| Ok(read)).await
}

/// Set one key of the policy
#[utoipa::path(post, path = "/policy/set", request_body = PolicySetting, responses((status = 200, body = PolicyEffect), (status = 400, body = UserError)))]
pub(crate) async fn set(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<PolicySetting>, JsonRejection>,
) -> Result<Json<PolicyEffect>, ApiError> {
    let Json(PolicySetting { key, value, dry_run }) = body?;
    let new = move |old: &Policy| {
        let mut policy = old.clone();
        policy.set(&key, &value).map(|()| (policy, Lines::default()))
    };
    change(&services, &caller, dry_run, new).await
}

/// List the classes, with their terms, entitlement, use and queue
#[utoipa::path(get, path = "/classes", responses((status = 200, body = Vec<ClassView>)))]
pub(crate) async fn classes(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<ClassView>>, ApiError> {
    let now = services.clock.now();
    Ok(Json(services.leader.read(move |cluster| cluster.scheduler.classes(now)).await?))
}

/// Sum up GPU-hours and CPU-hours
#[utoipa::path(get, path = "/usage", params(UsageQuery), responses((status = 200, body = Vec<Usage>)))]
pub(crate) async fn usage(
    State(services): Shared,
    _: Caller,
    query: Result<Query<UsageQuery>, QueryRejection>,
) -> Result<Json<Vec<Usage>>, ApiError> {
    let Query(UsageQuery { by, since, until }) = query?;
    let now = services.clock.now();
    let period = [since.unwrap_or(Timestamp::from_millis(0)), until.unwrap_or(now)];
    if period[0] > period[1] {
        return Err(UserError::new(format!(
            "the period starts at {:#}, after its end at {:#}",
            period[0], period[1]
        ))
        .into());
    }
    usage_in(&services, by, period).await.map(Json)
}

pub(crate) async fn usage_in(
    services: &Services,
    by: UsageBy,
    period: [Timestamp; 2],
) -> Result<Vec<Usage>, ApiError> {
    let now = services.clock.now();
    let rest = services.leader.read(move |cluster| cluster.scheduler.unrecorded_use(now)).await?;
    let rows = services
        .history
        .with_index(move |index| accounting::usage(index, by, period, rest))
        .await?;
    if rows.len() > accounting::MAX_ROWS {
        return Err(UserError::new(format!("that is more than {} rows", accounting::MAX_ROWS))
            .hint("ask for a shorter period")
            .into());
    }
    Ok(rows)
}
