//! The keys that backups are encrypted to. No route takes or gives a private half.

use axum::{
    Json,
    extract::{
        Path, State,
        rejection::{JsonRejection, PathRejection},
    },
    http::StatusCode,
};
use remuda_common::{
    api::keys::{Challenge, ChallengeRequest, RecoveryKey, RecoveryKeyProof},
    base::error::UserError,
};

use crate::{
    api::{ApiError, Shared, server::access::Caller},
    auth::age_keys::PublicKey,
};

/// List the recovery keys
#[utoipa::path(get, path = "/recovery-keys", operation_id = "list_recovery_keys", responses((status = 200, body = Vec<RecoveryKey>)))]
pub(crate) async fn list(State(services): Shared) -> Result<Json<Vec<RecoveryKey>>, ApiError> {
    Ok(Json(services.leader.recovery_keys().await?))
}

/// Get a challenge for a recovery key
///
/// Decrypt the challenge with the key's private half, and send its text to `POST /recovery-keys`.
#[utoipa::path(
    post, path = "/recovery-keys/challenge", operation_id = "recovery_key_challenge", request_body = ChallengeRequest,
    responses((status = 200, body = Challenge), (status = 400, body = UserError))
)]
pub(crate) async fn challenge(
    State(services): Shared,
    body: Result<Json<ChallengeRequest>, JsonRejection>,
) -> Result<Json<Challenge>, ApiError> {
    let Json(request) = body?;
    let key: PublicKey = request.public_key.parse()?;
    let now = services.clock.now();
    // age panics on a public key of low order, which no private key has.
    let made = tokio::task::spawn_blocking(move || services.challenges.make(&key, now)).await;
    let ciphertext = made.map_err(|_| UserError::new("nothing can be encrypted to that key"))??;
    Ok(Json(Challenge { ciphertext }))
}

/// Add a recovery key, or prove again that its private half is at hand
#[utoipa::path(
    post, path = "/recovery-keys", operation_id = "add_recovery_key", request_body = RecoveryKeyProof,
    responses((status = 200, body = RecoveryKey), (status = 400, body = UserError), (status = 409, body = UserError))
)]
pub(crate) async fn add(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<RecoveryKeyProof>, JsonRejection>,
) -> Result<Json<RecoveryKey>, ApiError> {
    let Json(proof) = body?;
    let key: PublicKey = proof.public_key.parse()?;
    caller.audit_note.set_detail(key.id());
    services.challenges.check(&key, &proof.answer, services.clock.now())?;
    Ok(Json(services.leader.prove_recovery_key(key, caller.name().clone()).await?))
}

/// Remove a recovery key
///
/// The key still opens the backups that were taken while it was set.
#[utoipa::path(
    delete, path = "/recovery-keys/{id}", operation_id = "remove_recovery_key", params(("id" = String, Path)),
    responses((status = 204), (status = 404, body = UserError))
)]
pub(crate) async fn remove(
    State(services): Shared,
    id: Result<Path<String>, PathRejection>,
) -> Result<StatusCode, ApiError> {
    let Path(id) = id?;
    services.leader.remove_recovery_key(id).await?;
    Ok(StatusCode::NO_CONTENT)
}
