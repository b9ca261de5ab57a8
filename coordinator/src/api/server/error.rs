//! Turns every failure of a request into a status and a JSON body with a code.
//!
//! The status implies the code. Where it does not, as for a full queue with status 400, whatever makes
//! the error sets one with [`UserError::code`]. docs/reference/api.md lists the codes.

use axum::{
    Extension, Json,
    extract::rejection::{JsonRejection, PathRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use remuda_common::base::error::{ErrorCode, UserError};

use crate::{leader::CommandError, util::unavailable::Unavailable};

/// An error response.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{body}")]
pub struct ApiError {
    status: StatusCode,
    body: UserError,
}

/// The code of an error that was given none.
fn default_code(status: StatusCode) -> ErrorCode {
    match status {
        StatusCode::UNAUTHORIZED => ErrorCode::Unauthenticated,
        StatusCode::FORBIDDEN => ErrorCode::Forbidden,
        StatusCode::NOT_FOUND => ErrorCode::NotFound,
        StatusCode::REQUEST_TIMEOUT => ErrorCode::Timeout,
        StatusCode::CONFLICT => ErrorCode::Conflict,
        StatusCode::GONE => ErrorCode::Gone,
        StatusCode::PAYLOAD_TOO_LARGE => ErrorCode::TooLarge,
        StatusCode::TOO_MANY_REQUESTS => ErrorCode::RateLimited,
        StatusCode::SERVICE_UNAVAILABLE => ErrorCode::Unavailable,
        StatusCode::INSUFFICIENT_STORAGE => ErrorCode::StoreFull,
        _ if status.is_server_error() => ErrorCode::Internal,
        _ => ErrorCode::InvalidInput,
    }
}

impl ApiError {
    pub fn new(status: StatusCode, body: UserError) -> Self {
        Self { status, body }
    }

    /// The error that a response was made from, if it was made from one.
    pub fn of_response(response: &Response) -> Option<Self> {
        let body = response.extensions().get::<UserError>()?;
        Some(Self::new(response.status(), body.clone()))
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    pub fn code(&self) -> ErrorCode {
        self.body.code.unwrap_or_else(|| default_code(self.status))
    }

    pub fn body(&self) -> &UserError {
        &self.body
    }

    pub fn into_body(self) -> UserError {
        self.body
    }

    pub fn not_found(error: UserError) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }

    /// Like [`Self::unavailable`], with the whole chain of causes in the message.
    pub fn outage(error: anyhow::Error) -> Self {
        Self::unavailable(format!("{error:#}"))
    }

    /// The error for an outage, which a client may retry.
    pub fn unavailable(cause: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, UserError::new(cause.to_string()))
    }

    /// The error of a head that could pass the request to no leader, so that it had no effect.
    pub(crate) fn no_leader(message: String) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            UserError::new(message).code(ErrorCode::NoLeader),
        )
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = self.status();
        let code = self.code();
        let body = self.into_body().code(code);
        // The extension lets the audit log and the portal read the error without parsing JSON.
        (status, Extension(body.clone()), Json(body)).into_response()
    }
}

impl From<UserError> for ApiError {
    fn from(error: UserError) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<Unavailable> for ApiError {
    fn from(error: Unavailable) -> Self {
        Self::unavailable(error)
    }
}

impl From<CommandError> for ApiError {
    fn from(error: CommandError) -> Self {
        match error {
            CommandError::Invalid(error) => error.into(),
            CommandError::NotFound(error) => Self::not_found(error),
            CommandError::Conflict(error) => Self::new(StatusCode::CONFLICT, error),
            CommandError::Unavailable(error) => error.into(),
        }
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        tracing::error!("a request failed: {error:#}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, UserError::new(format!("{error:#}")))
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        let message = match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                format!("a request is at most {}", crate::api::MAX_BODY)
            }
            _ => rejection.body_text(),
        };
        Self::new(rejection.status(), UserError::new(message))
    }
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        UserError::new(rejection.body_text()).into()
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        UserError::new(rejection.body_text()).into()
    }
}
