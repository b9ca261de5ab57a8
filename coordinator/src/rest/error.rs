//! Every failure of a request, as a status and a [`Mistake`].

use axum::{
    Extension, Json,
    extract::rejection::{JsonRejection, PathRejection, QueryRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use remuda_common::mistake::Mistake;

use crate::leader::Unavailable;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{1}")]
pub(crate) struct ApiError(pub StatusCode, pub Mistake);

impl ApiError {
    pub fn not_found(mistake: Mistake) -> Self {
        Self(StatusCode::NOT_FOUND, mistake)
    }

    /// Of the store, which may well come back.
    pub fn away(error: anyhow::Error) -> Self {
        Self::unavailable(format!("{error:#}"))
    }

    /// Worth trying again.
    pub fn unavailable(cause: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, Mistake::new(cause.to_string()))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Extension(self.1.clone()), Json(self.1)).into_response()
    }
}

impl From<Mistake> for ApiError {
    fn from(mistake: Mistake) -> Self {
        Self(StatusCode::BAD_REQUEST, mistake)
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
        Self(StatusCode::INTERNAL_SERVER_ERROR, Mistake::new(format!("{error:#}")))
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        let message = match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                format!("a request is at most {}", super::LARGEST_BODY)
            }
            _ => rejection.body_text(),
        };
        Self(rejection.status(), Mistake::new(message))
    }
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        Mistake::new(rejection.body_text()).into()
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Mistake::new(rejection.body_text()).into()
    }
}
