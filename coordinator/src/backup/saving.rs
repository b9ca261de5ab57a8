//! Takes a backup of a running cluster.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use futures_util::TryStreamExt;
use remuda_common::VERSION;
use remuda_link::files::if_present;
use tokio::sync::mpsc;

use super::{KEY_FILES, Kind, Manifest, STREAMS, Writer};
use crate::{
    Services,
    bus::{Bus, Traffic},
    stream::Stream,
};

const PART: usize = 1 << 20;

/// The pieces of the file. After an error there are no more, and so it never gets its checksum.
pub(crate) fn start(services: Arc<Services>) -> mpsc::Receiver<anyhow::Result<Vec<u8>>> {
    let (sender, pieces) = mpsc::channel(4);
    tokio::spawn(async move {
        if let Err(error) = write(&services, &sender).await {
            tracing::warn!("a backup has failed: {error:#}");
            drop(sender.send(Err(error)).await);
        }
    });
    pieces
}

async fn write(
    services: &Services,
    sender: &mpsc::Sender<anyhow::Result<Vec<u8>>>,
) -> anyhow::Result<()> {
    let send = async |piece| sender.send(Ok(piece)).await.ok().context("its reader has gone");
    if let Some(trouble) = services.leader.trouble() {
        anyhow::bail!(trouble);
    }
    // Its own, so that no heartbeat waits behind it.
    let bus = Bus::connect(&services.login, Traffic::Monitoring).await?;
    // Or a job could be in neither the state nor the history, or in a history that is ahead of it.
    let standstill = services.history.moving.lock().await;
    let snapshot = services.leader.read(|cluster| cluster.snapshot(0)).await?;
    let (taken_at, mut streams) = (services.clock.now(), Vec::new());
    for name in STREAMS {
        let stream = Stream::existing(&bus, name)
            .await?
            .with_context(|| format!("JetStream has lost the {name}"))?;
        streams.push((name, stream.bounds().await?, stream));
    }
    drop(standstill);

    let mut key_files = BTreeMap::new();
    for name in KEY_FILES {
        let content =
            if_present(tokio::fs::read_to_string(services.config.state_dir.join(name)).await)?;
        key_files.extend(content.map(|content| (name.to_owned(), content)));
    }
    let config = services.config.text.clone();
    let stream_limits =
        streams.iter().map(|(name, _, stream)| ((*name).to_owned(), stream.limit())).collect();
    let (cluster, version, mut writer) =
        (services.cluster.clone(), VERSION.to_owned(), Writer::default());
    let incarnation =
        snapshot.registry.identity.as_ref().map_or(1, |(_, incarnation)| *incarnation);
    let manifest =
        Manifest { cluster, incarnation, version, taken_at, config, key_files, stream_limits };
    send(writer.start()).await?;
    send(writer.record(Kind::Manifest, "", &serde_json::to_vec(&manifest)?)).await?;

    for part in
        tokio::task::spawn_blocking(move || serde_json::to_vec(&snapshot)).await??.chunks(PART)
    {
        send(writer.record(Kind::State, "", part)).await?;
    }
    for (name, (first, last), stream) in streams {
        let mut messages = stream.read_keyed(first..=last);
        while let Some(message) = messages.try_next().await? {
            if let Some((key, payload)) = message {
                send(writer.record(Kind::Message, &format!("{name}.{key}"), &payload)).await?;
            }
        }
    }
    for (user, digest) in services.store.all_chunks().await? {
        if let Some(content) = services.store.get(&user, digest).await? {
            send(writer.record(Kind::Chunk, user.as_str(), &content)).await?;
        }
    }
    send(writer.end()).await
}
