//! Calls REST inside this process, so that REST's permissions, limits and audit log all apply.

use anyhow::Context;
use axum::{
    body::{Body, to_bytes},
    http::{
        self,
        header::{AUTHORIZATION, CONTENT_TYPE},
        request::Parts,
    },
    response::Response,
};
use remuda_client::request::{ByteStream, IDEMPOTENCY_HEADER, RawRequest, Request, decode_json};
use remuda_common::base::{error::UserError, secrets::Secret};
use remuda_coordinator::portal_backend::{ApiError, Backend, RestConnection};
use serde::de::DeserializeOwned;

pub type ApiResult<T> = Result<T, ApiError>;

/// Sends the requests that [`remuda_client::routes`] makes, with one visitor's token.
#[derive(Clone)]
pub struct RestClient {
    connection: RestConnection,
    /// Sent even if it is empty. Without the header, REST would take a browser that comes through
    /// the head's socket for the local user who opened that socket.
    token: Secret,
}

async fn decode<T: DeserializeOwned>(response: Response) -> ApiResult<T> {
    let body = to_bytes(response.into_body(), usize::MAX).await.context("an answer broke off")?;
    Ok(decode_json(&body).context("cannot read an answer")?)
}

impl RestClient {
    /// Makes a client whose calls count as coming from the sender of `browser_request`.
    pub fn new(backend: &Backend, browser_request: &Parts, token: Secret) -> Self {
        Self { connection: backend.rest_connection(browser_request), token }
    }

    async fn send(&self, raw: RawRequest) -> ApiResult<Response> {
        let mut builder = http::Request::builder()
            .method(raw.method)
            .uri(raw.path_and_query)
            .header(AUTHORIZATION, format!("Bearer {}", self.token.0));
        if let Some(key) = raw.idempotency_key {
            builder = builder.header(IDEMPOTENCY_HEADER, key);
        }
        let request = match raw.body {
            Some(body) => builder.header(CONTENT_TYPE, body.content_type).body(body.bytes.into()),
            None => builder.body(Body::empty()),
        };
        let request = request
            .map_err(|_| UserError::new("that has characters which no token or name has"))?;
        self.connection.call(request).await
    }

    /// Sends a request, and returns the value that it answers with.
    pub async fn call<T: DeserializeOwned>(&self, request: Request<T>) -> ApiResult<T> {
        decode(self.send(request.into_raw()?).await?).await
    }

    /// Like [`call`](Self::call), but the same body with the same `key` has no further effect.
    pub async fn call_once<T: DeserializeOwned>(
        &self,
        request: Request<T>,
        key: &str,
    ) -> ApiResult<T> {
        let mut raw = request.into_raw()?;
        // A visitor may go back, edit the form and send it again. That is another request.
        let checksum = raw.body.as_ref().map_or(0, |body| crc32fast::hash(&body.bytes));
        raw.idempotency_key = Some(format!("{key}-{checksum:x}"));
        decode(self.send(raw).await?).await
    }

    /// Sends a request, and ignores the body of a successful response.
    pub async fn execute<T>(&self, request: Request<T>) -> ApiResult<()> {
        self.send(request.into_raw()?).await?;
        Ok(())
    }

    pub async fn stream(&self, request: Request<ByteStream>) -> ApiResult<Body> {
        Ok(self.send(request.into_raw()?).await?.into_body())
    }
}
