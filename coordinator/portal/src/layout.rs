//! A page's content, and the HTML document and menu that are put around it.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};
use maud::{DOCTYPE, Markup, html};
use remuda_common::VERSION;
use remuda_coordinator::portal_backend::ApiError;

use crate::{
    assets,
    session::Visitor,
    ui::{form::Form, format},
};

const DEFAULT_REFRESH_INTERVAL: Duration = Duration::from_secs(2);

struct MenuItem {
    path: &'static str,
    label: &'static str,
    is_shown: bool,
}

/// The menu's headings and their items. An item is shown if the visitor may call the REST route
/// that its page needs.
fn menu_items(visitor: &Visitor) -> [(&'static str, Vec<MenuItem>); 3] {
    let item = |path, label, is_shown| MenuItem { path, label, is_shown };
    let work = vec![
        item("/", "Overview", visitor.may("GET", "/status")),
        item("/jobs", "Jobs", visitor.may("GET", "/jobs")),
        item("/timeline", "Timeline", visitor.may("GET", "/jobs")),
        item("/submit", "Submit", visitor.may("POST", "/jobs")),
    ];
    let cluster = vec![
        item("/nodes", "Nodes", visitor.may("GET", "/nodes")),
        item("/classes", "Classes", visitor.may("GET", "/classes")),
        item("/usage", "Usage", visitor.may("GET", "/usage")),
    ];
    let admin = vec![
        item("/policy", "Policy", visitor.may("GET", "/policy")),
        item("/users", "Users", visitor.may("GET", "/users")),
        item("/tokens", "Tokens", visitor.may("GET", "/tokens")),
        item("/audit", "Audit log", visitor.may("GET", "/audit")),
    ];
    [("Work", work), ("Cluster", cluster), ("Admin", admin)]
}

/// What a page's handler returns. The middleware puts the document around it.
pub struct Page {
    pub title: String,
    pub body: Markup,
    pub status: StatusCode,
    /// How often the page is updated while it is open in a browser. `None` for never.
    pub refresh_interval: Option<Duration>,
}

impl Page {
    pub fn new(title: impl Into<String>, body: Markup) -> Self {
        Self { title: title.into(), body, status: StatusCode::OK, refresh_interval: None }
    }

    /// Makes the page update itself while it is open.
    pub fn live(self) -> Self {
        self.refreshed_every(DEFAULT_REFRESH_INTERVAL)
    }

    pub fn refreshed_every(self, interval: Duration) -> Self {
        Self { refresh_interval: Some(interval), ..self }
    }

    /// If the form has errors, lists them at the top of the page and takes the form's status.
    pub fn with_errors_of(mut self, form: &Form) -> Self {
        if form.has_errors() {
            self.body = html! { (form.error_summary()) (self.body) };
            self.status = form.status;
        }
        self
    }

    /// The page that takes the place of one that could not be made.
    pub fn of_error(error: &ApiError) -> Self {
        let status = error.status();
        let (title, advice) = match status {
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
                p { (format::error(error.body())) " " (advice) }
                p { a href="/" { "Go to the overview" } }
            }
        };
        Self { status, ..Self::new(title, body) }
    }
}

/// The response has no body yet. It carries the page to the middleware, as an extension.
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
    html! {
        a.brand href="/" { img src=(assets::url("icon.svg")) alt="" width="24" height="24"; "remuda" }
    }
}

fn menu(visitor: &Visitor, current_path: &str) -> Markup {
    let first_segment = current_path.split('/').nth(1).unwrap_or_default();
    let current_section = format!("/{first_segment}");
    html! {
        nav aria-label="Pages" {
            @for (heading, items) in menu_items(visitor) {
                p.heading { (heading) }
                @for item in items.iter().filter(|item| item.is_shown) {
                    a href=(item.path) aria-current=[(item.path == current_section).then_some("page")] { (item.label) }
                }
            }
        }
    }
}

/// The whole document for someone who is not logged in.
pub fn without_menu(page: &Page) -> Response {
    document(page, html! { body.bare { (brand()) main { (page.body) } } })
}

/// The whole document for a visitor. With `is_live`, `portal.js` asks for updates of the page.
pub fn with_menu(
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
                        @for line in notice.lines() { p { (format::prose(&format::sentence(line))) } }
                    }
                }
                main #main tabindex="-1" data-live[is_live] { (page.body) }
            }
        }
    };
    document(page, body)
}
