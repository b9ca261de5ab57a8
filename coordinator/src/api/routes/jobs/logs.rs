//! Serves a job's log, from its node while that has it and from the store afterwards.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Query, State, rejection::QueryRejection},
    http::{
        StatusCode,
        header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    },
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use remuda_common::{
    api::logs::{LogFormat, LogQuery},
    base::{error::UserError, ids::JobId},
    job::{ending::Exit, state::JobState},
    protocol::agent::{LOG_WAIT, LogRequest, LogStatus},
};
use remuda_scheduler::{Attempt, Job, Stop};
use remuda_wire::frame::{Frame, Frames, gap_notice};

use super::{JobPath, Lens, NextChange, ended_attempts, find};
use crate::{
    Services,
    api::{ApiError, Shared, server::access::Caller},
    logs::store::end_of,
    nats::connection::Post,
};

/// Read a job's log
///
/// If the body breaks off, ask again with `offset`.
#[utoipa::path(
    get, path = "/jobs/{id}/log", params(("id" = u64, Path), LogQuery),
    responses(
        (status = 200, content_type = "application/octet-stream"),
        (status = 204, description = "The task has had no such attempt, and with `follow` never will."),
        (status = 410, body = UserError, description = "The log went with a lost node."),
        (status = 503, body = UserError, description = "The node that has the log is not answering."),
    )
)]
pub(crate) async fn log(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    query: Result<Query<LogQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let job = id?.0;
    let Query(LogQuery { task, attempt, offset, tail, follow, format }) = query?;
    let (accepted, _) = find(&services, job, |job, _| job.accepted.clone()).await?;
    caller.require_owner(&accepted.user.name, "read this job's log")?;
    let task = task.or_else(|| Some(accepted.spec.tasks().next()?.0)).unwrap_or(0);
    if !accepted.spec.has_task(task) {
        return Err(UserError::new(format!("job {job} has no task {task}"))
            .hint("give the `id` of one of its `tasks`")
            .into());
    }

    let format = format.unwrap_or(LogFormat::Text);
    let dismissal = caller.dismissal(&services);
    let mut reader = Reader {
        services,
        job,
        task,
        number: attempt,
        ended: None,
        offset,
        tail,
        follow,
        format,
        cursor: 0,
        done: false,
    };
    // The first piece comes before the headers, so that a failure can still have a status.
    let first = reader.next().await?;
    if first.is_none() && attempt.is_some() {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let rest = stream::try_unfold(reader, |mut reader| async {
        Ok::<_, ApiError>(reader.next().await?.map(|piece| (piece, reader)))
    });
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest).take_until(dismissal)))
        .into_response())
}

struct Reader {
    services: Arc<Services>,
    job: JobId,
    task: u32,
    /// Without it, the latest.
    number: Option<u32>,
    /// The attempt, once it can no longer change.
    ended: Option<Attempt>,
    offset: u64,
    /// Until it has been turned into an offset.
    tail: Option<u64>,
    follow: bool,
    format: LogFormat,
    /// Its place in the store.
    cursor: u64,
    done: bool,
}

enum Found {
    Running(Box<Attempt>, NextChange),
    Ended(Box<Attempt>),
    /// It wrote nothing that counts, and a later one may have.
    Nothing,
    NotYet(NextChange),
    Never,
}

fn end_mark(offset: u64) -> Bytes {
    let mut frame = Vec::new();
    Frame::end_mark(offset).encode(&mut frame);
    frame.into()
}

