//! Every failure of a request, as a status and a [`UserError`].

use axum::{
    Extension, Json,
    extract::rejection::{JsonRejection, PathRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use remuda_common::base::error::UserError;

use crate::leader::Unavailable;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{1}")]
pub(crate) struct ApiError(pub StatusCode, pub UserError);

impl ApiError {
    pub fn not_found(error: UserError) -> Self {
        Self(StatusCode::NOT_FOUND, error)
    }

    /// Of the store, which may well come back.
    pub fn away(error: anyhow::Error) -> Self {
        Self::unavailable(format!("{error:#}"))
    }

    /// Worth trying again.
    pub fn unavailable(cause: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, UserError::new(cause.to_string()))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Extension(self.1.clone()), Json(self.1)).into_response()
    }
}

impl From<UserError> for ApiError {
    fn from(error: UserError) -> Self {
        Self(StatusCode::BAD_REQUEST, error)
    }
}

impl From<Unavailable> for ApiError {
    fn from(error: Unavailable) -> Self {
        Self::unavailable(error)
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        tracing::error!("a request failed: {error:#}");
        Self(StatusCode::INTERNAL_SERVER_ERROR, UserError::new(format!("{error:#}")))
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
        Self(rejection.status(), UserError::new(message))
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
