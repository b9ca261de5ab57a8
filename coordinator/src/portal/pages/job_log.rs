//! An attempt's log: its end as it grows, a search of all of it, and a download.

use std::convert::Infallible;

use axum::{
    Extension,
    body::Body,
    http::HeaderMap,
    response::{IntoResponse, Response, Sse, sse::Event},
};
use encoding_rs::{Decoder, UTF_8};
use futures_util::{StreamExt, TryStreamExt, stream};
use maud::{Markup, html};
use remuda_common::{
    api::{
        jobs::{JobView, TaskView},
        logs::{LogFormat, LogQuery},
    },
    base::{error::quoted, ids::JobId, text::counted, units::Bytes},
};
use remuda_wire::frame::{Frames, gap_notice};

use super::job::{JobPath, task_name};
use crate::{
    api::ApiError,
    portal::{Answer, Page, Visit, Visitor, api::with_query, live::event, parts},
};

const TAIL: Bytes = Bytes::kib(128);
const MAX_MATCHES: usize = 500;
/// A longer line is searched in parts.
const MAX_LINE: usize = 64 * 1024;
const AROUND_A_MATCH: usize = 200;

async fn open(visitor: &mut Visitor, job: JobId, query: LogQuery) -> Answer<Body> {
    let task = visitor.form.number("task");
    let attempt = visitor.form.number("attempt");
    let query = LogQuery { task, attempt, ..query };
    visitor.api.stream(&with_query(&format!("jobs/{job}/log"), &query)?).await
}

fn tools(job: JobId, task: &str, attempt: &str, words: &str) -> Markup {
    html! {
        form.inline role="search" action={ "/jobs/" (job) "/log" } {
            input type="hidden" name="task" value=(task);
            input type="hidden" name="attempt" value=(attempt);
            input type="search" name="find" value=(words) aria-label="Words to find in the log"
                placeholder="Words" required;
            button { "Find" }
            a.button download href=(parts::link(&format!("/jobs/{job}/log.txt"), &[("task", task), ("attempt", attempt)])) { "Download" }
        }
    }
}

pub fn card(job: &JobView, task: &TaskView, attempt: u32, tabs: Markup) -> Markup {
    let id = job.summary.id;
    let number = task.id;
    let title = match (job.tasks.len() > 1 || job.summary.array.is_some(), task.attempt > 1) {
        (false, false) => "Log".to_owned(),
        (true, false) => format!("Log of task {}", task_name(job, task)),
        (_, true) => format!("Log of task {}, attempt {attempt}", task_name(job, task)),
    };
    let body = html! {
        (tabs)
        div #feed data-feed={ "/jobs/" (id) "/feed?task=" (number) "&attempt=" (attempt) } {
            pre.log tabindex="0" aria-label="The end of the log" {}
            p.muted role="status" { "Loading the log. If it does not come, download it." }
        }
    };
    parts::card("log", &title, tools(id, &number.to_string(), &attempt.to_string(), ""), body)
}

/// Turns frames into text, though a character may be split between two.
struct Transcript {
    decoder: Decoder,
    /// None before the first frame of a tail.
    offset: Option<u64>,
}

impl Transcript {
    fn take(&mut self, frames: &[u8]) -> Event {
        let mut text = String::new();
        for frame in Frames(frames) {
            match self.offset.replace(frame.end()) {
                None if frame.offset > 0 => text += "[The download has what came before this.]\n",
                Some(offset) if frame.offset > offset => text += &gap_notice(frame.offset - offset),
                _ => {}
            }
            text.reserve(self.decoder.max_utf8_buffer_length(frame.bytes.len()).unwrap_or(0));
            let (..) = self.decoder.decode_to_string(frame.bytes, &mut text, false);
        }
        event("text", &text).id(self.offset.unwrap_or(0).to_string())
    }
}

/// Each event's id is the offset to go on from. One that breaks off has no `end`.
pub async fn feed(
    Extension(mut visitor): Visit,
    id: JobPath,
    headers: HeaderMap,
) -> Answer<Response> {
    let last = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let offset = last.or(visitor.form.number("offset"));
    let query = LogQuery {
        offset: offset.unwrap_or(0),
        tail: Some(TAIL.0).filter(|_| offset.is_none()),
        follow: true,
        format: Some(LogFormat::Frames),
        ..LogQuery::default()
    };
    let mut transcript = Transcript { decoder: UTF_8.new_decoder_without_bom_handling(), offset };
    let events = match open(&mut visitor, id?.0, query).await {
        Ok(body) => {
            let text = body.into_data_stream().map_ok(move |frames| transcript.take(&frames));
            text.chain(stream::iter([Ok(event("end", ""))])).boxed()
        }
        Err(ApiError(status, error)) => {
            let kind = if status.is_server_error() { "trouble" } else { "end" };
            stream::iter([Ok(event(kind, &parts::sentence(&error.message)))]).boxed()
        }
    };
    let whole = events.take_while(|event| std::future::ready(event.is_ok())).flat_map(stream::iter);
    Ok(Sse::new(whole.map(Ok::<_, Infallible>)).into_response())
}

