//! Snapshots of the folded journal. Each is a run of parts, then a manifest. Two are kept, and the
//! journal is trimmed only behind the older, so either one is enough for a restart.

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use remuda_common::base::{time::Timestamp, units::Bytes};
use remuda_scheduler::Records;
use serde::{Deserialize, Serialize};

use crate::{
    journal::{
        append_log::{Damage, Log},
        envelope::seal,
        record::Registry,
        writer::decode,
    },
    nats::{
        connection::Bus,
        stream::{Stream, WhenFull},
    },
};

const LIMIT: Bytes = Bytes::gib(3);

#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The last journal record that it covers, and the time of that.
    pub sequence: u64,
    pub at: Option<Timestamp>,
    pub registry: Registry,
    pub records: Records,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Manifest {
    journal_sequence: u64,
    first_part: u64,
    last_part: u64,
    checksum: u32,
}

#[derive(Clone)]
pub(crate) struct Snapshots<L> {
    pub log: L,
    pub journal: L,
}

fn unless_damaged<T>(outcome: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match outcome {
        Err(error) if error.is::<Damage>() => {
            tracing::warn!("passing over a damaged snapshot: {error:#}");
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl Snapshots<Stream> {
    pub async fn open(bus: &Bus) -> anyhow::Result<Self> {
        let journal = crate::journal::writer::open(bus).await?;
        Ok(Self { log: Stream::open(bus, "snapshots", LIMIT, WhenFull::Refuse).await?, journal })
    }
}

impl<L: Log> Snapshots<L> {
    /// The newest that is whole. If the journal has been trimmed past that one, replaying it finds the gap.
    pub async fn load(&self) -> anyhow::Result<Snapshot> {
        let Some((_, content)) = self.first_whole(self.manifests().await?).await? else {
            return Ok(Snapshot::default());
        };
        let snapshot = L::off_thread(move || serde_json::from_slice(&content)).await?;
        Ok(snapshot.map_err(|error| crate::journal::writer::unreadable("a snapshot", &error))?)
    }

    /// The newest first.
    async fn manifests(&self) -> anyhow::Result<Vec<Manifest>> {
        let mut manifests = Vec::new();
        let mut from = 1;
        while let Some((sequence, sealed)) = self.log.next_of("manifest", from).await? {
            manifests.splice(
                ..0,
                unless_damaged(decode(&format!("record {sequence} of the snapshots"), &sealed))?,
            );
            from = sequence + 1;
        }
        Ok(manifests)
    }

    async fn first_whole(
        &self,
        manifests: Vec<Manifest>,
    ) -> anyhow::Result<Option<(Manifest, Vec<u8>)>> {
        for manifest in manifests {
            if let Some(content) = unless_damaged(self.read(&manifest).await)? {
                return Ok(Some((manifest, content)));
            }
        }
        Ok(None)
    }

    async fn read(&self, manifest: &Manifest) -> anyhow::Result<Vec<u8>> {
        let mut content = Vec::new();
        let mut parts = self.log.read(manifest.first_part..=manifest.last_part);
        while let Some((_, part)) = parts.try_next().await? {
            content.extend(part);
        }
        ensure!(
            crc32fast::hash(&content) == manifest.checksum,
            Damage("its checksum is wrong".to_owned())
        );
        Ok(content)
    }

    async fn write(
        &self,
        after: u64,
        journal_sequence: u64,
        content: &[u8],
    ) -> anyhow::Result<Manifest> {
        let mut last_part = after;
        for part in content.chunks(self.log.record_room()) {
            last_part = self.log.append("part", last_part, part.to_vec().into()).await?;
        }
        let manifest = Manifest {
            journal_sequence,
            first_part: after + 1,
            last_part,
            checksum: crc32fast::hash(content),
        };
        self.read(&manifest).await.context("it does not read back")?;
        self.log.append("manifest", last_part, seal(&serde_json::to_vec(&manifest)?)).await?;
        Ok(manifest)
    }

    async fn trim_behind(&self, older: Manifest) -> anyhow::Result<()> {
        self.log.drop_before(older.first_part).await?;
        self.journal.drop_before(older.journal_sequence + 1).await
    }

    async fn encode(snapshot: Snapshot) -> anyhow::Result<(u64, Vec<u8>)> {
        Ok((snapshot.sequence, L::off_thread(move || serde_json::to_vec(&snapshot)).await??))
    }

    /// Gives its size.
    pub async fn save(&self, snapshot: Snapshot) -> anyhow::Result<Bytes> {
        // Appending after this proves that no other coordinator has saved one in the meantime.
        let (_, last) = self.log.bounds().await?;
        let manifests = self.manifests().await?;
        ensure!(
            manifests.iter().all(|other| other.journal_sequence <= snapshot.sequence),
            "there is a later one"
        );
        let older = self.first_whole(manifests).await?.map(|(manifest, _)| manifest);
        let (sequence, content) = Self::encode(snapshot).await?;
        self.write(last, sequence, &content).await?;
        if let Some(older) = older {
            self.trim_behind(older).await?;
        }
        Ok(Bytes::of(content.len()))
    }

    /// For a state that the journal does not lead to. It is saved twice, since there is nothing to fall back on.
    pub async fn start_from(&self, snapshot: Snapshot) -> anyhow::Result<()> {
        let (sequence, content) = Self::encode(snapshot).await?;
        let first = self.write(self.log.bounds().await?.1, sequence, &content).await?;
        self.write(first.last_part + 1, sequence, &content).await?;
        self.trim_behind(first).await
    }
}
