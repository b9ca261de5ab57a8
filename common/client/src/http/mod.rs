//! Sends REST requests over HTTP, and turns the responses into values and errors.

mod failover;
mod streaming;
#[cfg(test)]
mod tests;

use std::{
    net::IpAddr,
    sync::{Arc, Once},
    time::Duration,
};

use bytes::Bytes;
use remuda_common::{
    auth::users::EXPIRY_WARNING_HEADER,
    base::error::{UserError, excerpt, quoted},
    protocol::agent::ApiEndpoint,
};
use reqwest::{Certificate, ClientBuilder, Response, StatusCode, Upgraded, Url};
use serde::de::DeserializeOwned;

pub use self::streaming::{ResponseBytes, ResponseLines};
use crate::{
    error::{Error, root_cause},
    heads::Heads,
    request::{ByteStream, JsonLines, RawRequest, Request, Upgrade, cannot_encode, decode_json},
};

/// Starts the URL of a coordinator's Unix socket.
pub const SOCKET_SCHEME: &str = "unix:";
/// Even a quiet stream from the coordinator sends something every few seconds.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than [`CONNECT_TIMEOUT`], because there is another head to try.
const CONNECT_TIMEOUT_WITH_HEADS: Duration = Duration::from_secs(3);

/// A client of one cluster's REST. Clones share their connections and their list of heads.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// As it was given. [`Self::current_endpoint`] has the heads that have been learned since.
    endpoint: ApiEndpoint,
    heads: Arc<Heads>,
    show_expiry_warning: Option<fn(&str)>,
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn tls_error(error: reqwest::Error) -> UserError {
    UserError::new(format!("cannot set up TLS: {}", root_cause(&error)))
}

/// Chooses a socket, TLS or plain HTTP by the endpoint's URL, and whom to trust.
fn with_transport(
    builder: ClientBuilder,
    endpoint: &ApiEndpoint,
) -> Result<ClientBuilder, UserError> {
    if let Some(socket) = endpoint.url.strip_prefix(SOCKET_SCHEME) {
        return Ok(builder.unix_socket(socket).tls_certs_only([]));
    }
    match Url::parse(&endpoint.url) {
        Ok(url) if url.scheme() == "https" => {
            let Some(pem) = &endpoint.authority else { return Ok(builder) };
            let authority = Certificate::from_pem_bundle(pem.as_bytes()).map_err(tls_error)?;
            Ok(builder.tls_certs_only(authority))
        }
        Ok(url) if url.scheme() == "http" && is_loopback(&url) => Ok(builder.tls_certs_only([])),
        _ => {
            let message = format!("{} is not the URL of a coordinator", quoted(&endpoint.url));
            Err(UserError::new(message)
                .hint("write `https://HOST:PORT`; `http` is only for loopback"))
        }
    }
}

impl Client {
    /// This blocks if it must read the machine's certificates, as do the other constructors.
    pub fn new(endpoint: ApiEndpoint) -> Result<Self, UserError> {
        Self::with_read_timeout(endpoint, READ_TIMEOUT)
    }

    /// A client that uses the endpoint's `url` alone, and never fails over.
    pub fn for_one_head(endpoint: ApiEndpoint) -> Result<Self, UserError> {
        let heads = Arc::new(Heads::fixed(&endpoint));
        Ok(Self { heads, ..Self::new(endpoint)? })
    }

    /// A client for requests during which the coordinator may be silent for unusually long.
    pub fn with_read_timeout(endpoint: ApiEndpoint, timeout: Duration) -> Result<Self, UserError> {
        Self::build(endpoint, reqwest::Client::builder().read_timeout(timeout))
    }

    /// A client for a server whose authority is not known yet. It accepts any certificate, and so
    /// sends no token.
    pub(crate) fn untrusted(url: &str) -> Result<Self, UserError> {
        let builder = reqwest::Client::builder()
            .read_timeout(READ_TIMEOUT)
            .tls_danger_accept_invalid_certs(true);
        Self::build(ApiEndpoint::new(url.to_owned(), None, None), builder)
    }

    fn build(mut endpoint: ApiEndpoint, builder: ClientBuilder) -> Result<Self, UserError> {
        endpoint.url = endpoint.url.trim().trim_end_matches('/').to_owned();
        if let Some(url) = endpoint.heads.iter().find(|url| !url.starts_with("https://")) {
            return Err(UserError::new(format!("{} is not the URL of a head", quoted(url)))
                .hint("write `https://HOST:PORT`"));
        }
        let connect_timeout =
            if endpoint.heads.is_empty() { CONNECT_TIMEOUT } else { CONNECT_TIMEOUT_WITH_HEADS };
        // A site's web proxy cannot reach the cluster, and should not see the token.
        let builder = builder.no_proxy().connect_timeout(connect_timeout);
        let http = with_transport(builder, &endpoint)?.build().map_err(tls_error)?;
        let heads = Arc::new(Heads::new(&endpoint));
        Ok(Self { http, heads, endpoint, show_expiry_warning: None })
    }

