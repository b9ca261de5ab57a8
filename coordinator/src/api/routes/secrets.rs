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

use crate::api::{ApiError, Shared, server::access::Caller};

type NamePath = Result<Path<SecretName>, PathRejection>;

/// List the names of your secrets
#[utoipa::path(get, path = "/secrets", operation_id = "list_secrets", responses((status = 200, body = Vec<SecretView>)))]
pub(crate) async fn list(
    State(services): Shared,
    caller: Caller,
) -> Result<Json<Vec<SecretView>>, ApiError> {
    let views = services.leader.read(move |cluster| {
        let secrets = cluster.registry().secrets.get(caller.name()).into_iter().flatten();
        secrets
            .map(|(name, sealed)| SecretView {
                name: name.clone(),
                set_at: sealed.set_at,
                should_replace: cluster.registry().rotation.is_exposed(caller.name(), name),
            })
            .collect()
    });
    Ok(Json(views.await?))
}

/// Set a secret
///
/// The body is the secret's value. `registry:HOST` holds `USER:PASSWORD` for the images of that registry.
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
    let value = read_value(body).await.ok_or_else(|| {
        UserError::new(format!("a secret is text of 1 byte to {}", limits::SECRET))
            .hint("encode other content with `base64`")
    })?;
    if !name.as_str().starts_with(REGISTRY_PREFIX) {
        environment::check_secret_name(&name)?;
    } else if !value.contains(':') {
        return Err(UserError::new("a registry's secret is `USER:PASSWORD`").into());
    }
    let sealed = services.vault.seal(&user, &name, Secret(value), services.clock.now())?;
    services.leader.set_secret(user, name, sealed).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The body, if it can be the value of an environment variable.
async fn read_value(body: Body) -> Option<String> {
    let bytes = to_bytes(body, limits::SECRET.length()).await.ok()?;
    let value = String::from_utf8(bytes.into()).ok()?;
    if value.is_empty() || value.contains('\0') { None } else { Some(value) }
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
    services.leader.remove_secret(caller.name().clone(), name).await?;
    Ok(StatusCode::NO_CONTENT)
}
