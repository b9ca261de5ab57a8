//! Chunks in a stream of their own. Each chunk is a series of messages on one subject.

use anyhow::Context as _;
use async_nats::jetstream::{
    self, Context,
    stream::{Config, DirectGetErrorKind, Stream},
};
use bytes::Bytes;
use futures_util::TryStreamExt;
use remuda_common::base::{ids::UserName, units};

use super::backend::{CopyName, ListedCopy};
use crate::nats::{
    connection::{Bus, Login, Traffic},
    stream::{if_stored, require_stored},
};

const SUBJECT: &str = "remuda.store.files";

pub(super) struct JetStream {
    /// A connection of its own, so that no heartbeat and no write to the journal waits behind
    /// files.
    bus: Bus,
    context: Context,
    stream: Stream,
}

/// The subject of one copy. The user's name is in hexadecimal, because it may contain dots.
fn subject(user: &UserName, name: CopyName) -> String {
    format!("{SUBJECT}.{}.{name}", hex::encode(user.as_str()))
}

/// The inverse of [`subject`]. `messages` is the number of messages that the subject has.
fn parse_subject(subject: &str, messages: usize) -> Option<ListedCopy> {
    let (user, name) = subject.strip_prefix(SUBJECT)?.strip_prefix('.')?.split_once('.')?;
    let user = String::from_utf8(hex::decode(user).ok()?).ok()?.parse().ok()?;
    let name: CopyName = name.parse().ok()?;
    Some(ListedCopy { user, name, is_complete: messages == usize::from(name.parts) })
}

impl JetStream {
    pub async fn open(login: &Login, size: units::Bytes) -> anyhow::Result<Self> {
        let bus = Bus::connect(login, Traffic::Control).await?;
        let context = jetstream::new(bus.client.clone());
        // The server holds a few of a stream's blocks in memory, and makes them half as large where
        // the stream is limited by subject and not by bytes. So the stream has no byte limit, and the
        // coordinator enforces `size` itself.
        let config = Config {
            name: "REMUDA_FILES".to_owned(),
            subjects: vec![format!("{SUBJECT}.>")],
            max_messages_per_subject: u16::MAX.into(),
            allow_direct: true,
            num_replicas: bus.replicas(),
            ..Default::default()
        };
        // This second, empty stream reserves `size` in the server. Without it, files could take the
        // space that the server has promised to the journal.
        let reservation = Config {
            name: "REMUDA_FILES_ROOM".to_owned(),
            subjects: vec![format!("{SUBJECT}-room")],
            // The extra is for the subjects, and for chunks that are about to be deleted.
            max_bytes: (size + size.share(1, 50) + units::Bytes::mib(64)).0.try_into()?,
            num_replicas: bus.replicas(),
            ..Default::default()
        };
        let open = async {
            context.create_or_update_stream(reservation).await?;
            context.create_or_update_stream(config.clone()).await?;
            anyhow::Ok(context.get_stream(&config.name).await?)
        };
        let stream = open.await.context("JetStream refuses its stream; nats-server's max_file_store must have room for store.size")?;
        Ok(Self { bus, context, stream })
    }

    pub fn part_size(&self) -> usize {
        self.bus.record_room()
    }

    pub async fn list(&self) -> anyhow::Result<Vec<ListedCopy>> {
        let subjects = self.stream.info_with_subjects(format!("{SUBJECT}.>")).await?;
        Ok(subjects
            .try_filter_map(async |(subject, count)| Ok(parse_subject(&subject, count)))
            .try_collect()
            .await?)
    }

    pub async fn put(
        &self,
        user: &UserName,
        name: CopyName,
        mut content: Bytes,
    ) -> anyhow::Result<()> {
        self.bus.require_connection()?;
        let part_size = content.len().div_ceil(name.parts.into());
        for _ in 0..name.parts {
            let part = content.split_to(part_size.min(content.len()));
            require_stored(self.context.publish(subject(user, name), part).await?.await?)?;
        }
        Ok(())
    }

    pub async fn get(&self, user: &UserName, name: CopyName) -> anyhow::Result<Option<Bytes>> {
        self.bus.require_connection()?;
        let mut content = Vec::with_capacity(name.size as usize);
        let mut from = 1;
        for _ in 0..name.parts {
            let part = match self
                .stream
                .direct_get_next_for_subject(subject(user, name), Some(from))
                .await
            {
                Err(error) if error.kind() == DirectGetErrorKind::NotFound => {
                    // Any replica may answer a direct get, even one that is behind. Only the stream's
                    // leader answers this kind of request.
                    let found = self
                        .stream
                        .get_first_raw_message_by_subject(subject(user, name), from)
                        .await;
                    let Some(part) = if_stored(found)? else { return Ok(None) };
                    part
                }
                other => other?,
            };
            content.extend_from_slice(&part.payload);
            from = part.sequence + 1;
        }
        Ok(Some(content.into()))
    }

    pub async fn delete(&self, user: &UserName, name: CopyName) -> anyhow::Result<()> {
        self.bus.require_connection()?;
        self.stream.purge().filter(subject(user, name)).await?;
        Ok(())
    }
}
