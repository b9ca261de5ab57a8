//! The agent's connection to NATS. It is made in the background, and made again for ever.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use async_nats::{Client, ConnectOptions, Event, Subscriber, connection::State};
use remuda_common::{
    control::{BusLogin, LaunchAnswer},
    ids::{AttemptId, NodeName},
    subjects,
};
use serde::Serialize;
use tokio::sync::Notify;

const RETRY_AFTER: Duration = Duration::from_millis(500);

pub(crate) struct Bus {
    client: Client,
    node: NodeName,
    pub reconnected: Arc<Notify>,
}

impl Bus {
    pub async fn connect(login: &BusLogin, node: &NodeName) -> anyhow::Result<Self> {
        let reconnected = Arc::new(Notify::new());
        let (url, notify) = (login.url.clone(), reconnected.clone());
        let last = std::sync::Mutex::new(None);
        let on_event = move |event: Event| {
            // Each failed try raises the same event again.
            let is_new = last
                .lock()
                .is_ok_and(|mut last| last.replace(event.clone()) != Some(event.clone()));
            match event {
                Event::Connected => notify.notify_one(),
                other if is_new => tracing::warn!("NATS at {url}: {other}; jobs run on meanwhile"),
                _ => {}
            }
            std::future::ready(())
        };
        let client =
            ConnectOptions::with_user_and_password(login.user.clone(), login.password.clone())
                .name(format!("remuda agent {node}"))
                .custom_inbox_prefix(subjects::NODE_INBOX.of(node))
                .retry_on_initial_connect()
                .reconnect_delay_callback(
                    |tries| if tries > 1 { RETRY_AFTER } else { Duration::ZERO },
                )
                .ping_interval(Duration::from_secs(10))
                .subscription_capacity(1024)
                .event_callback(on_event)
                .connect(&login.url)
                .await
                .with_context(|| format!("cannot use NATS at {}", login.url))?;
        Ok(Self { client, node: node.clone(), reconnected })
    }

    pub fn largest_message(&self) -> usize {
        self.client.max_payload()
    }

    pub async fn subscribe(&self, subject: String) -> anyhow::Result<Subscriber> {
        Ok(self.client.subscribe(subject).await?)
    }

    /// Nothing queues up while NATS is away: every message is sent again when it is back.
    pub async fn send(&self, subject: String, payload: Vec<u8>) {
        if self.client.connection_state() == State::Connected
            && let Err(error) = self.client.publish(subject.clone(), payload.into()).await
        {
            tracing::warn!("cannot publish on {subject}: {error}");
        }
    }

    pub async fn publish(&self, family: subjects::PerNode, message: &impl Serialize) {
        match serde_json::to_vec(message) {
            Ok(payload) => self.send(family.of(&self.node), payload).await,
            Err(error) => tracing::error!("cannot encode a message for {family:?}: {error}"),
        }
    }

    /// Asks until a coordinator answers.
    pub async fn fetch_launch(&self, attempt: AttemptId) -> LaunchAnswer {
        let ask = async || -> anyhow::Result<LaunchAnswer> {
            anyhow::ensure!(self.client.connection_state() == State::Connected, "NATS is away");
            let subject = subjects::LAUNCH.of(&self.node);
            let answer = self.client.request(subject, attempt.to_string().into()).await?;
            Ok(serde_json::from_slice(&answer.payload)?)
        };
        loop {
            match ask().await {
                Ok(launch) => return launch,
                Err(error) => tracing::debug!(%attempt, "no coordinator answers yet: {error}"),
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
}
