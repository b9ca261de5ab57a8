//! The client of the store, which the coordinator serves over REST.

use std::{io, time::Duration};

use backon::Retryable;
use bytes::Bytes;
use remuda_client::{
    Client,
    request::{RawRequest, Request, decode_json},
    retry, root_cause, routes,
};
use remuda_common::{
    api::store::{ChunkQuery, OwnerQuery},
    base::{
        error::UserError,
        ids::{IdempotencyKey, UserName},
    },
    job::bundle::{Bundle, Digest, Manifest},
    protocol::agent::ApiEndpoint,
};
use reqwest::StatusCode;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::error::Error;

/// Long enough to send a whole chunk over a very slow line.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// Reads and writes chunks, and retries each request while the store is unavailable.
#[derive(Clone)]
pub struct StoreClient {
    client: Client,
    /// Whose chunks these are, and the upload that holds on to them.
    query: ChunkQuery,
    /// How long one request is retried.
    retry_timeout: Duration,
}

impl StoreClient {
    /// This blocks if it must read the machine's certificates.
    pub fn new(endpoint: ApiEndpoint, retry_timeout: Duration) -> Result<Self, Error> {
        let client = Client::with_read_timeout(endpoint, READ_TIMEOUT)?;
        Ok(Self { client, query: ChunkQuery::default(), retry_timeout })
    }

    /// Uses this user's part of the store. `None` means the caller's own.
    #[must_use]
    pub fn for_user(mut self, user: Option<UserName>) -> Self {
        self.query.user = user;
        self
    }

    /// Has the store keep every chunk that is sent or found until this upload is closed.
    #[must_use]
    pub fn for_upload(mut self, upload: IdempotencyKey) -> Self {
        self.query.upload = Some(upload);
        self
    }

    /// Calls any route with the store's retries. Gives `None` if what it names is not found.
    pub async fn call<T: DeserializeOwned>(&self, request: Request<T>) -> Result<Option<T>, Error> {
        let Some(body) = self.fetch(request).await? else { return Ok(None) };
        Ok(Some(decode_json(&body).map_err(io::Error::other)?))
    }

    /// The body of the response, or `None` for status 404.
    async fn fetch<T>(&self, request: Request<T>) -> Result<Option<Bytes>, Error> {
        let request = request.into_raw()?;
        let deadline = Instant::now() + self.retry_timeout;
        let fetch_once = || self.fetch_once(&request);
        fetch_once
            .retry(retry::exponential(MIN_PAUSE, MAX_PAUSE))
            .when(|error| matches!(error, Error::Unreachable(_)) && Instant::now() < deadline)
            .await
    }

    async fn fetch_once(&self, request: &RawRequest) -> Result<Option<Bytes>, Error> {
        let (status, body) = self.client.exchange(request).await.map_err(|error| {
            let url = &self.client.endpoint().url;
            Error::Unreachable(format!(
                "cannot reach the coordinator at {url}: {}",
                root_cause(&error)
            ))
        })?;
        if status.is_success() {
            return Ok(Some(body));
        }
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let error = self.client.read_error(status, &body);
        if status.is_server_error() && status != StatusCode::INSUFFICIENT_STORAGE {
            return Err(Error::Unreachable(error.message));
        }
        Err(Error::Refused(error))
    }

    /// Whether the store has a chunk. If so, the store keeps the chunk for this upload.
    pub(crate) async fn has_chunk(&self, digest: Digest) -> Result<bool, Error> {
        match self.fetch(routes::has_chunk(digest, &self.query)).await {
            Ok(found) => Ok(found.is_some()),
            // The response to HEAD has no body to give the reason. Sending the chunk gets one that has.
            Err(Error::Refused(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn put_chunk(&self, digest: Digest, content: Bytes) -> Result<(), Error> {
        if self.fetch(routes::put_chunk(digest, &self.query, content)).await?.is_none() {
            let url = &self.client.endpoint().url;
            return Err(UserError::new(format!("{url} has no store")).into());
        }
        Ok(())
    }

    /// Downloads a chunk, and checks it against its digest.
    pub async fn chunk(&self, digest: Digest) -> Result<Bytes, Error> {
        let owner = OwnerQuery { user: self.query.user.clone() };
        match self.fetch(routes::get_chunk(digest, &owner)).await? {
            Some(content) if Digest::of(&content) == digest => Ok(content),
            Some(_) => {
                Err(UserError::new(format!("chunk {digest} is damaged in the store")).into())
            }
            None => Err(UserError::new("the store no longer has these files")
                .hint("they have been deleted, or kept for longer than its retention period")
                .into()),
        }
    }

    /// Downloads the list of a bundle's chunks.
    pub async fn manifest(&self, bundle: Bundle) -> Result<Manifest, Error> {
        Ok(bundle.read_manifest(&self.chunk(bundle.manifest).await?)?)
    }
}
