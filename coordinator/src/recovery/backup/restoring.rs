//! Fills an empty JetStream from a backup, and reads it all back. The journal's first record comes
//! afterwards, so a restore that is cut short just begins again.

use std::{
    collections::{BTreeMap, VecDeque},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, ensure};
use futures_util::{TryStreamExt, future::try_join_all};
use remuda_common::{base::ids::UserName, job::bundle::Digest, protocol::heads::Roster};
use tokio::task::spawn_blocking;

use super::{BackupReader, Manifest, PENDING, Record, RecordKind, STREAMS};
use crate::{
    artifacts::{Store, namespace_of},
    auth::listing::this_head,
    config::Config,
    journal::{
        append_log::AppendLog,
        jetstream::{self, SNAPSHOTS},
        snapshots::{Snapshot, Snapshots},
    },
    nats::{
        connection::{Bus, Login, Traffic},
        stream::{Bounds, Stream, WhenFull},
    },
    util::clock::Clock,
};

const MAX_MESSAGES_IN_FLIGHT: usize = 16;

/// Restores the backup that `remuda restore` has left, if there is one. Returns a description of
/// what was restored.
pub(crate) async fn if_pending(
    config: &Arc<Config>,
    login: &Login,
) -> anyhow::Result<Option<String>> {
    let path = config.state_dir.join(PENDING);
    if !tokio::fs::try_exists(&path).await? {
        return Ok(None);
    }
    let bus = Bus::connect(login, Traffic::Monitoring).await?;
    if !jetstream::is_blank(&bus).await? {
        tracing::warn!(
            "JetStream still has this cluster, which is newer than the backup, so that goes on"
        );
        return Ok(Some("only the keys, since JetStream still had the cluster".to_owned()));
    }
    let manifest = fill(config, login, &bus, &path, account_for_lost_time).await?;
    Ok(Some(format!("the backup of {:#}", manifest.taken_at)))
}

/// Adjusts a state for whatever happened after its backup, and makes this head its only one.
fn account_for_lost_time(manifest: &Manifest, snapshot: &mut Snapshot) {
    let now = Clock::start().now();
    snapshot.records.skip_job_ids(now.since(manifest.taken_at));
    snapshot.records.await_review();
    let registry = &mut snapshot.registry;
    registry.restored_as = registry.identity.as_ref().map(|(_, incarnation)| *incarnation);
    registry.go_back(now, Some(manifest.taken_at));
    // A recovery key may have been removed since the backup, because it had leaked.
    registry.recovery_keys.clear();
    // The disks of the other heads have the keys that come back, so `status` asks for a rotation.
    if registry.roster.heads.len() > 1 {
        let others = registry.roster.heads.iter().filter(|head| head.hostname != this_head());
        Arc::make_mut(&mut registry.rotation).removed_heads.extend(others.cloned());
    }
    registry.roster = Roster { revision: registry.roster.revision + 1, ..Roster::default() }.into();
}

/// Restores a backup after which nothing has happened, as when the store moves to three heads.
pub(crate) async fn unchanged(
    config: &Arc<Config>,
    login: &Login,
    bus: &Bus,
    path: &Path,
) -> anyhow::Result<()> {
    ensure!(jetstream::is_blank(bus).await?, "the new store has a journal already");
    fill(config, login, bus, path, |_, _| ()).await?;
    Ok(())
}

/// A backup that is read without blocking, with one record of look-ahead.
struct Records {
    /// Gone while a blocking thread has it.
    reader: Option<BackupReader>,
    peeked: Option<Record>,
}

impl Records {
    async fn next(&mut self) -> anyhow::Result<Option<Record>> {
        if let Some(record) = self.peeked.take() {
            return Ok(Some(record));
        }
        let Some(mut reader) = self.reader.take() else { return Ok(None) };
        let (record, reader) = spawn_blocking(move || (reader.next(), reader)).await?;
        let record = record?;
        if record.is_some() {
            self.reader = Some(reader);
        }
        Ok(record)
    }

    /// Reads the parts of the snapshot, which follow the manifest.
    async fn read_snapshot(&mut self) -> anyhow::Result<Snapshot> {
        let mut content = Vec::new();
        while let Some(record) = self.next().await? {
            if record.kind != RecordKind::State {
                self.peeked = Some(record);
                break;
            }
            content.extend(record.content);
        }
        Ok(spawn_blocking(move || serde_json::from_slice(&content)).await??)
    }
}

