//! Calls REST inside this process, so that its rules, limits and audit log all apply.

use anyhow::Context;
use axum::{
    Router,
    body::{Body, to_bytes},
    http::{
        Extensions, Method, Request,
        header::{AUTHORIZATION, CONTENT_TYPE},
        request::{Builder, Parts},
    },
    response::Response,
};
use remuda_common::base::{error::UserError, secrets::Secret};
use serde::{Serialize, de::DeserializeOwned};
use tower_service::Service;

use super::Answer;
use crate::api::{API, ApiError, Peer, Place};

#[derive(Clone)]
pub(super) struct Api {
    rest: Router,
    /// It is sent even if it is empty, so that no browser is taken for the user of a socket.
    token: Secret,
    connection: Extensions,
}

pub(super) fn with_query(path: &str, query: &impl Serialize) -> Answer<String> {
    Ok(format!("{path}?{}", serde_urlencoded::to_string(query).context("cannot encode a query")?))
}

async fn read<T: DeserializeOwned>(response: Response) -> Answer<T> {
    let body = to_bytes(response.into_body(), usize::MAX).await.context("an answer broke off")?;
    Ok(serde_json::from_slice(&body).context("cannot read an answer")?)
}

impl Api {
    pub fn new(rest: &Router, request: &Parts, token: Secret) -> Self {
        let mut connection = Extensions::new();
        if let Some(peer) = request.extensions.get::<Peer>() {
            connection.insert(peer.clone());
        }
        if let Some(place) = request.extensions.get::<std::sync::Arc<Place>>() {
            connection.insert(place.clone());
        }
        Self { rest: rest.clone(), token, connection }
    }

    fn request(&self, method: Method, path: &str) -> Builder {
        Request::builder()
            .method(method)
            .uri(format!("{API}/{path}"))
            .header(AUTHORIZATION, format!("Bearer {}", self.token.0))
            .header(CONTENT_TYPE, "application/json")
    }

    async fn send(&self, request: Builder, body: Vec<u8>) -> Answer<Response> {
        let mut request = request
            .body(Body::from(body))
            .map_err(|_| UserError::new("that has characters which no token or name has"))?;
        *request.extensions_mut() = self.connection.clone();
        let Ok(response) = self.rest.clone().call(request).await;
        match response.extensions().get::<UserError>() {
            Some(error) => Err(ApiError(response.status(), error.clone())),
            None => Ok(response),
        }
    }

    pub async fn stream(&self, path: &str) -> Answer<Body> {
        Ok(self.send(self.request(Method::GET, path), Vec::new()).await?.into_body())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Answer<T> {
        read(self.send(self.request(Method::GET, path), Vec::new()).await?).await
    }

    /// For a change whose answer says nothing new.
    pub async fn change(&self, method: Method, path: &str, body: &impl Serialize) -> Answer<()> {
        self.send(self.request(method, path), encode(body)?).await.map(drop)
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Answer<T> {
        read(self.send(self.request(method, path), encode(body)?).await?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Answer<T> {
        self.call(Method::POST, path, body).await
    }

    /// Posting the same again with the same key has no further effect.
    pub async fn post_once<T: DeserializeOwned>(
        &self,
        path: &str,
        key: &str,
        body: &impl Serialize,
    ) -> Answer<T> {
        let body = encode(body)?;
        let key = format!("{key}-{:x}", crc32fast::hash(&body));
        read(
            self.send(self.request(Method::POST, path).header("idempotency-key", key), body)
                .await?,
        )
        .await
    }
}

fn encode(body: &impl Serialize) -> Answer<Vec<u8>> {
    Ok(serde_json::to_vec(body).context("cannot encode a request")?)
}
