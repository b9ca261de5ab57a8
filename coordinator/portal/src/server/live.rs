//! Keeps an open page up to date. The page's handler runs again and again, and each result goes to
//! `portal.js` as a server-sent event:
//!
//! - `page`: the page has changed, and this is its new content.
//! - `same`: the page has not changed.
//! - `trouble`: the page cannot be made just now. The stream ends, and the browser reconnects.
//! - `logged-out`: the session has ended. The stream ends for good.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    http::{HeaderMap, StatusCode, header::ACCEPT, request::Parts},
    middleware::Next,
    response::{IntoResponse, Sse, sse::Event},
};
use futures_util::stream;
use remuda_common::base::error::UserError;
use remuda_coordinator::portal_backend::ApiError;
use tokio::time::sleep;

use super::request::{HandlerOutput, IdentifyError, identify, run_handler};
use crate::{layout::Page, session::Portal, ui::format};

/// A large page is sent less often than it asks, to stay under this rate.
const MAX_BYTES_PER_SECOND: f64 = 50_000.0;
/// `portal.js` takes a much longer silence than this for a broken connection.
const MAX_INTERVAL: Duration = Duration::from_secs(15);

pub fn wants_events(headers: &HeaderMap) -> bool {
    headers.get(ACCEPT).is_some_and(|accept| accept == "text/event-stream")
}

/// An event whose data is `text` as a JSON string, because a bare line break would end the data.
pub fn event(kind: &str, text: &str) -> Event {
    Event::default().event(kind).data(serde_json::Value::from(text).to_string())
}

/// One browser's stream of updates to one page.
struct LivePage {
    portal: Arc<Portal>,
    request: Parts,
    handler: Next,
    /// The checksum of the content that the browser has.
    sent_checksum: Option<u32>,
    /// How long to wait before the next event. `None` ends the stream.
    delay: Option<Duration>,
}

impl LivePage {
    /// Makes the page afresh. The session is checked each time, so a revoked one sees no more.
    async fn render(&mut self) -> Result<Arc<Page>, IdentifyError> {
        let visitor = identify(&self.portal, &self.request).await?;
        let error: ApiError =
            match run_handler(visitor, self.request.clone(), self.handler.clone()).await {
                HandlerOutput::Page(page) => return Ok(page),
                HandlerOutput::Error(error) => error,
                HandlerOutput::Other(_) => UserError::new("this is no page").into(),
            };
        Err(error.into())
    }

    async fn next_event(&mut self) -> Option<Event> {
        sleep(self.delay?).await;
        let page = match self.render().await {
            Ok(page) => page,
            Err(IdentifyError::NoSession | IdentifyError::SessionEnded(_)) => {
                self.delay = None;
                return Some(event("logged-out", ""));
            }
            // The browser then connects again, perhaps to the next leader.
            Err(IdentifyError::Other(error)) if is_temporary(&error) => {
                self.delay = None;
                return Some(event("trouble", &format::sentence(&error.body().message)));
            }
            Err(IdentifyError::Other(error)) => Arc::new(Page::of_error(&error)),
        };

        let content = &page.body.0;
        let interval = page.refresh_interval.unwrap_or(MAX_INTERVAL);
        let min_interval = Duration::from_secs_f64(content.len() as f64 / MAX_BYTES_PER_SECOND);
        self.delay = Some(interval.max(min_interval).min(MAX_INTERVAL));

        let checksum = crc32fast::hash(content.as_bytes());
        if self.sent_checksum == Some(checksum) {
            return Some(event("same", ""));
        }
        self.sent_checksum = Some(checksum);
        Some(event("page", content))
    }
}

fn is_temporary(error: &ApiError) -> bool {
    error.status().is_server_error() || error.status() == StatusCode::TOO_MANY_REQUESTS
}

/// The stream of updates to the page that `request` names.
pub fn updates(portal: Arc<Portal>, request: Parts, handler: Next) -> impl IntoResponse {
    let page =
        LivePage { portal, request, handler, sent_checksum: None, delay: Some(Duration::ZERO) };
    Sse::new(stream::unfold(page, |mut page| async {
        let event = page.next_event().await?;
        Some((Ok::<_, Infallible>(event), page))
    }))
}
