//! Results that an agent stores before or after their attempt's end: the checkpoint of a running
//! attempt, and what a node has kept because the store did not take it.

use std::sync::Arc;

use axum::{
    Json,
    extract::{FromRequestParts, State, rejection::JsonRejection},
    http::{StatusCode, request::Parts},
};
use remuda_common::{
    base::{
        error::{UserError, excerpt},
        ids::{AttemptId, UserName},
        limits::DETAIL_CHARACTERS,
        units::Seconds,
    },
    job::{bundle::Bundle, ending::Exit},
    protocol::agent::{CheckpointReport, CheckpointStatus, KeptReport, KeptVerdict},
};
use remuda_scheduler::{Attempt, Stop};

use super::{ended_attempts, find};
use crate::{
    api::{
        ApiError, Services, Shared,
        server::access::{AttemptCaller, AttemptClaim, bearer},
    },
    artifacts::Pin,
    journal::record::LateResults,
};

/// The record of late results outlasts their retention by this long, because a job that has not ended
/// may need them for longer.
const LATE_RECORD_MARGIN: Seconds = Seconds::days(365);

async fn require_bundle(
    services: &Services,
    user: &UserName,
    bundle: Bundle,
) -> Result<(), ApiError> {
    if services.store.has_bundle(user, bundle).await.map_err(ApiError::outage)? {
        return Ok(());
    }
    Err(ApiError::not_found(UserError::new("the store lacks a part of these files")))
}

/// Takes a report on a running attempt's checkpoint.
pub(crate) async fn report_checkpoint(
    State(services): Shared,
    AttemptCaller { attempt, job }: AttemptCaller,
    body: Result<Json<CheckpointReport>, JsonRejection>,
) -> Result<Json<()>, ApiError> {
    let Json(CheckpointReport { upload, mut status }) = body?;
    let user = &job.user.name;
    match &mut status {
        CheckpointStatus::Stored { part, .. } => {
            require_bundle(&services, user, part.bundle).await?
        }
        CheckpointStatus::Blocked(reason) => *reason = excerpt(reason, DETAIL_CHARACTERS),
        CheckpointStatus::Changed => {}
    }
    services.leader.on_checkpoint(attempt.id, status).await?;
    // The scheduler now refers to the new chunks, and those of the save before can be swept.
    if upload.is_some() {
        services.store.unpin(user, &Pin::Upload(upload)).await;
    }
    Ok(Json(()))
}

/// Extracts an agent that calls about the workspace that it has kept of an attempt.
pub(crate) struct KeptCaller {
    attempt: AttemptId,
    pub user: UserName,
    verdict: KeptVerdict,
}

impl KeptCaller {
    pub fn may_store(&self) -> bool {
        matches!(self.verdict, KeptVerdict::Store { .. })
    }
}

impl FromRequestParts<Arc<Services>> for KeptCaller {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        services: &Arc<Services>,
    ) -> Result<Self, ApiError> {
        let unauthenticated = || {
            ApiError::new(StatusCode::UNAUTHORIZED, UserError::new("this is no attempt's token"))
        };
        let claim = bearer(&parts.headers).and_then(|token| AttemptClaim::of(services, token));
        let claim = claim.ok_or_else(unauthenticated)?;
        let attempt = claim.id;
        let (user, has_job_ended) = find(services, attempt.job, |job, _| {
            (job.accepted.user.name.clone(), job.finish.is_some())
        })
        .await?;
        let recorded = services.leader.read(move |cluster| {
            let registry = cluster.registry();
            if registry.deleted_files.contains_key(&attempt.job) {
                Some(KeptVerdict::Discard)
            } else {
                registry.late_results.contains_key(&attempt).then_some(KeptVerdict::Stored)
            }
        });
        if let Some(verdict) = recorded.await? {
            return Ok(Self { attempt, user, verdict });
        }
        let of_task = ended_attempts(services, attempt.job, attempt.task..=attempt.task).await?;
        if of_task.iter().any(|ended| ended.id == attempt && !claim.holds_for(ended)) {
            return Err(unauthenticated());
        }
        let room = services.store.room(&user).await.map_err(ApiError::outage)?;
        let owner = user.clone();
        let cutoff = services.clock.cutoff(services.config.store.retention);
        let is_full = services
            .leader
            .read(move |cluster| cluster.registry().is_full_of_late_results(&owner, cutoff));
        let if_wanted =
            if is_full.await? { KeptVerdict::Wait } else { KeptVerdict::Store { room } };
        let verdict = judge(attempt, &of_task, has_job_ended).unwrap_or(if_wanted);
        Ok(Self { attempt, user, verdict })
    }
}

/// Why an attempt's results are not to be stored now, or `None` if they are. `of_task` has the
/// attempts of the same task that have ended.
fn judge(id: AttemptId, of_task: &[Attempt], has_job_ended: bool) -> Option<KeptVerdict> {
    let is_superseded = |attempt: &Attempt| attempt.stop == Some(Stop::Superseded);
    let Some(attempt) = of_task.iter().find(|attempt| attempt.id == id) else {
        return Some(KeptVerdict::Wait);
    };
    let later: Vec<_> = of_task
        .iter()
        .filter(|other| other.id > id && other.started_at.is_some() && !is_superseded(other))
        .collect();
    if is_superseded(attempt) || later.iter().any(|other| other.exit == Some(Exit::SUCCESS)) {
        return Some(KeptVerdict::Discard);
    }
    let saved = attempt.saved.as_deref();
    if saved.is_some_and(|saved| saved.has_unstored_outputs || saved.has_unstored_checkpoint) {
        return None;
    }
    // The attempt was given up with its node. Its results count only if it was never replaced.
    match (later.is_empty(), has_job_ended) {
        (false, _) => Some(KeptVerdict::Discard),
        (true, false) => Some(KeptVerdict::Wait),
        (true, true) => None,
    }
}

/// Says what a node is to do with a workspace that it has kept.
pub(crate) async fn judge_kept(caller: KeptCaller) -> Json<KeptVerdict> {
    Json(caller.verdict)
}

/// Records the results that a node has uploaded from a workspace that it had kept.
pub(crate) async fn report_kept(
    State(services): Shared,
    caller: KeptCaller,
    body: Result<Json<KeptReport>, JsonRejection>,
) -> Result<Json<()>, ApiError> {
    let Json(KeptReport { upload, outputs, checkpoint }) = body?;
    if caller.may_store() && outputs.or(checkpoint).is_some() {
        for bundle in outputs.into_iter().chain(checkpoint) {
            require_bundle(&services, &caller.user, bundle).await?;
        }
        let at = services.clock.now();
        let until = at + services.config.store.retention + LATE_RECORD_MARGIN;
        let results = LateResults { user: caller.user.clone(), at, until, outputs, checkpoint };
        services.leader.add_late_results(caller.attempt, results).await?;
    }
    services.store.unpin(&caller.user, &Pin::Upload(Some(upload))).await;
    Ok(Json(()))
}
