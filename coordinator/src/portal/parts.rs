//! The small pieces that pages are made of.

use std::fmt::Display;

use maud::{Markup, html};
use remuda_common::{
    api::monitoring::{ClusterEvent, LoggedEvent},
    base::{
        error::UserError,
        ids::{JobId, NodeName},
        time::Timestamp,
        units::Seconds,
    },
    job::state::JobState,
    node::state::NodeState,
    protocol::telemetry::NodeEventKind,
};

pub(super) fn link(path: &str, query: &[(&str, &str)]) -> String {
    match serde_urlencoded::to_string(query).unwrap_or_default() {
        query if query.is_empty() => path.to_owned(),
        query => format!("{path}?{query}"),
    }
}

/// One of remuda's own messages. A name at its start keeps its case.
pub(super) fn sentence(message: &str) -> String {
    const OPENINGS: &str = "a add an ask cannot check choose close did give it its job leave line no nothing \
                            only paste put remove run set that the there this too try use wait write you your";
    let first = message.split(' ').next().unwrap_or_default();
    let mut text = message.trim_end_matches('.').to_owned() + ".";
    if OPENINGS.split(' ').any(|word| word == first) {
        text[..1].make_ascii_uppercase();
    }
    text
}

/// What stands in backticks is set as code.
pub(super) fn prose(text: &str) -> Markup {
    let is_paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @if is_paired {
            @for (position, part) in text.split('`').enumerate() {
                @if position % 2 == 1 { code { (part) } } @else { (part) }
            }
        } @else { (text) }
    }
}

pub(super) fn mistake(UserError { message, hint, .. }: &UserError) -> Markup {
    html! { (prose(&sentence(message))) @if let Some(hint) = hint { " " (prose(&sentence(hint))) } }
}

/// `12,345`.
pub(super) fn count(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// With decimals while they matter.
pub(super) fn amount(number: f64) -> String {
    let steps = if number < 1.0 { 100.0 } else { 10.0 };
    if number < 100.0 {
        ((number * steps).round() / steps + 0.0).to_string()
    } else {
        count(number.round() as u64)
    }
}

/// In at most two units.
pub(super) fn roughly(Seconds(seconds): Seconds) -> String {
    let unit = match seconds {
        0..60 => 1,
        60..86_400 => 60,
        _ => 3600,
    };
    Seconds(seconds / unit * unit).to_string()
}

/// `5m ago` or `in 2h10m`.
pub(super) fn relative(at: Timestamp, now: Timestamp) -> Markup {
    let past = Seconds::from(now.since(at));
    let ahead = Seconds::from(at.since(now));
    html! {
        time datetime=(at) title=(format_args!("{at:#}")) {
            @if ahead.0 > 0 { "in " (roughly(ahead)) }
            @else if past.0 < 60 { "just now" }
            @else { (roughly(past)) " ago" }
        }
    }
}

/// The script puts it in the browser's time zone.
pub(super) fn clock(at: Timestamp) -> Markup {
    html! { time.clock datetime=(at) { (format_args!("{at:#}")) } }
}

/// Each tone has a sign as well as a colour.
pub(super) fn badge(tone: &str, word: impl Display) -> Markup {
    html! { span.badge.(tone) { (word) } }
}

pub(super) fn job_state(state: JobState) -> Markup {
    let tone = match state {
        JobState::Pending => "waiting",
        JobState::Starting | JobState::Running => "active",
        JobState::Succeeded => "good",
        JobState::Failed => "bad",
        JobState::Cancelled => "off",
    };
    badge(tone, state)
}

pub(super) fn node_state(state: NodeState) -> Markup {
    let tone = match state {
        NodeState::Ready => "good",
        NodeState::Draining | NodeState::Drained => "off",
        NodeState::Suspect => "warn",
        NodeState::Faulty | NodeState::Lost => "bad",
    };
    badge(tone, state)
}

pub(super) fn job_link(job: JobId) -> Markup {
    html! { a href={ "/jobs/" (job) } { (job) } }
}

pub(super) fn node_links<'a>(nodes: impl IntoIterator<Item = &'a NodeName>, most: usize) -> Markup {
    let nodes = Vec::from_iter(nodes);
    html! {
        @for (position, node) in nodes.iter().take(most).enumerate() {
            @if position > 0 { ", " }
            a.whole-word href={ "/nodes/" (node) } { (node) }
        }
        @if nodes.len() > most { " and " (nodes.len() - most) " more" }
        @if nodes.is_empty() { "–" }
    }
}

pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "–".to_owned(), |value| value.to_string())
}

pub(super) fn empty(what: &str, advice: Markup) -> Markup {
    html! { div.empty { p { strong { (what) } } p { (advice) } } }
}

pub(super) fn heading(title: &str, beside: Markup) -> Markup {
    html! { header.title { h1 { (title) } div.actions { (beside) } } }
}

/// Its id lets an update find it again.
pub(super) fn card(id: &str, title: &str, beside: Markup, body: Markup) -> Markup {
    html! { section.card id=(id) { header { h2 { (title) } (beside) } (body) } }
}

