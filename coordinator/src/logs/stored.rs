//! Reads one log from the stream.
//!
//! An earlier release stored plain frames under the key `ATTEMPT.NODE`. Those are read too.

use bytes::Bytes;
use remuda_common::base::ids::AttemptId;

use super::{
    piece::{StoredPiece, end_of, run_from, start_of},
    store::{LogId, LogStore},
};
use crate::journal::envelope::unseal;

/// The pattern of an earlier release's keys.
pub(crate) const OLD_KEYS: &str = "*.*";

/// The attempt and the node's name in a key of an earlier release.
pub(crate) fn parse_old_key(key: &str) -> Option<(AttemptId, &str)> {
    let (attempt, node) = key.split_once('.')?;
    Some((attempt.parse().ok()?, node))
}

/// Of two runs of frames, the one that starts first. An empty run counts as the last.
pub(crate) fn earlier(first: Bytes, second: Bytes) -> Bytes {
    let start = |run: &Bytes| start_of(run).unwrap_or(u64::MAX);
    if start(&second) < start(&first) { second } else { first }
}

/// A reader's place in one stored log. The offsets that it is asked for must not decrease.
pub(crate) struct StoredLog {
    pub id: LogId,
    /// The log's pieces when they were last listed.
    pieces: Vec<StoredPiece>,
    /// The sequence of the latest message of an earlier release that was read, and where its frames end.
    old_message: Option<(u64, u64)>,
}

impl StoredLog {
    pub fn new(id: LogId) -> Self {
        Self { id, pieces: Vec::new(), old_message: None }
    }

    /// The offset after the last stored piece.
    pub async fn end(&mut self, store: &LogStore) -> anyhow::Result<u64> {
        self.pieces = store.pieces(&self.id).await?;
        Ok(self.pieces.iter().map(|piece| piece.span.end).max().unwrap_or(0))
    }

    /// The next run of stored frames. It starts after `offset` if the store lacks that byte, and is
    /// empty if the store has nothing later.
    pub async fn read(&mut self, store: &LogStore, offset: u64) -> anyhow::Result<Bytes> {
        let run = self.read_piece(store, offset).await?;
        if start_of(&run) == Some(offset) {
            return Ok(run);
        }
        Ok(earlier(run, self.read_old(store, offset).await?))
    }

    async fn read_piece(&mut self, store: &LogStore, offset: u64) -> anyhow::Result<Bytes> {
        let next = |pieces: &[StoredPiece]| pieces.iter().find(|it| it.span.end > offset).cloned();
        let mut listed = next(&self.pieces).filter(|piece| piece.span.start <= offset);
        loop {
            if let Some(piece) = &listed
                && let Some(frames) = store.frames_of(piece).await?
            {
                return Ok(run_from(&frames, offset));
            }
            // Since the last list was made, pieces may have been added, merged or evicted.
            self.pieces = store.pieces(&self.id).await?;
            self.pieces.retain(|piece| listed.as_ref().is_none_or(|gone| gone.key != piece.key));
            listed = next(&self.pieces);
            if listed.is_none() {
                return Ok(Bytes::new());
            }
        }
    }

    async fn read_old(&mut self, store: &LogStore, offset: u64) -> anyhow::Result<Bytes> {
        let key = format!("{}.{}", self.id.attempt, self.id.node);
        let stream = store.stream();
        loop {
            let from = match self.old_message {
                Some((sequence, end)) if end > offset => sequence,
                Some((sequence, _)) => sequence + 1,
                None => 1,
            };
            let next = stream.bus.retry_during_election(|| stream.next_of(&key, from));
            let Some((sequence, sealed)) = next.await? else { return Ok(Bytes::new()) };
            let frames = unseal(&sealed)?;
            let end = end_of(frames).unwrap_or(0);
            self.old_message = Some((sequence, end));
            if end > offset {
                return Ok(run_from(frames, offset));
            }
        }
    }
}
