//! Gets a request to a head that can answer it. A request is sent again only where that cannot
//! make it take effect twice.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use remuda_common::{
    auth::token::certificate_pin,
    protocol::{
        enrollment::AUTHORITY_HEADER,
        heads::{HEADS_HEADER, NO_LEADER_HEADER},
    },
};
use reqwest::{
    Response,
    header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, UPGRADE},
};
use tokio::time::Instant;

use super::{Client, SOCKET_SCHEME};
use crate::request::{IDEMPOTENCY_HEADER, RawRequest};

/// How long a request goes round the heads while they say that they have no leader.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a request is repeated while its user is over the rate limit.
const RATE_LIMIT_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause that the coordinator asks for in `Retry-After`.
const RATE_LIMIT_PAUSE: Duration = Duration::from_secs(1);

/// Why one round of the heads brought no final response.
enum Setback {
    RateLimited(Box<Response>),
    Transport(reqwest::Error),
}

impl Client {
    /// Sends a request, and gives the final response whatever its status.
    pub(super) async fn execute(
        &self,
        request: &RawRequest,
        upgrade: Option<&str>,
    ) -> reqwest::Result<Response> {
        let deadline = Instant::now() + RATE_LIMIT_TIMEOUT;
        let send = || async move {
            let response =
                self.try_each_head(request, upgrade).await.map_err(Setback::Transport)?;
            if response.headers().contains_key(RETRY_AFTER) {
                return Err(Setback::RateLimited(Box::new(response)));
            }
            Ok(response)
        };
        let pauses =
            ConstantBuilder::new().with_delay(RATE_LIMIT_PAUSE).with_jitter().without_max_times();
        let outcome = send
            .retry(pauses)
            .when(|setback| matches!(setback, Setback::RateLimited(_)) && Instant::now() < deadline)
            .await;
        match outcome {
            Ok(response) => Ok(response),
            Err(Setback::RateLimited(response)) => Ok(*response),
            Err(Setback::Transport(error)) => Err(error),
        }
    }

    /// Tries each head once, and goes round again while they say that they are electing a leader.
    /// This needs no pauses, because a head waits for a leader for a while before it says so.
    async fn try_each_head(
        &self,
        request: &RawRequest,
        upgrade: Option<&str>,
    ) -> reqwest::Result<Response> {
        let deadline = Instant::now() + ELECTION_TIMEOUT;
        let mut tries_left = self.heads.count();
        let mut no_leader_response = None;
        loop {
            let http_request = self.for_first_head(request, upgrade)?;
            let url = http_request.url().clone();
            let failure = match self.http.execute(http_request).await {
                Ok(response) => {
                    self.learn_heads(&response);
                    self.learn_authority(&response);
                    if !response.headers().contains_key(NO_LEADER_HEADER) {
                        return Ok(response);
                    }
                    if Instant::now() < deadline && self.heads.count() > 1 {
                        // This try, and then a whole new round.
                        tries_left = 1 + self.heads.count();
                    }
                    Ok(response)
                }
                // "No leader" from one head explains more than the fact that another is down.
                Err(error) if error.is_connect() || request.method.is_safe() => {
                    no_leader_response.take().ok_or(error)
                }
                // The head may have acted on the request.
                Err(error) => {
                    self.heads.move_to_back(&url);
                    return Err(error);
                }
            };
            self.heads.move_to_back(&url);
            tries_left -= 1;
            if tries_left == 0 {
                return failure;
            }
            no_leader_response = failure.ok();
        }
    }

    fn uses_socket(&self) -> bool {
        self.endpoint.url.starts_with(SOCKET_SCHEME)
    }

    /// Addresses a request to the head that is first in line.
    fn for_first_head(
        &self,
        request: &RawRequest,
        upgrade: Option<&str>,
    ) -> reqwest::Result<reqwest::Request> {
        let origin = if self.uses_socket() { "http://localhost".to_owned() } else { self.url() };
        let url = format!("{origin}{}", request.path_and_query);
        let mut builder = self.http.request(request.method.clone(), url);
        if let Some(token) = &self.endpoint.token {
            builder = builder.bearer_auth(token.0.trim());
        }
        if let Some(authority) = &self.endpoint.authority {
            builder = builder.header(AUTHORITY_HEADER, certificate_pin(authority).to_string());
        }
        if let Some(body) = &request.body {
            builder = builder.header(CONTENT_TYPE, body.content_type).body(body.bytes.clone());
        }
        if let Some(key) = &request.idempotency_key {
            builder = builder.header(IDEMPOTENCY_HEADER, key);
        }
        if let Some(timeout) = request.timeout {
            builder = builder.timeout(timeout);
        }
        if let Some(protocol) = upgrade {
            builder = builder.header(CONNECTION, "upgrade").header(UPGRADE, protocol);
        }
        builder.build()
    }

    /// Only a server that the client's authority vouches for may name that authority's successor.
    fn learn_authority(&self, response: &Response) {
        if self.endpoint.authority.is_some()
            && let Some(header) = response.headers().get(AUTHORITY_HEADER)
            && let Ok(pem) = serde_json::from_slice::<String>(header.as_bytes())
            && crate::bus::roots(&pem).is_ok()
        {
            self.heads.learn_authority(pem);
        }
    }

    /// A client of a socket has no token, so the heads' own addresses are of no use to it.
    fn learn_heads(&self, response: &Response) {
        if !self.uses_socket()
            && let Some(header) = response.headers().get(HEADS_HEADER)
            && let Ok(urls) = header.to_str()
        {
            self.heads.learn(urls);
        }
    }
}