/// A heading that starts with `#` is over numbers. One that ends with `?` is left out on a phone.
pub(super) fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<Markup>>) -> Markup {
    let class = |column: usize| match headings
        .get(column)
        .map(|it| (it.starts_with('#'), it.ends_with('?')))
    {
        Some((true, true)) => Some("number extra"),
        Some((true, false)) => Some("number"),
        Some((false, true)) => Some("extra"),
        _ => None,
    };
    html! {
        div.scroll {
            table {
                thead { tr {
                    @for (column, heading) in headings.iter().enumerate() {
                        th scope="col" class=[class(column)] { (heading.trim_matches(['#', '?'])) }
                    }
                } }
                tbody {
                    @for row in rows {
                        tr { @for (column, cell) in row.iter().enumerate() { td class=[class(column)] { (cell) } } }
                    }
                }
            }
        }
    }
}

/// The cells of a row of a [`table`].
macro_rules! row {
    ($($cell:expr),+ $(,)?) => { vec![$(maud::html! { ($cell) }),+] };
}
pub(super) use row;

pub(super) fn facts<'a>(rows: impl IntoIterator<Item = (&'a str, Markup)>) -> Markup {
    let spelt = |label: &str| label.replace("gpu", "GPU").replace("cpu", "CPU");
    html! { dl.facts { @for (label, value) in rows { dt { (spelt(label)) } dd { (value) } } } }
}

/// How much of a whole, with a mark for what is due. The figures stand beside it.
pub(super) fn bar(part: f64, whole: f64, mark: Option<f64>) -> Markup {
    let percent =
        |it: f64| format!("{:.1}%", (100.0 * it / whole.max(f64::MIN_POSITIVE)).min(100.0));
    html! {
        svg.bar aria-hidden="true" {
            rect.track width="100%" y="3" height="8" rx="2" {}
            rect.part width=(percent(part)) y="3" height="8" rx="2" {}
            @if let Some(mark) = mark.map(percent) { line x1=(mark) x2=(mark) y2="14" {} }
        }
    }
}

pub(super) fn gauge(part: f64, whole: f64, words: impl Display) -> Markup {
    html! { span.gauge { (bar(part, whole, None)) span { (words) } } }
}

pub(super) fn pager(
    earlier: Option<(String, &str)>,
    middle: &str,
    later: Option<(String, &str)>,
) -> Markup {
    html! {
        nav.pager aria-label="More" {
            span { (middle) }
            @if let Some((link, label)) = earlier { a.button rel="prev" href=(link) { (label) } }
            @if let Some((link, label)) = later { a.button rel="next" href=(link) { (label) } }
        }
    }
}

/// The part of a list that `from` in the query picks, and the links to its neighbours.
pub(super) fn page_of<'a, T>(
    all: &'a [T],
    size: usize,
    path: &str,
    form: &super::Form,
) -> (&'a [T], Markup) {
    let last = all.len().saturating_sub(1) / size * size;
    let from = form.text("from").parse().unwrap_or(0).min(last);
    let until = all.len().min(from + size);
    let link = |from: usize, label| (form.link(path, &[("from", &from.to_string())]), label);
    let links = pager(
        (from > 0).then(|| link(from.saturating_sub(size), "Previous")),
        &format!("{} to {until} of {}", from + 1, count(all.len() as u64)),
        (until < all.len()).then(|| link(until, "Next")),
    );
    (&all[from..until], html! { @if all.len() > size { (links) } })
}

/// The latest first.
pub(super) fn events(all: &[LoggedEvent], with_subjects: bool) -> Markup {
    let line = |event: &LoggedEvent| match &event.news {
        ClusterEvent::Job(it) => html! {
            (clock(it.time)) (job_state(it.state))
            span { @if with_subjects { "Job " (job_link(it.job)) " of " (it.user) ": " } (it.reason) }
        },
        ClusterEvent::Node(it) => html! {
            (clock(it.time))
            @match it.kind {
                NodeEventKind::State => (node_state(it.state)),
                NodeEventKind::Resumed => (badge("good", it.kind)),
                kind => (badge("warn", kind)),
            }
            span { (node_links([&it.node], 1)) @if let Some(reason) = &it.reason {
                @match reason.strip_prefix(&format!("{} ", it.node)) { Some(rest) => { " " (rest) }, None => { ": " (reason) } }
            } }
        },
    };
    html! {
        @if all.is_empty() { p.muted { "Nothing has happened lately." } }
        ol.events { @for event in all.iter().rev() { li { (line(event)) } } }
    }
}

#[test]
fn figures_and_messages_read_well() {
    assert_eq!([0, 999, 1000, 1_020_003].map(count), ["0", "999", "1,000", "1,020,003"]);
    assert_eq!([-0.0, 0.26, 99.94, 1234.5].map(amount), ["0", "0.26", "99.9", "1,235"]);
    assert_eq!([59, 3725, 90_061].map(|it| roughly(Seconds(it))), ["59s", "1h2m", "1d1h"]);
    assert_eq!(["the end", "gpu1 is lost", ""].map(sentence), ["The end.", "gpu1 is lost.", "."]);
    assert_eq!(prose("`<b>` <i>").0, "<code>&lt;b&gt;</code> &lt;i&gt;");
}
