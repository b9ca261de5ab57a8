//! A JetStream stream with a byte limit.

use anyhow::{Context as _, ensure};
use async_nats::jetstream::{
    self, Context, ErrorCode,
    context::{GetStreamErrorKind, PublishErrorKind},
    message::{PublishMessage, StreamMessage},
    stream::{DiscardPolicy, LastRawMessageErrorKind, RawMessageError},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use remuda_common::base::units;
use tokio::sync::watch;

use crate::nats::connection::Bus;

/// The range of sequences in a stream.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    /// The first sequence that is still held.
    pub first: u64,
    /// The last sequence that was ever written, or 0.
    pub last: u64,
}

/// What a stream does with a new message once it has reached its limit.
pub(crate) enum WhenFull {
    Refuse,
    DropOldest,
}

/// One of remuda's streams. Each message has a key, which is the last part of its subject.
#[derive(Clone)]
pub(crate) struct Stream {
    pub bus: Bus,
    context: Context,
    stream: jetstream::stream::Stream,
    name: &'static str,
    trouble: watch::Sender<Option<String>>,
}

/// Turns the error for a missing message into `None`.
pub(crate) fn if_stored(
    found: Result<StreamMessage, RawMessageError>,
) -> anyhow::Result<Option<StreamMessage>> {
    match found {
        Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn full_name(name: &str) -> String {
    format!("REMUDA_{}", name.to_uppercase())
}

impl Stream {
    /// Opens a stream if it exists, without creating or changing it.
    pub async fn existing(bus: &Bus, name: &'static str) -> anyhow::Result<Option<Self>> {
        let context = bus.jetstream();
        match context.get_stream(full_name(name)).await {
            Ok(stream) => Ok(Some(Self {
                bus: bus.clone(),
                context,
                stream,
                name,
                trouble: watch::Sender::new(None),
            })),
            Err(error) if matches!(error.kind(), GetStreamErrorKind::JetStream(cause) if cause.error_code() == ErrorCode::STREAM_NOT_FOUND) => {
                Ok(None)
            }
            Err(error) => {
                Err(error).with_context(|| format!("cannot open the {name} in JetStream"))
            }
        }
    }

    pub async fn delete(self) -> anyhow::Result<()> {
        Ok(self.context.delete_stream(full_name(self.name)).await.map(drop)?)
    }

    pub fn limit(&self) -> units::Bytes {
        units::Bytes(self.stream.cached_info().config.max_bytes.unsigned_abs())
    }

    /// Reads a range of messages, each with its key. A message that is no longer stored is `None`.
    pub fn read_keyed(
        &self,
        sequences: std::ops::RangeInclusive<u64>,
    ) -> impl futures_util::Stream<Item = anyhow::Result<Option<(String, Bytes)>>> + Unpin + '_
    {
        let get = move |sequence| async move {
            let message = if_stored(self.stream.get_raw_message(sequence).await)?;
            let Some(message) = message else { return Ok(None) };
            let key = message.subject.strip_prefix(&self.subject("")).map(str::to_owned);
            Ok(key.map(|key| (key, message.payload)))
        };
        stream::iter(sequences).map(get).buffered(16)
    }

    /// Opens a stream, and creates it or updates its limit and its number of replicas as needed.
    pub async fn open(
        bus: &Bus,
        name: &'static str,
        limit: units::Bytes,
        when_full: WhenFull,
    ) -> anyhow::Result<Self> {
        let context = bus.jetstream();
        let config = jetstream::stream::Config {
            name: full_name(name),
            subjects: vec![format!("remuda.store.{name}.>")],
            max_bytes: limit.0.try_into()?,
            num_replicas: bus.replicas(),
            discard: match when_full {
                WhenFull::Refuse => DiscardPolicy::New,
                WhenFull::DropOldest => DiscardPolicy::Old,
            },
            ..Default::default()
        };
        let open = async {
            let stream = context.get_or_create_stream(config.clone()).await?;
            let stored = stream.cached_info().config.clone();
            let max_bytes = config.max_bytes;
            let num_replicas = config.num_replicas.max(stored.num_replicas);
            if stored.max_bytes != max_bytes || stored.num_replicas != num_replicas {
                context
                    .update_stream(jetstream::stream::Config { max_bytes, num_replicas, ..stored })
                    .await?;
            }
            anyhow::Ok(stream)
        };
        let stream = open.await.with_context(|| format!("cannot open the {name} in JetStream"))?;
        Ok(Self { bus: bus.clone(), context, stream, name, trouble: watch::Sender::new(None) })
    }

    fn subject(&self, key: &str) -> String {
        format!("remuda.store.{}.{key}", self.name)
    }

    /// The latest message with this key.
    pub async fn last_of(&self, key: &str) -> anyhow::Result<Option<Bytes>> {
        let found = self.stream.get_last_raw_message_by_subject(&self.subject(key)).await;
        Ok(if_stored(found)?.map(|message| message.payload))
    }

    /// Sends a message, and returns a future of its acknowledgement, so that several can be in
    /// flight.
    pub async fn begin_to_add(
        &self,
        key: &str,
        payload: Bytes,
    ) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
        let acknowledgement = self.context.publish(self.subject(key), payload).await?;
        Ok(async { require_stored(acknowledgement.await?) })
    }

    /// Appends a message. A retry may store it twice, so that must be harmless.
    pub async fn add(&self, key: &str, payload: Bytes) -> anyhow::Result<()> {
        self.begin_to_add(key, payload).await?.await
    }
}

/// Fails for an acknowledgement that has no sequence number.
pub(crate) fn require_stored(
    acknowledgement: jetstream::publish::PublishAck,
) -> anyhow::Result<()> {
    ensure!(acknowledgement.sequence > 0, "JetStream has answered without storing it");
    Ok(())
}

/// Access by sequence. Each method tries once.
impl Stream {
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Why appends are not getting through, while that is so.
    pub fn trouble(&self) -> &watch::Sender<Option<String>> {
        &self.trouble
    }

    pub async fn bounds(&self) -> anyhow::Result<Bounds> {
        self.bus.require_connection()?;
        let info = self.stream.get_info().await?;
        // During an election, any replica may answer with its own stale state.
        ensure!(
            info.cluster.is_none_or(|cluster| cluster.leader.is_some()),
            "the replicas of the {} have no leader",
            self.name
        );
        Ok(Bounds { first: info.state.first_sequence.max(1), last: info.state.last_sequence })
    }

    pub async fn get(&self, sequence: u64) -> anyhow::Result<Option<Bytes>> {
        Ok(if_stored(self.stream.get_raw_message(sequence).await)?.map(|message| message.payload))
    }

    /// The first message with this key from sequence `from` on, with its sequence.
    pub async fn next_of(&self, key: &str, from: u64) -> anyhow::Result<Option<(u64, Bytes)>> {
        let found = self.stream.get_first_raw_message_by_subject(self.subject(key), from).await;
        Ok(if_stored(found)?.map(|message| (message.sequence, message.payload)))
    }

    pub async fn drop_before(&self, sequence: u64) -> anyhow::Result<()> {
        // To the server, 1 and below mean "everything".
        if sequence > 1 {
            self.stream.purge().sequence(sequence).await?;
        }
        Ok(())
    }

    /// Makes the stream's leading replica step down, so that another replica answers.
    pub async fn switch_replica(&self) -> anyhow::Result<()> {
        let info = self.stream.get_info().await?;
        if let Some(server) = info.cluster.and_then(|cluster| cluster.leader)
            && self.bus.replicas() > 1
        {
            tracing::warn!(
                "the copy of the {} on {server} may be damaged, so another is tried",
                self.name
            );
            let subject = format!("STREAM.LEADER.STEPDOWN.{}", full_name(self.name));
            let answer: serde_json::Value =
                self.context.request(subject, &serde_json::json!({})).await?;
            ensure!(answer["success"] == true, "nats-server answers: {}", answer["error"]);
        }
        Ok(())
    }

    /// Stores a message if the last sequence is `after`. Returns the sequence that is acknowledged.
    ///
    /// The message has no `Nats-Msg-Id`, because a replicated stream may record the id, fail to
    /// store the message, and then acknowledge every retry as a duplicate.
    pub async fn offer(
        &self,
        key: &str,
        after: u64,
        payload: Bytes,
    ) -> anyhow::Result<Option<u64>> {
        self.bus.require_connection()?;
        let message = PublishMessage::build().payload(payload).expected_last_sequence(after);
        match self.context.send_publish(self.subject(key), message).await?.await {
            Ok(stored) => Ok(Some(stored.sequence)),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
