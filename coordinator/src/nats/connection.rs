//! The coordinator's connection to NATS.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{anyhow, bail, ensure};
use async_nats::{
    Client,
    ConnectErrorKind::{AuthorizationViolation, Dns, Io, TimedOut},
    ConnectOptions, Event,
    connection::State,
    jetstream,
};
use backon::{ConstantBuilder, Retryable};
use remuda_client::bus::{NatsCredentials, options, servers};
use remuda_common::{base::units::Bytes, protocol::heads::REPLICAS};
use serde::Serialize;
use tokio::{sync::Notify, time::Instant};

use crate::{
    nats::server_config::{MIN_VERSION, is_new_enough},
    util::retry::backoff,
};

/// The smallest `max_payload` that remuda accepts. A node's largest desired set, and one frame of a
/// log, must each fit in one message.
const MIN_MAX_PAYLOAD: Bytes = Bytes::kib(128);
const MAX_RECORD: Bytes = Bytes::kib(768);

const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
/// Longer than NATS takes to choose another server to lead a stream.
pub(crate) const ELECTION_TIMEOUT: Duration = Duration::from_secs(12);

/// What a connection carries. Each kind has a connection of its own, so that none waits behind
/// another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Traffic {
    /// The journal, and messages to and from agents.
    Control,
    /// Usage samples and events.
    Monitoring,
    /// The logs of jobs.
    Logs,
    /// Requests to nats-server itself, in its system account.
    System,
}

/// Where NATS is, and how to authenticate to it.
#[derive(Clone)]
pub(crate) struct Login {
    pub urls: String,
    pub authority: Option<String>,
    pub credentials: NatsCredentials,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("NATS at {0} refuses the coordinator's credential; it may be set up for other keys")]
    Refused(String),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// One connection to NATS. It reconnects by itself.
#[derive(Clone)]
pub(crate) struct Bus {
    pub client: Client,
    reconnected: Arc<Notify>,
    traffic: Traffic,
    url: Arc<str>,
}

impl Bus {
    /// Connects, and checks that the server is suitable. Waits for as long as the server is down.
    pub async fn connect(login: &Login, traffic: Traffic) -> Result<Self, ConnectError> {
        let reconnected = Arc::new(Notify::new());
        let notify = reconnected.clone();
        let (name, subscription_capacity) = match traffic {
            Traffic::Control => ("remuda coordinator", 65_536),
            Traffic::Monitoring => ("remuda coordinator's monitoring", 8192),
            Traffic::Logs => ("remuda coordinator's logs", 1024),
            Traffic::System => ("remuda coordinator", 1024),
        };
        let credentials = login.credentials.clone();
        let options = options(login.authority.as_deref(), move || credentials.clone())
            .map_err(anyhow::Error::from)?
            .name(name)
            .ignore_discovered_servers()
            .subscription_capacity(subscription_capacity)
            .ping_interval(Duration::from_secs(5))
            .reconnect_delay_callback(|tries| Duration::from_millis(100 * tries.min(5) as u64))
            .event_callback(move |event| {
                match event {
                    Event::Connected => notify.notify_one(),
                    Event::ClientError(error) => tracing::debug!("NATS: {error}"),
                    other if traffic != Traffic::Control || other == Event::Closed => {
                        tracing::debug!("NATS: {other}")
                    }
                    other => tracing::warn!("NATS: {other}"),
                }
                std::future::ready(())
            });
        let client = connect_when_reachable(&options, &login.urls).await?;
        check_server(&client)?;
        Ok(Self { client, reconnected, traffic, url: login.urls.as_str().into() })
    }

    /// Fails at once if NATS is down. The client would otherwise hold a request until it timed out.
    pub fn require_connection(&self) -> anyhow::Result<()> {
        match self.outage() {
            Some(outage) => bail!(outage),
            None => Ok(()),
        }
    }

    /// How many copies of each stream there should be.
    pub fn replicas(&self) -> usize {
        if self.client.server_info().cluster.is_some() { REPLICAS } else { 1 }
    }

