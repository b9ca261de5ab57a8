//! Appends to the journal. Each record is written at an expected sequence, so there is one writer.

use anyhow::Context;
use remuda_common::base::{time::Timestamp, units::Bytes};

use super::{
    JournalError,
    append_log::AppendLog,
    envelope::{pack, seal},
    record::{Change, RECORD_KEY},
};

/// Fetching a record costs about as much as folding this much of one.
const MIN_REPLAY_COST: Bytes = Bytes::kib(1);

/// A position in the journal, from which the journal can be continued.
pub(crate) struct Journal<L> {
    pub log: L,
    /// The sequence of the last record that is known to be stored.
    pub sequence: u64,
    /// How much a restart would have to replay.
    pub since_snapshot: Bytes,
    /// The writer's term. Every record holds it, so reading a record back shows who wrote it.
    pub term: u64,
}

impl<L: AppendLog> Journal<L> {
    /// The position after record `sequence`.
    pub fn at(log: L, sequence: u64) -> Self {
        Self { log, sequence, since_snapshot: Bytes(0), term: 0 }
    }

    /// Moves past a record of `size` bytes.
    pub(super) fn advance(&mut self, sequence: u64, size: usize) {
        self.sequence = sequence;
        self.since_snapshot += Bytes::of(size).max(MIN_REPLAY_COST);
    }

    /// Returns once the changes are on disk, however long that takes. With no changes it still
    /// writes a record, which proves that no other coordinator has written.
    pub async fn append(&mut self, at: Timestamp, changes: &[Change]) -> Result<(), JournalError> {
        let changes: Result<_, _> = changes.iter().map(serde_json::to_string).collect();
        let mut batches = pack(changes.context("cannot encode a change")?, self.log.record_room());
        if batches.is_empty() {
            batches.push("[]".to_owned());
        }
        let term = self.term;
        let at = serde_json::to_string(&at).context("cannot encode the time")?;
        for changes in batches {
            let record = format!(r#"{{"term":{term},"at":{at},"changes":{changes}}}"#);
            let sequence =
                self.log.append(RECORD_KEY, self.sequence, seal(record.as_bytes())).await?;
            self.advance(sequence, record.len());
        }
        Ok(())
    }
}
