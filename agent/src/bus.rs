//! The agent's connection to NATS. It connects in the background, and reconnects for ever.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use async_nats::{Client, Event, Message, ReconnectToServer, Subscriber, connection::State};
use backon::BackoffBuilder;
use futures_util::StreamExt;
use remuda_client::{
    Credential,
    bus::{options, servers},
    changing_trust, lock,
};
use remuda_common::{
    base::ids::{AttemptId, NodeName},
    protocol::{agent::LaunchReply, subjects},
};
use serde::Serialize;
use tokio::{sync::watch, time::sleep};

use crate::base::{Trigger, backoff};

/// The agent leaves a server through which no leader's pulse has come for this long: four intervals.
const PULSE_TIMEOUT: Duration = Duration::from_secs(8);

/// Why the coordinator's description of an attempt could not be decoded.
#[derive(Debug, thiserror::Error)]
pub enum LaunchDecodeError {
    /// The message is JSON of another shape, as when a newer coordinator uses a new job setting.
    #[error("the node's agent does not understand this job, and may be too old for it: {0}")]
    UnknownShape(serde_json::Error),
    #[error("the coordinator's description of this job has arrived damaged: {0}")]
    Damaged(serde_json::Error),
}

/// `None` means that the coordinator does not have the attempt on this node.
fn decode_launch(payload: &[u8]) -> Result<Option<LaunchReply>, LaunchDecodeError> {
    serde_json::from_slice(payload).map_err(|error| {
        if error.is_data() {
            LaunchDecodeError::UnknownShape(error)
        } else {
            LaunchDecodeError::Damaged(error)
        }
    })
}

/// The delay before a try to connect. Tries count from 1, and the first is made at once.
fn reconnect_delay(tries: usize) -> Duration {
    // The backoff has reached its cap long before this.
    const MAX_STEPS: usize = 8;
    let retries = tries.saturating_sub(1).min(MAX_STEPS);
    backoff::quick().build().take(retries).last().unwrap_or_default()
}

/// A handle on the connection. Clones share it.
#[derive(Clone)]
pub struct Bus {
    client: Client,
    node: NodeName,
    reconnected: Trigger,
}

impl Bus {
    /// Returns at once, even while NATS is down. Each try to connect uses the latest credential.
    pub async fn connect(credential: watch::Receiver<Credential>) -> anyhow::Result<Self> {
        let Credential { name: node, enrollment, .. } = credential.borrow().clone();
        let enrollment = enrollment.context("it has not joined")?;

        let reconnected = Trigger::default();
        let on_connected = reconnected.clone();
        let urls = enrollment.nats_urls.clone();
        let last_event = Mutex::new(None);
        let on_event = move |event: Event| {
            // Each failed try raises the same event again.
            let previous = lock(&last_event).replace(event.clone());
            if event == Event::Connected {
                on_connected.fire();
            } else if previous.as_ref() != Some(&event) {
                tracing::warn!("NATS at {urls}: {event}; jobs run on meanwhile");
            }
            std::future::ready(())
        };

        // Servers are tried round robin from a random start, which spreads the nodes over the heads.
        let next_server = AtomicUsize::new(uuid::Uuid::new_v4().as_bytes()[0].into());
        let for_tls = credential.clone();
        let mut options = options(None, move || credential.borrow().nats_credentials())?;
        if let Some(first) = enrollment.nats_authority.clone() {
            options = options.tls_client_config(changing_trust::tls_config(move || {
                let latest = for_tls.borrow().enrollment.clone();
                latest.and_then(|latest| latest.nats_authority).unwrap_or_else(|| first.clone())
            })?);
        }
        let client = options
            .name(format!("remuda agent {node}"))
            .custom_inbox_prefix(subjects::NODE_INBOX.of(&node))
            .retry_on_initial_connect()
            .reconnect_delay_callback(reconnect_delay)
            .reconnect_to_server_callback(move |servers, _| {
                let turn = next_server.fetch_add(1, Ordering::Relaxed);
                let choice = turn.checked_rem(servers.len()).map(|index| ReconnectToServer {
                    addr: servers[index].addr.clone(),
                    delay: None,
                });
                std::future::ready(choice)
            })
            .ignore_discovered_servers()
            .connection_timeout(Duration::from_secs(3))
            .ping_interval(Duration::from_secs(10))
            .subscription_capacity(1024)
            .event_callback(on_event)
            .connect(servers(&enrollment.nats_urls)?)
            .await
            .with_context(|| format!("cannot use NATS at {}", enrollment.nats_urls))?;
        Ok(Self { client, node, reconnected })
    }

