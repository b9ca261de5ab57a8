//! Calls the coordinator's REST.

use std::{sync::Arc, time::Duration};

use remuda_common::{
    base::error::{UserError, excerpt, quoted},
    protocol::{
        agent::ApiEndpoint,
        heads::{HEADS_HEADER, NO_LEADER_HEADER},
    },
};
use reqwest::{
    Certificate, Client, Method, RequestBuilder, Response, StatusCode, Upgraded, Url,
    header::{CONNECTION, RETRY_AFTER, UPGRADE},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::heads::Heads;

const API: &str = "/api/v1/";
pub const SOCKET_SCHEME: &str = "unix:";
/// The coordinator's streams say something every few seconds.
const SILENCE: Duration = Duration::from_secs(30);
const LEADER_WITHIN: Duration = Duration::from_secs(20);
/// For so long, a request that is over its user's rate is sent again.
const THROTTLED_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    UserError(UserError),
    /// The credential is not one that the cluster knows.
    #[error("{0}")]
    Unknown(UserError),
    #[error("{0}")]
    Failed(UserError),
    /// What was asked for has gone with a lost node.
    #[error("{0}")]
    Gone(UserError),
    /// The request was never sent.
    #[error("{0}")]
    Unreachable(String),
    /// The request may or may not have had its effect.
    #[error("{0}")]
    Interrupted(String),
}

impl Error {
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Interrupted(_))
    }
}

pub fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    error.to_string()
}

#[derive(Clone)]
pub struct Endpoint {
    http: Client,
    pub link: ApiEndpoint,
    heads: Arc<Heads>,
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

impl Endpoint {
    pub fn new(link: ApiEndpoint) -> Result<Self, UserError> {
        Self::with_patience(link, SILENCE)
    }

    /// For `url` and no other head, whatever it hears of them.
    pub fn alone(link: ApiEndpoint) -> Result<Self, UserError> {
        let heads = Heads::only(&link).into();
        Ok(Self { heads, ..Self::new(link)? })
    }

    pub fn with_patience(link: ApiEndpoint, silence: Duration) -> Result<Self, UserError> {
        Self::build(link, Client::builder().read_timeout(silence))
    }

    /// For a server that has yet to show its authority. It gets no token.
    pub(crate) fn untrusted(url: &str) -> Result<Self, UserError> {
        let link = ApiEndpoint::to(url.to_owned(), None, None);
        Self::build(
            link,
            Client::builder().read_timeout(SILENCE).tls_danger_accept_invalid_certs(true),
        )
    }

    fn build(mut link: ApiEndpoint, builder: reqwest::ClientBuilder) -> Result<Self, UserError> {
        link.url = link.url.trim().trim_end_matches('/').to_owned();
        if let Some(odd) = link.heads.iter().find(|url| !url.starts_with("https://")) {
            return Err(UserError::new(format!("{} is not the URL of a head", quoted(odd)))
                .hint("write `https://HOST:PORT`"));
        }
        let patience = Duration::from_secs(if link.heads.is_empty() { 10 } else { 3 });
        // A site's web proxy cannot reach the cluster, and should not see the token.
        let builder = builder.no_proxy().connect_timeout(patience);
        let unusable = |error: reqwest::Error| {
            UserError::new(format!("cannot set up TLS: {}", root_cause(&error)))
        };
        let builder = match (link.url.strip_prefix(SOCKET_SCHEME), Url::parse(&link.url)) {
            (Some(socket), _) => builder.unix_socket(socket).tls_certs_only([]),
            (_, Ok(url)) if url.scheme() == "https" => match &link.authority {
                Some(pem) => builder.tls_certs_only(
                    Certificate::from_pem_bundle(pem.as_bytes()).map_err(unusable)?,
                ),
                None => builder,
            },
            (_, Ok(url)) if url.scheme() == "http" && is_loopback(&url) => {
                builder.tls_certs_only([])
            }
            _ => {
                return Err(UserError::new(format!(
                    "{} is not the URL of a coordinator",
                    quoted(&link.url)
                ))
                .hint("write `https://HOST:PORT`; `http` is only for loopback"));
            }
        };
        Ok(Self { http: builder.build().map_err(unusable)?, heads: Heads::of(&link).into(), link })
    }

    /// It is called when the heads have changed, or the order in which to try them.
    pub fn remember_with(&self, remember: impl Fn(&ApiEndpoint) + Send + Sync + 'static) {
        self.heads.remember_with(Box::new(remember));
    }

    /// With the heads that it has heard of.
    pub fn current_link(&self) -> ApiEndpoint {
        self.heads.link()
    }

    /// Where the next request goes.
    pub fn url(&self) -> String {
        self.heads.first()
    }