/// A stream that is being filled, with the checksum of each message that it has been sent.
struct RestoredStream {
    stream: Stream,
    checksums: Vec<u32>,
}

type RestoredStreams = BTreeMap<&'static str, RestoredStream>;

async fn fill(
    config: &Arc<Config>,
    login: &Login,
    bus: &Bus,
    path: &Path,
    adjust: fn(&Manifest, &mut Snapshot),
) -> anyhow::Result<Manifest> {
    let path = path.to_owned();
    let clock = Clock::start();
    let (reader, manifest) = spawn_blocking(move || BackupReader::open(&path)).await??;
    let mut records = Records { reader: Some(reader), peeked: None };
    jetstream::open_journal(bus).await?;
    tracing::info!("restoring the backup of {:#}", manifest.taken_at);
    let mut streams = recreate_streams(bus, &manifest).await?;

    let mut snapshot = records.read_snapshot().await?;
    snapshot.registry.reincarnate(clock.now());
    adjust(&manifest, &mut snapshot);
    let part = namespace_of(&snapshot.registry)?;
    let open_store = || Store::new(config.clone(), login.clone(), part.clone(), clock);
    let chunks = copy_records(&mut records, &mut streams, &open_store()).await?;

    for restored in streams.values() {
        restored.read_back().await?;
    }
    // A store that is opened again knows only what its backend really has.
    let store = open_store();
    for (user, digest) in chunks {
        let is_stored = store.get(&user, digest).await?.is_some();
        ensure!(is_stored, "chunk {digest} of {user} does not read back");
    }
    Snapshots::open(bus).await?.start_from(snapshot).await?;
    Ok(manifest)
}

/// Deletes what an earlier try has left, and makes the backup's streams, empty.
async fn recreate_streams(bus: &Bus, manifest: &Manifest) -> anyhow::Result<RestoredStreams> {
    for name in STREAMS.into_iter().chain([SNAPSHOTS]) {
        if let Some(stream) = Stream::existing(bus, name).await? {
            stream.delete().await?;
        }
    }
    let mut streams = BTreeMap::new();
    for name in STREAMS {
        if let Some(limit) = manifest.stream_limits.get(name) {
            let stream = Stream::open(bus, name, *limit, WhenFull::DropOldest).await?;
            streams.insert(name, RestoredStream { stream, checksums: Vec::new() });
        }
    }
    Ok(streams)
}

/// Copies the remaining records to their streams and to the store. Returns the chunks among them.
async fn copy_records(
    records: &mut Records,
    streams: &mut RestoredStreams,
    store: &Store,
) -> anyhow::Result<Vec<(UserName, Digest)>> {
    let mut chunks = Vec::new();
    let mut in_flight = VecDeque::new();
    while let Some(Record { kind, name, content }) = records.next().await? {
        if kind == RecordKind::Chunk {
            // The messages come first. Their acknowledgements must not wait behind all the chunks.
            try_join_all(in_flight.drain(..)).await?;
            let user: UserName = name.parse()?;
            chunks.push((user.clone(), Digest::of(&content)));
            store.restore_chunk(&user, content.into()).await?;
            continue;
        }
        let unknown = || format!("{name} is in no stream");
        let (stream_name, key) = name.split_once('.').with_context(unknown)?;
        let restored = streams.get_mut(stream_name).with_context(unknown)?;
        restored.checksums.push(crc32fast::hash(&content));
        in_flight.push_back(restored.stream.begin_to_add(key, content.into()).await?);
        if in_flight.len() > MAX_MESSAGES_IN_FLIGHT
            && let Some(oldest) = in_flight.pop_front()
        {
            oldest.await?;
        }
    }
    try_join_all(in_flight).await?;
    Ok(chunks)
}

impl RestoredStream {
    async fn read_back(&self) -> anyhow::Result<()> {
        // A stream that was full may have dropped a few of its oldest messages again.
        let Bounds { first, last } = self.stream.bounds().await?;
        let name = self.stream.name();
        let expected = self.checksums.len();
        ensure!(last == expected as u64, "the {name} has {last} records in place of {expected}");
        let mut records = self.stream.read(first..=last);
        while let Some((sequence, content)) = records.try_next().await? {
            ensure!(
                crc32fast::hash(&content) == self.checksums[sequence as usize - 1],
                "record {sequence} of the {name} does not read back"
            );
        }
        Ok(())
    }
}
