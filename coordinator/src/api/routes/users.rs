//! Users.

use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
};
use remuda_common::{
    auth::users::{AccessRole, AccountKind, User, UserRemoved, UserRequest, UserSet},
    base::{
        error::{ErrorCode, UserError},
        ids::{JobId, UserName},
    },
    job::spec::Identity,
};

use crate::{
    Services,
    api::{
        ApiError, Shared,
        server::{
            access::{Caller, user_named},
            identity::check_account,
        },
    },
    auth::{accounts::AccountChange, nss::Key},
};

const NOBODY: u32 = 65_534;

type NamePath = Result<Path<UserName>, PathRejection>;

fn spare_the_founder(services: &Services, name: &UserName) -> Result<(), UserError> {
    if *name == services.founder.name {
        Err(UserError::new(format!("{name} runs this cluster, and stays its admin")))
    } else {
        Ok(())
    }
}

/// List the users
#[utoipa::path(get, path = "/users", operation_id = "list_users", responses((status = 200, body = Vec<User>)))]
pub(crate) async fn list(State(services): Shared) -> Json<Vec<User>> {
    Json(services.leader.accounts().users().cloned().collect())
}

/// Add a user, or change one
#[utoipa::path(
    put,
    path = "/users/{name}",
    operation_id = "set_user",
    params(("name" = String, Path)),
    request_body = UserRequest,
    responses((status = 200, body = UserSet), (status = 400, body = UserError))
)]
pub(crate) async fn set(
    State(services): Shared,
    caller: Caller,
    name: NamePath,
    body: Result<Json<UserRequest>, JsonRejection>,
) -> Result<Json<UserSet>, ApiError> {
    let Path(name) = name?;
    let Json(UserRequest { role, uid, gid, home, service }) = body?;
    spare_the_founder(&services, &name)?;
    let old = services.leader.accounts().user(&name).cloned();
    let known = match &old {
        // A viewer may have been added with no uid of their own.
        Some(old) if old.identity.uid != NOBODY => Some(old.identity.clone()),
        _ => services
            .directory
            .find(Key::Name(name.clone()))
            .await?
            .map(|person| person.identity.clone()),
    };
    let known = known.filter(|known| uid.is_none_or(|uid| uid == known.uid));
    let role = role.or(old.as_ref().map(|old| old.role)).unwrap_or(AccessRole::User);
    let uid = uid
        .or(known.as_ref().map(|known| known.uid))
        .or((role == AccessRole::Viewer).then_some(NOBODY));
    let uid = uid.ok_or_else(|| {
        UserError::new(format!("the head has no account named {name}"))
            .hint("give the uid that their files belong to, with --uid")
            .code(ErrorCode::NotFound)
    })?;
    let gid = gid.or(known.as_ref().map(|known| known.gid)).unwrap_or(uid);
    let home = home.or(known.and_then(|known| known.home));
    if service && old.as_ref().is_some_and(|old| old.kind != AccountKind::Service) {
        return Err(UserError::new(format!("{name} is a person's account"))
            .hint("give the service account a name of its own")
            .into());
    }
    let is_service = service || old.as_ref().is_some_and(|old| old.kind == AccountKind::Service);
    let kind = if is_service { AccountKind::Service } else { AccountKind::Person };
    caller.remark.set(format!("{name} is {role} ({kind}), with uid {uid} and gid {gid}"));
    let user = User { identity: Identity { name, uid, gid, home }, role, kind };
    check_account(&services, &user.identity)?;
    let accounts = services.leader.accounts();
    let name = &user.identity.name;
    let twin = accounts
        .users()
        .find(|other| other.identity.uid == uid && other.identity.name != *name && uid != NOBODY);
    let namesake = services
        .directory
        .find(Key::Name(name.clone()))
        .await
        .ok()
        .flatten()
        .filter(|it| it.identity.uid != uid);
    let notes = [
        twin.map(|twin| {
            format!("{} has uid {uid} too, so each can reach the other's files", twin.identity.name)
        }),
        namesake.map(|it| {
            format!("the head's {name} has uid {}, and so is not this user", it.identity.uid)
        }),
    ];
    let change = AccountChange::UserSet(user.clone());
    services.leader.change(|cluster, _| cluster.change_accounts(change)).await?;
    Ok(Json(UserSet { user, is_new: old.is_none(), notes: notes.into_iter().flatten().collect() }))
}

/// Remove a user
///
/// Their tokens are revoked and their jobs held. No group gives them an account again.
#[utoipa::path(
    delete,
    path = "/users/{name}",
    operation_id = "remove_user",
    params(("name" = String, Path)),
    responses((status = 200, body = UserRemoved), (status = 404, body = UserError))
)]
pub(crate) async fn remove(
    State(services): Shared,
    caller: Caller,
    name: NamePath,
) -> Result<Json<UserRemoved>, ApiError> {
    let Path(name) = name?;
    spare_the_founder(&services, &name)?;
    if !services.leader.accounts().was_removed(&name) {
        user_named(&services, &name).map_err(ApiError::not_found)?;
    }
    // They could release what is held in their own name.
    let by = if name == *caller.name() { UserName::scheduler() } else { caller.name().clone() };
    let removed = services.leader.change(move |cluster, now| {
        let revoked_tokens =
            cluster.registry.accounts.tokens().filter(|(_, view)| view.goes_with(&name)).count();
        let theirs = cluster.scheduler.state().jobs_of(&name, JobId::NONE);
        let mut held_jobs: Vec<_> = theirs.map(|job| job.id).collect();
        held_jobs.retain(|job| {
            cluster.decide(now, |scheduler| scheduler.hold(now, *job, by.clone())).is_ok()
        });
        cluster.change_accounts(AccountChange::UserRemoved(name));
        UserRemoved { revoked_tokens, held_jobs }
    });
    let removed = removed.await?;
    caller.remark.set(format!(
        "tokens revoked: {}; jobs held: {}",
        removed.revoked_tokens,
        removed.held_jobs.len()
    ));
    Ok(Json(removed))
}