impl Reader {
    async fn find(&mut self) -> Result<Found, ApiError> {
        if let Some(ended) = &self.ended {
            return Ok(Found::Ended(ended.clone().into()));
        }
        let task = self.task;
        let number = self.number;
        let describe = move |job: &Job, _: Lens<'_>| {
            (job.latest_attempt(task).cloned(), job.is_done_with(task), job.state())
        };
        let ((latest, is_done, state), change) = find(&self.services, self.job, describe).await?;
        let is_wanted = |attempt: &Attempt| number.is_none_or(|number| number == attempt.id.number);
        let attempt = match latest {
            // Until all of a gang has started it may be rolled back.
            Some(latest)
                if is_wanted(&latest) && state == JobState::Starting && !latest.is_alone =>
            {
                return Ok(Found::NotYet(change));
            }
            Some(latest) if is_wanted(&latest) => latest,
            _ if is_done
                || latest.as_ref().is_some_and(|latest| Some(latest.id.number) > number) =>
            {
                let mut all = ended_attempts(&self.services, self.job, task..=task).await?;
                all.sort_by_key(|attempt| attempt.id.number);
                let has_later =
                    latest.iter().chain(&all).any(|attempt| Some(attempt.id.number) > number);
                all.retain(|attempt| number.is_some() || attempt.stop != Some(Stop::Superseded));
                match all.into_iter().rfind(is_wanted) {
                    Some(attempt) => attempt,
                    None => return Ok(if has_later { Found::Nothing } else { Found::Never }),
                }
            }
            _ => return Ok(if state.is_final() { Found::Never } else { Found::NotYet(change) }),
        };
        let has_run = !matches!(attempt.stop, Some(Stop::Requeue | Stop::Withdrawn))
            && (attempt.started_at.is_some() || attempt.log_bytes.0 > 0);
        if has_run {
            self.number = Some(attempt.id.number);
            self.ended = attempt.exit.is_some().then(|| attempt.clone());
        }
        Ok(match (has_run, &attempt.exit) {
            (true, Some(_)) => Found::Ended(attempt.into()),
            (true, None) => Found::Running(attempt.into(), change),
            (false, Some(_)) if number.is_some() || is_done || state.is_final() => Found::Nothing,
            (false, _) => Found::NotYet(change),
        })
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        if self.done {
            return Ok(None);
        }
        let found = self.find().await?;
        if let Some(tail) = self.tail.take() {
            self.offset = self.offset.max(self.length(&found).await?.saturating_sub(tail));
        }
        let frames = match found {
            Found::Ended(attempt) => self.of_ended(&attempt).await?,
            Found::Running(attempt, change) => self.of_running(&attempt, change).await?,
            Found::Nothing => {
                self.done = true;
                Bytes::new()
            }
            Found::NotYet(change) if self.follow => {
                tokio::select! {
                    () = change.arrives() => Bytes::new(),
                    () = tokio::time::sleep(LOG_WAIT.duration()) => Bytes::new(),
                }
            }
            Found::NotYet(_) | Found::Never => return Ok(None),
        };
        let from = self.offset;
        self.offset = end_of(&frames).map_or(from, |end| end.max(from));
        Ok(Some(match self.format {
            // An empty frame tells a follower that the connection is alive.
            LogFormat::Frames if frames.is_empty() => end_mark(from),
            LogFormat::Frames => frames,
            LogFormat::Text => as_text(&frames, from),
        }))
    }

    async fn length(&self, found: &Found) -> Result<u64, ApiError> {
        match found {
            Found::Ended(attempt) => Ok(attempt.log_bytes.0),
            Found::Running(attempt, _) => {
                let request = LogRequest::Measure { attempt: attempt.id };
                let answer = self.services.logs.ask_node(&attempt.grant.node, request).await;
                Ok(end_of(&answer.map_err(ApiError::unavailable)?.1).unwrap_or(0))
            }
            Found::Nothing | Found::NotYet(_) | Found::Never => Ok(0),
        }
    }

    async fn of_running(
        &mut self,
        attempt: &Attempt,
        change: NextChange,
    ) -> Result<Bytes, ApiError> {
        let node = &attempt.grant.node;
        let request =
            LogRequest::Read { attempt: attempt.id, offset: self.offset, wait: self.follow };
        let (status, frames) = tokio::select! {
            answer = self.services.logs.ask_node(node, request) => answer.map_err(ApiError::unavailable)?,
            () = change.arrives() => return Ok(Bytes::new()),
        };
        if status == LogStatus::Absent {
            return Err(ApiError::unavailable(format!("{node} does not have the log")));
        }
        self.done = status == LogStatus::CaughtUp && !self.follow;
        Ok(frames)
    }

    async fn of_ended(&mut self, attempt: &Attempt) -> Result<Bytes, ApiError> {
        let node = &attempt.grant.node;
        let lost = attempt.exit == Some(Exit::NodeLost);
        let end = attempt.log_bytes.0;
        if lost || self.offset < end {
            if let Some(frames) = self.stored(attempt).await? {
                return Ok(frames);
            }
            let request =
                LogRequest::Read { attempt: attempt.id, offset: self.offset, wait: false };
            let from_node = match self.services.logs.ask_node(node, request).await {
                Ok((_, frames)) => frames,
                // What the store has of a lost node's log came after its return, so is all of it.
                Err(_) if lost && self.cursor > 0 => Bytes::new(),
                Err(_) if lost => {
                    let message = format!("the log is on {node}, which is lost");
                    let mistake =
                        UserError::new(message).hint("it can be read if the node returns");
                    return Err(ApiError(StatusCode::GONE, mistake));
                }
                Err(error) => return Err(ApiError::unavailable(error)),
            };
            if !from_node.is_empty() {
                return Ok(from_node);
            }
            // It may have been stored and released since the store was asked.
            if let Some(frames) = self.stored(attempt).await? {
                return Ok(frames);
            }
        }
        self.done = true;
        Ok(end_mark(end.max(self.offset)))
    }

    async fn stored(&mut self, attempt: &Attempt) -> Result<Option<Bytes>, ApiError> {
        if let Some(outage) = self.services.bus.outage() {
            return Err(ApiError::unavailable(outage));
        }
        let read = self
            .services
            .logs
            .read(attempt.id, &attempt.grant.node, self.offset, &mut self.cursor)
            .await;
        read.map_err(|error| ApiError::unavailable(format!("cannot read the log store: {error:#}")))
    }
}

fn as_text(frames: &[u8], mut offset: u64) -> Bytes {
    let mut text = Vec::new();
    for frame in Frames(frames) {
        if frame.offset > offset {
            text.extend(gap_notice(frame.offset - offset).bytes());
        }
        text.extend(frame.bytes);
        offset = frame.end();
    }
    text.into()
}
