//! The store, as the coordinator's HTTP offers it.

use std::time::Duration;

use bytes::Bytes;
use remuda_client::{Endpoint, root_cause};
use remuda_common::{
    base::error::UserError,
    job::bundle::{Bundle, Digest, Manifest},
    protocol::agent::ApiEndpoint,
};
use reqwest::{Method, RequestBuilder, StatusCode};
use tokio::time::{Instant, sleep};

use crate::Error;

const MAX_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Remote {
    pub endpoint: Endpoint,
    /// For every request about chunks.
    pub query: Vec<(&'static str, String)>,
    /// How long the store may be away.
    patience: Duration,
}

impl Remote {
    /// This blocks where it must read the machine's certificates.
    pub fn new(link: ApiEndpoint, patience: Duration) -> Result<Self, Error> {
        // This covers the sending of a whole chunk, over however slow a line.
        let endpoint = Endpoint::with_patience(link, Duration::from_secs(300))?;
        Ok(Self { endpoint, query: Vec::new(), patience })
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.endpoint.request(method, path)
    }

    /// None for what is not there. It tries again while the store is away.
    pub async fn call(&self, request: impl Fn() -> RequestBuilder) -> Result<Option<Bytes>, Error> {
        let start = Instant::now();
        let url = &self.endpoint.link.url;
        loop {
            let exchange = async {
                let response = self.endpoint.exchange(request()).await?;
                Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
            };
            let trouble = match exchange.await {
                Ok((status, body)) if status.is_success() => return Ok(Some(body)),
                Ok((StatusCode::NOT_FOUND, _)) => return Ok(None),
                Ok((status, body)) => {
                    let mistake = self.endpoint.refusal(status, &body);
                    if !status.is_server_error() || status == StatusCode::INSUFFICIENT_STORAGE {
                        return Err(mistake.into());
                    }
                    mistake.message
                }
                Err(error) => {
                    format!("cannot reach the coordinator at {url}: {}", root_cause(&error))
                }
            };
            if start.elapsed() >= self.patience {
                return Err(Error::Unreachable(trouble));
            }
            sleep((start.elapsed() / 4).clamp(Duration::from_millis(100), MAX_PAUSE)).await;
        }
    }

    fn about(&self, method: Method, chunk: Digest) -> RequestBuilder {
        self.request(method, &format!("store/chunks/{chunk}")).query(&self.query)
    }

    /// If it has, it keeps the chunk for this upload.
    pub(crate) async fn has(&self, chunk: Digest) -> Result<bool, Error> {
        match self.call(|| self.about(Method::HEAD, chunk)).await {
            // The answer has no body to say why. Sending the chunk gets one that has.
            Err(Error::Refused(_)) => Ok(false),
            found => Ok(found?.is_some()),
        }
    }

    pub(crate) async fn put(&self, chunk: Digest, content: Bytes) -> Result<(), Error> {
        let stored = self.call(|| self.about(Method::PUT, chunk).body(content.clone())).await?;
        stored.map(drop).ok_or_else(|| {
            UserError::new(format!("{} has no store", self.endpoint.link.url)).into()
        })
    }

    pub async fn chunk(&self, chunk: Digest) -> Result<Bytes, Error> {
        match self.call(|| self.about(Method::GET, chunk)).await? {
            Some(content) if Digest::of(&content) == chunk => Ok(content),
            Some(_) => Err(UserError::new(format!("chunk {chunk} is damaged in the store")).into()),
            None => Err(UserError::new("the store no longer has these files")
                .hint("they have been deleted, or kept for longer than its retention period")
                .into()),
        }
    }

    pub async fn manifest(&self, bundle: Bundle) -> Result<Manifest, Error> {
        Ok(bundle.read_manifest(&self.chunk(bundle.manifest).await?)?)
    }
}