    fn is_local(&self) -> bool {
        self.link.url.starts_with(SOCKET_SCHEME)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let base = if self.is_local() { "http://localhost".to_owned() } else { self.url() };
        let request = self.http.request(method, format!("{base}{API}{path}"));
        let token = &self.link.token;
        token.iter().fold(request, |request, token| request.bearer_auth(token.0.trim()))
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    pub async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Error> {
        let body = self.send(request).await?.bytes().await.map_err(|error| self.broken(error))?;
        self.decode(&body)
    }

    pub fn decode<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(body).map_err(|error| {
            Error::Failed(UserError::new(format!(
                "cannot read the answer of {}: {error}",
                self.link.url
            )))
        })
    }

    /// It goes on to the next head wherever that cannot do a thing twice, and round again while they
    /// say that they are choosing a leader.
    async fn try_each_head(&self, request: RequestBuilder) -> reqwest::Result<Response> {
        let mut request = request.build()?;
        let mut heads_left = self.heads.count();
        let give_up_at = Instant::now() + LEADER_WITHIN;
        let mut leaderless = None;
        loop {
            let again = request.try_clone();
            let url = request.url().clone();
            let only_reads = request.method().is_safe();
            let failure = match self.http.execute(request).await {
                Ok(response) => {
                    let listed = response.headers().get(HEADS_HEADER).filter(|_| !self.is_local());
                    for it in listed.and_then(|it| it.to_str().ok()).iter() {
                        self.heads.learn(it);
                    }
                    if !response.headers().contains_key(NO_LEADER_HEADER) {
                        return Ok(response);
                    }
                    if Instant::now() < give_up_at && self.heads.count() > 1 {
                        heads_left = self.heads.count() + 1;
                    }
                    Ok(response)
                }
                Err(error) if error.is_connect() || only_reads => Err(error),
                Err(error) => {
                    self.heads.put_last(&url);
                    return Err(error);
                }
            };
            self.heads.put_last(&url);
            heads_left -= 1;
            // What a head has said tells more than that another is down.
            let failure = failure.or_else(|error| leaderless.take().ok_or(error));
            let path = url.as_str().split_once(API).map_or("", |(_, path)| path);
            let next = Url::parse(&format!("{}{API}{path}", self.url())).ok();
            let Some((again, next)) = again.zip(next).filter(|_| heads_left > 0) else {
                return failure;
            };
            request = again;
            leaderless = failure.ok();
            *request.url_mut() = next;
        }
    }

    /// Whatever its status.
    pub async fn exchange(&self, mut request: RequestBuilder) -> reqwest::Result<Response> {
        let give_up_at = Instant::now() + THROTTLED_FOR;
        loop {
            let again = request.try_clone().filter(|_| Instant::now() < give_up_at);
            let response = self.try_each_head(request).await?;
            match again.filter(|_| response.headers().contains_key(RETRY_AFTER)) {
                Some(again) => request = again,
                None => return Ok(response),
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = self.exchange(request).await.map_err(|error| self.broken(error))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let mistake =
            self.refusal(status, &response.bytes().await.map_err(|error| self.broken(error))?);
        Err(match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::BAD_GATEWAY => {
                Error::Interrupted(mistake.message)
            }
            StatusCode::UNAUTHORIZED => Error::Unknown(mistake),
            StatusCode::GONE => Error::Gone(mistake),
            _ if status.is_client_error() => Error::UserError(mistake),
            _ => Error::Failed(mistake),
        })
    }

    /// Turns the request's connection over to another protocol.
    pub async fn upgrade(
        &self,
        request: RequestBuilder,
        protocol: &str,
    ) -> Result<Upgraded, Error> {
        let request = request.header(CONNECTION, "upgrade").header(UPGRADE, protocol);
        self.send(request).await?.upgrade().await.map_err(|error| self.broken(error))
    }

    pub fn refusal(&self, status: StatusCode, body: &[u8]) -> UserError {
        serde_json::from_slice(body).unwrap_or_else(|_| {
            let said = excerpt(&String::from_utf8_lossy(body), 200);
            UserError::new(format!("{} answered {status}: {said}", self.link.url))
        })
    }

    pub fn broken(&self, error: reqwest::Error) -> Error {
        let at = error
            .url()
            .filter(|_| self.heads.count() > 1)
            .map(|url| url.origin().ascii_serialization());
        let url = at.unwrap_or_else(|| self.url());
        let cause = root_cause(&error);
        match () {
            () if error.is_builder() => {
                Error::UserError(UserError::new(format!("cannot make the request: {cause}")))
            }
            () if error.is_connect() && self.heads.count() > 1 => {
                Error::Unreachable(format!("cannot reach any head; the last was {url}: {cause}"))
            }
            () if error.is_connect() => {
                let advice =
                    if url.starts_with("http:") { "; is `remuda dev` running?" } else { "" };
                Error::Unreachable(format!(
                    "cannot reach the coordinator at {url}: {cause}{advice}"
                ))
            }
            () => Error::Interrupted(format!("the connection to {url} broke: {cause}")),
        }
    }
}
