//! The agent's connection to NATS. It is made in the background, and made again for ever.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use async_nats::{Client, Event, ReconnectToServer, Subscriber, connection::State};
use futures_util::StreamExt;
use remuda_client::{
    Credential,
    bus::{options, servers},
};
use remuda_common::{
    base::ids::{AttemptId, NodeName},
    protocol::{agent::LaunchAnswer, subjects},
};
use serde::Serialize;
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

const RETRY_AFTER: Duration = Duration::from_millis(500);

/// Four of the leader's pulses.
const CUT_OFF_AFTER: Duration = Duration::from_secs(8);

pub(crate) struct Bus {
    client: Client,
    node: NodeName,
    pub reconnected: Arc<Notify>,
}

impl Bus {
    pub async fn connect(credential: watch::Receiver<Credential>) -> anyhow::Result<Self> {
        let Credential { name: node, welcome, .. } = credential.borrow().clone();
        let welcome = welcome.context("it has not joined")?;
        let reconnected = Arc::new(Notify::new());
        let url = welcome.nats_urls.clone();
        let notify = reconnected.clone();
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
        // In turn, so that each try is at another head. Nodes begin at different ones.
        let turn = AtomicUsize::new(uuid::Uuid::new_v4().as_bytes()[0].into());
        let client =
            options(welcome.nats_authority.as_deref(), move || credential.borrow().pass())?
                .name(format!("remuda agent {node}"))
                .custom_inbox_prefix(subjects::NODE_INBOX.of(&node))
                .retry_on_initial_connect()
                .reconnect_delay_callback(
                    |tries| if tries > 1 { RETRY_AFTER } else { Duration::ZERO },
                )
                .reconnect_to_server_callback(move |servers, _| {
                    let at = turn.fetch_add(1, Ordering::Relaxed).checked_rem(servers.len());
                    std::future::ready(at.map(|at| ReconnectToServer {
                        addr: servers[at].addr.clone(),
                        delay: None,
                    }))
                })
                .ignore_discovered_servers()
                .connection_timeout(Duration::from_secs(3))
                .ping_interval(Duration::from_secs(10))
                .subscription_capacity(1024)
                .event_callback(on_event)
                .connect(servers(&welcome.nats_urls)?)
                .await
                .with_context(|| format!("cannot use NATS at {}", welcome.nats_urls))?;
        Ok(Self { client, node, reconnected })
    }

    /// Keeps up with the list of servers, and leaves one that has lost touch with the leader. Such a
    /// server still answers its clients.
    pub async fn follow_the_heads(
        &self,
        mut credential: watch::Receiver<Credential>,
    ) -> anyhow::Result<()> {
        let mut pulses = self.subscribe(subjects::PULSE.to_owned()).await?;
        let mut known = Vec::new();
        loop {
            let welcome =
                credential.borrow_and_update().welcome.clone().context("it has not joined")?;
            let servers = servers(&welcome.nats_urls)?;
            if servers != known {
                self.client.set_server_pool(&servers[..]).await?;
                known = servers;
            }
            tokio::select! {
                Some(_) = pulses.next() => {}
                changed = credential.changed() => changed?,
                () = sleep(CUT_OFF_AFTER), if known.len() > 1 && welcome.heads.len() > 1 => {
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

    pub fn largest_message(&self) -> usize {
        self.client.max_payload()
    }

    pub async fn subscribe(&self, subject: String) -> anyhow::Result<Subscriber> {
        Ok(self.client.subscribe(subject).await?)
    }

    /// Nothing queues up while NATS is away: every message is sent again when it is back.
    pub async fn send(&self, subject: String, payload: Vec<u8>) {
        if self.is_connected()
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

    /// Asks until a coordinator has it. One that has been superseded may not, and if the attempt is
    /// really gone, the next set says so.
    pub async fn fetch_launch(&self, attempt: AttemptId) -> serde_json::Result<LaunchAnswer> {
        let ask = async || {
            anyhow::ensure!(self.is_connected(), "NATS is away");
            Ok(self
                .client
                .request(subjects::LAUNCH.of(&self.node), attempt.to_string().into())
                .await?)
        };
        loop {
            match ask().await {
                Ok(answer) => match serde_json::from_slice::<Option<_>>(&answer.payload)? {
                    Some(answer) => return Ok(answer),
                    None => {
                        tracing::debug!(%attempt, "the coordinator does not have it on this node")
                    }
                },
                Err(error) => tracing::debug!(%attempt, "no coordinator answers yet: {error}"),
            }
            sleep(RETRY_AFTER).await;
        }
    }
}
