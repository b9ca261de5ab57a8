//! Calls the coordinator's REST.

use std::time::Duration;

use remuda_bundles::Remote;
use remuda_common::{
    control::Link,
    ids::UserName,
    mistake::{Mistake, excerpt, quoted},
    secrets::Secret,
};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;

use crate::login::Login;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Mistake(Mistake),
    #[error("{0}")]
    Failed(Mistake),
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

/// A transfer outlasts a restart of the coordinator.
const STORE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    pub login: Login,
}

impl Client {
    pub fn from_login() -> anyhow::Result<Self> {
        Self::new(Login::find()?)
    }

    pub fn new(mut login: Login) -> anyhow::Result<Self> {
        if !Url::parse(&login.url).is_ok_and(|url| url.scheme() == "http") {
            let fault = format!("{} is not the URL of a coordinator", quoted(&login.url));
            return Err(Mistake::new(fault).hint("write `http://HOST:PORT`").into());
        }
        login.url.truncate(login.url.trim_end_matches('/').len());
        Ok(Self { http: remuda_bundles::cluster_client()?, login })
    }

    /// The store, for this user or for the one that an admin names.
    pub fn store(&self, user: Option<&UserName>) -> anyhow::Result<Remote> {
        let link =
            Link { url: self.login.url.clone(), token: Secret(self.login.token.trim().to_owned()) };
        let mut remote = Remote::new(link, STORE_PATIENCE)?;
        remote.query.extend(user.map(|user| ("user", user.to_string())));
        Ok(remote)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}/api/v1/{path}", self.login.url);
        self.http.request(method, url).bearer_auth(self.login.token.trim())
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
            Error::Failed(Mistake::new(format!(
                "cannot read the answer of {}: {error}",
                self.login.url
            )))
        })
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        let response = request.send().await.map_err(|error| self.broken(error))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.text().await.map_err(|error| self.broken(error))?;
        let mistake = serde_json::from_str(&body).unwrap_or_else(|_| {
            Mistake::new(format!("{} answered {status}: {}", self.login.url, excerpt(&body, 200)))
        });
        Err(match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::BAD_GATEWAY => {
                Error::Interrupted(mistake.message)
            }
            _ if status.is_client_error() && status != StatusCode::GONE => Error::Mistake(mistake),
            _ => Error::Failed(mistake),
        })
    }

    pub fn broken(&self, error: reqwest::Error) -> Error {
        let (url, unsent, malformed) = (&self.login.url, error.is_connect(), error.is_builder());
        let cause = anyhow::Error::from(error).root_cause().to_string();
        match () {
            () if malformed => {
                Error::Mistake(Mistake::new(format!("cannot make the request: {cause}")))
            }
            () if unsent => {
                Error::Unreachable(format!("cannot reach the coordinator at {url}: {cause}"))
            }
            () => Error::Interrupted(format!("the connection to {url} broke: {cause}")),
        }
    }
}
