//! The middleware before the pages: one keeps other sites out, and one requires a session and puts
//! the layout around each page.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, Method, StatusCode,
        header::{CACHE_CONTROL, HOST, ORIGIN},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use remuda_common::base::{error::UserError, units::Bytes};
use remuda_coordinator::portal_backend::ApiError;

use super::{
    live, login,
    request::{HandlerOutput, IdentifyError, identify, read_form, run_handler},
};
use crate::{
    layout::{self, Page},
    session::Portal,
};

/// Room for the largest job file or policy, which URL-encoding can make three times as large.
const MAX_FORM_SIZE: Bytes = Bytes::mib(4);

const SECURITY_HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

/// Whether one of the portal's own pages made the request. The same site is not enough, because a
/// job may serve pages on another port of the same host.
fn is_same_origin(headers: &HeaderMap) -> bool {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    if let Some(site) = header("sec-fetch-site") {
        return site == "same-origin";
    }
    match header(ORIGIN.as_str()).and_then(|origin| origin.split_once("://")) {
        Some((_scheme, origin_host)) => header(HOST.as_str()) == Some(origin_host),
        None => false,
    }
}

/// Refuses changes that other sites ask for (CSRF), and adds the security headers.
pub async fn protect(request: Request, next: Next) -> Response {
    let is_cross_site_change = !request.method().is_safe() && !is_same_origin(request.headers());
    // A path under /api/ comes here only if REST does not have it, and then gets REST's 404.
    let mut response = if is_cross_site_change && !request.uri().path().starts_with("/api/") {
        let error = UserError::new("this request comes from another site, so nothing was changed");
        layout::without_menu(&Page::of_error(&ApiError::new(StatusCode::FORBIDDEN, error)))
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    for (name, value) in SECURITY_HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response
}

/// Identifies the visitor, runs the page's handler, and puts the layout around the page.
pub async fn serve_page(
    State(portal): State<Arc<Portal>>,
    request: Request,
    handler: Next,
) -> Response {
    let (request, body) = request.into_parts();
    // A log's feed is an event stream too, but its handler makes the events itself.
    if live::wants_events(&request.headers) && !request.uri.path().ends_with("/feed") {
        return live::updates(portal, request, handler).into_response();
    }
    let mut visitor = match identify(&portal, &request).await {
        Ok(visitor) => visitor,
        Err(IdentifyError::NoSession) => return login::ask_to_log_in(&request),
        Err(IdentifyError::SessionEnded(cause)) => {
            return login::ask_to_log_in_again(&portal, &request, &cause);
        }
        Err(IdentifyError::Other(error)) => return layout::without_menu(&Page::of_error(&error)),
    };
    let path = request.uri.path().to_owned();
    let is_get = request.method == Method::GET;
    if !request.method.is_safe() {
        let _permit = portal.backend.upload_permit(&visitor.user).await;
        match read_form(body, MAX_FORM_SIZE).await {
            Ok(form) => visitor.form = form,
            Err(error) => {
                return layout::with_menu(&visitor, &path, &Page::of_error(&error), "", false);
            }
        }
    }

    let notice = portal.cookies.notice(&request.headers);
    let page = match run_handler(visitor.clone(), request, handler).await {
        HandlerOutput::Page(page) => page,
        HandlerOutput::Error(error) => Arc::new(Page::of_error(&error)),
        HandlerOutput::Other(response) => return response,
    };
    let is_live = is_get && page.refresh_interval.is_some();
    let notice_text = notice.as_deref().unwrap_or_default();
    let document = layout::with_menu(&visitor, &path, &page, notice_text, is_live);
    // A notice is shown only once.
    let remove_notice = notice.is_some().then(|| portal.cookies.remove_notice());
    (remove_notice, document).into_response()
}

#[test]
fn only_the_portals_own_origin_may_change_anything() {
    for (site, origin, expected) in [
        (Some("same-origin"), None, true),
        (Some("same-site"), Some("https://head:7460"), false),
        (Some("cross-site"), Some("https://other"), false),
        (None, Some("https://head:7460"), true),
        (None, Some("https://head:8888"), false),
        (None, Some("null"), false),
        (None, None, false),
    ] {
        let mut headers = HeaderMap::new();
        headers.insert(HOST, HeaderValue::from_static("head:7460"));
        if let Some(site) = site {
            headers.insert("sec-fetch-site", HeaderValue::from_static(site));
        }
        if let Some(origin) = origin {
            headers.insert(ORIGIN, HeaderValue::from_static(origin));
        }
        assert_eq!(is_same_origin(&headers), expected, "{site:?} {origin:?}");
    }
}
