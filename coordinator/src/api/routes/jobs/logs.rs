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
    base::{
        error::{ErrorCode, UserError},
        ids::JobId,
    },
    job::{ending::Exit, state::JobState},
    protocol::agent::{LOG_WAIT, LogRequest, LogStatus},
};
use remuda_scheduler::{Attempt, Stop};
use remuda_wire::frame::{Frame, Frames, gap_notice};

use super::{JobPath, accepted_job, ended_attempts, lookup::find_and_watch};
use crate::{
    api::{ApiError, Services, Shared, server::access::Caller},
    leader::JobChange,
    logs::store::end_of,
    nats::connection::Publisher,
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
    let accepted = accepted_job(&services, job).await?;
    caller.require_owner(&accepted.user.name, "read this job's log")?;
    let first_task = accepted.spec.tasks().next().map_or(0, |(task, ..)| task);
    let task = task.unwrap_or(first_task);
    if !accepted.spec.has_task(task) {
        return Err(UserError::new(format!("job {job} has no task {task}"))
            .code(ErrorCode::NotFound)
            .hint("give the `id` of one of its `tasks`")
            .into());
    }

    let format = format.unwrap_or(LogFormat::Text);
    let access_revoked = caller.access_revoked(&services);
    let mut reader = LogFollower {
        services,
        job,
        task,
        number: attempt,
        known: None,
        offset,
        tail,
        follow,
        format,
        cursor: 0,
        is_done: false,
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
    let pieces = stream::iter(first.map(Ok)).chain(rest).take_until(access_revoked);
    Ok((headers, Body::from_stream(pieces)).into_response())
}

/// Reads one task's log, a piece at a time.
struct LogFollower {
    services: Arc<Services>,
    job: JobId,
    task: u32,
    /// The attempt's number. Without one, the reader takes the latest attempt.
    number: Option<u32>,
    /// The attempt that gave the last piece. It is kept until the job changes, so that a piece
    /// costs no round of the leader.
    known: Option<Source>,
    offset: u64,
    /// How many of the last bytes are wanted, until that has been turned into an offset.
    tail: Option<u64>,
    follow: bool,
    format: LogFormat,
    /// The reader's position in the log store.
    cursor: u64,
    is_done: bool,
}

/// Where the next piece of a log comes from.
enum Source {
    Running(Box<Attempt>, JobChange),
    Ended(Box<Attempt>),
    /// The attempt wrote nothing that counts, though a later attempt may have.
    Empty,
    /// The attempt has not started yet.
    NotYet(JobChange),
    /// The task has had no such attempt, and never will.
    Never,
}

/// What a job knows about the task whose log is read.
struct TaskStatus {
    latest: Option<Attempt>,
    /// Whether the task will have no more attempts.
    is_done: bool,
    job_state: JobState,
}

fn end_mark(offset: u64) -> Bytes {
    let mut frame = Vec::new();
    Frame::end_mark(offset).encode(&mut frame);
    frame.into()
}

impl LogFollower {
    async fn source(&mut self) -> Result<Source, ApiError> {
        match self.known.take() {
            Some(Source::Running(attempt, change)) if !change.has_happened() => {
                Ok(Source::Running(attempt, change))
            }
            Some(Source::Ended(attempt)) => Ok(Source::Ended(attempt)),
            _ => self.look_up_source().await,
        }
    }

    async fn look_up_source(&mut self) -> Result<Source, ApiError> {
        let task = self.task;
        let status = find_and_watch(&self.services, self.job, move |job, _| TaskStatus {
            latest: job.latest_attempt(task).cloned(),
            is_done: job.is_done_with(task),
            job_state: job.state(),
        });
        let (TaskStatus { latest, is_done, job_state }, change) = status.await?;
        let number = self.number;
        let is_wanted = |attempt: &Attempt| number.is_none_or(|number| number == attempt.id.number);
        let is_later = |attempt: &Attempt| Some(attempt.id.number) > number;
        let attempt = match latest {
            Some(latest) if is_wanted(&latest) => {
                // Until all tasks of a gang have started, their attempts may be rolled back.
                if job_state == JobState::Starting && !latest.is_alone {
                    return Ok(Source::NotYet(change));
                }
                latest
            }
            _ if is_done || latest.as_ref().is_some_and(is_later) => {
                let mut ended = ended_attempts(&self.services, self.job, task..=task).await?;
                ended.sort_by_key(|attempt| attempt.id.number);
                let has_later = latest.iter().chain(&ended).any(is_later);
                if number.is_none() {
                    ended.retain(|attempt| attempt.stop != Some(Stop::Superseded));
                }
                match ended.into_iter().rfind(is_wanted) {
                    Some(attempt) => attempt,
                    None if has_later => return Ok(Source::Empty),
                    None => return Ok(Source::Never),
                }
            }
            _ if job_state.is_final() => return Ok(Source::Never),
            _ => return Ok(Source::NotYet(change)),
        };

        let is_rolled_back = matches!(attempt.stop, Some(Stop::Requeue | Stop::Withdrawn));
        let has_run = !is_rolled_back && (attempt.started_at.is_some() || attempt.log_bytes.0 > 0);
        let has_ended = attempt.exit.is_some();
        if !has_run {
            let awaits_no_other = number.is_some() || is_done || job_state.is_final();
            let is_empty = has_ended && awaits_no_other;
            return Ok(if is_empty { Source::Empty } else { Source::NotYet(change) });
        }
        self.number = Some(attempt.id.number);
        if has_ended {
            Ok(Source::Ended(attempt.into()))
        } else {
            Ok(Source::Running(attempt.into(), change))
        }
    }

    /// The next piece, which may be empty, or `None` at the end.
    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        if self.is_done {
            return Ok(None);
        }
        let mut source = self.source().await?;
        if let Some(tail) = self.tail.take() {
            self.offset = self.offset.max(self.length(&source).await?.saturating_sub(tail));
        }
        let frames = match &mut source {
            Source::Ended(attempt) => self.read_ended(attempt).await?,
            Source::Running(attempt, change) => self.read_running(attempt, change).await?,
            Source::Empty => {
                self.is_done = true;
                Bytes::new()
            }
            Source::NotYet(change) if self.follow => {
                tokio::select! {
                    () = change.wait() => Bytes::new(),
                    () = tokio::time::sleep(LOG_WAIT.duration()) => Bytes::new(),
                }
            }
            Source::NotYet(_) | Source::Never => return Ok(None),
        };
        self.known = Some(source);
        let from = self.offset;
        self.offset = end_of(&frames).map_or(from, |end| end.max(from));
        Ok(Some(match self.format {
            // An empty frame tells a follower that the connection is alive.
            LogFormat::Frames if frames.is_empty() => end_mark(from),
            LogFormat::Frames => frames,
            LogFormat::Text => as_text(&frames, from),
        }))
    }

    async fn length(&self, source: &Source) -> Result<u64, ApiError> {
        match source {
            Source::Ended(attempt) => Ok(attempt.log_bytes.0),
            Source::Running(attempt, _) => {
                let request = LogRequest::Measure { attempt: attempt.id };
                let answer = self.services.logs.ask_node(&attempt.grant.node, request).await;
                Ok(end_of(&answer.map_err(ApiError::unavailable)?.1).unwrap_or(0))
            }
            Source::Empty | Source::NotYet(_) | Source::Never => Ok(0),
        }
    }

    async fn read_running(
        &mut self,
        attempt: &Attempt,
        change: &mut JobChange,
    ) -> Result<Bytes, ApiError> {
        let node = &attempt.grant.node;
        let request =
            LogRequest::Read { attempt: attempt.id, offset: self.offset, wait: self.follow };
        let (status, frames) = tokio::select! {
            answer = self.services.logs.ask_node(node, request) => answer.map_err(ApiError::unavailable)?,
            () = change.wait() => return Ok(Bytes::new()),
        };
        if status == LogStatus::Absent {
            return Err(ApiError::unavailable(format!("{node} does not have the log")));
        }
        self.is_done = status == LogStatus::CaughtUp && !self.follow;
        Ok(frames)
    }

    async fn read_ended(&mut self, attempt: &Attempt) -> Result<Bytes, ApiError> {
        let node = &attempt.grant.node;
        let lost = attempt.exit == Some(Exit::NodeLost);
        let end = attempt.log_bytes.0;
        if lost || self.offset < end {
            if let Some(frames) = self.read_stored(attempt).await? {
                return Ok(frames);
            }
            let request =
                LogRequest::Read { attempt: attempt.id, offset: self.offset, wait: false };
            let from_node = match self.services.logs.ask_node(node, request).await {
                Ok((_, frames)) => frames,
                // The store gets a lost node's log only after the node returns, so it has all of it.
                Err(_) if lost && self.cursor > 0 => Bytes::new(),
                Err(_) if lost => {
                    let message = format!("the log is on {node}, which is lost");
                    let error = UserError::new(message).hint("it can be read if the node returns");
                    return Err(ApiError::new(StatusCode::GONE, error));
                }
                Err(error) => return Err(ApiError::unavailable(error)),
            };
            if !from_node.is_empty() {
                return Ok(from_node);
            }
            // The log may have been stored and released since the store was asked.
            if let Some(frames) = self.read_stored(attempt).await? {
                return Ok(frames);
            }
        }
        self.is_done = true;
        Ok(end_mark(end.max(self.offset)))
    }

    async fn read_stored(&mut self, attempt: &Attempt) -> Result<Option<Bytes>, ApiError> {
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

/// The frames' content, with a notice wherever bytes are missing.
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
