//! The journal: one writer, each record appended at an expected sequence.

use anyhow::{bail, ensure};
use futures_util::TryStreamExt;
use remuda_common::base::{error::UserError, time::Timestamp, units::Bytes};
use remuda_scheduler::State;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    journal::{
        append_log::{Damage, Log},
        envelope::{pack, refuse_newer, seal, unseal},
        record::{Change, Registry},
        snapshots::{Snapshot, Snapshots},
    },
    nats::{
        connection::Bus,
        stream::{Stream, WhenFull},
    },
};

const LIMIT: Bytes = Bytes::gib(2);
/// Fetching a record costs about as much as folding so much of one.
const MIN_COST: Bytes = Bytes::kib(1);

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// By its writer's clock.
    pub at: Timestamp,
    pub changes: Vec<Change>,
}

pub(crate) struct Journal<L> {
    pub log: L,
    /// Of the last record that is known to be stored.
    pub sequence: u64,
    /// What a restart would have to replay.
    pub since_snapshot: Bytes,
    /// In every record, so that reading one back says whose it is.
    pub term: u64,
}

/// The journal, folded as far as it has been read.
pub(crate) struct Replica<L> {
    pub journal: Journal<L>,
    pub registry: Registry,
    pub state: State,
    /// Of the last record.
    pub at: Option<Timestamp>,
}

/// Whether no coordinator has ever written here. Each begins with a record, so the last one says
/// whether any was of a newer release.
pub(crate) async fn is_blank(bus: &Bus) -> anyhow::Result<bool> {
    let Some(stream) = Stream::existing(bus, "journal").await? else { return Ok(true) };
    refuse_newer("the journal", &stream.last_of("record").await?.unwrap_or_default())?;
    Ok(stream.bounds().await?.1 == 0)
}

pub(crate) async fn open(bus: &Bus) -> anyhow::Result<Stream> {
    Stream::open(bus, "journal", LIMIT, WhenFull::Refuse).await
}

/// Its checksum is right, so it is no case for a repair.
pub(crate) fn unreadable(what: &str, error: &serde_json::Error) -> UserError {
    UserError::new(format!("a newer release seems to have written {what}: {error}"))
        .hint("upgrade remuda; nothing has been changed")
}

pub(crate) fn decode<T: DeserializeOwned>(what: &str, sealed: &[u8]) -> anyhow::Result<T> {
    refuse_newer(what, sealed)?;
    let content = unseal(sealed).map_err(|error| Damage(format!("{what} is damaged: {error}")))?;
    Ok(serde_json::from_slice(content).map_err(|error| unreadable(what, &error))?)
}

impl Record {
    pub fn decode(sequence: u64, sealed: &[u8]) -> anyhow::Result<Self> {
        decode(&format!("record {sequence} of the journal"), sealed)
    }
}

impl<L: Log> Replica<L> {
    pub async fn load(snapshots: &Snapshots<L>) -> anyhow::Result<Self> {
        let Snapshot { sequence, at, registry, records } = snapshots.load().await?;
        let journal =
            Journal { log: snapshots.journal.clone(), sequence, since_snapshot: Bytes(0), term: 0 };
        Ok(Self { journal, registry, state: records.into(), at })
    }

    /// Says whether there was anything new. After [`Damage`], it may hold a part of the next record.
    pub async fn catch_up(&mut self) -> anyhow::Result<bool> {
        let known = self.journal.sequence;
        let (_, last) = self.journal.log.bounds().await?;
        ensure!(
            last >= known,
            Damage(format!("the journal ends at record {last}, though it has had {known}"))
        );
        self.read_up_to(last).await.map(|()| last > known)
    }

    pub async fn read_up_to(&mut self, last: u64) -> anyhow::Result<()> {
        let log = self.journal.log.clone();
        let mut records = log.read(self.journal.sequence + 1..=last);
        while let Some((sequence, sealed)) = records.try_next().await? {
            let Record { at, changes } = Record::decode(sequence, &sealed)?;
            for change in changes {
                match &change {
                    Change::Repairing => bail!(Damage(format!("a repair has begun at record {sequence} of the journal, and has not ended"))),
                    Change::Decided { event, .. } => self.state.apply(event).map_err(|error| {
                        Damage(format!("record {sequence} of the journal does not follow from those before it: {error}"))
                    })?,
                    _ => {}
                }
                self.registry.apply(&change);
            }
            self.journal.sequence = sequence;
            self.at = Some(at);
            self.journal.since_snapshot += Bytes::of(sealed.len()).max(MIN_COST);
        }
        Ok(())
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            sequence: self.journal.sequence,
            at: self.at,
            registry: self.registry.clone(),
            records: self.state.records().clone(),
        }
    }
}

impl<L: Log> Journal<L> {
    /// Returns once the changes are on disk, however long that takes. With none, it still writes a record,
    /// which proves that no other coordinator has.
    pub async fn append(&mut self, at: Timestamp, changes: &[Change]) -> anyhow::Result<()> {
        let changes = changes.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
        let mut packed = pack(changes, self.log.record_room());
        packed.extend(packed.is_empty().then(|| "[]".to_owned()));
        for changes in packed {
            let record = format!(
                r#"{{"term":{},"at":{},"changes":{changes}}}"#,
                self.term,
                serde_json::to_string(&at)?
            );
            self.sequence =
                self.log.append("record", self.sequence, seal(record.as_bytes())).await?;
            self.since_snapshot += Bytes::of(record.len()).max(MIN_COST);
        }
        Ok(())
    }
}
