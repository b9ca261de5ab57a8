//! The steps of serving a page: find who is asking, read the form, and run the page's handler.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, to_bytes},
    extract::Request,
    http::{StatusCode, request::Parts},
    middleware::Next,
    response::Response,
};
use remuda_client::routes;
use remuda_common::base::{error::UserError, units::Bytes};
use remuda_coordinator::portal_backend::ApiError;
use tokio::time::timeout;

use crate::{
    layout::Page,
    rest::{ApiResult, RestClient},
    session::{Portal, Visitor},
    ui::form::Form,
};

const FORM_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a request has no [`Visitor`].
pub enum IdentifyError {
    NoSession,
    /// The cookie's token has expired or been revoked.
    SessionEnded(UserError),
    Other(ApiError),
}

impl From<ApiError> for IdentifyError {
    fn from(error: ApiError) -> Self {
        if error.status() == StatusCode::UNAUTHORIZED {
            Self::SessionEnded(error.into_body())
        } else {
            Self::Other(error)
        }
    }
}

/// Finds the user whose token is in the request's cookie. The visitor's form is the query.
pub async fn identify(portal: &Arc<Portal>, request: &Parts) -> Result<Visitor, IdentifyError> {
    let token = portal.cookies.session(&request.headers).ok_or(IdentifyError::NoSession)?;
    let rest = RestClient::new(&portal.backend, request, token);
    let user = rest.call(routes::portal::current_user()).await?;
    let form = Form::decode(request.uri.query().unwrap_or_default().as_bytes()).await?;
    Ok(Visitor { portal: portal.clone(), rest, user, form, now: portal.backend.now() })
}

/// Reads a posted form.
pub async fn read_form(body: Body, max_size: Bytes) -> ApiResult<Form> {
    let Ok(Ok(encoded)) = timeout(FORM_TIMEOUT, to_bytes(body, max_size.length())).await else {
        let error = UserError::new(format!("a form is at most {max_size}, and must come whole"));
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error));
    };
    Form::decode(&encoded).await
}

/// What a page's handler has returned.
pub enum HandlerOutput {
    Page(Arc<Page>),
    Error(ApiError),
    /// A redirect, a download or a stream, which is sent as it is.
    Other(Response),
}

pub async fn run_handler(visitor: Visitor, mut request: Parts, handler: Next) -> HandlerOutput {
    request.extensions.insert(visitor);
    let response = handler.run(Request::from_parts(request, Body::empty())).await;
    if let Some(page) = response.extensions().get::<Arc<Page>>() {
        return HandlerOutput::Page(page.clone());
    }
    match ApiError::of_response(&response) {
        Some(error) => HandlerOutput::Error(error),
        None => HandlerOutput::Other(response),
    }
}