    /// Has `show` called, at most once in this process, with the coordinator's warning that the
    /// token will soon expire.
    #[must_use]
    pub fn with_expiry_warning(self, show: fn(&str)) -> Self {
        Self { show_expiry_warning: Some(show), ..self }
    }

    fn warn_of_expiry(&self, response: &Response) {
        static WARNED: Once = Once::new();
        if let Some(show) = self.show_expiry_warning
            && let Some(warning) = response.headers().get(EXPIRY_WARNING_HEADER)
        {
            WARNED.call_once(|| show(&excerpt(&String::from_utf8_lossy(warning.as_bytes()), 400)));
        }
    }

    /// Has `save` called whenever the heads change, or the order in which to try them, or their authority.
    pub fn on_heads_changed(&self, save: impl Fn(&ApiEndpoint) + Send + Sync + 'static) {
        self.heads.on_change(Box::new(save));
    }

    /// The endpoint that the client was made for.
    pub fn endpoint(&self) -> &ApiEndpoint {
        &self.endpoint
    }

    /// The endpoint, with the heads and the authority that responses have named since the client was made.
    pub fn current_endpoint(&self) -> ApiEndpoint {
        self.heads.endpoint()
    }

    /// The URL of the head that gets the next request.
    pub fn url(&self) -> String {
        self.heads.first()
    }

    /// Sends a request, and reads its response as JSON.
    pub async fn call<T: DeserializeOwned>(&self, request: Request<T>) -> Result<T, Error> {
        let response = self.checked_response(request, None).await?;
        let body = response.bytes().await.map_err(|error| self.transport_error(error))?;
        self.decode(&body)
    }

    /// Sends a request whose response has no body, or none that the caller needs.
    pub async fn send<T>(&self, request: Request<T>) -> Result<(), Error> {
        self.checked_response(request, None).await?;
        Ok(())
    }

    /// Sends a request, and gives its response's body as it arrives.
    pub async fn stream(&self, request: Request<ByteStream>) -> Result<ResponseBytes<'_>, Error> {
        Ok(ResponseBytes::new(self, self.checked_response(request, None).await?))
    }

    /// Sends a request, and gives each line of its response as it arrives.
    pub async fn stream_lines<T>(
        &self,
        request: Request<JsonLines<T>>,
    ) -> Result<ResponseLines<'_, T>, Error> {
        let bytes = ResponseBytes::new(self, self.checked_response(request, None).await?);
        Ok(ResponseLines::new(bytes))
    }

    /// Sends a request, and switches its connection to another protocol.
    pub async fn upgrade(
        &self,
        request: Request<Upgrade>,
        protocol: &str,
    ) -> Result<Upgraded, Error> {
        let response = self.checked_response(request, Some(protocol)).await?;
        response.upgrade().await.map_err(|error| self.transport_error(error))
    }

    /// Sends a request for a caller that interprets statuses itself, and gives the status and the body.
    pub async fn exchange(&self, request: &RawRequest) -> reqwest::Result<(StatusCode, Bytes)> {
        let response = self.execute(request, None).await?;
        let status = response.status();
        Ok((status, response.bytes().await?))
    }

    /// Reads the body of an error response, even if a proxy wrote it and it is not JSON.
    pub fn read_error(&self, status: StatusCode, body: &[u8]) -> UserError {
        serde_json::from_slice(body).unwrap_or_else(|_| {
            let text = excerpt(&String::from_utf8_lossy(body), 200);
            UserError::new(format!("{} answered {status}: {text}", self.endpoint.url))
        })
    }

    /// Sends a request, and turns an error status into an error.
    async fn checked_response<T>(
        &self,
        request: Request<T>,
        upgrade: Option<&str>,
    ) -> Result<Response, Error> {
        let request = request.into_raw().map_err(Error::Refused)?;
        let response =
            self.execute(&request, upgrade).await.map_err(|error| self.transport_error(error))?;
        self.warn_of_expiry(&response);
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| self.transport_error(error))?;
        Err(Error::from_response(status, self.read_error(status, &body)))
    }

    fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, Error> {
        decode_json(body).map_err(|error| {
            let url = &self.endpoint.url;
            Error::Failed(UserError::new(format!("cannot read the answer of {url}: {error}")))
        })
    }

    fn transport_error(&self, error: reqwest::Error) -> Error {
        let cause = root_cause(&error);
        if error.is_builder() {
            return Error::Refused(cannot_encode(cause));
        }
        let has_other_heads = self.heads.count() > 1;
        let url = match error.url() {
            Some(url) if has_other_heads => url.origin().ascii_serialization(),
            _ => self.url(),
        };
        if !error.is_connect() {
            let message = format!("the connection to {url} broke: {cause}");
            return Error::Interrupted(UserError::new(message));
        }
        let message = if has_other_heads {
            format!("cannot reach any head; the last was {url}: {cause}")
        } else {
            let advice = if url.starts_with("http:") { "; is `remuda dev` running?" } else { "" };
            format!("cannot reach the coordinator at {url}: {cause}{advice}")
        };
        Error::Unreachable(UserError::new(message))
    }
}
