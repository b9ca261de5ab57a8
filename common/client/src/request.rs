//! A REST request that is ready to send, and knows the type of its response.
//!
//! Nothing here depends on a transport: the client sends requests over HTTP, and the portal hands
//! them to the coordinator's router in the same process.

use std::{fmt::Display, marker::PhantomData, time::Duration};

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use remuda_common::base::error::{UserError, quoted};
use reqwest::Method;
use serde::{Serialize, de::DeserializeOwned};

/// The start of every route's path.
pub const API_PREFIX: &str = "/api/v1";
/// The header that carries [`RawRequest::idempotency_key`].
pub const IDEMPOTENCY_HEADER: &str = "idempotency-key";

/// What is escaped in a path parameter. The punctuation of names stays readable in the audit log.
const ESCAPED_IN_PATH: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b':').remove(b'@');

/// The response type of a route that answers with a status alone.
pub enum NoContent {}

/// The response type of a route whose body is bytes, which may go on for a long time.
pub enum ByteStream {}

/// The response type of a route whose body is one `T` in JSON on each line.
pub struct JsonLines<T>(PhantomData<T>);

/// The response type of a route that switches its connection to another protocol.
pub enum Upgrade {}

/// A request whose response is a `T`: a value in JSON, or one of the marker types of this module.
///
/// The functions in [`crate::routes`] make these. If an argument cannot be encoded, the error is
/// reported when the request is sent.
#[must_use = "a request does nothing until it is sent"]
pub struct Request<T> {
    raw: Result<RawRequest, UserError>,
    response: PhantomData<fn() -> T>,
}

/// The parts of a request that a transport sends.
#[derive(Clone)]
pub struct RawRequest {
    pub method: Method,
    /// The path from [`API_PREFIX`] on, and the query if there is one.
    pub path_and_query: String,
    pub body: Option<Body>,
    /// The coordinator acts only once on requests that have the same key.
    pub idempotency_key: Option<String>,
    /// A limit on the whole exchange with one head.
    pub timeout: Option<Duration>,
}

/// The encoded body of a request.
#[derive(Clone)]
pub struct Body {
    pub content_type: &'static str,
    pub bytes: Bytes,
}

impl<T> Request<T> {
    pub(crate) fn new(raw: Result<RawRequest, UserError>) -> Self {
        Self { raw, response: PhantomData }
    }

    /// Makes it safe to repeat a request that creates a job.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        if let Ok(raw) = &mut self.raw {
            raw.idempotency_key = Some(key.into());
        }
        self
    }

    /// Limits how long the whole exchange with one head may take.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        if let Ok(raw) = &mut self.raw {
            raw.timeout = Some(timeout);
        }
        self
    }

    /// The parts to send, or the reason why the route's arguments could not be encoded.
    pub fn into_raw(self) -> Result<RawRequest, UserError> {
        self.raw
    }
}

impl<T> Clone for Request<T> {
    fn clone(&self) -> Self {
        Self::new(self.raw.clone())
    }
}

/// Reads the JSON body of a successful response. An empty body, as with status 204, reads as `null`.
pub fn decode_json<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(if body.is_empty() { b"null" } else { body })
}

pub(crate) fn cannot_encode(cause: impl Display) -> UserError {
    UserError::new(format!("cannot make the request: {cause}"))
}

impl RawRequest {
    /// Fills each `{name}` in `route` with the parameter of that name.
    pub(crate) fn new(
        method: Method,
        route: &str,
        parameters: &[(&str, &dyn Display)],
    ) -> Result<Self, UserError> {
        let mut path = format!("{API_PREFIX}{route}");
        for (name, value) in parameters {
            let value = value.to_string();
            // A URL parser drops or resolves these segments even if they are escaped, which would
            // send the request to another route.
            if matches!(value.as_str(), "" | "." | "..") {
                return Err(cannot_encode(format_args!(
                    "{} is not a valid {name}",
                    quoted(&value)
                )));
            }
            let escaped = utf8_percent_encode(&value, ESCAPED_IN_PATH).to_string();
            path = path.replace(&format!("{{{name}}}"), &escaped);
        }
        Ok(Self { method, path_and_query: path, body: None, idempotency_key: None, timeout: None })
    }

    pub(crate) fn with_query<Q: Serialize>(mut self, query: &Q) -> Result<Self, UserError> {
        let query = serde_urlencoded::to_string(query).map_err(cannot_encode)?;
        if !query.is_empty() {
            self.path_and_query = format!("{}?{query}", self.path_and_query);
        }
        Ok(self)
    }

    pub(crate) fn with_json<B: Serialize + ?Sized>(self, body: &B) -> Result<Self, UserError> {
        let json = serde_json::to_vec(body).map_err(cannot_encode)?;
        Ok(self.with_body("application/json", json))
    }

    pub(crate) fn with_body(mut self, content_type: &'static str, bytes: impl Into<Bytes>) -> Self {
        self.body = Some(Body { content_type, bytes: bytes.into() });
        self
    }
}
