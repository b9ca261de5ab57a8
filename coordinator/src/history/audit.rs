//! The audit log. Changes and refusals each have a stream, so that a flood of refusals pushes out
//! no change. SQLite indexes both. A submission's entry comes by way of the journal.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::TryStreamExt;
use remuda_common::{
    api::audit::{AuditEntry, AuditFilter, AuditOutcome},
    base::{ids::UserName, time::Timestamp, units::Bytes},
};
use rusqlite::{Connection, params};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::sleep,
};

use super::{History, index::IndexResult};
use crate::{
    journal::envelope::{pack, seal, unseal},
    leader::Handle,
    nats::{
        connection::Bus,
        stream::{Bounds, Stream, WhenFull},
    },
};

const CHANGES_LIMIT: Bytes = Bytes::gib(1);
const REFUSALS_LIMIT: Bytes = Bytes::mib(128);
const COPY_INTERVAL: Duration = Duration::from_secs(1);
const INDEX_INTERVAL: Duration = Duration::from_secs(15);
const RECORD_KEY: &str = "all";
/// The key of records that may have been stored twice. The index drops their repeated entries.
const LATE_KEY: &str = "late";
const MAX_LATE_RECORDS: usize = 256;
const MAX_PENDING_ENTRIES: usize = 4096;
const RECORDS_PER_TRANSACTION: usize = 64;

