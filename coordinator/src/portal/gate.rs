//! Stands before the pages: keeps other sites out, finds who is visiting, and frames what they get.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, to_bytes},
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, Method, StatusCode,
        header::{CACHE_CONTROL, HOST, ORIGIN, SET_COOKIE},
        request::Parts,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use remuda_common::base::{error::UserError, units::Bytes};
use tokio::time::timeout;

use super::{
    Answer, Portal, Visitor,
    api::Api,
    form::Form,
    frame::{self, Page},
    live,
    session::{self, Cookie},
};
use crate::api::ApiError;

/// Three times the largest job file or policy, which is what encoding can make of one.
const MAX_FORM: Bytes = Bytes::mib(4);
const FORM_WITHIN: Duration = Duration::from_secs(60);

const HEADERS: [(&str, &str); 5] = [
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

/// Another port of the same host, where a job's page may be, is another origin.
fn is_from_the_portal(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    match (text("sec-fetch-site"), text(ORIGIN.as_str()).and_then(|it| it.split_once("://"))) {
        (Some(site), _) => site == "same-origin",
        (None, Some((_, host))) => text(HOST.as_str()) == Some(host),
        (None, None) => false,
    }
}

pub(super) async fn protect(request: Request, next: Next) -> Response {
    let is_foreign = !request.method().is_safe() && !is_from_the_portal(request.headers());
    let mut response = if is_foreign && !request.uri().path().starts_with("/api/") {
        let error = UserError::new("this request comes from another site, so nothing was changed");
        frame::bare(&Page::of_error(&ApiError(StatusCode::FORBIDDEN, error)))
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    for (name, value) in HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response
}

pub(super) async fn read_form(body: Body, largest: Bytes) -> Answer<Form> {
    let refusal = || {
        let error = UserError::new(format!("a form is at most {largest}, and must come whole"));
        ApiError(StatusCode::PAYLOAD_TOO_LARGE, error)
    };
    let read = timeout(FORM_WITHIN, to_bytes(body, largest.length())).await;
    Form::decode(&read.ok().and_then(Result::ok).ok_or_else(refusal)?).await
}

pub(super) async fn identify(portal: &Arc<Portal>, request: &Parts) -> Answer<Visitor> {
    let token = session::token(portal, &request.headers)
        .ok_or_else(|| ApiError(StatusCode::UNAUTHORIZED, UserError::new("")))?;
    let api = Api::new(&portal.rest, request, token);
    Ok(Visitor {
        user: api.get("portal/me").await?,
        form: Form::decode(request.uri.query().unwrap_or_default().as_bytes()).await?,
        now: portal.services.clock.now(),
        portal: portal.clone(),
        api,
    })
}

pub(super) async fn run(visitor: Visitor, mut request: Parts, next: Next) -> Response {
    request.extensions.insert(visitor);
    next.run(Request::from_parts(request, Body::empty())).await
}

/// None for a redirection or a download.
pub(super) fn page_of(response: &Response) -> Option<Answer<Arc<Page>>> {
    let extensions = response.extensions();
    let failure = extensions.get().map(|it: &UserError| ApiError(response.status(), it.clone()));
    extensions.get().cloned().map(Ok).or(failure.map(Err))
}

pub(super) async fn admit(
    State(portal): State<Arc<Portal>>,
    request: Request,
    next: Next,
) -> Response {
    let (request, body) = request.into_parts();
    if live::is_wanted(&request.headers) && !request.uri.path().ends_with("/feed") {
        return live::updates(portal, request, next).into_response();
    }
    let mut visitor = match identify(&portal, &request).await {
        Ok(visitor) => visitor,
        Err(ApiError(StatusCode::UNAUTHORIZED, why)) => {
            return session::ask(&portal, &request, why);
        }
        Err(error) => return frame::bare(&Page::of_error(&error)),
    };
    let path = request.uri.path().to_owned();
    let is_get = request.method == Method::GET;
    if !request.method.is_safe() {
        let _turn = portal.services.throttle.upload_turn(&visitor.user.identity.name).await;
        match read_form(body, MAX_FORM).await {
            Ok(form) => visitor.form = form,
            Err(error) => return frame::whole(&visitor, &path, &Page::of_error(&error), "", false),
        }
    }
    let notice = Cookie::Notice.value(&portal, &request.headers);
    let response = run(visitor.clone(), request, next).await;
    let page = match page_of(&response) {
        Some(page) => page.unwrap_or_else(|error| Page::of_error(&error).into()),
        None => return response,
    };
    let is_live = is_get && page.every.is_some();
    let whole =
        frame::whole(&visitor, &path, &page, notice.as_deref().unwrap_or_default(), is_live);
    (notice.map(|_| [(SET_COOKIE, Cookie::Notice.set(&portal, ""))]), whole).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_portals_own_origin_may_change_anything() {
        for (site, origin, is_own) in [
            (Some("same-origin"), None, true),
            (Some("same-site"), Some("https://head:7460"), false),
            (Some("cross-site"), Some("https://other"), false),
            (None, Some("https://head:7460"), true),
            (None, Some("https://head:8888"), false),
            (None, Some("null"), false),
            (None, None, false),
        ] {
            let stated =
                [("host", Some("head:7460")), ("sec-fetch-site", site), ("origin", origin)];
            let headers = stated
                .into_iter()
                .filter_map(|(name, value)| Some((name.parse().unwrap(), value?.parse().unwrap())));
            assert_eq!(is_from_the_portal(&headers.collect()), is_own, "{site:?} {origin:?}");
        }
    }
}
