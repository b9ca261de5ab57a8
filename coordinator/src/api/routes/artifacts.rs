//! The store of users' files: its chunks, and what each user has in it.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use axum::{
    Json,
    body::{Body, to_bytes},
    extract::{
        FromRequestParts, Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::{Method, StatusCode, request::Parts},
};
use bytes::Bytes;
use remuda_common::{
    api::store::{ChunkQuery, OwnerQuery},
    base::{
        error::{ErrorCode, UserError},
        ids::{IdempotencyKey, UserName},
    },
    job::bundle::{Digest, MAX_CHUNK, StoreView},
};
use tokio::{sync::Semaphore, time::timeout};

use super::jobs::{JobPath, find, require_own, results::KeptCaller};
use crate::{
    api::{
        ApiError, Services, Shared,
        server::access::{AttemptCaller, AttemptClaim, Caller, bearer},
    },
    artifacts::Pin,
};

/// Limits the transfers that run at once, since each holds a chunk in memory.
static TRANSFERS: Semaphore = Semaphore::const_new(64);
const CHUNK_TIMEOUT: Duration = Duration::from_secs(300);

type ChunkPath = Result<Path<Digest>, PathRejection>;

/// Whose chunks a request is about, and what keeps them while no job refers to them. The caller is
/// a user, or an agent on behalf of one of a user's attempts.
pub(crate) struct ChunkOwner(UserName, Pin);

impl FromRequestParts<Arc<Services>> for ChunkOwner {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        services: &Arc<Services>,
    ) -> Result<Self, ApiError> {
        if bearer(&parts.headers).and_then(|token| AttemptClaim::of(services, token)).is_some() {
            return Self::of_attempt(parts, services).await;
        }
        let caller = Caller::from_request_parts(parts, services).await?;
        let Query(ChunkQuery { user, upload }) = Query::from_request_parts(parts, services).await?;
        Ok(Self(caller.target_user(services, user, "use their files")?, Pin::Upload(upload)))
    }
}

impl ChunkOwner {
    async fn of_attempt(parts: &mut Parts, services: &Arc<Services>) -> Result<Self, ApiError> {
        let Query(ChunkQuery { upload, .. }) = Query::from_request_parts(parts, services).await?;
        let refusal = match AttemptCaller::from_request_parts(parts, services).await {
            Ok(AttemptCaller { attempt, job }) => {
                // Each save of a running attempt is an upload of its own. Otherwise the attempt
                // would hold on to the chunks of all its saves until it ended.
                let pin =
                    if upload.is_some() { Pin::Upload(upload) } else { Pin::Attempt(attempt.id) };
                return Ok(Self(job.user.name.clone(), pin));
            }
            Err(refusal) => refusal,
        };
        // An attempt that has ended may only send the results that its node has kept.
        if upload.is_some() && parts.method != Method::GET {
            let kept = KeptCaller::from_request_parts(parts, services).await?;
            if kept.may_store() {
                return Ok(Self(kept.user, Pin::Upload(upload)));
            }
        }
        Err(refusal)
    }
}

fn no_chunk(digest: Digest) -> ApiError {
    ApiError::not_found(UserError::new(format!("the store has no chunk {digest}")))
}

/// Ask whether the store has a chunk, and keep it for an upload if so
#[utoipa::path(head, path = "/store/chunks/{digest}", operation_id = "has_chunk", params(("digest" = String, Path), ChunkQuery), responses((status = 200), (status = 404)))]
pub(crate) async fn has(
    State(services): Shared,
    ChunkOwner(user, pin): ChunkOwner,
    digest: ChunkPath,
) -> Result<(), ApiError> {
    let Path(digest) = digest?;
    let is_stored = services.store.pin(&user, &pin, digest).await.map_err(ApiError::outage)?;
    if is_stored { Ok(()) } else { Err(no_chunk(digest)) }
}

/// Read a chunk
#[utoipa::path(
    get, path = "/store/chunks/{digest}", operation_id = "get_chunk", params(("digest" = String, Path), OwnerQuery),
    responses((status = 200, content_type = "application/octet-stream"), (status = 404, body = UserError))
)]
pub(crate) async fn get(
    State(services): Shared,
    ChunkOwner(user, _): ChunkOwner,
    digest: ChunkPath,
) -> Result<Bytes, ApiError> {
    let Path(digest) = digest?;
    let _permit = TRANSFERS.acquire().await.context("transfers have stopped")?;
    services
        .store
        .get(&user, digest)
        .await
        .map_err(ApiError::outage)?
        .ok_or_else(|| no_chunk(digest))
}