pub async fn download(Extension(mut visitor): Visit, id: JobPath) -> Answer<Response> {
    let job = id?.0;
    let text = open(&mut visitor, job, LogQuery::default()).await?;
    let task = visitor.form.number::<u32>("task").unwrap_or(0);
    Ok(super::download("text/plain; charset=utf-8", &format!("job-{job}-task-{task}.log"), text))
}

/// In lower case, but for letters whose length that would change, so that positions stay the same.
fn folded(text: &str) -> String {
    let lower = |letter: char| letter.to_lowercase().find(|it| it.len_utf8() == letter.len_utf8());
    text.chars().map(|letter| lower(letter).unwrap_or(letter)).collect()
}

#[derive(Default)]
struct Search {
    words: String,
    line: Vec<u8>,
    lines_before: u64,
    /// The line's number, and what comes before, in and after the match.
    matches: Vec<(u64, [String; 3])>,
}

impl Search {
    fn take(&mut self, bytes: &[u8]) {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(part);
            if part.ends_with(b"\n") || self.line.len() >= MAX_LINE {
                self.look();
                self.lines_before += u64::from(part.ends_with(b"\n"));
            }
        }
    }

    fn look(&mut self) {
        let text = anstream::adapter::strip_str(&String::from_utf8_lossy(&self.line)).to_string();
        // Of the states of a progress bar, the latest that matches.
        let found =
            text.rsplit('\r').find_map(|line| Some((line, folded(line).find(&self.words)?)));
        if let Some((line, at)) = found.filter(|_| !self.is_full()) {
            let end = at + self.words.len();
            let from = at.saturating_sub(AROUND_A_MATCH);
            let until = end + AROUND_A_MATCH;
            let parts =
                [line.floor_char_boundary(from)..at, at..end, end..line.floor_char_boundary(until)];
            let parts = parts.map(|part| line[part].replace(char::is_control, " "));
            self.matches.push((self.lines_before + 1, parts));
        }
        self.line.clear();
    }

    fn is_full(&self) -> bool {
        self.matches.len() == MAX_MATCHES
    }
}

pub async fn search(Extension(mut visitor): Visit, id: JobPath) -> Answer {
    let job = id?.0;
    let words = visitor.form.text("find").to_owned();
    let mut pieces = open(&mut visitor, job, LogQuery::default()).await?.into_data_stream();
    let mut search = Search { words: folded(&words), ..Search::default() };
    while let Some(piece) = pieces.try_next().await.map_err(ApiError::unavailable)? {
        let step = move || (search.take(&piece), search).1;
        search = tokio::task::spawn_blocking(step).await.map_err(anyhow::Error::from)?;
        if search.is_full() {
            break;
        }
    }
    search.look();
    let task = visitor.form.text("task");
    let attempt = visitor.form.text("attempt");
    let title = if search.is_full() {
        format!("The first {MAX_MATCHES} lines that match")
    } else {
        format!(
            "{} with {}",
            counted(search.matches.len(), "line"),
            quoted(&words).replace('`', "\"")
        )
    };
    let found = html! {
        @if search.matches.is_empty() {
            (parts::empty("Nothing matches", html! { "Try fewer words, or another task of the job." }))
        } @else {
            pre.log tabindex="0" {
                @for (number, [before, within, after]) in &search.matches {
                    span.line { (format_args!("{number:>7}  ")) } (before) mark { (within) } (after) "\n"
                }
            }
        }
    };
    let back = parts::link(&format!("/jobs/{job}"), &[("task", task), ("attempt", attempt)]);
    let body = html! {
        (parts::heading(&format!("Log of job {job}"), html! { a.button href=(back) { "Back to the job" } }))
        (parts::card("found", &title, tools(job, task, attempt, &words), found))
    };
    Ok(Page::new(format!("Log of job {job}"), body))
}

#[test]
fn a_match_is_found_across_pieces_and_in_an_unfinished_line() {
    let mut search = Search { words: "loss".to_owned(), ..Search::default() };
    for it in [&b"one\n\xc3"[..], b"\xa9 LO", b"SS 0.5\nthree\n\xff loss"].iter() {
        search.take(it);
    }
    search.look();
    let found = |number, parts: [&str; 3]| (number, parts.map(str::to_owned));
    assert_eq!(
        search.matches,
        [found(2, ["é ", "LOSS", " 0.5 "]), found(4, ["\u{fffd} ", "loss", ""])]
    );
}

#[test]
fn a_search_finds_what_a_terminal_shows() {
    let mut search = Search { words: folded("ÉTÉ: s"), ..Search::default() };
    search.take("\x1b[1;31mété\x1b[0m: step 1\r\x1b[KÉté: step 2\r\n".as_bytes());
    assert_eq!(search.matches, [(1, ["", "Été: s", "tep 2"].map(str::to_owned))]);
}
