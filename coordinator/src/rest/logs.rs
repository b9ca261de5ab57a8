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
    api::{JobState, LogFormat, LogQuery},
    control::{LOG_WAIT, LogRequest, LogStatus},
    ending::Exit,
    ids::JobId,
    mistake::Mistake,
};
use remuda_init::frame::{Frame, Frames, gap_notice};
use remuda_scheduler::{Attempt, Job};

use super::{
    ApiError, Shared,
    access::Caller,
    jobs::{JobPath, NextChange, Summarise, find},
};
use crate::{Services, log_store::end_of};

/// Read a job's log
///
/// If the body breaks off, ask again with `offset`.
#[utoipa::path(
    get, path = "/jobs/{id}/log", params(("id" = u64, Path), LogQuery),
    responses(
        (status = 200, content_type = "application/octet-stream"),
        (status = 410, body = Mistake, description = "The log went with a lost node."),
        (status = 503, body = Mistake, description = "The node that has the log is not answering."),
    )
)]
pub(super) async fn log(
    State(services): Shared,
    caller: Caller,
    id: JobPath,
    query: Result<Query<LogQuery>, QueryRejection>,
) -> Result<Response, ApiError> {
    let (job, Query(LogQuery { task, offset, follow, format })) = (id?.0, query?);
    let ((owner, tasks), _) = find(&services, job, |job, _| {
        (job.accepted.user.name.clone(), job.accepted.spec.most_tasks())
    })
    .await?;
    caller.require_owner(&owner, "read this job's log")?;
    if u64::from(task) >= tasks {
        return Err(Mistake::new(format!("job {job} has no task {task}"))
            .hint("tasks count from 0")
            .into());
    }

    let format = format.unwrap_or(LogFormat::Text);
    let mut reader = Reader {
        services,
        job,
        task: task as usize,
        offset,
        follow,
        format,
        cursor: 0,
        done: false,
    };
    // The first piece comes before the headers, so that a failure can still have a status.
    let first = reader.next().await?;
    let rest = stream::try_unfold(reader, |mut reader| async {
        Ok::<_, ApiError>(reader.next().await?.map(|piece| (piece, reader)))
    });
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest))).into_response())
}

struct Reader {
    services: Arc<Services>,
    job: JobId,
    task: usize,
    offset: u64,
    follow: bool,
    format: LogFormat,
    /// Its place in the store.
    cursor: u64,
    done: bool,
}

fn end_mark(offset: u64) -> Bytes {
    let mut frame = Vec::new();
    Frame::end_mark(offset).encode(&mut frame);
    frame.into()
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        if self.done {
            return Ok(None);
        }
        let task = self.task;
        let describe = move |job: &Job, _: Summarise<'_>| {
            // Until all of a gang has started it may be requeued, and its logs would begin again.
            let is_for_good = job.state() == JobState::Running || job.finish.is_some();
            let ran = job
                .attempts
                .get(task)
                .filter(|a| is_for_good && (a.started_at.is_some() || a.log_bytes.0 > 0));
            (ran.cloned(), job.finish.is_some())
        };
        let ((attempt, finished), change) = find(&self.services, self.job, describe).await?;
        let frames = match attempt {
            Some(attempt) if attempt.exit.is_some() => self.of_ended(&attempt).await?,
            Some(attempt) => self.of_running(&attempt, change).await?,
            None if finished || !self.follow => return Ok(None),
            None => {
                tokio::select! {
                    () = change.arrives() => Bytes::new(),
                    () = tokio::time::sleep(LOG_WAIT.duration()) => Bytes::new(),
                }
            }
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
        let (node, lost) = (&attempt.grant.node, attempt.exit == Some(Exit::NodeLost));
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
                    let mistake = Mistake::new(message).hint("it can be read if the node returns");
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
        let read = self.services.logs.read(attempt.id, self.offset, &mut self.cursor).await;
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
