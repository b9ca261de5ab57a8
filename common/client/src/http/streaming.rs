//! Response bodies that are read as they arrive.

use std::marker::PhantomData;

use bytes::Bytes;
use reqwest::{Response, StatusCode};
use serde::de::DeserializeOwned;

use super::Client;
use crate::error::Error;

/// The body of a successful response, in chunks.
pub struct ResponseBytes<'a> {
    client: &'a Client,
    response: Response,
}

impl<'a> ResponseBytes<'a> {
    pub(super) fn new(client: &'a Client, response: Response) -> Self {
        Self { client, response }
    }

    /// Whether the status was 204, which some routes tell apart from an empty body.
    pub fn is_no_content(&self) -> bool {
        self.response.status() == StatusCode::NO_CONTENT
    }

    /// The next chunk, or `None` at the end of the body.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        self.response.chunk().await.map_err(|error| self.client.transport_error(error))
    }
}

/// The body of a successful response that has one `T` in JSON on each line.
pub struct ResponseLines<'a, T> {
    bytes: ResponseBytes<'a>,
    unread: Vec<u8>,
    item: PhantomData<fn() -> T>,
}

impl<'a, T> ResponseLines<'a, T> {
    pub(super) fn new(bytes: ResponseBytes<'a>) -> Self {
        Self { bytes, unread: Vec::new(), item: PhantomData }
    }
}

impl<T: DeserializeOwned> ResponseLines<'_, T> {
    /// The value on the next whole line, or `None` at the end of the body.
    pub async fn next(&mut self) -> Result<Option<T>, Error> {
        loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                let line = self.unread.drain(..=end);
                return self.bytes.client.decode(line.as_slice()).map(Some);
            }
            let Some(chunk) = self.bytes.next().await? else { return Ok(None) };
            self.unread.extend_from_slice(&chunk);
        }
    }
}
