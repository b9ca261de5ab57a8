//! Chunks as objects in an S3 bucket, under `CLUSTER/USER/NAME`.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use remuda_common::base::{
    error::excerpt,
    ids::{ClusterId, UserName},
};
use reqwest::{Client, RequestBuilder, StatusCode};
use rusty_s3::{Bucket, S3Action, actions::ListObjectsV2};

use super::{
    backend::{CopyName, ListedCopy},
    s3_credentials::Provider,
};
use crate::config::s3::S3Config;

const SIGNATURE_LIFETIME: Duration = Duration::from_secs(900);

pub(super) struct S3 {
    http: Client,
    bucket: Bucket,
    credentials: Provider,
    prefix: String,
}

impl S3 {
    pub async fn open(config: &S3Config, cluster: &ClusterId) -> anyhow::Result<Self> {
        let builder =
            crate::util::http::web_client(&config.endpoint).timeout(Duration::from_secs(120));
        Ok(Self {
            http: tokio::task::spawn_blocking(|| builder.build()).await??,
            bucket: config.locate_bucket()?,
            credentials: Provider::open(config).await?,
            prefix: format!("{cluster}/"),
        })
    }

    fn key(&self, user: &UserName, name: CopyName) -> String {
        format!("{}{user}/{name}", self.prefix)
    }

    /// The inverse of [`Self::key`], for a key that is URL-encoded, as a listing gives it.
    fn parse_key(&self, encoded: &str) -> Option<ListedCopy> {
        let key: String =
            url::form_urlencoded::parse(encoded.as_bytes()).map(|(key, _)| key).collect();
        let (user, name) = key.strip_prefix(&self.prefix)?.split_once('/')?;
        // S3 stores an object whole or not at all.
        Some(ListedCopy { user: user.parse().ok()?, name: name.parse().ok()?, is_complete: true })
    }

    /// Sends a request, and returns the response's body, or `None` if there is no such object.
    /// Errors leave the URL out, because it is signed.
    async fn call(&self, request: RequestBuilder) -> anyhow::Result<Option<Bytes>> {
        let exchange = async {
            let response = request.send().await?;
            Ok::<_, reqwest::Error>((response.status(), response.bytes().await?))
        };
        let unreachable = |error: reqwest::Error| {
            anyhow!("cannot reach S3: {}", anyhow::Error::from(error.without_url()).root_cause())
        };
        let (status, body) = exchange.await.map_err(unreachable)?;
        if status.is_success() {
            return Ok(Some(body));
        }
        let text = String::from_utf8_lossy(&body);
        let code = text
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split('<').next())
            .unwrap_or_default();
        if status == StatusCode::NOT_FOUND && code == "NoSuchKey" {
            return Ok(None);
        }
        bail!("S3 answers {status} for the bucket {}: {}", self.bucket.name(), excerpt(code, 80))
    }

    pub async fn list(&self) -> anyhow::Result<Vec<ListedCopy>> {
        let mut found = Vec::new();
        let mut continuation = None::<String>;
        loop {
            let credentials = self.credentials.current().await;
            let mut action = self.bucket.list_objects_v2(Some(&credentials));
            action.with_prefix(self.prefix.as_str());
            if let Some(token) = continuation {
                action.with_continuation_token(token);
            }
            let page = self
                .call(self.http.get(action.sign(SIGNATURE_LIFETIME)))
                .await?
                .context("S3 gives no listing")?;
            let page = ListObjectsV2::parse_response(str::from_utf8(&page)?)
                .context("cannot read the listing of S3")?;
            found.extend(page.contents.iter().filter_map(|object| self.parse_key(&object.key)));
            continuation = page.next_continuation_token.filter(|token| !token.is_empty());
            if continuation.is_none() {
                return Ok(found);
            }
        }
    }

    pub async fn put(&self, user: &UserName, name: CopyName, content: Bytes) -> anyhow::Result<()> {
        let credentials = self.credentials.current().await;
        let url = self
            .bucket
            .put_object(Some(&credentials), &self.key(user, name))
            .sign(SIGNATURE_LIFETIME);
        self.call(self.http.put(url).body(content))
            .await?
            .context("S3 does not take the object")
            .map(drop)
    }

    pub async fn get(&self, user: &UserName, name: CopyName) -> anyhow::Result<Option<Bytes>> {
        let credentials = self.credentials.current().await;
        let url = self
            .bucket
            .get_object(Some(&credentials), &self.key(user, name))
            .sign(SIGNATURE_LIFETIME);
        self.call(self.http.get(url)).await
    }

    pub async fn delete(&self, user: &UserName, name: CopyName) -> anyhow::Result<()> {
        let credentials = self.credentials.current().await;
        let url = self
            .bucket
            .delete_object(Some(&credentials), &self.key(user, name))
            .sign(SIGNATURE_LIFETIME);
        self.call(self.http.delete(url)).await.map(drop)
    }
}
