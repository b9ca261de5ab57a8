//! A JetStream stream with a byte limit.

use anyhow::{Context as _, ensure};
use async_nats::jetstream::{
    self, Context, ErrorCode,
    context::{GetStreamErrorKind, PublishErrorKind},
    message::{PublishMessage, StreamMessage},
    stream::{DiscardPolicy, LastRawMessageErrorKind, RawMessageError},
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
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

/// How many sequences [`Stream::read_stored`] tries before it asks where the next message is.
const READ_WINDOW: u64 = 64;

/// A message of a stream.
pub(crate) struct Message {
    pub sequence: u64,
    pub key: String,
    pub payload: Bytes,
}

/// How full a stream is, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Space {
    pub used: u64,
    pub limit: u64,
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

    /// Reads the messages in a range that are still stored. A long run of deleted messages costs
    /// one request.
    pub fn read_stored(
        &self,
        sequences: std::ops::RangeInclusive<u64>,
    ) -> impl futures_util::Stream<Item = anyhow::Result<Message>> + Unpin + Send + '_ {
        let (first, last) = sequences.into_inner();
        let windows = stream::try_unfold(first, move |from| self.read_window(from, last));
        windows.map_ok(|window| stream::iter(window).map(anyhow::Ok)).try_flatten().boxed()
    }

    /// The next few messages from `from` to `last`, and the sequence to continue from.
    async fn read_window(
        &self,
        from: u64,
        last: u64,
    ) -> anyhow::Result<Option<(Vec<Message>, u64)>> {
        if from > last {
            return Ok(None);
        }
        let next = self.next_matching(">", from).await?;
        let Some(first) = next.filter(|first| first.sequence <= last) else { return Ok(None) };
        let end = last.min(first.sequence + READ_WINDOW);
        let gets = stream::iter(first.sequence + 1..=end).map(|sequence| self.message(sequence));
        let rest: Vec<_> = gets.buffered(16).try_collect().await?;
        Ok(Some((std::iter::once(first).chain(rest.into_iter().flatten()).collect(), end + 1)))
    }

    async fn message(&self, sequence: u64) -> anyhow::Result<Option<Message>> {
        self.as_message(self.stream.get_raw_message(sequence).await)
    }

    fn as_message(
        &self,
        found: Result<StreamMessage, RawMessageError>,
    ) -> anyhow::Result<Option<Message>> {
        let Some(StreamMessage { subject, sequence, payload, .. }) = if_stored(found)? else {
            return Ok(None);
        };
        let key = subject.strip_prefix(&self.subject("")).context("a message has no key")?;
        Ok(Some(Message { sequence, key: key.to_owned(), payload }))
    }

    /// The first message from sequence `from` on whose key matches a pattern with NATS's wildcards.
    pub async fn next_matching(&self, pattern: &str, from: u64) -> anyhow::Result<Option<Message>> {
        let subject = self.subject(pattern);
        self.as_message(self.stream.get_first_raw_message_by_subject(subject, from).await)
    }

    /// The latest message with this key.
    pub async fn last_message_of(&self, key: &str) -> anyhow::Result<Option<Message>> {
        self.as_message(self.stream.get_last_raw_message_by_subject(&self.subject(key)).await)
    }

    /// Calls `visit` with each key that matches a pattern, and with the number of its messages.
    pub async fn list_keys(
        &self,
        pattern: &str,
        mut visit: impl FnMut(&str, usize) + Send,
    ) -> anyhow::Result<()> {
        let prefix = self.subject("");
        let mut subjects = self.stream.info_with_subjects(self.subject(pattern)).await?;
        self.require_leader(&subjects.info)?;
        while let Some((subject, count)) = subjects.try_next().await? {
            visit(subject.strip_prefix(&prefix).context("a message has no key")?, count);
        }
        Ok(())
    }

    pub async fn space(&self) -> anyhow::Result<Space> {
        let info = self.stream.get_info().await?;
        Ok(Space { used: info.state.bytes, limit: info.config.max_bytes.unsigned_abs() })
    }

    /// Deletes one message. It is no error if the message is gone already.
    pub async fn remove(&self, sequence: u64) -> anyhow::Result<()> {
        // By default the server would also overwrite the message on its disk.
        let request = serde_json::json!({ "seq": sequence, "no_erase": true });
        let subject = format!("STREAM.MSG.DELETE.{}", full_name(self.name));
        let answer: serde_json::Value = self.context.request(subject, &request).await?;
        let is_gone = answer["success"] == true || self.message(sequence).await?.is_none();
        ensure!(is_gone, "nats-server answers: {}", answer["error"]);
        Ok(())
    }

    /// During an election, any replica may answer with its own stale state.
    fn require_leader(&self, info: &jetstream::stream::Info) -> anyhow::Result<()> {
        ensure!(
            info.cluster.as_ref().is_none_or(|cluster| cluster.leader.is_some()),
            "the replicas of the {} have no leader",
            self.name
        );
        Ok(())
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
        Ok(self.last_message_of(key).await?.map(|message| message.payload))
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
        self.require_leader(&info)?;
        Ok(Bounds { first: info.state.first_sequence.max(1), last: info.state.last_sequence })
    }

    pub async fn get(&self, sequence: u64) -> anyhow::Result<Option<Bytes>> {
        Ok(if_stored(self.stream.get_raw_message(sequence).await)?.map(|message| message.payload))
    }

    /// The first message with this key from sequence `from` on, with its sequence.
    pub async fn next_of(&self, key: &str, from: u64) -> anyhow::Result<Option<(u64, Bytes)>> {
        let found = self.next_matching(key, from).await?;
        Ok(found.map(|message| (message.sequence, message.payload)))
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
