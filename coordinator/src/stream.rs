//! A JetStream stream with a byte limit, and the envelope of what is stored in one.

use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use async_nats::jetstream::{
    self, Context, ErrorCode,
    context::{GetStreamErrorKind, PublishErrorKind},
    message::{PublishMessage, StreamMessage},
    stream::{DiscardPolicy, LastRawMessageErrorKind, RawMessageError},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use remuda_common::{mistake::Mistake, units};
use tokio::sync::watch;

use crate::bus::Bus;

pub(crate) const FORMAT: u8 = 1;
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// The format version (1 byte), the CRC-32 of the content (4 bytes), then the content.
pub(crate) fn seal(content: &[u8]) -> Bytes {
    [&[FORMAT][..], &crc32fast::hash(content).to_be_bytes(), content].concat().into()
}

pub(crate) fn unseal(sealed: &[u8]) -> anyhow::Result<&[u8]> {
    let ([format, checksum @ ..], content) =
        sealed.split_first_chunk::<5>().context("cut short")?;
    ensure!(*checksum == crc32fast::hash(content).to_be_bytes(), "its checksum is wrong");
    ensure!(*format == FORMAT, "it has format {format}, and this release reads format {FORMAT}");
    Ok(content)
}

pub(crate) fn newer_format(
    what: &str,
    found: impl std::fmt::Display,
    own: impl std::fmt::Display,
) -> Mistake {
    Mistake::new(format!(
        "a newer release wrote {what}, in format {found}; this one reads format {own}"
    ))
    .hint("upgrade remuda; nothing has been changed")
}

/// Another coordinator has written where this one expected to.
#[derive(Debug, thiserror::Error)]
#[error("another coordinator has taken over this cluster, so this one stands down")]
pub(crate) struct Superseded;

pub(crate) enum WhenFull {
    Refuse,
    DropOldest,
}

#[derive(Clone)]
pub(crate) struct Stream {
    pub bus: Bus,
    context: Context,
    stream: jetstream::stream::Stream,
    name: &'static str,
    /// Why appends are not getting through, while that is so.
    trouble: watch::Sender<Option<String>>,
}

fn if_stored(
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
    /// As it is, without making or changing it.
    pub async fn existing(bus: &Bus, name: &'static str) -> anyhow::Result<Option<Self>> {
        let context = jetstream::new(bus.client.clone());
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

    /// Those that are still there, each with its key.
    pub fn read_keyed(
        &self,
        sequences: std::ops::RangeInclusive<u64>,
    ) -> impl futures_util::Stream<Item = anyhow::Result<Option<(String, Bytes)>>> + Unpin + '_
    {
        let get = move |sequence| async move {
            let message = if_stored(self.stream.get_raw_message(sequence).await)?;
            Ok(message.and_then(|message| {
                Some((message.subject.strip_prefix(&self.subject(""))?.to_owned(), message.payload))
            }))
        };
        stream::iter(sequences).map(get).buffered(16)
    }

    pub async fn open(
        bus: &Bus,
        name: &'static str,
        limit: units::Bytes,
        when_full: WhenFull,
    ) -> anyhow::Result<Self> {
        let context = jetstream::new(bus.client.clone());
        let config = jetstream::stream::Config {
            name: full_name(name),
            subjects: vec![format!("remuda.store.{name}.>")],
            max_bytes: limit.0.try_into()?,
            discard: match when_full {
                WhenFull::Refuse => DiscardPolicy::New,
                WhenFull::DropOldest => DiscardPolicy::Old,
            },
            ..Default::default()
        };
        let open = async {
            let stream = context.get_or_create_stream(config.clone()).await?;
            let stored = stream.cached_info().config.clone();
            if stored.max_bytes != config.max_bytes {
                let max_bytes = config.max_bytes;
                context.update_stream(jetstream::stream::Config { max_bytes, ..stored }).await?;
            }
            anyhow::Ok(stream)
        };
        let stream = open.await.with_context(|| format!("cannot open the {name} in JetStream"))?;
        Ok(Self { bus: bus.clone(), context, stream, name, trouble: watch::Sender::new(None) })
    }

    pub fn trouble(&self) -> Option<String> {
        self.trouble.borrow().clone()
    }

    fn subject(&self, key: &str) -> String {
        format!("remuda.store.{}.{key}", self.name)
    }

    /// The first sequence that is still held, and the last ever written.
    pub async fn bounds(&self) -> anyhow::Result<(u64, u64)> {
        let state = self.stream.get_info().await?.state;
        Ok((state.first_sequence.max(1), state.last_sequence))
    }

    async fn get(&self, sequence: u64) -> anyhow::Result<Option<Bytes>> {
        Ok(if_stored(self.stream.get_raw_message(sequence).await)?.map(|message| message.payload))
    }

    /// A run of messages that must all be there, each with its sequence.
    pub fn read(
        &self,
        sequences: std::ops::RangeInclusive<u64>,
    ) -> impl futures_util::Stream<Item = anyhow::Result<(u64, Bytes)>> + Unpin + '_ {
        let get = move |sequence| async move {
            match self.get(sequence).await? {
                Some(payload) => Ok((sequence, payload)),
                None => bail!("record {sequence} of the {} is missing", self.name),
            }
        };
        stream::iter(sequences).map(get).buffered(16)
    }

    pub async fn next_of(&self, key: &str, from: u64) -> anyhow::Result<Option<(u64, Bytes)>> {
        let found = self.stream.get_first_raw_message_by_subject(self.subject(key), from).await;
        Ok(if_stored(found)?.map(|message| (message.sequence, message.payload)))
    }

    pub async fn last_of(&self, key: &str) -> anyhow::Result<Option<Bytes>> {
        let found = self.stream.get_last_raw_message_by_subject(&self.subject(key)).await;
        Ok(if_stored(found)?.map(|message| message.payload))
    }

    pub async fn drop_before(&self, sequence: u64) -> anyhow::Result<()> {
        // To the server, 1 and below mean "everything".
        if sequence > 1 {
            self.stream.purge().sequence(sequence).await?;
        }
        Ok(())
    }

    /// For content that may safely be stored twice.
    pub async fn add(&self, key: &str, payload: Bytes) -> anyhow::Result<()> {
        self.context.publish(self.subject(key), payload).await?.await?;
        Ok(())
    }

    /// Stores `payload` as message `after + 1`, exactly once, trying until the outcome is known.
    pub async fn append(&self, key: &str, after: u64, payload: Bytes) -> Result<u64, Superseded> {
        loop {
            match self.try_append(key, after, &payload).await {
                Ok(is_ours) => {
                    self.trouble.send_replace(None);
                    return if is_ours { Ok(after + 1) } else { Err(Superseded) };
                }
                // The first error names the cause: after a full disk, JetStream just goes silent.
                Err(error) if self.trouble.borrow().is_none() => {
                    let trouble = format!("JetStream cannot write the {}: {error:#}", self.name);
                    tracing::error!("{trouble}; trying again");
                    self.trouble.send_replace(Some(trouble));
                }
                Err(_) => {}
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn try_append(&self, key: &str, after: u64, payload: &Bytes) -> anyhow::Result<bool> {
        if let Some(outage) = self.bus.outage() {
            bail!(outage);
        }
        let message =
            PublishMessage::build().payload(payload.clone()).expected_last_sequence(after);
        match self.context.send_publish(self.subject(key), message).await?.await {
            Ok(stored) => Ok(stored.sequence == after + 1),
            // An earlier try may have been stored, and only its acknowledgement lost.
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => {
                Ok(self.get(after + 1).await?.as_ref() == Some(payload))
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// Joins JSON values into arrays, each as long as fits in `room`, in order.
pub(crate) fn pack(values: Vec<String>, room: usize) -> Vec<String> {
    let mut arrays: Vec<String> = Vec::new();
    for value in values {
        match arrays.last_mut().filter(|array| array.len() + value.len() + 2 <= room) {
            Some(array) => array.extend([",", &value]),
            None => arrays.push(format!("[{value}")),
        }
    }
    arrays.into_iter().map(|array| array + "]").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_damaged_byte_is_noticed() {
        let sealed = seal(b"[1,2]");
        assert_eq!(unseal(&sealed).unwrap(), b"[1,2]");
        for position in 0..sealed.len() {
            let mut damaged = sealed.to_vec();
            damaged[position] ^= 2;
            assert!(unseal(&damaged).is_err() && unseal(&sealed[..position]).is_err());
        }
    }

    #[test]
    fn b1_no_record_outgrows_its_room() {
        let values = ["11", "22", "333", "4"].map(String::from).to_vec();
        assert_eq!(pack(values, 7), ["[11,22]", "[333,4]"]);
    }
}
