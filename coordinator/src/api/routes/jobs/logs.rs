//! Serves a job's log, each part from its node or from the store, whichever has that part.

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
    api::logs::{LineStamper, LogFormat, LogQuery},
    base::{
        error::{ErrorCode, UserError},
        ids::{JobId, UserName},
    },
    job::{ending::Exit, state::JobState},
    protocol::agent::{LOG_WAIT, LogRead, LogRequest, LogStatus},
};
use remuda_scheduler::{Attempt, Stop};
use remuda_wire::frame::{Frame, Frames, Stream, gap_notice, without_times};

use super::{JobPath, accepted_job, ended_attempts, lookup::find_and_watch};
use crate::{
    api::{ApiError, Services, Shared, server::access::Caller},
    leader::JobChange,
    logs::{
        followers::Connection,
        piece::{end_of, run_from, start_of},
        store::LogId,
        stored::{StoredLog, earlier},
    },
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
    let Query(LogQuery { task, attempt, offset, tail, follow, format, timestamps, attached }) =
        query?;
    let accepted = accepted_job(&services, job).await?;
    caller.require_job_owner(job, &accepted.user.name, "read this job's log")?;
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
    let attached = attached.then(|| services.logs.followers.connect(job, task));
    let mut reader = LogFollower {
        services,
        user: accepted.user.name.clone(),
        job,
        task,
        number: attempt,
        known: None,
        offset,
        tail,
        follow,
        format,
        stamper: timestamps.then(LineStamper::default),
        attached,
        stored: None,
        prefers_store: None,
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
    user: UserName,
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
    /// Set if the reader wants times.
    stamper: Option<LineStamper>,
    /// Set if the job waits for this reader.
    attached: Option<Connection>,
    stored: Option<StoredLog>,
    /// Whether the last piece came from the store, which is then asked first.
    prefers_store: Option<bool>,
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

/// The result of looking for the next frames.
enum Found {
    /// `is_last` if the node has nothing after these frames so far.
    Frames { frames: Bytes, is_last: bool },
    /// Neither the store nor the node has more. This is what the node has said.
    Nothing(LogStatus),
    /// The store has no more, and the node has not answered.
    NoAnswer(anyhow::Error),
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
        // The previous piece has been taken by the connection, so the node may delete it.
        if let Some((attached, number)) = self.attached.as_ref().zip(self.number) {
            attached.advance(number, if self.is_done { u64::MAX } else { self.offset });
        }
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
            LogFormat::Frames if self.stamper.is_some() => frames,
            LogFormat::Frames => without_times(&frames).into(),
            LogFormat::Text => as_text(&frames, from, self.stamper.as_mut()),
        }))
    }

    async fn length(&mut self, source: &Source) -> Result<u64, ApiError> {
        let logs = self.services.logs.clone();
        let attempt = match source {
            Source::Ended(attempt) if attempt.exit == Some(Exit::NodeLost) => attempt,
            Source::Ended(attempt) => return Ok(attempt.log_bytes.0),
            Source::Running(attempt, _) => {
                let request = LogRequest::Measure { attempt: attempt.id };
                match logs.ask_node(&attempt.grant.node, request).await {
                    Ok((_, end_mark)) => return Ok(end_of(&end_mark).unwrap_or(0)),
                    Err(_) => attempt,
                }
            }
            Source::Empty | Source::NotYet(_) | Source::Never => return Ok(0),
        };
        self.stored_log(attempt).end(&logs).await.map_err(cannot_read_store)
    }

    async fn read_running(
        &mut self,
        attempt: &Attempt,
        change: &mut JobChange,
    ) -> Result<Bytes, ApiError> {
        let found = tokio::select! {
            found = self.find(attempt) => found?,
            () = change.wait() => return Ok(Bytes::new()),
        };
        match found {
            Found::Frames { frames, is_last } => {
                self.is_done = is_last && !self.follow;
                Ok(frames)
            }
            Found::Nothing(LogStatus::Absent) => {
                Err(ApiError::unavailable(format!("{} does not have the log", attempt.grant.node)))
            }
            Found::Nothing(_) => {
                self.is_done = !self.follow;
                Ok(Bytes::new())
            }
            Found::NoAnswer(error) => Err(ApiError::unavailable(error)),
        }
    }

    async fn read_ended(&mut self, attempt: &Attempt) -> Result<Bytes, ApiError> {
        let is_lost = attempt.exit == Some(Exit::NodeLost);
        let end = attempt.log_bytes.0;
        if is_lost || self.offset < end {
            match self.find(attempt).await? {
                Found::Frames { frames, .. } => return Ok(frames),
                Found::Nothing(_) => {}
                Found::NoAnswer(_) if is_lost => return self.end_with_lost_node(attempt),
                Found::NoAnswer(error) => return Err(ApiError::unavailable(error)),
            }
        }
        self.is_done = true;
        Ok(end_mark(end.max(self.offset)))
    }

    /// Ends a log whose last lines may be only on a lost node.
    fn end_with_lost_node(&mut self, attempt: &Attempt) -> Result<Bytes, ApiError> {
        let node = &attempt.grant.node;
        if self.offset == 0 {
            let message = format!("the log is on {node}, which is lost");
            let error = UserError::new(message).hint("it can be read if the node returns");
            return Err(ApiError::new(StatusCode::GONE, error));
        }
        self.is_done = true;
        let notice = format!("\n[remuda: {node} is lost, so the end of this log may be missing]\n");
        let mut frame = Vec::new();
        Frame { stream: Stream::Stderr, offset: self.offset, time: None, bytes: notice.as_bytes() }
            .encode(&mut frame);
        Ok(frame.into())
    }

    /// Looks for the frames at the offset. The node deletes what the store has, and the store may
    /// drop what the node still has. So there is a gap only where both lack the offset.
    async fn find(&mut self, attempt: &Attempt) -> Result<Found, ApiError> {
        let offset = self.offset;
        let is_running = attempt.exit.is_none();
        let mut stored = Bytes::new();
        if self.prefers_store.unwrap_or(!is_running) {
            stored = self.read_stored(attempt).await?;
            if start_of(&stored) == Some(offset) {
                self.prefers_store = Some(true);
                return Ok(Found::Frames { frames: stored, is_last: false });
            }
        }

        let wait = self.follow && is_running && stored.is_empty();
        let request = LogRequest::Read(LogRead { wait, ..LogRead::new(attempt.id, offset) });
        let answer = self.services.logs.ask_node(&attempt.grant.node, request).await;
        let mut on_node = Bytes::new();
        if let Ok((status, frames)) = &answer {
            on_node = run_from(frames, offset);
            let is_last = *status == LogStatus::CaughtUp && end_of(&on_node) == end_of(frames);
            if start_of(&on_node) == Some(offset) {
                self.prefers_store = Some(false);
                return Ok(Found::Frames { frames: on_node, is_last });
            }
            if is_last && on_node.is_empty() && stored.is_empty() {
                self.prefers_store = Some(false);
                return Ok(Found::Nothing(*status));
            }
        }

        // These frames may have been stored, and deleted from the node, since the store was asked.
        let frames = earlier(self.read_stored(attempt).await?, on_node);
        self.prefers_store = Some(true);
        // A reader that the job waits for skips nothing that the node may yet send.
        let is_patient = self.attached.is_some() && attempt.exit != Some(Exit::NodeLost);
        Ok(match answer {
            Err(error) if frames.is_empty() => Found::NoAnswer(error),
            Err(error) if is_patient && start_of(&frames) != Some(offset) => Found::NoAnswer(error),
            Ok((status, _)) if frames.is_empty() => Found::Nothing(status),
            _ => Found::Frames { frames, is_last: false },
        })
    }

    fn stored_log(&mut self, attempt: &Attempt) -> &mut StoredLog {
        let node = &attempt.grant.node;
        self.stored.take_if(|stored| stored.id.attempt != attempt.id || stored.id.node != *node);
        self.stored.get_or_insert_with(|| {
            StoredLog::new(LogId {
                user: self.user.clone(),
                node: node.clone(),
                attempt: attempt.id,
            })
        })
    }

    async fn read_stored(&mut self, attempt: &Attempt) -> Result<Bytes, ApiError> {
        let logs = self.services.logs.clone();
        let offset = self.offset;
        self.stored_log(attempt).read(&logs, offset).await.map_err(cannot_read_store)
    }
}

fn cannot_read_store(error: anyhow::Error) -> ApiError {
    ApiError::unavailable(format!("cannot read the log store: {error:#}"))
}

/// The frames' content, with a notice wherever bytes are missing.
fn as_text(frames: &[u8], mut offset: u64, mut stamper: Option<&mut LineStamper>) -> Bytes {
    let mut text = Vec::new();
    for frame in Frames(frames) {
        if frame.offset > offset {
            text.extend(gap_notice(frame.offset - offset).bytes());
        }
        match &mut stamper {
            Some(stamper) => stamper.push(frame.time, frame.bytes, &mut text),
            None => text.extend(frame.bytes),
        }
        offset = frame.end();
    }
    text.into()
}
