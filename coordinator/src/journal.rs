//! The journal: one writer, each record appended at an expected sequence.

use anyhow::Context;
use futures_util::TryStreamExt;
use remuda_common::{ids::ClusterId, units::Bytes};
use remuda_scheduler::State;
use serde::Deserialize;
use uuid::Uuid;

use crate::{
    bus::Bus,
    fold::{Change, Registry},
    snapshots::{Snapshot, Snapshots},
    stream::{FORMAT, Stream, Superseded, WhenFull, newer_format, pack, seal, unseal},
};

const LIMIT: Bytes = Bytes::gib(2);

#[derive(Deserialize)]
struct Record {
    changes: Vec<Change>,
}

pub(crate) struct Journal {
    pub stream: Stream,
    /// Of the last record that is known to be stored.
    pub sequence: u64,
    /// Bytes that a restart would have to replay.
    pub since_snapshot: Bytes,
    /// In every record, so that reading one back says whose it is.
    writer: String,
}

pub(crate) struct Recovered {
    pub journal: Journal,
    pub snapshots: Snapshots,
    pub registry: Registry,
    pub state: State,
    pub cluster: ClusterId,
    pub incarnation: u32,
    /// Its state is a backup's, and no coordinator has run with it yet.
    pub is_restored: bool,
}

/// Whether no coordinator has ever written here. Each begins with a record, so the last one says
/// whether any was of a newer release.
pub(crate) async fn is_blank(bus: &Bus) -> anyhow::Result<bool> {
    let Some(stream) = Stream::existing(bus, "journal").await? else { return Ok(true) };
    match stream.last_of("record").await?.as_deref() {
        Some([format, ..]) if *format > FORMAT => {
            Err(newer_format("the journal", format, FORMAT).into())
        }
        _ => Ok(stream.bounds().await?.1 == 0),
    }
}

pub(crate) async fn open(bus: &Bus) -> anyhow::Result<Stream> {
    Stream::open(bus, "journal", LIMIT, WhenFull::Refuse).await
}

/// Rebuilds the state, and makes this coordinator the journal's only writer.
pub(crate) async fn take_over(bus: &Bus) -> anyhow::Result<Recovered> {
    let stream = open(bus).await?;
    let (snapshots, snapshot) = Snapshots::open(bus, stream.clone()).await?;
    let Snapshot { sequence, mut registry, records } = snapshot;
    let mut state = State::from(records);
    let writer = Uuid::new_v4().simple().to_string();
    let mut journal = Journal { stream, sequence, since_snapshot: Bytes(0), writer };
    loop {
        journal
            .replay(&mut registry, &mut state)
            .await
            .context("the journal cannot be replayed")?;
        let (cluster, incarnation) = match registry.identity.clone() {
            Some(identity) => identity,
            None => (journal.writer[..8].parse()?, 1),
        };
        let is_restored = journal.sequence == 0 && registry.identity.is_some();
        let coordinator = gethostname::gethostname().to_string_lossy().into_owned();
        let epoch = Change::Epoch { cluster: cluster.clone(), incarnation, coordinator };
        match journal.append(std::slice::from_ref(&epoch)).await {
            // The coordinator before this one was still writing.
            Err(error) if error.is::<Superseded>() => continue,
            other => other?,
        }
        registry.apply(&epoch);
        return Ok(Recovered {
            journal,
            snapshots,
            registry,
            state,
            cluster,
            incarnation,
            is_restored,
        });
    }
}

impl Journal {
    async fn replay(&mut self, registry: &mut Registry, state: &mut State) -> anyhow::Result<()> {
        let (_, last) = self.stream.bounds().await?;
        anyhow::ensure!(last >= self.sequence, "it ends at {last}, before its own snapshot");
        let mut records = self.stream.read(self.sequence + 1..=last);
        while let Some((sequence, sealed)) = records.try_next().await? {
            let mut apply = || {
                for change in serde_json::from_slice::<Record>(unseal(&sealed)?)?.changes {
                    registry.apply(&change);
                    if let Change::Decided { event, .. } = &change {
                        state.apply(event)?;
                    }
                }
                anyhow::Ok(())
            };
            apply().with_context(|| format!("record {sequence} is damaged"))?;
            self.sequence = sequence;
            self.since_snapshot += Bytes::of(sealed.len());
        }
        Ok(())
    }

    /// Returns once the changes are on disk, however long JetStream is away.
    pub async fn append(&mut self, changes: &[Change]) -> anyhow::Result<()> {
        let changes = changes.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
        for changes in pack(changes, self.stream.bus.record_room()) {
            let record = format!(r#"{{"writer":"{}","changes":{changes}}}"#, self.writer);
            self.sequence =
                self.stream.append("record", self.sequence, seal(record.as_bytes())).await?;
            self.since_snapshot += Bytes::of(record.len());
        }
        Ok(())
    }
}
