//! Reads the journal, and folds it into a state.

use futures_util::TryStreamExt;
use remuda_common::base::time::Timestamp;
use remuda_scheduler::State;

use super::{
    JournalError,
    append_log::AppendLog,
    record::{Change, Record},
    registry::Registry,
    snapshots::{Snapshot, Snapshots},
    writer::Journal,
};

/// The cluster's state, as far as the journal has been read.
///
/// After [`JournalError::Corrupt`] it may hold a part of the bad record, and must be loaded again.
pub(crate) struct Replica<L> {
    pub journal: Journal<L>,
    pub registry: Registry,
    pub state: State,
    /// The time of the last record.
    pub at: Option<Timestamp>,
}

impl<L: AppendLog> Replica<L> {
    /// Starts from the newest whole snapshot.
    pub async fn load(snapshots: &Snapshots<L>) -> Result<Self, JournalError> {
        let Snapshot { sequence, at, registry, records } = snapshots.load().await?;
        let journal = Journal::at(snapshots.journal.clone(), sequence);
        Ok(Self { journal, registry, state: records.into(), at })
    }

    /// Reads to the end of the journal. Returns whether there was anything new.
    pub async fn catch_up(&mut self) -> Result<bool, JournalError> {
        let known = self.journal.sequence;
        let last = self.journal.log.bounds().await?.last;
        if last < known {
            let finding = format!("the journal ends at record {last}, though it has had {known}");
            return Err(JournalError::Corrupt(finding));
        }
        self.read_up_to(last).await?;
        Ok(last > known)
    }

    pub async fn read_up_to(&mut self, last: u64) -> Result<(), JournalError> {
        let log = self.journal.log.clone();
        let mut records = log.read(self.journal.sequence + 1..=last);
        while let Some((sequence, sealed)) = records.try_next().await? {
            let Record { at, changes } = Record::decode(sequence, &sealed)?;
            for change in &changes {
                self.apply(sequence, change)?;
            }
            self.journal.advance(sequence, sealed.len());
            self.at = Some(at);
        }
        Ok(())
    }

    fn apply(&mut self, sequence: u64, change: &Change) -> Result<(), JournalError> {
        match change {
            Change::Repairing => {
                return Err(JournalError::Corrupt(format!(
                    "a repair has begun at record {sequence} of the journal, and has not ended"
                )));
            }
            Change::Decided { event, .. } => self.state.apply(event).map_err(|error| {
                JournalError::Corrupt(format!(
                    "record {sequence} of the journal does not follow from those before it: {error}"
                ))
            })?,
            _ => {}
        }
        self.registry.apply(change);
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