    /// Repeats a request to JetStream for as long as an election may take. Each replicated stream
    /// elects its own leader, so one may still be silent after the journal's is back. The request
    /// must be safe to repeat.
    pub async fn retry_during_election<T, Reply>(
        &self,
        request: impl FnMut() -> Reply,
    ) -> anyhow::Result<T>
    where
        Reply: Future<Output = anyhow::Result<T>>,
    {
        let deadline = Instant::now() + ELECTION_TIMEOUT;
        let may_be_election = |_: &anyhow::Error| {
            self.replicas() > 1 && self.outage().is_none() && Instant::now() < deadline
        };
        request.retry(backoff(MAX_RETRY_DELAY)).when(may_be_election).await
    }

    pub fn jetstream(&self) -> jetstream::Context {
        let mut context = jetstream::new(self.client.clone());
        // Nobody answers while the replicas elect a leader. With a short timeout, the next try comes
        // soon after the election.
        if matches!(self.traffic, Traffic::Control | Traffic::Logs) && self.replicas() > 1 {
            context.set_timeout(Duration::from_millis(1500));
        }
        context
    }

    /// The largest payload of one stored message, which leaves room for its envelope. The server
    /// drops the connection of a client that sends more than its `max_payload`.
    pub fn record_room(&self) -> usize {
        MAX_RECORD.length().min(self.client.max_payload()).saturating_sub(4096)
    }
}

async fn connect_when_reachable(
    options: &ConnectOptions,
    urls: &str,
) -> Result<Client, ConnectError> {
    let servers = &servers(urls).map_err(anyhow::Error::from)?;
    // Machines and services come up in any order.
    let reach = || {
        let mut failures = 0u64;
        (|| options.clone().connect(servers.clone()))
            .retry(backoff(MAX_RETRY_DELAY))
            .when(|error| matches!(error.kind(), Io | TimedOut | Dns))
            .notify(move |error, _| {
                // A server that is started beside the coordinator takes a moment to listen.
                failures += 1;
                if failures == 4 {
                    tracing::warn!("cannot connect to NATS at {urls}: {error}; waiting for it");
                }
            })
    };
    // A server refuses everyone for a moment while it reloads its configuration.
    let during_reload = ConstantBuilder::new()
        .with_delay(Duration::from_millis(300))
        .with_max_times(3)
        .with_jitter();
    let connected = reach.retry(during_reload).when(|error| error.kind() == AuthorizationViolation);
    connected.await.map_err(|error| match error.kind() {
        AuthorizationViolation => ConnectError::Refused(urls.to_owned()),
        _ => anyhow!("cannot connect to NATS at {urls}: {error}").into(),
    })
}

fn check_server(client: &Client) -> anyhow::Result<()> {
    let version = client.server_info().version;
    let [major, minor, patch] = MIN_VERSION;
    ensure!(
        is_new_enough(&version),
        "nats-server {version} is too old: remuda needs {major}.{minor}.{patch} or later"
    );
    ensure!(
        Bytes::of(client.max_payload()) >= MIN_MAX_PAYLOAD,
        "nats-server's max_payload is too small: remuda needs at least {MIN_MAX_PAYLOAD}"
    );
    Ok(())
}

/// What a leader needs of its connection. The fault simulation has a second implementation.
pub(crate) trait Publisher: Clone + Send + Sync + 'static {
    /// Why nothing can be sent, or `None` while connected.
    fn outage(&self) -> Option<String>;

    fn times_connected(&self) -> u64;

    fn reconnected(&self) -> impl Future<Output = ()> + Send;

    /// Sends a message that may be lost, because it will be repeated or is only informative.
    fn publish(
        &self,
        subject: String,
        message: &(impl Serialize + Sync),
    ) -> impl Future<Output = ()> + Send;
}

impl Publisher for Bus {
    fn outage(&self) -> Option<String> {
        (self.client.connection_state() != State::Connected)
            .then(|| format!("NATS is down: the coordinator cannot reach it at {}", self.url))
    }

    fn times_connected(&self) -> u64 {
        self.client.statistics().connects.load(Ordering::Relaxed)
    }

    async fn reconnected(&self) {
        self.reconnected.notified().await;
    }

    async fn publish(&self, subject: String, message: &(impl Serialize + Sync)) {
        let send = async {
            let payload = serde_json::to_vec(message)?;
            anyhow::Ok(self.client.publish(subject.clone(), payload.into()).await?)
        };
        if self.outage().is_none()
            && let Err(error) = send.await
        {
            tracing::warn!("cannot publish on {subject}: {error}");
        }
    }
}
