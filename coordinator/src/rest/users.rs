//! Users and their tokens.

use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
    http::StatusCode,
};
use remuda_common::{
    api::{NewToken, User},
    ids::UserName,
    mistake::Mistake,
};

use super::{ApiError, Shared, access::Caller};
use crate::accounts::{TokenHash, check_identity, new_token};

/// List the users
#[utoipa::path(
    get, path = "/users", operation_id = "list_users", responses((status = 200, body = Vec<User>))
)]
pub(super) async fn list(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<Vec<User>>, ApiError> {
    caller.require_admin("list users")?;
    Ok(Json(services.leader.accounts.borrow().users().cloned().collect()))
}

/// Add a user
#[utoipa::path(
    post, path = "/users", operation_id = "add_user", request_body = User,
    responses((status = 200, body = NewToken), (status = 409, body = Mistake))
)]
pub(super) async fn add(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<User>, JsonRejection>,
) -> Result<Json<NewToken>, ApiError> {
    caller.require_admin("add users")?;
    let Json(user) = body?;
    check_identity(&user.identity, services.config.allow_root)?;
    let added = services.leader.change(|cluster, _| {
        let (name, token) = (user.identity.name.clone(), new_token());
        if cluster.registry.accounts.user(&name).is_some() {
            let mistake = Mistake::new(format!("there is already a user {name}"))
                .hint(format!("`remuda user token {name}` gives them a new token"));
            return Err(ApiError(StatusCode::CONFLICT, mistake));
        }
        cluster.set_user(user, TokenHash::of(&token));
        Ok(Json(NewToken { user: name, token }))
    });
    added.await?
}

/// Give a user a new token, which revokes the old one
#[utoipa::path(
    post, path = "/users/{name}/token", params(("name" = String, Path)),
    responses((status = 200, body = NewToken), (status = 404, body = Mistake))
)]
pub(super) async fn replace_token(
    State(services): Shared,
    caller: Caller,
    name: Result<Path<UserName>, PathRejection>,
) -> Result<Json<NewToken>, ApiError> {
    let Path(name) = name?;
    caller.require_owner(&name, "replace this token")?;
    if name == services.founder {
        let file = services.config.state_dir.join("admin.token");
        return Err(Mistake::new(format!("the coordinator keeps {name}'s token itself"))
            .hint(format!("delete {} and restart the coordinator", file.display()))
            .into());
    }
    let replaced = services.leader.change(|cluster, _| {
        let missing =
            || ApiError(StatusCode::NOT_FOUND, Mistake::new(format!("there is no user {name}")));
        let (user, token) =
            (cluster.registry.accounts.user(&name).ok_or_else(missing)?, new_token());
        cluster.set_user(user.clone(), TokenHash::of(&token));
        Ok(Json(NewToken { user: name, token }))
    });
    replaced.await?
}
