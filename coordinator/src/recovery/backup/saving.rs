//! Takes a backup.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use futures_util::TryStreamExt;
use remuda_client::files::PRIVATE;
use remuda_common::VERSION;
use tokio::{io::AsyncWriteExt, sync::mpsc};

use super::{Kind, Manifest, STREAMS, Writer, verify};
use crate::{
    Config, Services,
    artifacts::{Store, part_of},
    auth::key_files,
    ha::ThisHead,
    journal::{append_log::Log, snapshots::Snapshot},
    nats::{
        connection::{Bus, Traffic},
        stream::Stream,
    },
    util::clock::Clock,
};

const PART: usize = 1 << 20;

type Pieces = mpsc::Sender<anyhow::Result<Vec<u8>>>;
/// Each with its first and last sequence.
type Streams = Vec<(Stream, (u64, u64))>;

/// The pieces of the file, from a running cluster. After an error there are no more, and so it never
/// gets its checksum.
pub(crate) fn start(services: Arc<Services>) -> mpsc::Receiver<anyhow::Result<Vec<u8>>> {
    let (sender, pieces) = mpsc::channel(4);
    tokio::spawn(async move {
        if let Err(error) = of_leader(&services, &sender).await {
            tracing::warn!("a backup has failed: {error:#}");
            drop(sender.send(Err(error)).await);
        }
    });
    pieces
}

async fn of_leader(services: &Services, pieces: &Pieces) -> anyhow::Result<()> {
    if let Some(trouble) = services.leader.trouble() {
        anyhow::bail!(trouble);
    }
    // Its own, so that no heartbeat waits behind it.
    let bus = Bus::connect(&services.head.login, Traffic::Monitoring).await?;
    // Or a job could be in neither the state nor the history, or in a history that is ahead of it.
    let standstill = services.history.moving.lock().await;
    let now = services.clock.now();
    let snapshot = services.leader.read(move |cluster| cluster.snapshot(0, now)).await?;
    let streams = streams(&bus).await?;
    drop(standstill);
    write(&services.config, snapshot, streams, Some(&services.store), pieces).await
}

/// Of all that NATS has, while nobody leads.
pub(crate) async fn to_file(
    head: &ThisHead,
    snapshot: Snapshot,
    clock: Clock,
    path: &Path,
) -> anyhow::Result<()> {
    let config = &head.config;
    let (sender, mut pieces) = mpsc::channel(4);
    let streams = streams(&Bus::connect(&head.login, Traffic::Monitoring).await?).await?;
    let store = Store::new(config.clone(), head.login.clone(), part_of(&snapshot.registry)?, clock);
    let produce = async move {
        let store = Some(&store).filter(|_| config.store.is_in_nats());
        write(config, Snapshot { sequence: 0, ..snapshot }, streams, store, &sender).await
    };
    let consume = async {
        let mut file = tokio::fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(PRIVATE)
            .open(path)
            .await?;
        while let Some(piece) = pieces.recv().await {
            file.write_all(&piece?).await?;
        }
        file.flush().await?;
        Ok(file.sync_all().await?)
    };
    tokio::try_join!(produce, consume)?;
    let path = path.to_owned();
    Ok(tokio::task::spawn_blocking(move || verify(&path)).await?.map(drop)?)
}

async fn streams(bus: &Bus) -> anyhow::Result<Streams> {
    let mut streams = Vec::new();
    for name in STREAMS {
        let stream = Stream::existing(bus, name)
            .await?
            .with_context(|| format!("JetStream has lost the {name}"))?;
        let bounds = stream.bounds().await?;
        streams.push((stream, bounds));
    }
    Ok(streams)
}

async fn write(
    config: &Config,
    snapshot: Snapshot,
    streams: Streams,
    store: Option<&Store>,
    pieces: &Pieces,
) -> anyhow::Result<()> {
    let send = async |piece| pieces.send(Ok(piece)).await.ok().context("its reader has gone");
    let key_files = key_files::read(&config.state_dir).await?;
    let stream_limits =
        streams.iter().map(|(stream, _)| (stream.name().to_owned(), stream.limit())).collect();
    let ((cluster, _), taken_at) = snapshot
        .registry
        .identity
        .clone()
        .zip(snapshot.at)
        .context("the cluster has had no leader")?;
    let config = config.text.clone();
    let version = VERSION.to_owned();
    let mut writer = Writer::default();
    let manifest = Manifest { cluster, version, taken_at, config, key_files, stream_limits };
    send(writer.start()).await?;
    send(writer.record(Kind::Manifest, "", &serde_json::to_vec(&manifest)?)).await?;
    for part in
        tokio::task::spawn_blocking(move || serde_json::to_vec(&snapshot)).await??.chunks(PART)
    {
        send(writer.record(Kind::State, "", part)).await?;
    }
    for (stream, (first, last)) in streams {
        let mut messages = stream.read_keyed(first..=last);
        while let Some(message) = messages.try_next().await? {
            if let Some((key, payload)) = message {
                send(writer.record(Kind::Message, &format!("{}.{key}", stream.name()), &payload))
                    .await?;
            }
        }
    }
    if let Some(store) = store {
        for (user, digest) in store.all_chunks().await? {
            if let Some(content) = store.get(&user, digest).await? {
                send(writer.record(Kind::Chunk, user.as_str(), &content)).await?;
            }
        }
    }
    send(writer.end()).await
}
