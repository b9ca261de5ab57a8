//! Small pieces of HTML that several pages use. Their styles are in `components.css`.

use std::fmt::Display;

use maud::{Markup, html};
use remuda_common::{
    api::monitoring::{ClusterEvent, LoggedEvent},
    base::ids::{JobId, NodeName, UserName},
    job::state::JobState,
    node::state::NodeState,
    protocol::telemetry::{JobEvent, NodeEvent, NodeEventKind},
};

use super::format;

/// How a badge looks. Each tone has a symbol as well as a colour.
#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Warning,
    Bad,
    Active,
    Waiting,
    Off,
}

pub fn badge(tone: Tone, label: impl Display) -> Markup {
    let class = match tone {
        Tone::Good => "good",
        Tone::Warning => "warn",
        Tone::Bad => "bad",
        Tone::Active => "active",
        Tone::Waiting => "waiting",
        Tone::Off => "off",
    };
    html! { span.badge.(class) { (label) } }
}

pub fn job_state(state: JobState) -> Markup {
    let tone = match state {
        JobState::Pending => Tone::Waiting,
        JobState::Starting | JobState::Running => Tone::Active,
        JobState::Succeeded => Tone::Good,
        JobState::Failed => Tone::Bad,
        JobState::Cancelled => Tone::Off,
    };
    badge(tone, state)
}

pub fn node_state(state: NodeState) -> Markup {
    let tone = match state {
        NodeState::Ready => Tone::Good,
        NodeState::Draining | NodeState::Drained => Tone::Off,
        NodeState::Suspect => Tone::Warning,
        NodeState::Faulty | NodeState::Lost => Tone::Bad,
    };
    badge(tone, state)
}

pub fn job_link(job: JobId) -> Markup {
    html! { a href={ "/jobs/" (job) } { (job) } }
}

/// A user's name, as a link to that user's jobs.
pub fn user_link(user: &UserName) -> Markup {
    let url = format::url("/jobs", &[("who", "all"), ("user", user.as_str())]);
    html! { a href=(url) { (user) } }
}

/// Links to the first `max_shown` nodes, and the number of those that are left out.
pub fn node_links<'a>(nodes: impl IntoIterator<Item = &'a NodeName>, max_shown: usize) -> Markup {
    let nodes: Vec<_> = nodes.into_iter().collect();
    html! {
        @for (position, node) in nodes.iter().take(max_shown).enumerate() {
            @if position > 0 { ", " }
            a.whole-word href={ "/nodes/" (node) } { (node) }
        }
        @if nodes.len() > max_shown { " and " (nodes.len() - max_shown) " more" }
        @if nodes.is_empty() { "–" }
    }
}

/// Takes the place of a list that has nothing in it.
pub fn empty_state(title: &str, advice: Markup) -> Markup {
    html! { div.empty { p { strong { (title) } } p { (advice) } } }
}

/// Takes the place of the nodes on a cluster that has none.
pub fn no_nodes_yet() -> Markup {
    let advice =
        "Run `remuda token create` on the head, and then `remuda join TOKEN` on each GPU machine.";
    empty_state("No node has joined yet", format::prose(advice))
}

/// A page's title, with its buttons or tabs beside it.
pub fn heading(title: &str, actions: Markup) -> Markup {
    html! { header.title { h1 { (title) } div.actions { (actions) } } }
}

/// A titled section of a page. A live update finds the card again by its `id`.
pub fn card(id: &str, title: &str, beside_title: Markup, body: Markup) -> Markup {
    html! { section.card id=(id) { header { h2 { (title) } (beside_title) } (body) } }
}

/// Labelled values, one on each line.
pub fn facts<'a>(rows: impl IntoIterator<Item = (&'a str, Markup)>) -> Markup {
    html! {
        dl.facts {
            @for (label, value) in rows {
                dt { (label.replace("gpu", "GPU").replace("cpu", "CPU")) }
                dd { (value) }
            }
        }
    }
}

/// Labelled values, side by side.
pub fn figures<'a>(items: impl IntoIterator<Item = (&'a str, impl maud::Render)>) -> Markup {
    html! { dl.figures { @for (label, value) in items { div { dt { (label) } dd { (value) } } } } }
}

/// A bar that is filled to `part` of `whole`, with an optional mark on the same scale.
/// Screen readers skip the bar, so the page must give the numbers too.
pub fn bar(part: f64, whole: f64, mark: Option<f64>) -> Markup {
    let percent = |value: f64| {
        let percent = 100.0 * value / whole.max(f64::MIN_POSITIVE);
        format!("{:.1}%", percent.min(100.0))
    };
    html! {
        svg.bar aria-hidden="true" {
            rect.track width="100%" y="3" height="8" rx="2" {}
            rect.part width=(percent(part)) y="3" height="8" rx="2" {}
            @if let Some(mark) = mark.map(percent) { line x1=(mark) x2=(mark) y2="14" {} }
        }
    }
}

/// A [`bar`] with a label beside it.
pub fn gauge(part: f64, whole: f64, label: impl Display) -> Markup {
    html! { span.gauge { (bar(part, whole, None)) span { (label) } } }
}

/// Whether a list of events says which job each is about. A job's own page need not.
#[derive(Clone, Copy, PartialEq)]
pub enum JobNames {
    Shown,
    Hidden,
}

fn job_event(event: &JobEvent, job_names: JobNames) -> Markup {
    html! {
        (format::clock(event.time))
        (job_state(event.state))
        span {
            @if job_names == JobNames::Shown { "Job " (job_link(event.job)) " of " (event.user) ": " }
            (event.reason)
        }
    }
}

fn node_event(event: &NodeEvent) -> Markup {
    html! {
        (format::clock(event.time))
        @match event.kind {
            NodeEventKind::State => (node_state(event.state)),
            NodeEventKind::Resumed => (badge(Tone::Good, event.kind)),
            kind => (badge(Tone::Warning, kind)),
        }
        span {
            (node_links([&event.node], 1))
            @if let Some(reason) = &event.reason {
                // Some reasons start with the node's name, which the link already shows.
                @match reason.strip_prefix(&format!("{} ", event.node)) {
                    Some(rest) => { " " (rest) },
                    None => { ": " (reason) },
                }
            }
        }
    }
}

/// A list of events, with the latest first.
pub fn events(events: &[LoggedEvent], job_names: JobNames) -> Markup {
    html! {
        @if events.is_empty() { p.muted { "Nothing has happened lately." } }
        ol.events {
            @for logged in events.iter().rev() {
                li {
                    @match &logged.event {
                        ClusterEvent::Job(event) => (job_event(event, job_names)),
                        ClusterEvent::Node(event) => (node_event(event)),
                    }
                }
            }
        }
    }
}
