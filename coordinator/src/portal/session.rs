//! Logging in and out. A session is an ordinary token, kept in a cookie.

use std::sync::Arc;

use axum::{
    extract::{Path, Request, State},
    http::{
        HeaderMap, Method, StatusCode,
        header::{COOKIE, SET_COOKIE},
        request::Parts,
    },
    response::{IntoResponse, Redirect, Response},
};
use maud::html;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use remuda_common::{
    auth::users::NewToken,
    base::{
        error::UserError,
        secrets::Secret,
        units::{Bytes, Seconds},
    },
};

use super::{
    Answer, Portal, Visitor,
    api::Api,
    form::{Form, WHOLE},
    frame::{self, Page},
    gate,
};
use crate::{
    api::{
        ApiError,
        routes::for_portal::{SESSION_LIFE, session_request},
    },
    auth::accounts::TokenHash,
};

/// Browsers drop a cookie of over 4,096 bytes, and encoding may triple this.
const MAX_NOTICE: usize = 1200;

#[derive(Clone, Copy)]
pub(super) enum Cookie {
    Session,
    /// What the next page says was done.
    Notice,
}

impl Cookie {
    /// Clusters on one host must not take each other's. The prefix keeps other hosts from setting it.
    fn name(self, portal: &Portal) -> String {
        let prefix = if portal.services.head.certificate.is_some() { "__Host-" } else { "" };
        let kind = match self {
            Self::Session => "session",
            Self::Notice => "notice",
        };
        format!("{prefix}remuda-{kind}-{}", portal.services.cluster)
    }

    pub fn value(self, portal: &Portal, headers: &HeaderMap) -> Option<String> {
        let name = self.name(portal);
        let lines =
            headers.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        lines.into_iter().find_map(|line| {
            let value = line
                .split(';')
                .find_map(|pair| pair.trim().strip_prefix(&name)?.strip_prefix('='))?;
            Some(percent_decode_str(value).decode_utf8_lossy().into_owned())
        })
    }

    /// An empty value removes it.
    pub fn set(self, portal: &Portal, value: &str) -> String {
        let Seconds(life) = match self {
            _ if value.is_empty() => Seconds(0),
            Self::Session => SESSION_LIFE,
            Self::Notice => Seconds(30),
        };
        let secure = if portal.services.head.certificate.is_some() { "; Secure" } else { "" };
        let name = self.name(portal);
        let value = utf8_percent_encode(value, NON_ALPHANUMERIC);
        format!("{name}={value}; Path=/; Max-Age={life}; HttpOnly; SameSite=Lax{secure}")
    }
}

pub(super) fn token(portal: &Portal, headers: &HeaderMap) -> Option<Secret> {
    Cookie::Session.value(portal, headers).map(Secret)
}

impl Visitor {
    /// Sends them on to a page, which says what was done.
    pub(super) fn done(&self, path: &str, notice: &str) -> Response {
        let notice = &notice[..notice.floor_char_boundary(MAX_NOTICE)];
        ([(SET_COOKIE, Cookie::Notice.set(&self.portal, notice))], Redirect::to(path))
            .into_response()
    }
}

fn login_page(form: &Form) -> Response {
    let body = html! {
        section.card {
            h1 { "Log in" }
            p { "In a terminal that can use the cluster, run" }
            pre.command { "remuda portal" }
            p { "It opens this page logged in, or prints a link that does." }
            form method="post" action="/login" {
                (form.hidden("next"))
                (form.field("token", "Or paste a token").of_type("password")
                    .help("`remuda token create --user` makes one. So can an admin."))
                button.primary { "Log in" }
            }
        }
    };
    let page = Page::new("Log in", body).with(form);
    (StatusCode::UNAUTHORIZED, frame::bare(&page)).into_response()
}

/// In place of a page. `why` is empty if they had no session.
pub(super) fn ask(portal: &Portal, request: &Parts, why: UserError) -> Response {
    let mut form = Form::default();
    form.set("next", request.uri.path_and_query().map_or("/", |target| target.as_str()));
    if !why.message.is_empty() {
        form.refuse(WHOLE, UserError::new(format!("your session has ended: {}", why.message)));
    }
    let stale =
        token(portal, &request.headers).map(|_| [(SET_COOKIE, Cookie::Session.set(portal, ""))]);
    (stale, login_page(&form)).into_response()
}

pub(super) async fn page() -> Response {
    (StatusCode::OK, login_page(&Form::default())).into_response()
}

/// A token that no longer works needs no revoking.
async fn revoke(portal: &Portal, request: &Parts) -> Answer<()> {
    let Some(token) = token(portal, &request.headers) else { return Ok(()) };
    let path = format!("tokens/{}", TokenHash::of(&token.0).id());
    match Api::new(&portal.rest, request, token).change(Method::DELETE, &path, &()).await {
        Err(ApiError(StatusCode::UNAUTHORIZED, _)) => Ok(()),
        other => other,
    }
}

fn is_own_page(target: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_graphic() && c != '\\';
    target.starts_with('/') && !target.starts_with("//") && target.chars().all(is_plain)
}

async fn begin(portal: &Portal, request: &Parts, new: NewToken, next: &str) -> Response {
    if let Err(error) = revoke(portal, request).await {
        tracing::warn!("a browser's earlier session is left to expire: {error}");
    }
    let next = if is_own_page(next) { next } else { "/" };
    ([(SET_COOKIE, Cookie::Session.set(portal, &new.token.0))], Redirect::to(next)).into_response()
}

pub(super) async fn with_link(
    State(portal): State<Arc<Portal>>,
    Path(code): Path<String>,
    request: Parts,
) -> Response {
    let api = Api::new(&portal.rest, &request, Secret(String::new()));
    let mut form = Form::default();
    match form.check(WHOLE, api.post("portal/session", &code).await) {
        Some(new) => begin(&portal, &request, new, "/").await,
        None if gate::identify(&portal, &request).await.is_ok() => {
            Redirect::to("/").into_response()
        }
        None => login_page(&form),
    }
}

pub(super) async fn with_token(State(portal): State<Arc<Portal>>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    let mut form = match gate::read_form(body, Bytes::kib(64)).await {
        Ok(form) => form,
        Err(error) => return frame::bare(&Page::of_error(&error)),
    };
    let api = Api::new(&portal.rest, &request, Secret(form.text("token").to_owned()));
    match api.post("tokens", &session_request()).await {
        Ok(new) => return begin(&portal, &request, new, form.text("next")).await,
        Err(ApiError(status, mistake)) if status.is_server_error() => form.refuse(WHOLE, mistake),
        Err(ApiError(_, mistake)) => form.refuse("token", UserError { hint: None, ..mistake }),
    }
    // A secret is not sent back.
    form.set("token", "");
    login_page(&form)
}

pub(super) async fn end(State(portal): State<Arc<Portal>>, request: Parts) -> Response {
    match revoke(&portal, &request).await {
        Ok(()) => ([(SET_COOKIE, Cookie::Session.set(&portal, ""))], Redirect::to("/login"))
            .into_response(),
        Err(error) => frame::bare(&Page::of_error(&error)),
    }
}

#[test]
fn a_login_leads_on_only_to_the_portal() {
    assert!(is_own_page("/jobs?q=a%20b"));
    for other in ["", "//other.example", "/\\other.example", "https://other.example", "/\t/other"] {
        assert!(!is_own_page(other), "{other}");
    }
}
