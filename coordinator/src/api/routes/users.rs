//! Listing, adding, changing and removing users.

use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
};
use remuda_common::{
    auth::users::{AccessLoss, AccessRole, AccountKind, User, UserRemoved, UserRequest, UserSaved},
    base::{
        error::{ErrorCode, UserError},
        ids::UserName,
    },
    job::spec::Identity,
};

use crate::{
    api::{
        ApiError, Services, Shared,
        server::{
            access::{Caller, find_user},
            identity::check_account,
        },
    },
    auth::{
        listing::{Listing, NOBODY, this_head},
        nss::{Freshness, Key},
    },
    leader::UserChange,
};

type NamePath = Result<Path<UserName>, PathRejection>;

fn refuse_founder(services: &Services, name: &UserName) -> Result<(), UserError> {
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
    responses((status = 200, body = UserSaved), (status = 400, body = UserError))
)]
pub(crate) async fn set(
    State(services): Shared,
    caller: Caller,
    name: NamePath,
    body: Result<Json<UserRequest>, JsonRejection>,
) -> Result<Json<UserSaved>, ApiError> {
    let Path(name) = name?;
    let Json(request) = body?;
    refuse_founder(&services, &name)?;
    let accounts = services.leader.accounts();
    let old = accounts.user(&name);
    let is_same_person = request.same_person;
    if is_same_person && old.is_none() && !accounts.was_removed(&name) {
        let error = UserError::new(format!("there has been no user {name}"));
        return Err(error.hint("leave out --same-person").into());
    }
    // A mere change of role must not cut an account loose from an entry that has just been deleted.
    let keeps_listing = request.uid.is_none()
        && old.is_some_and(|old| old.lost_access.is_none() && old.identity.uid != NOBODY);
    let user = complete_user(&services, name, request, old).await?;
    if let Some(old) = old
        && !is_same_person
    {
        refuse_other_person(old, &user)?;
    }
    let User { identity: Identity { name, uid, gid, .. }, role, kind, .. } = &user;
    caller
        .audit_note
        .set_detail(format!("{name} is {role} ({kind}), with uid {uid} and gid {gid}"));
    check_account(&services, &user.identity)?;
    let mut listing = None;
    if !keeps_listing {
        let sighting = services.name_service.sight(&user.identity, Freshness::Fresh).await?;
        listing = Some(Listing::new(&this_head(), &sighting));
    }
    let mut notes = note_clashes(&services, &user.identity).await;
    let change = UserChange { user: user.clone(), listing, is_same_person };
    notes.extend(services.leader.set_user(change).await?);
    Ok(Json(UserSaved { user, is_new: old.is_none(), notes }))
}

/// Refuses a change that may hand an account, with its tokens, secrets and jobs, to another person.
fn refuse_other_person(old: &User, new: &User) -> Result<(), UserError> {
    let Identity { name, uid, .. } = &old.identity;
    let message = if *uid != new.identity.uid && *uid != NOBODY {
        format!("{name} has had uid {uid}, so uid {} may be someone else", new.identity.uid)
    } else if old.lost_access == Some(AccessLoss::Replaced) {
        AccessLoss::Replaced.describe(name)
    } else {
        return Ok(());
    };
    let hint = format!(
        "for a new person, run `remuda user remove {name}` first; otherwise add --same-person"
    );
    Err(UserError::new(message).code(ErrorCode::Conflict).hint(hint))
}

/// Fills in what a request leaves out, from the old account or else from the head's name service.
async fn complete_user(
    services: &Services,
    name: UserName,
    request: UserRequest,
    old: Option<&User>,
) -> Result<User, ApiError> {
    // A user who has lost their entry gets the old uid back only if the admin states it.
    let has_kept_uid = |old: &User| {
        matches!(old.lost_access, None | Some(AccessLoss::LeftGroup))
            || request.uid == Some(old.identity.uid)
    };
    let known = match old {
        Some(old) if old.identity.uid != NOBODY && has_kept_uid(old) => Some(old.identity.clone()),
        _ => {
            let person = services.name_service.find(Key::Name(name.clone())).await?;
            person.map(|person| person.identity.clone())
        }
    };
    // Under another uid, the known gid and home are somebody else's.
    let known = known.filter(|known| request.uid.is_none_or(|uid| uid == known.uid));
    let role = request.role.or(old.map(|old| old.role)).unwrap_or(AccessRole::User);
    let uid = match request.uid.or(known.as_ref().map(|known| known.uid)) {
        Some(uid) => uid,
        None if role == AccessRole::Viewer => NOBODY,
        None => {
            let error = UserError::new(format!("the head has no account named {name}"));
            let error = error.hint("give the uid that their files belong to, with --uid");
            return Err(error.code(ErrorCode::NotFound).into());
        }
    };
    let gid = request.gid.or(known.as_ref().map(|known| known.gid)).unwrap_or(uid);
    let home = request.home.or(known.and_then(|known| known.home));
    let kind = match old.map(|old| old.kind) {
        Some(AccountKind::Service) => AccountKind::Service,
        Some(_) if request.service => {
            let error =
                UserError::new(format!("{name} is a person's account")).code(ErrorCode::Conflict);
            return Err(error.hint("give the service account a name of its own").into());
        }
        None if request.service => AccountKind::Service,
        _ => AccountKind::Person,
    };
    Ok(User::new(Identity { name, uid, gid, home }, role, kind))
}

/// Warns of another user with the same uid, and of an account on the head with the same name.
async fn note_clashes(services: &Services, identity: &Identity) -> Vec<String> {
    let Identity { name, uid, .. } = identity;
    let mut notes = Vec::new();
    let accounts = services.leader.accounts();
    let mut others =
        accounts.users().map(|user| &user.identity).filter(|other| other.name != *name);
    if *uid != NOBODY
        && let Some(other) = others.find(|other| other.uid == *uid)
    {
        notes
            .push(format!("{} has uid {uid} too, so each can reach the other's files", other.name));
    }
    // This is only a note, so it does not matter if the name service is down.
    if let Ok(Some(person)) = services.name_service.find(Key::Name(name.clone())).await
        && person.identity.uid != *uid
    {
        let local_uid = person.identity.uid;
        notes.push(format!("the head's {name} has uid {local_uid}, and so is not this user"));
    }
    notes
}

/// Remove a user
///
/// The user's own tokens are revoked, and so are those that they made for others. Their jobs are held.
/// No group gives them an account again.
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
    refuse_founder(&services, &name)?;
    if !services.leader.accounts().was_removed(&name) {
        find_user(&services, &name).map_err(ApiError::not_found)?;
    }
    let removed = services.leader.remove_user(name, caller.name().clone()).await?;
    caller.audit_note.set_detail(format!(
        "tokens revoked: {}; jobs held: {}",
        removed.revoked_tokens,
        removed.held_jobs.len()
    ));
    Ok(Json(removed))
}