/// Store a chunk of up to 4 MiB, under its SHA-256
#[utoipa::path(
    put, path = "/store/chunks/{digest}", operation_id = "put_chunk", params(("digest" = String, Path), ChunkQuery),
    request_body(content_type = "application/octet-stream"),
    responses((status = 204), (status = 400, body = UserError), (status = 507, body = UserError, description = "The store or the user's quota is full."))
)]
pub(crate) async fn put(
    State(services): Shared,
    ChunkOwner(user, pin): ChunkOwner,
    digest: ChunkPath,
    body: Body,
) -> Result<StatusCode, ApiError> {
    // The user's own limit comes first, or one user's slow uploads could take every permit.
    let _user_permit = services.throttle.upload_permit(&user).await;
    let Path(digest) = digest?;
    let permit = TRANSFERS.acquire().await.context("transfers have stopped")?;
    let content = timeout(CHUNK_TIMEOUT, to_bytes(body, MAX_CHUNK))
        .await
        .map_err(|_| ApiError::unavailable("the chunk came too slowly"))?;
    let content = content.map_err(|error| {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            UserError::new(format!("a chunk is at most 4 MiB, and whole: {error}")),
        )
    })?;
    // Storing goes on even if the client hangs up, or the store would lose count of its size.
    let storing = tokio::spawn(async move {
        let _permit = permit;
        let copy = content.clone();
        let actual = tokio::task::spawn_blocking(move || Digest::of(&copy));
        let actual = actual.await.context("cannot check a chunk")?;
        if content.is_empty() || actual != digest {
            return Err(UserError::new("the chunk is empty, or does not have that SHA-256").into());
        }
        let put = async || {
            services.store.put(&user, &pin, digest, content.clone()).await.map_err(ApiError::outage)
        };
        if put().await?.is_err() {
            services.garbage_collector.make_room(&user).await.map_err(ApiError::outage)?;
            put().await?.map_err(|full| ApiError::new(StatusCode::INSUFFICIENT_STORAGE, full))?;
        }
        Ok(StatusCode::NO_CONTENT)
    });
    storing.await.context("cannot store a chunk")?
}

/// Close an upload
///
/// From then on its chunks are kept only for the jobs that refer to them.
#[utoipa::path(delete, path = "/store/uploads/{upload}", params(("upload" = String, Path), OwnerQuery), responses((status = 204)))]
pub(crate) async fn close_upload(
    State(services): Shared,
    ChunkOwner(user, _): ChunkOwner,
    _: Caller,
    upload: Result<Path<IdempotencyKey>, PathRejection>,
) -> Result<StatusCode, ApiError> {
    services.store.unpin(&user, &Pin::Upload(Some(upload?.0))).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Show what a user has in the store
#[utoipa::path(get, path = "/store", operation_id = "show_store", params(OwnerQuery), responses((status = 200, body = StoreView)))]
pub(crate) async fn show(
    State(services): Shared,
    caller: Caller,
    query: Result<Query<OwnerQuery>, QueryRejection>,
) -> Result<Json<StoreView>, ApiError> {
    let user = caller.target_user(&services, query?.0.user, "see their files")?;
    let limits = &services.config.store;
    services.garbage_collector.release(&user).await.map_err(ApiError::outage)?;
    let used_bytes = services.store.used(&user).await.map_err(ApiError::outage)?;
    let mut jobs = services.references.find(&user, None).await.map_err(ApiError::outage)?.by_job();
    jobs.retain(|stored| caller.acts_for_job(stored.job, &user));
    Ok(Json(StoreView {
        user,
        used_bytes,
        quota_bytes: limits.quota,
        retention_s: limits.retention,
        jobs,
    }))
}

/// Delete the uploads, outputs and checkpoints of a finished job
#[utoipa::path(delete, path = "/jobs/{id}/files", params(("id" = u64, Path)), responses((status = 204), (status = 400, body = UserError)))]
pub(crate) async fn delete_files(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
) -> Result<StatusCode, ApiError> {
    let job = id?.0;
    let user = require_own(&services, &caller, job, "delete this job's files").await?;
    if find(&services, job, |job, _| job.finish.is_none()).await? {
        let error = UserError::new(format!("job {job} has not ended yet"));
        return Err(error.code(ErrorCode::Conflict).into());
    }
    let references = services.references.find(&user, Some(job)).await.map_err(ApiError::outage)?;
    if let Some(other) = references.sources.get(&job) {
        return Err(UserError::new(format!("job {other} still needs the files of job {job}"))
            .code(ErrorCode::Conflict)
            .into());
    }
    // Even after the files have expired, a node may have kept results, and learns from this to drop them.
    if references.kept_until(job).is_some() {
        let until = services.clock.now() + services.config.store.retention;
        services.leader.delete_files(job, until).await?;
        services.store.wants_sweep.notify_one();
    }
    Ok(StatusCode::NO_CONTENT)
}
