//! The audit log. Changes and refusals each have a stream, so that a flood of refusals pushes out
//! no change. A record has the entries of one caller, and a full stream drops records of the caller
//! that has the most. SQLite indexes both streams. A submission's entry comes by way of the journal.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{TryStreamExt, future::join_all};
use remuda_common::{
    api::audit::{AuditEntry, AuditFilter, AuditOutcome},
    base::{ids::UserName, time::Timestamp, units::Bytes},
};
use rusqlite::{Connection, params};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::sleep,
};

use super::{History, audit_query, index::IndexResult};
use crate::{
    journal::envelope::{pack, seal, unseal},
    leader::Handle,
    nats::{
        connection::Bus,
        fair_stream::{Account, FairStream, Key},
        stream::{Bounds, Stream, WhenFull},
    },
};

/// An earlier release's records mix callers, so they are never evicted. They take at most half of each limit.
const CHANGES_LIMIT: Bytes = Bytes::gib(2);
const REFUSALS_LIMIT: Bytes = Bytes::mib(256);
/// Callers that are not identified share one account, in which their addresses fall into this many groups.
const ADDRESS_GROUPS: u32 = 256;
const COPY_INTERVAL: Duration = Duration::from_secs(1);
const INDEX_INTERVAL: Duration = Duration::from_secs(15);
const RECORD_NAME: &str = "all";
/// The name of records that may have been stored twice. The index drops their repeated entries.
const LATE_NAME: &str = "late";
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

struct Streams {
    changes: FairStream,
    refusals: FairStream,
}

/// Some of one caller's entries, as JSON.
struct Record {
    is_refusal: bool,
    account: Account,
    json: String,
}

fn account_of(entry: &AuditEntry) -> Account {
    match &entry.who {
        Some(who) => Account::new(who, "any"),
        None => {
            Account::new("", &(crc32fast::hash(entry.from.as_bytes()) % ADDRESS_GROUPS).to_string())
        }
    }
}

impl Streams {
    /// Each stream, with whether it holds refusals.
    fn both(&self) -> [(&FairStream, bool); 2] {
        [(&self.changes, false), (&self.refusals, true)]
    }

    fn bus(&self) -> &Bus {
        &self.changes.stream.bus
    }

    fn to_records<'a>(
        &self,
        entries: impl IntoIterator<Item = &'a AuditEntry>,
    ) -> serde_json::Result<Vec<Record>> {
        let mut groups = BTreeMap::<(bool, Account), Vec<String>>::new();
        for entry in entries {
            let group = (entry.outcome == AuditOutcome::Refused, account_of(entry));
            groups.entry(group).or_default().push(serde_json::to_string(entry)?);
        }
        let mut records = Vec::new();
        for ((is_refusal, account), entries) in groups {
            for json in pack(entries, self.bus().record_room()) {
                records.push(Record { is_refusal, account: account.clone(), json });
            }
        }
        Ok(records)
    }

    async fn store(&self, name: &str, record: &Record) -> anyhow::Result<()> {
        let stream = if record.is_refusal { &self.refusals } else { &self.changes };
        let no_old_messages = std::future::ready(Ok(Vec::new()));
        stream.add(&record.account, name, seal(record.json.as_bytes()), no_old_messages).await?;
        Ok(())
    }
}

/// Adds entries to the audit log, and finds them.
pub(crate) struct Audit {
    streams: Arc<Streams>,
    pending: mpsc::Sender<PendingEntry>,
    indexing: Mutex<()>,
    copying: Mutex<()>,
}

/// The task that writes new entries to the streams.
pub(crate) struct AuditWriter {
    streams: Arc<Streams>,
    pending: mpsc::Receiver<PendingEntry>,
}

impl Audit {
    pub async fn open(bus: &Bus) -> anyhow::Result<(Self, AuditWriter)> {
        let open = |name, limit| Stream::open(bus, name, limit, WhenFull::DropOldest);
        let streams = Arc::new(Streams {
            changes: FairStream::noting_evictions(open("audit", CHANGES_LIMIT).await?),
            refusals: FairStream::noting_evictions(open("refusals", REFUSALS_LIMIT).await?),
        });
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
        self.bring_up_to_date(leader, history).await?;
        history.with_index(move |index| audit_query::latest(index, filter, limit)).await
    }

    /// Puts every entry that has been made so far into the index.
    pub async fn bring_up_to_date(&self, leader: &Handle, history: &History) -> anyhow::Result<()> {
        let bring_up_to_date = || async {
            self.copy_submissions(leader).await?;
            self.catch_up(history).await
        };
        self.streams.bus().retry_during_election(bring_up_to_date).await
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
        let entries =
            leader.for_background_work().read(|cluster| cluster.registry().audited.clone()).await?;
        let Some(&last_job) = entries.keys().next_back() else { return Ok(()) };
        let records = self.streams.to_records(entries.values())?;
        for record in records {
            self.streams.store(LATE_NAME, &record).await?;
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
async fn index_stream(history: &History, shared: &FairStream, refused: bool) -> anyhow::Result<()> {
    let stream = &shared.stream;
    let Bounds { first, last } = stream.bounds().await?;
    let evicted = shared.take_evicted();
    let indexed = history.with_index(move |index| {
        let transaction = index.transaction()?;
        for sequence in evicted {
            let delete = "DELETE FROM audit WHERE refused = ? AND sequence = ?";
            transaction
                .prepare_cached(delete)?
                .execute(params![refused, i64::try_from(sequence)?])?;
        }
        transaction.commit()?;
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
    let is_late = Key::parse(key).map_or(key, |key| key.name) == LATE_NAME;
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

impl AuditWriter {
    /// Writes entries in batches. A record that JetStream does not take goes to the coordinator's
    /// log at once, and is tried again later.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let mut batch = Vec::<PendingEntry>::new();
        let mut late = VecDeque::<Record>::new();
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
            let records = self.streams.to_records(batch.iter().map(|pending| &pending.entry))?;
            let writes = records.iter().map(|record| self.streams.store(RECORD_NAME, record));
            let outcomes = join_all(writes).await;
            for (record, outcome) in records.into_iter().zip(outcomes) {
                if let Err(error) = outcome {
                    tracing::error!("the audit log lacks these so far ({error}): {}", record.json);
                    if late.len() < MAX_LATE_RECORDS {
                        late.push_back(record);
                    }
                    has_failed = true;
                }
            }
            batch.clear();
            while !has_failed
                && let Some(record) = late.front()
                && self.streams.store(LATE_NAME, record).await.is_ok()
            {
                late.pop_front();
            }
        }
    }
}

#[cfg(test)]
#[test]
fn a_damaged_record_becomes_an_entry_that_says_so() {
    let [entry] = <[_; 1]>::try_from(entries_of(7, b"\x01 not what was stored").unwrap()).unwrap();
    assert_eq!(entry.request, "record 7");
    assert_eq!(entry.detail.unwrap(), "its entries are lost: its checksum is wrong");
}
