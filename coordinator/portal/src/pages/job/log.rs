//! An attempt's log: its end as it grows, a download, and the page of search results.

use std::{convert::Infallible, future::ready};

use axum::{
    Extension,
    body::Body,
    extract::Path,
    http::HeaderMap,
    response::{IntoResponse, Response, Sse, sse::Event},
};
use encoding_rs::{Decoder, UTF_8};
use futures_util::{StreamExt, TryStreamExt, stream};
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::{
        jobs::{JobView, TaskView},
        logs::{LogFormat, LogQuery},
    },
    base::{error::quoted, ids::JobId, text::counted, units::Bytes},
};
use remuda_coordinator::portal_backend::ApiError;
use remuda_wire::frame::{Frames, gap_notice};

use super::{
    JobPath,
    log_search::{LogSearch, MAX_MATCHES, Match},
    tasks::{self, task_name},
};
use crate::{
    layout::Page,
    pages,
    rest::ApiResult,
    server::live::event,
    session::Visitor,
    ui::{
        components::{self, empty_state, heading},
        format,
    },
};

/// How much of the end of a log the page starts with.
const TAIL_SIZE: Bytes = Bytes::kib(128);

/// Opens the log of the task and attempt that the visitor's query names.
async fn open_log(visitor: &mut Visitor, job: JobId, query: LogQuery) -> ApiResult<Body> {
    let task = visitor.form.number("task");
    let attempt = visitor.form.number("attempt");
    let query = LogQuery { task, attempt, ..query };
    visitor.rest.stream(routes::job_log(job, &query)).await
}

/// The search box and the download button.
fn toolbar(job: JobId, task: &str, attempt: &str, search_text: &str) -> Markup {
    let download_url =
        format::url(&format!("/jobs/{job}/log.txt"), &[("task", task), ("attempt", attempt)]);
    html! {
        form.inline role="search" action={ "/jobs/" (job) "/log" } {
            input type="hidden" name="task" value=(task);
            input type="hidden" name="attempt" value=(attempt);
            input type="search" name="find" value=(search_text) aria-label="Words to find in the log"
                placeholder="Words" required;
            button { "Find" }
            a.button download href=(download_url) { "Download" }
        }
    }
}

/// The log's card on the job's page. It starts empty, and `portal.js` fills it from [`feed`].
pub fn card(job: &JobView, task: &TaskView, attempt: u32) -> Markup {
    let id = job.summary.id;
    let title = if task.attempt > 1 {
        format!("Log of task {}, attempt {attempt}", task_name(job, task))
    } else if job.tasks.len() > 1 || job.summary.array.is_some() {
        format!("Log of task {}", task_name(job, task))
    } else {
        "Log".to_owned()
    };
    let body = html! {
        (tasks::tabs(job, task))
        div #feed data-feed={ "/jobs/" (id) "/feed?task=" (task.id) "&attempt=" (attempt) } {
            pre.log tabindex="0" aria-label="The end of the log" {}
            p.muted role="status" { "Loading the log. If it does not come, download it." }
        }
    };
    let toolbar = toolbar(id, &task.id.to_string(), &attempt.to_string(), "");
    components::card("log", &title, toolbar, body)
}

/// Turns log frames into `text` events.
struct FeedEncoder {
    /// Keeps the start of a character that is split between two frames.
    decoder: Decoder,
    /// Where the next frame should start. `None` before the first frame of a tail.
    next_offset: Option<u64>,
}

impl FeedEncoder {
    fn encode(&mut self, frames: &[u8]) -> Event {
        let mut text = String::new();
        for frame in Frames(frames) {
            match self.next_offset {
                None if frame.offset > 0 => text += "[The download has what came before this.]\n",
                Some(offset) if frame.offset > offset => text += &gap_notice(frame.offset - offset),
                _ => {}
            }
            self.next_offset = Some(frame.end());
            // With this much room the decoder takes all its input, so its result tells nothing.
            text.reserve(self.decoder.max_utf8_buffer_length(frame.bytes.len()).unwrap_or(0));
            let _progress = self.decoder.decode_to_string(frame.bytes, &mut text, false);
        }
        event("text", &text).id(self.next_offset.unwrap_or(0).to_string())
    }
}

