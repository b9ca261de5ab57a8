//! Fills an empty JetStream from a backup, and reads it all back. The journal's first record comes
//! afterwards, so a restore that is cut short just begins again.

use std::{
    collections::{BTreeMap, VecDeque},
    path::Path,
};

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use remuda_common::{base::ids::UserName, job::bundle::Digest, protocol::heads::Roster};
use tokio::task::spawn_blocking;

use super::{Kind, Manifest, PENDING, Reader, Record, STREAMS};
use crate::{
    artifacts::{Store, part_of},
    ha::ThisHead,
    journal::{
        append_log::Log,
        snapshots::{Snapshot, Snapshots},
        writer,
    },
    nats::{
        connection::{Bus, Traffic},
        stream::{Stream, WhenFull},
    },
    util::clock::Clock,
};

const MESSAGES_UNDER_WAY: usize = 16;

/// For `remuda restore`. Says what it has restored, if there was anything.
pub(crate) async fn if_pending(head: &ThisHead) -> anyhow::Result<Option<String>> {
    let path = head.config.state_dir.join(PENDING);
    if !tokio::fs::try_exists(&path).await? {
        return Ok(None);
    }
    let bus = Bus::connect(&head.login, Traffic::Monitoring).await?;
    if !writer::is_blank(&bus).await? {
        tracing::warn!(
            "JetStream still has this cluster, which is newer than the backup, so that goes on"
        );
        return Ok(Some("only the keys, since JetStream still had the cluster".to_owned()));
    }
    let go_back = |manifest: &Manifest, Snapshot { registry, records, .. }: &mut Snapshot| {
        let now = Clock::start().now();
        records.skip_job_ids(now.since(manifest.taken_at));
        registry.restored_as = registry.identity.as_ref().map(|(_, incarnation)| *incarnation);
        registry.went_back_at = Some(now);
        registry.roster =
            Roster { revision: registry.roster.revision + 1, ..Roster::default() }.into();
    };
    let manifest = fill(head, &bus, &path, go_back).await?;
    Ok(Some(format!("the backup of {:#}", manifest.taken_at)))
}

/// For a backup after which nothing has happened.
pub(crate) async fn as_it_was(head: &ThisHead, bus: &Bus, path: &Path) -> anyhow::Result<()> {
    ensure!(writer::is_blank(bus).await?, "the new store has a journal already");
    fill(head, bus, path, |_, _| ()).await.map(drop)
}

async fn next(mut reader: Reader) -> anyhow::Result<(Option<Record>, Reader)> {
    Ok(spawn_blocking(move || reader.next().map(|record| (record, reader))).await??)
}

async fn fill(
    head: &ThisHead,
    bus: &Bus,
    path: &Path,
    adjust: impl FnOnce(&Manifest, &mut Snapshot),
) -> anyhow::Result<Manifest> {
    let path = path.to_owned();
    let clock = Clock::start();
    let (mut reader, manifest) = spawn_blocking(move || Reader::open(&path)).await??;
    writer::open(bus).await?;
    tracing::info!("restoring the backup of {:#}", manifest.taken_at);
    for name in STREAMS.into_iter().chain(["snapshots"]) {
        if let Some(stream) = Stream::existing(bus, name).await? {
            stream.delete().await?;
        }
    }
    let mut streams = BTreeMap::new();
    for (name, limit) in
        STREAMS.into_iter().filter_map(|name| Some((name, *manifest.stream_limits.get(name)?)))
    {
        streams.insert(
            name,
            (Stream::open(bus, name, limit, WhenFull::DropOldest).await?, Vec::new()),
        );
    }

    let mut state = Vec::new();
    let mut record;
    loop {
        (record, reader) = next(reader).await?;
        let Some(part) = record.as_ref().filter(|record| record.kind == Kind::State) else { break };
        state.extend(&part.content);
    }
    let mut snapshot: Snapshot = spawn_blocking(move || serde_json::from_slice(&state)).await??;
    snapshot.registry.reincarnate(clock.now());
    adjust(&manifest, &mut snapshot);
    let part = part_of(&snapshot.registry)?;
    let open_store = || Store::new(head.config.clone(), head.login.clone(), part.clone(), clock);

    let store = open_store();
    let mut chunks = Vec::new();
    let mut under_way = VecDeque::new();
    while let Some(Record { kind, name, content }) = record {
        if kind == Kind::Chunk {
            let user: UserName = name.parse()?;
            chunks.push((user.clone(), Digest::of(&content)));
            store.bring_back(&user, content.into()).await?;
        } else {
            let found = name
                .split_once('.')
                .and_then(|(stream, key)| Some((streams.get_mut(stream)?, key)));
            let ((stream, checksums), key) =
                found.with_context(|| format!("{name} is in no stream"))?;
            checksums.push(crc32fast::hash(&content));
            under_way.push_back(stream.begin_to_add(key, content.into()).await?);
        }
        while let Some(oldest) = (under_way.len() > MESSAGES_UNDER_WAY || kind == Kind::Chunk)
            .then(|| under_way.pop_front())
            .flatten()
        {
            oldest.await?;
        }
        (record, reader) = next(reader).await?;
    }
    futures_util::future::try_join_all(under_way).await?;

    for (stream, checksums) in streams.values() {
        read_back(stream, checksums).await?;
    }
    let store = open_store();
    for (user, digest) in chunks {
        ensure!(
            store.get(&user, digest).await?.is_some(),
            "chunk {digest} of {user} does not read back"
        );
    }
    Snapshots::open(bus).await?.start_from(snapshot).await?;
    Ok(manifest)
}

/// One that was full may have dropped a few of its oldest again.
async fn read_back(stream: &Stream, checksums: &[u32]) -> anyhow::Result<()> {
    let (first, last) = stream.bounds().await?;
    let name = stream.name();
    ensure!(
        last == checksums.len() as u64,
        "the {name} has {last} records in place of {}",
        checksums.len()
    );
    let mut records = stream.read(first..=last);
    while let Some((sequence, content)) = records.try_next().await? {
        ensure!(
            crc32fast::hash(&content) == checksums[sequence as usize - 1],
            "record {sequence} of the {name} does not read back"
        );
    }
    Ok(())
}
