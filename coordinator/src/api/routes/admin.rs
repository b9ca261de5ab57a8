//! Log levels, the audit log and backups.

use anyhow::Context;
use axum::{
    Json,
    body::Body,
    extract::{
        Query, State,
        rejection::{JsonRejection, QueryRejection},
    },
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use futures_util::{StreamExt, stream};
use remuda_common::{
    api::audit::{AuditEntry, AuditFilter, ENTRIES_PER_PAGE},
    base::error::{UserError, excerpt},
    node::maintenance::LogLevelRequest,
    protocol::{agent::AgentCommand, subjects},
};

use super::nodes::find_node;
use crate::{
    api::{ApiError, Shared, server::access::Caller},
    history::audit_query,
};

const DEFAULT_AUDIT_ENTRIES: usize = 100;
const RECOVERY_KEY_STEPS: &str = "set one up, once, on a machine that is no head:
  1. run `remuda recovery-key create recovery.key`, unless you have a key already
  2. keep a copy of that file somewhere safe; no backup can be restored without it
  3. run `remuda recovery-key add recovery.key`, or `ssh HEAD remuda recovery-key add - < recovery.key`";

/// Set how much the coordinator or an agent logs, until it restarts
#[utoipa::path(post, path = "/log-level", request_body = LogLevelRequest, responses((status = 204), (status = 503, body = UserError)))]
pub(crate) async fn log_level(
    State(services): Shared,
    caller: Caller,
    body: Result<Json<LogLevelRequest>, JsonRejection>,
) -> Result<StatusCode, ApiError> {
    let Json(request) = body?;
    caller.audit_note.set_detail_from(&request);
    let Some(name) = request.node else {
        let set = services.config.set_log_level.context("the coordinator has no log of its own")?;
        set(request.level).map_err(ApiError::unavailable)?;
        return Ok(StatusCode::NO_CONTENT);
    };
    find_node(&services, &name).await?;
    let command = serde_json::to_vec(&AgentCommand::SetLogLevel(request.level))
        .context("cannot encode a command")?;
    match services.bus.client.request(subjects::COMMAND.of(&name), command.into()).await {
        Ok(answer) if answer.payload.is_empty() => Ok(StatusCode::NO_CONTENT),
        Ok(answer) => {
            Err(ApiError::unavailable(excerpt(&String::from_utf8_lossy(&answer.payload), 400)))
        }
        Err(_) => Err(ApiError::unavailable(format!("{name} is not answering"))),
    }
}

/// List changes and refusals, oldest first
#[utoipa::path(get, path = "/audit", params(AuditFilter), responses((status = 200, body = Vec<AuditEntry>)))]
pub(crate) async fn audit(
    State(services): Shared,
    filter: Result<Query<AuditFilter>, QueryRejection>,
) -> Result<Json<Vec<AuditEntry>>, ApiError> {
    let Query(filter) = filter?;
    let limit = filter.limit.unwrap_or(DEFAULT_AUDIT_ENTRIES);
    if limit > ENTRIES_PER_PAGE {
        let error = UserError::new(format!("a page holds at most {ENTRIES_PER_PAGE} entries"));
        return Err(error.hint("`GET /audit/export` has no limit").into());
    }
    let entries = services.audit.find(&services.leader, &services.history, filter, limit);
    Ok(Json(entries.await.map_err(ApiError::outage)?))
}

/// Export changes and refusals, oldest first
///
/// Each line is one entry. Without `limit`, every entry that passes the filters is sent.
#[utoipa::path(
    get, path = "/audit/export", params(AuditFilter),
    responses((status = 200, body = AuditEntry, content_type = "application/x-ndjson"))
)]
pub(crate) async fn export_audit(
    State(services): Shared,
    filter: Result<Query<AuditFilter>, QueryRejection>,
) -> Result<impl IntoResponse, ApiError> {
    let Query(filter) = filter?;
    let history = services.history.clone();
    services.audit.bring_up_to_date(&services.leader, &history).await.map_err(ApiError::outage)?;
    let lines = audit_query::export(history, filter).await?;
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)))
}

/// Take a backup
///
/// The backup is encrypted to the recovery keys, so at least one must be set. A download that breaks off
/// lacks its checksum, and is refused.
#[utoipa::path(
    get, path = "/backup",
    responses((status = 200, content_type = "application/octet-stream"), (status = 409, body = UserError))
)]
pub(crate) async fn backup(State(services): Shared) -> Result<impl IntoResponse, ApiError> {
    let mut keys = Vec::new();
    for key in services.leader.recovery_keys().await? {
        keys.push(key.public_key.parse()?);
    }
    if keys.is_empty() {
        let error = UserError::new("backups are encrypted to a recovery key, and none is set");
        return Err(ApiError::new(StatusCode::CONFLICT, error.hint(RECOVERY_KEY_STEPS)));
    }
    let mut pieces = services.backup.start(services.cluster.clone(), keys);
    // The first piece comes before the headers, so that a failure can still have a status.
    let first = pieces.recv().await.transpose().map_err(ApiError::outage)?;
    let rest = stream::poll_fn(move |context| pieces.poll_recv(context));
    let all = stream::iter(first.map(Ok)).chain(rest);
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(all)))
}
