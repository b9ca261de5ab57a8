//! Snapshots of the folded journal. Each is a run of parts, then a manifest. Two are kept, and the
//! journal is trimmed only behind the older, so either one is enough for a restart.

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use remuda_common::units::Bytes;
use remuda_scheduler::Records;
use serde::{Deserialize, Serialize};

use crate::{
    bus::Bus,
    fold::Registry,
    stream::{Stream, WhenFull, seal, unseal},
};

const LIMIT: Bytes = Bytes::gib(3);

#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The last journal record that it covers.
    pub sequence: u64,
    pub registry: Registry,
    pub records: Records,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Manifest {
    journal_sequence: u64,
    first_part: u64,
    last_part: u64,
    size: Bytes,
    checksum: u32,
}

pub(crate) struct Snapshots {
    stream: Stream,
    journal: Stream,
    /// The newest snapshot that has been read back whole.
    verified: Option<Manifest>,
}

impl Snapshots {
    /// Also gives the newest snapshot that is whole. If the journal has been trimmed past that
    /// one, replaying it finds the gap.
    pub async fn open(bus: &Bus, journal: Stream) -> anyhow::Result<(Self, Snapshot)> {
        let stream = Stream::open(bus, "snapshots", LIMIT, WhenFull::Refuse).await?;
        let mut snapshots = Self { stream, journal, verified: None };
        let (mut manifests, mut from) = (Vec::new(), 1);
        while let Some((sequence, sealed)) = snapshots.stream.next_of("manifest", from).await? {
            manifests.push(sealed);
            from = sequence + 1;
        }
        for sealed in manifests.iter().rev() {
            let load = async {
                let manifest: Manifest = serde_json::from_slice(unseal(sealed)?)?;
                let content = snapshots.read(&manifest).await?;
                anyhow::Ok((manifest, serde_json::from_slice(&content)?))
            };
            match load.await {
                Ok((manifest, snapshot)) => {
                    snapshots.verified = Some(manifest);
                    return Ok((snapshots, snapshot));
                }
                Err(error) => tracing::warn!("passing over a damaged snapshot: {error:#}"),
            }
        }
        Ok((snapshots, Snapshot::default()))
    }

    pub fn last_size(&self) -> Bytes {
        self.verified.map_or(Bytes(0), |manifest| manifest.size)
    }

    async fn read(&self, manifest: &Manifest) -> anyhow::Result<Vec<u8>> {
        let mut content = Vec::new();
        let mut parts = self.stream.read(manifest.first_part..=manifest.last_part);
        while let Some((_, part)) = parts.try_next().await? {
            content.extend(part);
        }
        ensure!(crc32fast::hash(&content) == manifest.checksum, "its checksum is wrong");
        Ok(content)
    }

    pub async fn save(&mut self, snapshot: Snapshot) -> anyhow::Result<()> {
        let journal_sequence = snapshot.sequence;
        let content = tokio::task::spawn_blocking(move || serde_json::to_vec(&snapshot)).await??;
        let (_, before) = self.stream.bounds().await?;
        let mut last_part = before;
        for part in content.chunks(self.stream.bus.record_room()) {
            last_part = self.stream.append("part", last_part, part.to_vec().into()).await?;
        }
        let (size, checksum) = (Bytes::of(content.len()), crc32fast::hash(&content));
        let manifest =
            Manifest { journal_sequence, first_part: before + 1, last_part, size, checksum };
        drop(content);
        self.read(&manifest).await.context("it does not read back")?;
        self.stream.append("manifest", last_part, seal(&serde_json::to_vec(&manifest)?)).await?;

        if let Some(older) = self.verified.replace(manifest) {
            self.stream.drop_before(older.first_part).await?;
            self.journal.drop_before(older.journal_sequence + 1).await?;
        }
        Ok(())
    }
}
