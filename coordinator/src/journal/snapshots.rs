//! Snapshots of the folded journal. Each is a run of parts, then a manifest. Two are kept, and the
//! journal is trimmed only behind the older, so either one is enough for a restart.

use anyhow::{Context, anyhow};
use futures_util::TryStreamExt;
use remuda_common::base::{time::Timestamp, units::Bytes};
use remuda_scheduler::Records;
use serde::{Deserialize, Serialize};

use super::{
    JournalError,
    append_log::AppendLog,
    envelope::{decode, seal, unparsable},
    registry::Registry,
};

const PART_KEY: &str = "part";
pub(crate) const MANIFEST_KEY: &str = "manifest";

/// The whole journalled state at one record.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The sequence of the last journal record that the snapshot covers.
    pub sequence: u64,
    /// The time of that record.
    pub at: Option<Timestamp>,
    pub registry: Registry,
    pub records: Records,
}

/// Says where a snapshot's parts are. It is written last, so a snapshot without one does not count.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Manifest {
    journal_sequence: u64,
    first_part: u64,
    last_part: u64,
    checksum: u32,
}

/// The log of snapshots, and the journal that they are of.
#[derive(Clone)]
pub(crate) struct Snapshots<L> {
    pub log: L,
    pub journal: L,
}

/// Turns corruption into `None`, since the other snapshot may be whole.
fn unless_corrupt<T>(outcome: Result<T, JournalError>) -> Result<Option<T>, JournalError> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(JournalError::Corrupt(finding)) => {
            tracing::warn!("passing over a damaged snapshot: {finding}");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

impl<L: AppendLog> Snapshots<L> {
    /// The newest snapshot that is whole, or else an empty state. If the journal has been trimmed
    /// past that, replaying the journal finds the gap.
    pub async fn load(&self) -> Result<Snapshot, JournalError> {
        let Some((_, content)) = self.first_whole(self.manifests().await?).await? else {
            return Ok(Snapshot::default());
        };
        let snapshot = L::off_thread(move || serde_json::from_slice(&content)).await?;
        snapshot.map_err(|error| unparsable("a snapshot", &error))
    }

    /// Saves a snapshot, and trims both logs behind the snapshot before it. Returns its size.
    pub async fn save(&self, snapshot: Snapshot) -> Result<Bytes, JournalError> {
        // Appending after this sequence proves that no other coordinator has saved one meanwhile.
        let last = self.log.bounds().await?.last;
        let manifests = self.manifests().await?;
        let sequence = snapshot.sequence;
        if manifests.iter().any(|other| other.journal_sequence > sequence) {
            return Err(anyhow!("there is a later one").into());
        }
        let older = self.first_whole(manifests).await?.map(|(manifest, _)| manifest);
        let content = Self::encode(snapshot).await?;
        self.write(last, sequence, &content).await?;
        if let Some(older) = older {
            self.trim_behind(older).await?;
        }
        Ok(Bytes::of(content.len()))
    }

    /// Saves a restored or repaired state, which the journal does not lead to. It is saved twice,
    /// since there is no older snapshot to fall back on.
    pub async fn start_from(&self, snapshot: Snapshot) -> Result<(), JournalError> {
        let sequence = snapshot.sequence;
        let content = Self::encode(snapshot).await?;
        let last = self.log.bounds().await?.last;
        let first_copy = self.write(last, sequence, &content).await?;
        let its_manifest = first_copy.last_part + 1;
        self.write(its_manifest, sequence, &content).await?;
        Ok(self.trim_behind(first_copy).await?)
    }

    /// The manifests that can be read, newest first.
    async fn manifests(&self) -> Result<Vec<Manifest>, JournalError> {
        let mut manifests = Vec::new();
        let mut from = 1;
        while let Some((sequence, sealed)) = self.log.next_of(MANIFEST_KEY, from).await? {
            let manifest =
                decode::<Manifest>(&format!("record {sequence} of the snapshots"), &sealed);
            manifests.extend(unless_corrupt(manifest)?);
            from = sequence + 1;
        }
        manifests.reverse();
        Ok(manifests)
    }

    async fn first_whole(
        &self,
        manifests: Vec<Manifest>,
    ) -> Result<Option<(Manifest, Vec<u8>)>, JournalError> {
        for manifest in manifests {
            if let Some(content) = unless_corrupt(self.read(&manifest).await)? {
                return Ok(Some((manifest, content)));
            }
        }
        Ok(None)
    }

    async fn read(&self, manifest: &Manifest) -> Result<Vec<u8>, JournalError> {
        let mut content = Vec::new();
        let mut parts = self.log.read(manifest.first_part..=manifest.last_part);
        while let Some((_, part)) = parts.try_next().await? {
            content.extend(part);
        }
        if crc32fast::hash(&content) != manifest.checksum {
            return Err(JournalError::Corrupt("its checksum is wrong".to_owned()));
        }
        Ok(content)
    }

    /// Appends the parts after record `after`, reads them back, and only then appends the manifest.
    async fn write(
        &self,
        after: u64,
        journal_sequence: u64,
        content: &[u8],
    ) -> Result<Manifest, JournalError> {
        let mut last_part = after;
        for part in content.chunks(self.log.record_room()) {
            last_part = self.log.append(PART_KEY, last_part, part.to_vec().into()).await?;
        }
        let manifest = Manifest {
            journal_sequence,
            first_part: after + 1,
            last_part,
            checksum: crc32fast::hash(content),
        };
        self.read(&manifest).await.map_err(|error| match error {
            JournalError::Corrupt(finding) => {
                JournalError::Corrupt(format!("it does not read back: {finding}"))
            }
            other => other,
        })?;
        let encoded = serde_json::to_vec(&manifest).context("cannot encode a manifest")?;
        self.log.append(MANIFEST_KEY, last_part, seal(&encoded)).await?;
        Ok(manifest)
    }

    async fn trim_behind(&self, older: Manifest) -> anyhow::Result<()> {
        self.log.drop_before(older.first_part).await?;
        self.journal.drop_before(older.journal_sequence + 1).await
    }

    async fn encode(snapshot: Snapshot) -> anyhow::Result<Vec<u8>> {
        Ok(L::off_thread(move || serde_json::to_vec(&snapshot)).await??)
    }
}
