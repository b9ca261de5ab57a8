//! Fills an empty JetStream from a backup. The journal comes last, so a restore that is cut short
//! just begins again.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use tokio::task::spawn_blocking;

use super::{Kind, PENDING, Reader, Record, STREAMS};
use crate::{
    Config,
    bus::{Bus, Login},
    journal,
    leader::Clock,
    snapshots::{Snapshot, Snapshots},
    store::{Store, part_of},
    stream::{Stream, WhenFull},
};

/// Says what it has restored, if there was anything.
pub(crate) async fn run(
    config: &Arc<Config>,
    bus: &Bus,
    login: &Login,
    clock: Clock,
) -> anyhow::Result<Option<String>> {
    let path = config.state_dir.join(PENDING);
    if !tokio::fs::try_exists(&path).await? {
        return Ok(None);
    }
    if !journal::is_blank(bus).await? {
        tracing::warn!(
            "JetStream still has this cluster, which is newer than the backup, so that goes on"
        );
        return Ok(Some("only the keys, since JetStream still had the cluster".to_owned()));
    }
    let (mut reader, manifest) = spawn_blocking(move || Reader::open(&path)).await??;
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
        streams.insert(name, Stream::open(bus, name, limit, WhenFull::DropOldest).await?);
    }
    // By the clock, so that it rises even if the same backup is restored a second time.
    let incarnation =
        u32::try_from(clock.now().millis() / 1000).unwrap_or(0).max(manifest.incarnation + 1);
    let store =
        Store::new(config.clone(), login.clone(), part_of(&manifest.cluster, incarnation)?, clock);
    let mut state = Vec::new();
    loop {
        let record;
        (record, reader) = spawn_blocking(move || (reader.next(), reader)).await?;
        let Some(Record { kind, name, content }) = record? else { break };
        match kind {
            Kind::State => state.extend(content),
            Kind::Message => {
                let found = name
                    .split_once('.')
                    .and_then(|(stream, key)| Some((streams.get(stream)?, key)));
                let (stream, key) = found.with_context(|| format!("{name} is in no stream"))?;
                stream.add(key, content.into()).await?;
            }
            Kind::Chunk => store.bring_back(&name.parse()?, content.into()).await?,
            Kind::Manifest | Kind::End => {}
        }
    }
    let (mut snapshots, _) = Snapshots::open(bus, journal::open(bus).await?).await?;
    let mut snapshot: Snapshot = serde_json::from_slice(&state)?;
    snapshot.records.skip_job_ids(clock.now().since(manifest.taken_at));
    snapshot.registry.identity = Some((manifest.cluster, incarnation));
    // Twice, since there is no journal to fall back on.
    snapshots.save(snapshot.clone()).await?;
    snapshots.save(snapshot).await?;
    Ok(Some(format!("the backup of {:#}", manifest.taken_at)))
}