/// Follows the log as server-sent events. Each `text` event's id is the offset to resume from.
/// A stream that stops without an `end` event has broken off, and the browser reconnects.
pub async fn feed(
    Extension(mut visitor): Extension<Visitor>,
    id: JobPath,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let Path(job) = id?;
    let last_event_id = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let offset = last_event_id.or(visitor.form.number("offset"));
    let query = LogQuery {
        offset: offset.unwrap_or(0),
        tail: if offset.is_none() { Some(TAIL_SIZE.0) } else { None },
        follow: true,
        format: Some(LogFormat::Frames),
        ..LogQuery::default()
    };
    let decoder = UTF_8.new_decoder_without_bom_handling();
    let mut encoder = FeedEncoder { decoder, next_offset: offset };
    let events = match open_log(&mut visitor, job, query).await {
        Ok(body) => {
            let text = body.into_data_stream().map_ok(move |frames| encoder.encode(&frames));
            text.chain(stream::iter([Ok(event("end", ""))])).boxed()
        }
        Err(error) => {
            let kind = if error.status().is_server_error() { "trouble" } else { "end" };
            stream::iter([Ok(event(kind, &format::sentence(&error.body().message)))]).boxed()
        }
    };
    let until_first_error = events.take_while(|event| ready(event.is_ok())).flat_map(stream::iter);
    Ok(Sse::new(until_first_error.map(Ok::<_, Infallible>)).into_response())
}

pub async fn download(
    Extension(mut visitor): Extension<Visitor>,
    id: JobPath,
) -> ApiResult<Response> {
    let Path(job) = id?;
    let text = open_log(&mut visitor, job, LogQuery::default()).await?;
    let task = visitor.form.number::<u32>("task").unwrap_or(0);
    Ok(pages::download("text/plain; charset=utf-8", &format!("job-{job}-task-{task}.log"), text))
}

async fn find_matches(log: Body, search_text: &str) -> ApiResult<Vec<Match>> {
    let mut chunks = log.into_data_stream();
    let mut search = LogSearch::new(search_text);
    while let Some(chunk) = chunks.try_next().await.map_err(ApiError::unavailable)? {
        let searched = tokio::task::spawn_blocking(move || {
            search.push(&chunk);
            search
        });
        search = searched.await.map_err(anyhow::Error::from)?;
        if search.is_full() {
            break;
        }
    }
    Ok(search.finish())
}

fn match_list(matches: &[Match]) -> Markup {
    if matches.is_empty() {
        return empty_state(
            "Nothing matches",
            html! { "Try fewer words, or another task of the job." },
        );
    }
    html! {
        pre.log tabindex="0" {
            @for found in matches {
                span.line { (format_args!("{:>7}  ", found.line_number)) }
                (found.before) mark { (found.matched) } (found.after) "\n"
            }
        }
    }
}

/// The page that lists the lines of the whole log that have some text in them.
pub async fn search(Extension(mut visitor): Extension<Visitor>, id: JobPath) -> ApiResult<Page> {
    let Path(job) = id?;
    let log = open_log(&mut visitor, job, LogQuery::default()).await?;
    let search_text = visitor.form.text("find");
    let matches = find_matches(log, search_text).await?;

    let card_title = if matches.len() == MAX_MATCHES {
        format!("The first {MAX_MATCHES} lines that match")
    } else {
        format!(
            "{} with {}",
            counted(matches.len(), "line"),
            quoted(search_text).replace('`', "\"")
        )
    };
    let task = visitor.form.text("task");
    let attempt = visitor.form.text("attempt");
    let job_url = format::url(&format!("/jobs/{job}"), &[("task", task), ("attempt", attempt)]);
    let title = format!("Log of job {job}");
    let body = html! {
        (heading(&title, html! { a.button href=(job_url) { "Back to the job" } }))
        (components::card("found", &card_title, toolbar(job, task, attempt, search_text), match_list(&matches)))
    };
    Ok(Page::new(title, body))
}
