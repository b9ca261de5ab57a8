//! Takes a backup.

use std::{io, mem, path::Path, sync::Arc};

use anyhow::Context;
use futures_util::TryStreamExt;
use remuda_client::files::PRIVATE;
use remuda_common::{VERSION, base::ids::ClusterId};
use tokio::{io::AsyncWriteExt, sync::mpsc};

use super::{Manifest, RecordKind, STREAMS, Writer, encryption::Encryptor, verify};
use crate::{
    artifacts::{Store, namespace_of},
    auth::{age_keys::PublicKey, key_files},
    config::Config,
    history::History,
    journal::snapshots::Snapshot,
    leader::Handle,
    nats::{
        connection::{Bus, Login, Traffic},
        stream::{Bounds, Stream},
    },
    util::clock::Clock,
};

/// The size of each record of the snapshot.
const STATE_PART_SIZE: usize = 1 << 20;
/// The size of each piece of an encrypted backup, apart from the last.
const MIN_PIECE_SIZE: usize = 64 << 10;

type Pieces = mpsc::Sender<anyhow::Result<Vec<u8>>>;
/// The streams to copy, each with the range that it had when the snapshot was taken.
type Streams = Vec<(Stream, Bounds)>;

/// What a backup of a running cluster reads.
#[derive(Clone)]
pub(crate) struct LiveBackup {
    pub config: Arc<Config>,
    pub login: Login,
    pub leader: Handle,
    pub history: Arc<History>,
    pub store: Arc<Store>,
    pub clock: Clock,
}

impl LiveBackup {
    /// Starts a backup that is encrypted to `keys`, and returns the pieces of its file. No piece follows
    /// an error, so a failed backup never gets its checksum.
    pub fn start(
        &self,
        cluster: ClusterId,
        keys: Vec<PublicKey>,
    ) -> mpsc::Receiver<anyhow::Result<Vec<u8>>> {
        let (sender, pieces) = mpsc::channel(4);
        let backup = self.clone();
        tokio::spawn(async move {
            if let Err(error) = backup.run_encrypted(cluster, keys, sender.clone()).await {
                tracing::warn!("a backup has failed: {error:#}");
                let _reader_may_be_gone = sender.send(Err(error)).await;
            }
        });
        pieces
    }

    async fn run_encrypted(
        &self,
        cluster: ClusterId,
        keys: Vec<PublicKey>,
        pieces: Pieces,
    ) -> anyhow::Result<()> {
        let (sender, mut plaintext): (Pieces, _) = mpsc::channel(4);
        let now = self.clock.now();
        let encrypting = tokio::task::spawn_blocking(move || {
            let output = PieceWriter { pieces, pending: Vec::new() };
            let mut encryptor = Encryptor::new(output, cluster, now, &keys)?;
            while let Some(piece) = plaintext.blocking_recv() {
                encryptor.add(&piece?)?;
            }
            anyhow::Ok(encryptor)
        });
        let produced = self.run(&sender).await;
        drop(sender);
        let encryptor = encrypting.await??;
        produced?;
        Ok(tokio::task::spawn_blocking(move || encryptor.finish()).await??)
    }

    async fn run(&self, pieces: &Pieces) -> anyhow::Result<()> {
        if let Some(trouble) = self.leader.trouble() {
            anyhow::bail!(trouble);
        }
        // A backup has its own connection, so that no heartbeat waits behind it.
        let bus = Bus::connect(&self.login, Traffic::Monitoring).await?;
        // The index may have usage that the history's stream has dropped.
        let retention = self.config.limits.history_retention;
        bus.retry_during_election(|| self.history.save_totals(self.clock, retention)).await?;
        // Without the pause, a job could be in neither the state nor the history, or the history
        // could be ahead of the state.
        let pause = self.history.pause_archiving().await;
        let now = self.clock.now();
        let snapshot = self.leader.read(move |cluster| cluster.snapshot(0, now)).await?;
        let streams = bus.retry_during_election(|| streams(&bus)).await?;
        drop(pause);
        write(&self.config, snapshot, streams, Some(&self.store), pieces).await
    }
}

/// Sends what is written to it as pieces. It blocks.
struct PieceWriter {
    pieces: Pieces,
    pending: Vec<u8>,
}

impl io::Write for PieceWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend_from_slice(bytes);
        if self.pending.len() >= MIN_PIECE_SIZE {
            io::Write::flush(self)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let sent = self.pieces.blocking_send(Ok(mem::take(&mut self.pending)));
        sent.map_err(|_| io::Error::other("its reader has gone"))
    }
}

/// Saves everything that NATS holds to a file, and checks the file. Nobody may lead meanwhile. The
/// file is not encrypted, so it must stay in the state directory, beside the keys that it holds.
pub(crate) async fn to_file(
    config: &Arc<Config>,
    login: &Login,
    snapshot: Snapshot,
    clock: Clock,
    path: &Path,
) -> anyhow::Result<()> {
    let (sender, mut pieces) = mpsc::channel(4);
    let streams = streams(&Bus::connect(login, Traffic::Monitoring).await?).await?;
    let store = Store::new(config.clone(), login.clone(), namespace_of(&snapshot.registry)?, clock);
    let produce = async move {
        let store = if config.store.is_in_nats() { Some(&store) } else { None };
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
    tokio::task::spawn_blocking(move || verify(&path, &[])).await??;
    Ok(())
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
    let (Some((cluster, _)), Some(taken_at)) = (snapshot.registry.identity.clone(), snapshot.at)
    else {
        anyhow::bail!("the cluster has had no leader");
    };
    let config = config.text.clone();
    let version = VERSION.to_owned();
    let mut writer = Writer::default();
    let manifest = Manifest { cluster, version, taken_at, config, key_files, stream_limits };
    send(writer.start()).await?;
    send(writer.record(RecordKind::Manifest, "", &serde_json::to_vec(&manifest)?)).await?;
    let state = tokio::task::spawn_blocking(move || serde_json::to_vec(&snapshot)).await??;
    for part in state.chunks(STATE_PART_SIZE) {
        send(writer.record(RecordKind::State, "", part)).await?;
    }
    for (stream, Bounds { first, last }) in streams {
        let mut messages = stream.read_stored(first..=last);
        while let Some(message) = messages.try_next().await? {
            let name = format!("{}.{}", stream.name(), message.key);
            send(writer.record(RecordKind::Message, &name, &message.payload)).await?;
        }
    }
    if let Some(store) = store {
        for (user, digest) in store.all_chunks().await? {
            if let Some(content) = store.get(&user, digest).await? {
                send(writer.record(RecordKind::Chunk, user.as_str(), &content)).await?;
            }
        }
    }
    send(writer.end()).await
}