    /// Keeps the list of servers current, and leaves a server that has lost contact with the leader.
    /// Such a server still answers its clients, so the connection alone shows nothing.
    pub async fn follow_heads(
        &self,
        mut credential: watch::Receiver<Credential>,
    ) -> anyhow::Result<()> {
        let mut pulses = self.subscribe(subjects::LEADER_HEARTBEAT.to_owned()).await?;
        let mut known_servers = Vec::new();
        loop {
            let enrollment = credential.borrow_and_update().enrollment.clone();
            let enrollment = enrollment.context("it has not joined")?;
            let servers = servers(&enrollment.nats_urls)?;
            if servers != known_servers {
                self.client.set_server_pool(&servers[..]).await?;
                known_servers = servers;
            }
            let has_alternative = known_servers.len() > 1 && enrollment.heads.len() > 1;
            tokio::select! {
                Some(_) = pulses.next() => {}
                changed = credential.changed() => changed?,
                () = sleep(PULSE_TIMEOUT), if has_alternative => {
                    if self.is_connected() {
                        tracing::warn!("no leader is heard through this nats-server; trying the next");
                        self.client.force_reconnect().await?;
                    }
                }
            }
        }
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    /// Returns when a connection has been made. Only one task may wait for this.
    pub async fn reconnected(&self) {
        self.reconnected.fired().await;
    }

    pub fn max_message_bytes(&self) -> usize {
        self.client.max_payload()
    }

    pub async fn subscribe(&self, subject: String) -> anyhow::Result<Subscriber> {
        Ok(self.client.subscribe(subject).await?)
    }

    /// Subscribes to this node's subject in a family.
    pub async fn subscribe_as_node(&self, family: subjects::PerNode) -> anyhow::Result<Subscriber> {
        self.subscribe(family.of(&self.node)).await
    }

    /// Drops the message while NATS is down, so that nothing queues up. Its sender repeats it later.
    async fn send(&self, subject: String, payload: Vec<u8>) {
        if self.is_connected()
            && let Err(error) = self.client.publish(subject.clone(), payload.into()).await
        {
            tracing::warn!("cannot publish on {subject}: {error}");
        }
    }

    /// Answers a request, if its sender waits for an answer.
    pub async fn reply(&self, request: Message, payload: Vec<u8>) {
        if let Some(subject) = request.reply {
            self.send(subject.into_string(), payload).await;
        }
    }

    /// Waits until everything that has been sent is written to the connection.
    pub async fn flush(&self) {
        if self.is_connected()
            && let Err(error) = self.client.flush().await
        {
            tracing::debug!("cannot flush the connection to NATS: {error}");
        }
    }

    /// Publishes on this node's subject in a family.
    pub async fn publish(&self, family: subjects::PerNode, message: &impl Serialize) {
        match serde_json::to_vec(message) {
            Ok(payload) => self.send(family.of(&self.node), payload).await,
            Err(error) => tracing::error!("cannot encode a message for {family:?}: {error}"),
        }
    }

    /// Asks for an attempt's description until a coordinator gives it. A superseded leader may not
    /// know the attempt. If the attempt is really gone, the next desired set says so.
    pub async fn fetch_launch(&self, attempt: AttemptId) -> Result<LaunchReply, LaunchDecodeError> {
        let mut delays = backoff::quick().build();
        loop {
            match self.request_launch(attempt).await {
                Ok(reply) => match decode_launch(&reply.payload)? {
                    Some(answer) => return Ok(answer),
                    None => {
                        tracing::debug!(%attempt, "the coordinator does not have it on this node");
                    }
                },
                Err(error) => tracing::debug!(%attempt, "no coordinator answers yet: {error}"),
            }
            sleep(delays.next().unwrap_or(backoff::MAX_QUICK_DELAY)).await;
        }
    }

    async fn request_launch(&self, attempt: AttemptId) -> anyhow::Result<Message> {
        anyhow::ensure!(self.is_connected(), "NATS is away");
        let subject = subjects::LAUNCH.of(&self.node);
        Ok(self.client.request(subject, attempt.to_string().into()).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_launch_of_an_unknown_shape_suggests_an_old_agent() {
        let error = |payload: &str| decode_launch(payload.as_bytes()).unwrap_err();
        assert!(matches!(error(r#"{"later": 5}"#), LaunchDecodeError::UnknownShape(_)));
        assert!(matches!(error(r#"{"refused": "cut sh"#), LaunchDecodeError::Damaged(_)));
        assert!(matches!(error(""), LaunchDecodeError::Damaged(_)));
        assert!(decode_launch(b"null").unwrap().is_none());
    }

    #[test]
    fn only_the_first_try_to_connect_is_made_at_once() {
        assert_eq!(reconnect_delay(1), Duration::ZERO);
        for tries in [2, 3, usize::MAX] {
            let delay = reconnect_delay(tries);
            assert!(delay > Duration::ZERO && delay <= backoff::MAX_QUICK_DELAY, "{delay:?}");
        }
    }
}
