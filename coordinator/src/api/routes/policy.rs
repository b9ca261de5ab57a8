//! The policy, and the shares and usage that follow from it.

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
    auth::users::AccountKind,
    base::{
        error::{ErrorCode, UserError, excerpt},
        text::counted,
        time::Timestamp,
    },
    policy::{Access, Policy, PolicyEffect, PolicyFile, PolicySetting, PolicyView},
};

use crate::{
    api::{ApiError, Services, Shared, routes::jobs::explain::on_a_copy, server::access::Caller},
    auth::nss::unknown_groups,
    history::accounting::{self, Period, UnrecordedUsage},
    leader::PolicyChange,
};

/// Show the policy, with every default
#[utoipa::path(get, path = "/policy", operation_id = "show_policy", responses((status = 200, body = PolicyView)))]
pub(crate) async fn show(State(services): Shared, _: Caller) -> Result<Json<PolicyView>, ApiError> {
    let policy =
        services.leader.read(|cluster| cluster.scheduler().state().policy().clone()).await?;
    Ok(Json(PolicyView { text: policy.to_toml(), policy: policy.to_json() }))
}

async fn change_policy(
    services: &Services,
    caller: &Caller,
    change: PolicyChange,
    dry_run: bool,
) -> Result<Json<PolicyEffect>, ApiError> {
    let outcome = if dry_run {
        let accounts = services.leader.accounts();
        on_a_copy(services, move |mut copy, now| change.apply(&mut copy, &accounts, now, true))
            .await??
    } else {
        services.leader.change_policy(change).await?
    };
    let mut effect = outcome.effect;
    caller.audit_note.set_detail(if dry_run {
        "a dry run".to_owned()
    } else {
        effect.changes.join("; ")
    });
    if let Some(access) = &outcome.new_access {
        effect.notes.extend(note_lost_access(services, access).await);
    }
    match unknown_groups(outcome.groups).await {
        Ok(groups) => {
            for group in groups {
                effect.notes.push(format!("the head has no group {group}"));
            }
        }
        Err(error) => effect.notes.push(error.to_string()),
    }
    Ok(Json(effect))
}

/// Names the users who have their account from a group, and whom `access` gives none.
async fn note_lost_access(services: &Services, access: &Access) -> Option<String> {
    let accounts = services.leader.accounts();
    let mut names = Vec::new();
    for user in accounts.users() {
        if user.kind != AccountKind::Member || user.lost_access.is_some() {
            continue;
        }
        let name = &user.identity.name;
        let person = match services.name_service.find_with_uid(name, user.identity.uid).await {
            Ok(person) => person,
            Err(error) => return Some(format!("cannot tell who loses access: {error}")),
        };
        if person.is_some_and(|person| access.role_of(&person.groups).is_none()) {
            names.push(name.as_str());
        }
    }
    if names.is_empty() {
        return None;
    }
    let count = counted(names.len(), "user");
    let names = excerpt(&names.join(", "), 400);
    Some(format!("this takes access from {count}, and holds their jobs: {names}"))
}

/// Replace the policy
///
/// A policy with any error is refused whole, and the old policy stays. A key of `[access]` that the new
/// policy leaves out keeps its value.
#[utoipa::path(post, path = "/policy", request_body = PolicyFile, responses((status = 200, body = PolicyEffect), (status = 400, body = UserError)))]
pub(crate) async fn apply(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<PolicyFile>, JsonRejection>,
) -> Result<Json<PolicyEffect>, ApiError> {
    let Json(PolicyFile { text, dry_run }) = body?;
    let (policy, lines) = tokio::task::spawn_blocking(move || Policy::read(&text))
        .await
        .context("cannot read the policy")??;
    // A failed export or pipe leaves an empty file, which would reset every class and quota.
    if lines.is_empty() {
        let hint = "to return to the defaults, apply a policy of the one line `[classes.default]`";
        return Err(UserError::new("the policy is empty").hint(hint).into());
    }
    let replacement = PolicyChange::Replace { policy: policy.into(), lines };
    change_policy(&services, &caller, replacement, dry_run).await
}

/// Set one key of the policy
#[utoipa::path(post, path = "/policy/set", request_body = PolicySetting, responses((status = 200, body = PolicyEffect), (status = 400, body = UserError)))]
pub(crate) async fn set(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<PolicySetting>, JsonRejection>,
) -> Result<Json<PolicyEffect>, ApiError> {
    let Json(PolicySetting { key, value, dry_run }) = body?;
    change_policy(&services, &caller, PolicyChange::Set { key, value }, dry_run).await
}

/// List the classes, with their terms, entitlement, use and queue
#[utoipa::path(get, path = "/classes", responses((status = 200, body = Vec<ClassView>)))]
pub(crate) async fn classes(
    State(services): Shared,
    _: Caller,
) -> Result<Json<Vec<ClassView>>, ApiError> {
    let now = services.clock.now();
    Ok(Json(services.leader.read(move |cluster| cluster.scheduler().classes(now)).await?))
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
    let since = since.unwrap_or(Timestamp::from_millis(0));
    let until = until.unwrap_or(now);
    if since > until {
        let message = format!("the period starts at {since:#}, after its end at {until:#}");
        return Err(UserError::new(message).into());
    }
    Ok(Json(usage_in(&services, by, Period { since, until }).await?))
}

/// Sums up usage in a period, from history and from what the leader still holds.
pub(crate) async fn usage_in(
    services: &Services,
    by: UsageBy,
    period: Period,
) -> Result<Vec<Usage>, ApiError> {
    let now = services.clock.now();
    let unrecorded = services.leader.read(move |cluster| {
        let (after_ordinal, records) = cluster.scheduler().unrecorded_use(now);
        UnrecordedUsage { after_ordinal, records }
    });
    let rows = services.history.usage(by, period, unrecorded.await?).await?;
    if rows.len() > accounting::MAX_ROWS {
        return Err(UserError::new(format!("that is more than {} rows", accounting::MAX_ROWS))
            .code(ErrorCode::TooLarge)
            .hint("ask for a shorter period")
            .into());
    }
    Ok(rows)
}
