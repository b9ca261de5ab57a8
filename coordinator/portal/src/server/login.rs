//! Logging in and out. A session is an ordinary token, kept in a cookie.

use std::sync::Arc;

use axum::{
    extract::{Path, Request, State},
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use maud::html;
use remuda_client::routes;
use remuda_common::{
    auth::users::NewToken,
    base::{error::UserError, secrets::Secret, units::Bytes},
};
use remuda_coordinator::portal_backend::{session_request, token_id};

use super::request::{identify, read_form};
use crate::{
    layout::{self, Page},
    rest::{ApiResult, RestClient},
    session::Portal,
    ui::form::{Form, WHOLE_FORM},
};

const MAX_LOGIN_FORM_SIZE: Bytes = Bytes::kib(64);

fn login_page(status: StatusCode, form: &Form) -> Response {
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
    let page = Page::new("Log in", body).with_errors_of(form);
    (status, layout::without_menu(&page)).into_response()
}

pub async fn page() -> Response {
    login_page(StatusCode::OK, &Form::default())
}

/// A login form that leads on to the page that `request` asked for.
fn form_returning_to(request: &Parts) -> Form {
    let mut form = Form::default();
    form.set("next", request.uri.path_and_query().map_or("/", |target| target.as_str()));
    form
}

/// The answer to a request for a page that came without a session.
pub fn ask_to_log_in(request: &Parts) -> Response {
    login_page(StatusCode::UNAUTHORIZED, &form_returning_to(request))
}

/// The answer to a request for a page whose session has ended.
pub fn ask_to_log_in_again(portal: &Portal, request: &Parts, cause: &UserError) -> Response {
    let mut form = form_returning_to(request);
    let message = format!("your session has ended: {}", cause.message);
    form.add_error(WHOLE_FORM, UserError::new(message));
    (portal.cookies.remove_session(), login_page(StatusCode::UNAUTHORIZED, &form)).into_response()
}

/// Revokes the token in the request's cookie, if there is one.
async fn revoke_session(portal: &Portal, request: &Parts) -> ApiResult<()> {
    let Some(token) = portal.cookies.session(&request.headers) else { return Ok(()) };
    let revoke = routes::revoke_token(&token_id(&token));
    let rest = RestClient::new(&portal.backend, request, token);
    match rest.execute(revoke).await {
        // A token that no longer works needs no revoking.
        Err(error) if error.status() == StatusCode::UNAUTHORIZED => Ok(()),
        result => result,
    }
}

/// Whether a redirect to `target` stays on the portal. Browsers read a backslash as a slash and
/// ignore tabs, so either could turn `/x` into `//host`.
fn is_local_path(target: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_graphic() && c != '\\';
    target.starts_with('/') && !target.starts_with("//") && target.chars().all(is_plain)
}

/// Replaces the browser's session with `new`, and redirects to `next`.
async fn start_session(portal: &Portal, request: &Parts, new: NewToken, next: &str) -> Response {
    if let Err(error) = revoke_session(portal, request).await {
        tracing::warn!("a browser's earlier session is left to expire: {error}");
    }
    let next = if is_local_path(next) { next } else { "/" };
    (portal.cookies.set_session(&new.token.0), Redirect::to(next)).into_response()
}

/// Logs in with a one-time link from `remuda portal`.
pub async fn with_link(
    State(portal): State<Arc<Portal>>,
    Path(code): Path<String>,
    request: Parts,
) -> Response {
    let rest = RestClient::new(&portal.backend, &request, Secret(String::new()));
    let redeemed = rest.call(routes::portal::redeem_login_link(&Secret(code))).await;
    let mut form = Form::default();
    if let Some(new) = form.check(WHOLE_FORM, redeemed) {
        return start_session(&portal, &request, new, "/").await;
    }
    // A browser that opens a used link again may still be logged in from the first time.
    if identify(&portal, &request).await.is_ok() {
        return Redirect::to("/").into_response();
    }
    login_page(StatusCode::UNAUTHORIZED, &form)
}

/// Logs in with a pasted token. The session gets a new token, so logging out leaves that one valid.
pub async fn with_token(State(portal): State<Arc<Portal>>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    let mut form = match read_form(body, MAX_LOGIN_FORM_SIZE).await {
        Ok(form) => form,
        Err(error) => return layout::without_menu(&Page::of_error(&error)),
    };
    let rest = RestClient::new(&portal.backend, &request, Secret(form.text("token").to_owned()));
    match rest.call(routes::create_token(&session_request())).await {
        Ok(new) => return start_session(&portal, &request, new, form.text("next")).await,
        Err(error) if error.status().is_server_error() => {
            form.add_error(WHOLE_FORM, error.into_body());
        }
        // REST's hints about tokens are for users of the CLI.
        Err(error) => form.add_error("token", UserError { hint: None, ..error.into_body() }),
    }
    // The token is a secret, so it is not sent back in the page.
    form.set("token", "");
    login_page(StatusCode::UNAUTHORIZED, &form)
}

pub async fn log_out(State(portal): State<Arc<Portal>>, request: Parts) -> Response {
    match revoke_session(&portal, &request).await {
        Ok(()) => (portal.cookies.remove_session(), Redirect::to("/login")).into_response(),
        Err(error) => layout::without_menu(&Page::of_error(&error)),
    }
}

#[test]
fn a_login_redirects_only_within_the_portal() {
    assert!(is_local_path("/jobs?q=a%20b"));
    for other in ["", "//other.example", "/\\other.example", "https://other.example", "/\t/other"] {
        assert!(!is_local_path(other), "{other}");
    }
}
