//! A user's own secrets. No route gives a value back.

use axum::{
    Json,
    body::{Body, to_bytes},
    extract::{Path, State, rejection::PathRejection},
    http::StatusCode,
};
use remuda_common::{
    base::{
        error::UserError,
        ids::SecretName,
        limits,
        secrets::{REGISTRY_PREFIX, Secret, SecretView},
    },
    job::environment,
};

use crate::{
    api::{ApiError, Shared, server::access::Caller},
    journal::record::Change,
};

type NamePath = Result<Path<SecretName>, PathRejection>;

/// List the names of your secrets
#[utoipa::path(get, path = "/secrets", operation_id = "list_secrets", responses((status = 200, body = Vec<SecretView>)))]
pub(crate) async fn list(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<Vec<SecretView>>, ApiError> {
    let views = services.leader.read(move |cluster| {
        let own = cluster.registry.secrets.get(caller.name()).into_iter().flatten();
        own.map(|(name, sealed)| SecretView { name: name.clone(), set_at: sealed.set_at }).collect()
    });
    Ok(Json(views.await?))
}

/// Set a secret
///
/// The body is its value. `registry:HOST` holds `USER:PASSWORD` for the images of that registry.
#[utoipa::path(
    put, path = "/secrets/{name}", operation_id = "set_secret", params(("name" = String, Path)),
    request_body(content = String, content_type = "text/plain"),
    responses((status = 204), (status = 400, body = UserError))
)]
pub(crate) async fn set(
    State(services): Shared,
    caller: Caller,
    name: NamePath,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let Path(name) = name?;
    let user = caller.name().clone();
    let value = to_bytes(body, limits::SECRET.length())
        .await
        .ok()
        .and_then(|bytes| String::from_utf8(bytes.into()).ok());
    let value =
        value.filter(|value| !value.is_empty() && !value.contains('\0')).ok_or_else(|| {
            UserError::new(format!("a secret is text of 1 byte to {}", limits::SECRET))
                .hint("encode other content with `base64`")
        })?;
    match name.as_str().starts_with(REGISTRY_PREFIX) {
        true if !value.contains(':') => {
            return Err(UserError::new("a registry's secret is `USER:PASSWORD`").into());
        }
        true => {}
        false => environment::check_secret_name(&name)?,
    }
    let value = Some(services.vault.seal(&user, &name, Secret(value), services.clock.now())?);
    let set = services.leader.change(move |cluster, _| {
        let own = cluster.registry.secrets.get(&user);
        if own.is_some_and(|own| own.len() >= limits::SECRETS_PER_USER && !own.contains_key(&name))
        {
            return Err(UserError::new(format!(
                "a user has at most {} secrets",
                limits::SECRETS_PER_USER
            )));
        }
        cluster.record(Change::SecretSet { user, name, value });
        Ok(StatusCode::NO_CONTENT)
    });
    Ok(set.await??)
}

/// Remove a secret
#[utoipa::path(
    delete, path = "/secrets/{name}", operation_id = "remove_secret", params(("name" = String, Path)),
    responses((status = 204), (status = 404, body = UserError))
)]
pub(crate) async fn remove(
    State(services): Shared,
    caller: Caller,
    name: NamePath,
) -> Result<StatusCode, ApiError> {
    let Path(name) = name?;
    let user = caller.name().clone();
    let removed = services.leader.change(move |cluster, _| {
        if cluster.registry.secret(&user, &name).is_none() {
            return Err(ApiError::not_found(
                UserError::new(format!("{user} has no secret {name}"))
                    .hint("`remuda secret list` has them"),
            ));
        }
        cluster.record(Change::SecretSet { user, name, value: None });
        Ok(StatusCode::NO_CONTENT)
    });
    removed.await?
}
