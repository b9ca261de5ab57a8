//! A page, and all that stands around it.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};
use remuda_common::VERSION;

use super::{Visitor, assets, form::Form, parts};
use crate::api::ApiError;

/// A link, its label, and the route of REST that one must be allowed to see it.
type Entry = (&'static str, &'static str, [&'static str; 2]);

const MENU: [(&str, &[Entry]); 3] = [
    (
        "Work",
        &[
            ("/", "Overview", ["GET", "/status"]),
            ("/jobs", "Jobs", ["GET", "/jobs"]),
            ("/timeline", "Timeline", ["GET", "/jobs"]),
            ("/submit", "Submit", ["POST", "/jobs"]),
        ],
    ),
    (
        "Cluster",
        &[
            ("/nodes", "Nodes", ["GET", "/nodes"]),
            ("/classes", "Classes", ["GET", "/classes"]),
            ("/usage", "Usage", ["GET", "/usage"]),
        ],
    ),
    (
        "Admin",
        &[
            ("/policy", "Policy", ["GET", "/policy"]),
            ("/users", "Users", ["GET", "/users"]),
            ("/tokens", "Tokens", ["GET", "/tokens"]),
            ("/audit", "Audit log", ["GET", "/audit"]),
        ],
    ),
];

pub(super) struct Page {
    pub title: String,
    pub body: Markup,
    pub status: StatusCode,
    /// How often an open copy of it is brought up to date.
    pub every: Option<Duration>,
}

impl Page {
    pub fn new(title: impl Into<String>, body: Markup) -> Self {
        Self { title: title.into(), body, status: StatusCode::OK, every: None }
    }

    pub fn live(self) -> Self {
        Self { every: Some(Duration::from_secs(2)), ..self }
    }

    /// With what is wrong with the form, if anything is.
    pub fn with(self, form: &Form) -> Self {
        match form.if_sound() {
            Some(()) => self,
            None => {
                Self { body: html! { (form.summary()) (self.body) }, status: form.status, ..self }
            }
        }
    }

    pub fn of_error(ApiError(status, mistake): &ApiError) -> Self {
        let (title, advice) = match *status {
            StatusCode::FORBIDDEN => {
                ("Not allowed", "If you need this, ask one of the cluster's admins.")
            }
            StatusCode::NOT_FOUND => ("Not found", ""),
            StatusCode::TOO_MANY_REQUESTS => {
                ("Too many requests", "Close some pages, and try again.")
            }
            _ if status.is_server_error() => {
                ("The cluster cannot answer", "Running jobs go on. Try again in a moment.")
            }
            _ => ("That cannot be done", "Go back, and change it."),
        };
        let body = html! {
            div.empty.whole {
                h1 { (title) }
                p { (parts::mistake(mistake)) " " (advice) }
                p { a href="/" { "Go to the overview" } }
            }
        };
        Self { status: *status, ..Self::new(title, body) }
    }
}

/// The gate puts the frame around it.
impl IntoResponse for Page {
    fn into_response(self) -> Response {
        Extension(Arc::new(self)).into_response()
    }
}

fn document(page: &Page, body: Markup) -> Response {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · remuda" }
                link rel="icon" href=(assets::url("icon.svg"));
                link rel="stylesheet" href=(assets::url("portal.css"));
                script type="module" src=(assets::url("portal.js")) {}
            }
            (body)
        }
    };
    (page.status, Html(document.into_string())).into_response()
}

fn brand() -> Markup {
    html! { a.brand href="/" { img src=(assets::url("icon.svg")) alt="" width="24" height="24"; "remuda" } }
}

/// For someone who is not known.
pub(super) fn bare(page: &Page) -> Response {
    document(page, html! { body.bare { (brand()) main { (page.body) } } })
}

fn menu(visitor: &Visitor, path: &str) -> Markup {
    let section = path.split('/').nth(1).unwrap_or_default();
    html! {
        nav aria-label="Pages" {
            @for (heading, entries) in MENU {
                p.heading { (heading) }
                @for (link, label, [method, route]) in entries {
                    @if visitor.may(method, route) {
                        a href=(link) aria-current=[(link[1..] == *section).then_some("page")] { (label) }
                    }
                }
            }
        }
    }
}

pub(super) fn whole(
    visitor: &Visitor,
    path: &str,
    page: &Page,
    notice: &str,
    is_live: bool,
) -> Response {
    let body = html! {
        body {
            a.skip href="#main" { "Skip to the content" }
            header.side {
                (brand())
                (menu(visitor, path))
                form.account method="post" action="/logout" {
                    p { strong { (visitor.user.identity.name) } " " span { (visitor.user.role) } }
                    button.quiet { "Log out" }
                    p.version { "Version " (VERSION) }
                }
            }
            div.content {
                div.alert.warn #connection role="status" hidden {}
                @if !notice.is_empty() {
                    div.alert.good #notice role="status" {
                        @for line in notice.lines() { p { (parts::prose(&parts::sentence(line))) } }
                    }
                }
                main #main tabindex="-1" data-live[is_live] { (page.body) }
            }
        }
    };
    document(page, body)
}