pub(crate) const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS audit (
        refused INTEGER NOT NULL, sequence INTEGER NOT NULL, time INTEGER NOT NULL, who TEXT, entry TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS audit_by_sequence ON audit (refused, sequence);
    CREATE INDEX IF NOT EXISTS audit_by_time ON audit (time);
";

/// Adds an entry, unless it is late (?6) and is there already.
const ADD: &str = "INSERT INTO audit SELECT ?1, ?2, ?3, ?4, ?5
    WHERE NOT (?6 AND EXISTS (SELECT * FROM audit WHERE time = ?3 AND entry = ?5))";

/// An entry on its way to a stream.
struct PendingEntry {
    entry: AuditEntry,
    /// Dropped once the entry has been written, which wakes the request that waits for that.
    _written: oneshot::Sender<()>,
}

#[derive(Clone)]
struct Streams {
    changes: Stream,
    refusals: Stream,
}

impl Streams {
    /// Each stream, with whether it holds refusals.
    fn both(&self) -> [(&Stream, bool); 2] {
        [(&self.changes, false), (&self.refusals, true)]
    }
}

/// Adds entries to the audit log, and finds them.
pub(crate) struct Audit {
    streams: Streams,
    pending: mpsc::Sender<PendingEntry>,
    indexing: Mutex<()>,
    copying: Mutex<()>,
}

/// The task that writes new entries to the streams.
pub(crate) struct AuditWriter {
    streams: Streams,
    pending: mpsc::Receiver<PendingEntry>,
}

impl Audit {
    pub async fn open(bus: &Bus) -> anyhow::Result<(Self, AuditWriter)> {
        let streams = Streams {
            changes: Stream::open(bus, "audit", CHANGES_LIMIT, WhenFull::DropOldest).await?,
            refusals: Stream::open(bus, "refusals", REFUSALS_LIMIT, WhenFull::DropOldest).await?,
        };
        let (sender, receiver) = mpsc::channel(MAX_PENDING_ENTRIES);
        let writer = AuditWriter { streams: streams.clone(), pending: receiver };
        let audit = Self {
            streams,
            pending: sender,
            indexing: Mutex::default(),
            copying: Mutex::default(),
        };
        Ok((audit, writer))
    }

    /// Returns once the entry is on disk or, if JetStream cannot take it yet, in the coordinator's
    /// own log.
    pub async fn add(&self, entry: AuditEntry) {
        let (sender, written) = oneshot::channel();
        if self.pending.send(PendingEntry { entry, _written: sender }).await.is_ok() {
            let _closed = written.await;
        }
    }

    /// Adds an entry for a command that root has run on the head's own files.
    pub async fn add_from_the_head(
        &self,
        time: Timestamp,
        action: &str,
        command: &str,
        detail: String,
    ) {
        let entry = AuditEntry {
            time,
            who: Some(UserName::root().to_string()),
            from: "the head".to_owned(),
            action: action.to_owned(),
            request: command.to_owned(),
            outcome: AuditOutcome::Done,
            detail: Some(detail),
        };
        self.add(entry).await;
    }

    /// The latest `limit` entries that pass the filter, oldest first.
    pub async fn find(
        &self,
        leader: &Handle,
        history: &History,
        filter: AuditFilter,
        limit: usize,
    ) -> anyhow::Result<Vec<AuditEntry>> {
        let bring_up_to_date = || async {
            self.copy_submissions(leader).await?;
            self.catch_up(history).await
        };
        self.streams.changes.bus.retry_during_election(bring_up_to_date).await?;
        history.with_index(move |index| find_in_index(index, filter, limit)).await
    }

    /// Indexes new records at intervals, so that a query has few left to index.
    pub async fn run_indexer(self: Arc<Self>, history: Arc<History>) -> anyhow::Result<()> {
        loop {
            sleep(INDEX_INTERVAL).await;
            if let Err(error) = self.catch_up(&history).await {
                tracing::debug!("the audit log is indexed later: {error:#}");
            }
        }
    }

    /// Copies the entries of submissions from the leader to the stream, at intervals.
    pub async fn run_copier(self: Arc<Self>, leader: Handle) -> anyhow::Result<()> {
        loop {
            sleep(COPY_INTERVAL).await;
            if let Err(error) = self.copy_submissions(&leader).await
                && leader.trouble().is_none()
            {
                tracing::warn!("cannot copy submissions to the audit log yet: {error:#}");
            }
        }
    }

    async fn copy_submissions(&self, leader: &Handle) -> anyhow::Result<()> {
        let _copying = self.copying.lock().await;
        let entries = leader.read(|cluster| cluster.registry().audited.clone()).await?;
        let Some(&last_job) = entries.keys().next_back() else { return Ok(()) };
        let entries = entries.values().map(serde_json::to_string).collect::<Result<_, _>>()?;
        let stream = &self.streams.changes;
        for record in pack(entries, stream.bus.record_room()) {
            stream.add(LATE_KEY, seal(record.as_bytes())).await?;
        }
        Ok(leader.mark_audit_copied(last_job).await?)
    }

    async fn catch_up(&self, history: &History) -> anyhow::Result<()> {
        let _indexing = self.indexing.lock().await;
        for (stream, refused) in self.streams.both() {
            index_stream(history, stream, refused).await?;
        }
        Ok(())
    }
}

/// Brings the index of one stream up to date, and drops what that stream has dropped.
async fn index_stream(history: &History, stream: &Stream, refused: bool) -> anyhow::Result<()> {
    let Bounds { first, last } = stream.bounds().await?;
    let indexed = history.with_index(move |index| {
        let delete = "DELETE FROM audit WHERE refused = ? AND sequence < ?";
        index.execute(delete, params![refused, i64::try_from(first)?])?;
        let query = "SELECT coalesce(max(sequence), 0) FROM audit WHERE refused = ?";
        Ok(index.query_row(query, [refused], |row| row.get::<_, i64>(0))?.unsigned_abs())
    });
    let first_new = first.max(indexed.await? + 1);
    let mut batches = stream.read_stored(first_new..=last).try_chunks(RECORDS_PER_TRANSACTION);
    while let Some(records) = batches.try_next().await.map_err(|error| error.1)? {
        let added = history.with_index(move |index| {
            let transaction = index.transaction()?;
            for record in records {
                add_to_index(&transaction, refused, record.sequence, &record.key, &record.payload)?;
            }
            Ok(transaction.commit()?)
        });
        added.await?;
    }
    Ok(())
}

fn add_to_index(
    index: &Connection,
    refused: bool,
    sequence: u64,
    key: &str,
    sealed: &[u8],
) -> IndexResult<()> {
    let is_late = key == LATE_KEY;
    for entry in entries_of(sequence, sealed)? {
        let sequence = i64::try_from(sequence)?;
        let json = serde_json::to_string(&entry)?;
        let values = params![refused, sequence, entry.time.millis(), entry.who, json, is_late];
        index.prepare_cached(ADD)?.execute(values)?;
    }
    Ok(())
}

/// The entries of a record. A damaged record becomes one entry that says so, and hides no later one.
fn entries_of(sequence: u64, sealed: &[u8]) -> serde_json::Result<Vec<AuditEntry>> {
    match unseal(sealed) {
        Ok(content) => serde_json::from_slice(content),
        Err(error) => Ok(vec![AuditEntry {
            time: SystemTime::now().into(),
            who: None,
            from: "the head".to_owned(),
            action: "read the audit log".to_owned(),
            request: format!("record {sequence}"),
            outcome: AuditOutcome::Failed,
            detail: Some(format!("its entries are lost: {error}")),
        }]),
    }
}

fn find_in_index(
    index: &Connection,
    filter: AuditFilter,
    limit: usize,
) -> IndexResult<Vec<AuditEntry>> {
    let mut query = index.prepare_cached(
        "SELECT entry FROM audit WHERE time BETWEEN ?1 AND ?2
         AND (?3 IS NULL OR who = ?3) AND (?4 IS NULL OR refused = ?4)
         ORDER BY time DESC, rowid DESC LIMIT ?5",
    )?;
    let since = filter.since.map_or(0, Timestamp::millis);
    let until = filter.until.map_or(i64::MAX, Timestamp::millis);
    let values = params![since, until, filter.who, filter.refused, i64::try_from(limit)?];
    let mut entries = Vec::new();
    for json in query.query_map(values, |row| row.get::<_, String>(0))? {
        entries.push(serde_json::from_str(&json?)?);
    }
    entries.reverse();
    Ok(entries)
}

impl AuditWriter {
    /// Writes entries in batches. A record that JetStream does not take goes to the coordinator's
    /// log at once, and is tried again later.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let mut batch = Vec::new();
        let mut late = VecDeque::<(&Stream, String)>::new();
        loop {
            tokio::select! {
                count = self.pending.recv_many(&mut batch, MAX_PENDING_ENTRIES) => {
                    if count == 0 {
                        return Ok(());
                    }
                }
                () = sleep(COPY_INTERVAL), if !late.is_empty() => {}
            }
            let mut has_failed = false;
            for (stream, refused) in self.streams.both() {
                let mut entries = Vec::new();
                for PendingEntry { entry, .. } in &batch {
                    if (entry.outcome == AuditOutcome::Refused) == refused {
                        entries.push(serde_json::to_string(entry)?);
                    }
                }
                for record in pack(entries, stream.bus.record_room()) {
                    if let Err(error) = store(stream, RECORD_KEY, &record).await {
                        tracing::error!("the audit log lacks these so far ({error}): {record}");
                        if late.len() < MAX_LATE_RECORDS {
                            late.push_back((stream, record));
                        }
                        has_failed = true;
                    }
                }
            }
            batch.clear();
            while !has_failed
                && let Some((stream, record)) = late.front()
                && store(stream, LATE_KEY, record).await.is_ok()
            {
                late.pop_front();
            }
        }
    }
}

async fn store(stream: &Stream, key: &str, record: &str) -> anyhow::Result<()> {
    stream.bus.require_connection()?;
    stream.add(key, seal(record.as_bytes())).await
}

#[cfg(test)]
#[test]
fn a_damaged_record_becomes_an_entry_that_says_so() {
    let [entry] = <[_; 1]>::try_from(entries_of(7, b"\x01 not what was stored").unwrap()).unwrap();
    assert_eq!(entry.request, "record 7");
    assert_eq!(entry.detail.unwrap(), "its entries are lost: its checksum is wrong");
}
