//! Keeps an open page up to date: it is made again and again, and sent as an event when it differs.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    http::{HeaderMap, StatusCode, header::ACCEPT, request::Parts},
    middleware::Next,
    response::{IntoResponse, Sse, sse::Event},
};
use futures_util::stream;
use tokio::time::sleep;

use super::{Answer, Portal, frame::Page, gate, parts::sentence};
use crate::api::ApiError;

/// A large page is sent less often.
const BYTES_PER_SECOND: f64 = 50_000.0;
const MAX_PAUSE: Duration = Duration::from_secs(15);

pub(super) fn is_wanted(headers: &HeaderMap) -> bool {
    headers.get(ACCEPT).is_some_and(|kinds| kinds == "text/event-stream")
}

/// As JSON, since a line break would end the event.
pub(super) fn event(kind: &str, text: &str) -> Event {
    Event::default().event(kind).data(serde_json::Value::from(text).to_string())
}

struct Watch {
    portal: Arc<Portal>,
    request: Parts,
    next: Next,
    /// The checksum of what the browser has.
    sent: Option<u32>,
    /// None once there is no more to say.
    pause: Option<Duration>,
}

impl Watch {
    async fn look(&mut self) -> Answer<Arc<Page>> {
        let visitor = gate::identify(&self.portal, &self.request).await?;
        let response = gate::run(visitor, self.request.clone(), self.next.clone()).await;
        gate::page_of(&response).unwrap_or_else(|| {
            Err(remuda_common::base::error::UserError::new("this is no page").into())
        })
    }

    async fn step(&mut self) -> Option<Event> {
        sleep(self.pause?).await;
        let page = match self.look().await {
            Ok(page) => page,
            Err(ApiError(StatusCode::UNAUTHORIZED, _)) => {
                self.pause = None;
                return Some(event("logged-out", ""));
            }
            // The browser connects again, perhaps to the next leader.
            Err(ApiError(status, mistake))
                if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS =>
            {
                self.pause = None;
                return Some(event("trouble", &sentence(&mistake.message)));
            }
            Err(error) => Page::of_error(&error).into(),
        };
        let body = &page.body.0;
        let checksum = Some(crc32fast::hash(page.body.0.as_bytes()));
        let for_size = Duration::from_secs_f64(body.len() as f64 / BYTES_PER_SECOND);
        self.pause = Some(page.every.unwrap_or(MAX_PAUSE).max(for_size).min(MAX_PAUSE));
        Some(if std::mem::replace(&mut self.sent, checksum) == checksum {
            event("same", "")
        } else {
            event("page", body)
        })
    }
}

pub(super) fn updates(portal: Arc<Portal>, request: Parts, next: Next) -> impl IntoResponse {
    let watch = Watch { portal, request, next, sent: None, pause: Some(Duration::ZERO) };
    Sse::new(stream::unfold(watch, |mut watch| async {
        watch.step().await.map(|event| (Ok::<_, Infallible>(event), watch))
    }))
}
